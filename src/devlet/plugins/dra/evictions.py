"""Which devices have been faulty for long enough that their holders are evicted."""

import time
from collections.abc import Collection, Iterable
from typing import Any

from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.usage import DeviceUsage
from devlet.kube.api import Object
from devlet.model.device import Device
from devlet.model.driver import Driver
from devlet.plugins.dra.slots import single_name, slot_names
from devlet.plugins.dra.stock import lost_devices


class Evictions:
    def __init__(self, usage: DeviceUsage, ledger: Ledger, inventory: Inventory, driver: Driver[Any]) -> None:
        self._usage = usage
        self._ledger = ledger
        self._inventory = inventory
        self._driver = driver
        self._due_at: dict[str, float] = {}

    @property
    def wanted(self) -> bool:
        return self._driver.evict_after_seconds is not None

    def _faulty(self) -> list[Device]:
        found = self._inventory.snapshot.devices.values()
        return [*(device for device in found if device.fault), *lost_devices(self._usage, self._ledger)]

    def update(self) -> None:
        """Call this at every change of the inventory, so that two short faults never count as one long one."""
        due_at = time.monotonic() + (self._driver.evict_after_seconds or 0)
        faulty = self._faulty() if self.wanted else []
        self._due_at = {device.id: self._due_at.get(device.id, due_at) for device in faulty}

    def resume(self, published: Iterable[Object]) -> None:
        """To lift an eviction at a restart would stop the clocks of the pods that tolerate it for a while."""
        names = {each["name"] for each in published for t in each.get("taints") or () if t["effect"] == "NoExecute"}
        for device in self._faulty() if names and self.wanted else ():
            if any(name in names for name in (single_name(device), *slot_names(device))):
                self._due_at[device.id] = 0

    def due(self) -> frozenset[str]:
        now = time.monotonic()
        return frozenset(id for id, at in self._due_at.items() if at <= now)

    def next_at(self, done: Collection[str]) -> float:
        return min((at for id, at in self._due_at.items() if id not in done), default=float("inf"))
