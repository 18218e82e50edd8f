"""Keeps this node's ResourceSlices as they should be, whoever deletes or changes them."""

import asyncio
import contextlib
import logging
import math
import random
import time
from collections.abc import Iterator

from devlet.core.lifecycle import Lifecycle
from devlet.core.timing import Timing
from devlet.dra.evictions import Evictions
from devlet.dra.features import Features, probe
from devlet.dra.offers import NO_TAINTS, needs_features, offer
from devlet.dra.slices import Plan, Pool, in_safe_order, plan_slices
from devlet.dra.stock import Stock, take_stock
from devlet.kube.access import Access, ApiError, Object
from devlet.kube.resource import ResourceApi
from devlet.model.errors import Failure
from devlet.system.meters import meters
from devlet.system.signal import Signal
from devlet.system.tasks import Backoff, background

log = logging.getLogger(__name__)

_WATCH_SECONDS = (300, 600)
# Slices are due back within 10 s of the API server's return.
_SLOWEST_RETRY_SECONDS = 8
# Half of the client's connections, so that claims are still read while a large pool goes out.
_WRITES_AT_ONCE = 4
_PROBE_INDEX = 9999

_Inputs = tuple[int, Stock, frozenset[str]]


class Publisher:
    """The watch only says that somebody else has written. What is published is known from lists and our own writes,
    so a late event can never make us create a slice twice."""

    def __init__(self, driver: str, access: Access, api: ResourceApi, lifecycle: Lifecycle, timing: Timing) -> None:
        self._driver = driver
        self._access = access
        self._api = api
        self._lifecycle = lifecycle
        self._timing = timing
        self._selector = f"spec.driver={driver},spec.nodeName={access.node_name}"
        self._wake = Signal()
        self._published: dict[str, Object] = {}
        self._events: list[tuple[str, str, str]] = []
        self._own_writes: set[tuple[str, str]] = set()
        self._watching = False
        self._wary_until = 0.0
        self._evictions = Evictions(lifecycle)
        self._features: Features | None = None
        self._fallbacks: set[str] = set()
        self._written_for: _Inputs | None = None
        self._written = Signal()
        self.problem: str | None = "its devices are not published yet"

    def expect_wipe(self) -> None:
        self._wary_until = time.monotonic() + self._timing.wipe_window
        self._events.append(("REGISTERED", "", ""))
        self._wake.notify()

    async def caught_up(self, seconds: float) -> None:
        if not await self._written.until(lambda: self._written_for == self._inputs(), seconds):
            raise Failure(f"the slices do not show the change yet: {self.problem or 'the API server is slow'}")

    async def run(self) -> None:
        backoff = Backoff(self._timing.first_retry, _SLOWEST_RETRY_SECONDS)
        self._evictions.update()
        inventory = self._lifecycle.inventory
        with self._lifecycle.changed.calling(self._wake.notify), inventory.changed.calling(self._evictions.update):
            while True:
                began, pause = time.monotonic(), 0.0
                try:
                    await self._follow()
                except ApiError as error:
                    pause = error.retry_after * random.uniform(1, 1.25)
                    if error.status not in (404, 409) and self.problem != (problem := f"cannot publish: {error}"):
                        self.problem = problem
                        log.warning("%s", problem)
                if time.monotonic() - began > _SLOWEST_RETRY_SECONDS:
                    backoff.reset()
                    # Every node's watch ends at the same moment when an API server stops.
                    await asyncio.sleep(max(pause, random.uniform(0, self._timing.first_retry)))
                else:  # also keeps a fight with another writer slow
                    await asyncio.sleep(max(pause, backoff.next() if self.problem else min(backoff.next(), 1)))

    async def _pool(self) -> Pool:
        """The owner is read with every list, as a Node that is made again has another UID."""
        try:
            uid = (await self._access.node())["metadata"]["uid"]
        except ApiError as error:
            if error.status == 404:
                raise ApiError(0, f"there is no node {self._access.node_name}; check --node-name") from None
            if error.status != 403:
                raise
            if self.problem:
                log.warning("the slices will outlast their node; allow 'get' on nodes: %s", error)
            uid = None
        return Pool(self._driver, self._access.node_name, uid)

    async def _follow(self) -> None:
        """List, then keep the slices right until something shows that our picture of them is out of date."""
        self._events.clear()
        self._own_writes.clear()
        self._written_for = self._features = None  # the cluster may have been upgraded
        await self._api.refresh()
        pool, (found, version) = await self._pool(), await self._api.slices(self._selector)
        self._published = {slice["metadata"]["name"]: slice for slice in found}
        devices = (device for slice in found for device in slice["spec"]["devices"])
        self._evictions.resume(
            {d["name"] for d in devices for t in d.get("taints") or () if t["effect"] == "NoExecute"}
        )
        self._watching, checked = True, time.monotonic()
        async with background(self._watch(version)):
            while True:
                seen = self._wake.count
                if (inputs := self._inputs()) != self._written_for:
                    await self._write(pool, inputs)
                    self._written_for = inputs
                    self._written.notify()
                if self._disturbed():
                    return
                wary = time.monotonic() < self._wary_until
                if wary and time.monotonic() >= checked + self._timing.wipe_check:
                    checked = time.monotonic()
                    known = {name: slice["metadata"]["resourceVersion"] for name, slice in self._published.items()}
                    if await self._api.slice_versions(self._selector) != known:
                        return
                due = min(self._evictions.next_at(inputs[2]), checked + self._timing.wipe_check if wary else math.inf)
                await self._wake.wait(seen, None if due == math.inf else due - time.monotonic())

    def _disturbed(self) -> bool:
        events, self._events = self._events, []
        for kind, name, version in events:
            if kind == "DELETED" and name not in self._published:
                continue
            if kind == "DELETED" or (name, version) not in self._own_writes:
                return True
            self._own_writes.discard((name, version))
        return not self._watching

    def _inputs(self) -> _Inputs:
        return self._lifecycle.inventory.changed.count, take_stock(self._lifecycle), self._evictions.due()

    async def _probe(self, pool: Pool) -> Features:
        try:
            return await probe(self._api, pool.slice(_PROBE_INDEX, [], generation=1, count=1))
        except ApiError as error:
            if error.transient or error.status in (404, 409):
                raise
            self._say({f"a dry run of creating a slice is refused, so no optional part of DRA is used: {error}"})
            return Features()

    def _say(self, fallbacks: set[str]) -> None:
        for fallback in sorted(fallbacks - self._fallbacks):
            log.warning("%s", fallback)
        self._fallbacks |= fallbacks

    async def _write(self, pool: Pool, inputs: _Inputs) -> None:
        _, stock, evicting = inputs
        devices = list(self._lifecycle.inventory.snapshot.devices.values())
        if self._features is None and (self._evictions.wanted or needs_features(devices, stock)):
            self._features = await self._probe(pool)
        created, used = False, None
        while used != (features := self._features or Features()):  # again if the server dropped a field
            used, wanted = features, offer(self._driver, devices, stock, features, evicting)
            self._say(wanted.fallbacks | ({NO_TAINTS} if self._evictions.wanted and not features.taints else set()))
            plan = plan_slices(pool, wanted.bundles, self._published)
            await self._carry_out(plan)
            created = created or any("resourceVersion" not in slice["metadata"] for slice in plan.write)
        if self.problem or created:
            offered = sum(len(slice["spec"]["devices"]) for slice in self._published.values())
            log.info("published %d devices in %d slices", offered, len(self._published))
        self.problem = None

    async def _carry_out(self, plan: Plan) -> None:
        for slice in plan.delete:
            with meters.get().slice_write("delete"):
                await self._api.delete_slice(slice)
            del self._published[slice["metadata"]["name"]]
        for writes in in_safe_order(plan.write, self._published):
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
                self._published[stored["metadata"]["name"]] = stored
                self._own_writes.add((stored["metadata"]["name"], stored["metadata"]["resourceVersion"]))
                self._features = self._features and self._features.less_dropped(slice["spec"], stored["spec"])
        finally:
            list(queue)  # after an error, the other writers stop too

    async def _watch(self, version: str) -> None:
        try:
            while True:
                began, seconds = time.monotonic(), random.randint(*_WATCH_SECONDS)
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
