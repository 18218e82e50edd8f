"""Adds RDMA's device nodes to the `network` driver's devices, as far as the operator's `rdma` setting allows.

No parameter of a claim has a say in this. With no setting, an interface gets its verbs node only where that reaches
no further than the interface itself does: on an Ethernet function that has this one port. In the kernel's exclusive
mode a device is usable in only one network namespace, so it goes only with an interface that it alone serves.
`rdma_moves.py` then moves it.

The nodes are read at every discovery, also for held devices, because the kernel numbers them anew at each move.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import devlet
from devlet.drivers.network.interfaces import is_interface
from devlet.drivers.network.netlink import Link
from devlet.drivers.network.plans import Allocation
from devlet.drivers.network.settings import NetworkSettings, Rdma
from devlet.hardware import NetworkInterface, SysfsDevice, escaped, rdma
from devlet.hardware.sysfs import NET_CLASS, names_in

RDMA = "rdma"
"""The key in an interface's `Device.data` that is there if RDMA comes with it. Its value is the setting, or None."""

MOVING = threading.Lock()
"""Held during a move, when a device has no nodes. Two devices that moved at once could also swap their numbers."""

_LOST = "its RDMA device has gone; check the node's kernel log"
NO_DEVICE = "has no RDMA device with a verbs node; load ib_uverbs and the card's RDMA module, or remove 'rdma'"


def has_rdma(device: devlet.Device) -> bool:
    """Whether the device is one of the node's interfaces, and RDMA comes with it."""
    return is_interface(device) and RDMA in device.data


def _edits(host: devlet.Host, devices: Iterable[rdma.RdmaDevice], setting: Rdma | None) -> devlet.Edits:
    return devlet.Edits(device_nodes=rdma.nodes_for(host, devices, management=setting == "management"))


def _attributes(device: devlet.Device, found: Sequence[rdma.RdmaDevice]) -> Mapping[str, Any]:
    return {**device.attributes, "rdmaDevice": escaped(found[0].name)[:64]}


def on_node(host: devlet.Host, hardware: SysfsDevice) -> list[rdma.RdmaDevice]:
    """Soft RoCE is left out, because the kernel deletes such a device when its interface changes namespace."""
    return [each for each in rdma.rdma_devices_of(host, hardware) if not each.parent]


def _below(link: Link, links: Sequence[Link]) -> Iterator[Link]:
    """The link, the links that it is built on, and the ports of any bond among them."""
    yield link
    for other in links:
        if other is not link and (other.index == link.lower or (link.kind == "bond" and other.master == link.index)):
            yield from _below(other, links)


def for_network(
    host: devlet.Host, device: devlet.Device, setting: Rdma, parent: Link | None, links: Iterable[Link]
) -> devlet.Device:
    """A network's device, with the nodes of the RDMA devices under its parent interface."""
    if setting == "none" or parent is None:
        return device
    interfaces = [NetworkInterface(host, f"{NET_CLASS}/{link.name}") for link in _below(parent, list(set(links)))]
    found = sorted({each for one in interfaces for each in rdma.rdma_devices_of(host, one)}, key=lambda each: each.name)
    if rdma.is_exclusive(host):
        fault = "the kernel's RDMA mode is exclusive, so pods cannot share a device; offer it under 'interfaces'"
    elif (edits := _edits(host, found, setting)).device_nodes:
        return replace(device, edits=edits, attributes=_attributes(device, found))
    else:
        fault = f"its parent interface {parent.name} {NO_DEVICE}"
    return replace(device, fault=device.fault or fault)


def for_interfaces(
    host: devlet.Host,
    settings: NetworkSettings,
    offers: Iterable[devlet.Device | devlet.Skipped],
    allocations: Sequence[Allocation],
) -> Iterator[devlet.Device | devlet.Skipped]:
    """The offers of the node's own interfaces, each with the nodes of its hardware's RDMA devices."""
    return map(_occupying_rdma, _with_nodes(host, settings, list(offers), allocations))


def _occupying_rdma(device: devlet.Device | devlet.Skipped) -> devlet.Device | devlet.Skipped:
    """Shares of a function's RDMA device occupy pci/ADDRESS/rdma. Each of its ports takes a name below that."""
    if isinstance(device, devlet.Skipped) or not has_rdma(device):
        return device
    own = device.occupies or ()
    parts = (name.replace("/net/", "/rdma/", 1) for name in own)
    return replace(device, occupies=tuple(dict.fromkeys([*own, *parts])))


def _with_nodes(
    host: devlet.Host,
    settings: NetworkSettings,
    offers: Sequence[devlet.Device | devlet.Skipped],
    allocations: Sequence[Allocation],
) -> Iterator[devlet.Device | devlet.Skipped]:
    held = {device.id for allocation in allocations for device in allocation.devices}
    # sysfs does not show a function's interfaces that are in pods.
    ports = Counter({each.id: each.data["folder"] for each in offers if isinstance(each, devlet.Device)}.values())
    for each in offers:
        if isinstance(each, devlet.Skipped):
            yield each
        elif each.id in held:
            yield _held(host, each)
        else:
            yield _free(host, each, settings.interfaces[each.resource].rdma, ports[each.data["folder"]])


def present_edits(host: devlet.Host, device: devlet.Device) -> devlet.Edits:
    """The kinds of node that a held device was granted with, under their numbers of now."""
    hardware = SysfsDevice(host, device.data["folder"])
    with MOVING:
        found = [*on_node(host, hardware), *rdma.rdma_devices_elsewhere(host, hardware)]
        return _edits(host, found, device.data[RDMA])


def is_current(host: devlet.Host, device: devlet.Device) -> bool:
    """Whether a held device, as it was discovered, has the nodes of now."""
    return device.fault != _LOST and device.edits == present_edits(host, device)


def _held(host: devlet.Host, device: devlet.Device) -> devlet.Device:
    """A device that has lost its nodes keeps them with a fault, so that no container starts without them."""
    if not has_rdma(device):
        return device
    edits = present_edits(host, device)
    return replace(device, edits=edits) if edits.device_nodes else replace(device, fault=_LOST)


def _free(host: devlet.Host, device: devlet.Device, setting: Rdma | None, offered_ports: int) -> devlet.Device:
    if setting == "none":
        return device
    hardware = SysfsDevice(host, device.data["folder"]) if device.data["folder"] else None
    # Whoever has that namespace could use the addresses of the next pod.
    for away in rdma.rdma_devices_elsewhere(host, hardware) if hardware else ():
        return replace(device, fault=f"its RDMA device {escaped(away.name)} is in another network namespace")
    found = on_node(host, hardware) if hardware else []
    if not (hardware and (edits := _edits(host, found, setting)).device_nodes):
        return replace(device, fault=f"it {NO_DEVICE}") if setting else device
    ports = max(offered_ports, len(names_in(hardware.folder / "net")), sum(len(each.ports) for each in found))
    # On InfiniBand, verbs reach every partition of the port, and not only that of the IP interface.
    if not setting and (ports > 1 or found[0].link_layer != "Ethernet"):
        return device
    if ports > 1 and rdma.is_exclusive(host):
        return replace(device, fault="its RDMA device serves other ports too, and the kernel's RDMA mode is exclusive")
    return replace(device, edits=edits, attributes=_attributes(device, found), data={**device.data, RDMA: setting})
