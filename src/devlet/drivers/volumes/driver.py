"""Each attached disk as a resource of its own, so that a pod goes wherever its disk is."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

import devlet
from devlet.drivers.volumes.disks import Disk, Unfit, disk_at
from devlet.drivers.volumes.serials import agrees, serials_of
from devlet.drivers.volumes.usage import Usage

_RESOURCE_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9._]{0,61}[A-Za-z0-9])?")


@dataclass(frozen=True)
class VolumeSettings:
    """The defaults are what brightbox-volume-device-plugin does."""

    directory: Annotated[str, Meta(description="The host folder that has a link for each disk.")] = "/dev/disk/by-id"
    match: Annotated[str, Meta(description="Searched for in each link's name. The matched text is the ID.")] = (
        "vol-.{5}$"
    )

    def __post_init__(self) -> None:
        if not self.directory.startswith("/") or ".." in self.directory.split("/") or "\0" in self.directory:
            raise ValueError(f"directory: {self.directory!r:.80} cannot be used; give an absolute path without '..'")
        try:
            pattern = re.compile(self.match)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"match: it is no regular expression ({error}); write it like 'vol-.{{5}}$'") from None
        if pattern.search(""):
            raise ValueError("match: it can match no text at all, which names no volume; write it like 'vol-.{5}$'")


@dataclass(frozen=True)
class Volume:
    id: str
    link: str
    disk: Disk
    serials: list[str]
    genuine: bool | None
    """Whether the disk's serial is the one in the link's name. None if there is no telling."""


class Volumes(devlet.Driver[None]):
    name = "volumes.brightbox.com"
    settings: VolumeSettings
    requires_allowed_namespaces = True
    watch_subsystems = ("block",)
    # Mounts send no event, and a link that was right a moment ago may now lead to someone else's data.
    discover_before_use = True

    @property
    def watch_paths(self) -> Sequence[str]:  # type: ignore[override]
        return [self.settings.directory]

    def manifests(self) -> devlet.Manifests:
        # udev's records are the only sign of a ZFS pool's disks.
        return devlet.Manifests.to_see("/dev", "/sys", "/run/udev/data", f"{self.settings.directory}/*")

    def discover(self) -> Iterator[devlet.Device | devlet.Skipped]:
        volumes = yield from self._volumes()
        held = {device.id: device.data for allocation in self.allocations for device in allocation.devices}
        usage = Usage(self.host)
        owners: dict[str, str] = {}
        # Of several names for one disk, the one that a pod holds comes first, and then one that the disk confirms.
        for volume in sorted(volumes, key=lambda volume: (volume.id not in held, not volume.genuine, volume.id)):
            disk = volume.disk
            # What uses a held disk may be its pod. That is no excuse if the link has moved to an unknown disk.
            is_pods = volume.id in held and (volume.genuine or held[volume.id] == {"disk": disk.name})
            if volume.genuine is False:
                serial = " or ".join(f"{serial!r:.80}" for serial in volume.serials)
                yield _device(volume, f"the link for {volume.id} leads to {disk.name}, whose serial is {serial}")
            elif (owner := owners.setdefault(disk.name, volume.id)) != volume.id:
                yield devlet.Skipped(volume.id, f"{disk.name} is also {owner}, and one disk is one device")
            elif is_pods or not (use := usage.of(disk)):
                yield _device(volume)
            else:
                yield _device(volume, use) if volume.id in held else devlet.Skipped(volume.id, use)

    async def release(self, allocation: devlet.Allocation[None]) -> None:
        """The data stays as it is. But whatever still uses the disk is no longer its holder."""
        self.changed()

    def _volumes(self) -> Generator[devlet.Skipped, None, list[Volume]]:
        by_id: dict[str, list[Volume]] = defaultdict(list)
        for link, id in (yield from self._links()).items():
            try:
                if not _RESOURCE_NAME.fullmatch(id):
                    rule = "1 to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
                    raise Unfit(f"{id!r} cannot be a resource's name; make 'match' find {rule}")
                disk = disk_at(self.host, link)
            except Unfit as reason:
                yield devlet.Skipped(posixpath.basename(link), str(reason))
                continue
            serials = serials_of(disk)
            by_id[id].append(Volume(id, link, disk, serials, agrees(link, disk, serials)))
        volumes = []
        for id, found in by_id.items():
            if len(disks := sorted({volume.disk.name for volume in found})) > 1:
                yield devlet.Skipped(id, f"its links lead to {' and '.join(disks)}; make 'match' tell them apart")
            else:
                volumes.append(min(found, key=lambda volume: (volume.genuine is not False, len(volume.link))))
        return volumes

    def _links(self) -> Generator[devlet.Skipped, None, dict[str, str]]:
        """The matched text of each link."""
        folder, match = posixpath.normpath(self.settings.directory), self.settings.match
        try:
            names = sorted(os.listdir(self.host.path(folder)))
        except OSError as error:  # udev removes the folder with its last link
            yield devlet.Skipped(folder, f"it cannot be read: {error.strerror}")
            return {}
        links = {posixpath.join(folder, name): found[0] for name in names if (found := re.search(match, name))}
        if not links:
            present = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
            yield devlet.Skipped(folder, f"no link matches '{match}'; it has {present or 'none'}")
        return links


def _device(volume: Volume, fault: str | None = None) -> devlet.Device:
    return devlet.Device(
        id=volume.id,
        resource=volume.id,
        capacity={"size": _quantity(volume.disk.size)},
        # The node that was checked, and not the link, which could move before the runtime follows it.
        edits=devlet.Edits(device_nodes=[devlet.DeviceNode(volume.disk.node, volume.link)]),
        fault=fault,
        data={"disk": volume.disk.name},
    )


def _quantity(size: int) -> str:
    for unit, scale in (("Ti", 2**40), ("Gi", 2**30), ("Mi", 2**20), ("Ki", 2**10)):
        if size % scale == 0:
            return f"{size // scale}{unit}"
    return str(size)
