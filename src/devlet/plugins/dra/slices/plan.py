"""Packs device entries into ResourceSlices, and plans the fewest writes that turn the published slices into those.

A driver's slices on one node form one pool. The scheduler reads the pool between any two writes, and rejects it if a
device's name is in two slices or a device names a missing counter. So a device stays in the slice that it is in, and
`in_safe_order` orders the writes. The limits below are those that the API server validates
(pkg/apis/resource/validation). Nothing here does I/O.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from devlet.kube.api import Object
from devlet.model.names import digest
from devlet.model.namespaces import RESTRICTED_LABEL
from devlet.model.quantity import quantity

# The API allows 128 devices in a slice, but only 64 once one of them has a taint.
DEVICES_PER_SLICE = 64
# Up to Kubernetes 1.34, counters are in the same slice as their devices, with these limits.
_COUNTERS_PER_SLICE = 32
_CONSUMED_PER_SLICE = 1024
# From 1.35, counter sets are in slices that have no devices.
_COUNTER_SETS_PER_SLICE = 8


@dataclass(frozen=True, slots=True)
class Bundle:
    """Items that must be in the same slice: one device, one counter set, or devices together with their counters."""

    entries: Mapping[str, Object | None]
    """Items for `spec.devices`, by name. None is a withdrawn device. Its room is kept, so its return is one write."""
    counter_sets: Sequence[Object] = ()
    consumed: int = 0
    """An upper limit on the number of counters in its devices' `consumesCounters`."""

    @property
    def is_withdrawn(self) -> bool:
        return not self.counter_sets and not any(self.entries.values())


@dataclass(slots=True)
class _SliceContents:
    """What one slice holds so far. `members` has the positions of its bundles in the list of all bundles."""

    members: list[int] = field(default_factory=list)
    devices: int = 0
    sets: int = 0
    counters: int = 0
    consumed: int = 0

    def try_add(self, position: int, bundle: Bundle) -> bool:
        """Add the bundle if it fits. Bundles with devices and bundles without never share a slice."""
        devices, sets = self.devices + len(bundle.entries), self.sets + len(bundle.counter_sets)
        counters = self.counters + sum(len(each["counters"]) for each in bundle.counter_sets)
        consumed = self.consumed + bundle.consumed
        if self.members and bool(self.devices) != bool(bundle.entries):
            return False
        full = devices > DEVICES_PER_SLICE or counters > _COUNTERS_PER_SLICE or consumed > _CONSUMED_PER_SLICE
        if full if devices else sets > _COUNTER_SETS_PER_SLICE:
            return False
        self.members.append(position)
        self.devices, self.sets, self.counters, self.consumed = devices, sets, counters, consumed
        return True

    @property
    def is_full(self) -> bool:
        return self.devices == DEVICES_PER_SLICE or (not self.devices and self.sets == _COUNTER_SETS_PER_SLICE)


def fits_one_slice(bundle: Bundle) -> bool:
    return _SliceContents().try_add(0, bundle)


@dataclass(frozen=True)
class Pool:
    driver: str
    node: str
    node_uid: str | None
    restricted: bool = False
    """True if `allowedNamespaces` restricts any of its devices. The slices then get a label that says so."""

    def slice_name(self, index: int) -> str:
        """A fixed name makes a duplicate create fail. The index is first, as the 1.36 scheduler may sort by name."""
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
    """The same structure, with each quantity as a number."""
    if isinstance(amounts, dict):
        return {name: _by_value(amount) for name, amount in amounts.items()}
    try:
        return list(map(_by_value, amounts)) if isinstance(amounts, list) else quantity(amounts)
    except ValueError:  # It is not a quantity, so somebody else wrote it.
        return amounts


def _comparable(item: Object) -> Object:
    """A device or counter set with its quantities as numbers, because the API server returns 1024Mi as 1Gi."""
    amounts: Object = {name: _by_value(item[name]) for name in ("capacity", "counters") if name in item}
    return {**item, **amounts, "consumesCounters": list(map(_comparable, item.get("consumesCounters") or ()))}


def _same_spec(old: Object, new: Object) -> bool:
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
    """Split the writes into three rounds, so that the scheduler never sees more free capacity than there is.

    1. Slices with a new or lowered counter. A device that names a missing counter would make the whole pool invalid.
    2. Slices that have only devices.
    3. Slices whose counters only rise. By then the scheduler counts the held devices against those counters again.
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
    """Keep each taint's `timeAdded`, from which a pod's `tolerationSeconds` are counted."""
    before = {device["name"]: device["taints"] for device in old["devices"] if device.get("taints")}
    for index, device in enumerate(new["devices"] if before else ()):
        if "taints" in device:
            known = {(taint["key"], taint["effect"]): taint for taint in before.get(device["name"], ())}
            taints = [known.get((taint["key"], taint["effect"]), taint) for taint in device["taints"]]
            new["devices"][index] = {**device, "taints": taints}


def _pack(bundles: Sequence[Bundle], before: Sequence[Object | None]) -> list[list[Bundle]]:
    """The bundles of each slice. A bundle stays where it is, so that no name is in two slices between two writes."""
    specs = [(index, old["spec"]) for index, old in enumerate(before) if old]
    slice_of_device = {device["name"]: index for index, spec in specs for device in spec["devices"]}
    slice_of_set = {each["name"]: index for index, spec in specs for each in spec.get("sharedCounters") or ()}
    groups = [_SliceContents() for _ in before] or [_SliceContents()]
    unplaced = []
    for position, bundle in enumerate(bundles):
        old_indices = [
            *(slice_of_set.get(each["name"]) for each in bundle.counter_sets),
            *map(slice_of_device.get, bundle.entries),
        ]
        old_index = next((old_index for old_index in old_indices if old_index is not None), None)
        if old_index is None or bundle.is_withdrawn or not groups[old_index].try_add(position, bundle):
            unplaced.append(position)
    # Withdrawn devices are placed last, so that they take only the room that is left over.
    with_room = [group for group in groups if not group.is_full]
    for position in sorted(unplaced, key=lambda position: bundles[position].is_withdrawn):
        group = next((group for group in with_room if group.try_add(position, bundles[position])), None)
        if group is None:
            groups.append(group := _SliceContents())
            with_room.append(group)
            group.try_add(position, bundles[position])
        if group.is_full:
            with_room = [other for other in with_room if other is not group]
    while len(groups) > 1 and not groups[-1].members:
        groups.pop()
    return [[bundles[position] for position in sorted(group.members)] for group in groups]


def _labels(old: Object, restricted: bool) -> dict[str, str]:
    """The slice's new labels, which include any that others have put on it."""
    others = {key: value for key, value in (old["metadata"].get("labels") or {}).items() if key != RESTRICTED_LABEL}
    return {**others, RESTRICTED_LABEL: "true"} if restricted else others


def plan_slices(pool: Pool, bundles: Sequence[Bundle], published: Mapping[str, Object]) -> Plan:
    ours = {name: slice for name, slice in published.items() if slice["spec"]["pool"]["name"] == pool.node}
    indices = [int(name[:4]) for name in ours if name[:4].isdecimal() and name == pool.slice_name(int(name[:4]))]
    before = [ours.get(pool.slice_name(index)) for index in range(max(indices, default=-1) + 1)]
    groups = _pack(bundles, before)
    kept = {index: old for index, old in enumerate(before[: len(groups)]) if old}

    # The scheduler uses a pool once it has `resourceSliceCount` slices of the newest generation. A new generation means
    # writing every slice, so there is one only when the number of slices changes.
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
            if owned and labels == (old["metadata"].get("labels") or {}) and _same_spec(old["spec"], new["spec"]):
                continue
            new["metadata"] = {**old["metadata"], **new["metadata"], "labels": labels}
            if not labels:
                del new["metadata"]["labels"]
        writes.append(new)
    staying = {old["metadata"]["name"] for old in kept.values()}
    return Plan([slice for name, slice in published.items() if name not in staying], writes)
