"""Decides whether a new holder may have its devices, and gives them to it.

A holder is a pod or a claim that has devices. Both kubelet APIs describe what a holder asks for as wanted records, and
pass them to `Admission.admit`. That waits until nothing conflicts with them, and then adds them to the ledger, which is
the driver's one list of who holds what. No hook runs here.

This module keeps the guarantee that no device has more holders than its `shares`. It depends on one invariant: there is
no `await` between the check for a conflict and the change to the ledger. A file lock extends that to the node's other
drivers, which may offer the same hardware.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import msgspec

from devlet.core.amounts import capacity_of, draws, short_counter, total
from devlet.core.cordons import describe
from devlet.core.database import PendingWrite, written
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.ownership import HardwareOwnership
from devlet.core.record import Record
from devlet.core.reservations import ReservationFile
from devlet.core.timing import Timing
from devlet.core.usage import MISSING, DeviceUsage
from devlet.model.allocation import DRA
from devlet.model.device import Device
from devlet.model.errors import Failure
from devlet.model.quantity import quantity
from devlet.platform.signal import Signal
from devlet.platform.telemetry import about

log = logging.getLogger(__name__)

# The scheduler never allocates a claim again while a pod has it, however many other devices are free.
_CLAIM_ADVICE = "; this claim is next, or delete its pods so that the scheduler picks a device again"
_CORDONED_CLAIM_ADVICE = "; delete this claim's pods so that the scheduler picks another device"


class Conflict(msgspec.Struct, frozen=True):
    """Why a wanted record cannot have its devices now."""

    reason: str
    transient: bool = False
    """True if the conflict clears without a pod ending or a device recovering."""
    is_held: bool = False
    """True if it lasts for as long as another holder runs."""


class Admission:
    """Deadlines are on `time.monotonic`. Each refusal is a `Failure` whose text may be shown on the pod."""

    def __init__(
        self, inventory: Inventory, ledger: Ledger, usage: DeviceUsage, ownership: HardwareOwnership, timing: Timing
    ) -> None:
        self._inventory = inventory
        self._ledger = ledger
        self._usage = usage
        self._ownership = ownership
        self._timing = timing
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        """By record id, the timer that ends each reservation."""
        self._reservation_file: ReservationFile | None = None
        self.is_open = False
        """True once devices may be given out. Until then the devices, or some of their holders, are not known."""
        self.contended = Signal()
        """Notified when a request starts to wait for a device, which is a good time to look for pods that are gone."""

    async def open(self) -> None:
        """Call this once the inventory is known, and the holders that the kubelet lists have been adopted."""
        for id, cordon in self._ownership.inherited_cordons().items() if self._ledger.lost else ():
            if id not in self._ledger.cordons:
                await written(self._ledger.save_cordon(id, cordon))
        if self._ledger.lost or not self._ledger.complete:
            await written(self._ledger.mark_complete(self._inventory.snapshot.devices))
        self.is_open = True
        self.on_inventory_change()

    def close(self) -> None:
        for timer in self._expiries.values():
            timer.cancel()

    def on_inventory_change(self) -> None:
        """Call this before any task can see the new inventory, since a new device may need a quarantine."""
        if self.is_open:
            self._ledger.doubt_unseen(self._inventory.snapshot.devices)
        self._usage.changed.notify()

    async def wait_until_open(self, deadline: float) -> None:
        if not await self._usage.changed.until(lambda: self.is_open, deadline - time.monotonic()):
            raise Failure(f"the devices are not known yet: {self._inventory.error or 'discover is still running'}")

    async def admit(
        self, wanted: Sequence[Record], deadline: float, *, wait_if_held: bool, can_move: bool = False
    ) -> list[Record]:
        """Give all of `wanted` their devices at once, and return the ledger's records for them.

        A transient conflict is always waited for. With `wait_if_held`, so is a device that is held or faulty.
        `can_move` says that the scheduler will allocate a refused claim again by itself.
        """
        await self.wait_until_open(deadline)
        reported, changed = None, self._usage.changed
        while True:
            if any(map(self._asks_for_new_disk, wanted)) and not self._conflict(wanted):
                await self._inventory.before_grant_of_disk(deadline)
            with self._ownership.granting(changed.notify):  # Never await in this block.
                if not (conflict := self._conflict(wanted)):
                    self._ownership.publish(wanted)
                    return [self._take(record) for record in wanted]
            if time.monotonic() >= deadline or not (wait_if_held or conflict.transient):
                is_stuck = conflict.is_held and wanted[0].dra.claim and not can_move
                raise Failure(conflict.reason + (_CLAIM_ADVICE if is_stuck else ""))
            if conflict.reason != reported:
                reported = conflict.reason
                log.info("waiting: %s", reported)
                self._reserve(wanted, deadline)
                self.contended.notify()
            await changed.wait(changed.count, deadline - time.monotonic())

    def _asks_for_new_disk(self, wanted: Record) -> bool:
        known = self._ledger.records.get(wanted.id)
        return any(self._inventory.has_disk(id) and not (known and id in known.shares) for id in wanted.slots.values())

    def _take(self, wanted: Record) -> Record:
        """Add the record to the ledger. If it is there already with fewer slots, it gains the others."""
        record = self._ledger.records.get(wanted.id)
        if record is None:
            # `wanted` may be a copy of a record that was released while the caller waited, so its progress is reset.
            record = replace(wanted, state={}, begun_boot="", prepared_boot="", edits=None)
            record.dra, record.device_plugin = replace(wanted.dra), replace(wanted.device_plugin, started=False)
        else:
            if record.edits is None:  # The parameters of an adopted claim were not known until now.
                record.params, record.dra.set_by_claim = wanted.params, wanted.dra.set_by_claim
            if wanted.slots.keys() <= record.slots.keys():
                return record
            self._ledger.drop(record)
            record.slots, record.prepared_boot = {**record.slots, **wanted.slots}, ""
        record.devices = self._usage.devices_in_slots(record)
        self._ledger.add(record)
        self._usage.changed.notify()
        self.unreserve(record.id)
        return record

    async def adopt(self, record: Record) -> None:
        """Record a holder that the kubelet lists and the ledger lacks. It has its devices, so nothing is checked."""
        if self._ledger.complete and not record.prepared_boot:
            return  # Its pod does not run. So we have released it, and the kubelet has not forgotten it yet.
        await written(self.adopt_at_once(record))

    def adopt_at_once(self, record: Record) -> PendingWrite:
        """Like `adopt`, for a running pod and a caller that must not await."""
        record.begun_boot, record.devices = self._ledger.boot, self._usage.devices_in_slots(record)
        self._ledger.add(record)
        self._usage.changed.notify()
        with about(**record.log_fields):
            log.info("adopted %s, which the kubelet lists as a holder", record.holder)
        return self._ledger.save(record)

    def keep_reservations_in(self, file: ReservationFile) -> None:
        """Restore the last agent's reservations. Each starts anew, as the kubelet could not call meanwhile."""
        self._reservation_file = file
        self._reserve(file.read(), time.monotonic())

    def _reserve(self, wanted: Sequence[Record], deadline: float) -> None:
        """Keep a waiting claim's devices from Device Plugin pods until after the kubelet's next try."""
        seconds = deadline - time.monotonic() + self._timing.reservation
        for record in wanted:
            if record.dra.claim and record.id not in self._ledger.records:
                if timer := self._expiries.get(record.id):
                    timer.cancel()
                self._expiries[record.id] = asyncio.get_running_loop().call_later(seconds, self.unreserve, record.id)
                # With its devices, the record names their hardware to other drivers even before a discovery.
                devices = self._usage.devices_in_slots(record)
                # Another driver's holder can hide a device, as a bind to VFIO hides a NIC. The claim keeps its turn.
                earlier = self._ledger.reserved.get(record.id)
                if earlier and len(earlier.devices) > len(devices):
                    devices = earlier.devices
                self._ledger.reserved[record.id] = replace(record, devices=devices)
        self._on_reservations_changed()

    def unreserve(self, record_id: str) -> None:
        if self._ledger.reserved.pop(record_id, None):
            self._expiries.pop(record_id).cancel()
            self._on_reservations_changed()

    def _on_reservations_changed(self) -> None:
        if self._reservation_file:
            self._reservation_file.write(self._ledger.reserved.values())
        self._usage.changed.notify()

    def blocked_devices(self) -> Collection[str]:
        """The ids of the devices whose hardware another driver holds at this moment, read afresh from the node."""
        with self._ownership.granting(self._usage.changed.notify):
            return self._ownership.blocking_holds().keys()

    def fit_together(self, ids: Collection[str]) -> bool:
        """True if the shared counters have enough left for all of these partitions, besides those that are held."""
        if not self._inventory.snapshot.partitions:
            return True
        devices = [device for id in ids if (device := self._usage.device(id)) and device.consumes]
        return not self._overlap(devices, self._ledger.records.values())

    def _conflict(self, wanted: Sequence[Record]) -> Conflict | None:
        """What keeps all of `wanted` from being held and prepared now. It neither waits nor writes."""
        needed: dict[str, list[tuple[Record, list[str]]]] = {}
        for record in wanted:
            known = self._ledger.records.get(record.id)
            new_slots: dict[str, list[str]] = {}
            for slot, id in record.slots.items():
                if not known or slot not in known.slots:
                    new_slots.setdefault(id, []).append(slot)
            if conflict := self._conflict_of_one(record, known, new_slots):
                return conflict
            for id, slots in () if record.dra.admin else new_slots.items():
                needed.setdefault(id, []).append((record, slots))
        devices = [self._inventory.snapshot.devices[id] for id in needed]
        # A reservation holds against Device Plugin pods only. Among claims, the scheduler has decided.
        reserved = [] if not wanted or wanted[0].api == DRA else list(self._ledger.reserved.values())
        conflicts = [self._lack_of_shares(device, needed[device.id], reserved) for device in devices]
        conflicts.append(self._lack_of_counters([device for device in devices if device.consumes], reserved))
        return min(filter(None, conflicts), key=lambda conflict: conflict.transient, default=None)

    def _conflict_of_one(self, wanted: Record, known: Record | None, new: Collection[str]) -> Conflict | None:
        """`known` is the ledger's record with the same id, and `new` are the devices of which it needs more."""
        if known and known.releasing:
            reason = known.release_error or "its release is still running"
            return Conflict(f"an earlier use by {known.holder} is not released yet: {reason}", transient=True)
        # A prepare that has begun may itself hide the device for a while, as a reset does.
        begun = known is not None and known.begun_boot == self._ledger.boot
        for id in new if begun else wanted.slots.values():
            device = self._usage.device(id)
            if device is None or (device.fault and not (wanted.dra.admin and device.fault != MISSING)):
                return Conflict(f"device {id} is unusable: {device.fault if device else MISSING}")
        cordons = self._usage.cordons() if new and not wanted.dra.admin else {}
        for id in filter(cordons.__contains__, new):
            advice = _CORDONED_CLAIM_ADVICE if wanted.dra.claim else ""
            return Conflict(f"device {id} cannot be given out: {describe(id, cordons[id])}{advice}")
        # A holder that has had its devices in this boot keeps them, even if an older release gave them out twice.
        has_them = begun and known is not None and (known.device_plugin.started or known.api == DRA)
        for id in () if wanted.dra.admin else new if has_them else wanted.slots.values():
            for blocking in self._ownership.holds_against(id):
                # Two claims that wait for the same hardware must not wait for each other. Neither must two holders
                # after a reboot, so a holder gives way only to one that has the hardware now.
                hold = blocking.hold
                if not (hold.waiting and wanted.api == DRA) if id in new else hold.active and not hold.waiting:
                    return Conflict(f"device {id} cannot be given out: {blocking}")
        return None

    def _lack_of_shares(
        self, device: Device, needed: Sequence[tuple[Record, list[str]]], reserved: Sequence[Record]
    ) -> Conflict | None:
        """`needed` has each wanted record that asks for the device, with the slots that it does not hold yet."""
        id = device.id
        if reason := self._usage.out_of_service(id):
            return Conflict(f"device {id} is out of service: {reason}")

        def lacking(others: Sequence[Record]) -> str | None:
            if sum(other.shares[id] for other in others) + sum(len(slots) for _, slots in needed) > device.shares:
                return f"device {id}"
            if not any(record.dra.consumed for record in (*others, *(record for record, _ in needed))):
                return None  # Even shares of the capacity always fit.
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
            return Conflict(f"{held} is held by {_names(staying) or 'another request of this claim'}", is_held=True)
        if awaited := lacking([*staying, *waiting]):
            return Conflict(f"{awaited} is reserved for {_names(waiting)}")
        return Conflict(f"{what} is still being released from {_names(holders)}", transient=True)

    def _overlap(self, devices: Sequence[Device], records: Iterable[Record]) -> tuple[Device, list[str]] | None:
        """One of `devices` that a counter has too little left for, with the partitions that draw on that counter."""
        occupied = self._usage.occupied(records) if devices else {}
        taken = total(occupied.values())
        for device in devices:
            if device.id in occupied:
                continue
            if counter := short_counter(device, taken):
                return device, [id for id, drawn in occupied.items() if drawn.get((counter.group, counter.name))]
            occupied[device.id] = draws(device)
            taken = total([taken, occupied[device.id]])
        return None

    def _lack_of_counters(self, devices: Sequence[Device], reserved: Sequence[Record]) -> Conflict | None:
        records = [*self._ledger.records.values(), *reserved] if devices else []
        if not (any_overlap := self._overlap(devices, records)):
            return None
        lasting = self._overlap(devices, (record for record in records if record.release_error or not record.releasing))
        device, others = lasting or any_overlap
        holders = [record for record in records if not record.shares.keys().isdisjoint(others)]
        whose = f"which {_names(holders)} has" if holders else "which is quarantined, cordoned or asked for with it"
        return Conflict(f"device {device.id} overlaps {', '.join(others[:3])}, {whose}", transient=not lasting)


def _names(records: Sequence[Record]) -> str:
    names = [record.holder for record in records[:3]]
    return ", ".join(names) + (f" and {len(records) - 3} more" if len(records) > 3 else "")
