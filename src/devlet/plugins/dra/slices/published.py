"""This node's ResourceSlices as the API server has them, from one list until somebody else writes.

What is published is known from that list and our own writes. The watch only says that somebody else has written, so
a late event can never make us create a slice twice.
"""

import asyncio
import contextlib
import logging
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
from devlet.plugins.dra.slices.plan import Plan, in_safe_order

log = logging.getLogger(__name__)

# So that claims are still read while a large pool goes out.
_WRITES_AT_ONCE = CONCURRENT_REQUESTS // 2


class Published:
    def __init__(self, api: ResourceApi, selector: str, wake: Signal, timing: Timing) -> None:
        """`wake` is notified whenever `is_disturbed` is worth asking."""
        self._api = api
        self._selector = selector
        self._wake = wake
        self._timing = timing
        self._events: list[tuple[str, str, str]] = []
        self._own_writes: set[tuple[str, str]] = set()
        self._watching = True
        self.slices: dict[str, Object] = {}

    @contextlib.asynccontextmanager
    async def following(self) -> AsyncIterator["Published"]:
        found, version = await self._api.slices(self._selector)
        self.slices = {slice["metadata"]["name"]: slice for slice in found}
        async with background(self._watch(version)):
            yield self

    def devices(self) -> list[Object]:
        return [device for slice in self.slices.values() for device in slice["spec"]["devices"]]

    def is_disturbed(self) -> bool:
        """Whether the watch has shown another writer, or has ended. Ask between plans, never during one."""
        events, self._events = self._events, []
        for kind, name, version in events:
            if kind == "DELETED" and name not in self.slices:
                continue
            if kind == "DELETED" or (name, version) not in self._own_writes:
                return True
            self._own_writes.discard((name, version))
        return not self._watching

    async def is_current(self) -> bool:
        """Asks the server, in case the watch has stalled."""
        known = {name: slice["metadata"]["resourceVersion"] for name, slice in self.slices.items()}
        return await self._api.slice_versions(self._selector) == known

    async def carry_out(self, plan: Plan) -> None:
        for slice in plan.delete:
            with meters.get().slice_write("delete"):
                await self._api.delete_slice(slice)
            del self.slices[slice["metadata"]["name"]]
        for writes in in_safe_order(plan.write, self.slices):
            queue = iter(writes)
            writers = (self._write_each(queue) for _ in range(min(_WRITES_AT_ONCE, len(writes))))
            # All of them end before the error is raised, so that the next list sees every write.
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
            list(queue)  # after an error, the other writers stop too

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
                    return  # cut short, as by an API server that stops for an upgrade
        except ApiError as error:
            if error.status == 403:
                log.warning("cannot watch slices, so a wipe is noticed late: %s", error)
                await asyncio.sleep(self._timing.sweep)
        finally:
            self._watching = False
            self._wake.notify()
