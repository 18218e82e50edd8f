"""Waiting for a condition, and for background tasks to end."""

import asyncio
import contextvars
import inspect
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

# A condition may be about files, threads or other processes, so no event can announce it.
POLL_SECONDS = 0.005
# Only a failing test waits this long, so it can allow for a crowded machine.
PATIENCE_SECONDS = 20

polling = contextvars.ContextVar("polling", default=False)


async def pause(seconds: float) -> None:
    """The sleep between two looks of a poll. A clock that skips ahead need not stop for it."""
    token = polling.set(True)
    try:
        await asyncio.sleep(seconds)
    finally:
        polling.reset(token)


async def until(condition: Callable[[], T], timeout: float = PATIENCE_SECONDS) -> T:
    """The first true value of `condition`."""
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
    """Background tasks whose owner starts and stops many times. `stop` raises what any of them raised."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[None]) -> None:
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
