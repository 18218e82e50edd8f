"""Loads each maker's code when the node has its hardware, and keeps one maker's failure from hiding the others' GPUs.

Each maker's `discover` runs on a thread of its own. If it raises or does not return in time, the GPUs that it last
found get a fault. A thread cannot be cancelled, so no second one is started for that maker until the first has ended.
"""

import contextvars
import importlib
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from devlet.drivers.gpu.maker import IDLE_RESCAN_SECONDS, PCI_VENDORS, Gpu, LeftOut, Maker, Vendor
from devlet.hardware.gpus import GpuFunctions
from devlet.model.device import Skipped
from devlet.model.driver import Driver
from devlet.model.errors import explain
from devlet.platform.tasks import unexpected

log = logging.getLogger(__name__)

_CLASSES: dict[Vendor, tuple[str, str]] = {
    "nvidia": ("nvidia.maker", "Nvidia"),
    "amd": ("amd", "Amd"),
    "intel": ("intel", "Intel"),
}
# These show a maker's driver where sysfs shows no PCI function for it, as in a sandbox.
_DRIVER_PATHS: dict[Vendor, tuple[str, ...]] = {
    "nvidia": ("/proc/driver/nvidia", "/dev/nvidiactl"),
    "amd": ("/sys/class/kfd",),
    "intel": ("/sys/class/accel", "/sys/class/drm"),
}


class _Search:
    """One call of a maker's `discover`."""

    def __init__(self, discover: Callable[[], Iterable[Gpu | Skipped]], when_late: Callable[[], None]) -> None:
        self.found: list[Gpu | Skipped] = []
        self.error: Exception | None = None
        self.is_late = False
        self.is_stale = False
        """True if the agent has asked again meanwhile, so the hardware may have changed since this call began."""
        self.done = threading.Event()

        def run() -> None:
            try:
                for each in discover():
                    self.found.append(each)
            except Exception as error:
                self.error = error
            finally:
                self.done.set()
                if self.is_late:
                    when_late()

        threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()


class Makers:
    def __init__(self, driver: Driver[Any]) -> None:
        self._driver = driver
        self._functions = GpuFunctions(driver.host)
        self._loading = {vendor: threading.Lock() for vendor in _CLASSES}
        self._publishing = threading.Lock()
        self._searches: dict[Vendor, _Search] = {}
        self._last_found: dict[Vendor, list[Gpu]] = {}
        self._problems: dict[Vendor, str] = {}
        self._troubled: set[Vendor] = set()
        self.loaded: dict[Vendor, Maker] = {}

    @property
    def rescan_seconds(self) -> float:
        """No event marks the end of some errors, such as those that sysfs gives while a GPU resets."""
        usual = min((maker.rescan_seconds for maker in self.loaded.values()), default=IDLE_RESCAN_SECONDS)
        return min(usual, Maker.rescan_seconds) if self._troubled else usual

    def get(self, vendor: Vendor) -> Maker:
        with self._loading[vendor]:
            if vendor not in self.loaded:
                module, name = _CLASSES[vendor]
                maker = getattr(importlib.import_module(f"{__package__}.{module}"), name)(self._driver)
                with self._publishing:  # Other threads may be looping over the old dict.
                    self.loaded = {**self.loaded, vendor: maker}
            return self.loaded[vendor]

    def _is_present(self, vendor: Vendor) -> bool:
        """A card that is bound to a VFIO driver is meant for a virtual machine, and needs none of its maker's code."""
        return (
            vendor in self.loaded
            or any(self._driver.host.path(path).exists() for path in _DRIVER_PATHS[vendor])
            or any("vfio" not in (each.driver or "") for each in self._functions.of(PCI_VENDORS[vendor]))
        )

    def _begin(self, vendor: Vendor) -> _Search:
        return _Search(lambda: self.get(vendor).discover(), self._driver.changed)

    def discover(self, vendors: Collection[Vendor], seconds: float) -> Iterator[Gpu | Skipped]:
        deadline = time.monotonic() + seconds
        for vendor in vendors:
            if vendor not in self._searches and self._is_present(vendor):
                self._searches[vendor] = self._begin(vendor)
        for vendor, search in list(self._searches.items()):
            if search.is_late:
                search.is_stale |= not search.done.is_set()
            else:
                search.is_late = not search.done.wait(deadline - time.monotonic())
            if search.done.is_set():
                del self._searches[vendor]
                if search.is_stale:
                    self._driver.changed()
                problem = f"its GPUs cannot be listed: {explain(search.error)}" if search.error else None
            else:
                problem = f"its driver has not answered within {seconds:g} s; look for its errors in dmesg"
            if problem and problem != self._problems.get(vendor):
                log.warning("%s: %s", vendor, problem, exc_info=search.error and unexpected(search.error))
            self._problems[vendor] = problem or ""
            yield from self._outcome(vendor, list(search.found), problem)

    def _outcome(self, vendor: Vendor, found: list[Gpu | Skipped], problem: str | None) -> list[Gpu | Skipped]:
        if problem:
            seen = {each.id for each in found if isinstance(each, Gpu)}
            unseen = (gpu for gpu in self._last_found.get(vendor, ()) if gpu.id not in seen)
            found += [*(replace(gpu, fault=f"{vendor}: {problem}") for gpu in unseen), Skipped(vendor, problem)]
        self._last_found[vendor] = [each for each in found if isinstance(each, Gpu)]
        self._troubled.discard(vendor)
        if any(each.fault if isinstance(each, Gpu) else not isinstance(each, LeftOut) for each in found):
            self._troubled.add(vendor)
        return found
