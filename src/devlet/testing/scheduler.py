"""Claims, and their first-fit allocation from the published slices."""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from devlet.testing.apiserver import ApiServer
from devlet.testing.web import Json

RESULTS_LIMIT = 32


class Unschedulable(Exception):
    """The published devices cannot meet a claim."""


@dataclass(frozen=True)
class Request:
    """One request of a claim, with what its DeviceClass would add."""

    driver: str
    resource: str | None = None
    _: KW_ONLY
    name: str = "device"
    count: int = 1
    attributes: Mapping[str, str | int | bool] = field(default_factory=dict)
    devices: Sequence[str] = ()
    """Names in the slices. They are taken even if unpublished or in use, as by a scheduler that lags."""
    parameters: Any = None
    class_parameters: Any = None
    admin: bool = False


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
        return _results(self.status)

    @property
    def devices(self) -> list[str]:
        return [result["device"] for result in self.results]


def _results(status: Json) -> list[Json]:
    return list(status["allocation"]["devices"]["results"]) if "allocation" in status else []


def _fits(device: Json, request: Request) -> bool:
    wanted = {**request.attributes, **({"resource": request.resource} if request.resource else {})}
    values = {name: next(iter(value.values())) for name, value in device.get("attributes", {}).items()}
    return wanted.items() <= values.items()


class Scheduler:
    def __init__(self, api: ApiServer, node_name: str) -> None:
        self._api = api
        self._node_name = node_name

    def offered(self, driver: str) -> Iterator[tuple[str, Json]]:
        """Each pool's name with each of its devices, for the pools that are complete and valid."""
        pools = defaultdict(list)
        for item in self._api.slices.select({"driver": driver, "nodeName": self._node_name}):
            pools[item["spec"]["pool"]["name"]].append(item["spec"])
        for name, specs in sorted(pools.items()):
            generation = max(spec["pool"]["generation"] for spec in specs)
            newest = [spec for spec in specs if spec["pool"]["generation"] == generation]
            devices = [device for spec in newest for device in spec.get("devices", [])]
            complete = all(spec["pool"]["resourceSliceCount"] == len(newest) for spec in newest)
            if complete and len({device["name"] for device in devices}) == len(devices):
                yield from ((name, device) for device in devices)

    def create(self, claim: ResourceClaim) -> None:
        """Store `claim`, in place of any other of that name."""
        if len({request.name for request in claim.requests}) < len(claim.requests):
            raise ValueError(f"claim {claim.name} has two requests of one name; give each a `name`")
        requests = [
            {
                "name": request.name,
                "exactly": {
                    "deviceClassName": request.driver,
                    "allocationMode": "ExactCount",
                    "count": len(request.devices) or request.count,
                    **({"adminAccess": True} if request.admin else {}),
                },
            }
            for request in claim.requests
        ]
        self._api.claims[claim.namespace, claim.name] = {
            "metadata": {"name": claim.name, "namespace": claim.namespace, "uid": claim.uid},
            "spec": {"devices": {"requests": requests}},
            "status": claim.status,
        }

    def allocate(self, claim: ResourceClaim) -> None:
        if "allocation" in claim.status:
            return
        # Before 1.32 a result does not say that it is for admin access, so the requests have to.
        taken = {
            (result["driver"], result["pool"], result["device"])
            for other in self._api.claims.values()
            for request in other["spec"]["devices"]["requests"]
            for result in _results(other["status"])
            if result["request"] == request["name"] and not request["exactly"].get("adminAccess")
        }
        results: list[Json] = []
        for request in claim.requests:
            admin = {"adminAccess": True} if request.admin and self._api.release.minor >= 32 else {}
            for pool, device in self._choose(request, set() if request.admin else taken):
                results.append(
                    {"request": request.name, "driver": request.driver, "pool": pool, "device": device, **admin}
                )
                if not request.admin:
                    taken.add((request.driver, pool, device))
        if len(results) > RESULTS_LIMIT:
            raise Unschedulable(f"claim {claim.name} needs {len(results)} devices, over the limit of {RESULTS_LIMIT}")
        config = list(self._config(claim))
        on_node = {"key": "metadata.name", "operator": "In", "values": [self._node_name]}
        claim.status["allocation"] = {
            "devices": {"results": results, **({"config": config} if config else {})},
            "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [on_node]}]},
        }

    def _choose(self, request: Request, taken: set[tuple[str, str, str]]) -> list[tuple[str, str]]:
        if request.devices:
            return [(self._node_name, name) for name in request.devices]
        free = [
            (pool, device["name"])
            for pool, device in self.offered(request.driver)
            if _fits(device, request) and (request.driver, pool, device["name"]) not in taken
        ]
        if len(free) < request.count:
            raise Unschedulable(f"{request} needs {request.count}, and {len(free)} such devices are published and free")
        return free[: request.count]

    def _config(self, claim: ResourceClaim) -> Iterator[Json]:
        release = self._api.release
        # The first patch releases up to 1.34 do not say which request a class's entry is for.
        class_leaks = release.minor <= 34 and release.patch == 0
        for request in claim.requests:
            if request.class_parameters is not None:
                opaque = {"driver": request.driver, "parameters": request.class_parameters}
                yield {"source": "FromClass", "opaque": opaque, **({} if class_leaks else {"requests": [request.name]})}
        for request in claim.requests:
            if request.parameters is not None:
                opaque = {"driver": request.driver, "parameters": request.parameters}
                yield {"source": "FromClaim", "opaque": opaque, "requests": [request.name]}

    def reserve(self, claim: ResourceClaim, pod_name: str, pod_uid: str) -> None:
        claim.status.setdefault("reservedFor", []).append({"resource": "pods", "name": pod_name, "uid": pod_uid})

    def unreserve(self, claim: ResourceClaim, pod_uid: str) -> None:
        """A claim loses its devices with its last pod."""
        users = claim.status.get("reservedFor", [])
        others = [user for user in users if user["uid"] != pod_uid]
        if others:
            claim.status["reservedFor"] = others
        elif users:
            claim.status.clear()
