"""Keeps each pod's sandbox attached to the pod's claims, and no other.

Each pod that has work to do has one job, so its attaches run in order, and an old sandbox is detached before the new
one is attached. The runtime's calls only wait for jobs.
"""

import asyncio
import contextlib
import contextvars
import logging
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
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
from devlet.plugins.dra.claims.garbage_collector import ClaimGarbageCollector
from devlet.plugins.dra.claims.pods import Reservations
from devlet.runtime.nri import PodSandbox

log = logging.getLogger(__name__)

HOST_NETWORK = "the pod has no network of its own; remove its hostNetwork, or the claim"
_SANDBOX_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,200}")


@dataclass(eq=False)
class _Job:
    began: float = field(default_factory=time.monotonic)
    error: str = ""
    done: bool = False
    progress: Signal = field(default_factory=Signal)
    wake: Signal = field(default_factory=Signal)


@dataclass(frozen=True)
class _Step:
    hook: str
    record: Record
    run: Callable[[], Awaitable[None]]


def _reason(error: Exception) -> str:
    return as_reason(explain(error))


class SandboxAttacher:
    def __init__(
        self,
        ledger: Ledger,
        retried: Signal,
        errors: dict[str, str],
        attaching: AttachRunner,
        users: ClaimGarbageCollector,
        timing: Timing,
        on_slipped: Callable[[PodSandbox, Record], None],
    ) -> None:
        self._ledger = ledger
        self._retried = retried
        self._errors = errors
        """By pod UID, why its attach or detach last failed. `devlet status` reads this."""
        self._attaching = attaching
        self._users = users
        self._timing = timing
        self._live: dict[str, PodSandbox] = {}
        """By pod UID, for the pods that have claims of this driver."""
        self._jobs: dict[str, _Job] = {}
        self._lookups: dict[str, asyncio.Task[None]] = {}
        """By sandbox ID, while the API server is being asked whether its pod shares a prepared claim."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._context = contextvars.copy_context()
        self._on_slipped = on_slipped

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        try:
            with self._retried.calling(self._retry_now):
                yield
        finally:
            await cancel(self._tasks)

    def _retry_now(self) -> None:
        for job in self._jobs.values():
            job.wake.notify()

    def _records(self, pod_uid: str) -> list[Record]:
        """In the order of attaching. An adopted claim's attachments are not known, so it is left as it is."""
        own = (r for r in self._users.of_pod(pod_uid) if not (r.dra.admin or r.releasing or r.edits is None))
        return sorted(
            own,
            key=lambda record: (
                record.dra.pod_claim or str(record.dra.claim and record.dra.claim.name),
                record.dra.request,
            ),
        )

    def _attachments(self) -> Iterator[tuple[Record, Attachment]]:
        return ((record, each) for record in self._ledger.records.values() for each in record.dra.attachments.values())

    def listed(self, sandboxes: Sequence[PodSandbox], with_running_containers: Collection[str]) -> None:
        ids = {sandbox.id for sandbox in sandboxes}
        self._live = {}
        for _, old in self._attachments():
            # A runtime leaves out a sandbox whose state it does not know yet, and may not say which have stopped.
            alive = self._attaching.has_namespace(old)
            if old.stage != "detaching" and (alive or (alive is None and old.sandbox in ids)):
                self._live[old.pod_uid] = PodSandbox(
                    old.sandbox, old.pod_namespace, old.pod_name, old.pod_uid, old.netns
                )
        ended = {old.sandbox for _, old in self._attachments() if old.boot != self._ledger.boot}
        for sandbox in (sandbox for sandbox in sandboxes if sandbox.id not in ended):
            known = self._live.get(sandbox.uid)
            alive = bool(sandbox.netns) and self._attaching.inode(sandbox.netns) != 0
            if alive and (not known or self._attaching.inode(known.netns) is not None):
                self._follow(sandbox)
                self._look_up(sandbox, has_containers=sandbox.id in with_running_containers)
        for uid in {*self._live, *(attachment.pod_uid for _, attachment in self._attachments())}:
            self._job(uid)
        for sandbox in self._live.values():
            for record in self._records(sandbox.uid) if sandbox.id in with_running_containers else ():
                if not self._attaching.is_attached(record, sandbox.id):
                    self._on_slipped(sandbox, record)

    def _follow(self, sandbox: PodSandbox) -> bool:
        if not self._records(sandbox.uid):
            return False
        self._live[sandbox.uid] = sandbox
        return True

    def _look_up(self, sandbox: PodSandbox, *, has_containers: bool = False) -> asyncio.Task[None] | None:
        """Start to find out whether the pod shares a claim that was prepared for another, unless that is known."""
        reservations = self._users.in_place_of_checkpoint()
        if sandbox.id in self._lookups or not (
            reservations and reservations.candidates(sandbox.namespace, sandbox.uid)
        ):
            return None
        work = self._follow_if_reserved(reservations, sandbox, has_containers)
        task = self._lookups[sandbox.id] = asyncio.create_task(work, context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._lookups.pop(sandbox.id, None))
        return task

    async def _follow_if_reserved(self, reservations: Reservations, sandbox: PodSandbox, has_containers: bool) -> None:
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
                self._on_slipped(sandbox, record)
        if self._is_live(sandbox) or self._follow(sandbox):
            self._job(sandbox.uid)

    def started(self, sandbox: PodSandbox) -> None:
        self._look_up(sandbox)
        if self._follow(sandbox):
            self._job(sandbox.uid)

    async def stopped(self, sandbox: PodSandbox, seconds: float) -> None:
        if lookup := self._lookups.get(sandbox.id):
            lookup.cancel()
        if self._is_live(sandbox):
            del self._live[sandbox.uid]
            if job := self._jobs.get(sandbox.uid):
                job.error = ""  # an attach that failed is no reason to let the namespace go before the detach
        elif all(attachment.sandbox != sandbox.id for _, attachment in self._attachments()):
            return
        if job := self._job(sandbox.uid):
            await job.progress.until(lambda: job.done or job.error, seconds)

    async def creating_container(self, sandbox: PodSandbox, seconds: float) -> None:
        """Also makes up for a start of the sandbox that came while the plugin was connecting."""
        if lookup := self._lookups.get(sandbox.id) or self._look_up(sandbox):
            # Most pods have no claim, so a silent API server must not keep them from starting. The hook in the
            # claim's CDI file still holds the containers that list it.
            began = time.monotonic()
            await asyncio.wait([lookup], timeout=seconds / 2)
            seconds -= time.monotonic() - began
        known = self._live.get(sandbox.uid)
        if not self._follow(known if known and known.id == sandbox.id and known.netns else sandbox):
            return

        def waiting() -> list[Record]:
            return [r for r in self._records(sandbox.uid) if not self._attaching.is_attached(r, sandbox.id)]

        if not waiting() or not (job := self._job(sandbox.uid)):
            return
        # Work that has been slow already is not worth holding up every other pod for.
        patience = min(seconds, job.began + 2 * seconds - time.monotonic())
        await job.progress.until(lambda: job.done or job.error, patience)
        for record in waiting():
            raise Failure(f"claim {record.dra.claim} is not attached yet: {job.error or 'the driver is still at work'}")

    def _job(self, uid: str) -> _Job | None:
        if uid in self._jobs:
            self._jobs[uid].wake.notify()
        elif self._next_steps(uid):
            self._jobs[uid] = _Job()
            task = asyncio.create_task(self._work(uid, self._jobs[uid]), context=self._context.copy())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return self._jobs.get(uid)

    def _next_steps(self, uid: str) -> list[_Step]:
        """Every detach that is due, so that one which fails keeps no other from its namespace. Else the next attach."""
        live = self._live.get(uid)
        own = sorted(
            ((r, each) for r, each in self._attachments() if each.pod_uid == uid), key=lambda pair: -pair[1].rank
        )
        if due := [(r, old) for r, old in own if not live or old.sandbox != live.id or old.stage == "detaching"]:
            return [_Step("detach", r, partial(self._attaching.detach, r, old.sandbox)) for r, old in due]
        for record in (records := self._records(uid)):
            if live and not self._attaching.is_attached(record, live.id):
                return [_Step("attach", record, partial(self._attach, record, live, records))]
        return []

    def _is_live(self, sandbox: PodSandbox) -> bool:
        return sandbox.uid in self._live and self._live[sandbox.uid].id == sandbox.id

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
            inode=self._attaching.inode(sandbox.netns),
            boot=self._ledger.boot,
            pod_namespace=sandbox.namespace,
            pod_name=sandbox.name,
            pod_uid=sandbox.uid,
            rank=records.index(record),
        )
        await self._attaching.attach(record, attachment, records, partial(self._is_live, sandbox))

    async def _try(self, step: _Step, live: PodSandbox | None, last_error: str) -> Exception | None:
        with about(**{**step.record.log_fields, **({"pod": f"{live.namespace}/{live.name}"} if live else {})}):
            try:
                await step.run()
            except Exception as error:
                if _reason(error) != last_error:
                    level = logging.INFO if isinstance(error, NotYet) else logging.ERROR
                    log.log(level, "%s failed: %s", step.hook, _reason(error), exc_info=unexpected(error))
                return error
        return None

    async def _work(self, uid: str, job: _Job) -> None:
        backoff = Backoff(self._timing.first_retry, self._timing.slowest_retry)
        try:
            while steps := self._next_steps(uid):
                seen, live = job.wake.count, self._live.get(uid)
                errors = [error for step in steps if (error := await self._try(step, live, job.error))]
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
