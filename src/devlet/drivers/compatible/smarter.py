"""Stands in for smarter-device-manager: reads its config file, and serves the same resources and device IDs.

Each rule of that file has a regular expression, and each file below /dev that matches it becomes a resource of its own.
The plugin is written in Go, so the expressions are matched with RE2, which has Go's syntax. RE2 also never backtracks,
so no expression can stall the agent. This module is imported only for such a file, which keeps RE2 out of other agents.
"""

import contextlib
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import re2
from msgspec import Meta

import devlet
from devlet.drivers.compatible.overlaps import WarningLog, overlap_warnings
from devlet.hardware import sysfs
from devlet.model.extensions import BaseEntry, Document
from devlet.model.foreign import LenientReader
from devlet.model.schema import Invalid

DOMAIN = "smarter-devices"
# This `devicematch` is not an expression. It stands for the GPUs of an NVIDIA Jetson board.
JETSON_GPU = "nvidia-gpu"
# Under the Device Plugin API each resource needs its own socket and server.
RESOURCES_LIMIT = 256
IDS_LIMIT = 200_000
NAMES_LIMIT = 100_000
_DEPTH_LIMIT = 10
# Any user can put a link to a disk in these folders, and none of them holds a device.
_UNSEARCHED = ("shm", "mqueue", "hugepages")


def compile_search(pattern: str) -> Callable[[bytes], object]:
    """Return a search for `pattern`. It takes bytes, because a file's name need not be UTF-8. Raises ValueError."""
    options = re2.Options()
    options.log_errors = False  # RE2 would write its own lines to standard error
    try:
        return re2.compile(os.fsencode(pattern), options).search  # type: ignore[no-any-return]
    except re2.error as error:
        cause = f"this is not a valid regular expression ({os.fsdecode(error.args[0]):.120})"
        raise ValueError(f"devicematch: {cause}; write it like '^ttyUSB[0-9]*$'") from None


@dataclass(frozen=True)
class Rule:
    devicematch: Annotated[str, Meta(max_length=512)]
    nummaxdevices: Annotated[int, Meta(ge=0, le=10_000)] = 0

    def __post_init__(self) -> None:
        compile_search(self.devicematch)


@dataclass(frozen=True)
class SmarterSettings:
    rules: tuple[Rule, ...]


class _Match(NamedTuple):
    resource: str
    host_path: str
    edits: devlet.Edits


def read(document: Document) -> list[BaseEntry]:
    if len(document.root) > RESOURCES_LIMIT:
        raise Invalid((), f"{len(document.root)} rules are listed; keep at most {RESOURCES_LIMIT}")
    reader = LenientReader(document)
    settings = SmarterSettings(reader.decode(tuple[Rule, ...], document.root, ()))
    for index, rule in enumerate(settings.rules):
        if not rule.nummaxdevices:
            fix = "set nummaxdevices to how many pods may share it"
            reader.warn((index,), f"{rule.devicematch!r:.80} offers nothing; {fix}")
    return [
        BaseEntry(
            driver=SmarterDeviceManager,
            name=DOMAIN,
            domain=DOMAIN,
            settings=settings,
            place=document.place(),
            warnings=tuple(reader.warnings),
        )
    ]


def resource_name(path: str) -> str:
    """Return the resource name that the plugin gives to a path, which is relative to /dev."""
    return re.sub("[^A-Za-z0-9_-]", "_", path)


class SmarterDeviceManager(devlet.Driver[None]):
    settings: SmarterSettings

    def __init__(self) -> None:
        self._warnings = WarningLog()

    def manifests(self) -> devlet.Manifests:
        # The agent needs more rights to offer a disk. Read as a glob, a pattern such as ^sd.*$ shows that it may.
        globs = (f"/dev/{rule.devicematch.removeprefix('^').replace('.', '')}" for rule in self.settings.rules)
        return replace(super().manifests(), disks=devlet.Manifests.to_see(*globs).disks)

    def discover(self) -> Iterator[devlet.Device | devlet.Skipped]:
        files, found, warnings, ids_so_far = self._files(), dict[str, tuple[str, Rule, devlet.Edits]](), [], 0
        for rule in self.settings.rules:
            matches = self._gpus() if rule.devicematch == JETSON_GPU else _matches(rule, files)
            ids_with_rule = ids_so_far + len(matches) * rule.nummaxdevices
            if not matches:
                yield devlet.Skipped(rule.devicematch, _why_nothing_matches(rule))
            elif len(found.keys() | {each.resource for each in matches}) > RESOURCES_LIMIT or ids_with_rule > IDS_LIMIT:
                limits = f"{RESOURCES_LIMIT} resources or {IDS_LIMIT} IDs"
                reason = f"its {len(matches)} matches make over {limits}; use a narrower pattern"
                warnings.append(f"devicematch {rule.devicematch!r} is left out: {reason}")
                yield devlet.Skipped(rule.devicematch, reason)
            else:
                ids_so_far = ids_with_rule
                for name, path, edits in matches:
                    if name in found:
                        warnings.append(f"the resource {name} is matched twice; {path} by {rule.devicematch!r} wins")
                    found[name] = path, rule, edits
        offers = [(name, node.host_path) for name, (_, _, edits) in found.items() for node in edits.device_nodes]
        self._warnings.update([*warnings, *overlap_warnings(self.host, offers)])
        for name, (path, rule, edits) in found.items():
            if not (count := rule.nummaxdevices):
                yield devlet.Skipped(path, "nummaxdevices is 0")
                continue
            attributes = {"path": path} if len(os.fsencode(path)) <= 64 else {}
            ids = [str(n) for n in range(count)]
            # The original lets several resources offer one file, such as a folder and a node in it.
            yield devlet.Device(
                path, name, attributes=attributes, shares=count, slot_ids=ids, edits=edits, shares_hardware=True
            )

    def _files(self) -> list[str]:
        """List the files and folders below /dev, relative to it, and have the agent watch those folders."""
        files: list[str] = []
        folders, pending = [], deque([""])
        while pending and len(files) < NAMES_LIMIT:
            folders.append(folder := pending.popleft())
            with contextlib.suppress(OSError), os.scandir(self.host.path(f"/dev/{folder}")) as entries:
                for entry in entries:
                    files.append(path := folder + entry.name)
                    is_searched = path.count("/") < _DEPTH_LIMIT and path not in _UNSEARCHED
                    if is_searched and entry.is_dir(follow_symlinks=False):
                        pending.append(f"{path}/")
        # /dev/pts changes at every login, so it is not watched.
        self.watch_paths = sorted(f"/dev/{folder}".rstrip("/") for folder in folders if folder != "pts/")
        return sorted(files)

    def _gpus(self) -> list[_Match]:
        names = sysfs.names_in(self.host.path("/sys/devices"))
        numbers = sorted(name.removeprefix("gpu.") for name in names if name.startswith("gpu."))
        return [
            _Match(f"{JETSON_GPU}{n}", f"/sys/devices/gpu.{n}", devlet.Edits(env={"NVIDIA_VISIBLE_DEVICES": n}))
            for n in numbers
        ]


def _matches(rule: Rule, files: list[str]) -> list[_Match]:
    search = compile_search(rule.devicematch)
    return [
        _Match(resource_name(file), f"/dev/{file}", devlet.Edits(device_nodes=[f"/dev/{file}"]))
        for file in files
        if search(os.fsencode(file))
    ]


def _why_nothing_matches(rule: Rule) -> str:
    if rule.devicematch == JETSON_GPU:
        return "no gpu.N is in /sys/devices"
    hint = "; leave out '/dev/', as the path below it is matched" if "/dev/" in rule.devicematch else ""
    return f"it matches nothing in /dev{hint}"
