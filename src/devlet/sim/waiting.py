"""Waiting for a condition, and owning background tasks.

The simulator and its tests never sleep for a fixed time. They poll a condition with `until`, which fails with the
condition's source text if it stays false. A poll is marked as one through `polling`, so that the test kit's clock,
which otherwise stops at every timer, can skip past it.
"""

import asyncio
import contextvars
import inspect
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

# Conditions are polled because they may depend on files, threads or other processes, which set no asyncio event.
POLL_SECONDS = 0.005
# Only a failing test waits this long, so the limit can be generous enough for a busy machine.
PATIENCE_SECONDS = 20

polling = contextvars.ContextVar("polling", default=False)


async def pause(seconds: float) -> None:
    """Sleep between two checks of a poll. A clock that skips ahead need not stop for this timer."""
    token = polling.set(True)
    try:
        await asyncio.sleep(seconds)
    finally:
        polling.reset(token)


async def until(condition: Callable[[], T], timeout: float = PATIENCE_SECONDS) -> T:
    """Poll `condition`, and return its first true value. Raises TimeoutError."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {timeout} s: {_source(condition)}")
        await pause(POLL_SECONDS)
    return value


def _source(condition: Callable[[], object]) -> str:
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)


class Tasks:
    """The background tasks of a component that can start and stop many times. `stop` re-raises a task's error."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget_unless_failed)
        return task

    def _forget_unless_failed(self, task: asyncio.Task[None]) -> None:
        if task.cancelled() or not task.exception():
            self._tasks.discard(task)

    async def stop(self) -> None:
        while self._tasks:
            tasks, self._tasks = self._tasks, set()
            for task in tasks:
                task.cancel()
            for result in await asyncio.gather(*tasks, return_exceptions=True):
                if isinstance(result, Exception):
                    raise result
