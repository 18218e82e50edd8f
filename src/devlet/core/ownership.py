"""Which of a driver's devices cannot be granted because their hardware is held as some other device.

That other device is usually another entry's. It can also be this driver's own, if it is held under an ID that the
inventory no longer has. `devlet.model.device` has the rule, and `devlet.core.holds` shares the facts between drivers.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from devlet.core.holds import Hold, HoldSummaries
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.model.device import Device, is_exclusive


class BlockingHold(NamedTuple):
    """A holder of a device's hardware."""

    driver: str | None
    """None for this driver."""
    hold: Hold

    def __str__(self) -> str:
        through = f" of {self.driver}" if self.driver else ""
        verb = "reserved for" if self.hold.waiting else "held by"
        return f"its hardware is {verb} {self.hold.holder}, as device {self.hold.device}{through}"


class HardwareOwnership:
    def __init__(
        self, inventory: Inventory, ledger: Ledger, reserved: Mapping[str, Record], node: HoldSummaries | None
    ) -> None:
        """Without `node`, the driver is the only one."""
        self._inventory = inventory
        self._ledger = ledger
        self._reserved = reserved
        self.node = node
        self._granted: set[str] = set()
        """The records that this agent has let have their devices, whether or not their prepare has begun."""

    def _found(self, record: Record, id: str) -> Device | None:
        """The device as discovery last saw it, whether or not it is on offer."""
        snapshot = self._inventory.for_allocation(record.id) or self._inventory.snapshot
        return snapshot.devices.get(id) or snapshot.displaced.get(id)

    def _holds(self, records: Iterable[Record], *, waiting: bool = False) -> Iterator[Hold]:
        for record in records:
            for id in record.shares:
                # A held device that is not found, or is faulty and unnamed, keeps the names that it was given out with.
                recorded = next((device for device in record.devices if device.id == id), None)
                found = self._found(record, id)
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
                        active=record.releasing or record.begun_boot == self._ledger.boot or record.id in self._granted,
                    )

    def _quarantines(self, inherited: Sequence[Hold]) -> Iterator[Hold]:
        """A device in quarantine may still have its last holder's data, whichever entry would offer it next."""
        for id in self._ledger.quarantined:
            # Before the first discovery, and while the device is absent, only the last summary has its names.
            known = [self._inventory.snapshot.devices.get(id), *(hold for hold in inherited if hold.device == id)]
            if names := next((tuple(each.occupies) for each in known if each and each.occupies), None):
                yield Hold(device=id, occupies=names, exclusive=True, holder="a quarantine", needs_release=True)

    def publish(self, new: Sequence[Record] = ()) -> None:
        """Tell the other drivers what is held, with the `new` records that are about to be. Raises `LedgerError`."""
        if self.node:
            self._granted = {*(self._granted & self._ledger.records.keys()), *(record.id for record in new)}
            held = self._holds([*self._ledger.records.values(), *new])
            waiting = self._holds(self._reserved.values(), waiting=True)
            # Until the holders of a lost ledger have been adopted, the last summary is all that is known of them.
            unadopted = self.node.inherited if self._ledger.lost else ()
            self.node.write([*held, *waiting, *self._quarantines(self.node.inherited), *unadopted])

    @contextlib.contextmanager
    def granting(self, on_change: Callable[[], None]) -> Iterator[None]:
        """Inside this block `blocking_holds` is up to date, and no other driver on the node can grant anything."""
        changed = False
        try:
            with self.node.locked() if self.node else contextlib.nullcontext():
                changed = bool(self.node and self.node.read())
                yield
        finally:
            if changed:
                on_change()

    def blocking_holds(self, counts: Callable[[Hold], bool] = lambda _: True) -> dict[str, BlockingHold]:
        """By device id, a holder that excludes the device, of the holds that count."""
        snapshot = self._inventory.snapshot
        if not snapshot.names_hardware:
            return {}
        others = self.node.others if self.node else {}
        candidates = [BlockingHold(driver, hold) for driver, holds in others.items() for hold in holds]
        # The inventory has settled overlaps among the devices that it offers.
        renamed = (r for r in self._ledger.records.values() if not r.shares.keys() <= snapshot.devices.keys())
        for record in renamed:
            own = (hold for hold in self._holds([record]) if hold.device not in snapshot.devices)
            candidates += [BlockingHold(None, hold) for hold in own if self._found(record, hold.device)]
        rivals: dict[str, BlockingHold] = {}
        for rival in sorted(candidates, key=lambda rival: rival.hold.waiting):
            if counts(rival.hold):
                for device in snapshot.hardware.overlapping(rival.hold.occupies):
                    if rival.hold.exclusive or is_exclusive(device):
                        rivals.setdefault(device.id, rival)
        return rivals
