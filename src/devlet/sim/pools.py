"""What the scheduler knows: the published pools, and what allocated claims have taken from them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from devlet.sim.quantity import amount
from devlet.sim.web import Json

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
