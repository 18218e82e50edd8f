"""Takes each allocation through its life: admission, the driver's `prepare`, and its `release`.

Both kubelet APIs call `Lifecycle`. It decides when a hook is tried and retried, and how long a caller waits.
`Admission` gives an allocation its devices, and `PrepareRunner` makes each single attempt at a hook.

Each allocation has at most one job, which is a task that makes the attempts. A caller only waits for that job. So a
kubelet call that runs out of time cancels nothing, and the kubelet's retry joins the work that is under way.
"""

import asyncio
import contextvars
import logging
import time
from collections.abc import Sequence

import msgspec

from devlet.core.admission import Admission
from devlet.core.database import LedgerError, written
from devlet.core.ledger import Ledger
from devlet.core.preparing import PrepareRunner
from devlet.core.record import Record
from devlet.core.timing import Timing
from devlet.core.withholding import Withholding
from devlet.model.allocation import DRA
from devlet.model.errors import Failure, NotYet, Rejected, explain
from devlet.model.names import printable
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff, cancel, unexpected
from devlet.platform.telemetry import about

log = logging.getLogger(__name__)

# A reason travels in gRPC trailers and in pod events, and both have size limits.
_REASON_LIMIT = 800


def as_reason(text: str) -> str:
    """`text` in a form that can be shown on a pod."""
    return printable(text)[:_REASON_LIMIT]


class ReleasedMeanwhile(Failure):
    def __init__(self) -> None:
        super().__init__("it was released while it was being prepared")


class _Job(msgspec.Struct, eq=False):
    deadline: float = 0
    """No attempt at `prepare` begins after this time. A release is retried until it succeeds."""
    waits_for_hook: bool = False
    """True if an attempt that raised `NotYet` is repeated even after the deadline."""
    error: str = ""
    rejections: int = 0
    """How many attempts at `release` failed in a way that a quick retry cannot fix."""
    done: bool = False
    progress: Signal = msgspec.field(default_factory=Signal)
    """Tells the waiting callers to look again."""
    wake: Signal = msgspec.field(default_factory=Signal)
    """Ends the job's pause between two attempts."""

    def note_failure(self, hook: str, error: Exception) -> None:
        """An error is logged only if it differs from the last one."""
        reason = as_reason(explain(error))
        if reason != self.error and isinstance(error, NotYet):
            log.info("%s is waiting: %s", hook, reason)
        elif reason != self.error:
            log.error("%s failed: %s", hook, reason, exc_info=unexpected(error))
        self.error = reason


class Lifecycle:
    """Deadlines are on `time.monotonic`. Each refusal is a `Failure` whose text may be shown on the pod."""

    def __init__(
        self,
        admission: Admission,
        runner: PrepareRunner,
        ledger: Ledger,
        timing: Timing,
        *,
        withholding: Withholding,
        changed: Signal,
        rediscover: Signal,
    ) -> None:
        """It notifies `changed` when a device's state changes, and `rediscover` when `discover` should run again."""
        self._admission = admission
        self._runner = runner
        self._ledger = ledger
        self._timing = timing
        self._withholding = withholding
        self._changed = changed
        self._rediscover = rediscover
        self._jobs: dict[str, _Job] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # A job outlives the call that starts it, so it must not inherit that call's log fields.
        self._context = contextvars.copy_context()
        self.retried = Signal()
        """Notified when the driver says that its waiting hooks are worth another try."""

    def recover(self) -> None:
        """Continue the releases that an earlier agent began."""
        for record in self._ledger.records.values():
            if record.releasing:
                self.begin_release(record)

    async def close(self) -> None:
        self._admission.close()
        await cancel(self._tasks)

    def last_error(self, record: Record) -> str | None:
        return (self._jobs[record.id].error or None) if record.id in self._jobs else None

    def retry_now(self) -> None:
        for job in self._jobs.values():
            job.wake.notify()
        self.retried.notify()

    async def prepare(
        self, wanted: Sequence[Record], deadline: float, *, wait_if_held: bool, wait_for_hook: bool = False
    ) -> list[Record]:
        """Admit and prepare all of `wanted`, and return the ledger's records for them.

        With `wait_if_held`, it waits for devices that are held or faulty. After a failure, the devices that were
        admitted stay held until `release`.

        With `wait_for_hook`, the deadline ends only the admission and the retries after an error. A hook that is still
        running, or that raises `NotYet`, is waited for until the release.
        """
        try:
            records = await self._admission.admit(wanted, deadline, wait_if_held=wait_if_held, can_move=wait_for_hook)
        except LedgerError as error:  # A grant also writes a file for the node's other drivers.
            self._withholding.note_disk(str(error))
            raise
        jobs = [(r, self._job(r)) for r in records if r.id in self._jobs or not self._ledger.is_ready(r)]
        for _, job in jobs:
            job.deadline = max(job.deadline, deadline)
            job.waits_for_hook |= wait_for_hook
            job.wake.notify()
        for record, job in jobs:
            await self._wait_for_prepare(record, job, None if wait_for_hook else deadline - time.monotonic())
        if not all(map(self._ledger.is_ready, records)):
            raise ReleasedMeanwhile
        return records

    async def _wait_for_prepare(self, record: Record, job: _Job, seconds: float | None) -> None:
        await job.progress.until(lambda: job.done or record.releasing, seconds)
        if record.releasing or (job.done and self._ledger.is_ready(record)):
            return
        if job.error:
            raise Failure(job.error)
        for device in record.shares:
            if (other := self._runner.busy.get(device, record)) is not record:
                raise Failure(f"a hook for {other.holder} is still running on device {device}")
        raise Failure("the driver's prepare is still running")

    def begin_release(self, record: Record) -> None:
        """Start the release without waiting for it. The caller has made sure that no container has the devices."""
        if self._ledger.records.get(record.id) is record:
            record.releasing = True
            self._withholding.note_release_begun(record)
            job = self._job(record)
            job.wake.notify()
            job.progress.notify()
            self._changed.notify()

    async def release(self, records: Sequence[Record], deadline: float) -> None:
        """Like `begin_release`, but wait for the outcome. If this raises, the release is still retried."""
        records = [record for record in records if self._ledger.records.get(record.id) is record]
        for record in records:
            self.begin_release(record)
        jobs = [(record, self._jobs[record.id], self._jobs[record.id].rejections) for record in records]
        for record, job, rejections in jobs:
            await self._wait_for_release(record, job, rejections, deadline)

    async def _wait_for_release(self, record: Record, job: _Job, rejections: int, deadline: float) -> None:
        await job.progress.until(lambda: job.done or job.rejections > rejections, deadline - time.monotonic())
        if self._ledger.records.get(record.id) is record:
            devices = ", ".join(record.shares)
            raise Failure(f"cannot release {devices} from {record.holder}: {job.error or 'a hook is still running'}")

    def _job(self, record: Record) -> _Job:
        """The record's job, which is started if there is none."""
        if record.id not in self._jobs:
            self._jobs[record.id] = _Job()
            task = asyncio.create_task(self._work(record, self._jobs[record.id]), context=self._context.copy())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return self._jobs[record.id]

    async def _work(self, record: Record, job: _Job) -> None:
        """Try `prepare` until it succeeds, is rejected or runs out of time. Then release, if that was asked for."""
        backoff = Backoff(self._timing.first_retry, self._timing.slowest_prepare_retry)
        try:
            with about(**record.log_fields):
                while not (record.releasing or self._ledger.is_ready(record)):
                    seen = job.wake.count
                    try:
                        await self._runner.prepare(record)
                        if record.api == DRA and self._ledger.is_ready(record):
                            self._withholding.note_success(record)
                    except Exception as error:
                        job.note_failure("prepare", error)
                        if record.api == DRA and not (record.releasing or isinstance(error, NotYet | LedgerError)):
                            self._withholding.note_claim_failure(record, job.error)
                        if isinstance(error, Rejected | LedgerError):
                            break
                        if job.waits_for_hook and isinstance(error, NotYet):
                            await job.wake.wait(seen, backoff.next())
                            continue
                        await job.wake.wait(seen, min(backoff.next(), job.deadline - time.monotonic()))
                        if time.monotonic() >= job.deadline:
                            break
                if record.releasing:
                    await self._keep_releasing(record, job)
        finally:
            if self._jobs.get(record.id) is job:
                del self._jobs[record.id]
            self._withholding.note_release_ended(record)
            job.done = True
            job.progress.notify()
            self._changed.notify()

    async def _keep_releasing(self, record: Record, job: _Job) -> None:
        backoff = Backoff(self._timing.first_retry, self._timing.slowest_retry)
        job.error = record.release_error
        while True:
            seen = job.wake.count
            try:
                await self._runner.release(record)
                if any(device.occupies for device in record.devices):
                    # A driver offers a held device as it was given out. It may offer that hardware differently now.
                    self._rediscover.notify()
                return
            except Exception as error:
                job.note_failure("release", error)
                job.rejections += isinstance(error, Rejected | LedgerError)
                if not isinstance(error, NotYet) and record.release_error != job.error:
                    record.release_error = job.error
                    self._ledger.save(record, sync=False)  # Only the message is new. The release is on disk already.
                    self._changed.notify()
            job.progress.notify()
            await job.wake.wait(seen, backoff.next())

    async def clear_doubts(self) -> int:
        """`devlet clear --after-loss`: lift the quarantines that a lost ledger caused. Returns how many there were."""
        doubted = [device for device in self._ledger.quarantined if self._ledger.is_in_doubt(device)]
        await written(self._ledger.trust_unseen())
        for device in doubted:
            await self.clear(device)
        return len(doubted)

    async def clear(self, device: str) -> bool:
        """`devlet clear`: end the device's quarantine or pause, and give up its failing releases. False if none."""
        was_paused = self._withholding.clear(device)
        failing = [record for record in self._ledger.holders(device) if record.release_error]
        if not failing and device not in self._ledger.quarantined:
            return was_paused
        # A failing release is retried for ever, so an attempt may be running just now.
        if not await self._runner.wait_for_hooks(failing, self._timing.prompt):
            raise Failure(f"a hook is at work on {device}; try again, or restart the agent if the hook has hung")
        # The disk is changed first. If the failed release outlived a crash, it would run under the next holder.
        await written(self._ledger.save_clearance(device, failing))
        self._ledger.clear(device, failing)
        again = self._ledger.save_clearance(device, failing)  # A retry may have saved its record in between.
        for record in failing:
            self.begin_release(record)  # The job releases the record's other devices. With none, it runs no hook.
        self._changed.notify()
        await written(again)
        log.warning("device %s is back in service, because an operator cleared it", device)
        return True
