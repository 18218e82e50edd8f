"""Answers questions about who uses each device, by reading the inventory and the ledger together.

The inventory is what the driver's `discover` last found. The ledger has one record for each allocation of either
kubelet API. Both plugins work out their offers from this view, so that neither offers what the other has given out.
Nothing here waits or writes.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from devlet.core.amounts import Draws, capacity_of, draws, even_share, short_counter, total
from devlet.core.cordons import CordonedAs
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.ownership import BlockingHold, HardwareOwnership
from devlet.core.record import Record
from devlet.core.timing import Timing
from devlet.core.withholding import Withholding
from devlet.model.allocation import DRA
from devlet.model.device import Device
from devlet.model.quantity import quantity
from devlet.platform.signal import Signal

MISSING = "it is no longer found on the node"
"""The fault of a device that is held and that `discover` does not find."""


class DeviceUsage:
    def __init__(self, inventory: Inventory, ledger: Ledger, ownership: HardwareOwnership, timing: Timing) -> None:
        self._inventory = inventory
        self._ledger = ledger
        self._ownership = ownership
        self.changed = Signal()
        """Notified whenever what can be offered, or who holds it, may have changed."""
        self.withholding = Withholding(inventory, ledger, timing, self.changed)

    def device(self, id: str) -> Device | None:
        """The device as it is now. One that is held and no longer found is returned with the fault `MISSING`."""
        if found := self._inventory.snapshot.devices.get(id):
            return found
        recorded = (device for holder in self._ledger.holders(id) for device in holder.devices if device.id == id)
        return next((replace(device, fault=MISSING) for device in recorded), None)

    def missing(self) -> list[Device]:
        found = self._inventory.snapshot.devices
        return [device for id in self._ledger.held_devices() if id not in found and (device := self.device(id))]

    def devices(self) -> list[Device]:
        return [*self._inventory.snapshot.devices.values(), *self.missing()]

    def devices_in_slots(self, record: Record) -> tuple[Device, ...]:
        """A value for `record.devices`: the devices that it has recorded, and the others that its slots name."""
        known = {device.id: device for device in record.devices}
        return tuple(filter(None, (known.get(id) or self.device(id) for id in dict.fromkeys(record.slots.values()))))

    def as_discovered(self, record: Record) -> tuple[Device, ...]:
        """The record's devices as `discover` last found them, whether or not they are still on offer."""
        snapshot = self._inventory.for_allocation(record.id)
        return tuple(snapshot.find(device.id) or replace(device, fault=MISSING) for device in record.devices)

    def current(self, record: Record) -> tuple[Device, ...]:
        """The record's devices as its containers must get them now, with the OCI hooks that check a claim's disks."""
        checks = self._inventory.for_allocation(record.id).start_checks
        if record.api != DRA or not checks:  # Under the Device Plugin API, the agent checks in PreStartContainer.
            return self.as_discovered(record)
        return tuple(
            replace(each, edits=replace(each.edits, oci_hooks=(*checks.get(each.id, ()), *each.edits.oci_hooks)))
            for each in self.as_discovered(record)
        )

    def blocking_holds(self) -> dict[str, BlockingHold]:
        """By id, the devices whose hardware is held as some other device, usually one of another driver."""
        return self._ownership.blocking_holds()

    def cordons(self) -> dict[str, list[CordonedAs]]:
        """By id, the devices that an operator keeps from new holders. Some may not be on the node any more."""
        return self._ownership.cordons()

    def being_drained(self) -> set[Record]:
        """The holders that are about to be evicted. One that is not prepared since a reboot is left out."""
        ids = (id for id, each in self.cordons().items() if any(one.cordon.draining for one in each))
        return {
            record for id in ids for record in self._ledger.holders(id) if record.prepared_boot == self._ledger.boot
        }

    def out_of_service(self, id: str) -> str | None:
        """Why devlet gives the device to no new holder, even if the driver finds it healthy."""
        for holder in self._ledger.holders(id):
            if holder.release_error:
                return f"its release from {holder.holder} failed: {holder.release_error}"
        reason = self._ledger.quarantined.get(id)
        return None if reason is None else f"it is quarantined: {reason}"

    def out_of_service_ids(self) -> set[str]:
        failing = (record for record in self._ledger.records.values() if record.release_error)
        return {*self._ledger.quarantined, *(id for record in failing for id in record.shares)}

    def occupied(self, records: Iterable[Record]) -> dict[str, Draws]:
        """By id, what each partition that `records` hold takes from the counters that it shares with others.

        A quarantined partition counts too, because the part of the hardware that it covers may not be clean. So
        does a cordoned one, because a partition that overlaps it would give that part to somebody new.
        """
        snapshot = self._inventory.snapshot
        versions: dict[str, list[Device]] = {id: [] for id in (*self._ledger.quarantined, *self._ledger.cordons)}
        for record in records:
            if snapshot.partitions or any(old.consumes for old in record.devices):
                for id in record.shares:
                    versions.setdefault(id, []).extend(old for old in record.devices if old.id == id and old.consumes)
        drawn = ((id, draws(*olds, *filter(None, [snapshot.devices.get(id)]))) for id, olds in versions.items())
        return {id: amounts for id, amounts in drawn if amounts}

    def withheld(self) -> Mapping[str, int]:
        """By device id, how many shares the kubelet takes for free that the Device Plugin API must not offer.

        Claims hold or wait for them, too little capacity is left for them, or their hardware is in other use.
        """
        snapshot, reserved = self._inventory.snapshot, self._ledger.reserved.values()
        records = [*self._ledger.records.values(), *reserved]
        counts = Counter(id for r in records if r.api == DRA and not r.dra.admin for id in r.slots.values())
        for id in {id for record in records if record.dra.consumed for id in record.shares if id in snapshot.devices}:
            holders = [*self._ledger.holders(id), *(record for record in reserved if id in record.shares)]
            counts[id] += _free_shares_without_capacity(snapshot.devices[id], holders)
        if snapshot.partitions:
            occupied = self.occupied(records)
            taken = total(occupied.values())
            for group in {group for group, _ in taken}:
                for device in snapshot.partitions.get(group, ()):
                    if device.id not in occupied and short_counter(device, taken):
                        counts[device.id] = device.shares
        for id in self.blocking_holds():
            counts[id] = snapshot.devices[id].shares
        return counts

    def exclusive(self, record: Record, devices: Sequence[Device]) -> tuple[Device, ...]:
        """Those of `devices` that no other allocation uses, and that a hook for `record` may therefore reset.

        Another allocation counts only once its prepare has finished. Otherwise two that arrive together would each
        leave the reset to the other. Before a `prepare`, the other must have finished in this boot, so that some hook
        readies the device after a reboot. It must not be releasing either, as its release may have reset the device.
        """

        def counts(other: Record) -> bool:
            if record.releasing:
                return other is not record and bool(other.prepared_boot)
            # An adopted holder has no edits, and is prepared while its containers run. So it counts against itself.
            ready = other.prepared_boot == self._ledger.boot and not other.releasing
            return ready and (other is not record or record.edits is None)

        if record.releasing:  # A shared device may have another holder whose record was lost and is not adopted yet.
            devices = [device for device in devices if device.shares == 1 or not self._ledger.is_in_doubt(device.id)]
        return tuple(device for device in devices if not any(map(counts, self._ledger.holders(device.id))))


def _free_shares_without_capacity(device: Device, holders: Sequence[Record]) -> int:
    """How many of the device's free shares could not get an even share of its capacity, as claims took more."""
    used = total(capacity_of(record, device) for record in holders)
    even = {name: share for name, share in even_share(device).items() if share}
    fitting = [(quantity(device.capacity[name]) - used[name]) // share for name, share in even.items()]
    free = device.shares - sum(record.shares[device.id] for record in holders)
    return max(0, free - max(0, min(fitting, default=free)))


def unsafe_to_open(device: Device) -> bool:
    """True if no container may start with the device. The kernel reuses names, so a faulty one's may be another's."""
    return bool(device.fault and (device.edits.device_nodes or device.edits.mounts or device.edits.cdi_devices))
