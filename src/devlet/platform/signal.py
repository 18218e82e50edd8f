"""`Signal` lets one part of the agent tell others that something has changed. It is not a Unix signal.

A notification carries no data. The task that wakes reads the whole state again, so a burst of changes costs one update.
Unlike `asyncio.Event`, a signal counts its notifications, so any number of tasks can wait without missing one. Use it
only on the event loop's thread.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

# `quiet` waits for at most this many pauses.
_LONGEST_BURST = 25


class Signal:
    """Read `count`, then read the state, then call `wait(count)`. It returns at once after a change in between."""

    def __init__(self) -> None:
        self.count = 0
        self._listeners: list[Callable[[], object]] = []

    def notify(self) -> None:
        self.count += 1
        for listener in tuple(self._listeners):
            listener()

    @contextlib.contextmanager
    def calling(self, listener: Callable[[], object]) -> Iterator[None]:
        """Inside this block, `notify` calls the listener directly, before any waiting task can run."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    async def wait(self, seen: int, seconds: float | None = None) -> bool:
        """Wait until `count` differs from `seen`. Returns False if the time ran out first."""
        if self.count == seen:
            event = asyncio.Event()
            with self.calling(event.set), contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()
        return self.count != seen

    async def quiet(self, seconds: float) -> None:
        """Wait until there has been no notification for that long. A burst that never ends is cut off."""
        for _ in range(_LONGEST_BURST):
            seen = self.count
            await asyncio.sleep(seconds)
            if self.count == seen:
                return

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Wait until the condition holds, testing it at each notification. Returns False if the time ran out first."""
        if condition():  # This is the usual case, and it needs no timer.
            return True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self.wait(self.count)
        return bool(condition())
