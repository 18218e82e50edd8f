"""udev's database, and whether a link still leads to the disk that udev made it for.

udev handles the kernel's events some time after they happen, and the kernel gives a free name such as vdb to the next
disk at once. Until udev catches up, the old disk's links and its record therefore seem to belong to the new disk.
The record's format is in systemd's src/libsystemd/sd-device/device-private.c.
"""

import os
import posixpath
import re
from dataclasses import dataclass

from devlet.hardware.disks import Disk, disk_at, disk_named
from devlet.hardware.sysfs import HostFiles

DATABASE = "/run/udev/data"

# Before systemd 251 a record does not name its disk. So this process remembers, for each record's file, the version
# that it last read and the disk that was there then.
_first_seen_with: dict[str, tuple[tuple[int, int], str]] = {}


@dataclass(frozen=True)
class UdevRecord:
    links: frozenset[str]
    properties: dict[str, str]
    is_current: bool
    """False if udev wrote it for an earlier disk that had the same device number."""


def record_of(host: HostFiles, disk: Disk) -> UdevRecord:
    """Raises FileNotFoundError if udev has not handled the disk yet, or if the node has no udev."""
    path = host.path(f"{DATABASE}/b{disk.number}")
    with path.open("rb") as file:
        status, lines = os.fstat(file.fileno()), os.fsdecode(file.read()).split("\n")
    links = frozenset(f"/dev/{line[2:]}" for line in lines if line.startswith("S:"))
    properties = dict(line[2:].partition("=")[::2] for line in lines if line.startswith("E:"))
    made_for = {found[1] for link in links if (found := re.match(r"/dev/disk/by-diskseq/(\d+)", link))}
    if made_for and disk.diskseq:
        return UdevRecord(links, properties, disk.diskseq in made_for)
    version = status.st_ino, status.st_mtime_ns
    if str(path) not in _first_seen_with or _first_seen_with[str(path)][0] != version:
        # The disk is read again, as `disk` may be older than the record.
        _first_seen_with[str(path)] = version, disk_named(host, disk.name).instance
    return UdevRecord(links, properties, _first_seen_with[str(path)][1] == disk.instance)


def _has_udev(host: HostFiles) -> bool:
    return any(host.path(DATABASE).glob("b*"))


def link_problem(host: HostFiles, link: str, disk: Disk) -> str | None:
    """Why `link` cannot be trusted to mean `disk`, which it leads to now."""
    try:
        record = record_of(host, disk)
    except FileNotFoundError:
        return f"{link} leads to {disk.name}, which udev has not handled yet" if _has_udev(host) else None
    except OSError as error:
        return f"cannot tell which disk {link} was made for: {error}"
    if not record.is_current:
        return f"{link} was made for an earlier disk, and udev has not handled the one that is {disk.name} now"
    # Links elsewhere may be an administrator's own, which udev knows nothing of.
    if link.startswith("/dev/disk/by-") and link not in record.links:
        return f"{link} leads to {disk.name}, but udev did not make it for that disk"
    return None


def stale_link(host: HostFiles, path: str) -> str | None:
    """`link_problem` for any path. None if the path is no link to a disk."""
    try:
        if host.resolve(path) == posixpath.normpath(path) or not (disk := disk_at(host, path)):
            return None
    except (OSError, ValueError):
        return None
    return link_problem(host, posixpath.normpath(path), disk)
