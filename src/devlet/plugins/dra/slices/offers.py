"""Decides which device entries and counters the ResourceSlices should show.

The scheduler may allocate anything that a slice shows, so a slice must never show more than the node can grant. Where
the cluster lacks a feature that would express a limit, the device is withdrawn instead. The result is a list of
bundles, each of which must stay within one slice. Nothing here does I/O.

A device with `shares` can have that many holders. It is shown as one entry for each share, called a slot, or as a
single entry with `allowMultipleAllocations`. A partition is a device that draws on counters which it shares with other
partitions, such as the memory of one GPU.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from devlet.core.amounts import draws, even_share, short_counter, total
from devlet.kube.api import Object
from devlet.model.checks import ATTRIBUTES_LIMIT
from devlet.model.device import Device
from devlet.model.names import dns_label
from devlet.model.quantity import quantity, spelled
from devlet.plugins.dra.devices import PREPARE_FAILED, PREPARED, SHARES_CAPACITY, attributes, single_name, slot_names
from devlet.plugins.dra.slices.inputs import UNUSED, Features, ShareUsage, SliceInputs
from devlet.plugins.dra.slices.plan import Bundle, fits_one_slice

NO_TAINTS = "the cluster has no device taints (DRADeviceTaints), so a faulty device is withdrawn instead"
NO_SHARING = "the cluster has no consumable capacity (DRAConsumableCapacity), so each share is a device of its own"
NO_COUNTERS = (
    "the cluster has no counters (DRAPartitionableDevices), so only partitions that cannot overlap are offered"
)
NO_BINDING = (
    "the cluster has no binding conditions (DRADeviceBindingConditions), so prepare starts only when the kubelet asks"
)
BINDING_FIELDS = {"bindingConditions": [PREPARED], "bindingFailureConditions": [PREPARE_FAILED]}

_Entries = dict[str, Object | None]
"""Items for a slice's `spec.devices`, by name. None stands for one that is withdrawn for now."""
_Capacity = tuple[tuple[str, str | int], ...]


@dataclass
class Offer:
    bundles: list[Bundle] = field(default_factory=list)
    warnings: set[str] = field(default_factory=set)
    """Each says where the offer falls short of what the driver asked for, and why."""


def _can_be_single(device: Device) -> bool:
    """The single form needs one more capacity, which counts the holders."""
    has_room = len(device.attributes) + len(device.capacity) < ATTRIBUTES_LIMIT
    return device.shares > 1 and has_room and SHARES_CAPACITY not in {*device.capacity, *device.attributes}


def _entry_fields(device: Device, capacity: Object, taints: Sequence[Object]) -> Object:
    fields = {
        "attributes": attributes(device, with_numa=len(device.attributes) + len(capacity) < ATTRIBUTES_LIMIT),
        "capacity": capacity,
        "taints": list(taints),
    }
    return {name: value for name, value in fields.items() if value}


# Both capacity functions are cached: thousands of devices have the same few capacities, and exact arithmetic is slow.
@functools.lru_cache(maxsize=256)
def _slot_capacity(whole: _Capacity, shares: int) -> Object:
    """A slot shows only its even share of the capacity, because claims select by what it shows."""
    if shares == 1:
        return {name: {"value": str(amount)} for name, amount in whole}
    even = even_share(Device("", "", capacity=dict(whole), shares=shares))
    return {name: {"value": spelled(amount)} for name, amount in even.items()}


@functools.lru_cache(maxsize=256)
def _single_capacity(
    whole: _Capacity, shares: int, uncounted: int, taken: tuple[tuple[str, Fraction], ...]
) -> Object | None:
    """The capacity that is left for the scheduler to count, or None if that is less than one even share.

    The default request is an even share. Without one, the scheduler gives all of it to a claim that names no amount.
    """
    left = {key: quantity(amount) - dict(taken).get(key, 0) for key, amount in whole}
    even = even_share(Device("", "", capacity=dict(whole), shares=shares))
    if uncounted >= shares or any(left[key] < even[key] for key in left):
        return None
    capacity: Object = {
        key: {"value": spelled(left[key]), "requestPolicy": {"default": spelled(even[key]), "validRange": {"min": "0"}}}
        for key in left
    }
    one_each = {"default": "1", "validValues": ["1"]}
    return {**capacity, SHARES_CAPACITY: {"value": str(shares - uncounted), "requestPolicy": one_each}}


def _as_slots(device: Device, usage: ShareUsage, taints: Sequence[Object]) -> _Entries:
    """For each held share that the scheduler does not count, one free slot is withdrawn, starting with the last."""
    names = slot_names(device)
    free = [name for name in reversed(names) if name not in usage.claimed_names] if usage.uncounted else []
    withdrawn = set(free[: usage.uncounted])
    fields = _entry_fields(device, _slot_capacity(tuple(device.capacity.items()), device.shares), taints)
    return {name: None if name in withdrawn else {"name": name, **fields} for name in names}


def _as_single(device: Device, usage: ShareUsage, taints: Sequence[Object]) -> _Entries:
    name, taken = single_name(device), tuple(usage.uncounted_capacity.items())
    capacity = _single_capacity(tuple(device.capacity.items()), device.shares, usage.uncounted, taken)
    return {
        name: capacity and {"name": name, "allowMultipleAllocations": True, **_entry_fields(device, capacity, taints)}
    }


def _partition_families(partitions: Sequence[Device]) -> list[list[Device]]:
    """Group the partitions that share a group of counters, directly or through other partitions (union-find)."""
    parent: dict[str, str] = {}

    def root(group: str) -> str:
        while parent.setdefault(group, group) != group:
            parent[group] = parent[parent[group]]
            group = parent[group]
        return group

    for device in partitions:
        first, *others = (root(counter.group) for counter in device.consumes)
        parent.update(dict.fromkeys(others, first))
    families: dict[str, list[Device]] = {}
    for device in partitions:
        families.setdefault(root(next(iter(device.consumes)).group), []).append(device)
    return list(families.values())


def _counter_sets(amounts: Mapping[tuple[str, str], Fraction], name_field: str) -> list[Object]:
    """Amounts by group and counter, as the API's list of counter sets. Each set's name goes in `name_field`."""
    groups: dict[str, Object] = {}
    for (group, name), amount in amounts.items():
        groups.setdefault(dns_label(group), {})[dns_label(name)] = {"value": spelled(amount)}
    return [{name_field: group, "counters": counters} for group, counters in groups.items()]


def _one_bundle_each(entries: Mapping[str, Object | None]) -> Iterator[Bundle]:
    return (Bundle({name: entry}) for name, entry in entries.items())


class OfferBuilder:
    """Builds one offer. `evicting` has the ids of the devices whose fault has lasted long enough to evict pods."""

    def __init__(self, driver: str, inputs: SliceInputs, features: Features, evicting: Collection[str] = ()) -> None:
        self._driver = driver
        self._inputs = inputs
        self._features = features
        self._evicting = evicting
        self._entries: dict[str, _Entries] = {}
        """By device id, the entries that are not in a bundle yet."""
        self._offer = Offer()

    def build(self, devices: Sequence[Device]) -> Offer:
        inputs, layout, offer = self._inputs, self._features.counters, self._offer
        # A device that has taken a lost one's `dra_name` is published in its place, because names must be unique.
        present = {device.dra_name for device in devices if device.dra_name}
        lost = [device for device in inputs.lost if device.dra_name not in present]
        self._entries = {device.id: self._entries_of(device) for device in (*devices, *lost)}
        partitions = [device for device in devices if device.consumes]
        counted = {device.id for device in partitions if device.id in inputs.occupied and self._is_counted(device)}
        uncounted = inputs.occupied.keys() - counted
        taken = total(inputs.occupied[id] for id in uncounted)
        without_counters: list[Device] = []
        for family in _partition_families(partitions):
            bundle = self._with_counters(family, uncounted, taken)
            if layout == "apart":
                offer.bundles += [Bundle({}, [counters]) for counters in bundle.counter_sets]
                offer.bundles += _one_bundle_each(bundle.entries)
            elif layout and fits_one_slice(bundle):
                offer.bundles.append(bundle)
            else:
                too_many = f"{family[0].id} has too many partitions or counters for one slice before Kubernetes 1.35"
                offer.warnings.add(f"{too_many}, so only some are offered" if layout else NO_COUNTERS)
                without_counters += family
                continue
            for device in family:
                del self._entries[device.id]
        self._withdraw_overlapping(without_counters)
        offer.bundles += [bundle for entries in self._entries.values() for bundle in _one_bundle_each(entries)]
        return offer

    def _entries_of(self, device: Device) -> _Entries:
        usage, features = self._inputs.usage.get(device.id, UNUSED), self._features
        unusable = bool(device.fault) or device.id in self._inputs.out_of_service
        effects = ["NoSchedule"] * unusable + ["NoExecute"] * (unusable and device.id in self._evicting)
        taints = [{"key": f"{self._driver}/fault", "effect": effect} for effect in effects]
        # A cordon has a key of its own, so that a claim which tolerates faults is not bound to the device.
        taints += [{"key": f"{self._driver}/cordon", "effect": "NoSchedule"}] * (device.id in self._inputs.cordoned)
        may_be_single = features.sharing and _can_be_single(device)
        single = may_be_single if usage.single_form is None else usage.single_form
        entries = (_as_single if single else _as_slots)(device, usage, taints)
        if features.binding:
            entries = {name: entry and {**entry, **BINDING_FIELDS} for name, entry in entries.items()}
        if device.shares > 1 and not features.sharing:
            self._offer.warnings.add(NO_SHARING)
        if taints and not features.taints:
            self._offer.warnings.update([NO_TAINTS] * unusable)
            return dict.fromkeys(entries)
        # Claims may hold the single form when it can no longer be published. The device then stays withdrawn, because
        # the scheduler would not count those claims against its slots.
        return dict.fromkeys(entries) if single and not may_be_single else entries

    def _is_counted(self, device: Device) -> bool:
        """True if the scheduler subtracts what this held partition draws from the counters, exactly once."""
        published = any(self._entries[device.id].values())
        is_tainted = device.id in self._inputs.out_of_service or device.id in self._inputs.cordoned
        return published and device.shares == 1 and not is_tainted

    def _with_counters(
        self, family: Sequence[Device], uncounted: Collection[str], taken: Mapping[tuple[str, str], Fraction]
    ) -> Bundle:
        """What the `uncounted` partitions have `taken` is subtracted from the totals, so their entries consume none."""
        entries: _Entries = {}
        for device in family:
            extra = {} if device.id in uncounted else {"consumesCounters": _counter_sets(draws(device), "counterSet")}
            entries |= {name: entry and {**entry, **extra} for name, entry in self._entries[device.id].items()}
        totals = {(each.group, each.name): quantity(each.total) for device in family for each in device.consumes}
        left = {key: max(Fraction(0), whole - taken.get(key, Fraction(0))) for key, whole in totals.items()}
        consumed = sum(len(device.consumes) * len(self._entries[device.id]) for device in family)
        return Bundle(entries, _counter_sets(left, "name"), consumed)

    def _withdraw_overlapping(self, partitions: Sequence[Device]) -> None:
        """Without counters, offer only partitions that can all be held at once: the held ones, then each that fits."""
        in_use = {**self._inputs.awaited, **self._inputs.occupied}
        taken = total(in_use.values())
        for device in partitions:
            if device.id in self._inputs.occupied:
                continue
            if device.fault or device.id in in_use or short_counter(device, taken):
                self._entries[device.id] = dict.fromkeys(self._entries[device.id])
            else:
                for key, amount in draws(device).items():
                    taken[key] = taken.get(key, 0) + amount


def needs_features(devices: Sequence[Device], inputs: SliceInputs) -> bool:
    """True if the offer depends on the cluster's optional features, which take an API request to find out."""
    special = (device.fault or device.shares > 1 or device.consumes for device in devices)
    return bool(inputs.out_of_service or inputs.cordoned or inputs.lost) or any(special)
