"""Whether the host itself uses a disk. Evidence that cannot be read counts as use."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import devlet
from devlet.drivers.volumes.disks import Disk, kernel_name, parts_of, read


class Usage:
    """One look at the host, for one discovery."""

    def __init__(self, host: devlet.Host) -> None:
        self._host = host

    def of(self, disk: Disk) -> str | None:
        """Why no pod may have the disk, if there is a reason."""
        try:
            for name, folder in parts_of(disk).items():
                for use in self._uses(name, folder):
                    return f"the host uses it: {name} {use}"
        except (OSError, ValueError) as error:
            return f"cannot tell whether the host uses it: {error}"
        return None

    def _uses(self, name: str, folder: Path) -> Iterator[str]:
        number = read(folder / "dev")
        yield from (self._listed[key] for key in (number, name) if key in self._listed)
        yield from (f"is under {holder}" for holder in sorted(os.listdir(folder / "holders")))
        # A mount names only one of a btrfs file system's disks.
        if any(self._host.path("/sys/fs/btrfs").glob(f"*/devices/{name}")):
            yield "is part of a mounted btrfs file system"
        # ZFS leaves no trace of its disks in sysfs or among the mounts, so go by the label that udev saw.
        if self._host.path("/sys/module/zfs").exists():
            facts = self._host.path(f"/run/udev/data/b{number}")
            if "E:ID_FS_TYPE=zfs_member" in read(facts).splitlines():
                yield "is part of a ZFS pool"

    @functools.cached_property
    def _listed(self) -> dict[str, str]:
        """The uses that the kernel lists, by device number or kernel name. Of several, the first is kept."""
        return dict(reversed([*self._mounts(), *self._swaps(), *self._loops()]))

    def _mounts(self) -> Iterator[tuple[str, str]]:
        # The first process has the host's mounts. The agent's own are a container's.
        for line in read(self._host.path("/proc/1/mountinfo")).split("\n"):
            mount, dash, filesystem = line.partition(" - ")
            if not dash:
                raise ValueError(f"/proc/1/mountinfo has the line {line!r:.80}")
            _, _, number, root, point, *_ = map(_unescaped, mount.split(" "))
            kind, source, *_ = map(_unescaped, filesystem.split(" "))
            if point == "/dev/termination-log" or self._first_program == "pause":
                raise ValueError("/proc is a pod's own; mount the host's under --host-root, or set hostPID")
            use = f"is mounted at {point}"
            yield number, use
            if source.startswith("/dev/"):  # btrfs gives a number of its own making
                yield kernel_name(self._host, source), use
            if kind == "devtmpfs":  # how a CSI driver hands a raw disk to a pod
                yield os.path.basename(root), use

    @functools.cached_property
    def _first_program(self) -> str:
        comm = self._host.path("/proc/1/comm")
        return read(comm) if comm.exists() else ""

    def _swaps(self) -> Iterator[tuple[str, str]]:
        try:
            lines = read(self._host.path("/proc/swaps")).split("\n")[1:]
        except FileNotFoundError:  # a kernel built without swap
            return
        for path, kind, *_ in map(str.split, lines):
            if kind != "file":  # a file's disk is mounted
                yield kernel_name(self._host, _unescaped(path).removesuffix(" (deleted)")), "is swap"

    def _loops(self) -> Iterator[tuple[str, str]]:
        """A loop device is not among the holders of what it is stacked on."""
        for loop in self._host.path("/sys/class/block").glob("loop*"):
            try:
                path = read(self._host.path(f"/sys/class/block/{loop.name}/loop/backing_file"))
            except FileNotFoundError:  # it is free
                continue
            if path.startswith("/dev/"):
                yield kernel_name(self._host, path), f"is under {loop.name}"


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)
