"""Matches the `host` driver's `path`, `group`, `udev` and `mounts` rules against the host's files.

A group is a list of paths or globs, its members. Each offered device takes one match of every member. A lone `path` is
a group of one, and so are the matches of a `udev` rule. Each complete set of matches becomes a candidate: a device that
the driver offers unless a pod already holds its hardware.

Here a "node" is a file in /dev, and "hardware" is the USB or PCI device that it belongs to. A node of a USB device or
a GPU gets its hardware's ID, so the ID stays the same when the kernel gives the node another name.
"""

import posixpath
import re
import zlib
from collections.abc import Callable, Iterator, Sequence

import msgspec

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
from devlet.drivers.host.udev_rules import match_udev

# ALSA and DVB put the number of the card or adapter in the name of each node.
_CARD = re.compile(r"/dev/(?:(snd)/[a-z]+C|(dvb)/adapter)([0-9]+)")
_ANY_CARD = re.compile(r"/dev/(?:(snd)/[a-z]+C|(dvb)/adapter)[*?[]")


class _Match(msgspec.Struct, frozen=True):
    """One file that a member matches. `target` is `path` with links followed."""

    member: Member | HostMount
    path: str
    target: str
    hardware: BusDevice | None = None
    role: str = ""

    @property
    def card(self) -> str | None:
        """The sound card or DVB adapter that the node is a part of, such as "snd/1"."""
        found = _CARD.match(self.target)
        return f"{found[1] or found[2]}/{found[3]}" if found else None


_Matches = dict[Member | HostMount, list[_Match]]


def match_paths(resource: str, rule: Rule, scan: Scan, identities: Identities) -> Iterator[Candidate | devlet.Skipped]:
    for group in _groups(rule, scan):
        if isinstance(group, str):
            yield devlet.Skipped(resource, group)
        else:
            yield from _match_group(resource, rule, group, scan, identities)


def _groups(rule: Rule, scan: Scan) -> Iterator[_Matches | str]:
    """Yield the matches of each of the rule's groups, and the reasons why a `udev` rule leaves nodes out."""
    if rule.udev:
        nodes, reasons = match_udev(listed(rule.udev), scan)
        yield from reasons
        if nodes:
            member = Member("/dev/*", rule.container_path)
            yield {member: [_node_match(member, path, node, scan) for node, path in nodes.items()]}
    elif rule.path:
        for member in (Member(path, rule.container_path) for path in listed(rule.path)):
            yield {member: _matches(member, scan)}
    else:  # A rule with only `mounts` has one group, which is empty.
        members = (Member(member) if isinstance(member, str) else member for member in rule.group or ())
        yield {member: _matches(member, scan) for member in members}


def _match_group(
    resource: str, rule: Rule, group: _Matches, scan: Scan, identities: Identities
) -> Iterator[Candidate | devlet.Skipped]:
    found = group | {mount: _matches(mount, scan) for mount in rule.mounts}
    # Each device takes one match of every `own` member, and all matches of every other. A mount with a glob, such as
    # /mnt/disk*, stands for one folder for each device. A plain mount is one folder, so all devices get it.
    own: list[Member | HostMount] = [member for member in group if isinstance(member, Member) and not member.shared]
    own += [mount for mount in rule.mounts if is_glob(mount.path) or not group]
    missing = [member for member, matches in found.items() if not (matches or member.optional)]
    if missing or not any(found[member] for member in own):
        yield devlet.Skipped(resource, scan.explain_miss((missing or own)[0].path))
        return
    common = [match for member, matches in found.items() if member not in own for match in matches]
    for unit in _paired([found[member] for member in own if found[member]], scan):
        if isinstance(unit, str):
            yield devlet.Skipped(resource, unit)
            continue
        owners = [match.hardware for match in unit if match.hardware]
        if problems := [problem for each in owners if (problem := each.problem or each.vfio_problem)]:
            yield devlet.Skipped(resource, problems[0])
        else:
            yield from (caution for each in owners for caution in each.cautions)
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
            matches.setdefault(target, _node_match(member, path, target, scan))
    return list(matches.values())


def _node_match(member: Member, path: str, target: str, scan: Scan) -> _Match:
    return _Match(member, path, target, *scan.owner(target) or (None, ""))


def _pairing_key(leaders: Sequence[_Match], column: Sequence[_Match], scan: Scan) -> Callable[[_Match], str | None]:
    """What a match in `column` must have in common with a leader, to be paired with it.

    That is their card, or else their device, if any two have one in common. Otherwise the group is meant to join
    different hardware, such as a camera and a microphone, and its members are paired by position. Nothing can
    check such a pair, so one absent node shifts all later pairs.
    """
    cards = {match.card for match in leaders} - {None}
    any_card = _ANY_CARD.match(column[0].member.path)
    if any_card and any(str(card).startswith(any_card[1] or any_card[2]) for card in cards):
        return lambda match: match.card
    if any(match.card in cards for match in column):
        return lambda match: match.card
    parents = {match.target: scan.parent_of(match.target) for match in (*leaders, *column)}
    devices = {parents[match.target] for match in leaders} - {None}
    if any(parents[match.target] in devices for match in column):
        return lambda match: parents[match.target]
    return lambda match: None


def _paired(columns: Sequence[list[_Match]], scan: Scan) -> Iterator[list[_Match] | str]:
    """Pair up the members' matches. Yield those of each device, or the reason why a device is incomplete.

    Each column has the matches of one member. Each match of the first required member, a leader, starts a device.
    """
    leaders = next((column for column in columns if not column[0].member.optional), columns[0])
    units, lacking = [[leader] for leader in leaders], dict[int, str]()
    for column in (column for column in columns if column is not leaders):
        key, unpaired = _pairing_key(leaders, column, scan), list(column)
        for index, leader in enumerate(leaders):
            if partner := next((match for match in unpaired if key(match) == key(leader)), None):
                unpaired.remove(partner)
                units[index].append(partner)
            elif not column[0].member.optional:
                lacking.setdefault(index, column[0].member.path)
    for index, unit in enumerate(units):
        yield f"{unit[0].path} has no {lacking[index]} to go with it" if index in lacking else unit


def _candidate(
    resource: str, rule: Rule, own: Sequence[_Match], shared: Sequence[_Match], scan: Scan, identities: Identities
) -> Candidate:
    nodes, sources, mounts = [], [], []
    for match in (*own, *shared):
        # A `udev` rule's config names no path, so the container sees the node under the kernel's name.
        path = match.target if rule.udev and isinstance(match.member, Member) else match.path
        member, place = match.member, path_in_container(path, match.member.container_path)
        if isinstance(member, HostMount):
            mounts.append(devlet.Mount(match.path, place, read_only=member.read_only))
        else:
            named = member.container_path is not None and not member.container_path.endswith("/")
            nodes.append(device_node(match.target, place, rule, named, member))
            seen = KnownDevice.of(match.hardware) if match.hardware else None
            sources.append(NodeSource(match.path, seen, match.role, not member.optional, member.shared, named))
    own_mounts = tuple(match.target for match in own if isinstance(match.member, HostMount))
    keys = {key for match in own if isinstance(match.member, Member) for key in scan.hardware_names(match.target)}
    keys.update(name for match in own if match.hardware for name in match.hardware.rest_of_group)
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
