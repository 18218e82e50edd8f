"""Works out which hardware the names of one CDI kind stand for. A spec does not say, so this goes by device nodes.

A spec may list one device under several names, and a group of devices under one, such as "all". A `Unit` is one device
with all of its names, and a group is no unit. Units may still have nodes in common: a control node, which nobody
occupies, or the node of the card that they are partitions of, of which each occupies a part.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import devlet
from devlet.hardware.alignment import nvidia_addresses
from devlet.hardware.cdi import CdiDevice, Node
from devlet.hardware.names import CONTROL_NODES, names_at, names_of_number

_NO_HARDWARE = CONTROL_NODES | {"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"}
_INDEX = re.compile("[0-9:]+")
_NVIDIA_GPU = re.compile(r"/dev/nvidia([0-9]{1,3})\Z")
_NVIDIA_MAJOR = 195


@dataclass(frozen=True)
class Unit:
    aliases: Sequence[CdiDevice]
    """The name that is most likely to stay with the hardware comes first: a UUID, say, and not an index."""
    nodes: frozenset[str]
    """The host paths of its device nodes, without the well-known control nodes."""
    occupies: tuple[str, ...]


def _in_dev(node: Node) -> str:
    """A node may be under a driver's own root, such as /run/nvidia/driver/dev. /dev has it under the same name."""
    return "/dev/" + node.source.partition("/dev/")[2] if "/dev/" in node.source else node.source


def _hardware_nodes(nodes: Iterable[Node]) -> dict[str, Node]:
    return {node.source: node for node in nodes if _in_dev(node) not in _NO_HARDWARE}


def _names(host: devlet.Host, node: Node) -> set[str]:
    names = set() if "\0" in node.source else names_at(host, _in_dev(node))
    if node.major:  # The runtime prefers these numbers to those of the host's file.
        names |= names_of_number(host, block=node.type == "b", number=os.makedev(node.major, node.minor))
    if gpu := _NVIDIA_GPU.search(node.source):
        names |= {f"char/{_NVIDIA_MAJOR}:{gpu[1]}", *(f"pci/{address}" for address in nvidia_addresses(host, gpu[1]))}
    return names or {node.source}


def _aliases(devices: Sequence[CdiDevice]) -> Iterator[tuple[frozenset[str], list[CdiDevice]]]:
    """Names with the same nodes are one device. Where nodes tell no devices apart, variables and mounts do."""
    nodes = {device.name: frozenset(_hardware_nodes(device.edits.device_nodes)) for device in devices}
    nodes_differ = len(set(nodes.values())) > 1
    groups: dict[tuple[frozenset[str], Hashable], list[CdiDevice]] = defaultdict(list)
    for device in sorted(devices, key=lambda each: (bool(_INDEX.fullmatch(each.name)), -len(each.name), each.name)):
        own, edits = nodes[device.name], device.edits
        if own:
            rest: Hashable = None if nodes_differ else (frozenset(edits.env), frozenset(edits.mounts))
        else:
            rest = repr(edits)
        groups[own, rest].append(device)
    return ((own, aliases) for (own, _), aliases in groups.items())


def _is_group(nodes: frozenset[str], every: Iterable[frozenset[str]]) -> bool:
    members = [other for other in every if other < nodes]
    return bool(members) and frozenset().union(*members) == nodes


def units(host: devlet.Host, devices: Sequence[CdiDevice]) -> list[Unit]:
    """`devices` are all of one kind."""
    # With a single device, "all" has the same nodes as that device, so it can be told only by its name.
    # Qualcomm's specs have one such name for each sort of node, as in "render:all".
    found = list(_aliases([device for device in devices if device.name.rpartition(":")[2] != "all"]))
    node_sets = {own for own, _ in found}
    found = [(own, aliases) for own, aliases in found if not _is_group(own, node_sets)]
    given = [_hardware_nodes((*first.common.device_nodes, *first.edits.device_nodes)) for _, (first, *_) in found]
    users = Counter(path for nodes in given for path in nodes)
    names = {node: _names(host, node) for node in {node for nodes in given for node in nodes.values()}}
    # A device whose nodes are all among those of a larger one is that one's whole card, or another view of it.
    whole = {own for own, _ in found if any(own < other for other, _ in found)}
    cards = frozenset().union(*whole)

    def occupied(own: frozenset[str], nodes: dict[str, Node], name: str) -> Iterator[str]:
        is_mig = any("/nvidia-caps/" in path for path in own)
        for path, node in nodes.items():
            is_gpu = bool(_NVIDIA_GPU.search(path))
            if not is_mig if is_gpu else users[path] == 1 or (own in whole and path in own):
                yield from names[node]
            else:
                # A node that every device has is a control node, unless the kernel says that it is a card's.
                is_control = users[path] == len(found) and not is_gpu and path not in cards
                kept = (each for each in names[node] if not is_control or each.startswith(("pci/", "usb/", "block/")))
                yield from (f"{each}/cdi-{name}" for each in kept)

    return [
        Unit(aliases, own, tuple(sorted({f"cdi/{aliases[0].qualified_name}", *occupied(own, nodes, aliases[0].name)})))
        for (own, aliases), nodes in zip(found, given, strict=True)
    ]


def by_kind(devices: Iterable[CdiDevice]) -> dict[str, list[CdiDevice]]:
    kinds = defaultdict(list)
    for device in devices:
        kinds[device.kind].append(device)
    return dict(kinds)
