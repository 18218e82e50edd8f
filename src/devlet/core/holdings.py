"""Who may have what: the decisions, as functions of the inventory and the ledger. Nothing here waits or writes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.model.allocation import DRA, Api
from devlet.model.device import Device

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

    def withheld(self, api: Api) -> Mapping[str, int]:
        """For each device, how many of its free-looking shares `api` must not offer. Faults come on top."""
        counts: Counter[str] = Counter()
        for record in self._ledger.records.values():
            if record.api != api:
                counts.update(record.shares)
        if api != DRA:
            for record in self.reserved.values():
                counts.update(record.shares)
        return counts

    def unserviceable(self) -> set[str]:
        failing = (record for record in self._ledger.records.values() if record.release_error)
        return {*self._ledger.quarantined, *(id for record in failing for id in record.shares)}

    def obstacle(self, wanted: Sequence[Record]) -> Obstacle | None:
        """What keeps `wanted` from being held and prepared now, all together."""
        needed: Counter[str] = Counter()
        for record in wanted:
            known = self._ledger.records.get(record.id)
            if known and known.releasing:
                reason = known.release_error or "its release is still running"
                return Obstacle(f"an earlier use by {known.holder} is not released yet: {reason}", passing=True)
            more = Counter(id for slot, id in record.slots.items() if not known or slot not in known.slots)
            # A prepare that has begun may itself hide the device for a while, as a reset does.
            begun = known is not None and known.begun_boot == self._ledger.boot
            for id in more if begun else record.slots.values():
                device = self.device(id)
                if device is None or (device.fault and not (record.admin and device.fault != MISSING)):
                    return Obstacle(f"device {id} is unusable: {device.fault if device else MISSING}")
            if not record.admin:
                needed.update(more)
        obstacles = [self._no_room(id, count, wanted[0].api) for id, count in needed.items()]
        return min(filter(None, obstacles), key=lambda obstacle: obstacle.passing, default=None)

    def _no_room(self, id: str, count: int, api: Api) -> Obstacle | None:
        if reason := self.out_of_service(id):
            return Obstacle(f"device {id} is out of service: {reason}")
        holders = self._ledger.holders(id)
        waiting = [] if api == DRA else [record for record in self.reserved.values() if id in record.shares]
        shares = self._inventory.snapshot.devices[id].shares
        if sum(record.shares[id] for record in (*holders, *waiting)) + count <= shares:
            return None
        staying = [record for record in holders if not record.releasing]
        if sum(record.shares[id] for record in staying) + count > shares:
            return Obstacle(f"device {id} is held by {_names(staying) or 'another request of this claim'}")
        if sum(record.shares[id] for record in (*staying, *waiting)) + count > shares:
            return Obstacle(f"device {id} is reserved for {_names(waiting)}")
        return Obstacle(f"device {id} is still being released from {_names(holders)}", passing=True)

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


def unsafe_to_open(device: Device) -> bool:
    """A faulty device's paths may by now lead to another one, as the kernel reuses names."""
    return bool(device.fault and (device.edits.device_nodes or device.edits.mounts))


def _names(records: Sequence[Record]) -> str:
    names = [record.holder for record in records[:3]]
    return ", ".join(names) + (f" and {len(records) - 3} more" if len(records) > 3 else "")
