"""Reads the Container Device Interface (CDI) specs that vendors' tools have put on the node.

The result is what the container runtime can resolve (refresh in pkg/cdi/cache.go of
cncf-tags/container-device-interface). One unknown field or invalid device rejects a whole file. A later folder takes
precedence, and a name that two files of one folder define resolves to neither. The specs that devlet and DRA drivers
write for one claim or container are left out, since they describe allocations and not hardware.
"""

import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta

from devlet.hardware.sysfs import HostFiles
from devlet.model.edits import CDI_KIND, CDI_NAME
from devlet.model.names import printable

SPEC_FOLDERS = ("/etc/cdi", "/var/run/cdi")
BYTES_LIMIT = 1024 * 1024
FILES_LIMIT = 256
_DEPTH_LIMIT = 16
# An alias counts as all the values that it stands for, because a few nested aliases can stand for billions.
_VALUES_LIMIT = 100_000
_VERSIONS = ("0.1.0", "0.2.0", "0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0")
_ALLOCATION_FILE = re.compile(r"k8s\..+-(claim|limit)_.*")
_ALLOCATION_KIND = re.compile(r"k8s\..+/(claim|limit)")

_Text = Annotated[str, Meta(min_length=1)]
_Variable = Annotated[str, Meta(pattern="^[^=]+=")]


class _Fields(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename=lambda name: name.replace("_", "")):
    """The runtime matches keys in any case, as Go's encoding/json does. They are compared in lower case here."""


class Node(_Fields, frozen=True):
    path: _Text
    host_path: str = ""
    type: Literal["", "b", "c", "u", "p"] = ""
    major: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    minor: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    file_mode: str = ""
    permissions: Annotated[str, Meta(pattern=r"^([rwm]*|none)\Z")] = ""
    uid: int | None = None
    gid: int | None = None

    @property
    def source(self) -> str:
        """Its path on the host."""
        return self.host_path or self.path


class Mount(_Fields, frozen=True):
    host_path: _Text
    container_path: _Text
    options: tuple[str, ...] = ()
    type: str = ""


class Hook(_Fields, frozen=True):
    hook_name: Literal["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"]
    path: _Text
    args: tuple[str, ...] = ()
    env: tuple[_Variable, ...] = ()
    timeout: int | None = None


class ContainerEdits(_Fields, frozen=True):
    env: tuple[_Variable, ...] = ()
    device_nodes: tuple[Node, ...] = ()
    mounts: tuple[Mount, ...] = ()
    hooks: tuple[Hook, ...] = ()
    additional_gids: tuple[int, ...] = ()
    intel_rdt: dict[str, Any] | None = None
    net_devices: tuple[dict[str, str], ...] = ()


class _Device(_Fields, frozen=True):
    name: Annotated[str, Meta(pattern=rf"^{CDI_NAME}\Z")]
    container_edits: ContainerEdits
    annotations: dict[str, str] | None = None


class _Spec(_Fields, frozen=True):
    cdi_version: str
    kind: Annotated[str, Meta(pattern=rf"^{CDI_KIND}\Z")]
    devices: Annotated[tuple[_Device, ...], Meta(min_length=1)]
    annotations: dict[str, str] | None = None
    container_edits: ContainerEdits = ContainerEdits()


@dataclass(frozen=True, slots=True)
class CdiDevice:
    kind: str
    name: str
    file: str
    """The host path of its spec."""
    edits: ContainerEdits
    common: ContainerEdits
    """What its spec adds to a container that has any of the spec's devices."""

    @property
    def qualified_name(self) -> str:
        """The name that `Edits.cdi_devices` takes."""
        return f"{self.kind}={self.name}"


@dataclass(frozen=True)
class Specs:
    devices: Mapping[str, CdiDevice]
    """By qualified name, such as "nvidia.com/gpu=0", the devices that the runtime can resolve."""
    problems: Mapping[str, str]
    """Why it cannot resolve the others, by a file's or folder's host path, or by a qualified name."""


class _Tree:
    """Builds dicts, lists and text from YAML's events, and stops at the limits before it can use much memory.

    Every scalar stays text, because the runtime reads `name: 0` as the name "0". A null leaves its key out.
    """

    def __init__(self, content: bytes) -> None:
        self._events = yaml.parse(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0

    def root(self) -> Any:
        return next((self._value(event, 1) for event in self._events if isinstance(event, yaml.NodeEvent)), None)

    def _items(self, depth: int) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._value(event, depth + 1)

    def _value(self, event: Any, depth: int) -> Any:
        before, line = self._values, event.start_mark.line + 1
        value: Any
        if depth > _DEPTH_LIMIT or before > _VALUES_LIMIT:
            raise ValueError(f"line {line}: it is nested over {_DEPTH_LIMIT} deep, or has over {_VALUES_LIMIT} values")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ValueError(f"line {line}: the alias *{event.anchor} is not defined")
            value, size = self._anchors[event.anchor]
            self._values += size
            return value
        self._values += 1
        if isinstance(event, yaml.ScalarEvent):
            value = None if event.implicit[0] and event.value in ("", "~", "null", "Null", "NULL") else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = list(self._items(depth))
        else:
            value = _mapping(list(self._items(depth)), line)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value


def _mapping(items: list[Any], line: int) -> dict[str, Any]:
    keys, values = items[::2], items[1::2]
    if not all(isinstance(key, str) for key in keys) or len(set(keys)) < len(keys):
        raise ValueError(f"line {line}: a key of this mapping is repeated, or is not text")
    own = {key.lower(): value for key, value in zip(keys, values, strict=True) if value is not None}
    merged = own.pop("<<", [])
    for other in merged if isinstance(merged, list) else [merged]:
        if not isinstance(other, dict):
            raise ValueError(f"line {line}: '<<' can merge only mappings")
        own = other | own
    return own


def _minimum_version(spec: _Spec) -> str:
    """See requiredVersion in specs-go/version.go."""
    edits = [spec.container_edits, *(device.container_edits for device in spec.devices)]
    needs = {
        "1.1.0": any(each.net_devices for each in edits),
        "0.7.0": any(each.additional_gids or each.intel_rdt is not None for each in edits),
        "0.6.0": spec.annotations or any(each.annotations for each in spec.devices) or "." in spec.kind.split("/")[1],
        "0.5.0": any(node.host_path for each in edits for node in each.device_nodes)
        or any(device.name[0].isdigit() for device in spec.devices),
        "0.4.0": any(mount.type for each in edits for mount in each.mounts),
    }
    return next((version for version, needed in needs.items() if needed), "0.3.0")


def parse(content: bytes, file: str) -> list[CdiDevice]:
    """Raises ValueError for a file that the runtime would reject. Like the runtime, this reads JSON as YAML."""
    if len(content) > BYTES_LIMIT:
        raise ValueError("it is over 1 MiB")
    try:
        if (root := _Tree(content).root()) is None:
            raise ValueError("it is empty")
        spec = msgspec.convert(root, _Spec, strict=False)
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"line {error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}") from None
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    minimum = _minimum_version(spec)
    if spec.cdi_version.removeprefix("v") not in _VERSIONS[_VERSIONS.index(minimum) :]:
        raise ValueError(f"cdiVersion is {spec.cdi_version!r}, and must be a release from {minimum} to {_VERSIONS[-1]}")
    devices: dict[str, CdiDevice] = {}
    for each in spec.devices:
        if each.name in devices or each.container_edits == ContainerEdits():
            raise ValueError(f"device {each.name} is listed twice, or has no edits")
        devices[each.name] = CdiDevice(spec.kind, each.name, file, each.container_edits, spec.container_edits)
    return [] if _ALLOCATION_KIND.fullmatch(spec.kind) else list(devices.values())


def visible_folder(host: HostFiles, folder: str) -> str:
    """/var/run is a link to /run on the host, but a pod that mounts only folders below them does not have the link."""
    return folder.removeprefix("/var") if folder.startswith("/var/run/") and not host.path(folder).exists() else folder


class SpecReader:
    """Keep one reader: it parses a file again only when the file's content has changed."""

    def __init__(self, host: HostFiles) -> None:
        self._host = host
        self._parsed: dict[str, tuple[int, list[CdiDevice] | str]] = {}

    def read(self, folders: Sequence[str] = SPEC_FOLDERS) -> Specs:
        """`folders` are host paths, in the order of the runtime's `cdi_spec_dirs`. A bad file raises nothing."""
        devices: dict[str, CdiDevice] = {}
        problems: dict[str, str] = {}
        conflicts: dict[str, str] = {}
        parsed = {}
        for folder in folders:
            try:
                files = self._files(folder)
            except OSError as error:
                problems[folder] = f"it cannot be read: {error.strerror}"
                continue
            if len(files) > FILES_LIMIT:
                problems[folder] = f"it has over {FILES_LIMIT} specs, so none is read; remove those that are unused"
                continue
            here: dict[str, CdiDevice] = {}
            for file in files:
                _, found = parsed[file] = self._read_file(file)
                if isinstance(found, str):
                    problems[file] = f"{printable(found[:300])}; generate the spec again with its vendor's tool"
                    continue
                for device in found:
                    first = here.setdefault(name := device.qualified_name, device)
                    if first is not device:  # The runtime drops the name even if a later folder has it too.
                        conflicts[name] = printable(f"both {first.file} and {file} define it; remove one of them")
            devices |= here
        self._parsed = parsed
        return Specs({name: each for name, each in devices.items() if name not in conflicts}, problems | conflicts)

    def _files(self, folder: str) -> list[str]:
        try:
            folder = visible_folder(self._host, folder)
            with os.scandir(self._host.path(folder)) as entries:
                names = [each.name for each in entries if not each.is_dir(follow_symlinks=False)]
        except FileNotFoundError:
            return []
        wanted = (name for name in names if name.endswith((".json", ".yaml")) and not _ALLOCATION_FILE.fullmatch(name))
        return [f"{folder.rstrip('/')}/{name}" for name in sorted(wanted)]

    def _read_file(self, file: str) -> tuple[int, list[CdiDevice] | str]:
        """A hash of the content, and the file's devices or why it has none."""
        try:
            path = self._host.path(file)
            if not stat.S_ISREG(path.stat().st_mode):  # Opening a FIFO would block.
                return 0, "it is not a regular file"
            with path.open("rb") as stream:
                content = stream.read(BYTES_LIMIT + 1)
        except OSError as error:
            return -1, f"it cannot be read: {error.strerror}"
        if (known := self._parsed.get(file)) and known[0] == hash(content) != 0:
            return known
        try:
            return hash(content), parse(content, file)
        except ValueError as error:
            return hash(content), str(error)
