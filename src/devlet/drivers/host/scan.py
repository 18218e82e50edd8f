"""Reads the host's files and devices for one run of the `host` driver's `discover`.

A scan reads the USB and PCI buses at most once each, and only if a rule needs them. It records every folder that its
answers depend on. The driver watches those folders, and scans again when one of them changes.
"""

import contextlib
import difflib
import os
import posixpath
from fnmatch import fnmatchcase
from functools import cached_property

import devlet
from devlet.drivers.host.bus_devices import BusDevice, OwnNodes, read_own_nodes, read_pci_devices, read_usb_devices
from devlet.drivers.host.settings import is_glob
from devlet.hardware import SysfsDevice, UdevRecord, device_at, sysfs, udev
from devlet.hardware.devices import devices_with_nodes
from devlet.hardware.names import names_of_path

_PCI_FOLDERS = ("/dev/dri/", "/dev/accel/", "/dev/vfio/")

Owner = tuple[BusDevice, str]
"""The device that a node belongs to, and the node's role: a name such as "1.0/tty" that outlasts a replug."""


class Scan:
    def __init__(self, host: devlet.Host) -> None:
        self.host = host
        self._own_nodes: dict[str, OwnNodes] = {}
        self.folders: set[str] = set()
        """The host folders to watch."""
        self._stale_links: dict[str, str] = {}
        self._targets: dict[str, str | None] = {}
        self._nodes: dict[str, list[str]] = {}

    @cached_property
    def usb(self) -> list[BusDevice]:
        # The kernel also sends uevents for these changes, but they do not reach an agent in a user namespace.
        self.folders.update(["/dev", "/dev/bus/usb", sysfs.USB_DEVICES], self.glob("/dev/bus/usb/*"))
        return read_usb_devices(self.host)

    @cached_property
    def pci(self) -> list[BusDevice]:
        self.folders.update(["/dev", sysfs.PCI_DEVICES])
        return read_pci_devices(self.host)

    @cached_property
    def udev_records(self) -> list[tuple[SysfsDevice, UdevRecord]]:
        """Each device that has a node, and that udev has handled."""
        self.folders.add(udev.DATABASE)
        found = []
        for device in devices_with_nodes(self.host):
            with contextlib.suppress(OSError):  # One record that cannot be read must not hide the others.
                if (record := udev.udev_record(self.host, device)) and "DEVNAME" in record.properties:
                    found.append((device, record))
        return found

    def own_nodes(self, device: BusDevice) -> OwnNodes:
        if device.address not in self._own_nodes:
            self._own_nodes[device.address] = read_own_nodes(self.host, device)
        return self._own_nodes[device.address]

    @cached_property
    def _usb_nodes(self) -> dict[str, Owner]:
        return {node: (device, role) for device in self.usb for role, node in device.nodes.items()}

    @cached_property
    def _pci_nodes(self) -> dict[str, Owner]:
        # The functions of one IOMMU group have the same VFIO node. The first must own it, so it is written last.
        return {node: (device, role) for device in reversed(self.pci) for role, node in device.nodes.items()}

    def owner(self, node: str) -> Owner | None:
        return (self._pci_nodes if node.startswith(_PCI_FOLDERS) else self._usb_nodes).get(node)

    def parent_of(self, node: str) -> str | None:
        """A name for the USB, PCI or platform device that a node belongs to. A virtual device's node has none."""
        if owner := self.owner(node):
            return owner[0].address
        device = device_at(self.host, node)
        if device is None or device.path.startswith("/sys/devices/virtual/"):
            return None
        if device.owner:
            return device.owner.name
        # A node's folder is in its device's, or in a folder there that is named after the node's class.
        return posixpath.dirname(device.path).removesuffix(f"/{device.subsystem}")

    def target(self, path: str) -> str | None:
        """Where `path` leads, or None if nothing is there.

        The result is None too for a link that udev made for a disk that has gone, if a new disk has taken its name.
        """
        if path not in self._targets:
            self._targets[path] = self._follow(path)
        return self._targets[path]

    def _follow(self, path: str) -> str | None:
        self.folders.add(posixpath.dirname(path))
        try:
            target = self.host.resolve(path)
            self.folders.add(posixpath.dirname(target))
            if target != path and (problem := udev.stale_link(self.host, path)):
                self.folders.add(udev.DATABASE)
                self._stale_links[path] = problem
                return None
            return target if self.host.path(target).exists() else None
        except OSError:
            return None

    def names_in(self, folder: str) -> list[str]:
        self.folders.add(folder)
        try:
            return sysfs.names_in(self.host.path(folder))
        except OSError:
            return []

    def glob(self, pattern: str) -> list[str]:
        """The existing paths that match. The standard glob would follow an absolute link out of the host root."""
        paths = ["/"]
        for part in pattern.split("/"):
            if is_glob(part):
                part = part.replace("[^", "[!")
                paths = [posixpath.join(p, name) for p in paths for name in self.names_in(p) if fnmatchcase(name, part)]
            elif part not in ("", "."):
                paths = [posixpath.join(path, part) for path in paths]
        return [path for path in paths if self.target(path)]

    def nodes_at(self, target: str) -> list[str]:
        """The nodes that a container gets for `target`: itself, or for a folder every file below it except links."""
        if target not in self._nodes:
            self._nodes[target] = self._list_nodes(target)
        return self._nodes[target]

    def _list_nodes(self, target: str) -> list[str]:
        top = self.host.path(target)
        if not os.path.isdir(top):
            return [target]
        nodes = []
        for parent, _, names in os.walk(top):
            folder = posixpath.normpath(posixpath.join(target, os.path.relpath(parent, top)))
            self.folders.add(folder)
            nodes += [f"{folder}/{name}" for name in names if not os.path.islink(os.path.join(parent, name))]
        return sorted(nodes)

    def hardware_names(self, target: str) -> set[str]:
        """Names for `Device.occupies`. For /dev/ttyUSB0 they include that path, char/188:0 and usb/1-1/1.0/tty."""
        nodes = self.nodes_at(target)
        by_device_number = (name for node in nodes for name in names_of_path(self.host, node))
        owners = filter(None, map(self.owner, nodes))
        return {target, *by_device_number, *(device.hardware_name(role) for device, role in owners)}

    def explain_miss(self, pattern: str) -> str:
        """Explain why a path or glob gives no device, and name the nearest thing that exists."""
        if folders := self.glob(pattern):
            return f"{folders[0]} is a folder with no device nodes in it; for links, write {folders[0]}/*"
        if stale := [problem for link, problem in self._stale_links.items() if fnmatchcase(link, pattern)]:
            return stale[0]
        absent = f"nothing matches {pattern}" if is_glob(pattern) else f"{pattern} does not exist"
        folder, name = posixpath.split(pattern.rstrip("/"))
        if is_glob(folder):
            return absent
        if not self.target(folder):
            return f"{absent}; there is no folder {folder}"
        names = self.names_in(folder)
        if name in names:
            return f"{pattern} is a link that leads nowhere"
        near = difflib.get_close_matches(name.replace("*", "0"), names, n=1, cutoff=0.55)
        return f"{absent}; the nearest is {posixpath.join(folder, near[0])}" if near else absent
