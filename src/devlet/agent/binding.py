"""Making a driver's object, and its way back to the agent."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from devlet.agent.host import NodeHost
from devlet.config.entry import Entry
from devlet.core.lifecycle import Lifecycle
from devlet.kube.access import Access
from devlet.kube.objects import DriverKube
from devlet.model.allocation import Allocation
from devlet.model.driver import Driver
from devlet.platform.tasks import from_any_thread

log = logging.getLogger(__name__)


def make_driver(entry: Entry, host: NodeHost, access: Access | None = None) -> Driver[Any]:
    driver = entry.driver()
    driver.name, driver.settings, driver.host = entry.name, entry.settings, host
    for name, value in entry.attributes.items():
        setattr(driver, name, value)
    if access and access.has_credentials:
        driver.kube = DriverKube(access, manager=entry.name)
    return driver


class Link:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._loop = asyncio.get_running_loop()

    def changed(self) -> None:
        from_any_thread(self._loop, self._lifecycle.inventory.stale.notify)
        from_any_thread(self._loop, self._lifecycle.retry_now)

    def allocations(self) -> Sequence[Allocation[Any]]:
        records = list(self._lifecycle.ledger.records.values())
        return [self._lifecycle.attempts.allocation(r) for r in records if not (r.releasing or r.admin)]

    def quarantine(self, device_id: str, reason: str) -> None:
        log.warning("device %s is quarantined: %s", device_id, reason)
        written = self._lifecycle.ledger.quarantine(device_id, str(reason))
        from_any_thread(self._loop, self._lifecycle.changed.notify)
        written.result()
