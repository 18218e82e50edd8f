"""Claims and their requests, as a test writes them."""

import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from devlet.doctor.results import Unseen
from devlet.doctor.selectors import compile_selector
from devlet.sim.release import ADMIN_ACCESS, CAPACITY, PRIORITIZED_LIST, TAINTS, Release
from devlet.sim.web import Json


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
    except Unseen as error:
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
