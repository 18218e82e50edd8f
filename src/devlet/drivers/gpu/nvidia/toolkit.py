"""Decides whether the CDI spec of NVIDIA's container toolkit still describes the node, and the runtime would read it.

`nvidia-ctk cdi generate` writes that spec once. It goes stale when the driver is upgraded, when MIG devices are made
anew, and when a boot gives out other device numbers. A container would then fail, or get another pod's GPU.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from devlet.drivers.gpu.maker import Gpu
from devlet.drivers.gpu.nvidia.driver_root import DriverRoot
from devlet.hardware.cdi import CdiDevice, Node
from devlet.model.doctor import CannotCheck
from devlet.model.driver import Host
from devlet.model.edits import DeviceNode, path_inside
from devlet.platform.processes import all_processes

KIND = "nvidia.com/gpu"
# These nodes give access to one GPU or MIG device, or to the configuration of MIG.
_DEVICES_OWN = re.compile(r"/dev/(nvidia[0-9]+|nvidia-caps/.*|dri/.*)")


def cdi_name(uuid: str) -> str:
    """The spec also names each device by its index, but an index can come to mean another GPU."""
    return f"{KIND}={uuid}"


def runtime_spec_folders(host: Host) -> Sequence[str]:
    """The folders that the runtime is known to read specs from. The toolkit writes its spec even where CDI is off."""
    from devlet.platform.runtime_config import find_runtime

    try:
        runtime = find_runtime(all_processes(host, "containerd", "crio"), "", None)
    except CannotCheck:
        return ()
    is_known = runtime.cdi_enabled and not any(map(runtime.process.file_changed_since_start, runtime.files))
    return runtime.cdi_dirs if is_known else ()


def _node_problems(host: Host, listed: Iterable[Node], expected: Sequence[DeviceNode]) -> Iterator[str]:
    ours = {path_inside(node): node for node in expected}
    for node in listed:
        own = ours.get(node.path)
        if own is None and _DEVICES_OWN.fullmatch(node.path):
            yield f"it gives out {node.path}, which is not the device's"
        elif not node.major and not host.path(node.source).exists():
            yield f"it names {node.source}, which is missing"
        elif node.major and own and own.major and (node.major, node.minor) != (own.major, own.minor):
            yield f"it has old device numbers for {node.path}"


def _file_problems(root: DriverRoot, device: CdiDevice) -> Iterator[str]:
    host, common = root.host, device.common
    for path in (*(mount.host_path for mount in common.mounts), *(hook.path for hook in common.hooks)):
        if not os.path.exists(host.path(path)):
            yield f"it names {path}, which is missing"
    libraries = (mount.host_path for mount in common.mounts if "libnvidia-ml.so" in mount.host_path)
    if root.nvml not in map(host.resolve, libraries):
        yield f"it does not have {root.nvml}"


def staleness(
    spec: Mapping[str, CdiDevice], gpus: Iterable[Gpu], root: DriverRoot, control_nodes: Sequence[DeviceNode]
) -> str | None:
    """Why the spec cannot be used, if it cannot.

    It must be right for all of the node's `gpus`. If only some used it, its hook would have to make a link where
    another device of the same container has a library mounted.
    """
    checked_files: set[str] = set()
    for gpu in gpus:
        if (device := spec.get(cdi_name(gpu.id))) is None:
            return f"it does not list {gpu.id}"
        problems = [*_node_problems(root.host, device.edits.device_nodes, gpu.edits.device_nodes)]
        if device.file not in checked_files:
            checked_files.add(device.file)
            problems += _node_problems(root.host, device.common.device_nodes, control_nodes)
            problems += _file_problems(root, device)
        if problems:
            return problems[0]
    return None
