"""What a container gets, described once for both APIs.

Building these never fails on a bad value, as that would end `discover` and hide the other devices.
`devlet.model.checks` finds such values afterwards.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

HostPath = str | os.PathLike[str]


def _text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


@dataclass(frozen=True, slots=True)
class DeviceNode:
    """A device file, a link to one, or a folder of them. With `major` and `minor` it needs no host file."""

    host_path: str = ""
    container_path: str | None = None
    _: KW_ONLY
    permissions: str = "rw"
    type: Literal["c", "b"] = "c"
    major: int | None = None
    minor: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "host_path", _text(self.host_path))
        object.__setattr__(self, "container_path", _text(self.container_path))


@dataclass(frozen=True, slots=True)
class Mount:
    """A host file or folder, bound into the container."""

    host_path: str
    container_path: str | None = None
    _: KW_ONLY
    read_only: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "host_path", _text(self.host_path))
        object.__setattr__(self, "container_path", _text(self.container_path))


@dataclass(frozen=True, slots=True)
class OciHook:
    """A host program that the runtime runs at one `stage` of the container's life. It may run twice."""

    stage: Literal["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"]
    argv: Sequence[str]
    _: KW_ONLY
    env: Mapping[str, str] | None = None
    timeout_seconds: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.argv, list | tuple):
            object.__setattr__(self, "argv", tuple(map(_text, self.argv)))


@dataclass(frozen=True, slots=True, init=False)
class Edits:
    """Changes to a container. `annotations` arrive under DP only; `oci_hooks` and `groups` need DRA."""

    env: Mapping[str, str]
    device_nodes: tuple[DeviceNode, ...]
    mounts: tuple[Mount, ...]
    annotations: Mapping[str, str]
    oci_hooks: tuple[OciHook, ...]
    groups: tuple[int, ...]

    def __init__(
        self,
        env: Mapping[str, str] | None = None,
        device_nodes: Iterable[HostPath | DeviceNode] = (),
        mounts: Iterable[Mount] = (),
        *,
        annotations: Mapping[str, str] | None = None,
        oci_hooks: Iterable[OciHook] = (),
        groups: Iterable[int] = (),
    ) -> None:
        nodes = [device_nodes] if isinstance(device_nodes, str | os.PathLike) else device_nodes
        assign = object.__setattr__
        assign(self, "env", dict(env or {}))
        assign(self, "device_nodes", tuple(n if isinstance(n, DeviceNode) else DeviceNode(_text(n)) for n in nodes))
        assign(self, "mounts", tuple(mounts))
        assign(self, "annotations", dict(annotations or {}))
        assign(self, "oci_hooks", tuple(oci_hooks))
        assign(self, "groups", tuple(groups))


NO_EDITS = Edits()


def path_inside(item: DeviceNode | Mount) -> str:
    return item.container_path or item.host_path


def combine(parts: Sequence[Edits]) -> Edits:
    """All of `parts` as one. For the same variable or container path the later one wins, as in CDI."""
    return Edits(
        env={name: value for part in parts for name, value in part.env.items()},
        device_nodes={path_inside(node): node for part in parts for node in part.device_nodes}.values(),
        mounts={path_inside(mount): mount for part in parts for mount in part.mounts}.values(),
        annotations={name: value for part in parts for name, value in part.annotations.items()},
        oci_hooks=[hook for part in parts for hook in part.oci_hooks],
        groups=dict.fromkeys(group for part in parts for group in part.groups),
    )
