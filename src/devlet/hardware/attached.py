"""Finds the disks that Kubernetes' own storage has attached to this node, so that the agent does not offer them.

Kubernetes does not record which disk a volume is. It names a volume by its handle, an ID that the CSI driver chose, and
only that driver knows how to find the disk. But most drivers find it by a serial or a link that contains the handle,
and so does this module. While the disk of an attached volume cannot be found, any disk may be that volume.
"""

import contextlib
import hashlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import msgspec

from devlet.hardware import udev
from devlet.hardware.disks import Disk, all_disks, disk_at
from devlet.hardware.serials import normalized, same_serial, serials_of
from devlet.hardware.sysfs import HostFiles

_BY_ID = "/dev/disk/by-id"
# These drivers give each disk its handle as its serial, so a disk with another serial is not one of theirs.
_HANDLE_IS_SERIAL = frozenset({"ebs.csi.aws.com", "csi.hetzner.cloud", "cinder.csi.openstack.org"})
# The kubelet's built-in plugins have no VolumeAttachments. Their disks have such a folder in their sysfs path.
TRANSPORTS = {"kubernetes.io/iscsi": r"session\d+", "kubernetes.io/fc": r"rport-.+"}
# A shorter handle could be part of another disk's name by chance.
_SHORTEST_RELIABLE_HANDLE = 6


class Attachment(msgspec.Struct, frozen=True):
    """A volume that Kubernetes has attached to this node, or is about to."""

    source: str
    """The Kubernetes object that tells of the attachment, for messages."""
    driver: str
    handle: str = ""
    """The CSI driver's ID for the volume. Empty if it is not known."""
    persistent_volume: str = ""
    device_paths: tuple[str, ...] = ()

    @property
    def short_handle(self) -> str:
        """The last part of the handle. Some handles are paths, such as projects/p/zones/z/disks/data."""
        return self.handle.rstrip("/").rpartition("/")[2]


class AttachedDisks:
    """The disks that are, or may be, attached volumes, at one moment.

    `mounted` has the names in the mount points of the CSI volumes that the kubelet has mounted. `links` are links to
    disks whose names may contain a handle, in addition to those in /dev/disk/by-id.
    """

    def __init__(
        self, host: HostFiles, attachments: Sequence[Attachment], mounted: Collection[str], links: Iterable[str]
    ) -> None:
        self._host = host
        self._names: dict[str, set[str]] = defaultdict(set)
        self._owners: dict[str, Attachment] = {}
        self._unlocated: list[Attachment] = []
        if attachments:
            self._read_names(links)
        for attachment in attachments:
            is_mounted = any(name in mounted for name in _mount_names(attachment))
            # A mounted volume is on a disk that counts as in use, or on no disk at all.
            if not self._locate(attachment) and not is_mounted:
                self._unlocated.append(attachment)

    def _read_names(self, links: Iterable[str]) -> None:
        """Collect the serials and link names of every disk."""
        for each in all_disks(self._host):
            self._names[each.whole_folder.name].update(serials_of(each))
        for link in {*links, *(f"{_BY_ID}/{path.name}" for path in self._host.path(_BY_ID).glob("*"))}:
            if link != self._host.resolve(link) and (disk := self._disk_at(link)):
                # udev puts a prefix before the disk's name, and both may contain '-' and '_'.
                name = posixpath.basename(link)
                self._names[disk.whole_folder.name].update(name[gap.end() :] for gap in re.finditer("^|[-_]", name))

    def _disk_at(self, path: str) -> Disk | None:
        with contextlib.suppress(OSError, ValueError):
            return None if udev.stale_link(self._host, path) else disk_at(self._host, path)
        return None

    def _locate(self, attachment: Attachment) -> bool:
        """Record each disk that may be the attachment's. Returns True if one of them certainly is."""
        is_sure, handle = False, attachment.short_handle
        for disk_name, names in self._names.items() if normalized(handle) else ():
            if any(same_serial(handle, name) for name in names):
                self._owners.setdefault(disk_name, attachment)
                is_sure = is_sure or len(handle) >= _SHORTEST_RELIABLE_HANDLE
        for path in attachment.device_paths:
            if disk := self._disk_at(path):
                self._owners.setdefault(disk.whole_folder.name, attachment)
                # A name such as /dev/vdb is only what the cloud asked for. The kernel may have chosen another.
                is_sure = is_sure or path.startswith("/dev/disk/")
        return is_sure

    def reason(self, disk: Disk) -> str | None:
        """Why the disk is, or may be, a volume of Kubernetes' own."""
        name = disk.whole_folder.name
        if owner := self._owners.get(name):
            return f"Kubernetes has attached it: {name} is the volume of {owner.source}"
        for attachment in self._unlocated:
            if transport := TRANSPORTS.get(attachment.driver):
                may_be = any(re.fullmatch(transport, part) for part in disk.folder.parts)
            else:
                may_be = not (attachment.driver in _HANDLE_IS_SERIAL and attachment.handle and self._names[name])
            if may_be:
                return (
                    f"cannot tell whether Kubernetes has attached it: {name} may be the volume of {attachment.source}, "
                    "which names no disk here and is not mounted yet"
                )
        return None


def _mount_names(attachment: Attachment) -> list[str]:
    """The kubelet names a CSI volume's mount points after its PersistentVolume, or after its handle's SHA-256."""
    return [attachment.persistent_volume, hashlib.sha256(attachment.handle.encode()).hexdigest()]
