"""The simulated scheduler: allocates claims from the published ResourceSlices, and notes evictions for taints.

It follows Kubernetes' allocator (k8s.io/dynamic-resource-allocation/structured) for selectors, taints, shared counters
and consumable capacity, and it ignores a pool that is incomplete or invalid. Unlike the real one it takes the first
devices that fit and never backtracks, and it runs only when a test calls it. It reads nothing but the API server's
objects, so it sees only what the agent has published.

The real one tries a pool's slices in the order of a Go map, and sorts them only from 1.36, in some configurations
(GatherPools). This one shuffles them for each request, with a fixed seed.
"""

import math
import random
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from devlet.doctor.selectors import SelectorError
from devlet.sim.controlplane.apiserver import ApiServer
from devlet.sim.controlplane.schema import BINDING_FIELDS, amount, canonical
from devlet.sim.objects import Json, Request, ResourceClaim, compiled_selector, results_of
from devlet.sim.release import BINDING, CAPACITY, TAINTS

# Kubernetes allows this many devices in one claim's allocation.
RESULTS_LIMIT = 32
# The scheduler waits this long for a claim's binding conditions.
BINDING_SECONDS = 600

Amounts = dict[tuple[str, str], Fraction]
"""The values of counters, by the names of the counter set and the counter."""


def _amounts(sets: Iterable[Json], key: str) -> Amounts:
    return {(entry[key], name): amount(c["value"]) for entry in sets for name, c in entry["counters"].items()}


def _consumed_counters(device: Json) -> Amounts:
    return _amounts(device.get("consumesCounters", ()), "counterSet")


@dataclass
class Pool:
    name: str
    devices: dict[str, Json]
    counters: Amounts
    results: list[Json] = field(default_factory=list)
    """The allocation results that use this pool. Those for admin access take nothing, and are left out."""

    def has_room(self, device: Json, consumed: Mapping[str, str] | None) -> bool:
        """True if a share of the `consumed` capacities can be allocated. None asks for the whole device."""
        on_device = [result for result in self.results if result["device"] == device["name"]]
        if on_device and (consumed is None or any("shareID" not in result for result in on_device)):
            return False
        for name, wanted in (consumed or {}).items():
            used = sum(amount(result.get("consumedCapacity", {}).get(name, 0)) for result in on_device)
            if used + amount(wanted) > amount(device["capacity"][name]["value"]):
                return False
        if on_device or not (needs := _consumed_counters(device)):
            return True
        # An allocated device that has left the slices consumes no counters, since only its slice said which.
        held = [
            _consumed_counters(self.devices.get(name, {})) for name in {result["device"] for result in self.results}
        ]
        return all(need + sum(use.get(key, 0) for use in held) <= self.counters[key] for key, need in needs.items())


def _valid_pools(slices: Iterable[Json]) -> Iterator[Pool]:
    """The pools of one driver that have all slices of their newest generation, and no duplicate or dangling names."""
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
            and all(_consumed_counters(device).keys() <= pool.counters.keys() for device in devices)
        ):
            yield pool


def _round_up_by_policy(capacity: Json, wanted: str | int | None) -> str | None:
    """The least amount that the capacity's `requestPolicy` allows for `wanted`, or None if there is none."""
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


def _capacity_for_share(device: Json, wanted: Mapping[str, str | int]) -> dict[str, str] | None:
    """How much of each capacity a share would consume. None if the device could not give that even when idle."""
    capacities = device.get("capacity", {})
    if any(name not in capacities or amount(want) > amount(capacities[name]["value"]) for name, want in wanted.items()):
        return None
    rounded = {name: _round_up_by_policy(capacity, wanted.get(name)) for name, capacity in capacities.items()}
    given = {name: value for name, value in rounded.items() if value is not None}
    return given if len(given) == len(rounded) else None


def _untolerated_effects(device: Json, tolerations: Sequence[Json]) -> set[str]:
    """The effects of the device's taints that none of `tolerations` matches."""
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


class Unschedulable(Exception):
    """The node has too few free devices for a pod, which would stay Pending."""


def _matches_request(device: Json, request: Request) -> bool:
    wanted = {**request.attributes, **({"resource": request.resource} if request.resource else {})}
    values = {name: next(iter(value.values())) for name, value in device.get("attributes", {}).items()}
    try:
        selected = wanted.items() <= values.items() and (
            request.selector is None or compiled_selector(request.selector)(request.driver, device)
        )
    except SelectorError as error:
        raise Unschedulable(str(error)) from None
    return selected and _capacity_for_share(device, request.capacity) is not None


def _true_conditions(claim: ResourceClaim, result: Json) -> dict[str, str]:
    """By type, the message of each true condition in the first status entry for the result's device."""
    entries = claim.status.get("devices", ())
    entry: Json = next((e for e in entries if all(e[key] == result[key] for key in ("driver", "pool", "device"))), {})
    return {each["type"]: each.get("message", "") for each in entry.get("conditions", ()) if each["status"] == "True"}


def binding_problem(claims: Iterable[ResourceClaim]) -> str | None:
    """None if a pod with these claims can be bound, empty while it must wait, and else the failure's message."""
    for claim in claims:
        for result in claim.results:
            true = _true_conditions(claim, result) if "bindingConditions" in result else {}
            for failed in true.keys() & result.get("bindingFailureConditions", ()):
                return f"claim {claim.name} binding failed: {true[failed]}"
            if not true.keys() >= {*result.get("bindingConditions", ())}:
                return ""
    return None


class Scheduler:
    def __init__(self, api: ApiServer, node_name: str) -> None:
        self.evicted: set[str] = set()
        """The UIDs of the pods that a NoExecute taint would evict. It is up to the test to delete them."""
        self._api = api
        self._node_name = node_name
        self._random = random.Random(0)
        api.slices.on_write = self._note_evictions

    def pools(self, driver: str, *, shuffled: bool = False) -> list[Pool]:
        slices = self._api.slices.select({"driver": driver, "nodeName": self._node_name})
        return list(_valid_pools(self._random.sample(slices, len(slices)) if shuffled else slices))

    def offered(self, driver: str) -> Iterator[tuple[str, Json]]:
        """Every device that can be allocated, with the name of its pool."""
        return ((pool.name, device) for pool in self.pools(driver) for device in pool.devices.values())

    def create(self, claim: ResourceClaim) -> None:
        """Store `claim` in the API server, replacing any other of that name."""
        if len({request.name for request in claim.requests}) < len(claim.requests):
            raise ValueError(f"claim {claim.name} has two requests of one name; give each a `name`")
        self._api.delete_claim(claim.namespace, claim.name)
        self._api.claims[claim.namespace, claim.name] = {
            "metadata": {"name": claim.name, "namespace": claim.namespace, "uid": claim.uid},
            "spec": {"devices": {"requests": [request.spec(self._api.release) for request in claim.requests]}},
            "status": claim.status,
        }
        self._api.claim_changed(claim.namespace, claim.name)

    def _results_in_use(self) -> Iterator[Json]:
        # Before 1.32 a result does not say that it is for admin access, so the claim's requests are consulted.
        for claim in self._api.claims.values():
            requests = claim["spec"]["devices"]["requests"]
            admin = {request["name"] for request in requests if request.get("exactly", {}).get("adminAccess")}
            yield from (result for result in results_of(claim["status"]) if result["request"] not in admin)

    def allocate(self, claim: ResourceClaim) -> None:
        """Fill in the claim's `status.allocation`, unless it has one. Raises Unschedulable."""
        if "allocation" in claim.status:
            return
        taken = list(self._results_in_use())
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
        self._api.claim_changed(claim.namespace, claim.name)

    def _choose(self, request: Request, taken: list[Json]) -> list[Json]:
        """The allocation results for `request`, or an empty list if it cannot be met in full."""
        if request.devices:
            known = {device["name"]: device for _, device in self.offered(request.driver)}
            return [self._result(request, self._node_name, known.get(name, {"name": name})) for name in request.devices]
        found = []
        for pool in self.pools(request.driver, shuffled=True):
            pool.results = [r for r in taken if (r["driver"], r["pool"]) == (request.driver, pool.name)]
            for device in (device for device in pool.devices.values() if _matches_request(device, request)):
                result = self._result(request, pool.name, device)
                tainted = self._api.release.has(TAINTS) and _untolerated_effects(device, request.tolerations)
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
        if self._api.release.has(BINDING):
            result |= {field: device[field] for field in BINDING_FIELDS if field in device}
        if request.tolerations:
            result["tolerations"] = list(request.tolerations)
        if device.get("allowMultipleAllocations") and self._api.release.has(CAPACITY):
            amounts = _capacity_for_share(device, request.capacity) or request.capacity
            result["shareID"] = str(uuid.uuid4())
            result["consumedCapacity"] = {name: canonical(value) for name, value in amounts.items()}
        return result

    def _config(self, claim: ResourceClaim, chosen: Sequence[Request]) -> Iterator[Json]:
        """The entries of `status.allocation.devices.config`: first the classes' parameters, then the claim's."""
        release = self._api.release
        # 1.31.0, 1.32.0, 1.33.0 and 1.34.0 leave `requests` out of a class's entry, so it applies to every request.
        class_leaks = release.minor <= 34 and release.patch == 0
        for request in chosen:
            if request.class_parameters is not None:
                opaque = {"driver": request.driver, "parameters": request.class_parameters}
                yield {"source": "FromClass", "opaque": opaque, **({} if class_leaks else {"requests": [request.name]})}
        for request in [*(parent for parent in claim.requests if parent.first_available), *chosen]:
            if request.parameters is not None:
                opaque = {"driver": request.driver, "parameters": request.parameters}
                yield {"source": "FromClaim", "opaque": opaque, "requests": [request.name]}

    def _note_evictions(self, item: Json) -> None:
        spec = item["spec"]
        tainted = {
            (spec["driver"], spec["pool"]["name"], device["name"]): device
            for device in spec.get("devices", ())
            if "taints" in device and self._api.release.has(TAINTS)
        }
        for claim in self._api.claims.values() if tainted else ():
            for result in results_of(claim["status"]):
                device = tainted.get((result["driver"], result["pool"], result["device"]), {})
                if "NoExecute" in _untolerated_effects(device, result.get("tolerations", ())):
                    self.evicted.update(user["uid"] for user in claim["status"].get("reservedFor", ()))

    def reserve(self, claim: ResourceClaim, pod_name: str, pod_uid: str) -> None:
        claim.status.setdefault("reservedFor", []).append({"resource": "pods", "name": pod_name, "uid": pod_uid})
        self._api.claim_changed(claim.namespace, claim.name)

    def unreserve(self, claim: ResourceClaim, pod_uid: str) -> None:
        """Remove a pod from `reservedFor`. The claim is deallocated when its last pod is removed."""
        users = claim.status.get("reservedFor", [])
        others = [user for user in users if user["uid"] != pod_uid]
        if others:
            claim.status["reservedFor"] = others
        elif users:
            claim.status.clear()
        self._api.claim_changed(claim.namespace, claim.name)
