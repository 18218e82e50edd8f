"""Writes what the driver's hooks report about a device, such as its IP addresses, into its claim's `status.devices`.

A hook's report is stored in the claim's record in the ledger, the agent's durable account of each allocation. So is the
status as it was last written, which lets this writer send only changes, also after a restart. It works in the
background: a failure here never fails or undoes a prepare, and one claim's failure does not hold up another's status.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from devlet.core.ledger import Ledger
from devlet.core.lifecycle import as_reason
from devlet.core.record import Record
from devlet.core.timing import Timing
from devlet.core.usage import DeviceUsage
from devlet.kube.api import ApiError, Object
from devlet.kube.resource import GROUP, ResourceApi
from devlet.model.allocation import Claim
from devlet.model.errors import Failure
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff, from_any_thread
from devlet.plugins.dra.claims.allocation import by_claim
from devlet.plugins.dra.claims.cdi_files import CdiSpecFiles
from devlet.plugins.dra.devices import device_name_of, share_id_of

log = logging.getLogger(__name__)

_NO_STATUS = "the cluster keeps no device status (DRAResourceClaimDeviceStatus), so reports are not shown"


@dataclass
class _Retry:
    """When to try again for a claim whose status the API server has refused."""

    backoff: Backoff
    at: float = 0


def _ready_condition(fault: str | None, before: Object | None) -> Object:
    status = "False" if fault else "True"
    old = before["conditions"][0] if before else {}
    since = old["lastTransitionTime"] if old.get("status") == status else time.strftime("%FT%TZ", time.gmtime())
    reason, message = ("Faulty", as_reason(fault)) if fault else ("Prepared", "")
    return {"type": "Ready", "status": status, "reason": reason, "message": message, "lastTransitionTime": since}


class ClaimStatusWriter:
    def __init__(
        self,
        driver: str,
        node: str,
        api: ResourceApi,
        usage: DeviceUsage,
        ledger: Ledger,
        cdi_files: CdiSpecFiles,
        timing: Timing,
    ) -> None:
        self._driver = driver
        self._node = node
        self._api = api
        self._usage = usage
        self._ledger = ledger
        self._cdi_files = cdi_files
        self._timing = timing
        self._wake = Signal()
        self._retries: dict[Claim, _Retry] = {}
        self._last_warning: str | None = None

    def _device_statuses(self, record: Record) -> list[Object]:
        before = {(entry["device"], entry.get("shareID")): entry for entry in record.dra.reported}
        faults = {device.id: device.fault for device in self._usage.current(record)}
        entries = []
        for slot, id in record.slots.items():
            if id in record.dra.reports:
                name, share = device_name_of(slot), share_id_of(slot)
                key = {
                    "driver": self._driver,
                    "pool": self._node,
                    "device": name,
                    **({"shareID": share} if share else {}),
                }
                conditions = [_ready_condition(faults.get(id), before.get((name, share)))]
                entries.append({**key, "conditions": conditions, **record.dra.reports[id]})
        return entries

    def _warn(self, problem: str) -> None:
        if problem != self._last_warning:
            self._last_warning = problem
            log.warning("%s", problem)

    def _explain(self, claim: Claim, error: ApiError) -> str:
        # From 1.36 the API server checks the permission on resourceclaims/driver during validation, so it gives a 422.
        if error.status != 403 and "resourceclaims/driver" not in str(error):
            return f"cannot write the status of claim {claim}: {error}"
        return (
            f"cannot write the status of claims, whose devices stay prepared; in the group {GROUP}, allow 'patch' on "
            f"resourceclaims/status, and 'associated-node:patch' on resourceclaims/driver named {self._driver}"
        )

    def _backoff(self) -> Backoff:
        return Backoff(self._timing.first_retry, self._timing.slowest_retry)

    async def _write(self, claim: Claim, records: Sequence[Record]) -> None:
        if not all(map(self._ledger.is_ready, records)):
            return
        entries = {record: self._device_statuses(record) for record in records}
        if all(own == record.dra.reported for record, own in entries.items()):
            return
        try:
            self._cdi_files.write_metadata(records)
        except Failure as error:
            self._warn(str(error))
        if claim in self._retries and time.monotonic() < self._retries[claim].at:
            return
        try:
            devices = [entry for own in entries.values() for entry in own]
            if not await self._api.apply_device_status(claim, f"devlet-{self._driver}", devices):
                self._warn(_NO_STATUS)
        except ApiError as error:
            # A pod's last detach may report just as the claim is deallocated or deleted. That is not worth a warning.
            if error.status != 404 and "must be an allocated device" not in str(error):
                self._warn(self._explain(claim, error))
            # A transient error pauses all claims. But a 500 may concern only this one, as when a webhook for its
            # namespace is down.
            if error.transient and error.status != 500:
                raise
            retry = self._retries.setdefault(claim, _Retry(self._backoff()))
            pause = retry.backoff.next() if error.transient else self._timing.slowest_retry
            retry.at = time.monotonic() + max(pause, error.retry_after)
            return
        self._retries.pop(claim, None)
        for record, own in entries.items():
            record.dra.reported = own
            if self._ledger.is_recorded(record):
                self._ledger.save(record, sync=False)  # If this write is lost, the status is only sent again.

    async def run(self) -> None:
        loop, backoff = asyncio.get_running_loop(), self._backoff()
        self._ledger.on_report = lambda: from_any_thread(loop, self._wake.notify)
        with self._usage.changed.calling(self._wake.notify):
            while True:
                seen, began = self._wake.count, time.monotonic()
                claims = by_claim(record for record in self._ledger.records.values() if record.dra.reports)
                try:
                    for claim, records in claims.items():
                        await self._write(claim, records)
                except ApiError as error:
                    await asyncio.sleep(error.retry_after + backoff.next())
                    continue
                backoff.reset()
                self._retries = {claim: retry for claim, retry in self._retries.items() if claim in claims}
                waits = (each.at - time.monotonic() for each in self._retries.values() if each.at > began)
                await self._wake.wait(seen, min(waits, default=None))
