"""Preparing and unpreparing one claim, in terms of the life cycle."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from devlet.core.admission import Admission
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import Lifecycle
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
from devlet.model.namespaces import refusal
from devlet.platform.tasks import Backoff
from devlet.plugins.dra.claims.allocation import wanted_by
from devlet.plugins.dra.claims.cdi_files import CdiSpecFiles, by_claim
from devlet.plugins.dra.claims.garbage_collector import ClaimGarbageCollector
from devlet.plugins.dra.devices import UNKNOWN_SHARE, name_in, share_in

log = logging.getLogger(__name__)


def _is_guessed(record: Record) -> bool:
    adopted = bool(record.prepared_boot) and record.edits is None
    return (adopted and not record.dra.admin) or UNKNOWN_SHARE in map(share_in, record.slots)


class Preparer:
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
        specs: CdiSpecFiles,
        users: ClaimGarbageCollector,
        timing: Timing,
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
        self._specs = specs
        self._users = users
        self._timing = timing
        self.check: Callable[[Object, float], Awaitable[None]] | None = None
        """Raises `Failure` for a claim that could be prepared and would still be of no use."""
        self._whole: dict[str, set[str]] = {}
        """The records of each claim that has been answered, as a crash can leave some of a claim's and not others."""
        self._unprepared: dict[str, float] = {}

    async def _fetch(self, claim: Claim, deadline: float) -> Object | None:
        backoff = Backoff(self._timing.first_retry, self._timing.slowest_prepare_retry)
        while True:
            try:
                async with asyncio.timeout(deadline - time.monotonic() if deadline < math.inf else None):
                    return await self._api.claim(claim.namespace, claim.name)
            except TimeoutError:
                raise Failure(f"cannot read claim {claim}: the API server did not answer in time") from None
            except ApiError as error:
                pause = max(backoff.next(), error.retry_after)
                if not error.transient or time.monotonic() + pause >= deadline:
                    raise Failure(f"cannot read claim {claim}: {error}") from None
            await asyncio.sleep(pause)

    def _is_late(self, claim: Claim) -> bool:
        """The kubelet notes a claim before it asks for it. A claim may well be prepared again for a later pod."""
        if claim.uid not in self._unprepared:
            return False
        noted = self._users.checkpoint.read()
        return noted is not None and claim.uid not in noted

    def _wanted(self, claim: Claim, found: Object | None, known: list[Record]) -> list[Record]:
        recorded = {name_in(slot): id for record in known for slot, id in record.slots.items()}
        return wanted_by(
            claim,
            found,
            driver=self._driver.name,
            node=self._node,
            params=self._params,
            device_id=lambda name: recorded.get(name) or self._users.device_id(name),
        )

    def _check_namespace(self, claim: Claim, known: list[Record], wanted: list[Record]) -> None:
        """Goes by the allocated devices, so the claim's class plays no part. What the claim has already, it keeps."""
        kept = {id for record in known if not record.releasing for id in record.shares}
        for record in wanted:
            devices = filter(None, (self._usage.device(id) for id in record.shares if id not in kept))
            for resource in dict.fromkeys(device.resource for device in devices):
                rules = self._inventory.namespace_rules(record.id, resource)
                if not all(rule.allows(resource, claim.namespace) for rule in rules):
                    raise Failure(refusal(resource, claim.namespace))

    async def complete_adopted(self) -> None:
        """Read the adopted claims. The kubelet will not ask for them, and a hold on even shares is only a guess."""
        await self._usage.changed.until(lambda: self._admission.is_open)
        for claim in by_claim(filter(_is_guessed, self._ledger.records.values())):
            try:
                found = await self._fetch(claim, math.inf)
                known = self._users.records(claim)
                self._users.complete_adopted(known, self._wanted(claim, found, known))
            except Failure as error:
                log.warning("claim %s is taken to hold even shares: %s", claim, error)

    def _forget_lost_reports(self, found: Object, records: list[Record]) -> None:
        """A claim loses its status with its devices, and may get the same ones again with no unprepare between."""
        shown = any(entry["driver"] == self._driver.name for entry in found["status"].get("devices") or ())
        for record in records:
            if record.dra.reported and not shown:
                record.dra.reported = []
                self._usage.changed.notify()

    def _still_prepared(self, claim: Claim) -> list[Record]:
        """Its records, if the claim need not be read again: it keeps its devices while it is reserved for a pod."""
        known = self._users.records(claim)
        if not known or self.check or not all(map(self._ledger.is_ready, known)):
            return []
        noted = (self._users.checkpoint.read() or {}).get(claim.uid)
        same_pods = noted and noted.pod_uids and all({*noted.pod_uids} <= {*record.pod_uids} for record in known)
        return known if same_pods and {record.id for record in known} == self._whole.get(claim.uid) else []

    async def prepare(self, claim: Claim, deadline: float) -> list[wire.Device]:
        if self._is_late(claim):
            raise Failure(f"claim {claim} has been unprepared since this call was made")
        await self._admission.wait_until_open(deadline)
        await self._inventory.before_use(deadline)
        if records := self._still_prepared(claim):
            self._users.note(records, records)
            return self._answer(claim, records)
        found = await self._fetch(claim, deadline)
        if self.check and found:
            await self.check(found, deadline)
        known = self._users.records(claim)
        wanted = self._wanted(claim, found, known)
        for record in wanted:
            record.dra.has_metadata = self._driver.metadata_file
        self._users.complete_adopted(known, wanted)
        self._check_namespace(claim, known, wanted)
        slots = {record.id: record.slots for record in wanted}
        if any(record.slots != slots.get(record.id) for record in known):
            # It was allocated afresh, and the kubelet never told us that the old allocation had ended.
            await self._users.wait_until_stopped(claim, known, deadline)
            await self._lifecycle.release(known, deadline)
        records = await self._lifecycle.prepare(wanted, deadline, wait_if_held=True)
        self._users.note(records, wanted)
        assert found is not None
        self._forget_lost_reports(found, records)
        if len(self._whole) > 2 * len(kept := self._ledger.records):  # a swept claim gets no unprepare
            self._whole = {uid: ids for uid, ids in self._whole.items() if ids <= kept.keys()}
        self._whole[claim.uid] = {record.id for record in records}
        return self._answer(claim, records)

    def _answer(self, claim: Claim, records: list[Record]) -> list[wire.Device]:
        ids = self._specs.write(claim, records)
        for record in records:
            for device in filter(unsafe_to_open, self._usage.current(record)):
                raise Failure(f"device {device.id} is unusable: {device.fault}")
        return [
            wire.Device(
                request_names=[request],
                pool_name=self._node,
                device_name=name_in(slot),
                share_id=share_in(slot),
                cdi_device_ids=cdi_ids,
            )
            for (request, slot), cdi_ids in ids.items()
        ]

    async def unprepare(self, claim: Claim, deadline: float) -> None:
        """Needs no API server, and succeeds for a claim that was never prepared."""
        now = time.monotonic()
        self._whole.pop(claim.uid, None)
        self._unprepared.pop(claim.uid, None)
        self._unprepared[claim.uid] = now
        while self._unprepared[oldest := next(iter(self._unprepared))] < now - self._timing.reservation:
            del self._unprepared[oldest]
        for record in [record for record in self._ledger.reserved.values() if record.dra.claim == claim]:
            self._admission.unreserve(record.id)
        records = self._users.records(claim)
        await self._users.wait_until_stopped(claim, records, deadline)
        await self._lifecycle.release(records, deadline)
