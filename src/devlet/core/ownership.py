"""Which of a driver's devices cannot be granted because their hardware is held as some other device.

That other device is usually another entry's. It can also be this driver's own, if it is held under an ID that the
inventory no longer has. `devlet.model.overlap` has the rule, and `devlet.core.holds` shares the facts between drivers.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from devlet.core.holds import Hold, NodeHolds
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.model.device import Device
from devlet.model.overlap import is_exclusive


class Rival(NamedTuple):
    """A holder of a device's hardware."""

    driver: str | None
    """None for this driver."""
    hold: Hold

    def __str__(self) -> str:
        through = f" of {self.driver}" if self.driver else ""
        verb = "reserved for" if self.hold.waiting else "held by"
        return f"its hardware is {verb} {self.hold.holder}, as device {self.hold.device}{through}"


class Ownership:
    def __init__(
        self, inventory: Inventory, ledger: Ledger, reserved: Mapping[str, Record], node: NodeHolds | None
    ) -> None:
        """Without `node`, the driver is the only one."""
        self._inventory = inventory
        self._ledger = ledger
        self._reserved = reserved
        self.node = node

    def _found(self, record: Record, id: str) -> Device | None:
        """The device as discovery last saw it, whether or not it is on offer."""
        snapshot = self._inventory.for_allocation(record.id) or self._inventory.snapshot
        return snapshot.devices.get(id) or snapshot.displaced.get(id)

    def _holds(self, records: Iterable[Record], *, waiting: bool = False) -> Iterator[Hold]:
        for record in records:
            for id in record.shares:
                # A held device that is not found keeps its last names: its prepare may have hidden it.
                recorded = next((device for device in record.devices if device.id == id), None)
                device = self._found(record, id) or recorded
                if device and device.occupies:
                    yield Hold(
                        device=id,
                        occupies=tuple(device.occupies),
                        exclusive=is_exclusive(device) or bool(recorded and is_exclusive(recorded)),
                        holder=record.holder,
                        pod_uids=record.pod_uids,
                        needs_release=self._ledger.leaves_state and not waiting,
                        waiting=waiting,
                    )

    def _quarantines(self) -> Iterator[Hold]:
        """A device in quarantine may still have its last holder's data, whichever entry would offer it next."""
        for id in self._ledger.quarantined:
            if (device := self._inventory.snapshot.devices.get(id)) and device.occupies:
                names = tuple(device.occupies)
                yield Hold(device=id, occupies=names, exclusive=True, holder="a quarantine", needs_release=True)

    def publish(self, new: Iterable[Record] = ()) -> None:
        """Tell the other drivers what is held, with the `new` records that are about to be. Raises `LedgerError`."""
        if self.node:
            held = self._holds([*self._ledger.records.values(), *new])
            self.node.write([*held, *self._holds(self._reserved.values(), waiting=True), *self._quarantines()])

    @contextlib.contextmanager
    def granting(self, on_change: Callable[[], None]) -> Iterator[None]:
        """Inside this block `rivals` is up to date, and no other driver on the node can grant anything."""
        changed = False
        try:
            with self.node.locked() if self.node else contextlib.nullcontext():
                changed = bool(self.node and self.node.read())
                yield
        finally:
            if changed:
                on_change()

    def rivals(self, *, with_waiting: bool = True) -> dict[str, Rival]:
        """By device id, a holder that excludes the device."""
        snapshot = self._inventory.snapshot
        if not snapshot.names_hardware:
            return {}
        others = self.node.others if self.node else {}
        candidates = [Rival(driver, hold) for driver, holds in others.items() for hold in holds]
        # The inventory has settled overlaps among the devices that it offers.
        renamed = (r for r in self._ledger.records.values() if not r.shares.keys() <= snapshot.devices.keys())
        for record in renamed:
            own = (hold for hold in self._holds([record]) if hold.device not in snapshot.devices)
            candidates += [Rival(None, hold) for hold in own if self._found(record, hold.device)]
        rivals: dict[str, Rival] = {}
        for rival in sorted(candidates, key=lambda rival: rival.hold.waiting):
            if with_waiting or not rival.hold.waiting:
                for device in snapshot.hardware.overlapping(rival.hold.occupies):
                    if rival.hold.exclusive or is_exclusive(device):
                        rivals.setdefault(device.id, rival)
        return rivals
