"""The serial numbers of a disk, and whether a link leads to the disk that it names.

udev moves links some time after a disk has changed, and the kernel reuses names, so a link can lead to another volume.
Only a link whose name is known to hold a serial is judged: any other says nothing that a disk could contradict.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from devlet.hardware.disks import Disk

# Where virtio, and QEMU's SCSI disks, cut a serial short.
_CUTS = (20, 36)
_VOLUME_ID = re.compile(r"(?<![a-z0-9])vol-?([0-9a-f]{17}|[0-9a-f]{8}|[0-9a-z]{5})$")


def serials_of(disk: Disk) -> list[str]:
    """What the disk calls itself. A SCSI disk may have two names, and udev makes links from either."""

    def content(name: str) -> bytes:
        with contextlib.suppress(OSError):
            return (disk.whole_folder / name).read_bytes()
        return b""

    found = [content("serial"), content("device/serial"), content("device/vpd_pg80")[4:]]
    found += _vendor_names(content("device/vpd_pg83"))
    texts = (serial.decode(errors="replace").strip("\0 \n") for serial in found)
    return list(dict.fromkeys(filter(plain, texts)))


def _vendor_names(page: bytes) -> Iterator[bytes]:
    """The vendor-specific entries of SCSI's identification page. Each has a header of four bytes, as the page has."""
    rest = page[4:]
    while len(rest) >= 4:
        encoding, kind, _, length = rest[:4]
        name, rest = rest[4 : 4 + length], rest[4 + length :]
        if kind & 0xF == 0:
            yield name.hex().encode() if encoding & 0xF == 1 else name


def agrees(link: str, disk: Disk, serials: list[str]) -> bool | None:
    """None if there is no telling."""
    path = PurePosixPath(link)
    if serials and path.parent.name == "by-id" and (claimed := _claimed_serials(path.name, disk)):
        return any(same_serial(claim, serial) for claim in claimed for serial in serials)
    # In any folder, a link that ends in a volume ID can be held against a serial that is one of the same kind.
    if named := _VOLUME_ID.search(path.name):
        ids = [found[1] for found in map(_VOLUME_ID.fullmatch, serials) if found and len(found[1]) == len(named[1])]
        return named[1] in ids if ids else None
    return None


def _claimed_serials(name: str, disk: Disk) -> list[str]:
    """Each way to read a serial out of a name that udev gave."""
    bus, _, rest = name.partition("-")
    # On GCE all NVMe disks share one serial, and the name in the link is not in sysfs.
    if bus in ("google", "scsi") and disk.name.startswith("nvme"):
        return []
    if bus in ("virtio", "google"):
        return [rest]
    # MODEL_SERIAL, where either may hold a '_'. NVMe may add the namespace.
    if re.match(r"scsi-[0S].*_|nvme-(?!eui\.|nvme\.|uuid\.).*_", name):
        wholes = {rest, re.sub(r"(_|-ns-)[0-9]+$", "", rest)} if bus == "nvme" else {rest}
        return [whole[gap.end() :] for whole in wholes for gap in re.finditer("^|_", whole)]
    return []


def same_serial(one: str, other: str) -> bool:
    return plain(one) == plain(other) or any(
        len(short) in _CUTS and plain(long).startswith(plain(short)) for short, long in ((one, other), (other, one))
    )


def plain(serial: str) -> str:
    """udev replaces or escapes punctuation, and AWS drops the dash."""
    return re.sub(r"\\x[0-9a-f]{2}|[^a-z0-9]", "", serial.lower())
