"""Corrects the ledger for the claims that the kubelet will make no call about.

The ledger is the agent's durable record of who holds which device, with one record for each request of a claim. It can
be wrong in two ways:

- It has a claim that the kubelet will never unprepare, as when the kubelet has lost its checkpoint, or the claim was
  prepared for a pod that was never bound. The collector releases such a claim, but never while one of its pods runs or
  may still start a container.
- It lacks a claim that a pod is using, because another plugin prepared the claim or the ledger was lost. The kubelet
  does not prepare a running pod's claims again, so the collector adopts them: it adds their records without running
  the driver's `prepare`.
"""

import asyncio
import enum
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

from devlet.core.admission import Admission
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import Lifecycle
from devlet.core.record import DraDetails, Record
from devlet.core.snapshot import Snapshot
from devlet.core.timing import Timing
from devlet.kube.api import ApiError
from devlet.kubelet.checkpoints import Checkpoint, ClaimEntry
from devlet.kubelet.pods import Pods, PodState
from devlet.model.allocation import DRA, Claim
from devlet.model.device import Device
from devlet.model.errors import explain
from devlet.platform.signal import Signal
from devlet.platform.tasks import supervised
from devlet.plugins.dra.claims.allocation import by_claim, record_id
from devlet.plugins.dra.claims.pods import ClaimPods, ClaimReservations, update_pod_uids
from devlet.plugins.dra.devices import UNKNOWN_SHARE, all_names, single_name, slot_key

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SWEEPS = 0.1
# A poll that calls the API server waits this many times as long as one that only reads the node's files.
_API_POLL_FACTOR = 5


class ClaimState(enum.Enum):
    """What the API server says about a claim."""

    MAYBE_IN_USE = enum.auto()
    """The claim has devices of this driver on this node, or the API server did not answer."""
    UNALLOCATED = enum.auto()
    """The claim has none of them. It may be allocated elsewhere."""
    GONE = enum.auto()
    """The claim has been deleted, or replaced by another of the same name."""
    NO_API = enum.auto()
    """The cluster or this agent does not serve DRA, so there is nobody to ask."""


class ClaimGarbageCollector:
    def __init__(
        self,
        driver: str,
        lifecycle: Lifecycle,
        admission: Admission,
        ledger: Ledger,
        inventory: Inventory,
        pods: Pods,
        checkpoint: Checkpoint[dict[str, ClaimEntry]],
        timing: Timing,
    ) -> None:
        self._driver = driver
        self._lifecycle = lifecycle
        self._admission = admission
        self._ledger = ledger
        self._inventory = inventory
        self._pods = pods
        self._checkpoint = checkpoint
        self._timing = timing
        self.claim_pods = ClaimPods(ledger, pods, checkpoint, timing)
        self.claim_state: Callable[[Claim], Awaitable[ClaimState]] | None = None
        """Asks the API server about a claim. None unless the agent serves DRA."""
        self._devices_by_name: tuple[Snapshot, dict[str, Device]] | None = None
        self._prepared_at: dict[str, float] = {}
        """By record ID, when a prepare was last answered."""
        self._adoption_problem = ""
        self._incomplete: dict[str, ClaimEntry] = {}
        """By UID, the claims in use that have a device which the driver had not found when they were adopted."""

    def device_named(self, name: str) -> Device | None:
        """The device behind a name in the ResourceSlices.

        A shared device has two forms with different names. Both are accepted, because the claim may have been allocated
        just before the slices switched from one form to the other.
        """
        snapshot = self._inventory.snapshot
        if self._devices_by_name is None or self._devices_by_name[0] is not snapshot:
            devices = snapshot.devices.values()
            self._devices_by_name = snapshot, {each: device for device in devices for each in all_names(device)}
        return self._devices_by_name[1].get(name)

    def note_prepared(self, records: Sequence[Record], wanted: Sequence[Record]) -> None:
        """Keep a sweep that is under way from releasing `records`, and give them the pods that `wanted` names."""
        for record, fresh in zip(records, wanted, strict=True):
            self._prepared_at[record.id] = time.monotonic()
            if fresh.pod_uids and fresh.pod_uids != record.pod_uids:
                record.pod = fresh.pod
                update_pod_uids(self._ledger, self._pods, record, fresh.pod_uids)

    async def adopt(self) -> None:
        """Add records for the claims that are in use and that the ledger lacks. Call it before serving anything."""
        reservations = self.claim_pods.checkpoint_fallback()
        # Listing claims is costly. If the ledger is undamaged and has claims, devlet served them and none is missing.
        if reservations and not (self._ledger.complete and by_claim(self._ledger.records.values())):
            await self._adopt_from_api(reservations)
            # With the ledger lost, serving now would offer the running claims' devices and delete their CDI files.
            while self._adoption_problem and self._ledger.lost:
                await asyncio.sleep(self._timing.holder_poll * _API_POLL_FACTOR)
                await self._adopt_from_api(reservations)
        else:
            await self._adopt(self._checkpoint.read() or {})

    async def _adopt_from_api(self, reservations: ClaimReservations) -> None:
        try:
            allocated = await reservations.allocated_here(self._driver)
        except (ApiError, TimeoutError) as error:
            if explain(error) != self._adoption_problem:
                self._adoption_problem = explain(error)
                log.warning("cannot list claims to adopt those of running pods; will try again: %s", explain(error))
            return
        self._adoption_problem = ""
        # The API server also lists claims whose prepare has failed or not begun. Their pods have no process, because
        # the kubelet creates a sandbox only after the prepare.
        states = self._pods.states({pod for entry in allocated.values() for pod in entry.pod_uids})
        running = {pod for pod, state in states.items() if state is PodState.RUNNING}
        await self._adopt({uid: entry for uid, entry in allocated.items() if not running.isdisjoint(entry.pod_uids)})

    async def _adopt(self, entries: Mapping[str, ClaimEntry]) -> None:
        recorded = {claim.uid for claim in by_claim(self._ledger.records.values())}
        unknown = {
            uid: entry for uid, entry in entries.items() if entry.devices.get(self._driver) and uid not in recorded
        }
        states = self._pods.states({pod for entry in unknown.values() for pod in entry.pod_uids})
        for uid, entry in unknown.items():
            pod_states = {states[pod] for pod in entry.pod_uids}
            may_run = not pod_states.isdisjoint({PodState.RUNNING, PodState.UNKNOWN})
            # The ledger is asked again because a prepare may have added the claim during an earlier claim's `await`.
            if self._ledger.of_claim(uid) or not (may_run or PodState.IDLE in pod_states):
                continue
            if may_run and not self._has_all_devices(entry):
                self._incomplete[uid] = entry
            for record in self._records_for(uid, entry, may_run=may_run):
                if record.id not in self._ledger.records:
                    await self._admission.adopt(record)

    def adopt_late_devices(self) -> None:
        """Give running claims the devices that were not found at start, as when a GPU's driver did not answer.

        Call this before any task can see a new list of devices, and never await in it.
        """
        for uid, entry in list(self._incomplete.items()):
            may_run = not {PodState.RUNNING, PodState.UNKNOWN}.isdisjoint(self._pods.states(entry.pod_uids).values())
            if not may_run or self._has_all_devices(entry):
                del self._incomplete[uid]
            for record in self._records_for(uid, entry, may_run=True) if may_run else ():
                if (known := self._ledger.records.get(record.id)) is None:
                    self._admission.adopt_at_once(record)
                elif not known.releasing and (late := {s: d for s, d in record.slots.items() if d not in known.shares}):
                    self._ledger.drop(known)
                    known.slots = {**known.slots, **late}
                    self._admission.adopt_at_once(known)

    def _has_all_devices(self, entry: ClaimEntry) -> bool:
        return all(self.device_named(name) for _, name in entry.devices[self._driver])

    def _records_for(self, uid: str, entry: ClaimEntry, *, may_run: bool) -> list[Record]:
        claim = Claim(entry.namespace, entry.name, uid)
        return [
            Record(
                id=record_id(claim, request),
                api=DRA,
                slots=slots,
                pod_uids=entry.pod_uids,
                prepared_boot=self._ledger.boot if may_run else "",
                dra=DraDetails(claim=claim, request=request),
            )
            for request, slots in self._slots_by_request(entry).items()
        ]

    def _slots_by_request(self, entry: ClaimEntry) -> dict[str, dict[str, str]]:
        """For each request, the `slots` of its record. A device that the driver does not find is left out."""
        requests: dict[str, dict[str, str]] = defaultdict(dict)
        for request, name in entry.devices[self._driver]:
            if device := self.device_named(name):
                has_share_id = device.shares > 1 and name == single_name(device)
                requests[request][slot_key(name, UNKNOWN_SHARE if has_share_id else None)] = device.id
        return requests

    def _kubelet_is_done(self, claim: Claim, pod_states: set[PodState]) -> bool:
        """Without the checkpoint, cgroups tell: the kubelet unprepares a pod's claims before it removes its cgroup."""
        entries = self._checkpoint.read()
        return pod_states <= {PodState.ABSENT, PodState.NO_CONTAINERS} if entries is None else claim.uid not in entries

    async def _is_abandoned(self, claim: Claim, records: Sequence[Record]) -> bool:
        pod_states = set(self._pods.states(self.claim_pods.pod_uids(claim, records)).values())
        if PodState.RUNNING in pod_states:
            return False
        # A pod with no process may be waiting for its first container, or be between two runs of one.
        if PodState.IDLE in pod_states and not self._kubelet_is_done(claim, pod_states):
            return False
        state = await self.claim_state(claim) if self.claim_state else ClaimState.NO_API
        # While the kubelet counts a claim as prepared, a new pod gets it with no call. So the records must stay.
        unused = state is not ClaimState.MAYBE_IN_USE and self._kubelet_is_done(claim, pod_states)
        return state is ClaimState.GONE or unused

    async def _sweep(self) -> None:
        self._prepared_at = {id: at for id, at in self._prepared_at.items() if id in self._ledger.records}
        for claim, records in by_claim(self._ledger.records.values()).items():
            prepared_at = [self._prepared_at.get(record.id) for record in records]
            if all(record.releasing for record in records) or not await self._is_abandoned(claim, records):
                continue
            # A prepare may have been answered while the API server was being asked. No `await` may follow this check.
            if prepared_at == [self._prepared_at.get(record.id) for record in records]:
                for record in records:
                    self._lifecycle.begin_release(record)

    async def _follow_reservations(self, holders_changed: Signal) -> None:
        while True:
            await holders_changed.until(lambda: self._adoption_problem or self._ledger.has_claims)
            await asyncio.sleep(self._timing.holder_poll * _API_POLL_FACTOR)
            if reservations := self.claim_pods.checkpoint_fallback():
                if self._adoption_problem:
                    await self._adopt_from_api(reservations)
                await reservations.look_up_started_pods()

    async def run(self, holders_changed: Signal) -> None:
        """Sweep now and then, at once when a request finds its device held, and often while a claim waits for one."""
        contended, timing = self._admission.contended, self._timing
        follow = partial(self._follow_reservations, holders_changed)
        async with supervised("following reservations", follow, timing.first_retry):
            while True:
                seen = contended.count
                await self._sweep()
                pause = timing.holder_poll * _API_POLL_FACTOR if self._ledger.reserved else timing.sweep
                await contended.wait(seen, pause)
                await asyncio.sleep(_SECONDS_BETWEEN_SWEEPS)
