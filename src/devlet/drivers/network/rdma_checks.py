"""The checks of `devlet doctor` for a `network` entry whose devices come with RDMA."""

from collections.abc import Iterable

import devlet
from devlet.drivers.network.rdma import NO_DEVICE
from devlet.hardware.memlock import check_memory_lock
from devlet.hardware.rdma import CONNECTION_MANAGER
from devlet.model.doctor import Result, finding, ok
from devlet.model.names import short_list

_CHECK = "rdma-modules"


def check_rdma(host: devlet.Host, found: Iterable[devlet.Device | devlet.Skipped]) -> list[Result]:
    devices = [each for each in found if isinstance(each, devlet.Device)]
    if lacking := [each.id for each in devices if NO_DEVICE in (each.fault or "")]:
        fix = "load ib_uverbs and the card's RDMA module, such as mlx5_ib, and list them in /etc/modules-load.d"
        modules = finding(_CHECK, f"there is no RDMA device with a verbs node for {short_list(lacking)}", fix)
    elif not any("rdmaDevice" in each.attributes for each in devices):
        return []
    elif not host.path(CONNECTION_MANAGER).exists():
        fix = "load the module rdma_ucm, and list it in /etc/modules-load.d"
        modules = finding(_CHECK, f"the node has no {CONNECTION_MANAGER}, which programs that use librdmacm need", fix)
    else:
        modules = ok(_CHECK, "the node has RDMA's verbs nodes and connection manager")
    return [modules, check_memory_lock(host, needed_by="RDMA")]
