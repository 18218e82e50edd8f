"""Takes a device off offer if one of its device nodes is some other kind of file.

A runtime refuses to create a container with such a path, so every pod that got the device would fail. A path that
does not exist is let through: `prepare` may make it, or the agent may not have the host's folder mounted.
"""

import os
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from devlet.model.device import Device, Skipped
from devlet.model.driver import Host
from devlet.model.edits import DeviceNode, Edits

NodeTest = Callable[[Path, os.stat_result], bool]
"""Whether the node's container runtime takes this file as a device node."""


def is_device_node(_: Path, status: os.stat_result) -> bool:
    """containerd and CRI-O take a FIFO too (deviceInfoFromPath in the CDI library)."""
    return stat.S_IFMT(status.st_mode) in (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO)


@dataclass(frozen=True)
class DeviceFiles:
    host: Host
    is_node: NodeTest = is_device_node

    def screened(self, found: Iterable[object]) -> list[object]:
        """What `discover` gave, with a `Skipped` in place of each such device. Nothing else is checked yet."""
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
        """An empty folder may yet be filled."""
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
