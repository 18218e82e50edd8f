"""All that the slices depend on in the ledger, as a value: while it stays equal, there is nothing to write."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal

from devlet.core.amounts import Draws, capacity_of, draws, total
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.core.usage import DeviceUsage
from devlet.kube.api import ApiError, Object
from devlet.kube.resource import ResourceApi
from devlet.model.allocation import DRA
from devlet.model.device import Device
from devlet.model.driver import Driver
from devlet.plugins.dra.devices import name_in, share_in, single_name, slot_names


@dataclass(frozen=True)
class ShareUsage:
    """Of one device."""

    single: bool | None = None
    """The form that its claims hold it in, which it must keep. None if no claim holds it, or it is not shared."""
    unseen: int = 0
    """The shares that the scheduler does not count: DP's, and those of claims under a name that has gone."""
    unseen_capacity: Mapping[str, Fraction] = field(default_factory=dict)
    claimed: frozenset[str] = frozenset()
    """With unseen shares, the names that claims hold. Those stay, so that the shares are taken from the free ones."""


UNUSED = ShareUsage()


@dataclass(frozen=True)
class SliceInputs:
    uses: Mapping[str, ShareUsage] = field(default_factory=dict)
    unserviceable: frozenset[str] = frozenset()
    lost: Sequence[Device] = ()
    """Devices that claims hold and that are no longer found."""
    occupied: Mapping[str, Draws] = field(default_factory=dict)
    """What each partition takes that is held or quarantined."""
    awaited: Mapping[str, Draws] = field(default_factory=dict)
    """The same for those that a claim is waiting for."""


def _is_plain_claim(record: Record) -> bool:
    unshared = all(old.shares == 1 for old in record.devices)
    return record.api == DRA and unshared and not any(map(share_in, record.slots))


def _use(device: Device, holders: Sequence[Record], waiting: Sequence[Record]) -> ShareUsage:
    if device.shares == 1 and not waiting and all(map(_is_plain_claim, holders)):
        return UNUSED  # as below, but this runs for each held device at each change

    def slots(record: Record) -> list[str]:
        return [slot for slot, id in record.slots.items() if id == device.id]

    claimed = [slot for record in (*holders, *waiting) if record.api == DRA for slot in slots(record)]
    single = any(map(share_in, claimed))

    def unseen(record: Record) -> list[str]:
        if record.api != DRA:
            return slots(record)
        if single:
            return [slot for slot in slots(record) if not share_in(slot)]
        if all(old.shares == device.shares for old in record.devices if old.id == device.id):
            return []
        names = set(slot_names(device))
        return [slot for slot in slots(record) if slot not in names]

    hidden = {record: own for record in holders if (own := unseen(record))}
    return ShareUsage(
        single=single if claimed and (single or device.shares > 1) else None,
        unseen=sum(map(len, hidden.values())),
        unseen_capacity=total(capacity_of(record, device, own) for record, own in hidden.items()),
        claimed=frozenset(map(name_in, claimed) if hidden else ()),
    )


def lost_devices(usage: DeviceUsage, ledger: Ledger) -> list[Device]:
    """Not those that only an edit of the config has dropped: their holders still have them."""

    def is_lost(id: str) -> bool:
        claims = (record for record in ledger.holders(id) if record.api == DRA)
        return any(device.id == id and device.fault for record in claims for device in usage.current(record))

    return [device for device in usage.missing() if is_lost(device.id)]


def take_stock(usage: DeviceUsage, ledger: Ledger, inventory: Inventory) -> SliceInputs:
    waiting: dict[str, list[Record]] = {}
    for record in ledger.reserved.values():
        for id in record.shares:
            waiting.setdefault(id, []).append(record)
    devices = list(filter(None, map(usage.device, {*ledger.held_devices(), *waiting})))
    uses = {device.id: _use(device, ledger.holders(device.id), waiting.get(device.id, ())) for device in devices}
    for id in usage.blocking_holds():
        device, own = inventory.snapshot.devices[id], (*ledger.holders(id), *waiting.get(id, ()))
        claimed = (slot for record in own if record.api == DRA for slot, held in record.slots.items() if held == id)
        uses[id] = replace(uses.get(id, UNUSED), unseen=device.shares, claimed=frozenset(map(name_in, claimed)))
    return SliceInputs(
        uses={id: use for id, use in uses.items() if use is not UNUSED and use != UNUSED},
        unserviceable=frozenset(usage.out_of_service_ids()),
        lost=lost_devices(usage, ledger),
        occupied=usage.occupied(ledger.records.values()),
        awaited={device.id: draws(device) for device in devices if device.id in waiting and device.consumes},
    )


# MERGED: Which devices have been faulty for long enough that their holders are evicted.


class Evictions:
    def __init__(self, usage: DeviceUsage, ledger: Ledger, inventory: Inventory, driver: Driver[Any]) -> None:
        self._usage = usage
        self._ledger = ledger
        self._inventory = inventory
        self._driver = driver
        self._due_at: dict[str, float] = {}

    @property
    def wanted(self) -> bool:
        return self._driver.evict_after_seconds is not None

    def _faulty(self) -> list[Device]:
        found = self._inventory.snapshot.devices.values()
        return [*(device for device in found if device.fault), *lost_devices(self._usage, self._ledger)]

    def update(self) -> None:
        """Call this at every change of the inventory, so that two short faults never count as one long one."""
        due_at = time.monotonic() + (self._driver.evict_after_seconds or 0)
        faulty = self._faulty() if self.wanted else []
        self._due_at = {device.id: self._due_at.get(device.id, due_at) for device in faulty}

    def resume(self, published: Iterable[Object]) -> None:
        """To lift an eviction at a restart would stop the clocks of the pods that tolerate it for a while."""
        names = {each["name"] for each in published for t in each.get("taints") or () if t["effect"] == "NoExecute"}
        for device in self._faulty() if names and self.wanted else ():
            if any(name in names for name in (single_name(device), *slot_names(device))):
                self._due_at[device.id] = 0

    def due(self) -> frozenset[str]:
        now = time.monotonic()
        return frozenset(id for id, at in self._due_at.items() if at <= now)

    def next_at(self, done: Collection[str]) -> float:
        return min((at for id, at in self._due_at.items() if id not in done), default=float("inf"))


# MERGED: Which optional parts of DRA a cluster has. The server drops the fields of those that are off, with no error.


@dataclass(frozen=True)
class Features:
    taints: bool = False
    sharing: bool = False
    counters: Literal["with devices", "apart"] | None = None
    """Where counters go: up to 1.34 in the slice of their devices, and from 1.35 in slices of their own."""

    def less_dropped(self, sent: Object, stored: Object) -> "Features":
        """What is left, now that the server has stored this spec for that one."""

        def kept(field: str) -> bool:
            return _uses(stored, field) or not _uses(sent, field)

        return Features(
            taints=self.taints and kept("taints"),
            sharing=self.sharing and kept("allowMultipleAllocations"),
            counters=self.counters if kept("consumesCounters") and kept("sharedCounters") else None,
        )


def _uses(spec: Object, field: str) -> bool:
    return bool(spec.get(field)) or any(device.get(field) for device in spec["devices"])


async def probe(api: ResourceApi, slice: Object) -> Features:
    """By a dry run of creating `slice` with every optional field, which stores nothing."""
    counters = {"probe": {"value": "1"}}
    fields: list[Object] = [
        {"taints": [{"key": "probe", "effect": "NoSchedule"}]},
        {"allowMultipleAllocations": True},
        {"consumesCounters": [{"counterSet": "probe", "counters": counters}]},
    ]
    # 1.31 refuses a device with no fields, and would keep none of the others.
    devices = [{"name": f"probe-{n}", "attributes": {"probe": {"int": n}}, **own} for n, own in enumerate(fields)]
    apart = {**slice["spec"], "devices": devices}
    together = {**apart, "sharedCounters": [{"name": "probe", "counters": counters}]}
    try:
        stored = await api.try_slice({**slice, "spec": together})
        return Features(taints=True, sharing=True, counters="with devices").less_dropped(together, stored["spec"])
    except ApiError as error:
        if error.status != 422:
            raise
    stored = await api.try_slice({**slice, "spec": apart})
    return Features(taints=True, sharing=True, counters="apart").less_dropped(apart, stored["spec"])
