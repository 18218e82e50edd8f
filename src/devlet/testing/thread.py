"""The thread on which a simulated node lives, so that a test needs no event loop and may have one of its own."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from devlet.platform.tasks import cancel
from devlet.platform.telemetry import Meters, meters
from devlet.testing.clock import SkippingLoop, in_hook
from devlet.testing.leaks import MadeFiles

T = TypeVar("T")

# Long enough for the agent to gather a burst of events, and for the kubelet to notice a new socket.
SETTLE_SECONDS = 0.1


class _HookWatch(Meters):
    def __init__(self, loop: SkippingLoop, files: MadeFiles) -> None:
        self._loop, self._files = loop, files

    @contextlib.contextmanager
    def hook(self, name: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(in_hook.reset, in_hook.set(True))
            if name != "monitor":  # which never ends
                stack.enter_context(self._loop.working())
            if name in ("prepare", "attach"):
                stack.enter_context(self._files.noting())
            yield


class NodeThread:
    def __init__(self, files: MadeFiles) -> None:
        self.loop = SkippingLoop()
        self._watch = _HookWatch(self.loop, files)
        self._thread = threading.Thread(target=self.loop.run_forever, name="devlet-node", daemon=True)
        self._thread.start()

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """The result of `work`, with every wait skipped."""
        __tracebackhide__ = True
        if threading.current_thread() is self._thread or in_hook.get():
            raise RuntimeError("a hook cannot call the simulated node; call it from the test")
        if self.loop.is_closed():
            raise RuntimeError("the simulated node has been shut down; use it inside its test or its `with` block")

        async def skipping() -> T:
            meters.set(self._watch)
            with self.loop.skipping():
                return await work()

        future = asyncio.run_coroutine_threadsafe(skipping(), self.loop)
        try:
            error = future.exception()
        finally:
            future.cancel()  # after Ctrl-C or a test's time limit
        if isinstance(error, ValueError | TimeoutError) or type(error).__module__.startswith("devlet."):
            assert error
            raise error.with_traceback(None)  # the simulator's frames would only bury the message
        return future.result()

    def act(self, work: Callable[[], Awaitable[object]]) -> None:
        """`run`, on a node that is at rest before and after."""
        __tracebackhide__ = True

        async def between_rests() -> None:
            await self.loop.advance(SETTLE_SECONDS)
            await work()
            await self.loop.advance(SETTLE_SECONDS)

        self.run(between_rests)

    def look(self, read: Callable[[], T]) -> T:
        """What `read` gives once the node is at rest."""
        __tracebackhide__ = True

        async def at_rest() -> T:
            await self.loop.advance(SETTLE_SECONDS)
            return read()

        return self.run(at_rest)

    def close(self) -> None:
        async def end_tasks() -> None:
            others: set[asyncio.Task[Any]] = asyncio.all_tasks() - {asyncio.current_task()}
            await cancel(others)
            await self.loop.shutdown_asyncgens()

        try:
            self.run(end_tasks)
        finally:
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self.loop.close()
