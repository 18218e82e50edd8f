"""Pods: what they ask for, and what their containers get."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from devlet.sim.requests import ResourceClaim
from devlet.sim.web import Json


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
class GivenNode:
    host_path: str | None
    """With links followed when the container started. None if it was made from device numbers alone."""
    permissions: str
    type: str | None = None
    major: int | None = None
    minor: int | None = None


@dataclass(frozen=True)
class GivenMount:
    host_path: str
    read_only: bool


@dataclass
class Given:
    """What the runtime gave one run of a container. Device nodes and mounts are by their path inside it."""

    env: dict[str, str] = field(default_factory=dict)
    device_nodes: dict[str, GivenNode] = field(default_factory=dict)
    mounts: dict[str, GivenMount] = field(default_factory=dict)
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
    given: dict[str, Given] = field(default_factory=dict)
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
    def main(self) -> Given:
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
