"""NVIDIA's GPUs, for the `gpu` driver.

XIDs can be received only while NVML is initialised, and that keeps the kernel module and every GPU in use. So NVML
stays initialised while a pod holds a GPU, and for a short time after the start. On a node whose GPUs are all free it is
shut down, which lets an operator upgrade the driver or reset a GPU. It is then asked only when /proc shows a change,
while there is a problem, before a prepare, and every few minutes.
"""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pynvml

from devlet import hardware
from devlet.drivers.gpu.maker import Gpu, LeftOut, Maker, Readings, vendor_of
from devlet.drivers.gpu.nvidia import discovery, library, links, readings
from devlet.drivers.gpu.nvidia.container import ContainerEdits
from devlet.drivers.gpu.nvidia.driver_root import find_driver_root, module_version
from devlet.drivers.gpu.nvidia.health import APPLICATION_XIDS, Health, recovery_action
from devlet.drivers.gpu.nvidia.library import NvmlFailure
from devlet.drivers.gpu.nvidia.mig import Mig
from devlet.drivers.gpu.nvidia.watch import Watch
from devlet.model.allocation import Allocation
from devlet.model.device import Device, Skipped
from devlet.model.driver import Driver
from devlet.model.edits import Edits, combine
from devlet.model.errors import Failure, NotYet, Rejected
from devlet.platform.files import names_in

# How long NVML stays initialised after the start or a prepare, and how often it is then checked that a GPU is held.
LINGER_SECONDS = 60.0
# Initialising NVML can take a second for each GPU, so free GPUs are not asked at every rescan.
IDLE_LOOK_SECONDS = 300.0
# A watch that receives no XIDs is replaced at this age. A lost GPU can spoil the event set that it is in.
_BROKEN_WATCH_SECONDS = 20
_PROC = "/proc/driver/nvidia"


@dataclass(frozen=True)
class _Known:
    """What a GPU said when it last answered."""

    whole: Gpu
    links: links.Links
    offered: Sequence[Gpu | Skipped] = ()
    unwatched: str | None = None
    """Why its XIDs are not received."""


def _identity(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return (found := path.stat()).st_dev, found.st_ino
    return None


class Nvidia(Maker):
    def __init__(self, driver: Driver[Any]) -> None:
        super().__init__(driver)
        self._library = library.Library(self._find_library)
        self._containers = ContainerEdits(driver)
        self._mig = Mig(driver, self._library.opened)
        self._health = Health(driver.host, read_only=not driver.has_agent)
        self._lock = threading.Lock()
        self._file: tuple[Path, tuple[int, int] | None] | None = None
        self._watch: Watch | None = None
        self._is_looking = self._is_stopped = False
        self._needed_until = time.monotonic() + LINGER_SECONDS
        self._next_look = -math.inf
        self._bindings: tuple[str | None, dict[str, str | None]] | None = None
        self._bound: Sequence[hardware.PciDevice] = ()
        """The listed GPUs that had a kernel driver when `_bindings` was read."""
        self._layout: object = None
        self._known: dict[str, _Known] = {}
        self._described: set[str] = set()
        """The GPUs whose fixed facts have been read since NVML was initialised."""
        self._errors: dict[str, str] = {}
        """By PCI address, why a GPU could not be read at the last look."""
        self._driver_problems: list[Skipped] = []

    def discover(self) -> Iterable[Gpu | Skipped]:
        with self._lock:
            self._health.reload()
            self._notice_changes()
            if self._has_problem() or self._is_watching() or self._is_held() or time.monotonic() > self._next_look:
                self._look()
            # A fault announces itself with an event, but a recovery does not.
            self.rescan_seconds = 30 if self._has_problem() else 60
            return list(self._found())

    def prepare(self, allocation: Allocation[Any], devices: Sequence[Device]) -> Edits:
        self._needed_until = time.monotonic() + LINGER_SECONDS
        if not self._is_watching() or not self._known:
            with self._lock:
                self._notice_changes()
                self._look()
            self.driver.changed()
        # A claim can tolerate a fault, so only one that came after the device was chosen refuses the pod.
        for device in (each for each in devices if not each.fault):
            if fault := self._health.fault(device.data["address"]):
                raise Rejected(f"{device.id}: {fault}")
            if error := self._errors.get(device.data["address"]):
                raise NotYet(f"{device.id}: {error}")
            if not self._known and (problems := self._driver_problems):
                raise NotYet(f"{device.id}: {problems[0].reason}")
        found = [each for each in self._found() if isinstance(each, Gpu)]
        common = self._containers.common(allocation, [device.id for device in devices], found)
        return combine([common, self._mig.prepare(devices)])

    def release(self, allocation: Allocation[Any], devices: Sequence[Device]) -> None:
        self._mig.release(allocation, devices)
        if any("parent" in device.data for device in devices):
            self._next_look = -math.inf
            self.driver.changed()

    def closeness(self, one: Device, other: Device) -> int:
        first, second = (self._known.get(device.data["address"]) for device in (one, other))
        return links.closeness(first.links, second.links) if first and second else 0

    def whole_gpu(self, device: Device) -> tuple[str, str]:
        return device.data.get("parent", device.id), device.data["address"]

    def readings(self, address: str) -> Readings:
        """A scrape never initialises NVML. A call that hangs would keep it open, so a failing GPU is not asked."""
        if not self._is_watching() or address in self._errors or self._is_unbinding():
            return Readings()
        with library.if_open() as is_open:
            return readings.read(address) if is_open else Readings()

    def stop(self) -> None:
        self._is_stopped = True
        if self._watch:
            self._watch.stop()

    def _find_library(self) -> Path:
        if not (file := self._file):
            host = self.driver.host
            path = host.path(find_driver_root(host, self.driver.settings.nvidia.driver_root).nvml)
            file = self._file = path, _identity(path)
        return file[0]

    def _has_problem(self) -> bool:
        return bool(self._errors or self._driver_problems or any(map(self._health.fault, self._known)))

    def _is_watching(self) -> bool:
        return self._watch is not None and not self._watch.is_ending

    def _is_held(self) -> bool:
        return any(vendor_of(device) == "nvidia" for each in self.driver.allocations for device in each.devices)

    def _is_needed(self) -> bool:
        is_needed = self._is_looking or time.monotonic() <= self._needed_until
        if not is_needed and (is_needed := self._is_held()):
            self._needed_until = time.monotonic() + LINGER_SECONDS
        return is_needed and not self._is_stopped

    def _saw_xid(self, address: str, xid: int) -> None:
        self._health.saw_xid(address, xid)
        if xid not in APPLICATION_XIDS:  # A pod can cause thousands of these, and must not keep the agent busy.
            self._next_look = -math.inf
            self.driver.changed()

    def _kernel_driver(self, address: str) -> str | None:
        """Empty if the function has no driver, and None if sysfs has no such function."""
        function = hardware.pci_device(self.driver.host, address)
        return (function.driver or "") if function else None

    def _listed(self) -> list[str]:
        return sorted(names_in(self.driver.host.path(f"{_PROC}/gpus")))

    def _is_unbinding(self) -> bool:
        """An unbind waits for as long as NVML has the GPU open, and its uevent comes only afterwards.

        The one sign is that the kernel has removed the GPU's `driver` link. See __device_release_driver in Linux's
        drivers/base/dd.c, and nv_pci_remove_helper in kernel-open/nvidia/nv-pci.c of NVIDIA's open kernel modules.
        """
        return any(function.driver is None for function in self._bound)

    def _notice_changes(self) -> None:
        """Look at the files that change with the driver, its GPUs and their MIG devices. This does not use NVML."""
        host = self.driver.host
        bindings = module_version(host), {address: self._kernel_driver(address) for address in self._listed()}
        self._bound = [
            each for address, name in bindings[1].items() if name and (each := hardware.pci_device(host, address))
        ]
        was_replaced = self._file is not None and _identity(self._file[0]) != self._file[1]
        if was_replaced or self._bindings not in (None, bindings):
            self._next_look = -math.inf
            library.reinitialise()
            if self._watch:
                self._watch.stop()
                # An unbind removes the link in sysfs, and then checks twice a second whether the GPU is still open.
                if self._watch.join() and "" in bindings[1].values():
                    time.sleep(library.YIELD_SECONDS)
        layout = sorted(host.path(f"{_PROC}/capabilities").glob("gpu*/mig/gi*/ci*")), names_in(host.path("/dev/dri"))
        if layout != self._layout:
            self._next_look, self._described = -math.inf, set()
        self._bindings, self._layout = bindings, layout

    def _open(self) -> Watch:
        """The watch that keeps NVML initialised. One that hangs is not replaced, so that no threads pile up."""
        watch = self._watch
        if watch and watch.problem and time.monotonic() > watch.began + _BROKEN_WATCH_SECONDS and self._known:
            watch.stop()
        if watch is None or (watch.is_ending and watch.join()):
            self._file, self._described = None, set()
            watch = Watch(
                self._library,
                is_needed=self._is_needed,
                is_in_the_way=self._is_unbinding,
                saw_xid=self._saw_xid,
                changed=self.driver.changed,
            )
            self._watch = watch
        watch.wait_until_open()
        return watch

    def _look(self) -> None:
        """Ask NVML about every GPU. All are asked at once, so that one that hangs delays the others only once."""
        self._is_looking, self._next_look = True, time.monotonic() + IDLE_LOOK_SECONDS
        try:
            watch = self._open()
            addresses, problems = self._addresses()
            calls = {each: self._library.start(each, functools.partial(self._read, each, watch)) for each in addresses}
            errors = {address: error for address, call in calls.items() if (error := self._take(address, call))}
        except Failure as error:
            errors, problems = dict.fromkeys(self._known, str(error)), [Skipped("nvidia", str(error))]
        finally:
            self._is_looking = False
        self._errors, self._driver_problems = errors, problems

    def _addresses(self) -> tuple[list[str], list[Skipped]]:
        """NVML cannot tell the address of a GPU that is lost or hangs, so it is asked only for what /proc lacks."""
        addresses, failed = {*self._known, *self._listed()}, []
        count = self._library.call(library.DRIVER, pynvml.nvmlDeviceGetCount)
        if count > len(addresses):
            names = {f"NVIDIA GPU {index}": functools.partial(discovery.address_at, index) for index in range(count)}
            for name, call in {name: self._library.start(name, work) for name, work in names.items()}.items():
                try:
                    addresses.add(call.result())
                except NvmlFailure as error:
                    failed.append(Skipped(name, str(error)))
        return sorted(addresses), failed

    def _read(self, address: str, watch: Watch) -> tuple[_Known, int | None]:
        """It runs on a thread that may be given up on, so it returns what it finds, and the GPU's recovery action."""
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(address)
        unwatched = None
        try:
            watch.add(handle, address)
        except pynvml.NVMLError as error:
            unwatched = str(library.explained(error))
        if not (known := self._known.get(address)) or address not in self._described:
            whole = discovery.describe(handle, address)
            whole = replace(whole, edits=self._containers.gpu(whole.data["minor"], address))
            known = _Known(whole, links.read_links(self.driver.host, handle, address))
        action = recovery_action(handle)
        if action is None:  # Only a call that reaches the hardware shows that a GPU is lost.
            library.optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
        return replace(known, offered=self._offered(handle, known.whole), unwatched=unwatched), action

    def _offered(self, handle: object, whole: Gpu) -> Sequence[Gpu | Skipped]:
        if whole.model.removeprefix("NVIDIA ") == "DGX Display":
            return [LeftOut(whole.id, "it is the display adapter of a DGX Station, and is not meant for computing")]
        return self._mig.devices_of(handle, whole)

    def _take(self, address: str, call: library.Call[tuple[_Known, int | None]]) -> str | None:
        """Record the outcome of `_read`, and return its error."""
        try:
            known, action = call.result()
        except NvmlFailure as error:
            if error.code != pynvml.NVML_ERROR_NOT_FOUND:
                self._health.saw_error(address, error.code)
                return str(error)
            if self._kernel_driver(address) in (None, "nvidia"):
                return "NVIDIA's driver does not list the GPU; look for NVRM in the kernel's log"
            self._known = {each: known for each, known in self._known.items() if each != address}
            return None
        except (Failure, OSError, ValueError) as error:
            return str(error)
        self._known = {**self._known, address: known}  # Other threads may be looping over the old dict.
        self._described.add(address)
        self._health.saw_answer(address, action)
        return None

    def _found(self) -> Iterator[Gpu | Skipped]:
        known, errors = self._known, self._errors
        for address in sorted({*known, *errors}):
            fault = self._health.fault(address) or errors.get(address)
            if address not in known:
                yield Skipped(address, fault or "")
                continue
            for each in known[address].offered:
                yield replace(each, fault=fault) if fault and isinstance(each, Gpu) else each
            if problem := known[address].unwatched:
                yield Skipped(f"XIDs of {address}", problem)
        yield from self._driver_problems
        if self._watch and not self._driver_problems and (problem := self._watch.problem):
            yield Skipped("XIDs of NVIDIA's GPUs", problem)
