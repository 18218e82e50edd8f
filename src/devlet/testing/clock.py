"""An event loop whose clock can skip ahead, so that the agent keeps its real timings and a test does not wait.

The clock skips only while nothing is ready to run and no hook or thread is at work, and never past a timer.
"""

import asyncio
import contextlib
import contextvars
import heapq
import importlib
import math
import selectors
import sys
import time
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

from devlet.sim.waiting import PATIENCE_SECONDS, POLL_SECONDS, polling

# After a timer or a message the steps start this small, so that polls see what it did before the next timer fires.
_FIRST_STEP_SECONDS = 0.0125
# `advance` takes a hook that has lasted this long for stuck on purpose.
STUCK_SECONDS = 1
# These make a future that a thread completes.
_THREAD_STARTERS = ("in_thread", "wrap_future")
_LOADED_LATE = (
    "devlet.plugins.dra.front",
    "devlet.plugins.dra.registrar",
    "devlet.plugins.dra.runtime_link",
    "devlet.plugins.dra.sandboxes",
)

in_hook = contextvars.ContextVar("in_hook", default=False)


class _Selector(selectors.DefaultSelector):
    loop: "SkippingLoop"

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if ready := super().select(0):
            self.loop._step = _FIRST_STEP_SECONDS
        if ready or timeout == 0 or (skipped := self.loop._skip()):
            return ready
        return super().select(timeout if skipped is None else min(timeout or math.inf, POLL_SECONDS))


class SkippingLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._skipped = 0.0
        self._step = _FIRST_STEP_SECONDS
        self._timers: list[asyncio.TimerHandle] = []
        self._work: dict[object, float] = {}
        """With the real time from which each counts towards being stuck."""
        self._patience: list[float] = []
        selector = _Selector()
        selector.loop = self
        super().__init__(selector)

    def time(self) -> float:
        return time.monotonic() + self._skipped

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        timer = super().call_at(when, callback, *args, context=context)
        if not polling.get():
            heapq.heappush(self._timers, timer)
        return timer

    def create_future(self) -> asyncio.Future[Any]:
        future = super().create_future()
        # A hook is counted as a whole, and a thread that it leaves behind may run for ever.
        if sys._getframe(1).f_code.co_name in _THREAD_STARTERS and not in_hook.get():
            self._work[future] = time.monotonic() + PATIENCE_SECONDS  # the agent's own work is slow at worst
            future.add_done_callback(self._work.pop)
        return future

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Around work that takes real time."""
        self._work[key := object()] = time.monotonic()
        try:
            yield
        finally:
            del self._work[key]

    @contextlib.contextmanager
    def skipping(self, patience: float = math.inf) -> Iterator[None]:
        """Skip every wait, but give each piece of work `patience` real seconds first."""
        self._step = _FIRST_STEP_SECONDS
        self._patience.append(patience)
        try:
            yield
        finally:
            self._patience.remove(patience)

    async def advance(self, seconds: float) -> None:
        """Return once the time has passed, and all that it set off has come to rest."""
        with self.skipping(STUCK_SECONDS):
            await asyncio.sleep(seconds)
            while self._is_busy():
                await asyncio.sleep(POLL_SECONDS)
            await asyncio.sleep(_FIRST_STEP_SECONDS)

    def _is_busy(self) -> bool:
        return any(time.monotonic() - began < min(self._patience) for began in self._work.values())

    def _skip(self) -> bool | None:
        """Whether the clock moved. None if nobody wants it to."""
        if not self._patience:
            return None
        if self._is_busy():
            return False
        now = self.time()
        while self._timers and (self._timers[0].cancelled() or self._timers[0].when() <= now):
            if not heapq.heappop(self._timers).cancelled():
                self._step = _FIRST_STEP_SECONDS
                return True  # if it has only just come due, it runs before the clock moves again
        self._skipped += min(self._step, self._timers[0].when() - now if self._timers else _FIRST_STEP_SECONDS)
        self._step = min(self._step * 10, 3600)
        return True


class _LoopTime:
    """The `time` module, but with the loop's clock for code that runs on a `SkippingLoop`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)

    @staticmethod
    def monotonic() -> float:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return time.monotonic()
        return loop.time() if isinstance(loop, SkippingLoop) else time.monotonic()


def share_with_devlet() -> None:
    """Have devlet's own modules read the loop's clock. The `time` module, and so all other code, is left alone."""
    for name in _LOADED_LATE:
        importlib.import_module(name)
    for name, module in list(sys.modules.items()):
        if name.startswith("devlet.") and name != __name__ and vars(module).get("time") is time:
            vars(module)["time"] = _LoopTime()
            # A field with `default_factory=time.monotonic` took the function itself, at import.
            for cls in (value for value in vars(module).values() if isinstance(value, type) and is_dataclass(value)):
                for cell in getattr(vars(cls).get("__init__"), "__closure__", None) or ():
                    if cell.cell_contents is time.monotonic:
                        cell.cell_contents = _LoopTime.monotonic
