"""Decides which devices have had a fault for long enough that their pods are evicted.

Only a fault counts: one that the driver reports, or a held device that `discover` has stopped finding. A device that is
cordoned, quarantined or withheld still works for its holders. These rules keep healthy pods from being evicted:

- When the driver's `evict_after_seconds` have passed, a new run of `discover` must succeed and still show the fault.
- A fault that is there when the agent starts gets a longer wait, as the driver may not have found everything yet.
- The timers are kept in memory only, because nothing says how the device fared while no agent ran.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.core.timing import Timing
from devlet.core.usage import MISSING, DeviceUsage
from devlet.model.device import Device


class EvictionTimers:
    def __init__(
        self, seconds: float | None, usage: DeviceUsage, ledger: Ledger, inventory: Inventory, timing: Timing
    ) -> None:
        self.seconds = seconds
        self._usage = usage
        self._ledger = ledger
        self._inventory = inventory
        self._timing = timing
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._confirming_run: dict[str, int] = {}
        """For each device whose time is up, the number of the first run of `discover` that can confirm its fault."""
        self.due: frozenset[str] = frozenset()
        """The ids of the devices whose pods are to be evicted."""

    def faults_of(self, record: Record) -> list[Device]:
        """The record's faulty devices. One whose resource has left the config is not found, but may still work."""
        served = self._inventory.for_allocation(record.id).fixed_resources
        return [
            device
            for device in self._usage.as_discovered(record)
            if device.fault and not (device.fault == MISSING and served and device.resource not in served)
        ]

    def _faulty(self) -> list[Device]:
        if self.seconds is None:
            return []
        held = (device for record in self._ledger.records.values() for device in self.faults_of(record))
        return [*(device for device in self._inventory.snapshot.devices.values() if device.fault), *held]

    def _time_is_up(self, id: str) -> None:
        self._confirming_run[id] = self._inventory.begun + 1
        self._inventory.stale.notify()

    def _update(self, at_least: float = 0) -> None:
        faulty = {device.id for device in self._faulty()}
        for id in self._timers.keys() - faulty:
            self._timers.pop(id).cancel()
            self._confirming_run.pop(id, None)
        for id in faulty - self._timers.keys():
            seconds = max(self.seconds or 0, at_least)
            self._timers[id] = asyncio.get_running_loop().call_later(seconds, self._time_is_up, id)
        confirmed = {id for id, run in self._confirming_run.items() if self._inventory.ran.count >= run}
        self.due = (self.due | confirmed) & faulty

    def resume(self, was_due: Callable[[Device], bool]) -> None:
        """Skip the wait for the faulty devices that an earlier agent had found due."""
        self.due |= {device.id for device in self._faulty() if was_due(device)}

    @contextlib.contextmanager
    def running(self, on_change: Callable[[], object]) -> Iterator[None]:
        """Keep `due` up to date inside this block. Enter it once `discover` has succeeded."""

        def after_discover() -> None:
            before = self.due
            if not self._inventory.error:
                self._update()
            if self.due != before:
                on_change()

        self._update(at_least=self._timing.evict_after_start)
        try:
            with self._inventory.ran.calling(after_discover):
                yield
        finally:
            while self._timers:
                self._timers.popitem()[1].cancel()
            self._confirming_run.clear()
