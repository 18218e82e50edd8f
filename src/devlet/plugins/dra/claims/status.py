"""Writes what hooks report into their claims' status. Nothing here can fail or undo a prepare."""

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
from devlet.plugins.dra.claims.cdi_files import CdiSpecFiles, by_claim
from devlet.plugins.dra.devices import name_in, share_in

log = logging.getLogger(__name__)

_NO_STATUS = "the cluster keeps no device status (DRAResourceClaimDeviceStatus), so reports are not shown"


@dataclass
class _Refusal:
    backoff: Backoff
    until: float = 0


def _ready(fault: str | None, before: Object | None) -> Object:
    status = "False" if fault else "True"
    old = before["conditions"][0] if before else {}
    since = old["lastTransitionTime"] if old.get("status") == status else time.strftime("%FT%TZ", time.gmtime())
    reason, message = ("Faulty", as_reason(fault)) if fault else ("Prepared", "")
    return {"type": "Ready", "status": status, "reason": reason, "message": message, "lastTransitionTime": since}


class Reporter:
    def __init__(
        self,
        driver: str,
        node: str,
        api: ResourceApi,
        usage: DeviceUsage,
        ledger: Ledger,
        specs: CdiSpecFiles,
        timing: Timing,
    ) -> None:
        self._driver = driver
        self._node = node
        self._api = api
        self._usage = usage
        self._ledger = ledger
        self._specs = specs
        self._timing = timing
        self._wake = Signal()
        self._refused: dict[Claim, _Refusal] = {}
        self._said: str | None = None

    def _entries(self, record: Record) -> list[Object]:
        before = {(entry["device"], entry.get("shareID")): entry for entry in record.dra.reported}
        faults = {device.id: device.fault for device in self._usage.current(record)}
        entries = []
        for slot, id in record.slots.items():
            if id in record.dra.reports:
                name, share = name_in(slot), share_in(slot)
                key = {
                    "driver": self._driver,
                    "pool": self._node,
                    "device": name,
                    **({"shareID": share} if share else {}),
                }
                conditions = [_ready(faults.get(id), before.get((name, share)))]
                entries.append({**key, "conditions": conditions, **record.dra.reports[id]})
        return entries

    def _say(self, problem: str) -> None:
        if problem != self._said:
            self._said = problem
            log.warning("%s", problem)

    def _problem(self, claim: Claim, error: ApiError) -> str:
        # A missing right on resourceclaims/driver is found in validation, and so comes as a 422.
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
        entries = {record: self._entries(record) for record in records}
        if all(own == record.dra.reported for record, own in entries.items()):
            return
        try:
            self._specs.write_metadata(records)
        except Failure as error:
            self._say(str(error))
        if claim in self._refused and time.monotonic() < self._refused[claim].until:
            return
        try:
            devices = [entry for own in entries.values() for entry in own]
            if not await self._api.apply_device_status(claim, f"devlet-{self._driver}", devices):
                self._say(_NO_STATUS)
        except ApiError as error:
            # The server takes a claim's devices away, or deletes it, while its pod's last detach reports.
            if error.status != 404 and "must be an allocated device" not in str(error):
                self._say(self._problem(claim, error))
            # A 500 may be about this claim alone, as when its namespace's webhook is down.
            if error.transient and error.status != 500:
                raise
            refusal = self._refused.setdefault(claim, _Refusal(self._backoff()))
            pause = refusal.backoff.next() if error.transient else self._timing.slowest_retry
            refusal.until = time.monotonic() + max(pause, error.retry_after)
            return
        self._refused.pop(claim, None)
        for record, own in entries.items():
            record.dra.reported = own
            if self._ledger.is_recorded(record):
                self._ledger.save(record, sync=False)  # if this is lost, the write is only repeated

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
                self._refused = {claim: refusal for claim, refusal in self._refused.items() if claim in claims}
                waits = (each.until - time.monotonic() for each in self._refused.values() if each.until > began)
                await self._wake.wait(seen, min(waits, default=None))
