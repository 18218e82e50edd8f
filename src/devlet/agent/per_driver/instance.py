"""Making a driver's object, and its way back to the agent."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from devlet.agent.host import NodeHost
from devlet.config.entry import Entry
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import Lifecycle
from devlet.core.preparing import PrepareRunner
from devlet.core.usage import DeviceUsage
from devlet.kube.access import Access
from devlet.kube.objects import DriverKube
from devlet.model.allocation import Allocation
from devlet.model.driver import HOOKS, Driver
from devlet.model.errors import ConfigError
from devlet.platform.tasks import from_any_thread

log = logging.getLogger(__name__)


def make_driver(entry: Entry, host: NodeHost, access: Access | None = None) -> Driver[Any]:
    driver = entry.driver()
    for name in HOOKS:
        if name not in entry.traits.hooks and callable(vars(driver).get(name)):
            raise ConfigError(
                f"{entry.driver.__name__}.__init__ assigns the hook {name}; define it in the class instead"
            )
    driver.name, driver.settings, driver.host = entry.name, entry.settings, host
    for name, value in entry.attributes.items():
        setattr(driver, name, value)
    if access and access.has_credentials:
        driver.kube = DriverKube(access, manager=entry.name)
    return driver


class Link:
    def __init__(
        self, lifecycle: Lifecycle, usage: DeviceUsage, ledger: Ledger, inventory: Inventory, runner: PrepareRunner
    ) -> None:
        self._lifecycle = lifecycle
        self._usage = usage
        self._ledger = ledger
        self._inventory = inventory
        self._runner = runner
        self._loop = asyncio.get_running_loop()

    def changed(self) -> None:
        from_any_thread(self._loop, self._inventory.stale.notify)
        from_any_thread(self._loop, self._lifecycle.retry_now)

    def allocations(self) -> Sequence[Allocation[Any]]:
        records = list(self._ledger.records.values())
        return [self._runner.allocation(r) for r in records if not (r.releasing or r.dra.admin)]

    def quarantine(self, device_id: str, reason: str) -> None:
        log.warning("device %s is quarantined: %s", device_id, reason)
        written = self._ledger.quarantine(device_id, str(reason))
        from_any_thread(self._loop, self._usage.changed.notify)
        written.result()
