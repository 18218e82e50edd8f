"""Loads NVML from the driver root, and runs calls into it with a time limit.

A call to a broken GPU can hang in the kernel, so each runs on a thread of its own. While a call is overdue, further
calls on the same subject fail at once, which bounds the number of threads.

While NVML is initialised it keeps /dev/nvidiactl and every GPU's node open, and so the module cannot be unloaded, nor a
GPU reset or unbound. It is therefore initialised only while a call runs or `Library.opened` is in force. A handle is
valid only for that long. The state is global, because that of `pynvml` and of NVML is.
"""

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import pynvml

from devlet.model.errors import Failure

T = TypeVar("T")

# Walking the MIG devices of a busy GPU can take 10 s, and the driver waits 15 s for all of a maker's GPUs.
CALL_SECONDS = 12.0
# Whoever keeps NVML initialised looks at `is_outdated` this often at first, and later `SLOW_YIELD` times less often.
YIELD_SECONDS = 1.0
SLOW_YIELD = 5
DRIVER = "the driver"
"""The subject of the calls that concern no single GPU."""

_ADVICE = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "NVIDIA's kernel module is not loaded, or /dev/nvidiactl is missing; load it",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "NVIDIA's library and kernel module have different versions; finish "
    "the upgrade by reloading the module or rebooting",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "NVIDIA's driver is too old to have this call; upgrade it",
    pynvml.NVML_ERROR_NO_PERMISSION: "the agent may not use NVIDIA's driver; run it as root, in a privileged container",
    pynvml.NVML_ERROR_GPU_IS_LOST: "the GPU has fallen off the bus; reset it or reboot the node",
    pynvml.NVML_ERROR_RESET_REQUIRED: "the GPU needs a reset; reset it or reboot the node",
}


class NvmlFailure(Failure):
    """A call failed. `code` is one of `pynvml.NVML_ERROR_*`, and TIMEOUT if the call hangs."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def hanging(subject: str) -> NvmlFailure:
    message = f"an NVML call for {subject} has not returned in {CALL_SECONDS:g} s; look for NVRM in the kernel's log"
    return NvmlFailure(pynvml.NVML_ERROR_TIMEOUT, message)


def explained(error: Any) -> NvmlFailure:
    """Word a `pynvml.NVMLError` as "cause; fix"."""
    function, trace = "NVML", error.__traceback__
    while trace:  # The error does not say which call raised it.
        if trace.tb_frame.f_code.co_name.startswith("nvml"):
            function = trace.tb_frame.f_code.co_name
        trace = trace.tb_next
    advice = _ADVICE.get(error.value) or f"{error}; look for NVRM in the kernel's log"
    return NvmlFailure(error.value, f"{function} failed: {advice}")


def optional(function: Callable[..., T], *arguments: object) -> T | None:
    """The result of a `pynvml` function, or None if the GPU does not support it or the driver is too old for it."""
    try:
        return function(*arguments)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound, pynvml.NVMLError_ArgumentVersionMismatch):
        return None


class _Session:
    """Counts the threads that use NVML. The first initialises it, and the last shuts it down."""

    def __init__(self) -> None:
        self.outdated = False
        self._changed = threading.Condition()
        self._users = 0
        self._loaded: dict[tuple[int, int], ctypes.CDLL] = {}
        self._current: ctypes.CDLL | None = None

    def _load(self, path: Path) -> ctypes.CDLL:
        try:
            found = path.stat()
            if (found.st_dev, found.st_ino) not in self._loaded:
                # For a path that it has seen, dlopen returns the old code, even if an upgrade has replaced the file.
                # A descriptor that stays open gives each file a path of its own. No library is ever unloaded.
                with contextlib.ExitStack() as on_failure:
                    descriptor = os.open(path, os.O_RDONLY)
                    on_failure.callback(os.close, descriptor)
                    self._loaded[found.st_dev, found.st_ino] = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
                    on_failure.pop_all()
        except OSError as error:
            message = f"{path} cannot be loaded: {error}; check the installation of NVIDIA's driver"
            raise NvmlFailure(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, message) from None
        return self._loaded[found.st_dev, found.st_ino]

    @contextlib.contextmanager
    def used(self, path: Path) -> Iterator[None]:
        with self._changed:
            library = self._load(path)
            if self.outdated or library is not self._current:
                self.outdated = True
                # A call that hangs never leaves. The other GPUs then go on with NVML as it is.
                self._changed.wait_for(lambda: not (self._users and self.outdated), (SLOW_YIELD + 1) * YIELD_SECONDS)
                self.outdated, self._current = False, library
                self._changed.notify_all()
            if not self._users:
                # pynvml can only load the library by its bare name, and only once.
                pynvml.nvmlLib = library
                pynvml._nvmlGetFunctionPointer_cache.clear()
                pynvml.nvmlInit()
            self._users += 1
        try:
            yield
        finally:
            self._leave()

    @contextlib.contextmanager
    def joined(self) -> Iterator[bool]:
        with self._changed:
            is_open = self._users > 0 and not self.outdated
            self._users += is_open
        try:
            yield is_open
        finally:
            if is_open:
                self._leave()

    def _leave(self) -> None:
        with self._changed:
            self._users -= 1
            if not self._users:
                with contextlib.suppress(pynvml.NVMLError):
                    pynvml.nvmlShutdown()
                self._changed.notify_all()


_session = _Session()


def reinitialise() -> None:
    """Have NVML shut down before the next call. It lists the GPUs only when it starts."""
    _session.outdated = True


def if_open() -> contextlib.AbstractContextManager[bool]:
    """Keep NVML initialised if it is already, and need not be shut down. It gives False otherwise."""
    return _session.joined()


def is_outdated() -> bool:
    return _session.outdated


class Call(Generic[T]):
    """Work that runs on its own thread. Its time limit counts from its start."""

    def __init__(self, subject: str, work: Callable[[], T], overdue: dict[str, "Call[Any]"]) -> None:
        self._subject, self._overdue = subject, overdue
        self._deadline = time.monotonic() + CALL_SECONDS
        self._done = threading.Event()
        self._error: Exception | None = None
        self._refused = subject in overdue and not overdue[subject]._done.is_set()
        if not self._refused:
            threading.Thread(target=self._run, args=(work,), name=f"NVML: {subject}", daemon=True).start()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._result = work()
        except pynvml.NVMLError as error:
            self._error = explained(error)
        except Exception as error:
            self._error = error
        self._done.set()

    def result(self) -> T:
        if self._refused or not self._done.wait(max(0, self._deadline - time.monotonic())):
            if not self._refused:
                self._overdue[self._subject] = self
            raise hanging(self._subject)
        if self._error:
            raise self._error
        return self._result


class Library:
    """NVML, at the path that `find` returns. `find` is asked before each call, so it should be quick."""

    def __init__(self, find: Callable[[], Path]) -> None:
        self._find = find
        self._overdue: dict[str, Call[Any]] = {}

    def opened(self) -> contextlib.AbstractContextManager[None]:
        """Keep NVML initialised, with no time limit. NVML's errors come as `pynvml` raises them."""
        return _session.used(self._find())

    def start(self, subject: str, work: Callable[[], T]) -> Call[T]:
        """Start `work`, which may use `pynvml` freely. `subject` is a GPU's PCI address, or `DRIVER`."""

        def run() -> T:
            with self.opened():
                return work()

        return Call(subject, run, self._overdue)

    def call(self, subject: str, work: Callable[[], T]) -> T:
        """Return the result of `work`. An NVML error or a hang raises `NvmlFailure`."""
        return self.start(subject, work).result()
