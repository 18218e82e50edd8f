"""The `cdi` driver, which offers the devices of the CDI specs that vendors' tools have put on the node.

A container gets only a device's CDI name, and the runtime applies the vendor's edits. A free device is offered only
while the runtime can resolve its name. A held device keeps its ID and its hardware whatever happens to the spec,
because its container still has the nodes that it was created with.
"""

import logging
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated

from msgspec import Meta

import devlet
from devlet.drivers.cdi.units import Unit, by_kind, units
from devlet.hardware.alignment import aligned
from devlet.hardware.cdi import SPEC_FOLDERS, CdiDevice, SpecReader, visible_folder
from devlet.model.checks import SHARES_LIMIT
from devlet.model.edits import CDI_KIND
from devlet.model.extensions import DeclaresSize, Size
from devlet.model.names import resource_problem
from devlet.platform.root import boot_id

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CdiRule:
    kind: Annotated[str, Meta(description="The spec's kind, such as vendor.example.com/npu.")]
    name: Annotated[str, Meta(min_length=1, description="A glob that one of the device's names must match.")] = "*"
    shares: Annotated[int, Meta(ge=1, le=SHARES_LIMIT)] = 1

    def __post_init__(self) -> None:
        if not re.fullmatch(CDI_KIND, self.kind):
            raise ValueError(f"kind: {self.kind!r:.80} is no CDI kind; write it like vendor.com/npu, without '=NAME'")
        if self.name == "all":
            raise ValueError("name: 'all' stands for a group, and is never offered; leave 'name' out for every device")


@dataclass(frozen=True)
class CdiSettings:
    resources: Annotated[Mapping[str, CdiRule], Meta(min_length=1, max_length=100)]
    spec_dirs: Annotated[
        tuple[str, ...], Meta(min_length=1, max_length=8, description="The runtime's cdi_spec_dirs, in its order.")
    ] = SPEC_FOLDERS

    def __post_init__(self) -> None:
        for name in self.resources:
            if problem := resource_problem(name):
                raise ValueError(f"resources.{name}: this cannot be a resource's name; {problem}")
        for folder in self.spec_dirs:
            if not folder.startswith("/") or ".." in folder.split("/") or "\0" in folder:
                raise ValueError(f"specDirs: {folder!r:.80} cannot be used; give an absolute path without '..'")


class CdiDevices(devlet.Driver[None], DeclaresSize):
    settings: CdiSettings
    discover_before_use = True  # An index in a rewritten spec may stand for other hardware.
    _problems: Mapping[str, str] = {}

    @cached_property
    def _reader(self) -> SpecReader:
        return SpecReader(self.host)

    @cached_property
    def _boot(self) -> str:
        return boot_id(self.host)

    @property
    def watch_contents(self) -> Sequence[str]:  # type: ignore[override]
        return [visible_folder(self.host, folder) for folder in self.settings.spec_dirs]

    @property
    def fixed_resources(self) -> Sequence[str]:  # type: ignore[override]
        return tuple(self.settings.resources)

    @classmethod
    def size_of(cls, settings: CdiSettings) -> Size:
        rules = settings.resources.values()
        return Size(resources=len(rules), devices=len(rules), shares=sum(rule.shares for rule in rules))

    def manifests(self) -> devlet.Manifests:
        # Nothing can be mounted through the link /var/run, which the pod has if another driver mounts the host's /var.
        folders = ["/dev", "/sys", *(re.sub("^/var/run/", "/run/", folder) for folder in self.settings.spec_dirs)]
        return devlet.Manifests(mounts=[devlet.Mount(folder, read_only=True) for folder in folders], cdi=True)

    def discover(self) -> Iterator[devlet.Device | devlet.Skipped]:
        specs = self._reader.read(self.settings.spec_dirs)
        for place, problem in specs.problems.items():
            if self._problems.get(place) != problem:
                log.warning("the runtime cannot use %s: %s", place, problem)
            yield devlet.Skipped(place, problem)
        self._problems = specs.problems

        kinds = by_kind(specs.devices.values())
        wanted = dict.fromkeys(rule.kind for rule in self.settings.resources.values())
        found = [unit for kind in wanted for unit in units(self.host, kinds.get(kind, ()))]
        by_name = {alias.qualified_name: unit for unit in found for alias in unit.aliases}
        nodes = {path for unit in found for path in unit.nodes if path.startswith("/dev/") and "\0" not in path}
        self.watch_paths = sorted({posixpath.dirname(path) for path in nodes})

        # Of two devices that are the same hardware the agent offers the first, so the held ones come first.
        recorded = {device.id: device for allocation in self.allocations for device in allocation.devices}
        held = {
            id: now
            for id, then in recorded.items()
            if (now := self._held(then, specs.devices.get(id), by_name.get(id)))
        }
        free = (unit for unit in found if held.keys().isdisjoint(alias.qualified_name for alias in unit.aliases))
        devices = [*held.values(), *filter(None, (self._device(unit, unit.aliases[0]) for unit in free))]
        for device in devices:
            if any(name.startswith("block/") for name in device.occupies or ()):
                yield devlet.Skipped(device.id, "it has a disk, which the host may use; offer that with type: host")
            else:
                yield aligned(self.host, device)
        for resource, rule in self.settings.resources.items():
            if all(device.resource != resource for device in devices):
                yield devlet.Skipped(resource, _why_empty(rule, kinds))

    def _resource(self, kind: str, names: Sequence[str]) -> str | None:
        for resource, rule in self.settings.resources.items():
            if rule.kind == kind and any(fnmatchcase(name, rule.name) for name in names):
                return resource
        return None

    def _device(self, unit: Unit, named: CdiDevice) -> devlet.Device | None:
        names = [alias.name for alias in unit.aliases]
        if (resource := self._resource(named.kind, names)) is None:
            return None
        # With a type and numbers, the runtime needs no file on the host.
        nodes = (*named.edits.device_nodes, *named.common.device_nodes)
        files = [node.source for node in nodes if not (node.type and node.major)]
        return devlet.Device(
            id=named.qualified_name,
            resource=resource,
            attributes={"kind": named.kind, "name": named.name},
            shares=self.settings.resources[resource].shares,
            edits=devlet.Edits(cdi_devices=[named.qualified_name]),
            fault=self._missing(files),
            occupies=unit.occupies,
            data={"names": names, "nodes": sorted(unit.nodes), "files": files, "boot": self._boot},
        )

    def _missing(self, files: Sequence[str]) -> str | None:
        """Only /dev is checked, because the agent's pod may not see any other folder."""
        for path in files:
            if path.startswith("/dev/") and ("\0" in path or not posixpath.exists(self.host.path(path))):
                return f"its spec names {path}, which does not exist; load its driver, or generate the spec again"
        return None

    def _held(self, then: devlet.Device, spec: CdiDevice | None, unit: Unit | None) -> devlet.Device | None:
        """A held device as it is now, given the device as it was granted. None if it is not this config's."""
        now = self._device(unit, spec) if unit and spec else None
        if not (isinstance(then.data, dict) and "files" in then.data):  # The entry had another type.
            return now
        same_boot = then.data["boot"] == self._boot
        if now and (not same_boot or set(then.data["nodes"]) <= set(now.data["nodes"])):
            return now
        if (resource := self._resource(then.id.partition("=")[0], then.data["names"])) is None:
            return None
        # While the name does not resolve, the runtime itself refuses to start a container with it.
        fault = self._missing(then.data["files"])
        if spec and not set(then.data["nodes"]) <= {node.source for node in spec.edits.device_nodes}:
            fault = f"{spec.file} now gives this name other device nodes than its holder has; replace the pod"
        return replace(then, resource=resource, shares=self.settings.resources[resource].shares, fault=fault)


def _why_empty(rule: CdiRule, kinds: Mapping[str, Sequence[CdiDevice]]) -> str:
    if rule.kind not in kinds:
        return f"no usable spec has the kind {rule.kind}; the node has {', '.join(sorted(kinds)[:5]) or 'none'}"
    names = ", ".join(device.name for device in kinds[rule.kind][:5])
    return f"of the names in {rule.kind} ({names}), '{rule.name}' matches only groups, other resources' devices or none"
