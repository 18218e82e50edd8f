"""Calling a driver's hooks, plain or async."""

import asyncio
import contextlib
import inspect
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import Any

from devlet.core.state import saves_at_hook_end
from devlet.platform.tasks import in_thread
from devlet.platform.telemetry import meters

# A `monitor` hook may never end, and must not keep every state that it has ever written.
_SAVES_LIMIT = 1000


async def _save_states(saves: Iterable[Callable[[], None]]) -> None:
    for save in list(saves):
        await in_thread(save)


async def _finish(result: Any) -> Any:
    if inspect.isawaitable(result):
        result = await result
    if isinstance(result, AsyncIterable):
        return [item async for item in result]
    return result


class Hooks:
    """Runs hooks, and knows whether a thread is still at work on a device."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._at_work = 0
        self._when_idle: Callable[[], None] | None = None

    async def call(self, hook: Callable[..., Any], *arguments: object, on_device: bool = False) -> Any:
        """The hook's result, with a generator run to its end. Raises nothing but an Exception of the hook's."""
        saves: deque[Callable[[], None]] = deque(maxlen=_SAVES_LIMIT)
        token = saves_at_hook_end.set(saves)
        try:
            with meters.get().hook(getattr(hook, "__name__", "hook")):
                result = await self._call(hook, arguments, on_device)
        except Exception:
            with contextlib.suppress(Exception):  # The hook's own error says more.
                await _save_states(saves)
            raise
        finally:
            saves_at_hook_end.reset(token)
        await _save_states(saves)
        return result

    async def _call(self, hook: Callable[..., Any], arguments: tuple[object, ...], on_device: bool) -> Any:
        def run_plain() -> Any:
            try:
                result = hook(*arguments)
                return list(result) if isinstance(result, Iterator) else result
            finally:
                self._count(-on_device)

        try:
            if inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook):
                return await _finish(hook(*arguments))
            self._count(on_device)
            return await _finish(await in_thread(run_plain))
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
        """Call back once no thread is at work on a device: now, later, or never if the process exits first."""
        self._when_idle = callback
        self._count(0)
