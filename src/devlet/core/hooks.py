"""Calls a driver's hooks, which may be plain or async functions, or generators of either kind.

A plain hook gets a thread of its own, so one that hangs delays nothing else. A thread cannot be cancelled. `Hooks`
therefore counts the threads that are working on a device, so that the agent can keep the driver's file lock until they
end. Otherwise a successor could run another hook on the same device.

A hook's "state" is `Allocation.state` or `Sandbox.state`, the driver's own data in the ledger. Most changes to it are
saved at once. A change made through a list or dict that the driver put there cannot be seen, so `Hooks` saves such a
state when the hook ends.
"""

import asyncio
import contextlib
import inspect
import threading
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator
from typing import Any

from devlet.core.state import saves_at_hook_end
from devlet.platform.tasks import in_thread
from devlet.platform.telemetry import meters

# A `monitor` hook may never end, so it must not keep a reference to every state that it has ever changed.
# Only such a hook reaches this limit. A state that is dropped from the list is still saved when it is next used.
_SAVES_LIMIT = 1000


async def _save_states(saves: Iterable[Callable[[], Awaitable[None]]]) -> None:
    for save in list(saves):
        await save()


async def _finish(result: Any) -> Any:
    if inspect.isawaitable(result):
        result = await result
    if isinstance(result, AsyncIterable):
        return [item async for item in result]
    return result


class Hooks:
    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._at_work = 0
        self._when_idle: Callable[[], None] | None = None

    async def call(self, hook: Callable[..., Any], *arguments: object, on_device: bool = False) -> Any:
        """Return the hook's result. A generator is run to its end, and its items are returned as a list.

        The states that the hook changed are on disk when this returns. Pass `on_device` if the hook works on a device,
        so that `when_idle` waits for its thread.

        A hook's SystemExit or stray cancellation becomes a RuntimeError, so that it cannot end the agent.
        """
        saves: deque[Callable[[], Awaitable[None]]] = deque(maxlen=_SAVES_LIMIT)
        token = saves_at_hook_end.set(saves)
        try:
            with meters.get().hook(getattr(hook, "__name__", "hook")):
                result = await self._call(hook, arguments, on_device)
        except Exception:
            with contextlib.suppress(Exception):  # The hook's own error is the more useful one.
                await _save_states(saves)
            raise
        finally:
            saves_at_hook_end.reset(token)
        await _save_states(saves)
        return result

    async def _call(self, hook: Callable[..., Any], arguments: tuple[object, ...], on_device: bool) -> Any:
        threads_on_devices = 1 if on_device else 0

        def run_plain() -> Any:
            try:
                result = hook(*arguments)
                return list(result) if isinstance(result, Iterator) else result
            finally:
                self._count(-threads_on_devices)

        try:
            if inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook):
                return await _finish(hook(*arguments))
            self._count(threads_on_devices)
            return await _finish(await in_thread(run_plain, if_not_started=lambda: self._count(-threads_on_devices)))
        except SystemExit as error:
            raise RuntimeError(repr(error)) from error
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            raise RuntimeError("something that the hook waited for was cancelled") from error

    def _count(self, change: int) -> None:
        with self._guard:
            self._at_work += change
            if not self._at_work and self._when_idle:
                self._when_idle()
                self._when_idle = None

    def when_idle(self, callback: Callable[[], None]) -> None:
        """Call back once no thread is working on a device. That may be at once, or never if the process exits first."""
        self._when_idle = callback
        self._count(0)
