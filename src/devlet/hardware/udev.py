"""Reads udev's database, and tells whether a record or a link in /dev was made for the device that it leads to now.

udev keeps one file, a record, for each device. It holds the links, tags and properties that udev's rules gave the
device. The format is in systemd's src/libsystemd/sd-device/device-private.c.

udev handles the kernel's events some time after they happen, and the kernel gives a free name such as vdb to the next
disk at once. Until udev catches up, the old disk's links and its record therefore seem to belong to the new disk. A pod
that was given such a link would get someone else's data.
"""

import os
import posixpath
import re
from collections.abc import Mapping

import msgspec

from devlet.hardware import sysfs
from devlet.hardware.devices import SysfsDevice, UsbDevice
from devlet.hardware.disks import Disk, disk_at, disk_named
from devlet.hardware.serials import normalized
from devlet.hardware.sysfs import HostFiles

DATABASE = "/run/udev/data"

# Before systemd 251 a record does not name its disk. So this process remembers, for each record's file, the version
# that it last read and the disk that was there then.
_first_seen_with: dict[str, tuple[tuple[int, int], str]] = {}


class UdevRecord(msgspec.Struct, frozen=True):
    """What udev knows about one device."""

    properties: Mapping[str, str]
    links: frozenset[str]
    """The host paths of the links that udev made to the device's node."""
    tags: frozenset[str]


def _read_record(host: HostFiles, name: str) -> UdevRecord:
    lines = sysfs.read(host.path(f"{DATABASE}/{name}")).split("\n")
    return UdevRecord(
        properties=dict(line[2:].partition("=")[::2] for line in lines if line.startswith("E:")),
        links=frozenset(f"/dev/{line[2:]}" for line in lines if line.startswith("S:")),
        tags=frozenset(line[2:] for line in lines if line.startswith("G:")),
    )


def udev_record(host: HostFiles, device: SysfsDevice) -> UdevRecord | None:
    """udev's record of `device`, with the kernel's properties added. None if udev has not handled the device yet."""
    kernel = device.uevent | {"SUBSYSTEM": device.subsystem or ""}
    if "MAJOR" in kernel:
        name = f"{'b' if kernel['SUBSYSTEM'] == 'block' else 'c'}{kernel['MAJOR']}:{kernel['MINOR']}"
    elif "IFINDEX" in kernel:
        name = f"n{kernel['IFINDEX']}"
    else:
        name = f"+{kernel['SUBSYSTEM']}:{device.name}"
    try:
        record = _read_record(host, name)
    except FileNotFoundError:
        return None
    return msgspec.structs.replace(record, properties={**kernel, **record.properties})


def record_of(host: HostFiles, disk: Disk) -> UdevRecord:
    """Raises FileNotFoundError if udev has not handled the disk yet, or if the node has no udev."""
    return _read_record(host, f"b{disk.number}")


def _current_record(host: HostFiles, disk: Disk) -> UdevRecord | None:
    """The disk's record, or None if udev wrote it for an earlier disk that had the same device number."""
    path = host.path(f"{DATABASE}/b{disk.number}")
    # The version is taken first. If udev replaces the file in between, the next call sees a new version.
    status, record = os.stat(path), record_of(host, disk)
    made_for = {found[1] for link in record.links if (found := re.match(r"/dev/disk/by-diskseq/(\d+)", link))}
    if made_for and disk.diskseq:
        return record if disk.diskseq in made_for else None
    version = status.st_ino, status.st_mtime_ns
    if str(path) not in _first_seen_with or _first_seen_with[str(path)][0] != version:
        # The disk is read again, because `disk` may be older than the record.
        _first_seen_with[str(path)] = version, disk_named(host, disk.name).instance
    return record if _first_seen_with[str(path)][1] == disk.instance else None


def is_outdated(host: HostFiles, device: SysfsDevice, record: UdevRecord) -> bool:
    """True if udev wrote `record` for an earlier disk or USB device that had the same device number.

    Raises OSError if the device has gone.
    """
    properties, owner = record.properties, device.owner
    if properties["SUBSYSTEM"] == "block":
        return _current_record(host, disk_named(host, posixpath.basename(device.path))) is None
    if not isinstance(owner, UsbDevice) or properties.get("ID_BUS") != "usb":
        return False
    # udev's usb_id and path_id copy these from sysfs. ID_PATH has 0 in place of the number of the USB bus.
    ports = re.findall("-usb-0:([0-9.]+)", properties.get("ID_PATH", ""))
    pairs = [
        (properties.get("ID_VENDOR_ID"), owner.vendor),
        (properties.get("ID_MODEL_ID"), owner.product),
        (properties.get("ID_SERIAL_SHORT"), owner.serial or ""),
    ]
    moved = bool(ports) and ports[-1] != owner.name.partition("-")[2]
    return moved or any(recorded and normalized(recorded) != normalized(actual) for recorded, actual in pairs)


def link_problem(host: HostFiles, link: str, disk: Disk) -> str | None:
    """Why `link` cannot be trusted to mean `disk`, which is where it leads at present. None if it can."""
    try:
        record = _current_record(host, disk)
    except FileNotFoundError:
        has_udev = any(host.path(DATABASE).glob("b*"))
        return f"{link} leads to {disk.name}, which udev has not handled yet" if has_udev else None
    except OSError as error:
        return f"cannot tell which disk {link} was made for: {error}"
    if record is None:
        return f"{link} was made for an earlier disk, and udev has not handled the one that is {disk.name} now"
    # Links in other folders may be an administrator's own, which udev knows nothing about.
    if link.startswith("/dev/disk/by-") and link not in record.links:
        return f"{link} leads to {disk.name}, but udev did not make it for that disk"
    return None


def stale_link(host: HostFiles, path: str) -> str | None:
    """`link_problem` for any path. A path that is not a link to a disk has no problem."""
    try:
        if host.resolve(path) == posixpath.normpath(path) or not (disk := disk_at(host, path)):
            return None
    except (OSError, ValueError):
        return None
    return link_problem(host, posixpath.normpath(path), disk)
