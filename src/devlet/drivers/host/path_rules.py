"""Rules that match by path. A lone path is a group of one."""

import posixpath
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import devlet
from devlet.drivers.host import misses
from devlet.drivers.host.bus_devices import BusDevice
from devlet.drivers.host.identity import Identities, KnownDevice
from devlet.drivers.host.offer import Offer, Origin, Source, device_for, device_node, inside
from devlet.drivers.host.scan import Scan
from devlet.drivers.host.settings import HostMount, Member, Rule, is_glob, listed


@dataclass(frozen=True)
class _Match:
    member: Member | HostMount
    path: str
    target: str
    hardware: BusDevice | None = None
    role: str = ""

    @property
    def address(self) -> str | None:
        return self.hardware.address if self.hardware else None


def match_paths(resource: str, rule: Rule, scan: Scan, identities: Identities) -> Iterator[Offer | devlet.Skipped]:
    groups = [[Member(path, rule.container_path)] for path in listed(rule.path)]
    members = [Member(member) if isinstance(member, str) else member for member in rule.group or ()]
    for group in groups or [members]:
        own: list[Member | HostMount] = [member for member in group if not member.shared]
        own += [mount for mount in rule.mounts if is_glob(mount.path) or not group]
        every: list[Member | HostMount] = [*group, *rule.mounts]
        shared = [member for member in every if member not in own]
        found = {member: _matches(member, scan) for member in every}
        missing = [member for member, matches in found.items() if not (matches or member.optional)]
        if missing or not any(found[member] for member in own):
            yield devlet.Skipped(resource, misses.path_miss((missing or own)[0].path, scan))
            continue
        common = [match for member in shared for match in found[member]]
        for unit in _zipped([found[member] for member in own if found[member]]):
            if isinstance(unit, str):
                yield devlet.Skipped(resource, unit)
            elif problems := [match.hardware.problem for match in unit if match.hardware and match.hardware.problem]:
                yield devlet.Skipped(resource, problems[0])
            else:
                yield _offer(resource, rule, unit, common, scan, identities)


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


def _zipped(columns: Sequence[list[_Match]]) -> Iterator[list[_Match] | str]:
    """The matches of each device, or why one is incomplete.

    Members that are nodes of the same hardware pair by that, as position goes wrong once one node is absent.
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


def _offer(
    resource: str, rule: Rule, own: Sequence[_Match], shared: Sequence[_Match], scan: Scan, identities: Identities
) -> Offer:
    nodes, sources, mounts = [], [], []
    for match in (*own, *shared):
        member, place = match.member, inside(match.path, match.member.container_path)
        if isinstance(member, HostMount):
            mounts.append(devlet.Mount(match.path, place, read_only=member.read_only))
        else:
            nodes.append(device_node(match.target, place, member.permissions or rule.permissions, rule.shares))
            seen = KnownDevice.of(match.hardware) if match.hardware else None
            sources.append(Source(match.path, seen, match.role, not member.optional, member.shared))
    own_mounts = tuple(match.target for match in own if isinstance(match.member, HostMount))
    keys = {key for match in own if isinstance(match.member, Member) for key in scan.keys(match.target)}
    origin = Origin(tuple(sources), own_mounts, contents=contents_of(nodes, scan))
    first = own[0]
    if first.hardware:
        id = posixpath.join(identities.id_of(first.hardware), first.role).removesuffix("/")
    else:
        id = first.path.removeprefix("/dev/")
    device = device_for(
        id, resource, rule, path=first.path, hardware=first.hardware, nodes=nodes, mounts=mounts, origin=origin
    )
    return Offer(device, frozenset({*keys, *own_mounts}))


def contents_of(nodes: Sequence[devlet.DeviceNode], scan: Scan) -> int:
    return zlib.crc32(ascii([scan.nodes_at(node.host_path) for node in nodes]).encode())
