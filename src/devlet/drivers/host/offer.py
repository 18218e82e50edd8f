"""A device, with what it takes to tell whether it overlaps another and to find its nodes again."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

import devlet
from devlet.drivers.host.bus_devices import BusDevice
from devlet.drivers.host.identity import KnownDevice, shortened
from devlet.drivers.host.settings import Rule

# Kubernetes' limit. A longer value is left out: cut short, it could equal another device's.
_ATTRIBUTE_BYTES = 64


class Source(msgspec.Struct, frozen=True):
    """Where one device node came from."""

    path: str
    """As it was matched, before links were followed."""
    hardware: KnownDevice | None = None
    role: str = ""
    required: bool = True
    shared: bool = False


class Origin(msgspec.Struct, frozen=True):
    """A device's `data`. The ledger keeps it across upgrades, so a new field needs a default."""

    sources: tuple[Source, ...]
    """One for each of its device nodes, in their order."""
    own_mounts: tuple[str, ...] = ()
    whole: bool = False
    """Whether it was matched by identity, and so owns every node of its hardware."""
    aliases: tuple[str, ...] = ()
    """The USB identities that its rule lists, as "vendor:product" or "vendor:"."""
    neighbours: tuple[str, ...] = ()
    """For a shared device, every resource of its config. One that is not among them may be its new name."""
    contents: int = 0
    """A checksum of what its folders hold, so that a change there is a change of the device."""


@dataclass(frozen=True)
class Offer:
    device: devlet.Device
    keys: frozenset[str]
    """See `Scan.keys`."""


def inside(path: str, container_path: str | None) -> str:
    if container_path and container_path.endswith("/"):
        return container_path + posixpath.basename(path)
    return container_path or path


def device_node(target: str, container_path: str, permissions: str, shares: int) -> devlet.DeviceNode:
    """A shared node that keeps its name has no container path, since its holders may each know another name."""
    unnamed = shares > 1 and container_path == target
    return devlet.DeviceNode(target, None if unnamed else container_path, permissions=permissions)


def attributes(path: str, hardware: BusDevice | None) -> dict[str, str | int]:
    values: dict[str, str | int | None] = {"path": path}
    if hardware:
        values |= {"bus": hardware.bus, "vendor": hardware.vendor, "driver": hardware.driver}
    if hardware and hardware.bus == "usb":
        values |= {"product": hardware.product, "serial": hardware.serial, "port": hardware.address}
    elif hardware:
        values |= {
            "device": hardware.product,
            "class": hardware.class_,
            "numaNode": hardware.numa_node,
            "resource.kubernetes.io/numaNode": hardware.numa_node,
            "resource.kubernetes.io/pciBusID": hardware.address,
            "resource.kubernetes.io/pcieRoot": hardware.pcie_root,
        }
    return {
        name: value
        for name, value in values.items()
        if value is not None and 0 < len(str(value).encode(errors="replace")) <= _ATTRIBUTE_BYTES
    }


def device_for(
    id: str,
    resource: str,
    rule: Rule,
    *,
    path: str,
    hardware: BusDevice | None,
    nodes: Sequence[devlet.DeviceNode],
    mounts: Sequence[devlet.Mount],
    origin: Origin,
) -> devlet.Device:
    # Several resources may share one piece of hardware. An exclusive ID has no resource in it, so that the ledger
    # sees one device whatever the config calls it.
    return devlet.Device(
        id=shortened(id) + (f"@{resource}" if rule.shares > 1 else ""),
        resource=resource,
        attributes=attributes(path, hardware),
        shares=rule.shares,
        numa_node=hardware.numa_node if hardware else None,
        edits=devlet.Edits(rule.env, nodes, mounts),
        data=msgspec.to_builtins(origin),
    )
