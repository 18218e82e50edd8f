"""Matches the groups of one generic-device-plugin resource, and combines the matches as that plugin does.

A "unit" is the set of files that one container gets. A group of paths makes its first unit from the first match of each
path, and so on. A path's `limit` says how many units may reuse each of its matches. A group of USB IDs makes one unit
of all that it matches. Each unit is offered `count` times, under IDs that must stay the same as the original's.
"""

import contextlib
import difflib
import hashlib
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import devlet
from devlet.drivers.compatible import usb
from devlet.drivers.compatible.generic_settings import Group, PathRule, Resource
from devlet.drivers.compatible.globs import Scan, TooBroad

# The kubelet accepts a device list of at most 4 MiB, which has room for few more IDs than this.
IDS_LIMIT = 50_000


@dataclass(frozen=True)
class Unit:
    paths: tuple[str, ...]
    copies: int
    edits: devlet.Edits
    usb_devices: tuple[usb.UsbDevice, ...] = ()

    def slot_ids(self) -> list[str]:
        """Return the IDs that the kubelet sees. Running pods hold their devices under them, so never change them."""
        paths = os.fsencode("".join(self.paths))
        return [hashlib.sha1(b"%d%s" % (n, paths), usedforsecurity=False).hexdigest() for n in range(self.copies)]


class Matcher:
    """Matches resources during one run of `discover`. It caches what it reads, so make a new one for each run."""

    def __init__(self, host: devlet.Host) -> None:
        self._host = host
        self.scan = Scan(host)

    @cached_property
    def _usb(self) -> list[usb.UsbDevice]:
        self.scan.folders.add(usb.SYSFS)
        self.scan.folders.update(f"{usb.NODES}/{bus}" for bus in self.scan.names(usb.NODES))
        return usb.usb_devices(self._host)

    def match(self, resource: Resource) -> tuple[list[Unit], list[devlet.Skipped]]:
        """Return the resource's units, and the reason for each group or rule that offers nothing."""
        units: dict[str, Unit] = {}
        skipped = [] if resource.groups else [devlet.Skipped(resource.name, "it has no groups")]
        ids_left = IDS_LIMIT
        for index, group in enumerate(resource.groups):
            name = f"{resource.name} group {index + 1}" if len(resource.groups) > 1 else resource.name
            try:
                for found in self._by_usb(group) if group.usb else self._by_paths(group, ids_left):
                    if isinstance(found, str):
                        skipped.append(devlet.Skipped(name, found))
                        continue
                    # Two groups that match the same paths give the same IDs, and the kubelet counts each ID once.
                    earlier = units.get(key := "".join(found.paths))
                    copies = max(found.copies, earlier.copies if earlier else 0)
                    units[key] = Unit(found.paths, copies, found.edits, found.usb_devices)
                    ids_left -= found.copies
            except TooBroad as error:
                skipped.append(devlet.Skipped(name, str(error)))
        return list(units.values()), skipped

    def still_matches(self, resource: Resource, files: set[str]) -> bool:
        """True if the rules of one group match all of `files`, in whichever of its units they are now."""
        for group in resource.groups:
            with contextlib.suppress(TooBroad):
                matches = {path for rule in group.paths for path in self.scan.glob(rule.path)}
                matches |= {device.node for rule in group.usb for device in self._usb if device.fits(rule)}
                if files and files <= matches:
                    return True
        return False

    def _by_usb(self, group: Group) -> Iterator[Unit | str]:
        found: list[usb.UsbDevice] = []
        for rule in group.usb:
            found += (matches := [device for device in self._usb if device.fits(rule)])
            if not matches:
                yield usb.nearest_miss(rule, self._usb)
        if paths := tuple(device.node for device in found):
            yield Unit(paths, group.count, devlet.Edits(device_nodes=dict.fromkeys(paths)), tuple(dict.fromkeys(found)))

    def _by_paths(self, group: Group, ids_left: int) -> Iterator[Unit | str]:
        if problems := [rule.type_problem for rule in group.paths if rule.type_problem]:
            yield problems[0]
            return
        matched = [(rule, self.scan.glob(rule.path)) for rule in group.paths]
        present = [(rule, matches) for rule, matches in matched if matches]
        missing = [rule for rule, matches in matched if not matches and not (rule.optional and present)]
        if missing or not present:
            yield "; ".join(self._nearest_miss(rule) for rule in missing[:3]) or "it has neither paths nor usb"
            return
        longest = max(len(matches) for _, matches in present)
        count = min(longest, *(len(matches) * rule.limit for rule, matches in present))
        if count * max(group.count, len(present)) > ids_left:
            raise TooBroad(f"its {count} matches make over {IDS_LIMIT} IDs or paths; match fewer, or lower count")
        for index in range(count):
            members = [(rule, matches[index % len(matches)]) for rule, matches in present]
            yield Unit(tuple(path for _, path in members), group.count, _edits(members))
        if count < longest:
            short = min(present, key=lambda pair: len(pair[1]) * pair[0].limit)[0]
            yield f"{longest - count} of {longest} matches have no {short.path} to pair with; raise its limit"

    def _nearest_miss(self, rule: PathRule) -> str:
        folder, name = posixpath.split(rule.path)
        near = difflib.get_close_matches(name, self.scan.names(folder)[:2000], n=1, cutoff=0.7)
        if near == [name]:
            return f"{rule.path} is a link that leads nowhere"
        return f"nothing matches {rule.path}" + (f" (the nearest is {posixpath.join(folder, near[0])})" if near else "")


def _edits(members: list[tuple[PathRule, str]]) -> devlet.Edits:
    return devlet.Edits(
        device_nodes=[
            devlet.DeviceNode(path, rule.container_path(path), permissions=rule.permissions)
            for rule, path in members
            if rule.type == "Device"
        ],
        mounts=[
            devlet.Mount(path, rule.container_path(path), read_only=rule.read_only)
            for rule, path in members
            if rule.type == "Mount"
        ],
    )
