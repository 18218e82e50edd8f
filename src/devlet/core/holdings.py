"""Who may have what: the decisions, as functions of the inventory and the ledger. Nothing here waits or writes."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from devlet.core.amounts import Draws, capacity_of, draws, even_share, short_counter, total
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.model.allocation import DRA
from devlet.model.device import Device
from devlet.model.quantity import quantity

MISSING = "it is no longer found on the node"


@dataclass(frozen=True)
class Obstacle:
    reason: str
    passing: bool = False
    """Whether it goes with no pod ending and no device mending."""


class Holdings:
    def __init__(self, inventory: Inventory, ledger: Ledger) -> None:
        self._inventory = inventory
        self._ledger = ledger
        self.reserved: dict[str, Record] = {}
        """Claims that wait for a device. The scheduler has bound them to it, so DP must not take it next."""

    def device(self, id: str) -> Device | None:
        """A held device that is no longer found stays, with a fault."""
        if found := self._inventory.snapshot.devices.get(id):
            return found
        recorded = (device for holder in self._ledger.holders(id) for device in holder.devices if device.id == id)
        return next((replace(device, fault=MISSING) for device in recorded), None)

    def missing(self) -> list[Device]:
        found = self._inventory.snapshot.devices
        return [device for id in self._ledger.held_devices() if id not in found and (device := self.device(id))]

    def devices(self) -> list[Device]:
        return [*self._inventory.snapshot.devices.values(), *self.missing()]

    def current(self, record: Record) -> tuple[Device, ...]:
        earlier = self._inventory.for_allocation(record.id)
        find = earlier.devices.get if earlier else self.device
        return tuple(find(device.id) or replace(device, fault=MISSING) for device in record.devices)

    def is_ready(self, record: Record) -> bool:
        return record.prepared_boot == self._ledger.boot and record.edits is not None and not record.releasing

    def out_of_service(self, id: str) -> str | None:
        """Why devlet gives the device to nobody new, whatever the driver says of its health."""
        for holder in self._ledger.holders(id):
            if holder.release_error:
                return f"its release from {holder.holder} failed: {holder.release_error}"
        reason = self._ledger.quarantined.get(id)
        return None if reason is None else f"it is quarantined: {reason}"

    def occupied(self, records: Iterable[Record]) -> dict[str, Draws]:
        """What each partition draws that one of `records` has. One in quarantine may be dirty, so it counts too."""
        found = self._inventory.snapshot.devices
        versions: dict[str, list[Device]] = {id: [] for id in self._ledger.quarantined}
        for record in records:
            for id in () if record.admin else dict.fromkeys(record.slots.values()):
                if id not in versions and not _draws_counters(record, found.get(id)):
                    continue
                versions.setdefault(id, []).extend(old for old in record.devices if old.id == id and old.consumes)
        drawn = ((id, draws(*olds, *([found[id]] if id in found else []))) for id, olds in versions.items())
        return {id: amounts for id, amounts in drawn if amounts}

    def withheld(self) -> Mapping[str, int]:
        """For each device, how many of its free-looking shares DP must not offer. Faults come on top."""
        records = [*self._ledger.records.values(), *self.reserved.values()]
        counts = Counter(id for r in records if r.api == DRA and not r.admin for id in r.slots.values())
        snapshot = self._inventory.snapshot
        for id in {id for record in records if record.consumed for id in record.shares if id in snapshot.devices}:
            device, waiting = snapshot.devices[id], (r for r in self.reserved.values() if id in r.shares)
            holders = [*self._ledger.holders(id), *waiting]
            used = total(capacity_of(record, device) for record in holders)
            even = {name: share for name, share in even_share(device).items() if share}
            room = [(quantity(device.capacity[name]) - used[name]) // share for name, share in even.items()]
            free = device.shares - sum(record.shares[id] for record in holders)
            counts[id] += max(0, free - max(0, min(room, default=free)))
        if snapshot.partitions:
            occupied = self.occupied(records)
            taken = total(occupied.values())
            for group in {group for group, _ in taken}:
                for device in snapshot.partitions.get(group, ()):
                    if device.id not in occupied and short_counter(device, taken):
                        counts[device.id] = device.shares
        return counts

    def fit_together(self, ids: Collection[str]) -> bool:
        """Whether the counters have room for all of these besides what is held."""
        if not self._inventory.snapshot.partitions:
            return True
        devices = [device for id in ids if (device := self.device(id)) and device.consumes]
        return not self._overlap(devices, self._ledger.records.values())

    def unserviceable(self) -> set[str]:
        failing = (record for record in self._ledger.records.values() if record.release_error)
        return {*self._ledger.quarantined, *(id for record in failing for id in record.shares)}

    def obstacle(self, wanted: Sequence[Record]) -> Obstacle | None:
        """What keeps `wanted` from being held and prepared now, all together."""
        needed: dict[str, list[tuple[Record, list[str]]]] = {}
        for record in wanted:
            known = self._ledger.records.get(record.id)
            if known and known.releasing:
                reason = known.release_error or "its release is still running"
                return Obstacle(f"an earlier use by {known.holder} is not released yet: {reason}", passing=True)
            more: dict[str, list[str]] = {}
            for slot, id in record.slots.items():
                if not known or slot not in known.slots:
                    more.setdefault(id, []).append(slot)
            # A prepare that has begun may itself hide the device for a while, as a reset does.
            begun = known is not None and known.begun_boot == self._ledger.boot
            for id in more if begun else record.slots.values():
                device = self.device(id)
                if device is None or (device.fault and not (record.admin and device.fault != MISSING)):
                    return Obstacle(f"device {id} is unusable: {device.fault if device else MISSING}")
            for id, slots in () if record.admin else more.items():
                needed.setdefault(id, []).append((record, slots))
        devices = [self._inventory.snapshot.devices[id] for id in needed]
        waiting = [] if not wanted or wanted[0].api == DRA else list(self.reserved.values())
        obstacles = [self._no_room(device, needed[device.id], waiting) for device in devices]
        obstacles.append(self._no_counters([device for device in devices if device.consumes], waiting))
        return min(filter(None, obstacles), key=lambda obstacle: obstacle.passing, default=None)

    def _no_room(
        self, device: Device, needed: Sequence[tuple[Record, list[str]]], reserved: Sequence[Record]
    ) -> Obstacle | None:
        id = device.id
        if reason := self.out_of_service(id):
            return Obstacle(f"device {id} is out of service: {reason}")

        def lacking(others: Sequence[Record]) -> str | None:
            if sum(other.shares[id] for other in others) + sum(len(slots) for _, slots in needed) > device.shares:
                return f"device {id}"
            if not any(record.consumed for record in (*others, *(record for record, _ in needed))):
                return None  # even shares always fit
            held = (capacity_of(other, device) for other in others)
            used = total([*held, *(capacity_of(record, device, slots) for record, slots in needed)])
            over = (name for name, amount in used.items() if amount > quantity(device.capacity[name]))
            return next((f"too much of the {name} of device {id}" for name in over), None)

        holders = self._ledger.holders(id)
        waiting = [record for record in reserved if id in record.shares]
        if not (what := lacking([*holders, *waiting])):
            return None
        staying = [record for record in holders if not record.releasing]
        if held := lacking(staying):
            return Obstacle(f"{held} is held by {_names(staying) or 'another request of this claim'}")
        if awaited := lacking([*staying, *waiting]):
            return Obstacle(f"{awaited} is reserved for {_names(waiting)}")
        return Obstacle(f"{what} is still being released from {_names(holders)}", passing=True)

    def _overlap(self, devices: Sequence[Device], records: Iterable[Record]) -> tuple[Device, list[str]] | None:
        """One of `devices` that the counters have no room for, and the partitions that are in its way."""
        occupied = self.occupied(records) if devices else {}
        taken = total(occupied.values())
        for device in devices:
            if device.id in occupied:
                continue
            if counter := short_counter(device, taken):
                return device, [id for id, drawn in occupied.items() if drawn.get((counter.group, counter.name))]
            occupied[device.id] = draws(device)
            taken = total([taken, occupied[device.id]])
        return None

    def _no_counters(self, devices: Sequence[Device], reserved: Sequence[Record]) -> Obstacle | None:
        records = [*self._ledger.records.values(), *reserved] if devices else []
        staying = (record for record in records if record.release_error or not record.releasing)
        if not (any_overlap := self._overlap(devices, records)):
            return None
        lasting = self._overlap(devices, staying)
        device, others = lasting or any_overlap
        holders = [record for record in records if not record.shares.keys().isdisjoint(others)]
        whose = f"which {_names(holders)} has" if holders else "which is quarantined, or asked for with it"
        return Obstacle(f"device {device.id} overlaps {', '.join(others[:3])}, {whose}", passing=not lasting)

    def exclusive(self, record: Record, devices: Sequence[Device]) -> tuple[Device, ...]:
        """The devices that a hook for `record` may reset.

        Another allocation counts once its prepare has finished, or two that arrive together would each leave the
        work to the other. For `prepare` that means in this boot, so that somebody readies the device after a reboot,
        and not one that is leaving, whose unfinished release may have reset the device already.
        """

        def counts(other: Record) -> bool:
            if record.releasing:
                return other is not record and bool(other.prepared_boot)
            # An adopted holder is prepared while its containers run, and so counts against itself.
            ready = other.prepared_boot == self._ledger.boot and not other.releasing
            return ready and (other is not record or record.edits is None)

        if record.releasing:  # it may come before a holder whose record was lost is adopted
            devices = [device for device in devices if device.shares == 1 or not self._ledger.is_in_doubt(device.id)]
        return tuple(device for device in devices if not any(map(counts, self._ledger.holders(device.id))))


def _draws_counters(record: Record, found: Device | None) -> bool:
    return bool(found and found.consumes) or any(old.consumes for old in record.devices)


def unsafe_to_open(device: Device) -> bool:
    """A faulty device's paths may by now lead to another one, as the kernel reuses names."""
    return bool(device.fault and (device.edits.device_nodes or device.edits.mounts))


def _names(records: Sequence[Record]) -> str:
    names = [record.holder for record in records[:3]]
    return ", ".join(names) + (f" and {len(records) - 3} more" if len(records) > 3 else "")
