"""The simulated runtime's reader of CDI spec files, which say what to add to a container for each device.

It is as strict as the CDI library that runtimes use (pkg/cdi in cncf-tags/container-device-interface). An unknown
field, a wrong `cdiVersion` or one invalid device makes it skip the whole file. An ID that two files of one folder
define resolves to neither. It shares no code with the agent's writer of these files, so that each checks the other.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from devlet.sim.machine import Machine

_VERSIONS = ("0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0")
_VENDOR_OR_CLASS = r"[A-Za-z][A-Za-z0-9._-]*[A-Za-z0-9]"
_BARE_NUMBER_NAME = re.compile(rb"(\bname: +)([0-9]+)(?=\s*$|\s*[,}])", re.MULTILINE)

Text = Annotated[str, Meta(min_length=1)]
Variable = Annotated[str, Meta(pattern=r"^[^=]+=")]


class _Strict(msgspec.Struct, forbid_unknown_fields=True, rename="camel", omit_defaults=True):
    pass


class DeviceNode(_Strict):
    path: Text
    host_path: str = ""
    type: Literal["", "b", "c", "u", "p"] = ""
    major: int = 0
    minor: int = 0
    file_mode: int | None = None
    permissions: Annotated[str, Meta(pattern=r"^([rwm]*|none)$")] = ""
    uid: int | None = None
    gid: int | None = None


class Mount(_Strict):
    host_path: Text
    container_path: Text
    options: tuple[str, ...] = ()
    type: str = ""


class Hook(_Strict):
    hook_name: Literal["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"]
    path: Text
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    timeout: int | None = None


class ContainerEdits(_Strict):
    env: tuple[Variable, ...] = ()
    device_nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    hooks: tuple[Hook, ...] = ()
    additional_gids: tuple[int, ...] = ()
    intel_rdt: dict[str, object] | None = None
    net_devices: tuple[dict[str, str], ...] = ()


class Device(_Strict):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9]([A-Za-z0-9._:-]*[A-Za-z0-9])?$")]
    container_edits: ContainerEdits
    annotations: dict[str, str] | None = None


class Spec(_Strict):
    cdi_version: str
    kind: Annotated[str, Meta(pattern=rf"^{_VENDOR_OR_CLASS}/{_VENDOR_OR_CLASS}$")]
    devices: Annotated[tuple[Device, ...], Meta(min_length=1)]
    annotations: dict[str, str] | None = None
    container_edits: ContainerEdits | None = None


# Go matches keys in any case, and vendors rely on that: Qualcomm's specs have "hookname".
_CAMEL_KEYS = {
    name.lower().encode(): name.encode()
    for kind in _Strict.__subclasses__()
    for name in kind.__struct_encode_fields__
    if not name.islower()
}
_CAMEL_KEY = re.compile(rb'\b(%b)(?="? *:)' % b"|".join(_CAMEL_KEYS), re.IGNORECASE)


class Unresolvable(Exception):
    """A container asks for a CDI device that no valid file defines, or that two files define."""


def _minimum_version(spec: Spec) -> str:
    """The oldest version of the CDI specification that has every field that `spec` uses."""
    edits = [spec.container_edits or ContainerEdits(), *(device.container_edits for device in spec.devices)]
    if any(part.net_devices for part in edits):
        return "1.1.0"
    if any(part.additional_gids or part.intel_rdt is not None for part in edits):
        return "0.7.0"
    if spec.annotations or any(device.annotations for device in spec.devices) or "." in spec.kind.split("/")[1]:
        return "0.6.0"
    if any(node.host_path for part in edits for node in part.device_nodes):
        return "0.5.0"
    if any(re.match(r"\d", device.name) for device in spec.devices):
        return "0.5.0"
    return "0.4.0" if any(mount.type for part in edits for mount in part.mounts) else "0.3.0"


def parse(path: Path) -> Spec:
    """Read one file. Raises ValueError for anything that would make a runtime skip it."""
    content = _CAMEL_KEY.sub(lambda key: _CAMEL_KEYS[key[0].lower()], path.read_bytes())
    try:
        if path.suffix == ".yaml":  # Go reads `name: 0` as text, since the field is a string.
            spec = msgspec.yaml.decode(_BARE_NUMBER_NAME.sub(rb'\1"\2"', content), type=Spec)
        else:
            spec = msgspec.json.decode(content, type=Spec)
    except msgspec.MsgspecError as error:
        raise ValueError(error) from None
    minimum = _minimum_version(spec)
    if spec.cdi_version.removeprefix("v") not in _VERSIONS[_VERSIONS.index(minimum) :]:
        raise ValueError(f"cdiVersion is {spec.cdi_version!r}, and must be a known one of at least {minimum}")
    if len({device.name for device in spec.devices}) < len(spec.devices):
        raise ValueError("two devices have one name")
    for device in spec.devices:
        if device.container_edits == ContainerEdits():
            raise ValueError(f"device {device.name!r} has empty edits")
    return spec


def files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix in (".json", ".yaml"))


def resolve(machine: Machine, folders: Sequence[str], ids: Sequence[str]) -> Iterator[ContainerEdits]:
    """Yield the edits for the CDI IDs `ids`, in the order in which they apply. A later folder takes precedence."""
    known: dict[str, list[tuple[Spec, Device]]] = {}
    problems = []
    for folder in folders:
        here: dict[str, list[tuple[Spec, Device]]] = {}
        for path in files(machine.path(folder)):
            try:
                spec = parse(path)
            except (ValueError, FileNotFoundError) as error:
                problems.append(f"{path.name} was passed over: {error}")
                continue
            for device in spec.devices:
                here.setdefault(f"{spec.kind}={device.name}", []).append((spec, device))
        known |= {name: found for name, found in here.items() if len(known.get(name, ())) < 2}  # a conflict stays
    if missing := [name for name in ids if len(known.get(name, [])) != 1]:
        raise Unresolvable("; ".join([f"unresolvable CDI devices {', '.join(missing)}", *problems]))
    applied = []
    for name in ids:
        [(spec, device)] = known[name]
        if spec.container_edits and spec not in applied:  # a file's own edits apply once, before its first device's
            applied.append(spec)
            yield spec.container_edits
        yield device.container_edits
