"""Looks at the host files behind the device nodes that a driver's `discover` hook has listed, for two purposes.

`with_hardware_names` works out which hardware a device occupies, when its driver does not say. Those names keep two
devices that are the same hardware from being held at once. Many drivers give every device a control node too, such as
/dev/vfio/vfio, which must not make all of them one. So an exclusive device occupies only the nodes that are its own.

`DeviceFiles` takes a device off offer if one of its nodes is some other kind of file. A runtime refuses to create a
container with such a path, so every pod that got the device would fail. A path that does not exist is let through:
`prepare` may make it, or the agent may not have that host folder mounted.
"""

import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import msgspec

from devlet.hardware.names import CONTROL_NODES, names_below, names_of_number
from devlet.model.checks import edits_problems
from devlet.model.device import Device, Skipped, is_exclusive
from devlet.model.driver import Host
from devlet.model.edits import DeviceNode, Edits

T = TypeVar("T")


def with_hardware_names(found: Sequence[T | Device], host: Host) -> list[T | Device]:
    """Return `found`, with `occupies` filled in for each device that has device nodes and leaves it out."""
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
            own = {source for source in own if users[source] == 1 and source.host_path not in CONTROL_NODES}
        occupies = tuple(sorted({name for source in own for name in names[source]}))
        return replace(device, occupies=occupies) if occupies else device

    return [named(item) if isinstance(item, Device) and id(item) in sources else item for item in found]


def _source(node: DeviceNode) -> DeviceNode:
    """The node without its container path, permissions and mode, so that two uses of one host file are equal."""
    return DeviceNode(node.host_path, type=node.type, major=node.major, minor=node.minor)


def _names(node: DeviceNode, host: Host) -> set[str]:
    if node.major is not None and node.minor is not None:
        return names_of_number(host, block=node.type == "b", number=os.makedev(node.major, node.minor))
    try:
        target = host.resolve(node.host_path)
    except OSError:  # A loop of links leads to no hardware.
        return set()
    return names_below(host, target)


NodeTest = Callable[[Path, os.stat_result], bool]
"""True if the node's container runtime accepts this file as a device node."""


def is_device_node(_: Path, status: os.stat_result) -> bool:
    """containerd and CRI-O take a FIFO too (deviceInfoFromPath in the CDI library)."""
    return stat.S_IFMT(status.st_mode) in (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO)


class DeviceFiles(msgspec.Struct, frozen=True):
    host: Host
    is_node: NodeTest = is_device_node

    def screened(self, found: Iterable[object]) -> list[object]:
        """Return `found` with a `Skipped` in place of each such device. The items have had no other check yet."""
        problems: dict[str, str | None] = {}

        def screen(item: object) -> object:
            if isinstance(item, Device) and isinstance(item.edits, Edits):
                for path in filter(None, map(_host_path, item.edits.device_nodes)):
                    if path not in problems:
                        problems[path] = self._problem(path)
                    if problem := problems[path]:
                        return Skipped(f"{item.id!s:.100}", f"{problem}; to give a container a file, use a mount")
            return item

        return list(map(screen, found))

    def _problem(self, host_path: str) -> str | None:
        try:
            path = self.host.path(host_path)
            status = path.stat()
            if stat.S_ISDIR(status.st_mode):
                return f"{host_path} is a folder with files but no device node" if self._lacks_nodes(path) else None
        except (OSError, ValueError):
            return None
        kind = "a socket" if stat.S_ISSOCK(status.st_mode) else "a regular file"
        return None if self.is_node(path, status) else f"{host_path} is {kind}, not a device node"

    def _lacks_nodes(self, folder: Path) -> bool:
        """True if the folder has files and none is a device node. An empty one passes, as nodes may appear in it."""
        has_files = False
        for parent, _, names in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                status = path.lstat()
                if not stat.S_ISLNK(status.st_mode):
                    if self.is_node(path, status):
                        return False
                    has_files = True
        return has_files


def _host_path(node: DeviceNode) -> str | None:
    return node.host_path if node.major is None and isinstance(node.host_path, str) else None
