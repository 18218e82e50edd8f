"""Decides which of the node's own network interfaces the `network` driver offers to be moved into pods.

An interface that the node depends on, such as one with an address or a default route, is never offered. While an
interface is in a pod it is not on the node, but its device must stay in the inventory until the claim is released.
Pods and udev rename interfaces, so a device's ID is made from its hardware. That ID's spelling must not change.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import devlet
from devlet.drivers.network import netlink
from devlet.drivers.network.netlink import Link
from devlet.drivers.network.settings import Interfaces, NetworkSettings
from devlet.hardware import NetworkInterface, SysfsDevice
from devlet.hardware.names import name_of_part
from devlet.hardware.sysfs import NET_CLASS, replaced

MOVED = "moved"
"""The key in `allocation.state` that maps each moved device's ID to the name that it last had in a pod."""


@dataclass(frozen=True, kw_only=True)
class InterfaceHardware:
    """What sysfs says about the hardware behind one interface."""

    id: str
    """The device's ID. A virtual interface has no hardware, so its ID is made from its name."""
    names: tuple[str, ...]
    """Names for the hardware, as `Device.occupies` takes them."""
    folder: str | None = None
    """The host path of the hardware's sysfs folder, which stays on the node while the interface is in a pod."""
    physical_functions: tuple[str, ...] = ()
    """For an SR-IOV virtual function, the names of its physical function's interfaces."""
    numa_node: int | None = None
    attributes: dict[str, str | int] = field(default_factory=dict)
    alignment: dict[str, str | int] = field(default_factory=dict)
    """The standard attributes of its PCI function."""


def _value(device: SysfsDevice, file: str) -> str:
    """A read fails where a kernel driver does not support the value, which is common for `phys_port_name`."""
    with contextlib.suppress(OSError):
        return replaced(device.read(file)).strip()
    return ""


def sysfs_view(host: devlet.Host, link: Link) -> NetworkInterface:
    return NetworkInterface(host, f"{NET_CLASS}/{link.name}")


def hardware_of(host: devlet.Host, link: Link) -> InterfaceHardware:
    interface = sysfs_view(host, link)
    if (device := interface.device) is None:
        return InterfaceHardware(id=f"link-{link.name}", names=(f"net/{link.name}",))
    bus = device.subsystem
    # One function may have several ports. Port 0 adds nothing to the ID.
    port = _value(interface, "phys_port_name") or _value(interface, "dev_port").lstrip("0")
    function = interface.pci_function
    parent = function.physical_function if function else None
    parent_names = tuple(each.name for each in parent.uplinks) if parent else ()
    numa_node = _value(function or device, "numa_node")
    attributes: dict[str, str | int | None] = {
        "driver": device.driver,
        "pciAddress": function.name if function else None,
        "vendor": _value(device, "vendor").removeprefix("0x"),
        "product": _value(device, "device").removeprefix("0x"),
        "physicalFunction": parent_names[0] if parent_names else None,
        "functionIndex": function.function_index if function else None,
    }
    return InterfaceHardware(
        id=re.sub("[^a-z0-9]", "-", "-".join(filter(None, (bus, device.name, port))).lower()),
        names=(name_of_part(host, device.path, f"net/{port or 0}") or f"net/{link.name}",),
        folder=device.path,
        physical_functions=parent_names,
        numa_node=int(numa_node) if numa_node.isdigit() else None,
        attributes={name: value for name, value in attributes.items() if value is not None and value != ""},
        alignment=function.standard_attributes if function else {},
    )


def is_bound(host: devlet.Host, folder: str) -> bool:
    """Whether the hardware with this sysfs folder is present, with a kernel driver that gives it an interface."""
    driver = SysfsDevice(host, folder).driver
    return driver is not None and "vfio" not in driver  # vfio-pci has variants, such as mlx5_vfio_pci.


def is_interface(device: devlet.Device) -> bool:
    """Whether the device is one of the node's interfaces. The driver's other devices are CNI networks."""
    return isinstance(device.data, dict)


def _matches(names: Sequence[str], globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) for name in names for glob in globs)


def _is_listed(group: Interfaces, link: Link, hardware: InterfaceHardware) -> bool:
    return _matches([link.name], group.names) or _matches(hardware.physical_functions, group.functions_of)


def _device(resource: str, link: Link, hardware: InterfaceHardware) -> devlet.Device:
    own: dict[str, str | int] = {"name": link.name, "kind": link.kind or "hardware", "mac": link.mac, "mtu": link.mtu}
    return devlet.Device(
        id=hardware.id,
        resource=resource,
        attributes={
            **{name: value for name, value in own.items() if value},
            **hardware.attributes,
            **hardware.alignment,
        },
        numa_node=hardware.numa_node,
        occupies=hardware.names,
        data={"name": link.name, "folder": hardware.folder},
    )


class HostInterfaces:
    """The node's interfaces, addresses and default routes at one moment."""

    def __init__(self, host: devlet.Host, settings: NetworkSettings) -> None:
        self._host = host
        self._settings = settings
        self._links = {link: hardware_of(host, link) for link in netlink.links()}
        self._addresses = netlink.addresses()
        self._default_routes = netlink.default_routes()

    def find(self, device: devlet.Device) -> Link | None:
        return next((link for link, hardware in self._links.items() if hardware.id == device.id), None)

    def use_of(self, link: Link) -> str | None:
        """Why the node depends on the interface, or None if it does not."""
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
        for upper in sysfs_view(self._host, link).uppers:
            return f"{upper} depends on it"
        for name, network in self._settings.networks.items():
            if network.needs in link.names:
                return f"it is the parent of the network {name}"
        # sysfs also shows the virtual functions whose interfaces are in pods.
        if (folder := self._links[link].folder) and self._host.path(f"{folder}/virtfn0").exists():
            return "its virtual functions depend on it"
        if self._settings.function_count_of(link.name) and not self._links[link].physical_functions:
            return "functionCount gives it virtual functions"
        return None

    def _held(self, allocations: Sequence[devlet.Allocation[Any]]) -> Iterator[devlet.Device]:
        """The held interfaces, with the attributes that they had when given out. A pod may have changed them since."""
        for allocation in allocations:
            for device in filter(is_interface, allocation.devices):
                if link := self.find(device):
                    yield replace(device, fault=self.use_of(link), occupies=self._links[link].names)
                elif device.id in allocation.state.get(MOVED, ()) and self.exists(device) is not False:
                    yield replace(device, fault=None)

    def exists(self, device: devlet.Device) -> bool | None:
        """Whether the hardware is on the node, even if its interface is in a pod. None for a virtual interface."""
        return is_bound(self._host, device.data["folder"]) if device.data["folder"] else None

    def offers(self, allocations: Sequence[devlet.Allocation[Any]]) -> Iterator[devlet.Device | devlet.Skipped]:
        """The held interfaces, then those that the config lists and the node can spare."""
        held = {device.id: device for device in self._held(allocations)}
        yield from held.values()
        for resource, group in self._settings.interfaces.items():
            listed = {link: hardware for link, hardware in self._links.items() if _is_listed(group, link, hardware)}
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
