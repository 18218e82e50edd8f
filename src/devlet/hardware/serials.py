"""Reads the serial numbers of a disk, and checks a link such as /dev/disk/by-id/virtio-SERIAL against them.

udev moves links some time after a disk has changed, and the kernel reuses names such as vdb. So a link can lead to
another volume than the one that it names. Only a link whose name is known to contain a serial can be checked.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from devlet.hardware.disks import Disk
from devlet.hardware.sysfs import replaced

# The lengths at which virtio disks, and QEMU's SCSI disks, cut a serial short.
_TRUNCATED_LENGTHS = (20, 36)
_VOLUME_ID = re.compile(r"(?<![a-z0-9])vol-?([0-9a-f]{17}|[0-9a-f]{8}|[0-9a-z]{5})$")


def serials_of(disk: Disk) -> list[str]:
    """The serials that the disk reports. A SCSI disk may have two, and udev makes links from either."""

    def content(name: str) -> bytes:
        with contextlib.suppress(OSError):
            return (disk.whole_folder / name).read_bytes()
        return b""

    found = [content("serial"), content("device/serial"), content("device/vpd_pg80")[4:]]
    found += _vendor_names(content("device/vpd_pg83"))
    texts = (replaced(serial).strip("\0 \n") for serial in found)
    return list(dict.fromkeys(filter(normalized, texts)))


def _vendor_names(page: bytes) -> Iterator[bytes]:
    """The vendor-specific entries of SCSI's identification page. Each has a header of four bytes, as the page has."""
    rest = page[4:]
    while len(rest) >= 4:
        encoding, kind, _, length = rest[:4]
        name, rest = rest[4 : 4 + length], rest[4 + length :]
        if kind & 0xF == 0:
            yield name.hex().encode() if encoding & 0xF == 1 else name


def link_matches_serial(link: str, disk: Disk, serials: list[str]) -> bool | None:
    """Whether the name of `link` contains one of the disk's serials. None if such a name cannot be checked."""
    path = PurePosixPath(link)
    if serials and path.parent.name == "by-id" and (claimed := _claimed_serials(path.name, disk)):
        return any(same_serial(claim, serial) for claim in claimed for serial in serials)
    # In any folder, a link that ends in a volume ID can be compared with a serial that is an ID of the same length.
    if named := _VOLUME_ID.search(path.name):
        ids = [found[1] for found in map(_VOLUME_ID.fullmatch, serials) if found and len(found[1]) == len(named[1])]
        return named[1] in ids if ids else None
    return None


def _claimed_serials(name: str, disk: Disk) -> list[str]:
    """Every text in a link's name that could be the serial. Empty if udev put no serial in such a name."""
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
    """Whether two serials are equal, apart from case, punctuation and a disk's limit on their length."""
    return normalized(one) == normalized(other) or any(
        len(short) in _TRUNCATED_LENGTHS and normalized(long).startswith(normalized(short))
        for short, long in ((one, other), (other, one))
    )


def normalized(serial: str) -> str:
    """The letters and digits of a serial. udev replaces or escapes punctuation, and AWS drops the dash."""
    return re.sub(r"\\x[0-9a-f]{2}|[^a-z0-9]", "", serial.lower())
