"""Who has what, and what that keeps off the offers: the inventory and the ledger read together."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from devlet.core.amounts import Draws, capacity_of, draws, even_share, short_counter, total
from devlet.core.holds import HoldSummaries
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.ownership import HardwareOwnership
from devlet.core.record import Record
from devlet.model.allocation import DRA
from devlet.model.device import Device
from devlet.model.edits import Edits, OciHook
from devlet.model.quantity import quantity

MISSING = "it is no longer found on the node"


class DeviceUsage:
    def __init__(self, inventory: Inventory, ledger: Ledger, node: HoldSummaries | None) -> None:
        self._inventory = inventory
        self._ledger = ledger
        self.reserved: dict[str, Record] = {}
        """Claims that wait for a device. The scheduler has bound them to it, so DP must not take it next."""
        self.ownership = HardwareOwnership(inventory, ledger, self.reserved, node)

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
        """The record's devices as its containers must get them now."""
        checks = (self._inventory.for_allocation(record.id) or self._inventory.snapshot).start_checks
        if record.api != DRA or not checks:  # under DP the agent itself checks before each container starts
            return self.as_discovered(record)
        return tuple(
            replace(device, edits=_with_hooks(device.edits, checks.get(device.id, ())))
            for device in self.as_discovered(record)
        )

    def as_discovered(self, record: Record) -> tuple[Device, ...]:
        """A held device that another one has displaced is off offer, but is still there for its holder."""
        snapshot = self._inventory.for_allocation(record.id) or self._inventory.snapshot
        return tuple(
            snapshot.devices.get(device.id) or snapshot.displaced.get(device.id) or replace(device, fault=MISSING)
            for device in record.devices
        )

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
        partitioned = self._inventory.snapshot.partitions
        for record in records:
            if not partitioned and not any(old.consumes for old in record.devices):
                continue
            for id in record.shares:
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
        for id in self.ownership.blocking_holds():
            counts[id] = snapshot.devices[id].shares
        return counts

    def out_of_service_ids(self) -> set[str]:
        failing = (record for record in self._ledger.records.values() if record.release_error)
        return {*self._ledger.quarantined, *(id for record in failing for id in record.shares)}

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


def _with_hooks(edits: Edits, hooks: Sequence[OciHook]) -> Edits:
    return replace(edits, oci_hooks=(*hooks, *edits.oci_hooks))


def unsafe_to_open(device: Device) -> bool:
    """A faulty device's paths may by now lead to another one, as the kernel reuses names."""
    return bool(device.fault and (device.edits.device_nodes or device.edits.mounts))
