"""Rewrites another plugin's config in devlet's own format, for `devlet convert`.

The result keeps the resource names, so pods need no change. The two formats cannot always say the same thing, and a
comment in the result tells the reader of each difference. The caller checks that the result loads. `as_file` writes a
config in its own plugin's format instead, which keeps the device IDs, for `devlet manifests`.
"""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

import yaml

from devlet.drivers.compatible import smarter
from devlet.drivers.compatible.generic import GenericDevicePlugin
from devlet.drivers.compatible.generic_settings import Group, PathRule
from devlet.drivers.compatible.globs import as_python_glob, is_literal
from devlet.drivers.compatible.simple import SimpleDevicePlugin
from devlet.model import names
from devlet.model.device import Device
from devlet.model.driver import Host
from devlet.model.errors import Failure
from devlet.model.extensions import BaseEntry, Converted
from devlet.model.schema import encode

Keys = dict[str, Any]

_NEW_IDS = "Device IDs differ. A running pod keeps its devices, which devlet recognises by their nodes."
_NEW_MOCK_IDS = "Device IDs differ, so a running pod's container cannot start again. Replace those pods."
_OVERLAP = "A device without 'shares' that two resources match is offered by the first alone."
# Each path is compared with the globs before it. This keeps a config of thousands of globs from taking minutes.
_GLOBS_COMPARED = 200
_BY_USB = (
    "Each USB match is a device of its own, where a group's matches were one.",
    "A container also gets the device's tty, video, hidraw and sound nodes.",
)


class _Quoted(str):
    """Text that is written in quotes, because another YAML tool might take it for a number."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(_Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), '"'))


def _yaml(keys: Keys | list[Keys], flow: bool | None) -> str:
    return yaml.dump(keys, Dumper=_Dumper, default_flow_style=flow, sort_keys=False, width=math.inf)


def _comments(notes: list[str]) -> str:
    return "".join(f"# {names.printable(note)}\n" for note in dict.fromkeys(notes))


@dataclass
class _Draft:
    """The config being written. It is put together as text, because a YAML library cannot write comments."""

    plugin: str
    type: str
    name: str
    domain: str
    notes: list[str]
    resources: dict[str, str] = field(default_factory=dict)
    losses: list[str] = field(default_factory=list)

    def add(self, name: str, rules: list[Keys], notes: list[str]) -> None:
        self.resources[name] = _comments(notes) + _yaml({name: rules if len(rules) > 1 else rules[0]}, flow=None)

    def finished(self) -> Converted:
        if not self.resources:
            raise Failure("nothing is left to convert; 'devlet devices' says why each rule matches nothing")
        keys = {"name": self.name} | ({} if self.domain == self.name else {"domain": self.domain})
        text = (
            _comments([f"Converted from {self.plugin}. Resource names are the same.", *self.notes, *self.losses])
            + f"drivers:\n  - type: {self.type}\n"
            + textwrap.indent(_yaml(keys, flow=False), " " * 4)
            + "    api: device-plugin  # remove this line to serve claims too\n    resources:\n"
            + textwrap.indent("".join(self.resources.values()), " " * 6)
        )
        return Converted(text, list(dict.fromkeys(self.losses)))


def convert(entries: Sequence[BaseEntry], host: Host) -> Converted | None:
    """Return the new config, or None if `entries` are not from one of these plugins."""
    first = entries[0]
    if first.driver is GenericDevicePlugin:
        return _generic(entries).finished()
    if first.driver is smarter.SmarterDeviceManager:
        return _smarter(first, host).finished()
    return _simple(first).finished() if first.driver is SimpleDevicePlugin else None


def as_file(entries: Sequence[BaseEntry]) -> str | None:
    """Return the config in its plugin's own format, or None if `entries` are not from one of these plugins."""
    first = entries[0]
    if first.driver is GenericDevicePlugin:
        root = {"domain": first.domain, "devices": [encode(entry.settings.resource) for entry in entries]}
    elif first.driver is smarter.SmarterDeviceManager:
        root = encode(first.settings.rules)
    elif first.driver is SimpleDevicePlugin:
        root = encode(first.settings)
    else:
        return None
    return _yaml(_quoted(root), flow=None)


def _quoted(value: Any) -> Any:
    """Put each text in quotes, so that a USB ID such as 1e10 is not read back as a number."""
    if isinstance(value, dict):
        return {key: _quoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_quoted, value))
    return _Quoted(value) if isinstance(value, str) else value


def _generic(entries: Sequence[BaseEntry]) -> _Draft:
    domain = entries[0].domain
    name = names.dns_label(domain) if names.driver_name_problem(domain) else domain
    draft = _Draft("generic-device-plugin", "host", name, domain, [_NEW_IDS])
    if len(entries) > 1:
        draft.notes.append(_OVERLAP)
    draft.notes.append("Another agent on the same node needs another 'name', and this one as its 'domain'.")
    resources = [entry.settings.resource for entry in entries]
    uses = Counter(path for each in resources for group in each.groups for path in {rule.path for rule in group.paths})
    common = {path for path, count in uses.items() if count > 1 and is_literal(path)}
    owners = _Owners()
    for resource in resources:
        notes: list[str] = []
        if rules := [rule for group in resource.groups if (rule := _rule(group, common, notes))]:
            draft.add(resource.name, rules, notes)
            draft.losses += owners.add(resource.name, rules)
        else:
            draft.losses.append(f"{resource.name} is left out: it gives a container nothing.")
    return draft


class _Owners:
    """Tells from the rules alone which resource loses devices to an earlier one, as this machine may have none."""

    def __init__(self) -> None:
        # For each path or USB match: the first resource that has it, and whether that has shares.
        self._first: dict[str, tuple[str, bool]] = {}
        self._globs: list[str] = []

    def add(self, resource: str, rules: list[Keys]) -> list[str]:
        """Record the resource's rules, and return a warning for each thing that it will not get."""
        own = {match: "shares" in rule for rule in rules for match in _own_matches(rule)}
        losses = []
        for match, has_shares in own.items():
            folders = map(str, PurePosixPath(match).parents)
            globs = (glob for glob in self._globs[:_GLOBS_COMPARED] if fnmatchcase(match, glob))
            for other in filter(self._first.__contains__, dict.fromkeys((match, *folders, *globs))):
                owner, owner_has_shares = self._first[other]
                if not (has_shares and owner_has_shares):
                    fix = "give both 'shares' to offer it in both"
                    losses.append(f"{resource} loses {match}, because {owner} has {other} and comes first; {fix}")
        for match in (match for match in own if match not in self._first):
            self._first[match] = resource, own[match]
            self._globs += [] if is_literal(match) else [match]
        return losses


def _own_matches(rule: Keys) -> Iterable[str]:
    usb = rule.get("usb", [])
    yield from ("the USB device " + ":".join(each.values()) for each in (usb if isinstance(usb, list) else [usb]))
    yield from (each["path"] for each in rule.get("group", [rule]) if "path" in each and not each.get("shared"))


def _rule(group: Group, common: set[str], notes: list[str]) -> Keys | None:
    """Return the rule for one group, or None if it gives a container nothing. Add to `notes` what will differ.

    `common` has the paths that several groups name, such as a control node. Those groups can be held at the same time.
    """
    shares = {"shares": group.count} if group.count > 1 else {}
    if group.usb:
        notes += _BY_USB
        matches = [{key: _Quoted(text) for key, text in vars(rule).items() if text} for rule in group.usb]
        return {"usb": matches if len(matches) > 1 else matches[0], **shares}
    if problems := [f"A group is left out: {rule.type_problem}." for rule in group.paths if rule.type_problem]:
        notes += problems
        return None
    nodes, mounts = ([rule for rule in group.paths if rule.type == kind] for kind in ("Device", "Mount"))
    for rule in group.paths:
        notes += _path_notes(rule, group)
    keys: Keys = {}
    if len(nodes) == 1 and not (mounts and (nodes[0].optional or _is_shared(nodes[0], group))):
        keys = _path(nodes[0]) | {"permissions": nodes[0].permissions}
    elif nodes:
        # In devlet's format a group needs at least one member that its devices do not share.
        can_share = not all(_is_shared(rule, group) for rule in nodes)
        shared = [rule for rule in nodes if can_share and _is_shared(rule, group)]
        if any(not (rule in shared or rule.optional or rule.path in common) for rule in nodes):
            in_others = [rule for rule in nodes if rule.path in common and rule not in shared]
            notes += [f"Other groups have {rule.path} too, so every device gets it." for rule in in_others]
            shared += in_others
        keys["group"] = [
            _path(rule, optional=rule.optional, shared=rule in shared) | {"permissions": rule.permissions}
            for rule in nodes
        ]
        if not can_share:
            notes.append("A device file cannot be reused for each mount, so there may be fewer devices.")
    if mounts:
        keys["mounts"] = [_path(rule, readOnly=rule.read_only, optional=rule.optional) for rule in mounts]
    return keys | shares if keys else None


def _path(rule: PathRule, **flags: bool) -> Keys:
    keys = {"path": as_python_glob(rule.path), "containerPath": rule.mount_path, **flags}
    return {key: value for key, value in keys.items() if value}


def _is_beside_a_glob(rule: PathRule, group: Group) -> bool:
    return any(other is not rule and not is_literal(other.path) for other in group.paths)


def _is_shared(rule: PathRule, group: Group) -> bool:
    return rule.limit > 1 and is_literal(rule.path) and _is_beside_a_glob(rule, group)


def _path_notes(rule: PathRule, group: Group) -> Iterable[str]:
    if _is_beside_a_glob(rule, group):
        if is_literal(rule.path) and (rule.limit > 1 or rule.type == "Mount"):
            yield f"Every device gets {rule.path}, where at most {rule.limit} did."
        elif rule.limit > 1:
            yield f"Each match of {rule.path} is used once, not {rule.limit} times, so there may be fewer devices."
        elif rule.optional:
            yield f"The optional {rule.path} no longer caps the number of devices."
    if rule.type == "Device" and not is_literal(rule.path):
        yield "Matches that lead to the same file count as one device."


def _smarter(entry: BaseEntry, host: Host) -> _Draft:
    """devlet's own format has no regular expressions, so a pattern becomes the files that it matches on `host`."""
    draft = _Draft("smarter-device-manager", "host", entry.name, entry.domain, [_NEW_IDS, _OVERLAP])
    counts: dict[str, int] = {}
    has_patterns = False
    for rule in entry.settings.rules:
        if rule.devicematch == smarter.JETSON_GPU:
            draft.losses.append("nvidia-gpu is left out, as it has no device file to match. Keep the old file for it.")
        elif literal := re.fullmatch(r"\^((?:[-\w/]|\\[-./])+)\$", rule.devicematch, re.ASCII):
            counts["/dev/" + literal[1].replace("\\", "")] = rule.nummaxdevices
        else:
            has_patterns = True
            draft.notes.append(f"{rule.devicematch} stands for what it matches on this machine now; add other files.")
    if has_patterns:
        driver = smarter.SmarterDeviceManager()
        driver.settings, driver.host = entry.settings, host
        devices = [found for found in driver.discover() if isinstance(found, Device)]
        counts |= {device.id: device.shares for device in devices if device.edits.device_nodes}
    for path, count in counts.items():
        name = smarter.resource_name(path.removeprefix("/dev/"))
        if not count or names.resource_problem(name):
            draft.notes.append(f"{path} is left out: it was never offered.")
        else:
            escaped = re.sub(r"[*?[]", r"[\g<0>]", path)
            draft.add(name, [{"path": escaped, **({"shares": count} if count > 1 else {})}], [])
    return draft


def _simple(entry: BaseEntry) -> _Draft:
    settings = entry.settings
    if settings.env_prefix or settings.annotation_prefix or settings.device_file_prefix:
        lack = "the mock driver has no envPrefix, annotationPrefix or deviceFilePrefix"
        raise Failure(f"{entry.place}: {lack}; keep this file, which 'devlet run' takes as it is")
    draft = _Draft("simple-device-plugin", "mock", entry.name, entry.domain, [_NEW_MOCK_IDS])
    note = "A container also gets /dev/mock/<id>, and a variable MOCK_<RESOURCE> with its IDs."
    draft.add(settings.resource_name.partition("/")[2], [{"count": settings.number_devices_on_node}], [note])
    return draft
