"""Keeps one piece of hardware from being held through two devices at once.

Two drivers on a node may offer the same hardware, such as one GPU for containers and for virtual machines. Each device
names the hardware that it occupies. This module reads the driver's ledger, which is its database of allocations, and
publishes the names that its pods hold. That list of holds is the driver's summary, in a folder that the node's drivers
share. The module also finds the others' holds that block this driver's devices. A hold of this driver's own blocks too,
if it is under a device ID that the driver no longer offers. Quarantines and cordons are published as holds too.

A grant is the step of Allocate or NodePrepareResources that gives a device to a pod, before any hook runs. It must
check and publish inside one `granting` block, so that two drivers cannot both find the hardware free.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from devlet.core.cordons import Cordon, CordonedAs, with_hardware
from devlet.core.database import LedgerError
from devlet.core.holds import Hold, HoldSummaries
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.model.device import Device, is_exclusive


class BlockingHold(NamedTuple):
    """A hold on the hardware of one of this driver's devices."""

    driver: str | None
    """The driver whose hold it is. None for this driver."""
    hold: Hold

    def __str__(self) -> str:
        through = f" of {self.driver}" if self.driver else ""
        if self.hold.cordon:
            return f"its hardware is cordoned, as device {self.hold.device}{through}"
        verb = "reserved for" if self.hold.waiting else "held by"
        return f"its hardware is {verb} {self.hold.holder}, as device {self.hold.device}{through}"


class HardwareOwnership:
    def __init__(self, inventory: Inventory, ledger: Ledger, summaries: HoldSummaries) -> None:
        self._inventory = inventory
        self._ledger = ledger
        self._summaries = summaries
        self._granted: set[str] = set()
        """The ids of the records that this agent has granted, whether or not their prepare has begun."""
        self._known_holds: dict[Record, tuple[object, list[Hold]]] = {}
        """Each record's holds, with the fields that they were made from. They last until the inventory changes."""
        self._known_for = 0
        self._blocking: dict[str, list[BlockingHold]] = {}
        self._blocking_inputs: tuple[object, ...] = ()
        self._cordon_holds = [hold for hold in summaries.inherited if hold.cordon]
        self._cordon_inputs: tuple[object, ...] = ()

    def _holds(self, record: Record, *, waiting: bool = False) -> Iterator[Hold]:
        snapshot = self._inventory.for_allocation(record.id)
        for id in record.shares:
            # Discovery may not find a held device, or may find it too faulty to tell which hardware it occupies.
            # The device then keeps the names that it was granted with.
            recorded = next((device for device in record.devices if device.id == id), None)
            found = snapshot.find(id)
            device = found if found and (found.occupies or not found.fault) else recorded
            if device and device.occupies:
                yield Hold(
                    device=id,
                    occupies=tuple(device.occupies),
                    exclusive=is_exclusive(device) or bool(recorded and is_exclusive(recorded)),
                    holder=record.holder,
                    pod_uids=record.pod_uids,
                    needs_release=self._ledger.has_release_hook and not waiting,
                    waiting=waiting,
                    # A record from before a reboot is inactive until the kubelet asks for its device again.
                    active=record.releasing or record.begun_boot == self._ledger.boot or record.id in self._granted,
                )

    def _holds_of_ledger(self) -> list[Hold]:
        """This runs at every change of any holder, so it works out the holds of only the records that have changed."""
        records = self._ledger.records.values()
        if not (self._inventory.names_hardware or any(device.occupies for r in records for device in r.devices)):
            return []
        known, granted = self._known_holds, self._granted
        if self._known_for != self._inventory.changed.count:
            self._known_for = self._inventory.changed.count
            known.clear()
        for released in known.keys() - records:
            del known[released]
        for r in records:
            fields = r.slots, r.devices, r.pod, r.pod_uids, r.dra.admin, r.releasing, r.begun_boot, r.id in granted
            if r not in known or known[r][0] != fields:
                known[r] = fields, list(self._holds(r))
        return [hold for _, holds in known.values() for hold in holds]

    def _quarantines(self) -> Iterator[Hold]:
        """A quarantined device may still have its last holder's data, so no other driver may offer it either."""
        for id in self._ledger.quarantined:
            # Before the first discovery, and while the device is absent, only the last summary has its names.
            known = [
                self._inventory.snapshot.devices.get(id),
                *(h for h in self._summaries.inherited if h.device == id),
            ]
            if names := next((tuple(each.occupies) for each in known if each and each.occupies), None):
                yield Hold(device=id, occupies=names, exclusive=True, holder="a quarantine", needs_release=True)

    def _holds_of_cordons(self) -> list[Hold]:
        """A cordoned device that is absent, as it is before the first discovery, keeps the names that it last had."""
        cordons, snapshot = self._ledger.cordons, self._inventory.snapshot
        if (inputs := (self._inventory.changed.count, cordons)) == self._cordon_inputs:
            return self._cordon_holds
        last = {hold.device: hold.cordon for hold in self._cordon_holds if hold.cordon}
        self._cordon_holds, self._cordon_inputs = [], inputs
        for id, stored in cordons.items():
            seen = last.get(id, stored)
            seen = replace(stored, occupies=seen.occupies, own_hardware=seen.own_hardware)
            cordon = with_hardware(seen, id, snapshot)
            self._cordon_holds += [
                Hold(
                    device=id,
                    occupies=names,
                    exclusive=names == cordon.own_hardware,
                    holder="a cordon",
                    needs_release=True,
                    active=False,
                    cordon=cordon,
                )
                for names in dict.fromkeys([cordon.occupies, cordon.own_hardware])
            ]
        return self._cordon_holds

    def inherited_cordons(self) -> dict[str, Cordon]:
        """By device id, the cordons in the previous agent's summary. They can refill a ledger that was lost."""
        return {hold.device: hold.cordon for hold in self._summaries.inherited if hold.cordon}

    def publish(self, new: Sequence[Record] = ()) -> None:
        """Tell the other drivers what is held, including the `new` records of a grant. Raises `LedgerError`."""
        # A prepared record has this boot as its `begun_boot`, which makes it active. It can leave this set.
        kept = filter(None, map(self._ledger.records.get, self._granted))
        self._granted = {r.id for r in kept if r.prepared_boot != self._ledger.boot} | {record.id for record in new}
        held = [*self._holds_of_ledger(), *(hold for record in new for hold in self._holds(record))]
        waiting = [hold for record in self._ledger.reserved.values() for hold in self._holds(record, waiting=True)]
        # If the ledger was damaged or deleted, the agent rebuilds it from the kubelet's state. Until it has done so,
        # only the previous agent's summary says who holds what.
        unadopted = self._summaries.inherited if self._ledger.lost else ()
        self._summaries.write([*held, *waiting, *self._quarantines(), *self._holds_of_cordons(), *unadopted])

    def try_to_publish(self) -> None:
        """Outside a grant, a failed write can wait: the next grant publishes everything, or is refused."""
        with contextlib.suppress(LedgerError):
            self.publish()

    @contextlib.contextmanager
    def granting(self, on_change: Callable[[], None]) -> Iterator[None]:
        """Inside this block the others' holds are up to date, and no other driver on the node can grant anything.

        `on_change` is called afterwards if those holds have changed. Never await inside the block.
        """
        if not self._inventory.snapshot.names_hardware:  # No hold can block a device that names no hardware.
            yield
            return
        changed = False
        try:
            with self._summaries.locked():
                changed = self._summaries.read()
                yield
        finally:
            if changed:
                on_change()

    def _blocking_by_device(self) -> Mapping[str, Sequence[BlockingHold]]:
        snapshot = self._inventory.snapshot
        if not snapshot.names_hardware:
            return {}
        # Discovery has already settled the overlaps among the devices that are on offer.
        own = [
            BlockingHold(None, hold)
            for id in sorted(self._ledger.held_devices() - snapshot.devices.keys())
            for record in self._ledger.holders(id)
            for hold in self._holds(record)
            if hold.device == id and self._inventory.for_allocation(record.id).find(id)
        ]
        own += [BlockingHold(None, hold) for hold in self._holds_of_cordons() if snapshot.find(hold.device)]
        if (inputs := (snapshot.hardware, self._summaries.others, own)) != self._blocking_inputs:
            self._blocking, self._blocking_inputs = {}, inputs
            others = [BlockingHold(driver, hold) for driver, holds in self._summaries.others.items() for hold in holds]
            for blocking in sorted([*others, *own], key=lambda each: (bool(each.hold.cordon), each.hold.waiting)):
                for device in snapshot.hardware.overlapping(blocking.hold.occupies):
                    if self._excludes(blocking, device):
                        self._blocking.setdefault(device.id, []).append(blocking)
        return self._blocking

    def _excludes(self, blocking: BlockingHold, device: Device) -> bool:
        """`device` has some of the hold's hardware. Between two partitions of one driver, their counters decide."""
        if blocking.hold.cordon and not blocking.driver:
            cordoned = self._inventory.snapshot.find(blocking.hold.device)
            if not cordoned or cordoned.id == device.id or (cordoned.consumes and device.consumes):
                return False
        return blocking.hold.exclusive or is_exclusive(device)

    def cordons(self) -> dict[str, list[CordonedAs]]:
        """By device id, the device's own cordon and then those of other devices that are the same hardware."""
        found = {id: [CordonedAs(None, id, cordon)] for id, cordon in self._ledger.cordons.items()}
        for id, blockers in self._blocking_by_device().items():
            if blockers[-1].hold.cordon:  # Cordons come last.
                others = (CordonedAs(driver, hold.device, hold.cordon) for driver, hold in blockers if hold.cordon)
                found.setdefault(id, []).extend(dict.fromkeys(others))
        return found

    def holds_against(self, id: str) -> Sequence[BlockingHold]:
        """Every hold that excludes the device. Those of real holders come first, and those of cordons last."""
        return self._blocking_by_device().get(id, ())

    def blocking_holds(self) -> dict[str, BlockingHold]:
        """The first hold that excludes each blocked device, by the device's id."""
        return {id: holds[0] for id, holds in self._blocking_by_device().items()}
