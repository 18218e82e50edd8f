"""The `host` driver, which offers the device nodes that the rules in its config match.

Each `discover` scans the host once. It first finds the devices that pods hold, by their hardware, and then adds what
the rules match. The driver has no `prepare` or `release`, because a container needs only its devices' edits.

Other drivers subclass `HostDevices` to filter its devices or to add hooks, as docs/hardware.md shows.
"""

import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import devlet
from devlet.drivers.host.bus_rules import match_bus
from devlet.drivers.host.candidates import Candidate
from devlet.drivers.host.held import HeldDevice, merge_with_held, refresh_held
from devlet.drivers.host.identity import Identities
from devlet.drivers.host.path_rules import match_paths
from devlet.drivers.host.scan import Scan
from devlet.drivers.host.settings import HostSettings, Member, Rule, listed
from devlet.hardware import udev
from devlet.hardware.alignment import aligned
from devlet.model.allocation import Params
from devlet.model.extensions import DeclaresSize, Size
from devlet.model.kubevirt import HostDevice, ServesKubeVirt


def _with_names(candidate: Candidate, serials: Mapping[str, str]) -> devlet.Device:
    """The device with `occupies` filled in. `serials` maps the name of a USB port to a name made of a serial.

    A USB device gets both names, because after a replug another driver may see it on its new port before this one does.
    """
    names = set(candidate.hardware_names)
    for name in candidate.hardware_names:
        port = "/".join(name.split("/")[:2])
        if port in serials:
            names.add(serials[port] + name.removeprefix(port))
    return replace(candidate.device, occupies=tuple(sorted(names)))


class HostDevices(devlet.Driver[Params], DeclaresSize, ServesKubeVirt):
    """The driver behind `type: host`. A subclass that takes claim parameters names them: `HostDevices[Params]`."""

    settings: HostSettings
    watch_subsystems = ("usb", "pci", "tty", "video4linux", "hidraw", "sound", "dvb", "uio", "drm", "accel", "vfio-dev")
    # The kernel gives ttyUSB0 to the next adapter as soon as that name is free.
    discover_before_use = True
    _folders: Sequence[str] = ("/dev",)

    @cached_property
    def _identities(self) -> Identities:
        """This is not made in `__init__`, so that a subclass need not call that."""
        return Identities()

    @property
    def watch_paths(self) -> Sequence[str]:  # type: ignore[override]
        return self._folders

    @property
    def fixed_resources(self) -> Sequence[str]:  # type: ignore[override]
        return tuple(self.settings.resources)

    @classmethod
    def size_of(cls, settings: HostSettings) -> Size:
        rules = [rule for rules in settings.resources.values() for rule in listed(rules)]
        return Size(resources=len(settings.resources), devices=len(rules), shares=sum(rule.shares for rule in rules))

    @classmethod
    def host_device(cls, device: devlet.Device) -> HostDevice | None:
        for node in device.edits.device_nodes:
            if usb := re.fullmatch("/dev/bus/usb/([0-9]+)/([0-9]+)", node.host_path):
                # QEMU runs as user 107. KubeVirt changes the owner of VFIO nodes in the pod, but not of USB nodes
                # (pkg/virt-handler/non-root.go), so the rule must have a mode.
                is_open = (node.mode or 0) & stat.S_IWOTH and "product" in device.attributes
                model = f"{device.attributes['vendor']}:{device.attributes['product']}" if is_open else None
                return HostDevice("usb", f"{int(usb[1])}:{int(usb[2])}", model)
        return None

    def manifests(self) -> devlet.Manifests:
        rules = [rule for rules in self.settings.resources.values() for rule in listed(rules)]
        members = [member for rule in rules for member in (*listed(rule.path), *(rule.group or ()), *rule.mounts)]
        paths = [each if isinstance(each, str) else each.path for each in members]
        mounts = devlet.Manifests.to_see("/dev", "/sys", *paths, *(udev.DATABASE for rule in rules if rule.udev))
        # Under the Device Plugin API, the agent applies a mode by making a copy of the node.
        has_mode = any(each.mode for each in (*rules, *members) if isinstance(each, Rule | Member))
        return replace(mounts, capabilities=["MKNOD"]) if has_mode else mounts

    def discover(self) -> Iterator[devlet.Device | devlet.Skipped]:
        scan = Scan(self.host)
        self._identities.record_twins(scan.usb)
        held = self._held(scan)
        found = list(self._matches(scan))
        merged = list(merge_with_held(held, [item for item in found if isinstance(item, Candidate)]))
        serials = self._identities.serial_names(scan.usb)
        self._folders = sorted(scan.folders)
        yield from (aligned(self.host, _with_names(item, serials)) for item in merged if isinstance(item, Candidate))
        yield from dict.fromkeys(item for item in (*found, *merged) if isinstance(item, devlet.Skipped))

    def _matches(self, scan: Scan) -> Iterator[Candidate | devlet.Skipped]:
        for resource, rules in self.settings.resources.items():
            for rule in listed(rules):
                if rule.usb or rule.pci:
                    found = match_bus(resource, rule, listed(rules), scan, self._identities)
                else:
                    found = match_paths(resource, rule, scan, self._identities)
                for item in found:
                    if isinstance(item, Candidate) and rule.shares > 1:
                        data = {**item.device.data, "neighbours": list(self.settings.resources)}
                        item = replace(item, device=replace(item.device, data=data))
                    yield item

    def _held(self, scan: Scan) -> list[HeldDevice]:
        allocations = self.allocations
        devices = {device.id: device for allocation in allocations for device in allocation.devices}
        replayed = {device.id for each in allocations if each.api == "device-plugin" for device in each.devices}
        if not devices:  # This also keeps a dry run from writing a file.
            self._identities.keep_moves_of(())
            return []
        file = self.host.path(f"{self.host.directory}/identities.json")
        self._identities.load(file)
        held = [refresh_held(device, device.id in replayed, scan, self._identities) for device in devices.values()]
        self._identities.keep_moves_of(devices)
        self._identities.save(file)
        return held
