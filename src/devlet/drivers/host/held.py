"""Keeps the devices that pods hold in the `host` driver's inventory, beside those that the config matches.

A held device is found again by its hardware and not by the config, which may have been edited since the pod got it.
Its nodes are pointed at whatever the kernel calls that hardware at present, so a restarted container opens the same
hardware after a replug.

Where two devices are the same hardware, the agent offers the one that comes first. So held devices come first, and the
others follow in the config's order. One piece of hardware has its `shares` once in a resource, whatever matches it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec

import devlet
from devlet.drivers.host.bus_devices import WHOLE, BusDevice
from devlet.drivers.host.bus_rules import container_nodes
from devlet.drivers.host.candidates import Candidate, DeviceOrigin, NodeSource, attributes
from devlet.drivers.host.identity import Identities
from devlet.drivers.host.path_rules import contents_checksum
from devlet.drivers.host.scan import Scan
from devlet.model.device import HardwareIndex, is_exclusive
from devlet.model.edits import refusal_path, stand_in_path

_Part = tuple[NodeSource, devlet.DeviceNode]


@dataclass(frozen=True)
class HeldDevice:
    """A device that a pod holds, as it is at present."""

    device: devlet.Device
    hardware_names: frozenset[str]
    """Names for the parts of its hardware that are present, even if the device as a whole is gone."""
    origin: DeviceOrigin
    gone: bool
    lacks_node: bool
    """True if its hardware is present, but a node that it needs is not."""


def _origin(device: devlet.Device) -> DeviceOrigin:
    try:
        return msgspec.convert(device.data, DeviceOrigin)
    except msgspec.ValidationError:  # A driver of another type had this name when the pod got the device.
        return DeviceOrigin(tuple(NodeSource(node.host_path) for node in device.edits.device_nodes))


def _current_node(source: NodeSource, hardware: BusDevice | None, scan: Scan) -> str | None:
    if source.hardware is None:
        return scan.target(source.path)
    if hardware is None:
        return None
    node = hardware.nodes.get(source.role) or scan.own_nodes(hardware).given.get(source.role)
    # A device that has switched to another product ID has other interfaces, so its tty has another role.
    if not node and source.role.endswith("/tty") and hardware.product != source.hardware.product:
        node = hardware.nodes.get(hardware.tty_role or source.role)
    return scan.target(node) if node else None


def _repointed(node: devlet.DeviceNode, source: NodeSource, target: str, replayed: bool) -> devlet.DeviceNode:
    keeps_host_name = node.container_path == node.host_path and not (replayed or source.named)
    return replace(node, host_path=target, container_path=target if keeps_host_name else node.container_path)


def refresh_held(recorded: devlet.Device, replayed: bool, scan: Scan, identities: Identities) -> HeldDevice:
    """Bring the stored form of a held device up to date with the hardware.

    `replayed` is true under the Device Plugin API, where the kubelet stores its first Allocate answer and uses it for
    every restart of the container (pkg/kubelet/cm/devicemanager/manager.go). Only the host's side of each node can
    change then. The order of the nodes, their number and their paths in the container must stay as they are.
    """
    origin = _origin(recorded)
    owners = {
        known: identities.find(recorded.id, known, scan.usb if known.bus == "usb" else scan.pci, origin.aliases)
        for known in {source.hardware for source in origin.sources}
        if known
    }
    # `gone` means that required hardware is absent, and `lacks_node` that only its node is.
    path = str(recorded.attributes.get("path", ""))
    parts: list[_Part] = []
    names = set(origin.own_mounts)
    gone, lacks_node = not all(map(scan.target, origin.own_mounts)), False
    for source, node in zip(origin.sources, recorded.edits.device_nodes, strict=False):
        owner = owners[source.hardware] if source.hardware else None
        target = _current_node(source, owner, scan)
        if not source.shared:
            names.update(scan.hardware_names(target) if target else ())
            names.update([owner.hardware_name(source.role)] if owner else ())
        if target:
            parts.append((source, _repointed(node, source, target, replayed)))
            path = target if node.host_path == recorded.attributes.get("path") else path
        elif source.required:
            gone, lacks_node = gone or not owner, lacks_node or bool(owner)
            # This path makes the container's start fail, and the kubelet retries it. The node's old name cannot be
            # used, because it may belong to another device by now.
            reason = f"device {recorded.id} is unusable: its node {source.path} has gone"
            parts.append((source, replace(node, host_path=refusal_path(reason))))
        elif replayed and node.container_path:
            # An optional node has gone, but the kubelet's stored answer still lists it.
            name = node.container_path if source.shared else f"{recorded.id} {node.container_path}"
            parts.append((source, replace(node, host_path=stand_in_path(name))))

    # A device that a `usb` or `pci` rule matched owns all of its hardware, including nodes that appear later.
    first = origin.sources[0] if origin.sources else None
    hardware = owners[first.hardware] if first and first.hardware else None
    fault = None
    if first and hardware and origin.whole:
        names.update([hardware.hardware_name(), *hardware.rest_of_group])
        parts += [] if replayed else _new_nodes(parts, hardware, scan)
        if lacks_node and hardware.nodes.get(WHOLE, first.path) != first.path:
            fault = f"it is back {hardware.where}, but not all of its device nodes are"
    nodes = [node for _, node in parts]
    data = msgspec.structs.replace(origin, sources=tuple(s for s, _ in parts), contents=contents_checksum(nodes, scan))
    device = replace(
        recorded,
        attributes=attributes(path, hardware) | origin.attributes,
        edits=devlet.Edits(recorded.edits.env, nodes, recorded.edits.mounts),
        fault=fault,
        data=msgspec.to_builtins(data),
    )
    return HeldDevice(device, frozenset(names), origin, gone or not names, lacks_node)


def _new_nodes(parts: Sequence[_Part], hardware: BusDevice, scan: Scan) -> list[_Part]:
    """The nodes that the hardware has gained since the pod got it."""
    first_source, first_node = parts[0]
    known = {node.host_path for _, node in parts}
    return [
        (
            NodeSource(path, first_source.hardware, role, required=False),
            devlet.DeviceNode(path, path, permissions=first_node.permissions, mode=first_node.mode),
        )
        for role, path in container_nodes(hardware, scan).items()
        if path not in known
    ]


def _listed_form(held: HeldDevice, candidates: HardwareIndex[Candidate]) -> devlet.Device | None:
    """The form in which a held device is listed, or None if it is not listed.

    An exclusive device stays as the pod got it. A shared device takes new holders too, so it follows the config.
    """
    device = held.device
    if held.gone:
        return None
    if device.shares == 1 or held.lacks_node or device.slot_ids:
        return device
    matches = [candidate.device for candidate in candidates.overlapping(held.hardware_names)]
    same = (match for match in matches if match.resource == device.resource and match.shares > 1)
    return next((replace(match, id=device.id) for match in same), device if matches else None)


def _waits_for(held: HeldDevice, device: devlet.Device) -> bool:
    """Whether `device`, which has the same hardware as `held`, must wait for the release of `held`."""
    if is_exclusive(device) or is_exclusive(held.device) or held.device.resource == device.resource:
        return True
    # If one name has left the config and the other is new to it, that is a rename. It must not double the shares.
    return device.resource not in held.origin.neighbours and held.device.resource not in device.data["neighbours"]


def merge_with_held(
    held: Sequence[HeldDevice], candidates: Sequence[Candidate]
) -> Iterator[Candidate | devlet.Skipped]:
    """Yield the held devices, and then each candidate whose hardware is free to be offered."""
    matched, in_use, shared = HardwareIndex[Candidate](), HardwareIndex[HeldDevice](), HardwareIndex[devlet.Device]()
    for candidate in candidates:
        matched.add(candidate.hardware_names, candidate)
    for each in held:
        in_use.add(each.hardware_names, each)
        if device := _listed_form(each, matched):
            yield Candidate(device, each.hardware_names)
    held_ids = {each.device.id for each in held}
    for candidate in candidates:
        device = candidate.device
        holders = (each for each in in_use.overlapping(candidate.hardware_names) if _waits_for(each, device))
        if holder := next(holders, None):
            if holder.device.resource != device.resource:
                reason = f"{device.id} is not offered while it is held as resource {holder.device.resource}"
                yield devlet.Skipped(device.resource, reason)
        elif all(other.resource != device.resource for other in shared.overlapping(candidate.hardware_names)):
            if device.shares > 1:
                shared.add(candidate.hardware_names, device)
            id = device.id
            # This device may have taken the port of a held device that was unplugged. The held one keeps the ID.
            while id in held_ids:
                id += "+"
            yield replace(candidate, device=replace(device, id=id))
