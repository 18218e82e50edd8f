"""Works out what a container gets with an NVIDIA GPU or MIG device.

A device's own edits have only the nodes that are its alone. The rest, dozens of mounts, is the same for all devices and
comes from `prepare`. It is thus stored once for each allocation, and is looked up afresh after a driver upgrade.
No variable names a GPU, because two allocations of one container would clash over it.
"""

import logging
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from devlet import hardware
from devlet.drivers.gpu.maker import Gpu
from devlet.drivers.gpu.nvidia import toolkit
from devlet.drivers.gpu.nvidia.driver_files import driver_mounts
from devlet.drivers.gpu.nvidia.driver_root import DriverRoot, find_driver_root, module_version, read_proc
from devlet.drivers.gpu.settings import NvidiaSettings
from devlet.hardware.cdi import SPEC_FOLDERS, SpecReader
from devlet.model.allocation import DEVICE_PLUGIN, Allocation
from devlet.model.driver import Driver
from devlet.model.edits import NO_EDITS, DeviceNode, Edits, path_inside
from devlet.model.errors import Failure, NotYet, explain
from devlet.model.names import printable

log = logging.getLogger(__name__)

# CUDA images set this variable to "all", for which NVIDIA's container runtime would add every GPU of the node.
_NO_FURTHER_GPUS = {"NVIDIA_VISIBLE_DEVICES": "void"}
# Each node's name in /proc/devices, and its minor number.
_CONTROL_NODES = {
    "nvidiactl": ("nvidia", 255),
    "nvidia-modeset": ("nvidia-modeset", 254),
    "nvidia-uvm": ("nvidia-uvm", 0),
    "nvidia-uvm-tools": ("nvidia-uvm", 1),
}
_MIG_MINORS = "driver/nvidia-caps/mig-minors"
_FIRST_ANSWER = "nvidiaFirstAnswer"


def _made_at_boot(edits: Edits) -> list[str]:
    """The container paths of the control nodes and the sockets."""
    paths = (*map(path_inside, edits.device_nodes), *map(path_inside, edits.mounts))
    return [path for path in paths if path.startswith(("/dev/", "/run/"))]


class ContainerEdits:
    def __init__(self, driver: Driver[Any]) -> None:
        self._driver = driver
        self._specs = SpecReader(driver.host)
        self._last_common = NO_EDITS
        self._last_staleness: str | None = None

    @property
    def _settings(self) -> NvidiaSettings:
        settings: NvidiaSettings = self._driver.settings.nvidia
        return settings

    def gpu(self, minor: int, address: str) -> Edits:
        """The edits of a whole GPU. `address` is its PCI address, as sysfs spells it."""
        return Edits(device_nodes=[self._node(f"nvidia{minor}", "nvidia", minor), *self._drm_nodes(address)])

    def mig(self, minor: int, gi: int, ci: int, graphics_address: str | None = None) -> Edits:
        """The edits of a MIG device, by its GPU's minor number and the IDs of its GPU and compute instances.

        The nodes come in that order. Only a profile with graphics gets the DRM nodes of the GPU at `graphics_address`.
        """
        nodes = [self._node(f"nvidia{minor}", "nvidia", minor)]
        table = self._mig_minors()
        for capability in (f"gpu{minor}/gi{gi}/access", f"gpu{minor}/gi{gi}/ci{ci}/access"):
            if not (found := re.search(rf"^{capability} ([0-9]+)$", table, re.MULTILINE)):
                raise Failure(f"/proc/{_MIG_MINORS} does not list {capability}; check that NVIDIA's driver is loaded")
            nodes.append(self._node(f"nvidia-caps/nvidia-cap{found[1]}", "nvidia-caps", int(found[1])))
        return Edits(device_nodes=[*nodes, *(self._drm_nodes(graphics_address) if graphics_address else ())])

    def common(self, allocation: Allocation[Any], uuids: Collection[str], found: Iterable[Gpu]) -> Edits:
        """What a container needs beside the edits of the devices `uuids`. `found` has all of the node's devices."""
        root, nodes = self._matching_root(), list(self._control_nodes())
        first = allocation.state.get(_FIRST_ANSWER) if allocation.api == DEVICE_PLUGIN else None
        if (not first or first["toolkit"]) and self._toolkit_is_usable(uuids, list(found), root, nodes):
            edits = Edits(_NO_FURTHER_GPUS, nodes, cdi_devices=map(toolkit.cdi_name, sorted(uuids)))
        else:
            edits = Edits(_NO_FURTHER_GPUS, nodes, driver_mounts(root))
        if first:
            edits = self._as_first_answered(edits, first)
        elif allocation.api == DEVICE_PLUGIN:
            allocation.state[_FIRST_ANSWER] = {"toolkit": bool(edits.cdi_devices), "paths": _made_at_boot(edits)}
        if edits != self._last_common:  # Otherwise the allocations share one value in memory.
            self._last_common = edits
        return self._last_common

    def _as_first_answered(self, edits: Edits, first: Mapping[str, Any]) -> Edits:
        """The kubelet replays a limit's first answer after a reboot, and a container for which the edits differ can
        never start. Yet the modules, the sockets and the toolkit's spec appear at their own times in each boot.
        """
        advice = "wait for it, or replace the pod"
        if first["toolkit"] and not edits.cdi_devices:
            raise NotYet(f"the container had a CDI spec of NVIDIA's toolkit, and there is no current one; {advice}")
        now = _made_at_boot(edits)
        new = set(now) - set(first["paths"])
        nodes = {path_inside(node): node for node in edits.device_nodes}
        for path in (path for path in first["paths"] if path not in now):
            if path != "/dev/nvidia-modeset" or self._major("nvidia") is None:
                raise NotYet(f"the container had {path}, which the node does not have in this boot; {advice}")
            # Its module loads only when a program on the host needs it, and has the main module's major number.
            nodes[path] = self._node("nvidia-modeset", "nvidia", _CONTROL_NODES["nvidia-modeset"][1])
        mounts = [mount for mount in edits.mounts if path_inside(mount) not in new]
        kept = tuple(nodes[path] for path in first["paths"] if path in nodes)
        return replace(edits, device_nodes=kept, mounts=tuple(mounts))

    def _toolkit_is_usable(
        self, uuids: Collection[str], found: Sequence[Gpu], root: DriverRoot, control_nodes: Sequence[DeviceNode]
    ) -> bool:
        # No spec can list a MIG device that is made on demand.
        if self._settings.toolkit is False or self._settings.mig == "on-demand":
            return False
        folders = SPEC_FOLDERS if self._settings.toolkit else toolkit.runtime_spec_folders(self._driver.host)
        spec = self._specs.read(folders).devices
        file = next((device.file for device in spec.values() if device.kind == toolkit.KIND), None)
        if file is None or not {gpu.id for gpu in found}.issuperset(uuids):
            return False
        # A GPU that has been lost is missing from a spec that was written since.
        reason = toolkit.staleness(spec, (g for g in found if not g.fault or g.id in uuids), root, control_nodes)
        if reason and reason != self._last_staleness:
            text = f"{file} is stale, so devlet binds NVIDIA's libraries itself: {reason}"
            log.warning("%s; run 'nvidia-ctk cdi generate' again", printable(text))
        self._last_staleness = reason
        return reason is None

    def _matching_root(self) -> DriverRoot:
        root = find_driver_root(self._driver.host, self._settings.driver_root)
        loaded = module_version(self._driver.host)
        if root.version and loaded and root.version != loaded:
            raise Failure(
                f"NVIDIA's libraries below {root.path} have version {root.version}, and cannot work with the kernel "
                f"module, which has {loaded}; reboot the node to finish the driver's upgrade"
            )
        return root

    def _mig_minors(self) -> str:
        host, root = self._driver.host, self._settings.driver_root
        # A driver that a container has installed has a /proc in its root.
        if root and (own := host.path(f"{root}/proc/{_MIG_MINORS}")).is_file():
            return own.read_text()
        return read_proc(host, _MIG_MINORS)

    def _major(self, name: str) -> int | None:
        """The major number that the kernel has given to one of NVIDIA's modules, if that is loaded."""
        characters = read_proc(self._driver.host, "devices").partition("Block devices:")[0]
        # Older releases register the main module as nvidia-frontend.
        found = re.search(rf"^ *([0-9]+) {name}(-frontend)?$", characters, re.MULTILINE)
        return int(found[1]) if found else None

    def _node(self, name: str, module: str, minor: int) -> DeviceNode:
        """NVIDIA's nodes are not made by the kernel, and are missing after a boot until a program on the host has used
        the GPU. So a node goes by number whenever that is known. It does so even if the file exists, because two
        claims that name one node in different ways would count as a clash.
        """
        inside = f"/dev/{name}"
        if (major := self._major(module)) is not None:
            return DeviceNode(inside, major=major, minor=minor)
        host, settings = self._driver.host, self._settings
        roots = [settings.dev_root] if settings.dev_root else ["/", settings.driver_root or "/"]
        paths = [root.rstrip("/") + inside for root in roots]
        return DeviceNode(next((path for path in paths if host.path(path).exists()), paths[0]), inside)

    def _control_nodes(self) -> Iterator[DeviceNode]:
        host = self._driver.host
        # CUDA needs this module. On a host it loads the module at first use, which it cannot do from a container.
        if self._major("nvidia") is not None and self._major("nvidia-uvm") is None:
            try:
                host.run(["modprobe", "nvidia-uvm"], timeout=10)
            except (OSError, subprocess.SubprocessError) as error:  # Graphics and nvidia-smi work without it.
                log.warning("CUDA will not work until the module nvidia-uvm is loaded: %s", explain(error))
        for name, (module, minor) in _CONTROL_NODES.items():
            node = self._node(name, module, minor)
            if node.major is not None or host.path(node.host_path).exists():
                yield node

    def _drm_nodes(self, address: str) -> list[str]:
        host = self._driver.host
        nodes = device.nodes if (device := hardware.pci_device(host, address)) else []
        return [node for node in nodes if node.startswith("/dev/dri/") and host.path(node).exists()]
