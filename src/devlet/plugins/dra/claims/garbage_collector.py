"""Which pods use each prepared claim, and releasing the claims that the kubelet will never unprepare."""

import asyncio
import enum
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence

from devlet.core.admission import Admission
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import Lifecycle
from devlet.core.record import DraDetails, Record
from devlet.core.snapshot import Snapshot
from devlet.core.timing import Timing
from devlet.core.usage import DeviceUsage
from devlet.kube.api import ApiError
from devlet.kubelet.checkpoints import Checkpoint, ClaimEntry
from devlet.kubelet.pods import Pods, PodState
from devlet.model.allocation import DRA, Claim
from devlet.model.errors import Failure, explain
from devlet.platform.tasks import supervised
from devlet.plugins.dra.claims.allocation import record_id
from devlet.plugins.dra.claims.cdi_files import by_claim
from devlet.plugins.dra.claims.pods import Reservations, add_pods
from devlet.plugins.dra.devices import UNKNOWN_SHARE, name_in, share_in, single_name, slot_key, slot_names

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_SLOW_POLLS = 5


class ClaimState(enum.Enum):
    """What the API server says of a claim."""

    MAYBE_IN_USE = enum.auto()
    UNALLOCATED = enum.auto()
    GONE = enum.auto()
    NO_API = enum.auto()


class ClaimGarbageCollector:
    def __init__(
        self,
        driver: str,
        lifecycle: Lifecycle,
        admission: Admission,
        usage: DeviceUsage,
        ledger: Ledger,
        inventory: Inventory,
        pods: Pods,
        checkpoint: Checkpoint[dict[str, ClaimEntry]],
        timing: Timing,
    ) -> None:
        self._driver = driver
        self._lifecycle = lifecycle
        self._admission = admission
        self._usage = usage
        self._ledger = ledger
        self._inventory = inventory
        self.pods = pods
        self.checkpoint = checkpoint
        self._timing = timing
        self._names: tuple[Snapshot, dict[str, str]] | None = None
        self._answered: dict[str, float] = {}
        self.standing: Callable[[Claim], Awaitable[ClaimState]] | None = None
        """None while DRA is not served."""
        self.reservations: Reservations | None = None
        """None while DRA is not served."""
        self._adoption_problem = ""

    def in_place_of_checkpoint(self) -> Reservations | None:
        """What says which pods use a claim, if the agent cannot read that in the kubelet's checkpoint."""
        return self.reservations if self.checkpoint.read() is None else None

    def records(self, claim: Claim) -> list[Record]:
        return self._ledger.of_claim(claim.uid)

    def of_pod(self, uid: str) -> list[Record]:
        claims = [(record, record.dra.claim.uid) for record in self._ledger.records.values() if record.dra.claim]
        noted = (self.checkpoint.read() or {}) if claims else {}
        return [r for r, claim in claims if uid in r.pod_uids or (claim in noted and uid in noted[claim].pod_uids)]

    def device_id(self, name: str) -> str:
        """The id behind a name in slices, of either form: a claim may have been allocated just before a switch."""
        snapshot = self._inventory.snapshot
        if self._names is None or self._names[0] is not snapshot:
            devices = snapshot.devices.values()
            self._names = snapshot, {own: d.id for d in devices for own in (single_name(d), *slot_names(d))}
        if name not in self._names[1]:
            raise Failure(f"device {name} is not found on this node")
        return self._names[1][name]

    def complete_adopted(self, known: Sequence[Record], wanted: Sequence[Record]) -> None:
        """Give adopted records what only their claim says: share IDs, amounts, and whether it is admin access."""
        by_id = {record.id: record for record in wanted}
        for record in known:
            if not (asked := by_id.get(record.id)) or not self._ledger.is_recorded(record):
                continue
            same_devices = {*map(name_in, record.slots)} == {*map(name_in, asked.slots)}
            knows_shares = same_devices and UNKNOWN_SHARE in map(share_in, record.slots)
            if knows_shares or (asked.dra.admin and not record.dra.admin):
                self._ledger.drop(record)
                record.dra.admin = asked.dra.admin
                if knows_shares:
                    record.slots, record.dra.consumed = asked.slots, asked.dra.consumed
                self._ledger.add(record)
                self._ledger.save(record, sync=False)  # if this is lost, the claim is only read again
                self._usage.changed.notify()

    def note(self, records: Sequence[Record], wanted: Sequence[Record]) -> None:
        for record, asked in zip(records, wanted, strict=True):
            self._answered[record.id] = time.monotonic()
            if asked.pod_uids and asked.pod_uids != record.pod_uids:
                record.pod = asked.pod
                add_pods(self._ledger, self.pods, record, asked.pod_uids)

    def _uids(self, claim: Claim, records: Sequence[Record]) -> set[str]:
        """A pod that shares a prepared claim comes with no call, so the record may not have it yet."""
        noted = (self.checkpoint.read() or {}).get(claim.uid)
        return {*(noted.pod_uids if noted else ()), *(uid for record in records for uid in record.pod_uids)}

    async def wait_until_stopped(self, claim: Claim, records: Sequence[Record], deadline: float) -> None:
        """The kubelet may unprepare a force-deleted pod's claim while its containers still run."""
        given = [record for record in records if record.begun_boot == self._ledger.boot and not record.releasing]
        uids = self._uids(claim, given) if given else set()
        while uids and (running := await self.pods.running(uids)):
            if time.monotonic() >= deadline:
                raise Failure(f"claim {claim} is in use by pod {min(running)}, which has not stopped")
            await asyncio.sleep(min(_POLL_SECONDS, deadline - time.monotonic()))

    async def adopt(self) -> None:
        """Take on the claims that another plugin prepared, or whose records were lost."""
        reservations = self.in_place_of_checkpoint()
        # A whole ledger that has claims was written by the plugin that served them, and listing claims is costly.
        if reservations and not (self._ledger.complete and by_claim(self._ledger.records.values())):
            await self._adopt_from_api(reservations)
            # With the ledger lost, serving now would offer the running claims' devices and delete their CDI files.
            while self._adoption_problem and self._ledger.lost:
                await asyncio.sleep(self._timing.holder_poll * _SLOW_POLLS)
                await self._adopt_from_api(reservations)
        else:
            await self._adopt(self.checkpoint.read() or {})

    async def _adopt_from_api(self, reservations: Reservations) -> None:
        try:
            allocated = await reservations.allocated_here(self._driver)
        except (ApiError, TimeoutError) as error:
            if explain(error) != self._adoption_problem:
                self._adoption_problem = explain(error)
                log.warning("cannot list claims to adopt those of running pods; will try again: %s", explain(error))
            return
        self._adoption_problem = ""
        # The API server also lists claims that were refused or still wait. The kubelet starts no sandbox for those.
        states = self.pods.states({pod for entry in allocated.values() for pod in entry.pod_uids})
        running = {pod for pod, state in states.items() if state is PodState.RUNNING}
        await self._adopt({uid: entry for uid, entry in allocated.items() if not running.isdisjoint(entry.pod_uids)})

    async def _adopt(self, noted: Mapping[str, ClaimEntry]) -> None:
        recorded = {claim.uid for claim in by_claim(self._ledger.records.values())}
        unknown = {
            uid: entry for uid, entry in noted.items() if entry.devices.get(self._driver) and uid not in recorded
        }
        states = self.pods.states({pod for entry in unknown.values() for pod in entry.pod_uids})
        for uid, entry in unknown.items():
            own = {states[pod] for pod in entry.pod_uids}
            may_run = not own.isdisjoint({PodState.RUNNING, PodState.UNKNOWN})
            if self._ledger.of_claim(uid) or not (may_run or PodState.IDLE in own):
                continue
            claim = Claim(entry.namespace, entry.name, uid)
            requests: dict[str, dict[str, str]] = defaultdict(dict)
            for request, name in entry.devices[self._driver]:
                try:
                    device = self._inventory.snapshot.devices[self.device_id(name)]
                except Failure:
                    continue
                is_single = device.shares > 1 and name == single_name(device)
                requests[request][slot_key(name, UNKNOWN_SHARE if is_single else None)] = device.id
            for request, slots in requests.items():
                if not slots:
                    continue
                record = Record(id=record_id(claim, request), api=DRA, slots=slots, pod_uids=entry.pod_uids)
                record.dra = DraDetails(claim=claim, request=request)
                record.prepared_boot = self._ledger.boot if may_run else ""
                await self._admission.adopt(record)

    def _is_forgotten(self, claim: Claim, states: set[PodState]) -> bool:
        """Whether the kubelet is done with the claim. It unprepares a pod's claims before it removes its cgroup."""
        noted = self.checkpoint.read()
        return states <= {PodState.ABSENT, PodState.NO_CONTAINERS} if noted is None else claim.uid not in noted

    async def _is_abandoned(self, claim: Claim, records: Sequence[Record]) -> bool:
        states = set(self.pods.states(self._uids(claim, records)).values())
        # A pod with no process may yet be before its first container, or between two runs of one.
        if PodState.RUNNING in states or (PodState.IDLE in states and not self._is_forgotten(claim, states)):
            return False
        standing = await self.standing(claim) if self.standing else ClaimState.NO_API
        # A claim that the kubelet takes for prepared gets no new call, so it must keep its record if it may be used.
        unused = standing is not ClaimState.MAYBE_IN_USE and self._is_forgotten(claim, states)
        return standing is ClaimState.GONE or unused

    async def _sweep(self) -> None:
        self._answered = {id: at for id, at in self._answered.items() if id in self._ledger.records}
        for claim, records in by_claim(self._ledger.records.values()).items():
            answered = [self._answered.get(record.id) for record in records]
            if all(record.releasing for record in records) or not await self._is_abandoned(claim, records):
                continue
            if answered == [self._answered.get(record.id) for record in records]:
                for record in records:
                    self._lifecycle.begin_release(record)

    async def _follow_reservations(self) -> None:
        while True:
            await asyncio.sleep(self._timing.holder_poll * _SLOW_POLLS)
            if reservations := self.in_place_of_checkpoint():
                if self._adoption_problem:
                    await self._adopt_from_api(reservations)
                await reservations.look_up_started_pods()

    async def run(self) -> None:
        contended, timing = self._admission.contended, self._timing
        async with supervised("following reservations", self._follow_reservations, timing.first_retry):
            while True:
                seen = contended.count
                await self._sweep()
                waiting = bool(self._ledger.reserved)
                await contended.wait(seen, timing.holder_poll * _SLOW_POLLS if waiting else timing.sweep)
                await asyncio.sleep(_POLL_SECONDS)
