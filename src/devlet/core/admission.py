"""Whether there is room for a new holder: the check behind every grant. Nothing here waits or writes."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from devlet.core.amounts import capacity_of, draws, short_counter, total
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.core.usage import MISSING, DeviceUsage
from devlet.model.allocation import DRA
from devlet.model.device import Device
from devlet.model.quantity import quantity


@dataclass(frozen=True)
class Conflict:
    reason: str
    passing: bool = False
    """Whether it goes with no pod ending and no device mending."""


class Admission:
    def __init__(self, inventory: Inventory, ledger: Ledger, holdings: DeviceUsage) -> None:
        self._inventory = inventory
        self._ledger = ledger
        self._holdings = holdings

    def fit_together(self, ids: Collection[str]) -> bool:
        """Whether the counters have room for all of these besides what is held."""
        if not self._inventory.snapshot.partitions:
            return True
        devices = [device for id in ids if (device := self._holdings.device(id)) and device.consumes]
        return not self._overlap(devices, self._ledger.records.values())

    def obstacle(self, wanted: Sequence[Record]) -> Conflict | None:
        """What keeps `wanted` from being held and prepared now, all together."""
        needed: dict[str, list[tuple[Record, list[str]]]] = {}
        # Two claims that wait for the same hardware must not wait for each other.
        is_claim = bool(wanted) and wanted[0].api == DRA
        rivals = self._holdings.ownership.blocking_holds(lambda hold: not (hold.waiting and is_claim))
        # A holder gives way only to one that has the hardware now. Otherwise two holders could wait for each other.
        users = self._holdings.ownership.blocking_holds(lambda hold: hold.active and not hold.waiting)
        for record in wanted:
            known = self._ledger.records.get(record.id)
            if known and known.releasing:
                reason = known.release_error or "its release is still running"
                return Conflict(f"an earlier use by {known.holder} is not released yet: {reason}", passing=True)
            more: dict[str, list[str]] = {}
            for slot, id in record.slots.items():
                if not known or slot not in known.slots:
                    more.setdefault(id, []).append(slot)
            # A prepare that has begun may itself hide the device for a while, as a reset does.
            begun = known is not None and known.begun_boot == self._ledger.boot
            for id in more if begun else record.slots.values():
                device = self._holdings.device(id)
                if device is None or (device.fault and not (record.admin and device.fault != MISSING)):
                    return Conflict(f"device {id} is unusable: {device.fault if device else MISSING}")
            # A holder that has had its devices in this boot keeps them, even if it has a rival from an older release.
            has_them = begun and known is not None and (known.started or known.api == DRA)
            for id in () if record.admin else more if has_them else record.slots.values():
                if rival := (rivals if id in more else users).get(id):
                    return Conflict(f"device {id} cannot be given out: {rival}")
            for id, slots in () if record.admin else more.items():
                needed.setdefault(id, []).append((record, slots))
        devices = [self._inventory.snapshot.devices[id] for id in needed]
        waiting = [] if not wanted or wanted[0].api == DRA else list(self._holdings.reserved.values())
        obstacles = [self._no_room(device, needed[device.id], waiting) for device in devices]
        obstacles.append(self._no_counters([device for device in devices if device.consumes], waiting))
        return min(filter(None, obstacles), key=lambda obstacle: obstacle.passing, default=None)

    def _no_room(
        self, device: Device, needed: Sequence[tuple[Record, list[str]]], reserved: Sequence[Record]
    ) -> Conflict | None:
        id = device.id
        if reason := self._holdings.out_of_service(id):
            return Conflict(f"device {id} is out of service: {reason}")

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
            return Conflict(f"{held} is held by {_names(staying) or 'another request of this claim'}")
        if awaited := lacking([*staying, *waiting]):
            return Conflict(f"{awaited} is reserved for {_names(waiting)}")
        return Conflict(f"{what} is still being released from {_names(holders)}", passing=True)

    def _overlap(self, devices: Sequence[Device], records: Iterable[Record]) -> tuple[Device, list[str]] | None:
        """One of `devices` that the counters have no room for, and the partitions that are in its way."""
        occupied = self._holdings.occupied(records) if devices else {}
        taken = total(occupied.values())
        for device in devices:
            if device.id in occupied:
                continue
            if counter := short_counter(device, taken):
                return device, [id for id, drawn in occupied.items() if drawn.get((counter.group, counter.name))]
            occupied[device.id] = draws(device)
            taken = total([taken, occupied[device.id]])
        return None

    def _no_counters(self, devices: Sequence[Device], reserved: Sequence[Record]) -> Conflict | None:
        records = [*self._ledger.records.values(), *reserved] if devices else []
        staying = (record for record in records if record.release_error or not record.releasing)
        if not (any_overlap := self._overlap(devices, records)):
            return None
        lasting = self._overlap(devices, staying)
        device, others = lasting or any_overlap
        holders = [record for record in records if not record.shares.keys().isdisjoint(others)]
        whose = f"which {_names(holders)} has" if holders else "which is quarantined, or asked for with it"
        return Conflict(f"device {device.id} overlaps {', '.join(others[:3])}, {whose}", passing=not lasting)


def _names(records: Sequence[Record]) -> str:
    names = [record.holder for record in records[:3]]
    return ", ".join(names) + (f" and {len(records) - 3} more" if len(records) > 3 else "")
