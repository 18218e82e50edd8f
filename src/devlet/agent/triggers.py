"""What makes `discover` run again: the folders and subsystems that the driver names."""

from pathlib import Path
from typing import Any

from devlet.core.inventory import Inventory
from devlet.model.driver import Driver
from devlet.platform.folders import FolderEvents
from devlet.platform.root import HostRoot
from devlet.platform.tasks import in_thread
from devlet.platform.uevents import uevents


async def follow_hardware(driver: Driver[Any], inventory: Inventory, root: HostRoot, folders: FolderEvents) -> None:
    """Both may be properties that depend on the settings or on what is plugged in, so they are read after each run."""

    def wanted() -> tuple[frozenset[Path], frozenset[str]]:
        return frozenset(map(root.path, driver.watch_paths)), frozenset(driver.watch_subsystems)

    with folders.subscribe((), lambda _: inventory.stale.notify()) as watch:
        paths, subsystems = await in_thread(wanted)
        while True:
            listening = subsystems
            with uevents(listening, inventory.stale.notify):
                news = bool(listening)
                while subsystems == listening:
                    seen = inventory.ran.count
                    news = news or not paths <= watch.folders
                    watch.follow(paths)
                    if news and inventory.begun:  # something may have changed there before the watch began
                        inventory.stale.notify()
                    news = False
                    await inventory.ran.wait(seen)
                    paths, subsystems = await in_thread(wanted)
