"""Which ResourceSlices there should be, and the fewest writes that get there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from devlet.kube.api import Object
from devlet.model.names import digest
from devlet.model.namespaces import RESTRICTED_LABEL
from devlet.model.quantity import quantity

# The API allows 128, but only 64 once a device has a taint.
DEVICES_PER_SLICE = 64
# Up to 1.34, in a slice that has devices too.
_COUNTERS_PER_SLICE = 32
_CONSUMED_PER_SLICE = 1024
# From 1.35, in one that has none.
_SETS_PER_SLICE = 8


@dataclass(frozen=True, slots=True)
class Bundle:
    """What must be in one slice: a device, a set of counters, or partitions together with their counters."""

    entries: Mapping[str, Object | None]
    """By name. None is a device that is withdrawn for now: it keeps its room, so that its return is one write."""
    counter_sets: Sequence[Object] = ()
    consumed: int = 0
    """How many counters its devices name, at most."""

    @property
    def is_withdrawn(self) -> bool:
        return not self.counter_sets and not any(self.entries.values())


@dataclass(slots=True)
class _Group:
    """The bundles of one slice, by their positions."""

    members: list[int] = field(default_factory=list)
    devices: int = 0
    sets: int = 0
    counters: int = 0
    consumed: int = 0

    def take(self, position: int, bundle: Bundle) -> bool:
        devices, sets = self.devices + len(bundle.entries), self.sets + len(bundle.counter_sets)
        counters = self.counters + sum(len(each["counters"]) for each in bundle.counter_sets)
        consumed = self.consumed + bundle.consumed
        if self.members and bool(self.devices) != bool(bundle.entries):
            return False
        full = devices > DEVICES_PER_SLICE or counters > _COUNTERS_PER_SLICE or consumed > _CONSUMED_PER_SLICE
        if full if devices else sets > _SETS_PER_SLICE:
            return False
        self.members.append(position)
        self.devices, self.sets, self.counters, self.consumed = devices, sets, counters, consumed
        return True

    @property
    def is_full(self) -> bool:
        return self.devices == DEVICES_PER_SLICE or (not self.devices and self.sets == _SETS_PER_SLICE)


def fits_one_slice(bundle: Bundle) -> bool:
    return _Group().take(0, bundle)


@dataclass(frozen=True)
class Pool:
    driver: str
    node: str
    node_uid: str | None
    restricted: bool = False
    """Whether some of its devices are for certain namespaces only."""

    def slice_name(self, index: int) -> str:
        """Fixed names make a second create fail, and sort in the order in which the scheduler takes devices."""
        readable = f"{index:04}-{self.node}-{self.driver}"[:240].rstrip("-.")
        return f"{readable}-{digest(f'{self.node} {self.driver}', 6)}"

    def slice(self, index: int, bundles: Sequence[Bundle], generation: int, count: int) -> Object:
        metadata: Object = {"name": self.slice_name(index)}
        if self.restricted:
            metadata["labels"] = {RESTRICTED_LABEL: "true"}
        if self.node_uid:
            owner = {"apiVersion": "v1", "kind": "Node", "name": self.node, "uid": self.node_uid, "controller": True}
            metadata["ownerReferences"] = [owner]
        pool = {"name": self.node, "generation": generation, "resourceSliceCount": count}
        devices = [entry for bundle in bundles for entry in bundle.entries.values() if entry]
        spec = {"driver": self.driver, "nodeName": self.node, "pool": pool, "devices": devices}
        if counter_sets := [each for bundle in bundles for each in bundle.counter_sets]:
            spec["sharedCounters"] = counter_sets
        return {"metadata": metadata, "spec": spec}


@dataclass(frozen=True)
class Plan:
    delete: list[Object]
    write: list[Object]


def _by_value(amounts: Any) -> Any:
    if isinstance(amounts, dict):
        return {name: _by_value(amount) for name, amount in amounts.items()}
    try:
        return list(map(_by_value, amounts)) if isinstance(amounts, list) else quantity(amounts)
    except ValueError:  # somebody else wrote it
        return amounts


def _comparable(item: Object) -> Object:
    """A device or a set of counters. The server respells quantities: 1024Mi comes back as 1Gi."""
    amounts: Object = {name: _by_value(item[name]) for name in ("capacity", "counters") if name in item}
    return {**item, **amounts, "consumesCounters": list(map(_comparable, item.get("consumesCounters") or ()))}


def _same(old: Object, new: Object) -> bool:
    pairs = ((old.get(name) or [], new.get(name) or []) for name in ("devices", "sharedCounters"))
    return old["pool"] == new["pool"] and all(
        len(olds) == len(news)
        and all(a == b or _comparable(a) == _comparable(b) for a, b in zip(olds, news, strict=True))
        for olds, news in pairs
    )


def _counters(slice: Object | None) -> dict[tuple[str, str], Any]:
    sets = (slice["spec"].get("sharedCounters") or ()) if slice else ()
    return {(each["name"], name): _by_value(own["value"]) for each in sets for name, own in each["counters"].items()}


def in_safe_order(writes: Sequence[Object], published: Mapping[str, Object]) -> list[list[Object]]:
    """The writes in rounds, between which the scheduler sees no more room than there is.

    New counters come before the devices, as one that names a missing counter makes the whole pool invalid, and so do
    lowered ones. Counters that only rise come last, once the held devices are there again to be counted.
    """
    first, devices, last = rounds = [list[Object]() for _ in range(3)]
    for slice in writes:
        if new := _counters(slice):
            old = _counters(published.get(slice["metadata"]["name"]))
            only_rises = all(key in old and _at_least(amount, old[key]) for key, amount in new.items())
            (last if only_rises else first).append(slice)
        else:
            devices.append(slice)
    return rounds


def _at_least(amount: Fraction, other: object) -> bool:
    return isinstance(other, Fraction) and amount >= other


def _keep_taint_times(old: Object, new: Object) -> None:
    """A pod that tolerates a taint for a while counts from when the server first saw it."""
    before = {device["name"]: device["taints"] for device in old["devices"] if device.get("taints")}
    for index, device in enumerate(new["devices"] if before else ()):
        if "taints" in device:
            known = {(taint["key"], taint["effect"]): taint for taint in before.get(device["name"], ())}
            taints = [known.get((taint["key"], taint["effect"]), taint) for taint in device["taints"]]
            new["devices"][index] = {**device, "taints": taints}


def _arrange(bundles: Sequence[Bundle], before: Sequence[Object | None]) -> list[list[Bundle]]:
    """A bundle stays in its slice, so that one change is one write, and no name is in two slices on the way."""
    specs = [(index, old["spec"]) for index, old in enumerate(before) if old]
    device_homes = {device["name"]: index for index, spec in specs for device in spec["devices"]}
    set_homes = {each["name"]: index for index, spec in specs for each in spec.get("sharedCounters") or ()}
    groups = [_Group() for _ in before] or [_Group()]
    homeless = []
    for position, bundle in enumerate(bundles):
        homes = [*(set_homes.get(each["name"]) for each in bundle.counter_sets), *map(device_homes.get, bundle.entries)]
        home = next((home for home in homes if home is not None), None)
        if home is None or bundle.is_withdrawn or not groups[home].take(position, bundle):
            homeless.append(position)
    roomy = [group for group in groups if not group.is_full]
    for position in sorted(homeless, key=lambda position: bundles[position].is_withdrawn):
        group = next((group for group in roomy if group.take(position, bundles[position])), None)
        if group is None:
            groups.append(group := _Group())
            roomy.append(group)
            group.take(position, bundles[position])
        if group.is_full:
            roomy = [other for other in roomy if other is not group]
    while len(groups) > 1 and not groups[-1].members:
        groups.pop()
    return [[bundles[position] for position in sorted(group.members)] for group in groups]


def _labels(old: Object, restricted: bool) -> dict[str, str]:
    """Labels that others have put on the slice stay."""
    others = {key: value for key, value in (old["metadata"].get("labels") or {}).items() if key != RESTRICTED_LABEL}
    return {**others, RESTRICTED_LABEL: "true"} if restricted else others


def plan_slices(pool: Pool, bundles: Sequence[Bundle], published: Mapping[str, Object]) -> Plan:
    ours = {name: slice for name, slice in published.items() if slice["spec"]["pool"]["name"] == pool.node}
    indices = [int(name[:4]) for name in ours if name[:4].isdecimal() and name == pool.slice_name(int(name[:4]))]
    before = [ours.get(pool.slice_name(index)) for index in range(max(indices, default=-1) + 1)]
    groups = _arrange(bundles, before)
    kept = {index: old for index, old in enumerate(before[: len(groups)]) if old}

    # Readers count the slices of the newest generation, so only a change in their number needs a new one.
    generation = max((slice["spec"]["pool"]["generation"] for slice in ours.values()), default=0)
    current = {"name": pool.node, "generation": generation, "resourceSliceCount": len(groups)}
    if not any(old["spec"]["pool"] == current for old in kept.values()):
        generation += 1

    writes = []
    for index, members in enumerate(groups):
        new = pool.slice(index, members, generation, len(groups))
        if old := kept.get(index):
            _keep_taint_times(old["spec"], new["spec"])
            owned = not pool.node_uid or old["metadata"].get("ownerReferences") == new["metadata"]["ownerReferences"]
            labels = _labels(old, pool.restricted)
            if owned and labels == (old["metadata"].get("labels") or {}) and _same(old["spec"], new["spec"]):
                continue
            new["metadata"] = {**old["metadata"], **new["metadata"], "labels": labels}
            if not labels:
                del new["metadata"]["labels"]
        writes.append(new)
    staying = {old["metadata"]["name"] for old in kept.values()}
    return Plan([slice for name, slice in published.items() if name not in staying], writes)
