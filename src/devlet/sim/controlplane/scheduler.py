"""What the scheduler knows: the published pools, and what allocated claims have taken from them."""

import math
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from devlet.doctor.selectors import SelectorError
from devlet.sim.controlplane.apiserver import ApiServer
from devlet.sim.controlplane.schema import amount, canonical
from devlet.sim.objects import Json, Request, ResourceClaim, compiled, results_of
from devlet.sim.release import CAPACITY, TAINTS

Amounts = dict[tuple[str, str], Fraction]
"""By counter set and counter."""


def _amounts(sets: Iterable[Json], key: str) -> Amounts:
    return {(entry[key], name): amount(c["value"]) for entry in sets for name, c in entry["counters"].items()}


def consumes(device: Json) -> Amounts:
    return _amounts(device.get("consumesCounters", ()), "counterSet")


@dataclass
class Pool:
    name: str
    devices: dict[str, Json]
    counters: Amounts
    results: list[Json] = field(default_factory=list)
    """Of every claim on the pool, but for admin access."""

    def has_room(self, device: Json, consumed: Mapping[str, str] | None) -> bool:
        """For a share of these amounts, or with None for the whole device."""
        on_it = [result for result in self.results if result["device"] == device["name"]]
        if on_it and (consumed is None or any("shareID" not in result for result in on_it)):
            return False
        for name, wanted in (consumed or {}).items():
            used = sum(amount(result.get("consumedCapacity", {}).get(name, 0)) for result in on_it)
            if used + amount(wanted) > amount(device["capacity"][name]["value"]):
                return False
        if on_it or not (needs := consumes(device)):
            return True
        # A held device that is no longer in the slices counts for nothing.
        held = [consumes(self.devices.get(name, {})) for name in {result["device"] for result in self.results}]
        return all(need + sum(use.get(key, 0) for use in held) <= self.counters[key] for key, need in needs.items())


def pools(slices: Iterable[Json]) -> Iterator[Pool]:
    """Those of one driver that are complete and valid."""
    by_name = defaultdict(list)
    for item in slices:
        by_name[item["spec"]["pool"]["name"]].append(item["spec"])
    for name, specs in sorted(by_name.items()):
        generation = max(spec["pool"]["generation"] for spec in specs)
        newest = [spec for spec in specs if spec["pool"]["generation"] == generation]
        devices = [device for spec in newest for device in spec.get("devices", [])]
        sets = [entry for spec in newest for entry in spec.get("sharedCounters", [])]
        pool = Pool(name, {device["name"]: device for device in devices}, _amounts(sets, "name"))
        if (
            all(spec["pool"]["resourceSliceCount"] == len(newest) for spec in newest)
            and len(pool.devices) == len(devices)
            and max(Counter(entry["name"] for entry in sets).values(), default=1) == 1
            and all(consumes(device).keys() <= pool.counters.keys() for device in devices)
        ):
            yield pool


def _rounded(capacity: Json, wanted: str | int | None) -> str | None:
    policy = capacity.get("requestPolicy", {})
    if wanted is None:
        return str(policy.get("default", capacity["value"]))
    if values := policy.get("validValues"):
        return next((value for value in values if amount(value) >= amount(wanted)), None)
    if not (span := {name: amount(value) for name, value in policy.get("validRange", {}).items()}):
        return str(wanted)
    value = max(amount(wanted), span["min"])
    if "step" in span:
        value = span["min"] + math.ceil((value - span["min"]) / span["step"]) * span["step"]
    if value > span.get("max", value):
        return None
    return str(value) if value.denominator == 1 else f"{math.ceil(value * 1000)}m"


def granted(device: Json, wanted: Mapping[str, str | int]) -> dict[str, str] | None:
    """How much of each capacity a share gets, rounded up by the policies. None if the device can never give it."""
    capacities = device.get("capacity", {})
    if any(name not in capacities or amount(want) > amount(capacities[name]["value"]) for name, want in wanted.items()):
        return None
    rounded = {name: _rounded(capacity, wanted.get(name)) for name, capacity in capacities.items()}
    given = {name: value for name, value in rounded.items() if value is not None}
    return given if len(given) == len(rounded) else None


def untolerated(device: Json, tolerations: Sequence[Json]) -> set[str]:
    """The effects of the taints that apply."""
    return {
        taint["effect"]
        for taint in device.get("taints", ())
        if not any(_tolerates(toleration, taint) for toleration in tolerations)
    } - {"None"}


def _tolerates(toleration: Json, taint: Json) -> bool:
    return (
        toleration.get("key", taint["key"]) == taint["key"]
        and toleration.get("effect", taint["effect"]) == taint["effect"]
        and (toleration.get("operator") == "Exists" or toleration.get("value") == taint.get("value"))
    )


# MERGED: First-fit allocation of claims from the published slices, and eviction for taints. It never backtracks.

RESULTS_LIMIT = 32


class Unschedulable(Exception):
    """The node has too few free devices for a pod, which would stay Pending."""


def _fits(device: Json, request: Request) -> bool:
    wanted = {**request.attributes, **({"resource": request.resource} if request.resource else {})}
    values = {name: next(iter(value.values())) for name, value in device.get("attributes", {}).items()}
    try:
        selected = wanted.items() <= values.items() and (
            request.selector is None or compiled(request.selector)(request.driver, device)
        )
    except SelectorError as error:
        raise Unschedulable(str(error)) from None
    return selected and granted(device, request.capacity) is not None


class Scheduler:
    def __init__(self, api: ApiServer, node_name: str) -> None:
        self.evicted: set[str] = set()
        """The UIDs of the pods that a NoExecute taint has hit. The test deletes them."""
        self._api = api
        self._node_name = node_name
        api.slices.on_write = self._evict

    def pools(self, driver: str) -> list[Pool]:
        return list(pools(self._api.slices.select({"driver": driver, "nodeName": self._node_name})))

    def offered(self, driver: str) -> Iterator[tuple[str, Json]]:
        """Each pool's name with each of its devices, for the pools that are complete and valid."""
        return ((pool.name, device) for pool in self.pools(driver) for device in pool.devices.values())

    def create(self, claim: ResourceClaim) -> None:
        """Store `claim`, in place of any other of that name."""
        if len({request.name for request in claim.requests}) < len(claim.requests):
            raise ValueError(f"claim {claim.name} has two requests of one name; give each a `name`")
        self._api.claims[claim.namespace, claim.name] = {
            "metadata": {"name": claim.name, "namespace": claim.namespace, "uid": claim.uid},
            "spec": {"devices": {"requests": [request.spec(self._api.release) for request in claim.requests]}},
            "status": claim.status,
        }

    def _taken(self) -> Iterator[Json]:
        # Before 1.32 a result does not say that it is for admin access, so the requests have to.
        for claim in self._api.claims.values():
            requests = claim["spec"]["devices"]["requests"]
            admin = {request["name"] for request in requests if request.get("exactly", {}).get("adminAccess")}
            yield from (result for result in results_of(claim["status"]) if result["request"] not in admin)

    def allocate(self, claim: ResourceClaim) -> None:
        if "allocation" in claim.status:
            return
        taken = list(self._taken())
        results: list[Json] = []
        chosen = []
        for request in claim.requests:
            for alternative in request.alternatives:
                if found := self._choose(alternative, taken):
                    break
            else:
                raise Unschedulable(f"too few devices are published and free for {request}")
            chosen.append(alternative)
            results += found
            taken += [] if request.admin else found
        if len(results) > RESULTS_LIMIT:
            raise Unschedulable(f"claim {claim.name} needs {len(results)} devices, over the limit of {RESULTS_LIMIT}")
        config = list(self._config(claim, chosen))
        on_node = {"key": "metadata.name", "operator": "In", "values": [self._node_name]}
        claim.status["allocation"] = {
            "devices": {"results": results, **({"config": config} if config else {})},
            "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [on_node]}]},
        }

    def _choose(self, request: Request, taken: list[Json]) -> list[Json]:
        """The request's results, or none."""
        if request.devices:
            known = {device["name"]: device for _, device in self.offered(request.driver)}
            return [self._result(request, self._node_name, known.get(name, {"name": name})) for name in request.devices]
        found = []
        for pool in self.pools(request.driver):
            pool.results = [r for r in taken if (r["driver"], r["pool"]) == (request.driver, pool.name)]
            for device in (device for device in pool.devices.values() if _fits(device, request)):
                result = self._result(request, pool.name, device)
                tainted = self._api.release.has(TAINTS) and untolerated(device, request.tolerations)
                if not tainted and (request.admin or pool.has_room(device, result.get("consumedCapacity"))):
                    found.append(result)
                    pool.results.append(result)
                    if not request.all and len(found) == request.count:
                        return found
                elif request.all:
                    return []
        return found if request.all else []

    def _result(self, request: Request, pool: str, device: Json) -> Json:
        result: Json = {"request": request.name, "driver": request.driver, "pool": pool, "device": device["name"]}
        if request.admin and self._api.release.minor >= 32:
            result["adminAccess"] = True
        if request.tolerations:
            result["tolerations"] = list(request.tolerations)
        if device.get("allowMultipleAllocations") and self._api.release.has(CAPACITY):
            amounts = granted(device, request.capacity) or request.capacity
            result["shareID"] = str(uuid.uuid4())
            result["consumedCapacity"] = {name: canonical(value) for name, value in amounts.items()}
        return result

    def _config(self, claim: ResourceClaim, chosen: Sequence[Request]) -> Iterator[Json]:
        release = self._api.release
        # The first patch releases up to 1.34 do not say which request a class's entry is for.
        class_leaks = release.minor <= 34 and release.patch == 0
        for request in chosen:
            if request.class_parameters is not None:
                opaque = {"driver": request.driver, "parameters": request.class_parameters}
                yield {"source": "FromClass", "opaque": opaque, **({} if class_leaks else {"requests": [request.name]})}
        for request in [*(parent for parent in claim.requests if parent.first_available), *chosen]:
            if request.parameters is not None:
                opaque = {"driver": request.driver, "parameters": request.parameters}
                yield {"source": "FromClaim", "opaque": opaque, "requests": [request.name]}

    def _evict(self, item: Json) -> None:
        spec = item["spec"]
        tainted = {
            (spec["driver"], spec["pool"]["name"], device["name"]): device
            for device in spec.get("devices", ())
            if "taints" in device and self._api.release.has(TAINTS)
        }
        for claim in self._api.claims.values() if tainted else ():
            for result in results_of(claim["status"]):
                device = tainted.get((result["driver"], result["pool"], result["device"]), {})
                if "NoExecute" in untolerated(device, result.get("tolerations", ())):
                    self.evicted.update(user["uid"] for user in claim["status"].get("reservedFor", ()))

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
