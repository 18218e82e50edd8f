"""An event loop whose clock can skip ahead, so that the agent keeps its real timings and a test does not wait.

The clock skips only inside `skipping`, only while nothing is ready to run and no driver hook or thread is at work, and
never past a timer. Timers therefore fire in the same order as they would in real time.

devlet's modules also read `time.monotonic` directly. `share_with_devlet` makes them read the loop's clock, and leaves
the `time` module as it is for the test and the driver.
"""

import asyncio
import contextlib
import contextvars
import heapq
import importlib
import math
import pkgutil
import selectors
import sys
import time
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

from devlet import agent, kube, plugins
from devlet.platform.tasks import in_thread
from devlet.sim.waiting import PATIENCE_SECONDS, POLL_SECONDS, polling

# After a timer or a message, the clock first skips by this little, so that polls see the effect before the next timer.
_FIRST_STEP_SECONDS = 0.0125
# `advance` stops waiting for a hook after this much real time, since the test may have blocked the hook on purpose.
STUCK_SECONDS = 1
# A future that one of these functions creates is completed by another thread.
_THREAD_STARTERS = (in_thread.__code__, asyncio.wrap_future.__code__)
# The agent imports modules of these packages only when it needs them, which would be too late to give them the clock.
_LAZY_PACKAGES = (agent, kube, plugins)

in_hook = contextvars.ContextVar("in_hook", default=False)
"""True in the code of a driver's hook."""


class _Selector(selectors.DefaultSelector):
    """Moves the loop's clock forward whenever the loop would otherwise wait."""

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
        """The hooks and threads that are at work, each with the real time from which its wait is counted."""
        self._patience: list[float] = []
        """For each open `skipping` block, how many real seconds it waits for a piece of work."""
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
        # A hook's threads are not counted. The hook is counted as a whole, and may leave a thread running for ever.
        if sys._getframe(1).f_code in _THREAD_STARTERS and not in_hook.get():
            # The agent's own threads can be slow but are never stuck on purpose, so they get much longer.
            self._work[future] = time.monotonic() + PATIENCE_SECONDS
            future.add_done_callback(self._work.pop)
        return future

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Stop the clock from skipping during a block of work that takes real time."""
        self._work[key := object()] = time.monotonic()
        try:
            yield
        finally:
            del self._work[key]

    @contextlib.contextmanager
    def skipping(self, patience: float = math.inf) -> Iterator[None]:
        """Let the clock skip during the block. It first waits up to `patience` real seconds for each piece of work."""
        self._step = _FIRST_STEP_SECONDS
        self._patience.append(patience)
        try:
            yield
        finally:
            self._patience.remove(patience)

    async def advance(self, seconds: float) -> None:
        """Let `seconds` pass, and return once the work that started in that time has finished."""
        with self.skipping(STUCK_SECONDS):
            await asyncio.sleep(seconds)
            while self._is_busy():
                await asyncio.sleep(POLL_SECONDS)
            await asyncio.sleep(_FIRST_STEP_SECONDS)

    def _is_busy(self) -> bool:
        return any(time.monotonic() - began < min(self._patience) for began in self._work.values())

    def _skip(self) -> bool | None:
        """Try to skip. Returns False if work is in the way, and None if no `skipping` block is open."""
        if not self._patience:
            return None
        if self._is_busy():
            return False
        now = self.time()
        while self._timers and (self._timers[0].cancelled() or self._timers[0].when() <= now):
            if not heapq.heappop(self._timers).cancelled():
                self._step = _FIRST_STEP_SECONDS
                return True  # this timer may have only just come due, and must run before the clock moves again
        self._skipped += min(self._step, self._timers[0].when() - now if self._timers else _FIRST_STEP_SECONDS)
        self._step = min(self._step * 10, 3600)
        return True


class _LoopTime:
    """A stand-in for the `time` module, whose `monotonic` is the loop's clock for code on a `SkippingLoop`."""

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
    """Replace the name `time` in each of devlet's modules with `_LoopTime`. It is safe to call this again."""
    for package in _LAZY_PACKAGES:
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(found.name)
    for name, module in list(sys.modules.items()):
        if name.startswith("devlet.") and name != __name__ and vars(module).get("time") is time:
            vars(module)["time"] = _LoopTime()
            # A dataclass field with `default_factory=time.monotonic` captured the real function in `__init__`.
            for cls in (value for value in vars(module).values() if isinstance(value, type) and is_dataclass(value)):
                for cell in getattr(vars(cls).get("__init__"), "__closure__", None) or ():
                    if cell.cell_contents is time.monotonic:
                        cell.cell_contents = _LoopTime.monotonic
