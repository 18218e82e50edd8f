"""The keys of a `type: exec` entry. A ValueError that starts with a key is reported at that key's line."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from devlet.model.edits import Mount
from devlet.model.names import resource_problem

Seconds = Annotated[float, Meta(gt=0, le=86_400)]
BESIDE_CONFIG = ("./", "../")


@dataclass(frozen=True)
class Timeouts:
    """How long each hook may run before its processes are killed."""

    discover: Seconds = 20
    prepare: Seconds = 600
    release: Seconds = 600
    metrics: Seconds = 10


@dataclass(frozen=True)
class PodNeeds:
    """The fields of `Manifests` that an entry can set."""

    mounts: tuple[Mount, ...] = ()
    capabilities: tuple[str, ...] = ()
    privileged: bool = False
    host_network: bool = False
    host_pid: bool = False
    disks: bool = False
    cdi: bool = False

    def __post_init__(self) -> None:
        for mount in self.mounts:
            _check_paths("mounts", mount.host_path, mount.container_path or "/")


@dataclass(frozen=True)
class Settings:
    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    files: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    resources: tuple[str, ...] = ()
    parameters: dict[str, Any] | None = None
    class_only: tuple[str, ...] = ()
    watch_paths: tuple[str, ...] = ()
    watch_contents: tuple[str, ...] = ()
    watch_subsystems: tuple[str, ...] = ()
    monitor: bool = False
    metrics: bool = False
    rescan_seconds: Seconds = 30
    discover_before_use: bool = False
    timeout_seconds: Timeouts = field(default_factory=Timeouts)
    pod: PodNeeds = field(default_factory=PodNeeds)

    def __post_init__(self) -> None:
        if not self.command[0] or any("\0" in word for word in self.command):
            raise ValueError("command: it must start with a program and have no NUL; write it like [sh, ./driver.sh]")
        for file in self.files:
            if not file.startswith(BESIDE_CONFIG) or "\0" in file:
                raise ValueError(f"files: {file!r:.80} cannot be used; give a path that starts with ./ or ../")
        for name, value in self.env.items():
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"env.{name}: this cannot be a variable; use a name without '=', and no NUL")
            if name.startswith("DEVLET_"):
                raise ValueError(f"env.{name}: devlet sets the variables that start with DEVLET_; rename it")
        for resource in self.resources:
            if problem := resource_problem(resource):
                raise ValueError(f"resources: {resource!r:.80} cannot be a resource's name; {problem}")
        _check_paths("watchPaths", *self.watch_paths)
        _check_paths("watchContents", *self.watch_contents)


def _check_paths(key: str, *paths: str) -> None:
    for path in paths:
        if not path.startswith("/") or ".." in path.split("/") or "\0" in path:
            raise ValueError(f"{key}: {path!r:.80} cannot be used; give an absolute path without '..'")
