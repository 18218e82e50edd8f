"""Pods and ResourceClaims, as a test describes them and as the simulator tracks them.

These are not Kubernetes manifests. They hold only the fields that matter to a device driver, and the simulated
scheduler, kubelet and runtime all update the same object. A test therefore reads the outcome from the `Pod` or the
`ResourceClaim` that it created. The simulator has no DeviceClasses, so a `Request` also says what its class would.
"""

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
    """One request of a claim, together with the selectors and parameters that its DeviceClass would add."""

    driver: str
    resource: str | None = None
    """Selects by the attribute `resource`, which devlet gives to every device."""
    _: KW_ONLY
    name: str = "device"
    count: int = 1
    all: bool = False
    attributes: Mapping[str, str | int | bool] = field(default_factory=dict)
    selector: str | None = None
    """A CEL expression."""
    devices: Sequence[str] = ()
    """Device names to allocate even if they are unpublished or in use, as a scheduler with stale data would."""
    parameters: Any = None
    class_parameters: Any = None
    admin: bool = False
    capacity: Mapping[str, str | int] = field(default_factory=dict)
    tolerations: Sequence[Json] = ()
    """As in a manifest: `[{"operator": "Exists"}]` tolerates every taint."""
    first_available: Sequence["Request"] = ()
    """Subrequests in order of preference. If there are any, only this request's `name` and `parameters` apply."""

    def __str__(self) -> str:
        given = {name: getattr(self, name) for name in ("resource", "selector", "attributes", "capacity")}
        terms = "".join(f", {name} {value!r}" for name, value in given.items() if value)
        return f"request {self.name!r}: {'all' if self.all else self.count} of {self.driver}{terms}"

    @property
    def alternatives(self) -> list["Request"]:
        """The subrequests, named REQUEST/SUBREQUEST as in an allocation result, or else this request alone."""
        return [replace(sub, name=f"{self.name}/{sub.name}") for sub in self.first_available] or [self]

    def spec(self, release: Release) -> Json:
        """The entry of `spec.devices.requests`, in resource.k8s.io/v1. Raises ValueError if a needed gate is off."""
        if self.first_available:
            _require_gate(PRIORITIZED_LIST, release)
            subs = [{"name": sub.name, **sub.spec(release)["exactly"]} for sub in self.first_available]
            return {"name": self.name, "firstAvailable": subs}
        exactly: Json = {"deviceClassName": self.driver, "allocationMode": "All" if self.all else "ExactCount"}
        if not self.all:
            exactly["count"] = len(self.devices) or self.count
        if self.selector is not None:
            compiled_selector(self.selector)  # the API server refuses a claim whose selector does not compile
            exactly["selectors"] = [{"cel": {"expression": self.selector}}]
        if self.admin:
            if release.minor >= 32:  # the field has no gate in 1.31
                _require_gate(ADMIN_ACCESS, release)
            exactly["adminAccess"] = True
        if self.capacity:
            _require_gate(CAPACITY, release)
            exactly["capacity"] = {"requests": {name: str(value) for name, value in self.capacity.items()}}
        if self.tolerations:
            _require_gate(TAINTS, release)
            exactly["tolerations"] = list(self.tolerations)
        return {"name": self.name, "exactly": exactly}


@functools.lru_cache(maxsize=64)
def compiled_selector(selector: str) -> Callable[[str, Json], bool]:
    try:
        return compile_selector(selector)
    except CannotCheck as error:
        raise ValueError(str(error)) from None


def _require_gate(gate: str, release: Release) -> None:
    if not release.has(gate):
        raise ValueError(f"this request needs {gate}, which is off on this {release}; give the node `gates`")


@dataclass(eq=False)
class ResourceClaim:
    name: str
    namespace: str
    requests: Sequence[Request]
    uid: str = field(default_factory=lambda: str(uuid.uuid4()))
    status: Json = field(default_factory=dict)
    """The API server serves this same dict, so a test can change the claim by editing it."""

    @property
    def results(self) -> list[Json]:
        return results_of(self.status)

    @property
    def devices(self) -> list[str]:
        return [result["device"] for result in self.results]


def results_of(status: Json) -> list[Json]:
    """The allocation results in a claim's status, one for each device. An unallocated claim has none."""
    return list(status["allocation"]["devices"]["results"]) if "allocation" in status else []


@dataclass(frozen=True)
class Container:
    name: str = "main"
    limits: Mapping[str, int] = field(default_factory=dict)
    claims: Sequence[ResourceClaim | tuple[ResourceClaim, str]] = ()
    """Each item is a whole claim, or a claim with the name of the one request whose devices the container gets."""

    @property
    def uses(self) -> list[tuple[ResourceClaim, str | None]]:
        """Each claim with the request that the container names, or with None if it uses the whole claim."""
        return [use if isinstance(use, tuple) else (use, None) for use in self.claims]


@dataclass(frozen=True)
class ContainerDevice:
    host_path: str | None
    """The path after following links at the container's start. None if only device numbers were given."""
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
    """What the runtime gave one run of a container. Device nodes and mounts are keyed by their path inside it."""

    env: dict[str, str] = field(default_factory=dict)
    device_nodes: dict[str, ContainerDevice] = field(default_factory=dict)
    mounts: dict[str, ContainerMount] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    hooks: list[Json] = field(default_factory=list)
    cdi_ids: list[str] = field(default_factory=list)
    device_ids: dict[str, list[str]] = field(default_factory=dict)
    """The IDs that the kubelet allocated through the Device Plugin API, by resource."""


@dataclass(eq=False)
class PodSandbox:
    id: str
    pod: "Pod" = field(repr=False)
    netns: str
    """The host path of its network namespace. Empty if the pod uses the host's network."""
    running: bool = True


@dataclass(eq=False)
class Pod:
    name: str
    namespace: str
    containers: Sequence[Container]
    init_containers: Sequence[Container] = ()
    """Each one exits as soon as it has started."""
    token_volume: bool = True
    host_network: bool = False
    uid: str = field(default_factory=lambda: str(uuid.uuid4()))
    phase: Literal["Pending", "Running", "Succeeded", "Failed"] = "Pending"
    deleted: bool = False
    """True once the pod is gone from the API server. After a forced deletion, its containers may still run."""
    given: dict[str, ContainerConfig] = field(default_factory=dict)
    """What each container got at its latest start, by container name."""
    pids: dict[str, int] = field(default_factory=dict)
    """The process ID of each running container, by container name."""
    completed: set[str] = field(default_factory=set)
    """The names of the init containers that have finished since the node booted."""
    sandbox: PodSandbox | None = None
    """The latest sandbox. A pod gets a new one after a reboot, or if the sandbox dies."""
    held: set[str] = field(default_factory=set)
    """The names of the containers that are created, but cannot start until an OCI hook returns."""
    signals: list[tuple[str, int]] = field(default_factory=list)
    """Each signal that the agent has sent, with its container's name."""
    ignores_sigterm: bool = False

    def api_object(self) -> Json:
        """The fields of the Pod that the agent reads."""

        def described(container: Container) -> Json:
            claims = [{"name": claim.name, **({"request": name} if name else {})} for claim, name in container.uses]
            return {"name": container.name, "resources": {"claims": claims}}

        spec = {
            "containers": list(map(described, self.containers)),
            "initContainers": list(map(described, self.init_containers)),
            "resourceClaims": [{"name": claim.name, "resourceClaimName": claim.name} for claim in self.claims],
            "restartPolicy": "Always",
            "terminationGracePeriodSeconds": 30,
        }
        return {"metadata": {"namespace": self.namespace, "name": self.name, "uid": self.uid}, "spec": spec}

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
        """True while the kubelet counts the pod's devices as in use."""
        return not self.deleted and self.phase in ("Pending", "Running")


class PodFailure(Exception):
    """The kubelet failed to start or stop a pod. `reason` is that of the event, such as UnexpectedAdmissionError."""

    def __init__(self, pod: Pod, reason: str, message: str) -> None:
        super().__init__(f"{reason}: {message}")
        self._pod = pod
        self.reason = reason
