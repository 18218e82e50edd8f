"""The `host` driver. It has no `prepare` or `release`: a container simply gets its devices' edits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import devlet
from devlet.drivers.host.bus_rules import match_bus
from devlet.drivers.host.held import HeldDevice, follow, settle
from devlet.drivers.host.identity import Identities
from devlet.drivers.host.offer import Offer
from devlet.drivers.host.path_rules import match_paths
from devlet.drivers.host.scan import Scan
from devlet.drivers.host.settings import HostSettings, listed


def _with_names(offer: Offer, serials: Mapping[str, str]) -> devlet.Device:
    """A USB device is named by its serial too. Another entry may see it on a new port before this one does."""
    names = set(offer.keys)
    for key in offer.keys:
        port = "/".join(key.split("/")[:2])
        if port in serials:
            names.add(serials[port] + key.removeprefix(port))
    return replace(offer.device, occupies=tuple(sorted(names)))


class HostDevices(devlet.Driver[None]):
    settings: HostSettings
    watch_subsystems = ("usb", "pci", "tty", "video4linux", "hidraw", "sound", "drm", "accel", "vfio-dev")
    # The kernel gives ttyUSB0 to the next stick as soon as it is free.
    discover_before_use = True

    def __init__(self) -> None:
        self._identities = Identities()
        self._folders: Sequence[str] = ("/dev",)

    @property
    def watch_paths(self) -> Sequence[str]:  # type: ignore[override]
        return self._folders

    @property
    def fixed_resources(self) -> Sequence[str]:  # type: ignore[override]
        return tuple(self.settings.resources)

    def manifests(self) -> devlet.Manifests:
        rules = [rule for rules in self.settings.resources.values() for rule in listed(rules)]
        members = [member for rule in rules for member in (*listed(rule.path), *(rule.group or ()), *rule.mounts)]
        return devlet.Manifests.to_see(
            "/dev", "/sys", *(each if isinstance(each, str) else each.path for each in members)
        )

    def discover(self) -> Iterator[devlet.Device | devlet.Skipped]:
        scan = Scan(self.host)
        self._identities.observe(scan.usb)
        held = self._held(scan)
        found = list(self._matches(scan))
        settled = list(settle(held, [item for item in found if isinstance(item, Offer)]))
        serials = self._identities.serial_names(scan.usb)
        self._folders = sorted(scan.folders)
        yield from (_with_names(item, serials) for item in settled if isinstance(item, Offer))
        yield from dict.fromkeys(item for item in (*found, *settled) if isinstance(item, devlet.Skipped))

    def _matches(self, scan: Scan) -> Iterator[Offer | devlet.Skipped]:
        for resource, rules in self.settings.resources.items():
            for rule in listed(rules):
                if rule.usb or rule.pci:
                    found = match_bus(resource, rule, listed(rules), scan, self._identities)
                else:
                    found = match_paths(resource, rule, scan, self._identities)
                for item in found:
                    if isinstance(item, Offer) and rule.shares > 1:
                        data = {**item.device.data, "neighbours": list(self.settings.resources)}
                        item = replace(item, device=replace(item.device, data=data))
                    yield item

    def _held(self, scan: Scan) -> list[HeldDevice]:
        allocations = self.allocations
        devices = {device.id: device for allocation in allocations for device in allocation.devices}
        replayed = {device.id for each in allocations if each.api == "device-plugin" for device in each.devices}
        if not devices:  # and so a dry run writes nothing
            self._identities.keep_moves_of(())
            return []
        file = self.host.path(f"{self.host.directory}/identities.json")
        self._identities.load(file)
        held = [follow(device, device.id in replayed, scan, self._identities) for device in devices.values()]
        self._identities.keep_moves_of(devices)
        self._identities.save(file)
        return held
