"""Prepares a claim before its pod is bound to the node, for a driver that sets `prepare_before_binding`.

Such a driver's devices have binding conditions in the ResourceSlices. The scheduler allocates the claim, and then reads
its `status.devices` every 5 s. It binds the pod once the binding condition is true. If the failure condition is true,
or after 10 minutes, it deallocates the claim and starts again (PreBind and PostFilter in
pkg/scheduler/framework/plugins/dynamicresources).

The kubelet knows nothing of the claim until then, so `ClaimBinder` watches claims. The API has no selector for the node
of a claim, so that watch covers the whole cluster. Only the claims that wait for this node are kept in memory.

Each allocation gets one answer, which is stored only in the claim. A new agent therefore takes up exactly the claims
that have none. The answer is never changed, because the scheduler reads it again for each pod that joins the claim.
The garbage collector releases the claims that leave the node, and this module only wakes it.
"""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from devlet.core.admission import Admission
from devlet.core.failed_bindings import FailedBindings
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import ReleasedMeanwhile, as_reason
from devlet.core.timing import Timing
from devlet.kube.api import SLOWEST_RETRY_SECONDS, WATCH_SECONDS, ApiError, Object
from devlet.kube.resource import ResourceApi
from devlet.model.allocation import Claim
from devlet.model.errors import Failure, explain
from devlet.platform.tasks import Backoff, cancel, unexpected
from devlet.platform.telemetry import about
from devlet.plugins.dra.claims.allocation import allocation_of, results_on
from devlet.plugins.dra.claims.preparer import ClaimPreparer
from devlet.plugins.dra.devices import PREPARE_FAILED, PREPARED

log = logging.getLogger(__name__)

# The API server answers this when a watch's resource version is too old.
_EXPIRED = 410
# A lost connection, an expired token and throttling say nothing against that version.
_RESUMABLE = (0, 401, 429)


class _Waiting(NamedTuple):
    allocation: Object
    task: asyncio.Task[None]


class ClaimBinder:
    def __init__(
        self,
        driver: str,
        node: str,
        api: ResourceApi,
        preparer: ClaimPreparer,
        admission: Admission,
        failures: FailedBindings,
        ledger: Ledger,
        timing: Timing,
        slices_caught_up: Callable[[], Awaitable[None]],
    ) -> None:
        self._driver = driver
        self._node = node
        self._api = api
        self._preparer = preparer
        self._admission = admission
        self._failures = failures
        self._ledger = ledger
        self._timing = timing
        self._slices_caught_up = slices_caught_up
        self._waiting: dict[str, _Waiting] = {}
        """By claim UID. An entry outlasts its task until the watch shows the answer, so older events start nothing."""
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        backoff, version, problem = self._backoff(), "", ""
        try:
            while True:
                began, seconds, pause = time.monotonic(), random.randint(*WATCH_SECONDS), 0.0
                try:
                    # A list reads every claim of the cluster, so a broken watch is resumed where that is possible.
                    version = version or await self._list()
                    async with contextlib.aclosing(self._api.watch_claims(version, seconds)) as events:
                        async for event in events:
                            if event["type"] != "BOOKMARK":
                                self._note(event["object"], deleted=event["type"] == "DELETED")
                            version, problem = event["object"]["metadata"]["resourceVersion"], ""
                except ApiError as error:
                    pause = error.retry_after
                    if error.status not in _RESUMABLE:
                        version = ""
                    if error.status != _EXPIRED and str(error) != problem:
                        problem = str(error)
                        log.warning("cannot watch claims, so their pods wait to be scheduled: %s", error)
                if time.monotonic() - began > SLOWEST_RETRY_SECONDS:
                    backoff.reset()
                await asyncio.sleep(max(pause, backoff.next()))
        finally:
            self._waiting.clear()
            await cancel(self._tasks)

    def _backoff(self) -> Backoff:
        return Backoff(self._timing.first_retry, SLOWEST_RETRY_SECONDS)

    async def _list(self) -> str:
        """Note every claim, and return the resource version to watch from."""
        self._waiting = {uid: each for uid, each in self._waiting.items() if not each.task.done()}
        unlisted, version = set(self._waiting), ""
        async for page in self._api.claim_pages():
            version = page["metadata"]["resourceVersion"]
            for found in page["items"]:
                unlisted.discard(found["metadata"]["uid"])
                self._note(found)
        for uid in unlisted:
            self._waiting.pop(uid).task.cancel()
        self._admission.contended.notify()  # The ledger may have claims that were deleted while nothing watched.
        return version

    def _awaited_results(self, found: Object) -> list[Object]:
        """The claim's devices on this node that the scheduler waits for. Empty once the claim has its answer."""
        results = results_on(self._node, self._driver, found)
        entries = (found["status"].get("devices") or ()) if results else ()
        conditions = (c for entry in entries if entry["driver"] == self._driver for c in entry.get("conditions") or ())
        if any(each["type"] in (PREPARED, PREPARE_FAILED) and each["status"] == "True" for each in conditions):
            return []
        return [result for result in results if PREPARED in (result.get("bindingConditions") or ())]

    def _note(self, found: Object, *, deleted: bool = False) -> None:
        """Start or stop the work for one claim. This runs for each change of each claim in the cluster."""
        metadata = found["metadata"]
        uid = metadata["uid"]
        allocation = allocation_of(found) if not deleted and self._awaited_results(found) else None
        if uid in self._waiting and self._waiting[uid].allocation != allocation:
            self._waiting.pop(uid).task.cancel()  # A hook that has begun runs on, and its release follows it.
        if allocation and uid not in self._waiting:
            self._failures.note_claim_moved(uid)
            task = asyncio.create_task(self._serve(Claim(metadata["namespace"], metadata["name"], uid), allocation))
            self._waiting[uid] = _Waiting(allocation, task)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        if deleted or not results_on(self._node, self._driver, found):
            if deleted or allocation_of(found):
                self._failures.note_claim_moved(uid)
            if self._ledger.of_claim(uid):
                self._admission.contended.notify()

    async def _serve(self, claim: Claim, allocation: Object) -> None:
        """Prepare one allocation of the claim, and write the answer."""
        backoff, answer, problem = self._backoff(), None, ""
        with about(claim=claim):
            while True:
                try:
                    # The watch may lag, so each step begins with the claim as it is now.
                    found = await self._api.claim(claim.namespace, claim.name)
                    if not found or found["metadata"]["uid"] != claim.uid or allocation_of(found) != allocation:
                        return None
                    if not self._awaited_results(found):
                        return None
                    if answer:
                        return await self._write(claim, found, answer)
                    answer = await self._prepare(claim, found)
                except ReleasedMeanwhile:  # That release was meant for the claim's earlier allocation.
                    await asyncio.sleep(backoff.next())
                except ApiError as error:
                    if error.status != 409 and str(error) != problem:
                        problem = str(error)
                        log.warning("cannot answer the scheduler, and will try again: %s", error)
                    await asyncio.sleep(max(error.retry_after, backoff.next()))

    async def _prepare(self, claim: Claim, found: Object) -> Object:
        """Returns the condition that tells the scheduler the outcome."""
        log.info("preparing, while the scheduler waits")
        try:
            await self._preparer.prepare_before_binding(claim, found)
            kind, message = PREPARED, ""
        except ReleasedMeanwhile:
            raise
        except Exception as error:
            kind, message = PREPARE_FAILED, as_reason(f"on node {self._node}: {explain(error)}")
            log.warning("cannot prepare, so the claim moves on: %s", explain(error), exc_info=unexpected(error))
            with contextlib.suppress(Failure):  # The scheduler must not find the same device on offer.
                await self._slices_caught_up()
        now = time.strftime("%FT%TZ", time.gmtime())
        return {"type": kind, "status": "True", "reason": kind, "message": message, "lastTransitionTime": now}

    async def _write(self, claim: Claim, found: Object, condition: Object) -> None:
        """The resource version keeps the answer from a later allocation of the same devices.

        The answer has a field manager of its own, so that it and the driver's reports do not replace each other.
        """
        fields = ("driver", "pool", "device", "shareID")
        keys = {tuple((name, each[name]) for name in fields if name in each) for each in self._awaited_results(found)}
        entries = [{**dict(key), "conditions": [condition]} for key in sorted(keys)]
        version = found["metadata"]["resourceVersion"]
        await self._api.apply_device_status(claim, f"devlet-binding-{self._driver}", entries, if_version=version)
