"""The thread that keeps NVML initialised and waits for XIDs.

It ends when it is no longer needed, when a GPU is being unbound, or when NVML has to be initialised again. Until then,
no GPU can be reset and the module cannot be unloaded. A `Watch` runs once, so the maker starts a new one when it needs
NVML again.
"""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml

from devlet.drivers.gpu.nvidia import library
from devlet.model.errors import explain


def _number(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


class Watch:
    def __init__(
        self,
        nvml: library.Library,
        *,
        is_needed: Callable[[], bool],
        is_in_the_way: Callable[[], bool],
        saw_xid: Callable[[str, int], None],
        changed: Callable[[], None],
    ) -> None:
        self._nvml, self._is_needed, self._saw_xid, self._changed = nvml, is_needed, saw_xid, changed
        self._is_in_the_way = is_in_the_way
        self.began = self._heartbeat = time.monotonic()
        self.is_ending = False
        self._opened, self._stopped = threading.Event(), threading.Event()
        self._added_or_stopped = threading.Event()
        self._is_late = False
        self._failure: Exception | None = None
        self._problem: str | None = None
        self._events: object = None
        self._adding: set[str] = set()
        self._addresses: dict[int | None, str] = {}
        self._thread = threading.Thread(target=self._run, name="NVML: XIDs", daemon=True)
        self._thread.start()

    def wait_until_open(self) -> None:
        """Raises if NVML cannot be initialised."""
        if not self._opened.wait(max(0, self.began + library.CALL_SECONDS - time.monotonic())):
            self._is_late = True
            raise library.hanging(library.DRIVER)
        if self._failure:
            raise self._failure

    @property
    def _wait_seconds(self) -> float:
        """A wait cannot be interrupted, and each costs CPU time. A watch that serves only one look must end soon."""
        is_young = self._heartbeat < self.began + library.SLOW_YIELD * library.YIELD_SECONDS
        return library.YIELD_SECONDS * (1 if is_young else library.SLOW_YIELD)

    @property
    def problem(self) -> str | None:
        """Why XIDs are not being received, if they are not."""
        is_hung = time.monotonic() > self._heartbeat + self._wait_seconds + library.CALL_SECONDS
        return str(library.hanging("events")) if is_hung and self._thread.is_alive() else self._problem

    def add(self, handle: object, address: str) -> None:
        """Receive a GPU's XIDs from now on. It must run inside `Library.call`."""
        self._adding.add(address)
        try:
            if self._events and not self.is_ending and _number(handle) not in self._addresses:
                self._addresses[_number(handle)] = address
                try:
                    pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._events)
                except pynvml.NVMLError:
                    del self._addresses[_number(handle)]
                    raise
                self._added_or_stopped.set()
        finally:
            self._adding.discard(address)

    def stop(self) -> None:
        self.is_ending = True
        self._stopped.set()
        self._added_or_stopped.set()

    def join(self) -> bool:
        """Wait for a watch that is ending. False if its thread hangs."""
        self._thread.join((library.SLOW_YIELD + 1) * library.YIELD_SECONDS)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            with self._nvml.opened():
                self._watch()
        except Exception as error:
            self._failure = library.explained(error) if isinstance(error, pynvml.NVMLError) else error
        self.is_ending = True
        self._opened.set()

    def _watch(self) -> None:
        try:
            self._events = pynvml.nvmlEventSetCreate()
        except pynvml.NVMLError as error:
            self._problem = explain(library.explained(error))
        self._heartbeat = time.monotonic()
        self._opened.set()
        if self._is_late:
            self._changed()
        # A start that was slow gets the time to be used, or else each further one would be late too.
        least = self._heartbeat + library.CALL_SECONDS * self._is_late
        while not self.is_ending:
            self._receive(self._wait_seconds)
            self._heartbeat = time.monotonic()
            if self._is_in_the_way():
                library.reinitialise()
            if library.is_outdated():
                self.is_ending = True
                self._changed()
            elif self._heartbeat > least and not self._is_needed():
                self.is_ending = True
                if self._is_needed():  # The maker has just taken this watch for one that goes on.
                    self._changed()
        if self._events and not self._adding:  # A registration that hangs still uses the set.
            for _ in range(100):  # XIDs come in bursts, and a fatal one may be last.
                if not self._receive(0):
                    break
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(self._events)

    def _receive(self, seconds: float) -> bool:
        """True if there was an event."""
        if not self._added_or_stopped.wait(seconds) or not self._addresses:
            return False
        try:
            event = pynvml.nvmlEventSetWait_v2(self._events, int(1000 * seconds))
        except pynvml.NVMLError as error:
            problem = None if error.value == pynvml.NVML_ERROR_TIMEOUT else explain(library.explained(error))
            if problem != self._problem:
                self._problem = problem
                self._changed()
            if problem:
                self._stopped.wait(seconds)
            return False
        if address := self._addresses.get(_number(event.device)):
            self._saw_xid(address, event.eventData)
        return True
