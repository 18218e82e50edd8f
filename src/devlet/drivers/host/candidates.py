"""Builds the `devlet.Device` for something that a rule of the `host` driver has matched.

Each device carries in its `data` where its nodes came from. The agent stores that with a device that a pod holds, and
the driver uses it to find the same hardware after a replug, a restart of the agent or an edit of the config. The
stored field names must therefore not change, and a new field needs a default.
"""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

import devlet
from devlet.drivers.host.bus_devices import BusDevice
from devlet.drivers.host.identity import KnownDevice, shortened
from devlet.drivers.host.settings import Member, Rule

# Kubernetes limits an attribute's value to this. A longer one is left out: if cut short, it could equal another's.
_ATTRIBUTE_BYTES = 64


class NodeSource(msgspec.Struct, frozen=True):
    """Where one device node came from."""

    path: str
    """The path as it was matched, before links were followed."""
    hardware: KnownDevice | None = None
    role: str = ""
    """Which of the hardware's nodes it is, such as "1.0/tty". This stays the same after a replug."""
    required: bool = True
    shared: bool = False
    """True for a control node such as /dev/kfd, which every device gets and none owns."""
    named: bool = False
    """True if the config gave the node its path in the container, which then never follows the host's name."""


class DeviceOrigin(msgspec.Struct, frozen=True):
    """The contents of a device's `data`."""

    sources: tuple[NodeSource, ...]
    """One source for each of the device's nodes, in their order."""
    own_mounts: tuple[str, ...] = ()
    whole: bool = False
    """True if a `usb` or `pci` rule matched the device, which then owns every node of its hardware."""
    aliases: tuple[str, ...] = ()
    """The USB IDs that the device's resource lists, each as "vendor:product" or "vendor:". A device that loads
    firmware comes back with another of them, and must be recognised even if the config has changed since."""
    neighbours: tuple[str, ...] = ()
    """For a device with `shares`, the names of all resources in the config that offered it. Comparing them with a
    later config's shows whether its resource was renamed, or a second resource was added for the same hardware."""
    contents: int = 0
    """A checksum of the nodes in the device's folders, so that a change there counts as a change of the device."""
    attributes: dict[str, str | int | bool] = {}
    """The rule's own attributes, which a held device keeps when the rule has gone."""


@dataclass(frozen=True)
class Candidate:
    """A device that the driver offers, unless a pod already holds its hardware under another ID."""

    device: devlet.Device
    hardware_names: frozenset[str]
    """Names for the device's hardware, as `Device.occupies` takes them."""


def path_in_container(path: str, container_path: str | None) -> str:
    """Where a container sees `path`. A `container_path` that ends in "/" is a folder, where it keeps its name."""
    if container_path and container_path.endswith("/"):
        return container_path + posixpath.basename(path)
    return container_path or path


def device_node(
    target: str, container_path: str, rule: Rule, named: bool, member: Member | None = None
) -> devlet.DeviceNode:
    """The node `target` as a container gets it. `named` is true if the config chose `container_path`.

    Pods may get shares of one device before and after a replug, and so know its node as ttyUSB0 and as ttyUSB1. No
    one container path suits them all, so such a node has none unless the config or a link gives it one.
    """
    unnamed = rule.shares > 1 and container_path == target and not named
    permissions = (member.permissions if member else None) or rule.permissions
    mode = (member.mode if member else None) or rule.mode
    return devlet.DeviceNode(
        target, None if unnamed else container_path, permissions, mode=int(mode, 8) if mode else None
    )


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
            **hardware.standard_attributes,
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
    origin: DeviceOrigin,
) -> devlet.Device:
    # Several resources may share one piece of hardware, so a shared device's ID names its resource. An exclusive
    # device's ID does not, so that the agent sees the same device if the config moves it to another resource.
    return devlet.Device(
        id=shortened(id) + (f"@{resource}" if rule.shares > 1 else ""),
        resource=resource,
        attributes={**attributes(path, hardware), **rule.attributes},
        shares=rule.shares,
        numa_node=hardware.numa_node if hardware else None,
        edits=devlet.Edits(rule.env, nodes, mounts),
        data=msgspec.to_builtins(msgspec.structs.replace(origin, attributes=dict(rule.attributes))),
    )
