"""Moves PCI functions to a VFIO driver and back, so that a crash or a reboot at any step loses nothing.

A function's own driver and its `driver_override` are in the allocation's state before the first write to sysfs. Each
step looks at the function as it is, so all of them can be run again. A reboot resets every binding, so what was noted
in an earlier boot is never acted on.

An unbind waits in the kernel for as long as the device is open, and not even SIGKILL ends that wait. A thread that
waited there would keep a stopped agent's locks and sockets. So a child process makes each write. It inherits only the
function's lock file, which tells this agent and any later one that the kernel is still at work.
"""

import contextlib
import errno
import fcntl
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import msgspec

import devlet
from devlet.drivers.vfio.groups import model_of
from devlet.hardware import PciDevice, iommu, pci_device
from devlet.hardware.below import count_ready
from devlet.platform.root import boot_id

log = logging.getLogger(__name__)

# The agent gives the kubelet its answer within 30 s, and that answer should name the write that hangs.
WRITE_SECONDS = 20.0
# How long a release waits for a function's interfaces and nodes. Some never return, such as a partition that the pod
# has deleted.
RETURN_SECONDS = 30.0
_WRITER = """
import os, sys
try:
    os.write(os.open(sys.argv[1], os.O_WRONLY), sys.argv[2].encode())
except OSError as error:
    sys.exit(error.errno)
"""


class Before(msgspec.Struct):
    """A function as it was before it was taken. This is stored in the allocation's state, under its address."""

    boot: str
    model: str
    driver: str | None
    override: str
    ready: tuple[int, int]
    """What `count_ready` said."""
    returned_at: float | None = None
    """When the function had its driver back, on `time.monotonic`, which all processes of one boot share."""


def write(file: Path, text: str, lock: int) -> None:
    """Write to a file of sysfs in a child process, which holds `lock` until the kernel has answered."""
    child = subprocess.Popen([sys.executable, "-I", "-S", "-c", _WRITER, file, f"{text}\n"], pass_fds=[lock])
    try:
        status = child.wait(WRITE_SECONDS)
    except subprocess.TimeoutExpired:
        threading.Thread(target=child.wait, daemon=True).start()
        raise TimeoutError from None
    if status:
        code = status if status > 0 else errno.EINTR
        raise OSError(code, os.strerror(code))


def _still_busy(address: str) -> devlet.NotYet:
    return devlet.NotYet(f"the kernel is still changing the driver of {address}; end whatever has the device open")


class _LockedFunction:
    def __init__(self, host: devlet.Host, function: PciDevice, lock: int) -> None:
        self._host, self._function, self._lock = host, function, lock

    @property
    def override(self) -> str:
        return self._function.read("driver_override").replace("(null)", "")

    def set_override(self, driver: str) -> None:
        if self.override != driver:
            self._write(self._function.folder / "driver_override", driver, "set the driver_override of")

    def unbind(self) -> None:
        if driver := self._function.driver:
            self._write(self._host.path(f"{iommu.PCI_DRIVERS}/{driver}/unbind"), self._function.name, "unbind")

    def bind(self, driver: str) -> None:
        if not self._function.driver:
            file = self._host.path(f"{iommu.PCI_DRIVERS}/{driver}/bind")
            self._write(file, self._function.name, f"bind {driver} to")

    def _write(self, file: Path, text: str, action: str) -> None:
        try:
            write(file, text, self._lock)
        except TimeoutError:
            raise _still_busy(self._function.name) from None
        except OSError as error:
            raise devlet.Rejected(f"cannot {action} {self._function.name}: {error.strerror}; see dmesg") from None


class Bindings:
    """The functions that one allocation has taken."""

    def __init__(self, host: devlet.Host, state: MutableMapping[str, Any]) -> None:
        self._host, self._state, self._boot = host, state, boot_id(host)

    def _before(self, function: PciDevice) -> Before | None:
        """None also if the note is from an earlier boot, or about another card that had this address."""
        before = msgspec.convert(self._state.get(function.name), Before | None)
        return before if before and (before.boot, before.model) == (self._boot, model_of(function)) else None

    @contextlib.contextmanager
    def _locked(self, function: PciDevice) -> Iterator[_LockedFunction]:
        with self._host.path(f"{self._host.directory}/{function.name}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _still_busy(function.name) from None
            yield _LockedFunction(self._host, function, lock.fileno())

    def take(self, function: PciDevice, driver: str) -> None:
        with self._locked(function) as locked:
            if not self._before(function):
                ready = count_ready(self._host, function)
                before = Before(self._boot, model_of(function), function.driver, locked.override, ready)
                self._state[function.name] = msgspec.to_builtins(before)
            # With the override in place first, no other driver can get the function while it has none.
            locked.set_override(driver)
            if function.driver != driver:
                locked.unbind()
                locked.bind(driver)

    def give_back(self) -> None:
        """Restore the functions that were taken. Raises NotYet until their interfaces and nodes are back."""
        present = filter(None, (pci_device(self._host, address) for address in sorted(self._state)))
        taken = {function: before for function in present if (before := self._before(function))}
        moving = {function: before for function, before in taken.items() if before.returned_at is None}
        for function in filter(iommu.is_on_vfio, moving):
            self._check_closed(function)
        # The kernel gives a host driver no function of a group that VFIO still uses, so all of them leave first.
        for function in moving:
            with self._locked(function) as locked:
                if iommu.is_on_vfio(function):
                    locked.unbind()
        for function, before in moving.items():
            self._restore(function, before)
        for function, before in taken.items():
            self._check_ready(function, before)

    def _check_closed(self, function: PciDevice) -> None:
        """An unbind would hang while the group is in use, and the kernel refuses a second open for just as long."""
        if group := function.iommu_group:
            try:
                os.close(os.open(self._host.path(group.node), os.O_RDWR))
            except OSError as error:
                if error.errno == errno.EBUSY:
                    raise devlet.NotYet(f"a process still has {function.name} open through {group.node}") from None

    def _restore(self, function: PciDevice, before: Before) -> None:
        with self._locked(function) as locked:
            if before.driver and not function.driver:
                if iommu.loaded_driver(self._host, before.driver):
                    # A driver such as uio_pci_generic has no list of devices, and accepts one only by its override.
                    locked.set_override(before.driver)
                    locked.bind(before.driver)
                else:
                    log.warning("%s is left with no driver, because %s has been unloaded", function.name, before.driver)
            locked.set_override(before.override)
        before.returned_at = time.monotonic()
        self._state[function.name] = msgspec.to_builtins(before)

    def _check_ready(self, function: PciDevice, before: Before) -> None:
        """The next holder may be a pod of another driver, which needs the interface under its final name."""
        if function.driver != before.driver or before.returned_at is None:
            return
        with contextlib.suppress(OSError):  # udev has just renamed an interface.
            if all(now >= then for now, then in zip(count_ready(self._host, function), before.ready, strict=True)):
                return
        reason = f"{function.name} is back on {before.driver}, but not all of its interfaces and nodes are ready"
        if time.monotonic() < before.returned_at + RETURN_SECONDS:
            raise devlet.NotYet(reason)
        log.warning("%s after %g s; see dmesg", reason, RETURN_SECONDS)
