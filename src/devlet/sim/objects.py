"""Claims and their requests, as a test writes them."""

import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

from devlet.doctor.selectors import compile_selector
from devlet.model.doctor import CannotCheck
from devlet.sim.release import ADMIN_ACCESS, CAPACITY, PRIORITIZED_LIST, TAINTS, Release

Json = dict[str, Any]


@dataclass(frozen=True)
class Request:
    """One request of a claim, with what its DeviceClass would add."""

    driver: str
    resource: str | None = None
    _: KW_ONLY
    name: str = "device"
    count: int = 1
    all: bool = False
    attributes: Mapping[str, str | int | bool] = field(default_factory=dict)
    selector: str | None = None
    """CEL."""
    devices: Sequence[str] = ()
    """Names in the slices. They are taken even if unpublished or in use, as by a scheduler that lags."""
    parameters: Any = None
    class_parameters: Any = None
    admin: bool = False
    capacity: Mapping[str, str | int] = field(default_factory=dict)
    tolerations: Sequence[Json] = ()
    """As in a manifest: `[{"operator": "Exists"}]` tolerates every taint."""
    first_available: Sequence["Request"] = ()
    """Alternatives, each with its own `name`. Of this request, only `name` and `parameters` then count."""

    def __str__(self) -> str:
        given = {name: getattr(self, name) for name in ("resource", "selector", "attributes", "capacity")}
        terms = "".join(f", {name} {value!r}" for name, value in given.items() if value)
        return f"request {self.name!r}: {'all' if self.all else self.count} of {self.driver}{terms}"

    @property
    def alternatives(self) -> list["Request"]:
        """Named as their results will be."""
        return [replace(sub, name=f"{self.name}/{sub.name}") for sub in self.first_available] or [self]

    def spec(self, release: Release) -> Json:
        """In the v1 shape."""
        if self.first_available:
            _require(PRIORITIZED_LIST, release)
            subs = [{"name": sub.name, **sub.spec(release)["exactly"]} for sub in self.first_available]
            return {"name": self.name, "firstAvailable": subs}
        exactly: Json = {"deviceClassName": self.driver, "allocationMode": "All" if self.all else "ExactCount"}
        if not self.all:
            exactly["count"] = len(self.devices) or self.count
        if self.selector is not None:
            compiled(self.selector)
            exactly["selectors"] = [{"cel": {"expression": self.selector}}]
        if self.admin:
            if release.minor >= 32:
                _require(ADMIN_ACCESS, release)
            exactly["adminAccess"] = True
        if self.capacity:
            _require(CAPACITY, release)
            exactly["capacity"] = {"requests": {name: str(value) for name, value in self.capacity.items()}}
        if self.tolerations:
            _require(TAINTS, release)
            exactly["tolerations"] = list(self.tolerations)
        return {"name": self.name, "exactly": exactly}


@functools.lru_cache(maxsize=64)
def compiled(selector: str) -> Callable[[str, Json], bool]:
    try:
        return compile_selector(selector)
    except CannotCheck as error:
        raise ValueError(str(error)) from None


def _require(gate: str, release: Release) -> None:
    if not release.has(gate):
        raise ValueError(f"this request needs {gate}, which is off on this {release}; give the node `gates`")


@dataclass(eq=False)
class ResourceClaim:
    name: str
    namespace: str
    requests: Sequence[Request]
    uid: str = field(default_factory=lambda: str(uuid.uuid4()))
    status: Json = field(default_factory=dict)
    """The very object that the API server serves: a test may edit it."""

    @property
    def results(self) -> list[Json]:
        return results_of(self.status)

    @property
    def devices(self) -> list[str]:
        return [result["device"] for result in self.results]


def results_of(status: Json) -> list[Json]:
    return list(status["allocation"]["devices"]["results"]) if "allocation" in status else []


# MERGED: Pods: what they ask for, and what their containers get.


@dataclass(frozen=True)
class Container:
    name: str = "main"
    limits: Mapping[str, int] = field(default_factory=dict)
    claims: Sequence[ResourceClaim | tuple[ResourceClaim, str]] = ()
    """Whole claims, or a claim with the name of one of its requests."""
    _: KW_ONLY
    sidecar: bool = False
    """An init container that runs for as long as the pod."""
    lingers: bool = False
    """An init container that runs until `Node.exit_container`. Others exit as soon as they have started."""

    @property
    def uses(self) -> list[tuple[ResourceClaim, str | None]]:
        return [use if isinstance(use, tuple) else (use, None) for use in self.claims]


@dataclass(frozen=True)
class ContainerDevice:
    host_path: str | None
    """With links followed when the container started. None if it was made from device numbers alone."""
    permissions: str
    type: str | None = None
    major: int | None = None
    minor: int | None = None


@dataclass(frozen=True)
class ContainerMount:
    host_path: str
    read_only: bool


@dataclass
class ContainerConfig:
    """What the runtime gave one run of a container. Device nodes and mounts are by their path inside it."""

    env: dict[str, str] = field(default_factory=dict)
    device_nodes: dict[str, ContainerDevice] = field(default_factory=dict)
    mounts: dict[str, ContainerMount] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    hooks: list[Json] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    cdi_ids: list[str] = field(default_factory=list)
    device_ids: dict[str, list[str]] = field(default_factory=dict)
    """The Device Plugin API's IDs, by resource."""


@dataclass(eq=False)
class PodSandbox:
    id: str
    pod: "Pod" = field(repr=False)
    netns: str
    """A host path, or empty on the host's network."""
    running: bool = True


@dataclass(eq=False)
class Pod:
    name: str
    namespace: str
    containers: Sequence[Container]
    init_containers: Sequence[Container] = ()
    token_volume: bool = True
    host_network: bool = False
    uid: str = field(default_factory=lambda: str(uuid.uuid4()))
    phase: Literal["Pending", "Running", "Succeeded", "Failed"] = "Pending"
    deleted: bool = False
    """Gone from the API server. After a forced deletion, its containers may still run."""
    given: dict[str, ContainerConfig] = field(default_factory=dict)
    """For each container's latest start."""
    pids: dict[str, int] = field(default_factory=dict)
    """For each running container."""
    completed: set[str] = field(default_factory=set)
    """The init containers that have run to their end in this boot."""
    sandbox: PodSandbox | None = None
    """Its latest."""
    held: set[str] = field(default_factory=set)
    """The containers that are created, and wait in a hook."""

    @property
    def main(self) -> ContainerConfig:
        """What the first ordinary container got."""
        return self.given[self.containers[0].name]

    @property
    def all_containers(self) -> list[Container]:
        return [*self.init_containers, *self.containers]

    @property
    def claims(self) -> list[ResourceClaim]:
        return list(dict.fromkeys(claim for container in self.all_containers for claim, _ in container.uses))

    @property
    def active(self) -> bool:
        """Whether the kubelet counts its devices as in use."""
        return not self.deleted and self.phase in ("Pending", "Running")

    def is_transient(self, container: Container) -> bool:
        """Whether it ends before the next container starts."""
        return container in self.init_containers and not container.sidecar


class PodFailure(Exception):
    """What Kubernetes would show on the pod. `reason` is the event's, such as UnexpectedAdmissionError."""

    def __init__(self, pod: Pod, reason: str, message: str) -> None:
        super().__init__(f"{reason}: {message}")
        self._pod = pod
        self.reason = reason
