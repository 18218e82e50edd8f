"""Keeps this node's ResourceSlices up to date, whoever deletes or changes them.

The publisher lists the slices, and then writes whenever the devices or their holders change. When somebody else has
written, it lists them again.

Publishing once is not enough, because the kubelet wipes slices. It deletes all of its node's slices when it starts, and
a driver's slices after that driver deregisters. It retries a failed wipe for minutes, so a wipe can arrive after the
driver has registered again (pkg/kubelet/cm/dra/plugin).
"""

import asyncio
import logging
import random
import time
from dataclasses import replace
from typing import Any, NamedTuple

from devlet.core.eviction_timers import EvictionTimers
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.timing import Timing
from devlet.core.usage import DeviceUsage
from devlet.kube.access import Access
from devlet.kube.api import SLOWEST_RETRY_SECONDS, ApiError, Object
from devlet.kube.resource import ResourceApi
from devlet.model.driver import Driver
from devlet.model.errors import Failure
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff
from devlet.plugins.dra.devices import all_names
from devlet.plugins.dra.slices.inputs import Features, SliceInputs, slice_inputs
from devlet.plugins.dra.slices.offers import BINDING_FIELDS, NO_BINDING, OfferBuilder, needs_features
from devlet.plugins.dra.slices.plan import Pool, plan_slices
from devlet.plugins.dra.slices.published import PublishedSlices

log = logging.getLogger(__name__)

NOT_PUBLISHED = "its devices are not published yet"
# With this many allocations, gathering the inputs takes long enough to delay the kubelet call that changed them.
_MANY_ALLOCATIONS = 100
# Gives the dry run's slice a name that no real slice has.
_PROBE_SLICE_INDEX = 9999
# Somebody else has deleted or changed a slice. Listing the slices again resolves that.
_STALE_STATUSES = (404, 409)
# If it has not after this many tries in a row, the status has another cause, and is reported.
_STALE_TRIES = 5
# Without these the agent could not answer a binding condition, and the scheduler would never bind a pod.
_BINDING_RIGHTS = (("list", "resourceclaims"), ("watch", "resourceclaims"), ("patch", "resourceclaims/status"))


class _State(NamedTuple):
    """Everything that the slices are made from. While it stays equal, there is nothing to write."""

    inventory_changes: int
    inputs: SliceInputs
    evicting: frozenset[str]


async def _probe_features(api: ResourceApi, empty_slice: Object, *, binding: bool) -> Features:
    """Create a slice that has every optional field as a dry run, and see which fields the API server keeps."""
    counters = {"probe": {"value": "1"}}
    fields: list[Object] = [
        {"taints": [{"key": "probe", "effect": "NoSchedule"}]},
        {"allowMultipleAllocations": True},
        {"consumesCounters": [{"counterSet": "probe", "counters": counters}]},
        *([BINDING_FIELDS] if binding else []),
    ]
    every = Features(taints=True, sharing=True, binding=binding)
    # Each device has an attribute, because 1.31 drops all of the fields above and then refuses an empty device.
    devices = [{"name": f"probe-{n}", "attributes": {"probe": {"int": n}}, **own} for n, own in enumerate(fields)]
    apart = {**empty_slice["spec"], "devices": devices}
    together = {**apart, "sharedCounters": [{"name": "probe", "counters": counters}]}
    try:
        stored = await api.try_slice({**empty_slice, "spec": together})
        return replace(every, counters="with devices").without_dropped(together, stored["spec"])
    except ApiError as error:
        if error.status != 422:  # From 1.35, a slice that has both devices and counters is invalid.
            raise
    stored = await api.try_slice({**empty_slice, "spec": apart})
    return replace(every, counters="apart").without_dropped(apart, stored["spec"])


class SlicePublisher:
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
        self._wants_binding = driver.prepare_before_binding
        self.has_binding = asyncio.Event()
        """Set before the first device with binding conditions is published."""
        self._access = access
        self._api = api
        self._usage = usage
        self._ledger = ledger
        self._inventory = inventory
        self._timing = timing
        self._wake = Signal()
        self._wipe_possible_until = 0.0
        self._must_list_again = False
        self._evictions = EvictionTimers(driver.evict_after_seconds, usage, ledger, inventory, timing)
        self.has_taints: bool | None = None
        """Whether the cluster had device taints at the last write. None if no offer has depended on that."""
        self._features: Features | None = None
        """None until an offer needs them."""
        self._warned: set[str] = set()
        self._published: PublishedSlices | None = None
        self._failed_tries = 0
        self._written_state: _State | None = None
        self._written = Signal()
        self.problem: str | None = NOT_PUBLISHED

    def expect_wipe(self) -> None:
        """Call this at each registration, which may mean that the kubelet has just started."""
        self._wipe_possible_until = time.monotonic() + self._timing.wipe_window
        self._must_list_again = True
        self._wake.notify()

    def published_names(self) -> list[list[str]]:
        """The device names in each slice, in the order in which the scheduler tries them."""
        slices = self._published.slices.values() if self._published else ()
        return [[device["name"] for device in slice["spec"]["devices"]] for slice in slices]

    async def caught_up(self, seconds: float) -> None:
        if not await self._written.until(lambda: self._written_state == self._state(), seconds):
            raise Failure(f"the slices do not show the change yet: {self.problem or 'the API server is slow'}")

    async def run(self) -> None:
        backoff = Backoff(self._timing.first_retry, SLOWEST_RETRY_SECONDS)
        with self._usage.changed.calling(self._wake.notify), self._evictions.running(self._wake.notify):
            while True:
                began, pause = time.monotonic(), 0.0
                try:
                    await self._list_and_maintain()
                except ApiError as error:
                    pause = error.retry_after * random.uniform(1, 1.25)
                    self._failed_tries += 1
                    is_stale = error.status in _STALE_STATUSES and self._failed_tries < _STALE_TRIES
                    if not is_stale and self.problem != (problem := f"cannot publish: {error}"):
                        self.problem = problem
                        log.warning("%s", problem)
                if time.monotonic() - began > SLOWEST_RETRY_SECONDS:
                    backoff.reset()
                    # When an API server stops, every node's watch ends at once. The jitter spreads out their lists.
                    await asyncio.sleep(max(pause, random.uniform(0, self._timing.first_retry)))
                else:  # The backoff also slows down a fight with another writer of the same slices.
                    watch_error = self._published and self._published.watch_error
                    is_failing = self.problem or (watch_error and watch_error.status)
                    await asyncio.sleep(max(pause, backoff.next() if is_failing else min(backoff.next(), 1)))

    async def _pool(self) -> Pool:
        """The Node owns the slices. It is read at every list, because a Node that is created again has a new UID."""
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

    async def _list_and_maintain(self) -> None:
        """List the slices and keep them up to date. Return once that list may be stale."""
        self._must_list_again = False
        self._written_state = self._features = None  # The cluster may have been upgraded since the last list.
        await self._api.refresh()
        pool = await self._pool()
        published = PublishedSlices(self._api, pool, self._wake, self._timing)
        async with published.watching():
            self._published = published
            self._keep_eviction_taints(published)
            check_at = time.monotonic() + self._timing.wipe_check
            while True:
                seen = self._wake.count
                if (state := self._state()) != self._written_state:
                    await self._write(pool, published, state)
                    self._written_state = state
                    self._written.notify()
                if (error := published.watch_error) and error.status:  # A lost connection shows in the next list.
                    self._warn_once({f"cannot watch slices, so their deletion by the kubelet is noticed late: {error}"})
                if self._must_list_again or published.may_be_stale():
                    return
                # While a wipe is likely, the slices are polled too, in case the watch has stalled.
                polling = time.monotonic() < self._wipe_possible_until
                if polling and time.monotonic() >= check_at:
                    check_at = time.monotonic() + self._timing.wipe_check
                    if not await published.matches_server():
                        return
                await self._wake.wait(seen, check_at - time.monotonic() if polling else None)
                if len(self._ledger.records) >= _MANY_ALLOCATIONS:
                    await asyncio.sleep(self._timing.answer_first)

    def _keep_eviction_taints(self, published: PublishedSlices) -> None:
        """Removing an earlier agent's NoExecute taint would reset the timers of pods that tolerate it for a while."""
        entries = published.devices()
        if tainted := {
            each["name"] for each in entries for t in each.get("taints") or () if t["effect"] == "NoExecute"
        }:
            self._evictions.resume(lambda device: not tainted.isdisjoint(all_names(device)))

    def _state(self) -> _State:
        inputs = slice_inputs(self._usage, self._ledger, self._inventory)
        return _State(self._inventory.changed.count, inputs, self._evictions.due)

    async def _find_features(self, pool: Pool) -> Features:
        try:
            empty = pool.slice(_PROBE_SLICE_INDEX, [], generation=1, count=1)
            features = await _probe_features(self._api, empty, binding=self._wants_binding)
        except ApiError as error:
            if error.transient or error.status in _STALE_STATUSES:
                raise
            self._warn_once({f"a dry run of creating a slice is refused, so no optional part of DRA is used: {error}"})
            return Features()
        if features.binding and await self._may_answer_binding():
            self.has_binding.set()
            return features
        if self._wants_binding and not features.binding:
            self._warn_once({NO_BINDING})
        return replace(features, binding=False)

    async def _may_answer_binding(self) -> bool:
        for verb, resource in _BINDING_RIGHTS:
            if not await self._api.is_allowed(verb, resource):
                fix = f"allow '{verb}' on {resource} by applying the manifests again, and restart the agent"
                self._warn_once({f"prepare starts only when the kubelet asks; {fix}"})
                return False
        return True

    def _warn_once(self, warnings: set[str]) -> None:
        for warning in sorted(warnings - self._warned):
            log.warning("%s", warning)
        self._warned |= warnings

    async def _write(self, pool: Pool, published: PublishedSlices, state: _State) -> None:
        devices = list(self._inventory.snapshot.devices.values())
        resources = {device.resource for device in devices}
        pool = replace(pool, restricted=any(map(self._inventory.allowed.restricts, resources)))
        if self._features is None and (self._wants_binding or state.evicting or needs_features(devices, state.inputs)):
            self._features = await self._find_features(pool)
        created, used = False, None
        # If the API server drops a field from a write, the offer is made again without that feature.
        while used != (features := self._features or Features()):
            used = features
            offer = OfferBuilder(self._driver, state.inputs, features, state.evicting).build(devices)
            self._warn_once(offer.warnings)
            plan = plan_slices(pool, offer.bundles, published.slices)
            await published.apply(plan)
            for sent in plan.write:
                stored = published.slices[sent["metadata"]["name"]]
                self._features = self._features and self._features.without_dropped(sent["spec"], stored["spec"])
            created = created or any("resourceVersion" not in slice["metadata"] for slice in plan.write)
        self.has_taints = self._features.taints if self._features else None
        if self.problem or created:
            log.info("published %d devices in %d slices", len(published.devices()), len(published.slices))
        self.problem, self._failed_tries = None, 0
