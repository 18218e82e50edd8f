"""Writes this node's ResourceSlices, and remembers them as the API server has them.

That copy comes from one list and from the answers to our own writes. The watch never updates it. It only shows that
somebody else has written, after which the caller must list again with a new object. So a watch event that arrives late
can never make the agent create a slice twice.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Iterator

from devlet.core.timing import Timing
from devlet.kube.api import WATCH_SECONDS, ApiError, Object
from devlet.kube.client import CONCURRENT_REQUESTS
from devlet.kube.resource import ResourceApi
from devlet.platform.signal import Signal
from devlet.platform.tasks import background
from devlet.platform.telemetry import meters
from devlet.plugins.dra.slices.plan import Plan, Pool, in_safe_order

# Half of the client's connections for writes stay free, so that a claim's status does not wait behind many slices.
_WRITES_AT_ONCE = CONCURRENT_REQUESTS // 2


class PublishedSlices:
    def __init__(self, api: ResourceApi, pool: Pool, wake: Signal, timing: Timing) -> None:
        """`wake` is notified whenever the answer of `may_be_stale` may have changed."""
        self._api = api
        self._selector = f"spec.driver={pool.driver},spec.nodeName={pool.node}"
        self._wake = wake
        self._timing = timing
        self._events: list[tuple[str, str, str]] = []
        """The type, name and resourceVersion of each watch event that has not been looked at."""
        self._own_writes: set[tuple[str, str]] = set()
        """The name and resourceVersion of each write of ours whose event has not been looked at."""
        self._watch_is_open = True
        self.watch_error: ApiError | None = None
        """Why the watch has failed, unless it has only fallen too far behind."""
        self.slices: dict[str, Object] = {}

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """List the slices, and watch them until the context ends."""
        found, version = await self._api.slices(self._selector)
        self.slices = {slice["metadata"]["name"]: slice for slice in found}
        async with background(self._watch(version)):
            yield

    def devices(self) -> list[Object]:
        return [device for slice in self.slices.values() for device in slice["spec"]["devices"]]

    def may_be_stale(self) -> bool:
        """True if the watch has shown another writer, or has ended.

        Never call this during `apply`, when the event for a write of ours may have come before its answer.
        """
        events, self._events = self._events, []
        for kind, name, version in events:
            if kind == "DELETED" and name not in self.slices:
                continue
            if kind == "DELETED" or (name, version) not in self._own_writes:
                return True
            self._own_writes.discard((name, version))
        return not self._watch_is_open

    async def matches_server(self) -> bool:
        """Compare with a new list from the API server, in case the watch has stalled."""
        known = {name: slice["metadata"]["resourceVersion"] for name, slice in self.slices.items()}
        return await self._api.slice_versions(self._selector) == known

    async def apply(self, plan: Plan) -> None:
        for slice in plan.delete:
            with meters.get().slice_write("delete"):
                await self._api.delete_slice(slice)
            del self.slices[slice["metadata"]["name"]]
        for writes in in_safe_order(plan.write, self.slices):
            queue = iter(writes)
            writers = (self._write_each(queue) for _ in range(min(_WRITES_AT_ONCE, len(writes))))
            # Every writer ends before an error is raised, so that the next list sees every write.
            for error in filter(None, await asyncio.gather(*writers, return_exceptions=True)):
                raise error

    async def _write_each(self, queue: Iterator[Object]) -> None:
        try:
            for slice in queue:
                with meters.get().slice_write("update" if "resourceVersion" in slice["metadata"] else "create"):
                    stored = await self._api.write_slice(slice)
                self.slices[stored["metadata"]["name"]] = stored
                self._own_writes.add((stored["metadata"]["name"], stored["metadata"]["resourceVersion"]))
        finally:
            list(queue)  # Emptying the shared queue stops the other writers after an error.

    async def _watch(self, version: str) -> None:
        try:
            while True:
                began, seconds = time.monotonic(), random.randint(*WATCH_SECONDS)
                events = self._api.watch_slices(self._selector, version, seconds)
                async with contextlib.aclosing(events):
                    async for event in events:
                        metadata = event["object"]["metadata"]
                        version = metadata["resourceVersion"]
                        if event["type"] != "BOOKMARK":
                            self._events.append((event["type"], metadata["name"], version))
                            self._wake.notify()
                if time.monotonic() - began < seconds - 1:
                    return  # The watch was cut short, for example by an API server that stops for an upgrade.
        except ApiError as error:
            # This keeps a copy. The error's traceback leads back here, and to the connection's 400 KiB of TLS buffers.
            self.watch_error = None if error.status == 410 else ApiError(error.status, str(error))
            if error.status == 403:  # A new list would not help, so the slices are kept up to date without a watch.
                self._wake.notify()
                await asyncio.sleep(self._timing.sweep)
        finally:
            self._watch_is_open = False
            self._wake.notify()
