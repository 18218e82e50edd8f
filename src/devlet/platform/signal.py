"""Waiting for change, without missing one."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

_LONGEST_BURST = 25


class Signal:
    """Read `count`, look at the state, then `wait(count)`: a change in between returns at once."""

    def __init__(self) -> None:
        self.count = 0
        self._listeners: list[Callable[[], object]] = []

    def notify(self) -> None:
        self.count += 1
        for listener in tuple(self._listeners):
            listener()

    @contextlib.contextmanager
    def calling(self, listener: Callable[[], object]) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    async def wait(self, seen: int, seconds: float | None = None) -> bool:
        """Whether something changed before the time was up."""
        if self.count == seen:
            event = asyncio.Event()
            with self.calling(event.set), contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()
        return self.count != seen

    async def quiet(self, seconds: float) -> None:
        """Wait for a pause that long, so that a burst is one change. An endless burst is cut off."""
        for _ in range(_LONGEST_BURST):
            seen = self.count
            await asyncio.sleep(seconds)
            if self.count == seen:
                return

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        if condition():  # the usual case, which needs no timer
            return True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self.wait(self.count)
        return bool(condition())
