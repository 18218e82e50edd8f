"""Creates the instance of a driver's class, and connects it to the agent.

A driver's author writes a subclass of `Driver`. This module gives the instance what its entry in the config says, and
carries out what the instance asks of the agent: its calls such as `changed()`, and the paths that it wants watched.
"""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from devlet.agent.host import NodeHost
from devlet.agent.per_driver.core_objects import Core
from devlet.config.entry import Entry
from devlet.core.inventory import Inventory
from devlet.kube.access import Access
from devlet.kube.objects import DriverKube
from devlet.model.allocation import Allocation
from devlet.model.checks import as_text
from devlet.model.driver import HOOKS, Driver
from devlet.model.errors import ConfigError
from devlet.platform.folders import FolderEvents
from devlet.platform.root import HostRoot
from devlet.platform.tasks import from_any_thread, in_thread
from devlet.platform.uevents import uevents

log = logging.getLogger(__name__)


def make_driver(entry: Entry, host: NodeHost, access: Access | None = None) -> Driver[Any]:
    driver = entry.driver()
    # A driver's hooks are read from its class, so the agent would never call one that only the instance has.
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


class AgentLink:
    """Implements `Driver.changed`, `Driver.allocations` and `Driver.quarantine`. Any thread may call these."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._loop = asyncio.get_running_loop()

    def changed(self) -> None:
        from_any_thread(self._loop, self._core.inventory.stale.notify)
        from_any_thread(self._loop, self._core.lifecycle.retry_now)

    def allocations(self) -> Sequence[Allocation[Any]]:
        records = list(self._core.ledger.records.values())  # a copy, since the event loop may change the dict
        return [self._core.runner.allocation(r) for r in records if not (r.releasing or r.dra.admin)]

    def quarantine(self, device_id: str, reason: str) -> None:
        device_id, reason = as_text(device_id), as_text(reason)
        log.warning("device %s is quarantined: %s", device_id, reason)
        written = self._core.ledger.quarantine(device_id, reason)
        from_any_thread(self._loop, self._core.usage.changed.notify)
        written.result()


async def watch_hardware(driver: Driver[Any], inventory: Inventory, root: HostRoot, folders: FolderEvents) -> None:
    """Have `discover` run again after each change in the driver's watched folders and subsystems.

    They may be properties that depend on the settings or on what is plugged in, so they are read after each run.
    """

    def wanted() -> tuple[frozenset[Path], frozenset[Path], frozenset[str]]:
        paths, contents = (frozenset(map(root.path, each)) for each in (driver.watch_paths, driver.watch_contents))
        return paths, contents, frozenset(driver.watch_subsystems)

    with (
        folders.subscribe((), lambda _: inventory.stale.notify()) as watch,
        folders.subscribe((), lambda _: inventory.stale.notify(), writes=True) as writes,
    ):
        paths, contents, subsystems = await in_thread(wanted)
        while True:
            listening_to = subsystems
            with uevents(listening_to, inventory.stale.notify):
                has_new_watch = bool(listening_to)
                while subsystems == listening_to:
                    runs = inventory.ran.count
                    has_new_watch = has_new_watch or not (paths <= watch.folders and contents <= writes.folders)
                    watch.follow(paths)
                    writes.follow(contents)
                    # Hardware may have changed between the last `discover` and the start of the new watch.
                    if has_new_watch and inventory.begun:
                        inventory.stale.notify()
                    has_new_watch = False
                    await inventory.ran.wait(runs)
                    paths, contents, subsystems = await in_thread(wanted)
