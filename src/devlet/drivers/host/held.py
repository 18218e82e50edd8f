"""A held device is followed by its hardware and not by the config, which may since have been edited."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

import devlet
from devlet.drivers.host.buses import brought, first_tty
from devlet.drivers.host.identity import Identities
from devlet.drivers.host.offer import Origin, Source, attributes
from devlet.drivers.host.paths import contents_of
from devlet.drivers.host.scan import Scan, key_of
from devlet.drivers.host.sysfs import WHOLE, Hardware
from devlet.model.edits import refusal_path, stand_in_path

_Part = tuple[Source, devlet.DeviceNode]


@dataclass(frozen=True)
class Held:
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


def _node_now(source: Source, hardware: Hardware | None, scan: Scan) -> str | None:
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


def follow(recorded: devlet.Device, replayed: bool, scan: Scan, identities: Identities) -> Held:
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
    return Held(device, frozenset(keys), origin, gone or not keys, hidden)


def _gained(parts: Sequence[_Part], hardware: Hardware, scan: Scan) -> list[_Part]:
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
