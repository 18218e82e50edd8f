"""What claims are offered: the most that the cluster's features can keep safe."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from devlet.core.amounts import draws, short_counter, total
from devlet.kube.api import Object
from devlet.model.device import Device
from devlet.model.names import dns_label
from devlet.model.quantity import quantity, spelled
from devlet.plugins.dra.entries import Entries, as_single, as_slots, can_be_single
from devlet.plugins.dra.features import Features
from devlet.plugins.dra.slices import Bundle, fits_one_slice
from devlet.plugins.dra.stock import UNUSED, Stock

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
    def __init__(self, driver: str, stock: Stock, features: Features, evicting: Collection[str]) -> None:
        self._driver = driver
        self._stock = stock
        self._features = features
        self._evicting = evicting
        self._entries: dict[str, Entries] = {}
        self._offer = Offer()

    def _entries_of(self, device: Device) -> Entries:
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


def needs_features(devices: Sequence[Device], stock: Stock) -> bool:
    special = (device.fault or device.shares > 1 or device.consumes for device in devices)
    return bool(stock.unserviceable or stock.lost) or any(special)


def offer(
    driver: str, devices: Sequence[Device], stock: Stock, features: Features, evicting: Collection[str] = ()
) -> Offer:
    return _Offering(driver, stock, features, evicting).make(devices)
