"""Tells whether something on the node uses a disk, so that the agent does not give that disk to a pod.

A disk is in use if it, or a block device that shares sectors with it, is mounted, is swap, is under another device such
as an LVM volume, or is open in a process. The evidence comes from sysfs, udev's database and the host's /proc. Where
it cannot be read, the methods raise, and their callers must treat the disk as used.
"""

import functools
import os
from collections.abc import Iterator

from devlet.hardware import udev
from devlet.hardware.disks import Disk, command_numbers, kernel_name, partitions_of, whole_of
from devlet.hardware.processes import ProcessUses
from devlet.hardware.sysfs import BLOCK_CLASS, HostFiles, read

# The node needs these to boot, and often does not mount them: BIOS boot, EFI system, extended boot loader and PReP
# partitions, and the extended partition of an MBR, which holds the table of the logical ones.
_BOOT_PARTITION_TYPES = frozenset(
    {
        "21686148-6449-6e6f-744e-656564454649",
        "c12a7328-f81f-11d2-ba4b-00a0c93ec93b",
        "bc13c2ff-59e6-4262-a352-b275fd6f7172",
        "9e1a2d38-c612-4316-aa26-8b49521e5a8b",
        *("0xef", "0xea", "0x41", "0x5", "0xf", "0x85"),
    }
)


def _overlapping(disk: Disk) -> list[Disk]:
    """The block devices that share sectors with `disk`. Two partitions of one disk share none."""
    return [disk, whole_of(disk)] if disk.is_partition else [disk, *partitions_of(disk)]


class DiskUsage:
    """The uses of disks at one moment. The methods raise OSError or ValueError if evidence cannot be read."""

    def __init__(self, host: HostFiles, processes: ProcessUses) -> None:
        self._host = host
        self._processes = processes

    def lasting_use(self, disk: Disk) -> str | None:
        """Describe a mount, swap or another device on top of the disk, as in "vdb1 is mounted at /data"."""
        for part in _overlapping(disk):
            for use in self._uses(part):
                return f"{part.name} {use}"
        if disk.is_partition and self._is_for_booting(disk) and (other := self.lasting_use(whole_of(disk))):
            return f"{disk.name} is a system partition of its disk, and {other}"
        if self._processes.problem:
            raise ValueError(self._processes.problem)
        return None

    def opener(self, disk: Disk) -> str | None:
        """Describe a process that has the disk open. It may have it open for only a moment."""
        if self._processes.problem:
            raise ValueError(self._processes.problem)
        for part in _overlapping(disk):
            for number in (f"b{part.number}", *(f"c{number}" for number in command_numbers(part))):
                if use := self._processes.opened.get(number):
                    return f"{part.name} {use}"
        return None

    def _uses(self, disk: Disk) -> Iterator[str]:
        if use := self._processes.by_number.get(disk.number) or self._by_name.get(disk.name):
            yield use
        yield from (f"is under {holder}" for holder in sorted(os.listdir(disk.folder / "holders")))
        # A mount names only one of a btrfs file system's disks.
        if any(self._host.path("/sys/fs/btrfs").glob(f"*/devices/{disk.name}")):
            yield "is part of a mounted btrfs file system"
        # These also show a mount that no process can see: one that is lazily unmounted, or in an empty namespace.
        for kind in ("ext4", "xfs", "f2fs"):
            if self._host.path(f"/sys/fs/{kind}/{disk.name}").exists():
                yield f"has a mounted {kind} file system"
        # ZFS leaves no trace of its disks in sysfs or among the mounts, so the label that udev saw decides.
        has_zfs = self._host.path("/sys/module/zfs").exists()
        if has_zfs and udev.record_of(self._host, disk).properties.get("ID_FS_TYPE") == "zfs_member":
            yield "is part of a ZFS pool"

    def _is_for_booting(self, partition: Disk) -> bool:
        try:
            return udev.record_of(self._host, partition).properties.get("ID_PART_ENTRY_TYPE") in _BOOT_PARTITION_TYPES
        except FileNotFoundError:  # Without udev's record, any partition may be a boot partition.
            return True

    @functools.cached_property
    def _by_name(self) -> dict[str, str]:
        """The uses that name their disk by a path, under the disk's kernel name. Of several, the first is kept."""
        uses = [*self._processes.by_path.items(), *self._loops()]
        return {kernel_name(self._host, path): use for path, use in reversed(uses)}

    def _loops(self) -> Iterator[tuple[str, str]]:
        """The device under each loop device. sysfs does not list a loop device in that device's `holders`."""
        for loop in self._host.path(BLOCK_CLASS).glob("loop*"):
            try:
                path = read(self._host.path(f"{BLOCK_CLASS}/{loop.name}/loop/backing_file"))
            except FileNotFoundError:  # The loop device is unused.
                continue
            if path.startswith("/dev/"):
                yield path, f"is under {loop.name}"
