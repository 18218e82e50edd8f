"""A held device is followed by its hardware and not by the config, which may since have been edited."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec

import devlet
from devlet.drivers.host.bus_devices import WHOLE, BusDevice
from devlet.drivers.host.bus_rules import brought, first_tty
from devlet.drivers.host.identity import Identities
from devlet.drivers.host.offer import Offer, Origin, Source, attributes
from devlet.drivers.host.path_rules import contents_of
from devlet.drivers.host.scan import Scan, key_of
from devlet.model.device import HardwareIndex, is_exclusive
from devlet.model.edits import refusal_path, stand_in_path

_Part = tuple[Source, devlet.DeviceNode]


@dataclass(frozen=True)
class HeldDevice:
    device: devlet.Device
    keys: frozenset[str]
    """What is left of it, even when it is gone as a whole."""
    origin: Origin
    gone: bool
    hidden: bool
    """Its hardware is there, but a node that it needs is not."""


def _origin(device: devlet.Device) -> Origin:
    try:
        return msgspec.convert(device.data, Origin)
    except msgspec.ValidationError:  # another driver had this name before
        return Origin(tuple(Source(node.host_path) for node in device.edits.device_nodes))


def _node_now(source: Source, hardware: BusDevice | None, scan: Scan) -> str | None:
    if source.hardware is None:
        return scan.target(source.path)
    if hardware is None:
        return None
    node = hardware.nodes.get(source.role)
    # Another identity has other interfaces.
    if not node and source.role.endswith("/tty") and hardware.product != source.hardware.product:
        node = hardware.nodes.get(first_tty(hardware) or source.role)
    return scan.target(node) if node else None


def _repointed(node: devlet.DeviceNode, target: str, replayed: bool) -> devlet.DeviceNode:
    keeps_host_name = node.container_path == node.host_path and not replayed
    return replace(node, host_path=target, container_path=target if keeps_host_name else node.container_path)


def follow(recorded: devlet.Device, replayed: bool, scan: Scan, identities: Identities) -> HeldDevice:
    """The device as it is now.

    If the kubelet has a `replayed` answer for it, only the host's side of each node can change: not their order,
    their number or their paths in the container.
    """
    origin = _origin(recorded)
    owners = {
        seen: identities.find(recorded.id, seen, scan.usb if seen.bus == "usb" else scan.pci, origin.aliases)
        for seen in {source.hardware for source in origin.sources}
        if seen
    }
    path = str(recorded.attributes.get("path", ""))
    parts: list[_Part] = []
    keys = set(origin.own_mounts)
    gone, hidden = not all(map(scan.target, origin.own_mounts)), False
    for source, node in zip(origin.sources, recorded.edits.device_nodes, strict=False):
        owner = owners[source.hardware] if source.hardware else None
        target = _node_now(source, owner, scan)
        if not source.shared:
            keys.update(scan.keys(target) if target else (), [key_of(owner, source.role)] if owner else ())
        if target:
            parts.append((source, _repointed(node, target, replayed)))
            path = target if node.host_path == recorded.attributes.get("path") else path
        elif source.required:
            gone, hidden = gone or not owner, hidden or bool(owner)
            # The container's start fails and is retried. The node's old name may be another device's by now.
            reason = f"device {recorded.id} is unusable: its node {source.path} has gone"
            parts.append((source, replace(node, host_path=refusal_path(reason))))
        elif replayed and node.container_path:
            name = node.container_path if source.shared else f"{recorded.id} {node.container_path}"
            parts.append((source, replace(node, host_path=stand_in_path(name))))

    first = origin.sources[0] if origin.sources else None
    hardware = owners[first.hardware] if first and first.hardware else None
    fault = None
    if first and hardware and origin.whole:
        keys.add(key_of(hardware))
        parts += [] if replayed else _gained(parts, hardware, scan)
        if hidden and hardware.nodes.get(WHOLE, first.path) != first.path:
            fault = f"it is back {hardware.where}, but not all of its device nodes are"
    nodes = [node for _, node in parts]
    data = msgspec.structs.replace(origin, sources=tuple(s for s, _ in parts), contents=contents_of(nodes, scan))
    device = replace(
        recorded,
        attributes=attributes(path, hardware),
        edits=devlet.Edits(recorded.edits.env, nodes, recorded.edits.mounts),
        fault=fault,
        data=msgspec.to_builtins(data),
    )
    return HeldDevice(device, frozenset(keys), origin, gone or not keys, hidden)


def _gained(parts: Sequence[_Part], hardware: BusDevice, scan: Scan) -> list[_Part]:
    """The nodes that have appeared since it was given out."""
    first_source, first_node = parts[0]
    known = {node.host_path for _, node in parts}
    return [
        (
            Source(path, first_source.hardware, role, required=False),
            devlet.DeviceNode(path, path, permissions=first_node.permissions),
        )
        for role, path in brought(hardware, scan).items()
        if path not in known
    ]


# MERGED: Merges the devices that pods hold with those that the config matches now.
# MERGED:
# MERGED: Where two devices are the same hardware, the inventory offers the first. So held devices come first here, and then the
# MERGED: config's own order. This module adds only what is particular to the `host` driver: a held device stays as it was given
# MERGED: out, and one piece of hardware has its `shares` once in a resource, however many rules match it.


def _as_held(held: HeldDevice, offers: HardwareIndex[Offer]) -> devlet.Device | None:
    """A shared device takes new holders too, so unlike an exclusive one it must follow the config where it can."""
    device = held.device
    if held.gone:
        return None
    if device.shares == 1 or held.hidden or device.slot_ids:
        return device
    matches = [offer.device for offer in offers.overlapping(held.keys)]
    same = (match for match in matches if match.resource == device.resource and match.shares > 1)
    return next((replace(match, id=device.id) for match in same), device if matches else None)


def _waits_for(held: HeldDevice, device: devlet.Device) -> bool:
    """Whether `device`, which has the hardware of `held`, cannot be offered until that is released."""
    if is_exclusive(device) or is_exclusive(held.device) or held.device.resource == device.resource:
        return True
    # One name has left the config and the other is new to it: a rename, which must not double the shares.
    return device.resource not in held.origin.neighbours and held.device.resource not in device.data["neighbours"]


def settle(held: Sequence[HeldDevice], offers: Sequence[Offer]) -> Iterator[Offer | devlet.Skipped]:
    matched, in_use, shared = HardwareIndex[Offer](), HardwareIndex[HeldDevice](), HardwareIndex[devlet.Device]()
    for offer in offers:
        matched.add(offer.keys, offer)
    for each in held:
        in_use.add(each.keys, each)
        if device := _as_held(each, matched):
            yield Offer(device, each.keys)
    held_ids = {each.device.id for each in held}
    for offer in offers:
        device = offer.device
        if holder := next((each for each in in_use.overlapping(offer.keys) if _waits_for(each, device)), None):
            if holder.device.resource != device.resource:
                reason = f"{device.id} is not offered while it is held as resource {holder.device.resource}"
                yield devlet.Skipped(device.resource, reason)
        elif all(other.resource != device.resource for other in shared.overlapping(offer.keys)):
            if device.shares > 1:
                shared.add(offer.keys, device)
            id = device.id
            # A holder keeps its ID even when its hardware has left, and this device has taken its port.
            while id in held_ids:
                id += "+"
            yield replace(offer, device=replace(device, id=id))
