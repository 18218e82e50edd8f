"""Keeps this node's ResourceSlices as they should be, whoever deletes or changes them."""

import asyncio
import contextlib
import logging
import random
import time
from collections import Counter

from devlet.core.lifecycle import Lifecycle
from devlet.core.timing import Timing
from devlet.dra.slices import Pool, entries, plan_slices, slot_names
from devlet.kube.access import Access, ApiError, Object
from devlet.kube.resource import ResourceApi
from devlet.model.allocation import DRA
from devlet.system.meters import meters
from devlet.system.signal import Signal
from devlet.system.tasks import Backoff, background

log = logging.getLogger(__name__)

_WATCH_SECONDS = (300, 600)
# Slices are due back within 10 s of the API server's return.
_SLOWEST_RETRY_SECONDS = 8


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
        self.problem: str | None = "its devices are not published yet"

    def expect_wipe(self) -> None:
        self._wary_until = time.monotonic() + self._timing.wipe_window
        self._events.append(("REGISTERED", "", ""))
        self._wake.notify()

    async def run(self) -> None:
        backoff = Backoff(self._timing.first_retry, _SLOWEST_RETRY_SECONDS)
        with self._lifecycle.changed.calling(self._wake.notify):
            while True:
                began, pause = time.monotonic(), 0.0
                try:
                    await self._follow()
                except ApiError as error:
                    pause = error.retry_after
                    if error.status not in (404, 409) and self.problem != (problem := f"cannot publish: {error}"):
                        self.problem = problem
                        log.warning("%s", problem)
                if time.monotonic() - began > _SLOWEST_RETRY_SECONDS:
                    backoff.reset()
                    await asyncio.sleep(pause)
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
        pool, (found, version) = await self._pool(), await self._api.slices(self._selector)
        self._published = {slice["metadata"]["name"]: slice for slice in found}
        self._watching, written_for, checked = True, None, time.monotonic()
        async with background(self._watch(version)):
            while True:
                seen = self._wake.count
                if (inputs := self._inputs()) != written_for:
                    await self._write(pool)
                    written_for = inputs
                if self._disturbed():
                    return
                wary = time.monotonic() < self._wary_until
                if wary and time.monotonic() >= checked + self._timing.wipe_check:
                    checked = time.monotonic()
                    known = {name: slice["metadata"]["resourceVersion"] for name, slice in self._published.items()}
                    if await self._api.slice_versions(self._selector) != known:
                        return
                await self._wake.wait(seen, checked + self._timing.wipe_check - time.monotonic() if wary else None)

    def _disturbed(self) -> bool:
        events, self._events = self._events, []
        for kind, name, version in events:
            if kind == "DELETED" and name not in self._published:
                continue
            if kind == "DELETED" or (name, version) not in self._own_writes:
                return True
            self._own_writes.discard((name, version))
        return not self._watching

    def _inputs(self) -> tuple[int, dict[str, int], set[str], set[str]]:
        holdings = self._lifecycle.holdings
        withheld = Counter(holdings.withheld(DRA))
        for record in self._lifecycle.ledger.records.values():
            for old in record.devices if record.api == DRA and not record.admin else ():
                # When its shares change, a name that a claim holds may go. That claim still takes a share.
                if (new := holdings.device(old.id)) and new.shares != old.shares:
                    names = set(slot_names(new))
                    withheld.update(id for slot, id in record.slots.items() if id == old.id and slot not in names)
        claims = [record for id in withheld for record in self._lifecycle.ledger.holders(id) if record.api == DRA]
        held = {slot for record in claims for slot in record.slots}
        return self._lifecycle.inventory.changed.count, withheld, holdings.unserviceable(), held

    async def _write(self, pool: Pool) -> None:
        _, withheld, unusable, held = self._inputs()
        wanted = entries(self._lifecycle.inventory.snapshot.devices.values(), held, withheld, unusable)
        plan = plan_slices(pool, wanted, self._published)
        for slice in plan.delete:
            with meters.get().slice_write("delete"):
                await self._api.delete_slice(slice)
            del self._published[slice["metadata"]["name"]]
        for slice in plan.write:
            with meters.get().slice_write("update" if "resourceVersion" in slice["metadata"] else "create"):
                stored = await self._api.write_slice(slice)
            self._published[stored["metadata"]["name"]] = stored
            self._own_writes.add((stored["metadata"]["name"], stored["metadata"]["resourceVersion"]))
        if self.problem or any("resourceVersion" not in slice["metadata"] for slice in plan.write):
            offered = sum(entry is not None for entry in wanted.values())
            log.info("published %d devices in %d slices", offered, len(self._published))
        self.problem = None

    async def _watch(self, version: str) -> None:
        try:
            while True:
                began = time.monotonic()
                events = self._api.watch_slices(self._selector, version, random.randint(*_WATCH_SECONDS))
                async with contextlib.aclosing(events):
                    async for event in events:
                        metadata = event["object"]["metadata"]
                        version = metadata["resourceVersion"]
                        if event["type"] != "BOOKMARK":
                            self._events.append((event["type"], metadata["name"], version))
                            self._wake.notify()
                if time.monotonic() - began < _SLOWEST_RETRY_SECONDS:
                    return  # cut short: let the list's backoff set the pace
        except ApiError as error:
            if error.status == 403:
                log.warning("cannot watch slices, so a wipe is noticed late: %s", error)
                await asyncio.sleep(self._timing.sweep)
        finally:
            self._watching = False
            self._wake.notify()
