"""Disks as sysfs describes them. None is ever opened: that can get in a mount's way, and makes udev probe again."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path

import devlet

_SECTOR_BYTES = 512  # in sysfs, whatever the disk's own


class Unfit(Exception):
    """Why a link leads to no disk that could be offered."""


@dataclass(frozen=True)
class Disk:
    name: str
    """The kernel's name for it, such as vdb. Another disk may have it tomorrow."""
    node: str
    folder: Path
    size: int


def read(path: Path) -> str:
    return os.fsdecode(path.read_bytes()).strip()


def kernel_name(host: devlet.Host, path: str) -> str:
    """A device file can be called anything, so its number decides where there is one."""
    node = host.resolve(path)
    try:
        found = host.path(node).stat()
    except OSError:
        return os.path.basename(node)
    if stat.S_ISBLK(found.st_mode):
        node = host.resolve(f"/sys/dev/block/{os.major(found.st_rdev)}:{os.minor(found.st_rdev)}")
    return os.path.basename(node)


def disk_at(host: devlet.Host, link: str) -> Disk:
    try:
        node = host.resolve(link)
        if not host.path(node).exists():
            raise Unfit(f"it leads to {node}, which does not exist")
        name = kernel_name(host, node)
        folder = host.path(f"/sys/class/block/{name}")
        if not (folder / "dev").exists():
            raise Unfit(f"it leads to {node}, which is not a disk in the host's /sys/class/block")
        if (folder / "partition").exists():
            raise Unfit(f"{name} is a partition")
        size = int(read(folder / "size")) * _SECTOR_BYTES
    except (OSError, ValueError) as error:
        raise Unfit(f"its disk cannot be examined: {error}") from None
    if not size:
        raise Unfit(f"{name} has a size of 0")
    return Disk(name, node, folder, size)


def parts_of(disk: Disk) -> dict[str, Path]:
    """The disk and its partitions: the sysfs folder of each, by its kernel name."""
    inside = (folder for folder in sorted(disk.folder.iterdir()) if folder.name.startswith(disk.name))
    return {disk.name: disk.folder, **{folder.name: folder for folder in inside}}
