"""Finds the disks whose data a container could reach through a device node.

The agent must not give a pod a disk that the host uses. A block node is not the only way to a disk: a SCSI generic
node, an NVMe controller and the raw node of a USB device all reach its data too. This module follows each of those
ways through sysfs, and describes each disk as it was at that moment.

No disk is ever opened here, because an open can make a mount fail, and it makes udev probe the disk again.
"""

import contextlib
import os
import posixpath
import re
import stat
from collections.abc import Iterator
from pathlib import Path

import msgspec

from devlet.hardware.devices import SECTOR_BYTES
from devlet.hardware.sysfs import BLOCK_CLASS, HostFiles, device_number, read
from devlet.model.edits import DeviceNode

_USB_MAJOR = 189
_USB_NODES_PER_BUS = 128
# The sysfs classes of the character devices that pass SCSI or NVMe commands to a disk.
_COMMAND_CLASSES = ("scsi_generic", "bsg", "nvme", "nvme-generic")


class Disk(msgspec.Struct, frozen=True):
    """A whole disk or a partition, as it was when it was read."""

    name: str
    """The kernel's name for it, such as vdb. Another disk may have that name tomorrow."""
    number: str
    """Its major and minor number, such as 254:16. The kernel reuses these too."""
    folder: Path
    size: int
    is_partition: bool
    diskseq: str | None
    """The whole disk's sequence number, which the kernel never reuses in one boot. Linux has it since 5.15."""
    instance: str
    """A key that differs from that of every other disk that has this name at any time in this boot."""
    drive: str
    """The same as `instance`, except that it stays the same when the medium of a drive or a loop device changes."""

    @property
    def whole_folder(self) -> Path:
        """The sysfs folder of the whole disk, also for a partition."""
        return self.folder.parent if self.is_partition else self.folder

    @property
    def is_plugged_by_hand(self) -> bool:
        """True for USB disks, memory cards and optical drives, which no storage system attaches."""
        return any(re.fullmatch(r"usb\d+|mmc_host|sr\d+", part) for part in self.folder.parts)


def _disk_in(folder: Path) -> Disk:
    is_partition = (folder / "partition").exists()
    try:
        diskseq = read((folder.parent if is_partition else folder) / "diskseq")
    except FileNotFoundError:
        diskseq = None
    # sysfs gives each new folder a new inode number, which takes the place of diskseq on an older kernel.
    by_folder = f"{folder.name}#{folder.stat().st_ino}"
    instance = f"{folder.name}@{diskseq}" if diskseq else by_folder
    removable = folder / "removable"
    has_media = folder.name.startswith(("loop", "nbd")) or (removable.exists() and read(removable) == "1")
    size = int(read(folder / "size")) * SECTOR_BYTES
    return Disk(
        folder.name,
        read(folder / "dev"),
        folder,
        size,
        is_partition,
        diskseq,
        instance,
        by_folder if has_media else instance,
    )


def disk_named(host: HostFiles, name: str) -> Disk:
    """Raises OSError if there is no such block device."""
    return _disk_in(host.path(host.resolve(f"{BLOCK_CLASS}/{name}")))


def all_disks(host: HostFiles) -> Iterator[Disk]:
    for name in sorted(os.listdir(host.path(BLOCK_CLASS))):
        with contextlib.suppress(FileNotFoundError):  # It has just gone, or is a hidden path of an NVMe disk.
            yield disk_named(host, name)


def whole_of(disk: Disk) -> Disk:
    return _disk_in(disk.folder.parent) if disk.is_partition else disk


def partitions_of(disk: Disk) -> list[Disk]:
    return [_disk_in(folder) for folder in sorted(disk.folder.iterdir()) if (folder / "partition").exists()]


def kernel_name(host: HostFiles, path: str) -> str:
    """The kernel's name for the disk at `path`. A node can have any name, so its device number decides."""
    node = host.resolve(path)
    try:
        status = host.path(node).stat()
    except OSError:
        return posixpath.basename(node)
    if stat.S_ISBLK(status.st_mode):
        node = host.resolve(f"/sys/dev/block/{device_number(status.st_rdev)}")
    return posixpath.basename(node)


def disk_at(host: HostFiles, path: str) -> Disk | None:
    """The block device that `path` is, or links to."""
    name = kernel_name(host, path)
    return disk_named(host, name) if name and host.path(f"{BLOCK_CLASS}/{name}/dev").exists() else None


def disks_behind(host: HostFiles, node: DeviceNode) -> list[Disk]:
    """Every block device whose data a container could reach through `node`.

    Raises OSError for a block device that sysfs does not describe, as nothing can be checked about that one.
    """
    if node.major is not None:
        return list(_behind_number(host, node.type == "b", f"{node.major}:{node.minor}"))
    try:
        target = host.resolve(node.host_path)
    except OSError:  # A loop of links opens nothing.
        return []
    top = host.path(target)
    if not os.path.isdir(top):
        return list(_behind_file(host, target, top))
    files = (Path(parent, name) for parent, _, names in os.walk(top) for name in names)
    return [disk for file in files for disk in _behind_file(host, f"{target}/{file.relative_to(top)}", file)]


def _behind_file(host: HostFiles, path: str, file: Path) -> Iterator[Disk]:
    try:
        status = file.lstat()
    except OSError:
        return
    if stat.S_ISBLK(status.st_mode) or stat.S_ISCHR(status.st_mode):
        yield from _behind_number(host, stat.S_ISBLK(status.st_mode), device_number(status.st_rdev))
    elif (stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode)) and path.startswith("/dev/"):
        yield from _behind_name(host, path)


def _behind_name(host: HostFiles, path: str) -> Iterator[Disk]:
    """On a simulated node a plain file or a FIFO stands in for a device node, and has only its name to go by."""
    name = posixpath.basename(path)
    if usb := re.fullmatch(r"/dev/bus/usb/(\d+)/(\d+)", path):
        minor = (int(usb[1]) - 1) * _USB_NODES_PER_BUS + int(usb[2]) - 1
        yield from _behind_number(host, False, f"{_USB_MAJOR}:{minor}")
    elif disk := disk_at(host, path):
        yield disk
    else:
        for kind in _COMMAND_CLASSES:
            if host.path(f"/sys/class/{kind}/{name}").exists():
                yield from _commanded_by(host, host.resolve(f"/sys/class/{kind}/{name}"))


def _behind_number(host: HostFiles, is_block: bool, number: str) -> Iterator[Disk]:
    folder = host.resolve(f"/sys/dev/{'block' if is_block else 'char'}/{number}")
    if is_block:
        yield _disk_in(host.path(folder))
    elif number.startswith(f"{_USB_MAJOR}:"):
        yield from disks_below(host, folder)
    else:
        yield from _commanded_by(host, folder)


def _commanded_by(host: HostFiles, folder: str) -> Iterator[Disk]:
    """The disks that take SCSI or NVMe commands through the character device that has this sysfs folder."""
    parent, name = posixpath.split(folder)
    if posixpath.basename(parent) in ("scsi_generic", "bsg"):
        yield from disks_below(host, posixpath.dirname(parent))
    elif re.fullmatch(r"nvme\d+", name):
        yield from disks_below(host, folder)
    elif re.fullmatch(r"ng\d+n\d+", name):
        with contextlib.suppress(FileNotFoundError):  # The kernel makes no disk for some kinds of NVMe namespace.
            yield disk_named(host, name.replace("ng", "nvme"))


def disks_below(host: HostFiles, folder: str) -> Iterator[Disk]:
    """The whole disks that are below the device with this sysfs folder."""
    try:
        names = sorted(os.listdir(host.path(BLOCK_CLASS)))
    except FileNotFoundError:
        return
    for name in names:
        if host.resolve(f"{BLOCK_CLASS}/{name}").startswith(f"{folder}/"):
            # With NVMe multipath, the controller has only the hidden path nvme0c1n1 to the disk nvme0n1.
            disk = disk_named(host, re.sub(r"^(nvme\d+)c\d+", r"\1", name))
            if not disk.is_partition:
                yield disk


def command_numbers(disk: Disk) -> list[str]:
    """The numbers of the character devices through which a program can read and write this one disk."""
    patterns = ("scsi_generic/*/dev", "bsg/*/dev", f"{disk.name.replace('nvme', 'ng')}/dev")
    return [read(file) for pattern in patterns for file in (disk.folder / "device").glob(pattern)]
