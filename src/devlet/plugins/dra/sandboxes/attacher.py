"""Runs the driver's `attach` and `detach` hooks, so that each pod's current sandbox has the pod's claims attached.

The container runtime reports sandboxes through NRI. It allows only about 2 s for an answer, and every pod on the node
waits meanwhile (pkg/adaptation/plugin.go in containerd/nri). So the hooks run in background jobs, and the runtime's
calls only wait briefly for them. While a claim is not attached, the creation of the pod's containers is refused, and
the kubelet tries again.

Each pod has at most one job. Its attaches therefore run in order, and an old sandbox is detached before the new one is
attached. A job has no queue. It compares the pod's current sandbox with the attachments in the ledger, the agent's
durable record of each claim's requests, so it also makes up for events that came while the agent was away.
"""

import asyncio
import contextlib
import contextvars
import logging
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from devlet.core.attaching import AttachRunner
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import as_reason
from devlet.core.record import Attachment, Record
from devlet.core.timing import Timing
from devlet.kube.api import ApiError
from devlet.model.errors import Failure, NotYet, Rejected, explain
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff, cancel, unexpected
from devlet.platform.telemetry import about
from devlet.plugins.dra.claims.pods import ClaimPods, ClaimReservations
from devlet.runtime.nri import PodSandbox

log = logging.getLogger(__name__)

HOST_NETWORK = "the pod has no network of its own; remove its hostNetwork, or the claim"
# A sandbox's ID becomes a file name, and a CNI plugin's container ID.
_SANDBOX_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,200}")


@dataclass(eq=False)
class _Job:
    began: float = field(default_factory=time.monotonic)
    error: str = ""
    done: bool = False
    progress: Signal = field(default_factory=Signal)
    """Notified when a step fails, and when the job ends."""
    wake: Signal = field(default_factory=Signal)
    """Notify this to end the job's pause after a failure."""

    async def wait(self, seconds: float) -> None:
        await self.progress.until(lambda: self.done or self.error, seconds)


@dataclass(frozen=True)
class _Step:
    hook: str
    record: Record
    run: Callable[[], Awaitable[None]]


def _reason(error: Exception) -> str:
    return as_reason(explain(error))


def _attach_order(record: Record) -> tuple[str, str]:
    return record.dra.pod_claim or str(record.dra.claim and record.dra.claim.name), record.dra.request


class SandboxAttacher:
    """`listed`, `started`, `stopped` and `creating_container` handle the runtime's NRI events."""

    def __init__(
        self,
        ledger: Ledger,
        retried: Signal,
        errors: dict[str, str],
        runner: AttachRunner,
        claim_pods: ClaimPods,
        timing: Timing,
        on_started_unattached: Callable[[PodSandbox, Record], None],
    ) -> None:
        self._ledger = ledger
        self._retried = retried
        """Notified when an operator asks for failed hooks to be tried again."""
        self._errors = errors
        """By pod UID, why its attach or detach last failed. `devlet status` reads this."""
        self._runner = runner
        self._claim_pods = claim_pods
        self._timing = timing
        self._on_started_unattached = on_started_unattached
        self._live: dict[str, PodSandbox] = {}
        """By pod UID, the current sandbox of each pod that has claims of this driver."""
        self._jobs: dict[str, _Job] = {}
        """By pod UID."""
        self._lookups: dict[str, asyncio.Task[None]] = {}
        """By sandbox ID, the tasks that are asking the API server whether the pod shares a prepared claim."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._context = contextvars.copy_context()

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """Leaving this context cancels all jobs."""
        try:
            with self._retried.calling(self._wake_jobs):
                yield
        finally:
            await cancel(self._tasks)

    def listed(self, sandboxes: Sequence[PodSandbox], with_running_containers: Collection[str]) -> None:
        """Work out each pod's current sandbox afresh. The runtime keeps no events for a plugin that is away."""
        listed_ids = {sandbox.id for sandbox in sandboxes}
        self._live = {}
        # A runtime leaves out a sandbox whose state it does not know yet, and may not say which ones have stopped.
        # So the network namespace decides whether a sandbox is alive, wherever the agent can see it.
        for _, old in self._attachments():
            alive = self._runner.has_namespace(old)
            if old.stage != "detaching" and (alive or (alive is None and old.sandbox in listed_ids)):
                self._live[old.pod_uid] = PodSandbox(
                    old.sandbox, old.pod_namespace, old.pod_name, old.pod_uid, old.netns
                )
        from_earlier_boot = {old.sandbox for _, old in self._attachments() if old.boot != self._ledger.boot}
        for sandbox in (sandbox for sandbox in sandboxes if sandbox.id not in from_earlier_boot):
            known = self._live.get(sandbox.uid)
            alive = bool(sandbox.netns) and self._runner.inode(sandbox.netns) != 0
            if alive and (not known or self._runner.inode(known.netns) is not None):
                self._track(sandbox)
                self._start_lookup(sandbox, has_containers=sandbox.id in with_running_containers)
        for uid in {*self._live, *(attachment.pod_uid for _, attachment in self._attachments())}:
            self._start_or_wake_job(uid)
        for sandbox in self._live.values():
            for record in self._unattached(sandbox) if sandbox.id in with_running_containers else ():
                self._on_started_unattached(sandbox, record)

    def started(self, sandbox: PodSandbox) -> None:
        self._start_lookup(sandbox)
        if self._track(sandbox):
            self._start_or_wake_job(sandbox.uid)

    async def stopped(self, sandbox: PodSandbox, seconds: float) -> None:
        """Wait for the detach, because containerd destroys the network namespace once this returns."""
        if lookup := self._lookups.get(sandbox.id):
            lookup.cancel()
        if self._is_live(sandbox):
            del self._live[sandbox.uid]
            if job := self._jobs.get(sandbox.uid):
                job.error = ""  # The error of a failed attach must not end the wait for the detach.
        elif all(attachment.sandbox != sandbox.id for _, attachment in self._attachments()):
            return
        if job := self._start_or_wake_job(sandbox.uid):
            await job.wait(seconds)

    async def creating_container(self, sandbox: PodSandbox, seconds: float) -> None:
        """Raise `Failure` unless the pod's claims are attached in time.

        This also starts the attach, in case the sandbox started while the agent was connecting to the runtime.
        """
        if lookup := self._lookups.get(sandbox.id) or self._start_lookup(sandbox):
            # Most pods have no claim, so a silent API server must not keep them from starting. The OCI hook in the
            # claim's CDI file still holds back the containers that list the claim.
            began = time.monotonic()
            await asyncio.wait([lookup], timeout=seconds / 2)
            seconds -= time.monotonic() - began
        known = self._live.get(sandbox.uid)
        if not self._track(known if known and known.id == sandbox.id and known.netns else sandbox):
            return
        if not self._unattached(sandbox) or not (job := self._start_or_wake_job(sandbox.uid)):
            return
        # A job that has already been slow gets less time, because every other pod on the node waits too.
        await job.wait(min(seconds, job.began + 2 * seconds - time.monotonic()))
        for record in self._unattached(sandbox):
            raise Failure(f"claim {record.dra.claim} is not attached yet: {job.error or 'the driver is still at work'}")

    def _records(self, pod_uid: str) -> list[Record]:
        """The pod's records that need attaching, in order.

        A record with no `edits` is unprepared, or was adopted from a running pod. What an adopted record has attached
        is unknown, so it is left alone.
        """
        records = self._claim_pods.records_of_pod(pod_uid)
        return sorted((r for r in records if not (r.dra.admin or r.releasing or r.edits is None)), key=_attach_order)

    def _unattached(self, sandbox: PodSandbox) -> list[Record]:
        return [record for record in self._records(sandbox.uid) if not self._runner.is_attached(record, sandbox.id)]

    def _attachments(self) -> Iterator[tuple[Record, Attachment]]:
        return ((record, each) for record in self._ledger.records.values() for each in record.dra.attachments.values())

    def _is_live(self, sandbox: PodSandbox) -> bool:
        return sandbox.uid in self._live and self._live[sandbox.uid].id == sandbox.id

    def _track(self, sandbox: PodSandbox) -> bool:
        """Make this its pod's current sandbox. If the pod has nothing to attach, do nothing and return False."""
        if not self._records(sandbox.uid):
            return False
        self._live[sandbox.uid] = sandbox
        return True

    def _start_task(self, work: Coroutine[object, object, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work, context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _start_lookup(self, sandbox: PodSandbox, *, has_containers: bool = False) -> asyncio.Task[None] | None:
        """Ask the API server whether the pod shares a claim that was prepared for another pod, unless that is known."""
        reservations = self._claim_pods.checkpoint_fallback()
        if sandbox.id in self._lookups or not (
            reservations and reservations.candidates(sandbox.namespace, sandbox.uid)
        ):
            return None
        task = self._lookups[sandbox.id] = self._start_task(self._look_up(reservations, sandbox, has_containers))
        task.add_done_callback(lambda _: self._lookups.pop(sandbox.id, None))
        return task

    async def _look_up(self, reservations: ClaimReservations, sandbox: PodSandbox, has_containers: bool) -> None:
        known = self._records(sandbox.uid)
        backoff = Backoff(self._timing.first_retry, self._timing.slowest_prepare_retry)
        while True:
            try:
                await reservations.look_up(sandbox.namespace, [sandbox.uid])
                break
            except (ApiError, TimeoutError):
                await asyncio.sleep(backoff.next())
        for record in self._records(sandbox.uid):
            if has_containers and record not in known:
                self._on_started_unattached(sandbox, record)
        if self._is_live(sandbox) or self._track(sandbox):
            self._start_or_wake_job(sandbox.uid)

    def _wake_jobs(self) -> None:
        for job in self._jobs.values():
            job.wake.notify()

    def _start_or_wake_job(self, uid: str) -> _Job | None:
        """The pod's job, or None if there is nothing to do."""
        if uid in self._jobs:
            self._jobs[uid].wake.notify()
        elif self._next_steps(uid):
            self._jobs[uid] = _Job()
            self._start_task(self._run_job(uid, self._jobs[uid]))
        return self._jobs.get(uid)

    def _next_steps(self, uid: str) -> list[_Step]:
        """All the detaches that are due, in the reverse order of their attaches. If there is none, the next attach.

        The detaches come together so that one failure does not delay the others until the namespace has gone.
        """
        live = self._live.get(uid)
        own = sorted(
            ((r, each) for r, each in self._attachments() if each.pod_uid == uid), key=lambda pair: -pair[1].rank
        )
        if due := [(r, old) for r, old in own if not live or old.sandbox != live.id or old.stage == "detaching"]:
            return [_Step("detach", r, partial(self._runner.detach, r, old.sandbox)) for r, old in due]
        for record in (records := self._records(uid)):
            if live and not self._runner.is_attached(record, live.id):
                return [_Step("attach", record, partial(self._attach, record, live, records))]
        return []

    async def _attach(self, record: Record, sandbox: PodSandbox, records: Sequence[Record]) -> None:
        if not sandbox.netns:
            raise Rejected(HOST_NETWORK)
        if not _SANDBOX_ID.fullmatch(sandbox.id):
            raise Rejected(f"the runtime's ID for the sandbox, {sandbox.id!r:.80}, cannot name a file")
        if not self._ledger.is_ready(record):
            raise NotYet("it has not been prepared since the node started")
        attachment = Attachment(
            sandbox=sandbox.id,
            netns=sandbox.netns,
            inode=self._runner.inode(sandbox.netns),
            boot=self._ledger.boot,
            pod_namespace=sandbox.namespace,
            pod_name=sandbox.name,
            pod_uid=sandbox.uid,
            rank=records.index(record),
        )
        await self._runner.attach(record, attachment, records, partial(self._is_live, sandbox))

    async def _run_step(self, step: _Step, live: PodSandbox | None, last_error: str) -> Exception | None:
        with about(**{**step.record.log_fields, **({"pod": f"{live.namespace}/{live.name}"} if live else {})}):
            try:
                await step.run()
            except Exception as error:
                if _reason(error) != last_error:
                    level = logging.INFO if isinstance(error, NotYet) else logging.ERROR
                    log.log(level, "%s failed: %s", step.hook, _reason(error), exc_info=unexpected(error))
                return error
        return None

    async def _run_job(self, uid: str, job: _Job) -> None:
        backoff = Backoff(self._timing.first_retry, self._timing.slowest_retry)
        try:
            while steps := self._next_steps(uid):
                seen, live = job.wake.count, self._live.get(uid)
                errors = [error for step in steps if (error := await self._run_step(step, live, job.error))]
                # If the sandbox stopped during a failed attach, its detach must follow with no pause.
                if not errors or (steps[0].hook == "attach" and live and not self._is_live(live)):
                    job.error = ""
                    self._errors.pop(uid, None)
                    backoff.reset()
                    continue
                job.error = self._errors[uid] = _reason(errors[0])
                job.progress.notify()
                await job.wake.wait(seen, self._timing.sweep if isinstance(errors[0], Rejected) else backoff.next())
        finally:
            del self._jobs[uid]
            self._errors.pop(uid, None)
            job.done = True
            job.progress.notify()
