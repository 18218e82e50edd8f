"""Works out which hardware a device occupies when its driver does not say.

The device's nodes are the evidence. Many drivers also give every device a control node, such as /dev/vfio/vfio, and
that must not make all of those devices one. So an exclusive device occupies only the nodes that are its own.
"""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from devlet.hardware.names import names_of_number, names_of_path
from devlet.model.checks import edits_problems
from devlet.model.device import Device
from devlet.model.driver import Host
from devlet.model.edits import DeviceNode
from devlet.model.overlap import is_exclusive

T = TypeVar("T")

# The kernel lets any number of programs open these. A driver with one device may have one of them too.
_CONTROL_NODES = {"/dev/vfio/vfio", "/dev/iommu", "/dev/kfd", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/snd/timer"}
_CONTROL_NODES |= {"/dev/infiniband/rdma_cm", "/dev/fuse", "/dev/kvm", "/dev/net/tun", "/dev/vhost-net"}


def with_hardware_names(found: Sequence[T | Device], host: Host) -> list[T | Device]:
    """`found`, with `occupies` filled in for each device that has device nodes and leaves it out."""
    unnamed = [
        item
        for item in found
        if isinstance(item, Device) and item.occupies is None and getattr(item.edits, "device_nodes", None)
    ]
    # A device with malformed edits is left for the inventory's checks to report.
    sources = {id(d): {*map(_source, d.edits.device_nodes)} for d in unnamed if not any(edits_problems(d.edits))}
    users = Counter(source for own in sources.values() for source in own)
    names = {source: _names(source, host) for source in users}

    def named(device: Device) -> Device:
        own = sources[id(device)]
        if is_exclusive(device):
            own = {source for source in own if users[source] == 1 and source.host_path not in _CONTROL_NODES}
        occupies = tuple(sorted({name for source in own for name in names[source]}))
        return replace(device, occupies=occupies) if occupies else device

    return [named(item) if isinstance(item, Device) and id(item) in sources else item for item in found]


def _source(node: DeviceNode) -> DeviceNode:
    """The host's side of a node alone."""
    return DeviceNode(node.host_path, type=node.type, major=node.major, minor=node.minor)


def _names(node: DeviceNode, host: Host) -> set[str]:
    if node.major is not None and node.minor is not None:
        return names_of_number(host, block=node.type == "b", number=os.makedev(node.major, node.minor))
    try:
        target = host.resolve(node.host_path)
    except OSError:  # A loop of links leads to no hardware.
        return set()
    top = host.path(target)
    below = (f"{target}/{path.relative_to(top)}" for path in top.rglob("*") if not path.is_symlink())
    return {name for path in (below if os.path.isdir(top) else [target]) for name in names_of_path(host, path)}
