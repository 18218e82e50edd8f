"""One look at the host. It notes the folders that its answers depend on."""

import os
import posixpath
from fnmatch import fnmatchcase
from functools import cached_property

import devlet
from devlet.drivers.host import bus_devices as sysfs
from devlet.drivers.host.bus_devices import BusDevice
from devlet.drivers.host.settings import is_glob
from devlet.hardware import udev
from devlet.hardware.names import names_of_path

_PCI_FOLDERS = ("/dev/dri/", "/dev/accel/", "/dev/vfio/")

Owner = tuple[BusDevice, str]
"""The device that a node belongs to, and the node's role there."""


def key_of(hardware: BusDevice, role: str = sysfs.WHOLE) -> str:
    return f"{hardware.bus}/{hardware.address}/{role}".removesuffix("/")


class Scan:
    def __init__(self, host: devlet.Host) -> None:
        self._host = host
        self.folders: set[str] = set()
        self.stale_links: dict[str, str] = {}

    @cached_property
    def usb(self) -> list[BusDevice]:
        # Uevents tell of these too, but do not reach an agent in a user namespace.
        self.folders.update(["/dev", "/dev/bus/usb", sysfs.USB], self.glob("/dev/bus/usb/*"))
        return sysfs.usb_devices(self._host)

    @cached_property
    def pci(self) -> list[BusDevice]:
        self.folders.add(sysfs.PCI)
        return sysfs.pci_devices(self._host)

    @cached_property
    def _usb_nodes(self) -> dict[str, Owner]:
        return {node: (device, role) for device in self.usb for role, node in device.nodes.items()}

    @cached_property
    def _pci_nodes(self) -> dict[str, Owner]:
        return {node: (device, role) for device in reversed(self.pci) for role, node in device.nodes.items()}

    def owner(self, node: str) -> Owner | None:
        return (self._pci_nodes if node.startswith(_PCI_FOLDERS) else self._usb_nodes).get(node)

    def target(self, path: str) -> str | None:
        """Where `path` leads, if there is anything there. A link that was made for another disk leads nowhere."""
        self.folders.add(posixpath.dirname(path))
        try:
            target = self._host.resolve(path)
            self.folders.add(posixpath.dirname(target))
            if target != path and (problem := udev.stale_link(self._host, path)):
                self.folders.add(udev.DATABASE)
                self.stale_links[path] = problem
                return None
            return target if self._host.path(target).exists() else None
        except OSError:
            return None

    def names_in(self, folder: str) -> list[str]:
        self.folders.add(folder)
        try:
            return sysfs.names_in(self._host.path(folder))
        except OSError:
            return []

    def glob(self, pattern: str) -> list[str]:
        """Level by level, as an absolute link on the way must be followed as the host would."""
        paths = ["/"]
        for part in pattern.split("/"):
            if is_glob(part):
                part = part.replace("[^", "[!")
                paths = [posixpath.join(p, name) for p in paths for name in self.names_in(p) if fnmatchcase(name, part)]
            elif part not in ("", "."):
                paths = [posixpath.join(path, part) for path in paths]
        return [path for path in paths if self.target(path)]

    def nodes_at(self, target: str) -> list[str]:
        """What a container would get for `target`: itself, or all that is below it but links."""
        top = self._host.path(target)
        if not os.path.isdir(top):
            return [target]
        nodes = []
        for parent, _, names in os.walk(top):
            folder = posixpath.normpath(posixpath.join(target, os.path.relpath(parent, top)))
            self.folders.add(folder)
            nodes += [f"{folder}/{name}" for name in names if not os.path.islink(os.path.join(parent, name))]
        return sorted(nodes)

    def keys(self, target: str) -> set[str]:
        """Names for what `target` opens, as `Device.occupies` takes them."""
        nodes = self.nodes_at(target)
        numbers = (name for node in nodes for name in names_of_path(self._host, node))
        return {target, *numbers, *(key_of(*owner) for owner in filter(None, map(self.owner, nodes)))}
