"""What claims are offered: the most that the cluster's features can keep safe."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from devlet.core.amounts import draws, even_share, short_counter, total
from devlet.kube.api import Object
from devlet.model.checks import ATTRIBUTES_LIMIT, VALUE_BYTES_LIMIT
from devlet.model.device import Device, Version
from devlet.model.names import dns_label
from devlet.model.quantity import quantity, spelled
from devlet.plugins.dra.devices import SHARES, single_name, slot_names
from devlet.plugins.dra.slices.inputs import UNUSED, Features, ShareUsage, SliceInputs
from devlet.plugins.dra.slices.plan import Bundle, fits_one_slice

NO_TAINTS = "the cluster has no device taints (DRADeviceTaints), so a faulty device is withdrawn and evicts nobody"
NO_SHARING = "the cluster has no consumable capacity (DRAConsumableCapacity), so each share is a device of its own"
NO_COUNTERS = (
    "the cluster has no counters (DRAPartitionableDevices), so only partitions that cannot overlap are offered"
)


@dataclass
class Offer:
    bundles: list[Bundle] = field(default_factory=list)
    fallbacks: set[str] = field(default_factory=set)
    """What is not as the driver asked, and why."""


def fault_taint(driver: str) -> str:
    return f"{driver}/fault"


def _families(devices: Sequence[Device]) -> list[list[Device]]:
    """The partitions that are tied together by their counters' groups."""
    parent: dict[str, str] = {}

    def root(group: str) -> str:
        while parent.setdefault(group, group) != group:
            parent[group] = parent[parent[group]]
            group = parent[group]
        return group

    for device in devices:
        first, *others = (root(counter.group) for counter in device.consumes)
        parent.update(dict.fromkeys(others, first))
    families: dict[str, list[Device]] = {}
    for device in devices:
        families.setdefault(root(next(iter(device.consumes)).group), []).append(device)
    return list(families.values())


def _by_group(amounts: Mapping[tuple[str, str], Fraction]) -> Iterator[tuple[str, Object]]:
    groups: dict[str, Object] = {}
    for (group, name), amount in amounts.items():
        groups.setdefault(dns_label(group), {})[dns_label(name)] = {"value": spelled(amount)}
    yield from groups.items()


class _Offering:
    def __init__(self, driver: str, stock: SliceInputs, features: Features, evicting: Collection[str]) -> None:
        self._driver = driver
        self._stock = stock
        self._features = features
        self._evicting = evicting
        self._entries: dict[str, Entries] = {}
        self._offer = Offer()

    def _entries_of(self, device: Device) -> "Entries":
        use, features = self._stock.uses.get(device.id, UNUSED), self._features
        unusable = bool(device.fault) or device.id in self._stock.unserviceable
        effects = ["NoSchedule"] * unusable + ["NoExecute"] * (unusable and device.id in self._evicting)
        taints = [{"key": fault_taint(self._driver), "effect": effect} for effect in effects]
        may_be_single = features.sharing and can_be_single(device)
        single = may_be_single if use.single is None else use.single
        entries = (as_single if single else as_slots)(device, use, taints)
        if unusable and not features.taints:
            self._offer.fallbacks.add(NO_TAINTS)
        if device.shares > 1 and not features.sharing:
            self._offer.fallbacks.add(NO_SHARING)
        # Slots beside the claims that have the single device would be shares that the scheduler does not count.
        if (unusable and not features.taints) or (single and not may_be_single):
            return dict.fromkeys(entries)
        return entries

    def _is_counted(self, device: Device) -> bool:
        """Whether the scheduler takes what this held partition draws from the counters, and takes it once."""
        published = any(self._entries[device.id].values())
        return published and device.shares == 1 and device.id not in self._stock.unserviceable

    def _with_counters(
        self, family: Sequence[Device], uncounted: Collection[str], taken: Mapping[tuple[str, str], Fraction]
    ) -> Bundle:
        entries: Entries = {}
        for device in family:
            consumes = [{"counterSet": group, "counters": counters} for group, counters in _by_group(draws(device))]
            extra = {} if device.id in uncounted else {"consumesCounters": consumes}
            entries |= {name: entry and {**entry, **extra} for name, entry in self._entries[device.id].items()}
        totals = {(each.group, each.name): quantity(each.total) for device in family for each in device.consumes}
        left = {key: max(Fraction(0), whole - taken.get(key, Fraction(0))) for key, whole in totals.items()}
        sets = [{"name": group, "counters": counters} for group, counters in _by_group(left)]
        return Bundle(entries, sets, sum(len(device.consumes) * len(self._entries[device.id]) for device in family))

    def _withdraw_overlap(self, devices: Sequence[Device]) -> None:
        """Leave what is in use, and then each in turn that still fits."""
        in_use = {**self._stock.awaited, **self._stock.occupied}
        taken = total(in_use.values())
        for device in devices:
            if device.id in self._stock.occupied:
                continue
            if device.fault or device.id in in_use or short_counter(device, taken):
                self._entries[device.id] = dict.fromkeys(self._entries[device.id])
            else:
                for key, amount in draws(device).items():
                    taken[key] = taken.get(key, 0) + amount

    def make(self, devices: Sequence[Device]) -> Offer:
        stock, layout, offer = self._stock, self._features.counters, self._offer
        self._entries = {device.id: self._entries_of(device) for device in (*devices, *stock.lost)}
        partitions = [device for device in devices if device.consumes]
        counted = {device.id for device in partitions if device.id in stock.occupied and self._is_counted(device)}
        uncounted = stock.occupied.keys() - counted
        taken = total(stock.occupied[id] for id in uncounted)
        without_counters: list[Device] = []
        for family in _families(partitions):
            bundle = self._with_counters(family, uncounted, taken)
            if layout == "apart":
                offer.bundles += [Bundle({}, [counters]) for counters in bundle.counter_sets]
                offer.bundles += [Bundle({name: entry}) for name, entry in bundle.entries.items()]
            elif layout and fits_one_slice(bundle):
                offer.bundles.append(bundle)
            else:
                too_many = f"{family[0].id} has too many partitions or counters for one slice before Kubernetes 1.35"
                offer.fallbacks.add(f"{too_many}, so only some are offered" if layout else NO_COUNTERS)
                without_counters += family
                continue
            for device in family:
                del self._entries[device.id]
        self._withdraw_overlap(without_counters)
        offer.bundles += [Bundle({name: entry}) for own in self._entries.values() for name, entry in own.items()]
        return offer


def needs_features(devices: Sequence[Device], stock: SliceInputs) -> bool:
    special = (device.fault or device.shares > 1 or device.consumes for device in devices)
    return bool(stock.unserviceable or stock.lost) or any(special)


def offer(
    driver: str, devices: Sequence[Device], stock: SliceInputs, features: Features, evicting: Collection[str] = ()
) -> Offer:
    return _Offering(driver, stock, features, evicting).make(devices)


# MERGED: One device as slices show it.

NUMA_NODE = "resource.kubernetes.io/numaNode"

Entries = dict[str, Object | None]
"""By name, with None for one that is withdrawn for now."""


def can_be_single(device: Device) -> bool:
    has_room = len(device.attributes) + len(device.capacity) < ATTRIBUTES_LIMIT
    return device.shares > 1 and has_room and SHARES not in {*device.capacity, *device.attributes}


def _attribute(value: str | int | bool | Version) -> Object:
    if isinstance(value, Version):
        return {"version": value.text}
    return {"bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "string": value}


def attributes(device: Device, *, with_numa: bool = True) -> Object:
    id = device.id if len(device.id.encode()) <= VALUE_BYTES_LIMIT else dns_label(device.id)
    numa = {NUMA_NODE: device.numa_node} if with_numa and device.numa_node is not None else {}
    values = {**numa, **device.attributes, "resource": device.resource, "id": id}
    return {name: _attribute(value) for name, value in values.items()}


def _facts(device: Device, capacity: Object, taints: Sequence[Object]) -> Object:
    facts = {
        "attributes": attributes(device, with_numa=len(device.attributes) + len(capacity) < ATTRIBUTES_LIMIT),
        "capacity": capacity,
        "taints": list(taints),
    }
    return {name: value for name, value in facts.items() if value}


# Thousands of devices have the same few capacities, and exact arithmetic is slow.
@functools.lru_cache(maxsize=256)
def _capacity_of_slot(whole: tuple[tuple[str, str | int], ...], shares: int) -> Object:
    """A claim selects by what a slot shows, and is granted an even share. So a slot shows no more than that."""
    if shares == 1:
        return {name: {"value": str(amount)} for name, amount in whole}
    even = even_share(Device("", "", capacity=dict(whole), shares=shares))
    return {name: {"value": spelled(amount)} for name, amount in even.items()}


def as_slots(device: Device, use: ShareUsage, taints: Sequence[Object]) -> "Entries":
    names = slot_names(device)
    withdrawn = set([name for name in reversed(names) if name not in use.claimed][: use.unseen]) if use.unseen else ()
    facts = _facts(device, _capacity_of_slot(tuple(device.capacity.items()), device.shares), taints)
    return {name: None if name in withdrawn else {"name": name, **facts} for name in names}


@functools.lru_cache(maxsize=256)
def _capacity_left(
    whole: tuple[tuple[str, str | int], ...], shares: int, unseen: int, taken: tuple[tuple[str, Fraction], ...]
) -> Object | None:
    """A claim that names no amount gets an even share; left to itself, the scheduler would give it all."""
    left = {key: quantity(amount) - dict(taken).get(key, 0) for key, amount in whole}
    even = even_share(Device("", "", capacity=dict(whole), shares=shares))
    if unseen >= shares or any(left[key] < even[key] for key in left):
        return None
    capacity: Object = {
        key: {"value": spelled(left[key]), "requestPolicy": {"default": spelled(even[key]), "validRange": {"min": "0"}}}
        for key in left
    }
    one_each = {"default": "1", "validValues": ["1"]}
    return {**capacity, SHARES: {"value": str(shares - unseen), "requestPolicy": one_each}}


def as_single(device: Device, use: ShareUsage, taints: Sequence[Object]) -> "Entries":
    name, taken = single_name(device), tuple(use.unseen_capacity.items())
    capacity = _capacity_left(tuple(device.capacity.items()), device.shares, use.unseen, taken)
    return {name: capacity and {"name": name, "allowMultipleAllocations": True, **_facts(device, capacity, taints)}}
