"""Matches the `host` driver's `path`, `group` and `mounts` rules against the node's files.

A group is a list of paths or globs, its members, and each device takes one match of every member. A lone `path` is
treated as a group of one. Each complete set of matches becomes a candidate: a device that the driver offers unless a
pod already holds its hardware. A node that belongs to a USB or PCI device gets that device's ID, so the ID stays the
same when the kernel gives the node another name.
"""

import posixpath
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import devlet
from devlet.drivers.host.bus_devices import BusDevice
from devlet.drivers.host.candidates import (
    Candidate,
    DeviceOrigin,
    NodeSource,
    device_for,
    device_node,
    path_in_container,
)
from devlet.drivers.host.identity import Identities, KnownDevice
from devlet.drivers.host.scan import Scan
from devlet.drivers.host.settings import HostMount, Member, Rule, is_glob, listed


@dataclass(frozen=True)
class _Match:
    """One file that a member matches. `target` is `path` with links followed."""

    member: Member | HostMount
    path: str
    target: str
    hardware: BusDevice | None = None
    role: str = ""

    @property
    def address(self) -> str | None:
        return self.hardware.address if self.hardware else None


def match_paths(resource: str, rule: Rule, scan: Scan, identities: Identities) -> Iterator[Candidate | devlet.Skipped]:
    groups = [[Member(path, rule.container_path)] for path in listed(rule.path)]
    members = [Member(member) if isinstance(member, str) else member for member in rule.group or ()]
    for group in groups or [members]:
        # Each device takes one match of every `own` member, and all matches of every `shared` one.
        own: list[Member | HostMount] = [member for member in group if not member.shared]
        own += [mount for mount in rule.mounts if is_glob(mount.path) or not group]
        every: list[Member | HostMount] = [*group, *rule.mounts]
        shared = [member for member in every if member not in own]
        found = {member: _matches(member, scan) for member in every}
        missing = [member for member, matches in found.items() if not (matches or member.optional)]
        if missing or not any(found[member] for member in own):
            yield devlet.Skipped(resource, scan.explain_miss((missing or own)[0].path))
            continue
        common = [match for member in shared for match in found[member]]
        for unit in _paired([found[member] for member in own if found[member]]):
            if isinstance(unit, str):
                yield devlet.Skipped(resource, unit)
            elif problems := [match.hardware.problem for match in unit if match.hardware and match.hardware.problem]:
                yield devlet.Skipped(resource, problems[0])
            else:
                yield _candidate(resource, rule, unit, common, scan, identities)


def _matches(member: Member | HostMount, scan: Scan) -> list[_Match]:
    matches: dict[str, _Match] = {}
    for path in scan.glob(member.path):
        if not (target := scan.target(path)):
            continue
        # A node and a link to it are one match.
        if isinstance(member, HostMount):
            matches.setdefault(target, _Match(member, path, target))
        elif scan.nodes_at(target):
            matches.setdefault(target, _Match(member, path, target, *scan.owner(target) or (None, "")))
    return list(matches.values())


def _paired(columns: Sequence[list[_Match]]) -> Iterator[list[_Match] | str]:
    """Pair up the members' matches. Yield those of each device, or the reason why a device is incomplete.

    Nodes of the same USB or PCI device are paired with each other. Others are paired by position, which goes wrong as
    soon as one node is absent.
    """
    leaders = next((column for column in columns if not column[0].member.optional), columns[0])
    addresses = {match.address for match in leaders} - {None}
    others = [
        (column[0].member, any(match.address in addresses for match in column), list(column))
        for column in columns
        if column is not leaders
    ]
    for leader in leaders:
        unit, lacking = [leader], []
        for member, by_hardware, left in others:
            if partner := next((match for match in left if not by_hardware or match.address == leader.address), None):
                left.remove(partner)
                unit.append(partner)
            elif not member.optional:
                lacking.append(member.path)
        yield f"{leader.path} has no {lacking[0]} to go with it" if lacking else unit


def _candidate(
    resource: str, rule: Rule, own: Sequence[_Match], shared: Sequence[_Match], scan: Scan, identities: Identities
) -> Candidate:
    nodes, sources, mounts = [], [], []
    for match in (*own, *shared):
        member, place = match.member, path_in_container(match.path, match.member.container_path)
        if isinstance(member, HostMount):
            mounts.append(devlet.Mount(match.path, place, read_only=member.read_only))
        else:
            nodes.append(device_node(match.target, place, member.permissions or rule.permissions, rule.shares))
            seen = KnownDevice.of(match.hardware) if match.hardware else None
            sources.append(NodeSource(match.path, seen, match.role, not member.optional, member.shared))
    own_mounts = tuple(match.target for match in own if isinstance(match.member, HostMount))
    keys = {key for match in own if isinstance(match.member, Member) for key in scan.hardware_names(match.target)}
    origin = DeviceOrigin(tuple(sources), own_mounts, contents=contents_checksum(nodes, scan))
    first = own[0]
    if first.hardware:
        id = posixpath.join(identities.id_of(first.hardware), first.role).removesuffix("/")
    else:
        id = first.path.removeprefix("/dev/")
    device = device_for(
        id, resource, rule, path=first.path, hardware=first.hardware, nodes=nodes, mounts=mounts, origin=origin
    )
    return Candidate(device, frozenset({*keys, *own_mounts}))


def contents_checksum(nodes: Sequence[devlet.DeviceNode], scan: Scan) -> int:
    """A checksum of the names of the device nodes, including those inside any node that is a folder."""
    return zlib.crc32(ascii([scan.nodes_at(node.host_path) for node in nodes]).encode())
