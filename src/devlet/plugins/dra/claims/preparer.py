"""Prepares and unprepares one ResourceClaim.

The kubelet's call names only the claim. A prepare reads the claim from the API server and makes a record for each of
its requests. The core's `Lifecycle` stores these in the ledger, the agent's durable account of who holds what, and runs
the driver's hooks. The answer is the claim's CDI IDs.

Both calls may be repeated, and may overlap for one claim (pkg/kubelet/cm/dra/manager.go). A repeated prepare returns
the same IDs and writes the CDI file again, because a reboot empties its folder. Devices are released only after the
claim's pods have stopped.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from devlet.core.admission import Admission
from devlet.core.database import written
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import Lifecycle, ReleasedMeanwhile
from devlet.core.params import ParamsSchema
from devlet.core.record import Record
from devlet.core.timing import Timing
from devlet.core.usage import DeviceUsage, unsafe_to_open
from devlet.kube.api import ApiError, Object
from devlet.kube.resource import ResourceApi
from devlet.kubelet.proto import dra_pb2 as wire
from devlet.model.allocation import Claim
from devlet.model.driver import Driver
from devlet.model.errors import Failure
from devlet.model.extensions import ChecksParams
from devlet.model.namespaces import refusal
from devlet.platform.tasks import Backoff, in_thread
from devlet.plugins.dra.claims.allocation import by_claim, wanted_records
from devlet.plugins.dra.claims.cdi_files import CdiSpecFiles
from devlet.plugins.dra.claims.garbage_collector import ClaimGarbageCollector
from devlet.plugins.dra.devices import UNKNOWN_SHARE, device_name_of, share_id_of

log = logging.getLogger(__name__)


def _is_incomplete(record: Record) -> bool:
    """True for a record that was adopted from a running pod, and may lack something that only its claim says."""
    adopted = bool(record.prepared_boot) and record.edits is None
    return (adopted and not record.dra.admin) or UNKNOWN_SHARE in map(share_id_of, record.slots)


class ClaimPreparer:
    def __init__(
        self,
        driver: Driver[Any],
        node: str,
        api: ResourceApi,
        lifecycle: Lifecycle,
        admission: Admission,
        usage: DeviceUsage,
        ledger: Ledger,
        inventory: Inventory,
        params: ParamsSchema,
        cdi_files: CdiSpecFiles,
        collector: ClaimGarbageCollector,
        timing: Timing,
        check_attachable: Callable[[Object, float], Awaitable[None]] | None,
    ) -> None:
        self._driver = driver
        self._node = node
        self._api = api
        self._lifecycle = lifecycle
        self._admission = admission
        self._usage = usage
        self._ledger = ledger
        self._inventory = inventory
        self._params = params
        self._cdi_files = cdi_files
        self._collector = collector
        self._claim_pods = collector.claim_pods
        self._timing = timing
        self._check_attachable = check_attachable
        """For a driver with an `attach` hook: raises `Failure` if the claim could not be attached to its pod."""
        self._answered_records: dict[str, set[str]] = {}
        """By claim UID, the record IDs of the last answer. After a crash the ledger may have only some of them."""
        self._unprepared_at: dict[str, float] = {}
        """By claim UID, when each recent unprepare came, oldest first."""
        self._unsaved_pods: set[str] = set()
        """The UIDs of the claims whose records may name a pod in memory that they do not name on disk."""

    async def prepare(self, claim: Claim, deadline: float) -> list[wire.Device]:
        if self._was_overtaken_by_unprepare(claim):
            raise Failure(f"claim {claim} has been unprepared since this call was made")
        await self._admission.wait_until_open(deadline)
        await self._inventory.before_use(deadline)
        if records := self._still_prepared(claim):
            self._collector.note_prepared(records, records)
            return self._answer(claim, records)
        found = await self._fetch(claim, deadline)
        wanted = await self._checked_records(claim, found, deadline)
        await self._release_earlier_allocation(claim, wanted, deadline, attrgetter("slots"))
        records = await self._lifecycle.prepare(wanted, deadline, wait_if_held=True)
        await self._save_new_pods(claim, records, wanted)
        # No `await` may follow, or the garbage collector could release the records before they are in the answer.
        self._collector.note_prepared(records, wanted)
        self._report_again_if_status_is_lost(found, records)
        self._remember_answer(claim, records)
        return self._answer(claim, records)

    async def _save_new_pods(self, claim: Claim, records: Sequence[Record], wanted: Sequence[Record]) -> None:
        """Records that were prepared before binding, or for an earlier pod, must name this pod before it starts.

        If the pod is force-deleted while no agent runs, nothing else may tell the next agent that it has the devices.
        The write needs no sync, because a power cut ends the pod too.
        """
        if any({*fresh.pod_uids} - {*record.pod_uids} for record, fresh in zip(records, wanted, strict=True)):
            self._unsaved_pods.add(claim.uid)
        if claim.uid in self._unsaved_pods:
            self._collector.note_prepared(records, wanted)
            await written(self._ledger.save(*records, sync=False))
            self._unsaved_pods.discard(claim.uid)
            if not all(map(self._ledger.is_ready, records)):
                raise ReleasedMeanwhile

    async def prepare_before_binding(self, claim: Claim, found: Object) -> None:
        """Prepare a claim that the scheduler waits for, however long the hook takes.

        The records name no pod, because the pod may yet go elsewhere. The kubelet's prepare adds it.
        """
        deadline = time.monotonic() + self._timing.allocate_wait
        await self._inventory.before_use(deadline)
        wanted = await self._checked_records(claim, found, deadline)
        for record in wanted:
            record.pod, record.pod_uids = "", ()
            if isinstance(self._driver, ChecksParams) and not record.dra.admin:
                params = self._params.build(record.params)
                await in_thread(partial(self._driver.check_params, params, record.dra.set_by_claim))
        # The claim may have the same devices as before, from a class whose parameters have been edited since.
        deadline = time.monotonic() + self._timing.binding
        await self._release_earlier_allocation(claim, wanted, deadline, attrgetter("slots", "params"))
        try:
            deadline = time.monotonic() + self._timing.prompt
            records = await self._lifecycle.prepare(wanted, deadline, wait_if_held=True, wait_for_hook=True)
            self._collector.note_prepared(records, wanted)
            self._report_again_if_status_is_lost(found, records)
            # A device that was flashed or reset may take a moment to be found again.
            await self._usage.changed.until(lambda: not self._unusable(records), self._timing.allocate_wait)
            if not all(map(self._ledger.is_ready, records)):
                raise ReleasedMeanwhile
            if problem := self._unusable(records):
                raise Failure(problem)
        except ReleasedMeanwhile:
            raise
        except Failure as error:
            self._give_up(claim, str(error))
            raise
        finally:
            self._unreserve(claim)

    def _give_up(self, claim: Claim, reason: str) -> None:
        """Keep the devices that failed from the scheduler's next choice, and release what no pod was given."""
        records = [record for record in self._ledger.of_claim(claim.uid) if not record.releasing]
        if not all(map(self._ledger.is_ready, records)):
            self._usage.withholding.failed_bindings.note_failure(claim, records, reason)
        for record in records:
            if not record.pod_uids:
                self._lifecycle.begin_release(record)

    async def _checked_records(self, claim: Claim, found: Object, deadline: float) -> list[Record]:
        """The records that the claim asks for. Raises if it may not have them, before any hook has run."""
        if self._check_attachable:
            await self._check_attachable(found, deadline)
        known = self._ledger.of_claim(claim.uid)
        wanted = self._wanted_records(claim, found, known)
        for record in wanted:
            record.dra.has_metadata = self._driver.metadata_file
        self._complete_adopted(known, wanted)
        self._check_namespace(claim, known, wanted)
        return wanted

    async def _release_earlier_allocation(
        self, claim: Claim, wanted: Sequence[Record], deadline: float, compared: Callable[[Record], object]
    ) -> None:
        """The claim may have been allocated again, with no unprepare from the kubelet in between."""
        known, now = self._ledger.of_claim(claim.uid), {record.id: compared(record) for record in wanted}
        if any(compared(record) != now.get(record.id) for record in known):
            await self._claim_pods.wait_until_stopped(claim, known, deadline)
            await self._lifecycle.release(known, deadline)

    def _unreserve(self, claim: Claim) -> None:
        for record in [record for record in self._ledger.reserved.values() if record.dra.claim == claim]:
            self._admission.unreserve(record.id)

    async def unprepare(self, claim: Claim, deadline: float) -> None:
        """Works with no API server, since the claim may be gone. It succeeds for a claim that was never prepared."""
        self._answered_records.pop(claim.uid, None)
        self._unsaved_pods.discard(claim.uid)
        self._remember_unprepare(claim)
        self._unreserve(claim)
        records = self._ledger.of_claim(claim.uid)
        await self._claim_pods.wait_until_stopped(claim, records, deadline)
        await self._lifecycle.release(records, deadline)

    async def complete_adopted_claims(self) -> None:
        """Read the claims that were adopted from running pods, for which the kubelet will send no prepare.

        Until then the agent assumes that each holds an even share of its devices' capacity.
        """
        await self._usage.changed.until(lambda: self._admission.is_open)
        for claim in by_claim(filter(_is_incomplete, self._ledger.records.values())):
            try:
                found = await self._fetch(claim, math.inf)
                known = self._ledger.of_claim(claim.uid)
                self._complete_adopted(known, self._wanted_records(claim, found, known))
            except Failure as error:
                log.warning("claim %s is assumed to hold an even share of each of its devices: %s", claim, error)

    def _complete_adopted(self, known: Sequence[Record], wanted: Sequence[Record]) -> None:
        """Give adopted records what only their claim says: share IDs, amounts, and whether it has admin access."""
        wanted_by_id = {record.id: record for record in wanted}
        for record in known:
            if not (fresh := wanted_by_id.get(record.id)) or not self._ledger.is_recorded(record):
                continue
            same_devices = {*map(device_name_of, record.slots)} == {*map(device_name_of, fresh.slots)}
            learns_shares = same_devices and UNKNOWN_SHARE in map(share_id_of, record.slots)
            if learns_shares or (fresh.dra.admin and not record.dra.admin):
                # The ledger indexes a record by what it holds, so the record is taken out while that changes.
                self._ledger.drop(record)
                record.dra.admin = fresh.dra.admin
                if learns_shares:
                    record.slots, record.dra.consumed = fresh.slots, fresh.dra.consumed
                self._ledger.add(record)
                self._ledger.save(record, sync=False)  # If this write is lost, the claim is only read again.
                self._usage.changed.notify()

    async def _fetch(self, claim: Claim, deadline: float) -> Object:
        """Read the claim. Transient errors are retried here, since the kubelet's own retry takes a minute or more."""
        backoff = Backoff(self._timing.first_retry, self._timing.slowest_prepare_retry)
        while True:
            try:
                async with asyncio.timeout(deadline - time.monotonic() if deadline < math.inf else None):
                    found = await self._api.claim(claim.namespace, claim.name)
            except TimeoutError:
                raise Failure(f"cannot read claim {claim}: the API server did not answer in time") from None
            except ApiError as error:
                pause = max(backoff.next(), error.retry_after)
                if not error.transient or time.monotonic() + pause >= deadline:
                    raise Failure(f"cannot read claim {claim}: {error}") from None
            else:
                if found is None:
                    raise Failure(f"claim {claim} does not exist")
                return found
            await asyncio.sleep(pause)

    def _remember_unprepare(self, claim: Claim) -> None:
        now = time.monotonic()
        self._unprepared_at.pop(claim.uid, None)
        self._unprepared_at[claim.uid] = now
        while self._unprepared_at[oldest := next(iter(self._unprepared_at))] < now - self._timing.reservation:
            del self._unprepared_at[oldest]

    def _was_overtaken_by_unprepare(self, claim: Claim) -> bool:
        """True if the kubelet sent this prepare before an unprepare that has already arrived.

        A claim may also be prepared again for a later pod. The kubelet's checkpoint tells the two cases apart, because
        the kubelet adds a claim to it before it sends the prepare.
        """
        if claim.uid not in self._unprepared_at:
            return False
        entries = self._claim_pods.checkpoint.read()
        return entries is not None and claim.uid not in entries

    def _wanted_records(self, claim: Claim, found: Object, known: list[Record]) -> list[Record]:
        recorded = {device_name_of(slot): id for record in known for slot, id in record.slots.items()}

        def device_id(name: str) -> str:
            if name in recorded:  # The claim keeps a device that the driver has stopped finding.
                return recorded[name]
            if device := self._collector.device_named(name):
                return device.id
            raise Failure(f"device {name} is not found on this node")

        return wanted_records(
            claim, found, driver=self._driver.name, node=self._node, params=self._params, device_id=device_id
        )

    def _check_namespace(self, claim: Claim, known: list[Record], wanted: list[Record]) -> None:
        """Enforce `allowedNamespaces` on the devices that the claim does not hold yet, whichever class it named."""
        held = {id for record in known if not record.releasing for id in record.shares}
        for record in wanted:
            devices = filter(None, (self._usage.device(id) for id in record.shares if id not in held))
            for resource in dict.fromkeys(device.resource for device in devices):
                rules = self._inventory.namespace_rules(record.id, resource)
                if not all(rule.allows(resource, claim.namespace) for rule in rules):
                    raise Failure(refusal(resource, claim.namespace))

    def _report_again_if_status_is_lost(self, found: Object, records: list[Record]) -> None:
        """The API server clears `status.devices` at deallocation. The claim may then get the same devices again."""
        entries = (entry for entry in found["status"].get("devices") or () if entry["driver"] == self._driver.name)
        shown = any(each["type"] == "Ready" for entry in entries for each in entry.get("conditions") or ())
        for record in records:
            if record.dra.reported and not shown:
                record.dra.reported = []
                self._usage.changed.notify()

    def _remember_answer(self, claim: Claim, records: list[Record]) -> None:
        # A claim that the garbage collector releases gets no unprepare, so its entry is removed here in time.
        if len(self._answered_records) > 2 * len(stored := self._ledger.records):
            self._answered_records = {uid: ids for uid, ids in self._answered_records.items() if ids <= stored.keys()}
        self._answered_records[claim.uid] = {record.id for record in records}

    def _still_prepared(self, claim: Claim) -> list[Record]:
        """The claim's records if the last answer still holds, so that the claim need not be read. Otherwise empty.

        A claim's allocation cannot change while it is reserved for a pod. So the answer holds if the kubelet's
        checkpoint names only pods that the records already have.
        """
        known = self._ledger.of_claim(claim.uid)
        if not known or self._check_attachable or not all(map(self._ledger.is_ready, known)):
            return []
        entry = (self._claim_pods.checkpoint.read() or {}).get(claim.uid)
        same_pods = entry and entry.pod_uids and all({*entry.pod_uids} <= {*record.pod_uids} for record in known)
        return known if same_pods and {record.id for record in known} == self._answered_records.get(claim.uid) else []

    def _unusable(self, records: Sequence[Record]) -> str | None:
        """Why no container may start with these records' devices."""
        devices = (device for record in records for device in filter(unsafe_to_open, self._usage.current(record)))
        return next((f"device {device.id} is unusable: {device.fault}" for device in devices), None)

    def _answer(self, claim: Claim, records: list[Record]) -> list[wire.Device]:
        ids = self._cdi_files.write(claim, records)
        if problem := self._unusable(records):
            raise Failure(problem)
        return [
            wire.Device(
                request_names=[request],
                pool_name=self._node,
                device_name=device_name_of(slot),
                share_id=share_id_of(slot),
                cdi_device_ids=cdi_ids,
            )
            for (request, slot), cdi_ids in ids.items()
        ]
