"""The life of allocations: take the devices, prepare, release.

Each allocation has at most one job, a task that makes attempts and waits between them. Callers only wait for jobs,
so one that gives up cancels nothing, and its retry joins the work under way.
"""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from devlet.core.admission import Admission
from devlet.core.database import LedgerError, written
from devlet.core.holds import HoldSummaries
from devlet.core.hooks import Hooks
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.preparing import PrepareRunner
from devlet.core.record import Record
from devlet.core.timing import Timing
from devlet.core.usage import DeviceUsage
from devlet.model.driver import Driver
from devlet.model.errors import Failure, NotYet, Rejected, explain
from devlet.model.names import printable
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff, cancel, unexpected
from devlet.platform.telemetry import about

log = logging.getLogger(__name__)

# A reason travels in gRPC trailers and pod events, and both have limits.
_REASON_LIMIT = 800


@dataclass(eq=False)
class _Job:
    deadline: float = 0
    """No attempt at prepare begins after this. A release goes on until it succeeds."""
    error: str = ""
    rejections: int = 0
    done: bool = False
    progress: Signal = field(default_factory=Signal)
    wake: Signal = field(default_factory=Signal)


def as_reason(text: str) -> str:
    return printable(text)[:_REASON_LIMIT]


def describe(record: Record) -> dict[str, object]:
    return {"claim": record.claim, "pod": record.pod, "device": ",".join(device.id for device in record.devices)}


class Lifecycle:
    """Deadlines are on `time.monotonic`. Every refusal is a `Failure` whose text is fit for the pod."""

    def __init__(
        self,
        driver: Driver[Any],
        hooks: Hooks,
        inventory: Inventory,
        ledger: Ledger,
        timing: Timing,
        node: HoldSummaries | None = None,
    ) -> None:
        self.driver = driver
        self.inventory = inventory
        self.ledger = ledger
        self.holdings = DeviceUsage(inventory, ledger, node)
        self.room = Admission(inventory, ledger, self.holdings)
        self.attempts = PrepareRunner(driver, hooks, ledger, self.holdings)
        self.changed = Signal()
        """Notified whenever what can be offered, or who holds it, may have changed."""
        self.contended = Signal()
        """Notified when somebody starts to wait for a device: a good time to look for holders that are gone."""
        self.retried = Signal()
        """Notified when the driver says that waiting hooks are worth another try."""
        self.is_open = False
        """Whether devices may be handed out. Until then, the devices or some of their holders are not known."""
        self.attach_errors: dict[str, str] = {}
        """By pod UID, why its attach or detach last failed."""
        self._timing = timing
        self._jobs: dict[str, _Job] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._lapses: dict[str, asyncio.TimerHandle] = {}
        self._context = contextvars.copy_context()

    def publish_holds(self) -> None:
        """Tell the node's other drivers what is held. A failure can wait: a grant publishes for itself, or fails."""
        with contextlib.suppress(LedgerError):
            self.holdings.ownership.publish()

    def recover(self) -> None:
        """Go on with the releases that an earlier agent began."""
        for record in self.ledger.records.values():
            if record.releasing:
                self._job(record)

    async def open(self) -> None:
        """Call this once the inventory is known, and the holders that the kubelet knows of are adopted."""
        if self.ledger.lost or not self.ledger.complete:
            await written(self.ledger.mark_complete(self.inventory.snapshot.devices))
        self.is_open = True
        self.on_inventory_change()

    def on_inventory_change(self) -> None:
        """Call this before any task can see the new inventory."""
        if self.is_open:
            self.ledger.doubt_unseen(self.inventory.snapshot.devices)
        self.changed.notify()

    async def wait_until_open(self, deadline: float) -> None:
        if not await self.changed.until(lambda: self.is_open, deadline - time.monotonic()):
            raise Failure(f"the devices are not known yet: {self.inventory.error or 'discover is still running'}")

    async def close(self) -> None:
        for lapse in self._lapses.values():
            lapse.cancel()
        await cancel(self._tasks)

    def last_error(self, record: Record) -> str | None:
        return (self._jobs[record.id].error or None) if record.id in self._jobs else None

    def retry_now(self) -> None:
        for job in self._jobs.values():
            job.wake.notify()
        self.retried.notify()

    async def prepare(self, wanted: Sequence[Record], deadline: float, *, wait_if_held: bool) -> list[Record]:
        """Hold and prepare all of `wanted`, and return them as recorded. One that is recorded with fewer slots grows.

        A `wait_if_held` caller waits for devices that are held or faulty. After a failure, whatever was taken stays held
        until `release`.
        """
        await self.wait_until_open(deadline)
        records = await self._take_when_free(wanted, deadline, wait_if_held)
        jobs = [(r, self._job(r)) for r in records if r.id in self._jobs or not self.holdings.is_ready(r)]
        for _, job in jobs:
            job.deadline = max(job.deadline, deadline)
            job.wake.notify()
        for record, job in jobs:
            await self._wait_for_prepare(record, job, deadline)
        if not all(map(self.holdings.is_ready, records)):
            raise Failure("it was released while it was being prepared")
        return records

    async def _take_when_free(self, wanted: Sequence[Record], deadline: float, wait_if_held: bool) -> list[Record]:
        reported, ownership = None, self.holdings.ownership
        while True:
            if self._takes_disk(wanted) and not self.room.obstacle(wanted):
                await self.inventory.before_grant_of_disk(deadline)
            with ownership.granting(self.changed.notify):
                if not (obstacle := self.room.obstacle(wanted)):
                    ownership.publish(wanted)
                    return [self._take(record) for record in wanted]
            if time.monotonic() >= deadline or not (wait_if_held or obstacle.passing):
                raise Failure(obstacle.reason)
            if obstacle.reason != reported:
                reported = obstacle.reason
                log.info("waiting: %s", reported)
                self._reserve([record for record in wanted if record.claim], deadline)
                self.contended.notify()
            await self.changed.wait(self.changed.count, deadline - time.monotonic())

    def _takes_disk(self, wanted: Sequence[Record]) -> bool:
        """Whether one of `wanted` would get a disk that it does not hold yet."""
        for record in wanted:
            known = self.ledger.records.get(record.id)
            if any(self.inventory.has_disk(id) and not (known and id in known.shares) for id in record.slots.values()):
                return True
        return False

    def _reserve(self, records: Sequence[Record], deadline: float) -> None:
        seconds = deadline - time.monotonic() + self._timing.reservation
        for record in records:
            if record.id not in self.ledger.records:
                if lapse := self._lapses.get(record.id):
                    lapse.cancel()
                self._lapses[record.id] = asyncio.get_running_loop().call_later(seconds, self.unreserve, record.id)
                self.holdings.reserved[record.id] = record
                self.changed.notify()

    def unreserve(self, record_id: str) -> None:
        if self.holdings.reserved.pop(record_id, None):
            self._lapses.pop(record_id).cancel()
            self.changed.notify()

    def _take(self, wanted: Record) -> Record:
        """Runs straight after the check for room, with no await between: that is what makes holders exclusive."""
        record = self.ledger.records.get(wanted.id)
        if record is not None and record.edits is None:
            record.params = wanted.params  # an adopted claim's were not known
            record.set_by_claim = wanted.set_by_claim
        if record is not None and wanted.slots.keys() <= record.slots.keys():
            return record
        if record is None:
            # `wanted` may be a copy of a record that was released while the caller waited.
            record = replace(wanted, state={}, begun_boot="", prepared_boot="", edits=None, started=False)
        else:
            self.ledger.drop(record)
            record.slots = {**record.slots, **wanted.slots}
            record.prepared_boot = ""
        self._hold(record)
        self.unreserve(record.id)
        return record

    def _hold(self, record: Record) -> None:
        known = {device.id: device for device in record.devices}
        found = (known.get(id) or self.holdings.device(id) for id in dict.fromkeys(record.slots.values()))
        record.devices = tuple(filter(None, found))
        self.ledger.add(record)
        self.changed.notify()

    async def adopt(self, record: Record) -> None:
        """Record a holder that got its devices from somebody else. It has them, so there is no room to check."""
        if self.ledger.complete and not record.prepared_boot:
            return  # it does not run, so it is one that we released, and that the kubelet has yet to forget
        record.begun_boot = self.ledger.boot
        self._hold(record)
        with about(**describe(record)):
            log.info("adopted %s, which the kubelet lists as a holder", record.holder)
        await written(self.ledger.save(record))

    async def _wait_for_prepare(self, record: Record, job: _Job, deadline: float) -> None:
        await job.progress.until(lambda: job.done or record.releasing, deadline - time.monotonic())
        if record.releasing or (job.done and self.holdings.is_ready(record)):
            return
        if job.error:
            raise Failure(job.error)
        for device in record.shares:
            if (other := self.attempts.busy.get(device, record)) is not record:
                raise Failure(f"a hook for {other.holder} is still running on device {device}")
        raise Failure("the driver's prepare is still running")

    def begin_release(self, record: Record) -> None:
        """The caller has made sure that no container has the devices."""
        if self.ledger.records.get(record.id) is record:
            record.releasing = True
            job = self._job(record)
            job.wake.notify()
            job.progress.notify()
            self.changed.notify()

    async def release(self, records: Sequence[Record], deadline: float) -> None:
        """`begin_release`, and wait for the outcome. The release goes on after a failure."""
        records = [record for record in records if self.ledger.records.get(record.id) is record]
        for record in records:
            self.begin_release(record)
        jobs = [(record, self._jobs[record.id], self._jobs[record.id].rejections) for record in records]
        for record, job, rejections in jobs:
            await self._wait_for_release(record, job, rejections, deadline)

    async def _wait_for_release(self, record: Record, job: _Job, rejections: int, deadline: float) -> None:
        await job.progress.until(lambda: job.done or job.rejections > rejections, deadline - time.monotonic())
        if self.ledger.records.get(record.id) is record:
            devices = ", ".join(record.shares)
            raise Failure(f"cannot release {devices} from {record.holder}: {job.error or 'a hook is still running'}")

    def _job(self, record: Record) -> _Job:
        if record.id not in self._jobs:
            self._jobs[record.id] = _Job()
            task = asyncio.create_task(self._work(record, self._jobs[record.id]), context=self._context.copy())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return self._jobs[record.id]

    async def _work(self, record: Record, job: _Job) -> None:
        try:
            with about(**describe(record)):
                await self._keep_preparing(record, job)
                if record.releasing:
                    await self._keep_releasing(record, job)
        finally:
            if self._jobs.get(record.id) is job:
                del self._jobs[record.id]
            job.done = True
            job.progress.notify()
            self.changed.notify()

    def _note(self, job: _Job, hook: str, error: Exception) -> None:
        reason = as_reason(explain(error))
        if reason != job.error and isinstance(error, NotYet):
            log.info("%s is waiting: %s", hook, reason)
        elif reason != job.error:
            log.error("%s failed: %s", hook, reason, exc_info=unexpected(error))
        job.error = reason

    async def _keep_preparing(self, record: Record, job: _Job) -> None:
        backoff = Backoff(self._timing.first_retry, self._timing.slowest_prepare_retry)
        while not record.releasing:
            seen = job.wake.count
            try:
                await self.attempts.prepare(record)
                if self.holdings.is_ready(record):
                    return
                continue
            except Exception as error:
                self._note(job, "prepare", error)
                if isinstance(error, Rejected | LedgerError):
                    return
            await job.wake.wait(seen, min(backoff.next(), job.deadline - time.monotonic()))
            if time.monotonic() >= job.deadline:
                return

    async def _keep_releasing(self, record: Record, job: _Job) -> None:
        backoff = Backoff(self._timing.first_retry, self._timing.slowest_retry)
        job.error = record.release_error
        while True:
            seen = job.wake.count
            try:
                await self.attempts.release(record)
                if any(device.occupies for device in record.devices):
                    # A driver keeps a held device as it was given out. It may offer that hardware otherwise now.
                    self.inventory.stale.notify()
                return
            except Exception as error:
                self._note(job, "release", error)
                job.rejections += isinstance(error, Rejected | LedgerError)
                if not isinstance(error, NotYet) and record.release_error != job.error:
                    record.release_error = job.error
                    self.ledger.save(record, sync=False)  # only a message: the release is on record already
                    self.changed.notify()
            job.progress.notify()
            await job.wake.wait(seen, backoff.next())

    async def clear_doubts(self) -> int:
        """On an operator's word, end all that a lost ledger has left in doubt. Returns how many devices that frees."""
        doubted = [device for device in self.ledger.quarantined if self.ledger.is_in_doubt(device)]
        await written(self.ledger.trust_unseen())
        for device in doubted:
            await self.clear(device)
        return len(doubted)

    async def clear(self, device: str) -> bool:
        """Return a device to service on an operator's word. False if it was in service."""
        failing = [record for record in self.ledger.holders(device) if record.release_error]
        if not failing and device not in self.ledger.quarantined:
            return False
        if any(record in self.attempts.busy.values() for record in failing):
            raise Failure(f"a hook is at work on {device}; try again, or restart the agent if the hook has hung")
        # The disk comes first: if a failed release outlived a crash, it would run under the next holder.
        await written(self.ledger.save_clearance(device, failing))
        self.ledger.clear(device, failing)
        again = self.ledger.save_clearance(device, failing)  # a retry may have saved its record in between
        for record in failing:
            self.begin_release(record)  # the job finishes what is left; with no devices, that needs no hook
        self.changed.notify()
        await written(again)
        log.warning("device %s is back in service on an operator's word", device)
        return True
