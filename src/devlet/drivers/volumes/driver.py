"""The `volumes` driver, which makes each attached disk a resource, so that a pod goes to the node that has it.

A volume is found by a link, such as /dev/disk/by-id/virtio-vol-ab12c, and the part of the link's name that `match`
finds is its ID. udev moves links some time after a disk has changed, so each link is checked against the disk's serial
or udev's record. A volume whose link may lead to another disk gets a fault, and no container can open it.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from msgspec import Meta

import devlet
from devlet.hardware import udev
from devlet.hardware.alignment import standard_attributes
from devlet.hardware.disks import Disk, disk_at
from devlet.hardware.names import names_of_number
from devlet.hardware.serials import link_matches_serial, serials_of
from devlet.model.names import resource_problem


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
            raise ValueError(f"match: it is not a regular expression ({error}); write it like 'vol-.{{5}}$'") from None
        if pattern.search(""):
            raise ValueError("match: it can match no text at all, which names no volume; write it like 'vol-.{5}$'")


class UnusableLink(Exception):
    """A link leads to no disk that could be offered. The message says why."""


@dataclass(frozen=True)
class Volume:
    id: str
    link: str
    node: str
    """The device file that the link led to when it was checked."""
    disk: Disk
    confirmed: bool
    """Whether the disk's serial is known to be the one in the link's name."""
    fault: str | None
    """Why the link seems to have been made for another disk."""


class Volumes(devlet.Driver[None]):
    name = "volumes.brightbox.com"
    settings: VolumeSettings
    requires_allowed_namespaces = True
    watch_subsystems = ("block",)
    # Mounts send no event, and a link that was right a moment ago may now lead to someone else's data.
    discover_before_use = True
    _awaits_udev = False

    @property
    def watch_paths(self) -> Sequence[str]:  # type: ignore[override]
        # udev's database changes with every pod's network interface, so it is watched only while that matters.
        return [self.settings.directory, *[udev.DATABASE] * self._awaits_udev]

    def manifests(self) -> devlet.Manifests:
        return replace(devlet.Manifests.to_see("/dev", "/sys", f"{self.settings.directory}/*"), disks=True)

    def discover(self) -> Iterator[devlet.Device | devlet.Skipped]:
        """The agent checks that nothing else uses each disk, as it does for every driver."""
        volumes = yield from self._volumes()
        self._awaits_udev = any(volume.fault for volume in volumes)
        held = {device.id for allocation in self.allocations for device in allocation.devices}
        # Where several volumes are one disk, the agent offers the first. So a held one comes first, and then one that
        # the serial confirms.
        for volume in sorted(volumes, key=lambda volume: (volume.id not in held, not volume.confirmed, volume.id)):
            yield self._device(volume)

    def _device(self, volume: Volume) -> devlet.Device:
        number = os.makedev(*map(int, volume.disk.number.split(":")))
        # A stale link occupies nothing, so that it does not keep the disk's real volume from being offered.
        names = () if volume.fault else tuple(sorted(names_of_number(self.host, block=True, number=number)))
        return devlet.Device(
            id=volume.id,
            resource=volume.id,
            # There is no `numa_node`. A pod has no other disk to choose, so the topology manager could only refuse it.
            attributes=standard_attributes(self.host, names),
            capacity={"size": _quantity(volume.disk.size)},
            # The container gets the node that was checked. The link could move before the runtime follows it.
            edits=devlet.Edits(device_nodes=[devlet.DeviceNode(volume.node, volume.link)]),
            fault=volume.fault,
            data={"disk": volume.disk.name},
            occupies=names,
        )

    def _volume(self, id: str, link: str) -> Volume:
        try:
            node = self.host.resolve(link)
            if not self.host.path(node).exists():
                raise UnusableLink(f"it leads to {node}, which does not exist")
            disk = disk_at(self.host, node)
        except (OSError, ValueError) as error:
            raise UnusableLink(f"its disk cannot be examined: {error}") from None
        if disk is None:
            raise UnusableLink(f"it leads to {node}, which is not a disk in the host's /sys/class/block")
        if disk.is_partition:
            raise UnusableLink(f"{disk.name} is a partition")
        if not disk.size:
            raise UnusableLink(f"{disk.name} has a size of 0")
        serials = serials_of(disk)
        confirmed = link_matches_serial(link, disk, serials)
        if confirmed is False:
            serial = " or ".join(f"{serial!r:.80}" for serial in serials)
            fault: str | None = f"the link for {id} leads to {disk.name}, whose serial is {serial}"
        elif confirmed:  # the disk's own serial is better evidence than udev's record, which may be behind
            fault = None
        else:
            fault = udev.link_problem(self.host, link, disk)
        return Volume(id, link, node, disk, bool(confirmed), fault)

    async def release(self, allocation: devlet.Allocation[None]) -> None:
        """Leave the data as it is, and scan again: any use of the disk that remains is no longer its pod's."""
        self.changed()

    def _volumes(self) -> Generator[devlet.Skipped, None, list[Volume]]:
        """Yield the reason for each link that is unusable, and return one volume for each ID."""
        by_id: dict[str, list[Volume]] = defaultdict(list)
        for link, id in (yield from self._links()).items():
            try:
                if problem := resource_problem(id):
                    raise UnusableLink(f"{id!r} cannot be a resource's name; change 'match': {problem}")
                volume = self._volume(id, link)
            except UnusableLink as reason:
                yield devlet.Skipped(posixpath.basename(link), str(reason))
            else:
                by_id[id].append(volume)
        volumes = []
        for id, found in by_id.items():
            if len(disks := sorted({volume.disk.name for volume in found})) > 1:
                yield devlet.Skipped(id, f"its links lead to {' and '.join(disks)}; make 'match' tell them apart")
            else:
                volumes.append(min(found, key=lambda volume: (not volume.fault, len(volume.link))))
        return volumes

    def _links(self) -> Generator[devlet.Skipped, None, dict[str, str]]:
        """Yield the reason if there are no links, and return the ID that `match` finds in each link."""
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


def _quantity(size: int) -> str:
    """A size in bytes as a Kubernetes quantity, in the largest unit that is exact."""
    for unit, scale in (("Ti", 2**40), ("Gi", 2**30), ("Mi", 2**20), ("Ki", 2**10)):
        if size % scale == 0:
            return f"{size // scale}{unit}"
    return str(size)
