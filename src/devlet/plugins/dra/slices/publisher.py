"""Keeps this node's ResourceSlices as they should be, whoever deletes or changes them."""

import asyncio
import logging
import math
import random
import time
from dataclasses import replace
from typing import Any, NamedTuple

from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.timing import Timing
from devlet.core.usage import DeviceUsage
from devlet.kube.access import Access
from devlet.kube.api import SLOWEST_RETRY_SECONDS, ApiError
from devlet.kube.resource import ResourceApi
from devlet.model.driver import Driver
from devlet.model.errors import Failure
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff
from devlet.plugins.dra.slices.inputs import Evictions, Features, SliceInputs, probe, take_stock
from devlet.plugins.dra.slices.offers import NO_TAINTS, needs_features, offer
from devlet.plugins.dra.slices.plan import Pool, plan_slices
from devlet.plugins.dra.slices.published import Published

log = logging.getLogger(__name__)

# From here on, taking stock takes long enough to hold up the call that caused it.
_MANY_HOLDERS = 100
_PROBE_INDEX = 9999


class _Inputs(NamedTuple):
    """While these stay equal, there is nothing to write."""

    inventory_changes: int
    stock: SliceInputs
    evicting: frozenset[str]


class Publisher:
    def __init__(
        self,
        driver: Driver[Any],
        access: Access,
        api: ResourceApi,
        usage: DeviceUsage,
        ledger: Ledger,
        inventory: Inventory,
        timing: Timing,
    ) -> None:
        self._driver = driver.name
        self._access = access
        self._api = api
        self._usage = usage
        self._ledger = ledger
        self._inventory = inventory
        self._timing = timing
        self._selector = f"spec.driver={driver.name},spec.nodeName={access.node_name}"
        self._wake = Signal()
        self._wary_until = 0.0
        self._wipe_expected = False
        self._evictions = Evictions(usage, ledger, inventory, driver)
        self._features: Features | None = None
        self._fallbacks: set[str] = set()
        self._written_for: _Inputs | None = None
        self._written = Signal()
        self.problem: str | None = "its devices are not published yet"

    def expect_wipe(self) -> None:
        self._wary_until = time.monotonic() + self._timing.wipe_window
        self._wipe_expected = True
        self._wake.notify()

    async def caught_up(self, seconds: float) -> None:
        if not await self._written.until(lambda: self._written_for == self._inputs(), seconds):
            raise Failure(f"the slices do not show the change yet: {self.problem or 'the API server is slow'}")

    async def run(self) -> None:
        backoff = Backoff(self._timing.first_retry, SLOWEST_RETRY_SECONDS)
        self._evictions.update()
        inventory = self._inventory
        with self._usage.changed.calling(self._wake.notify), inventory.changed.calling(self._evictions.update):
            while True:
                began, pause = time.monotonic(), 0.0
                try:
                    await self._follow()
                except ApiError as error:
                    pause = error.retry_after * random.uniform(1, 1.25)
                    if error.status not in (404, 409) and self.problem != (problem := f"cannot publish: {error}"):
                        self.problem = problem
                        log.warning("%s", problem)
                if time.monotonic() - began > SLOWEST_RETRY_SECONDS:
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
        self._wipe_expected = False
        self._written_for = self._features = None  # the cluster may have been upgraded
        await self._api.refresh()
        pool = await self._pool()
        async with Published(self._api, self._selector, self._wake, self._timing).following() as published:
            self._evictions.resume(published.devices())
            check_at = time.monotonic() + self._timing.wipe_check
            while True:
                seen = self._wake.count
                if (inputs := self._inputs()) != self._written_for:
                    await self._write(pool, published, inputs)
                    self._written_for = inputs
                    self._written.notify()
                if self._wipe_expected or published.is_disturbed():
                    return
                wary = time.monotonic() < self._wary_until
                if wary and time.monotonic() >= check_at:
                    check_at = time.monotonic() + self._timing.wipe_check
                    if not await published.is_current():
                        return
                due = min(self._evictions.next_at(inputs.evicting), check_at if wary else math.inf)
                await self._wake.wait(seen, None if due == math.inf else due - time.monotonic())
                if len(self._ledger.records) >= _MANY_HOLDERS:
                    await asyncio.sleep(self._timing.answer_first)

    def _inputs(self) -> _Inputs:
        return _Inputs(
            self._inventory.changed.count, take_stock(self._usage, self._ledger, self._inventory), self._evictions.due()
        )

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

    async def _write(self, pool: Pool, published: Published, inputs: _Inputs) -> None:
        _, stock, evicting = inputs
        devices = list(self._inventory.snapshot.devices.values())
        resources = {device.resource for device in devices}
        pool = replace(pool, restricted=any(map(self._inventory.allowed.restricts, resources)))
        if self._features is None and (self._evictions.wanted or needs_features(devices, stock)):
            self._features = await self._probe(pool)
        created, used = False, None
        while used != (features := self._features or Features()):  # again if the server dropped a field
            used, wanted = features, offer(self._driver, devices, stock, features, evicting)
            self._say(wanted.fallbacks | ({NO_TAINTS} if self._evictions.wanted and not features.taints else set()))
            plan = plan_slices(pool, wanted.bundles, published.slices)
            await published.carry_out(plan)
            for sent in plan.write:
                stored = published.slices[sent["metadata"]["name"]]
                self._features = self._features and self._features.less_dropped(sent["spec"], stored["spec"])
            created = created or any("resourceVersion" not in slice["metadata"] for slice in plan.write)
        if self.problem or created:
            log.info("published %d devices in %d slices", len(published.devices()), len(published.slices))
        self.problem = None
