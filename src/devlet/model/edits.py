"""What a container gets with a device: variables, device nodes, mounts and hooks. Both kubelet APIs use these.

Building these values never fails on a bad argument, because an exception would end `discover` and hide the other
devices. The agent checks them afterwards.

Two kinds of host path stand for a device node that is missing. A refusal keeps the container from being created, and
carries the reason into the runtime's error. A stand-in lets the container start, with a node that cannot be opened.
Both are in /proc, where not even root can make a file, so neither can ever lead to a real device.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

HostPath = str | os.PathLike[str]

# The two parts of a CDI device's name, KIND=NAME (pkg/parser in cncf-tags/container-device-interface).
CDI_KIND = "[A-Za-z][A-Za-z0-9._-]*[A-Za-z0-9]/[A-Za-z][A-Za-z0-9._-]*[A-Za-z0-9]"
CDI_NAME = "[A-Za-z0-9](?:[A-Za-z0-9._:-]*[A-Za-z0-9])?"

_REFUSAL = "/proc/devlet: "
_STAND_IN = "/proc/devlet-stand-in/"
# A pod event's message is cut at 1,024 bytes, and the runtime's own words come before the reason.
_REASON_LIMIT = 600


def _text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _set_fields(frozen: object, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)


@dataclass(frozen=True, slots=True)
class DeviceNode:
    """A device file, a link to one, or a folder of them. With `major` and `minor` it needs no host file."""

    host_path: str = ""
    container_path: str | None = None
    permissions: str = "rw"
    _: KW_ONLY
    type: Literal["c", "b"] = "c"
    major: int | None = None
    minor: int | None = None
    mode: int | None = None
    """The permission bits of the container's node, such as 0o666. The host's node keeps its own."""

    def __post_init__(self) -> None:
        _set_fields(self, host_path=_text(self.host_path), container_path=_text(self.container_path))


@dataclass(frozen=True, slots=True)
class Mount:
    """A host file or folder, bound into the container."""

    host_path: str
    container_path: str | None = None
    read_only: bool = False

    def __post_init__(self) -> None:
        _set_fields(self, host_path=_text(self.host_path), container_path=_text(self.container_path))


@dataclass(frozen=True, slots=True)
class OciHook:
    """A host program that the runtime runs at one `stage` of the container's life. It may run twice."""

    stage: Literal["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"]
    argv: Sequence[str]
    env: Mapping[str, str] | None = None
    timeout_seconds: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.argv, list | tuple):
            _set_fields(self, argv=tuple(map(_text, self.argv)))


@dataclass(frozen=True, slots=True, init=False)
class Edits:
    """Changes to a container. `annotations` need the Device Plugin API, and `oci_hooks` and `groups` need DRA."""

    env: Mapping[str, str]
    device_nodes: tuple[DeviceNode, ...]
    mounts: tuple[Mount, ...]
    annotations: Mapping[str, str]
    oci_hooks: tuple[OciHook, ...]
    groups: tuple[int, ...]
    cdi_devices: tuple[str, ...]
    """Devices of the CDI specs on the node, such as "vendor.com/npu=0". The runtime applies their edits last."""

    def __init__(
        self,
        env: Mapping[str, str] | None = None,
        device_nodes: Iterable[HostPath | DeviceNode] = (),
        mounts: Iterable[Mount] = (),
        *,
        annotations: Mapping[str, str] | None = None,
        oci_hooks: Iterable[OciHook] = (),
        groups: Iterable[int] = (),
        cdi_devices: Iterable[str] = (),
    ) -> None:
        nodes = [device_nodes] if isinstance(device_nodes, str | os.PathLike) else device_nodes
        _set_fields(
            self,
            env=dict(env or {}),
            device_nodes=tuple(node if isinstance(node, DeviceNode) else DeviceNode(_text(node)) for node in nodes),
            mounts=tuple(mounts),
            annotations=dict(annotations or {}),
            oci_hooks=tuple(oci_hooks),
            groups=tuple(groups),
            cdi_devices=(cdi_devices,) if isinstance(cdi_devices, str) else tuple(cdi_devices),
        )


NO_EDITS = Edits()
PLACEHOLDER = Edits(env={"DEVLET": "1"})
"""For a CDI device that must exist and has nothing to add. A runtime rejects a file in which a device has no edits."""


def path_inside(item: DeviceNode | Mount) -> str:
    return item.container_path or item.host_path


def combine(parts: Sequence[Edits]) -> Edits:
    """Merge `parts` into one value. For the same variable or container path the later one wins, as in CDI."""
    return Edits(
        env={name: value for part in parts for name, value in part.env.items()},
        device_nodes={path_inside(node): node for part in parts for node in part.device_nodes}.values(),
        mounts={path_inside(mount): mount for part in parts for mount in part.mounts}.values(),
        annotations={name: value for part in parts for name, value in part.annotations.items()},
        oci_hooks=[hook for part in parts for hook in part.oci_hooks],
        groups=dict.fromkeys(group for part in parts for group in part.groups),
        cdi_devices=dict.fromkeys(name for part in parts for name in part.cdi_devices),
    )


def path_text(text: str) -> str:
    """`text` in a form that is safe as the end of a path in a CDI file."""
    # The runtime's error quotes the path, and ends up in events and on terminals.
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:_REASON_LIMIT])
    # The text may come from a device. A runtime that resolves ".." in the path must not be led to a real device.
    return text.replace("/..", "/%2E%2E")[:_REASON_LIMIT]


def refusal_path(reason: str) -> str:
    return _REFUSAL + path_text(reason)


def refusal_reason(node: DeviceNode) -> str | None:
    """The reason that was given to `refusal_path`, if the node has such a path."""
    return node.host_path.removeprefix(_REFUSAL) if node.host_path.startswith(_REFUSAL) else None


def stand_in_path(name: str) -> str:
    """`name` tells the stand-ins of one container apart."""
    return _STAND_IN + path_text(name.replace("/", "_"))


def is_stand_in(node: DeviceNode) -> bool:
    return node.host_path.startswith(_STAND_IN)
