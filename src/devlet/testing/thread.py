"""The thread on which a simulated node runs, and the blocking calls by which a test reaches it.

The node and the agent run on their own event loop, whose clock skips waits. A test therefore needs no event loop, and
can also have one of its own. The clock skips only during a call from the test. The node is "at rest" when it has had
`SETTLE_SECONDS` of its own time to react, and no hook or thread is still at work.
"""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from devlet.platform.tasks import cancel
from devlet.platform.telemetry import Meters, meters
from devlet.testing.clock import SkippingLoop, in_hook
from devlet.testing.leaks import FileTracker

T = TypeVar("T")

# This is long enough for the agent to batch a burst of events, and for the kubelet to notice a new socket.
SETTLE_SECONDS = 0.1


class _HookObserver(Meters):
    """Learns when each driver hook runs, through the interface by which the agent reports timings for metrics."""

    def __init__(self, loop: SkippingLoop, files: FileTracker) -> None:
        self._loop, self._files = loop, files

    @contextlib.contextmanager
    def hook(self, name: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(in_hook.reset, in_hook.set(True))
            if name != "monitor":  # `monitor` never returns, so it would stop the clock for good
                stack.enter_context(self._loop.working())
            if name in ("prepare", "attach"):
                stack.enter_context(self._files.tracking())
            yield


class NodeThread:
    def __init__(self, files: FileTracker) -> None:
        self.loop = SkippingLoop()
        self._observer = _HookObserver(self.loop, files)
        self._thread = threading.Thread(target=self.loop.run_forever, name="devlet-node", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self.loop.close()
            raise

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the node's loop with every wait skipped, and return its result."""
        __tracebackhide__ = True
        if threading.current_thread() is self._thread or in_hook.get():
            raise RuntimeError("a hook cannot call the simulated node; call it from the test")
        if self.loop.is_closed():
            raise RuntimeError("the simulated node has been shut down; use it inside its test or its `with` block")

        async def skipping() -> T:
            meters.set(self._observer)
            with self.loop.skipping():
                return await work()

        future = asyncio.run_coroutine_threadsafe(skipping(), self.loop)
        try:
            error = future.exception()
        finally:
            future.cancel()  # stops the work if Ctrl-C or a test's time limit interrupted the wait
        if isinstance(error, ValueError | TimeoutError) or type(error).__module__.startswith("devlet."):
            assert error
            raise error.with_traceback(None)  # the simulator's frames would only bury the message
        return future.result()

    def act(self, work: Callable[[], Awaitable[object]]) -> None:
        """Run `work`, letting the node come to rest before and after it."""
        __tracebackhide__ = True

        async def between_rests() -> None:
            await self.loop.advance(SETTLE_SECONDS)
            await work()
            await self.loop.advance(SETTLE_SECONDS)

        self.run(between_rests)

    def read(self, getter: Callable[[], T]) -> T:
        """Let the node come to rest, then call `getter` on its thread and return the result."""
        __tracebackhide__ = True

        async def at_rest() -> T:
            await self.loop.advance(SETTLE_SECONDS)
            return getter()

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
