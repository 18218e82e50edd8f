"""The devices of smarter-device-manager: each matching file below /dev is a resource."""

import contextlib
import os
import re
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

from msgspec import Meta

import devlet
from devlet.drivers.compatible.notices import Notices
from devlet.drivers.compatible.overlaps import overlap_warnings
from devlet.drivers.compatible.regexes import compile_regex

JETSON_GPU = "nvidia-gpu"
# Under the Device Plugin API each resource is a socket and a server.
RESOURCES_LIMIT = 256
SLOTS_LIMIT = 200_000
NAMES_LIMIT = 100_000
MATCHING_SECONDS = 5
_DEPTH = 10
# Any user can put a link in these, and none holds a device.
_UNSEARCHED = ("shm", "mqueue", "hugepages")


@dataclass(frozen=True)
class Rule:
    devicematch: Annotated[str, Meta(max_length=512)]
    nummaxdevices: Annotated[int, Meta(ge=0, le=10_000)] = 0

    def __post_init__(self) -> None:
        try:
            compile_regex(self.devicematch)
        except ValueError as error:
            raise ValueError(f"devicematch: {error}") from None


@dataclass(frozen=True)
class SmarterSettings:
    rules: tuple[Rule, ...]


def resource_name(path: str) -> str:
    """For a path below /dev."""
    return re.sub("[^A-Za-z0-9_-]", "_", path)


class SmarterDeviceManager(devlet.Driver[None]):
    settings: SmarterSettings

    def __init__(self) -> None:
        self._notices = Notices()

    def manifests(self) -> devlet.Manifests:
        # Read as a glob, a pattern such as ^sd.*$ still shows whether it is meant for disks.
        globs = (f"/dev/{rule.devicematch.removeprefix('^').replace('.', '')}" for rule in self.settings.rules)
        return replace(super().manifests(), disks=devlet.Manifests.to_see(*globs).disks)

    def discover(self) -> Iterator[devlet.Device | devlet.Skipped]:
        files, found, warnings = self._files(), dict[str, tuple[str, Rule, devlet.Edits]](), []
        deadline, slots = time.thread_time() + MATCHING_SECONDS, 0
        for rule in self.settings.rules:
            matches = self._gpus() if rule.devicematch == JETSON_GPU else _matches(rule, files, deadline)
            if not matches:
                where = (
                    "no gpu.N is in /sys/devices" if rule.devicematch == JETSON_GPU else "it matches nothing in /dev"
                )
                yield devlet.Skipped(rule.devicematch, where + _hint(rule))
                continue
            slots += (asked := len(matches) * rule.nummaxdevices)
            if len(found.keys() | {name for name, _, _ in matches}) > RESOURCES_LIMIT or slots > SLOTS_LIMIT:
                slots -= asked
                limits = f"{RESOURCES_LIMIT} resources or {SLOTS_LIMIT} IDs"
                reason = f"its {len(matches)} matches make over {limits}; use a narrower pattern"
                warnings.append(f"devicematch {rule.devicematch!r} is left out: {reason}")
                yield devlet.Skipped(rule.devicematch, reason)
                continue
            for name, path, edits in matches:
                if name in found:
                    warnings.append(f"the resource {name} is matched twice; {path} by {rule.devicematch!r} wins")
                found[name] = path, rule, edits
        offers = [(name, node.host_path) for name, (_, _, edits) in found.items() for node in edits.device_nodes]
        self._notices.update([*warnings, *overlap_warnings(self.host, offers)])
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
        """Paths below /dev, folders included."""
        files: list[str] = []
        folders, pending = [], deque([""])
        while pending and len(files) < NAMES_LIMIT:
            folders.append(folder := pending.popleft())
            with contextlib.suppress(OSError), os.scandir(self.host.path(f"/dev/{folder}")) as entries:
                for entry in entries:
                    files.append(path := folder + entry.name)
                    if entry.is_dir(follow_symlinks=False) and path.count("/") < _DEPTH and path not in _UNSEARCHED:
                        pending.append(f"{path}/")
        # Every login changes pts.
        self.watch_paths = sorted(f"/dev/{folder}".rstrip("/") for folder in folders if folder != "pts/")
        return sorted(files)

    def _gpus(self) -> list[tuple[str, str, devlet.Edits]]:
        numbers = sorted(path.name.removeprefix("gpu.") for path in self.host.path("/sys/devices").glob("gpu.*"))
        return [
            (f"{JETSON_GPU}{n}", f"/sys/devices/gpu.{n}", devlet.Edits(env={"NVIDIA_VISIBLE_DEVICES": n}))
            for n in numbers
        ]


def _matches(rule: Rule, files: list[str], deadline: float) -> list[tuple[str, str, devlet.Edits]]:
    """Each with its resource and host path."""
    search, matches = compile_regex(rule.devicematch).search, []
    for index, file in enumerate(files):
        # Short names are quick whatever the pattern, and reading this clock is not.
        if (len(file) > 32 or not index % 64) and time.thread_time() > deadline:
            raise TimeoutError(f"matching {rule.devicematch!r} took over {MATCHING_SECONDS} s; simplify it")
        if search(file):
            matches.append((resource_name(file), f"/dev/{file}", devlet.Edits(device_nodes=[f"/dev/{file}"])))
    return matches


def _hint(rule: Rule) -> str:
    return "; leave out '/dev/', as the path below it is matched" if "/dev/" in rule.devicematch else ""
