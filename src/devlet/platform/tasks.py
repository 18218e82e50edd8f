"""Starts the agent's background tasks and threads, and retries the work that fails.

Every task has an owner. It runs for the length of an `async with` block, and is cancelled and awaited when that ends,
so the nesting of those blocks is the agent's start and stop order. Blocking work gets a thread of its own.
"""

import asyncio
import contextlib
import contextvars
import logging
import random
import socket
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from devlet.model.errors import Failure, NotYet, Rejected, explain

log = logging.getLogger(__name__)
T = TypeVar("T")


class Backoff:
    """Delays that double, with jitter so that nodes do not retry in step."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = self._next = min(first, longest)
        self._longest = longest

    def next(self) -> float:
        delay, self._next = self._next, min(self._next * 2, self._longest)
        return delay * random.uniform(0.75, 1)

    def reset(self) -> None:
        self._next = self._first


def unexpected(error: BaseException) -> BaseException | None:
    """Pass the result as a log call's `exc_info`, so that only an unexpected error gets a traceback."""
    return None if isinstance(error, Failure | NotYet | Rejected | OSError) else error


async def cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    pending = list(tasks)
    for task in pending:
        task.cancel()
    await asyncio.gather(*pending, return_exceptions=True)


@contextlib.asynccontextmanager
async def background(work: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        await cancel([task])


async def close_server(close: Callable[[], object], listeners: Iterable[socket.socket]) -> None:
    """Call a server's `close` once its handler has been given each connection that it has accepted.

    asyncio takes three turns of the event loop for that. If the server closes sooner, such a connection stays open
    until it is garbage collected, and its client waits for an answer (CPython's gh-109564).
    """
    try:
        for listener in listeners:
            asyncio.get_running_loop().remove_reader(listener)
        for _ in range(3):
            await asyncio.sleep(0)
    finally:
        close()


async def _in_own_task(work: Callable[[], Awaitable[object]]) -> None:
    """If a library cancels this task by mistake, the caller gets an error instead of ending silently."""
    task = asyncio.ensure_future(work())
    try:
        await asyncio.wait([task])
    finally:
        await cancel([task])
    if task.cancelled():
        raise RuntimeError("it was cancelled")
    task.result()


async def keep_running(name: str, work: Callable[[], Awaitable[object]], first: float, longest: float) -> None:
    """Call `work` again, with backoff, whenever it fails or ends."""
    backoff = Backoff(first, longest)
    reported = None
    while True:
        began = time.monotonic()
        try:
            await _in_own_task(work)
        except Exception as error:
            if explain(error) != reported or time.monotonic() - began > longest:
                reported = explain(error)
                log.error("%s failed, and will be retried: %s", name, reported, exc_info=unexpected(error))
        if time.monotonic() - began > longest:
            backoff.reset()
        await asyncio.sleep(backoff.next())


def supervised(
    name: str, work: Callable[[], Awaitable[object]], first: float = 0.1, longest: float = 30
) -> contextlib.AbstractAsyncContextManager[None]:
    """Keep `work` running for the length of an `async with` block."""
    return background(keep_running(name, work, first, longest))


def from_any_thread(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: object) -> None:
    with contextlib.suppress(RuntimeError):  # The loop may have closed while the thread ran.
        loop.call_soon_threadsafe(callback, *arguments)


def _set_outcome(future: asyncio.Future[T], result: T, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


async def in_thread(work: Callable[[], T], *, if_not_started: Callable[[], object] = lambda: None) -> T:
    """Run `work` on a new daemon thread. Unlike a pool's thread, one that hangs blocks no other work and no exit.

    Starting a thread fails when the pod is at its limit of processes or memory. Then `if_not_started` is called, to
    give back whatever `work` would have released, and the error is raised.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def run() -> None:
        try:
            from_any_thread(loop, _set_outcome, future, work(), None)
        except BaseException as error:
            # A future cannot carry StopIteration, and SystemExit would end the agent.
            carried = isinstance(error, Exception) and not isinstance(error, StopIteration)
            from_any_thread(loop, _set_outcome, future, None, error if carried else RuntimeError(repr(error)))

    try:
        threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    except (RuntimeError, MemoryError):
        if_not_started()
        raise
    return await future
