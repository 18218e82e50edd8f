"""The node's own interfaces: which may be offered, and which the node cannot do without."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import devlet
from devlet.drivers.network import netlink
from devlet.drivers.network.netlink import Link
from devlet.drivers.network.settings import Interfaces, NetworkSettings
from devlet.hardware.names import name_of_part

MOVED = "moved"
"""In an allocation's state: by device id, the name that it last had in a pod."""


def is_interface(device: devlet.Device) -> bool:
    return isinstance(device.data, dict)


def _matches(names: Sequence[str], globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) for name in names for glob in globs)


def _lists(group: Interfaces, link: Link, hardware: "Hardware") -> bool:
    return _matches([link.name], group.names) or _matches(hardware.physical_functions, group.functions_of)


def _device(resource: str, link: Link, hardware: "Hardware") -> devlet.Device:
    own: dict[str, str | int] = {"name": link.name, "kind": link.kind or "hardware", "mac": link.mac, "mtu": link.mtu}
    return devlet.Device(
        id=hardware.id,
        resource=resource,
        attributes={**{name: value for name, value in own.items() if value}, **hardware.attributes},
        numa_node=hardware.numa_node,
        occupies=hardware.names,
        data={"name": link.name, "folder": hardware.folder},
    )


class HostInterfaces:
    """One look at the node."""

    def __init__(self, host: devlet.Host, settings: NetworkSettings) -> None:
        self._host = host
        self._settings = settings
        self._links = {link: hardware_of(host, link) for link in netlink.links()}
        self._addresses = netlink.addresses()
        self._default_routes = netlink.default_routes()

    def find(self, device: devlet.Device) -> Link | None:
        return next((link for link, hardware in self._links.items() if hardware.id == device.id), None)

    def use_of(self, link: Link) -> str | None:
        """Why the node cannot do without it."""
        if link.loopback:
            return "it is the node's loopback"
        if link.index in self._default_routes:
            return "it has a default route of the node"
        if address := self._addresses.get(link.index):
            return f"it has the node's address {address}"
        for other in self._links:
            if other.index == link.master:
                return f"it is a port of {other.name}"
            if other is not link and link.index in (other.master, other.lower):
                return f"{other.name} depends on it"
        for upper in uppers_of(self._host, link):
            return f"{upper} depends on it"
        for name, network in self._settings.networks.items():
            if network.needs in link.names:
                return f"it is the parent of the network {name}"
        if has_functions(self._host, self._links[link]):  # also those that are in pods
            return "its virtual functions depend on it"
        return None

    def _held(self, allocations: Sequence[devlet.Allocation[Any]]) -> Iterator[devlet.Device]:
        """As they were recorded, since a pod may have changed them."""
        for allocation in allocations:
            for device in filter(is_interface, allocation.devices):
                if link := self.find(device):
                    yield replace(device, fault=self.use_of(link), occupies=self._links[link].names)
                elif device.id in allocation.state.get(MOVED, ()) and self.exists(device) is not False:
                    yield replace(device, fault=None)

    def exists(self, device: devlet.Device) -> bool | None:
        """Whether its hardware is on the node, wherever its interface is. None for a virtual interface."""
        return is_bound(self._host, device.data["folder"]) if device.data["folder"] else None

    def offers(self, allocations: Sequence[devlet.Allocation[Any]]) -> Iterator[devlet.Device | devlet.Skipped]:
        held = {device.id: device for device in self._held(allocations)}
        yield from held.values()
        for resource, group in self._settings.interfaces.items():
            listed = {link: hardware for link, hardware in self._links.items() if _lists(group, link, hardware)}
            if not listed and all(device.resource != resource for device in held.values()):
                wanted = [*group.names, *(f"a function of {glob}" for glob in group.functions_of)]
                yield devlet.Skipped(resource, f"no interface is {' or '.join(wanted)}")
            for link, hardware in listed.items():
                if hardware.id in held:
                    continue
                if use := self.use_of(link):
                    yield devlet.Skipped(link.name, use)
                else:
                    yield _device(resource, link, hardware)


# MERGED: What sysfs says of the hardware behind an interface.


@dataclass(frozen=True, kw_only=True)
class Hardware:
    id: str
    """It outlasts a new name, unless there is no hardware: such a link does not come back by itself."""
    names: tuple[str, ...] = ()
    """For `Device.occupies`."""
    folder: str | None = None
    """The device in sysfs, which stays while its interface is in a pod."""
    physical_functions: tuple[str, ...] = ()
    numa_node: int | None = None
    attributes: dict[str, str | int | bool] = field(default_factory=dict)


def _read(host: devlet.Host, path: str) -> str:
    try:
        return host.path(path).read_text(errors="replace").strip()
    except OSError:  # also for what a driver does not support
        return ""


def _list(host: devlet.Host, path: str) -> list[str]:
    try:
        return sorted(os.listdir(host.path(path)))
    except OSError:
        return []


def _target(host: devlet.Host, link: str) -> str:
    return posixpath.basename(host.resolve(link)) if host.path(link).exists() else ""


def is_bound(host: devlet.Host, folder: str) -> bool:
    """Whether the device is there, with a driver that gives it an interface."""
    return _target(host, f"{folder}/driver") not in ("", "vfio-pci")


def has_functions(host: devlet.Host, hardware: "Hardware") -> bool:
    return hardware.folder is not None and host.path(f"{hardware.folder}/virtfn0").exists()


def uppers_of(host: devlet.Host, link: Link) -> list[str]:
    names = _list(host, f"/sys/class/net/{link.name}")
    return [name.removeprefix("upper_") for name in names if name.startswith("upper_")]


def hardware_of(host: devlet.Host, link: Link) -> Hardware:
    own = f"/sys/class/net/{link.name}"
    if not host.path(f"{own}/device").exists():
        return Hardware(id=f"link-{link.name}", names=(f"net/{link.name}",))
    folder = host.resolve(f"{own}/device")
    bus, address = _target(host, f"{folder}/subsystem"), posixpath.basename(folder)
    port = _read(host, f"{own}/phys_port_name") or _read(host, f"{own}/dev_port").lstrip("0")
    parents = tuple(_list(host, f"{folder}/physfn/net"))
    siblings = (name for name in _list(host, f"{folder}/physfn") if re.fullmatch("virtfn[0-9]+", name))
    number = next((int(name[6:]) for name in siblings if _target(host, f"{folder}/physfn/{name}") == address), None)
    node = _read(host, f"{folder}/numa_node")
    attributes: dict[str, str | int | None] = {
        "driver": _target(host, f"{folder}/driver"),
        "pciAddress": address if bus == "pci" else None,
        "vendor": _read(host, f"{folder}/vendor").removeprefix("0x"),
        "product": _read(host, f"{folder}/device").removeprefix("0x"),
        "physicalFunction": parents[0] if parents else None,
        "functionIndex": number,
    }
    return Hardware(
        id=re.sub("[^a-z0-9]", "-", "-".join(filter(None, (bus, address, port))).lower()),
        names=(name_of_part(folder, f"net/{port or 0}") or f"net/{link.name}",),
        folder=folder,
        physical_functions=parents,
        numa_node=int(node) if node.isdigit() else None,
        attributes={name: value for name, value in attributes.items() if value not in (None, "")},
    )
