"""The driver that serves one resource of generic-device-plugin's config.

It offers the same device IDs and gives a container the same files as that plugin does, so that running pods keep their
devices when devlet replaces it. A "unit" is one set of matched files that a container gets together.

A unit's ID is made of its paths, so plugging in a device can replace a unit that a pod holds with another. That plugin
never checks a container that restarts, but devlet does. So a held unit stays for its pods while its files do.
"""

import os
from collections.abc import Iterator, Sequence

import devlet
from devlet.drivers.compatible.generic_settings import GenericSettings
from devlet.drivers.compatible.overlaps import WarningLog, overlap_warnings
from devlet.drivers.compatible.units import Matcher, Unit
from devlet.model.extensions import DeclaresSize, HeldOnly, Size

# The longest device id that devlet takes, and the longest attribute value that a ResourceSlice takes.
_ID_LIMIT = 256
_ATTRIBUTE_BYTES = 64


class GenericDevicePlugin(devlet.Driver[None], DeclaresSize):
    settings: GenericSettings

    @classmethod
    def size_of(cls, settings: GenericSettings) -> Size:
        groups = settings.resource.groups
        return Size(resources=1, devices=len(groups), shares=sum(group.count for group in groups))

    def __init__(self) -> None:
        self._warnings = WarningLog()

    @property
    def fixed_resources(self) -> Sequence[str]:  # type: ignore[override]
        return [self.settings.resource.name]

    @property
    def watch_subsystems(self) -> Sequence[str]:  # type: ignore[override]
        return ["usb"] if any(group.usb for group in self.settings.resource.groups) else []

    def manifests(self) -> devlet.Manifests:
        paths = [rule.path for group in self.settings.resource.groups for rule in group.paths]
        return devlet.Manifests.to_see("/dev", "/sys", *paths)

    def discover(self) -> Iterator[devlet.Device | devlet.Skipped]:
        settings, matcher = self.settings, Matcher(self.host)
        name = settings.resource.name
        units, skipped = matcher.match(settings.resource)
        self.watch_paths = sorted(matcher.scan.folders)
        warnings = list(_merged_usb_warnings(name, units))
        if settings.others is not None:
            every = {name: units} | {other.name: matcher.match(other)[0] for other in settings.others}
            nodes = ((each, node) for each, own in every.items() for unit in own for node in unit.edits.device_nodes)
            warnings += overlap_warnings(self.host, {(resource, node.host_path) for resource, node in nodes})
        self._warnings.update(warnings)
        yield from skipped
        devices = [_device(name, unit) for unit in units]
        yield from devices
        held = {device.id: device for allocation in self.allocations for device in allocation.devices}
        for id in sorted(held.keys() - {device.id for device in devices}):
            if matcher.still_matches(settings.resource, _files(held[id])):
                yield HeldOnly(id, name, edits=held[id].edits, occupies=held[id].occupies, shares_hardware=True)
                yield devlet.Skipped(id, "its files are grouped differently now, so only the pods that hold it have it")


def _files(device: devlet.Device) -> set[str]:
    return {node.host_path for node in device.edits.device_nodes} | {mount.host_path for mount in device.edits.mounts}


def _merged_usb_warnings(resource: str, units: Sequence[Unit]) -> Iterator[str]:
    for unit in units:
        if len(unit.usb_devices) > 1:
            ports = ", ".join(device.port for device in unit.usb_devices)
            fix = "for one device each, see 'devlet convert'"
            yield f"the USB devices on ports {ports} are one device of {resource}, and go to the same pod; {fix}"


def _device(resource: str, unit: Unit) -> devlet.Device:
    slots, id = unit.slot_ids(), "+".join(unit.paths)
    attributes = {"path": unit.paths[0]}
    if len(unit.usb_devices) == 1:
        [only] = unit.usb_devices
        attributes |= {"vendor": only.vendor, "product": only.product, "serial": only.serial, "port": only.port}
    return devlet.Device(
        id=id if len(id) <= _ID_LIMIT else slots[0],
        resource=resource,
        attributes={key: text for key, text in attributes.items() if 0 < len(os.fsencode(text)) <= _ATTRIBUTE_BYTES},
        shares=unit.copies,
        slot_ids=slots,
        edits=unit.edits,
        shares_hardware=True,  # the original lets several resources, and several groups, offer one file
    )
