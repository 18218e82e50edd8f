"""Finds out which pod holds each Device Plugin API allocation, and releases the allocation when that pod has stopped.

Each allocation is a record in the ledger, the agent's database of who holds what. The kubelet's calls name only slots,
which are its IDs for shares of devices. They never name the pod, and no call reports that a pod has ended. So the
tracker reads the pod's UID from the kubelet's checkpoint file, watches the pod's cgroup, and gives what it sees to the
rules in `pod_liveness`.

- A record is never released for its pod's end while a call of the kubelet's about it is in flight.
- The kubelet's pod-resources list is asked for only when a decision waits on it. A List during another plugin's
  Allocate can make the kubelet give a device to two pods (https://github.com/kubernetes/kubernetes/pull/137534).
"""

import asyncio
import contextlib
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from devlet.core.admission import Admission
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import Lifecycle
from devlet.core.record import DevicePluginDetails, Record
from devlet.core.timing import Timing
from devlet.core.usage import DeviceUsage
from devlet.kubelet import sockets
from devlet.kubelet.checkpoints import Checkpoint, DeviceEntry
from devlet.kubelet.pods import ListedPod, Pods, PodState, most_alive
from devlet.model.allocation import DEVICE_PLUGIN
from devlet.model.errors import Failure
from devlet.platform.folders import FolderEvents
from devlet.platform.signal import Signal
from devlet.plugins.deviceplugin.pod_liveness import (
    KubeletReport,
    PodLivenessEvidence,
    has_stopped,
    verdict_without_kubelet,
)

Listing = Mapping[str, ListedPod]
Evidence = Mapping[Record, PodLivenessEvidence]

# While all pods run, the tracker polls this many times more slowly. It cannot stop polling: a pod whose volumes are
# slow to unmount keeps its cgroup, so no event announces that its processes have ended.
_SLOW_POLL_FACTOR = 4
# Gathers a burst of events into one check.
_PAUSE_SECONDS = 0.05


def new_record(resource: str, slots: dict[str, str], params: dict[str, object]) -> Record:
    details = DevicePluginDetails(resource=resource)
    return Record(id=f"dp-{secrets.token_hex(8)}", api=DEVICE_PLUGIN, slots=slots, params=params, device_plugin=details)


def slots_of(records: Iterable[Record]) -> set[tuple[str, str]]:
    """The records' slots as (resource, slot). A slot's name is unique only within its resource."""
    return {(record.device_plugin.resource, slot) for record in records for slot in record.slots}


def not_releasing(records: Iterable[Record]) -> list[Record]:
    return [record for record in records if not record.releasing]


class HolderTracker:
    def __init__(
        self,
        lifecycle: Lifecycle,
        admission: Admission,
        usage: DeviceUsage,
        ledger: Ledger,
        pods: Pods,
        checkpoint: Checkpoint[list[DeviceEntry]],
        timing: Timing,
    ) -> None:
        self._lifecycle = lifecycle
        self._admission = admission
        self._usage = usage
        self._ledger = ledger
        self.pods = pods
        self.checkpoint = checkpoint
        self._timing = timing
        self._wake = Signal()
        self._created_at = time.monotonic()
        # By record ID: the number of the kubelet's calls in flight, and when the last was answered.
        self._calls: Counter[str] = Counter()
        self._answered_at: dict[str, float] = {}
        # A kubelet process is known by the identity of its pod-resources socket.
        self._kubelet: sockets.Identity | None = None
        self._kubelet_started_at = 0.0
        self._known_to: dict[Record, sockets.Identity | None] = {}
        # For each record that the cgroups cannot decide: when to ask the kubelet next, and the pause before that.
        self._next_question: dict[Record, tuple[float, float]] = {}
        # The records whose slots the kubelet takes for free, though their pods have not stopped.
        self.lingering: set[Record] = set()

    def records(self) -> list[Record]:
        return [record for record in self._ledger.records.values() if record.api == DEVICE_PLUGIN]

    def holding(self, resource: str, slots: Mapping[str, str]) -> list[Record]:
        """The records that have any of `slots`, which maps each slot to its device's id."""
        candidates = dict.fromkeys(record for id in set(slots.values()) for record in self._ledger.holders(id))
        return [
            record
            for record in candidates
            if record.device_plugin.resource == resource and record.slots.keys() & slots.keys()
        ]

    def slots_perhaps_in_use(self, resource: str) -> set[str]:
        """The held slots that the kubelet's checkpoint still gives to a pod.

        If pod resources are listed during an Allocate, just as another pod ends, the kubelet takes that call's slots
        for free ones until the next pod ends. Its checkpoint has them all the same.
        """
        held = slots_of(not_releasing(self.records()))
        entries = (entry for entry in self.checkpoint.read() or () if entry.resource == resource)
        return {slot for entry in entries for slot in entry.slots if (resource, slot) in held}

    @contextlib.contextmanager
    def answering(self, record_id: str) -> Iterator[None]:
        """Wrap a call of the kubelet's in this. The call proves that the kubelet still wants the allocation."""
        self._calls[record_id] += 1
        try:
            yield
        finally:
            self._calls -= Counter([record_id])  # This also drops a count that reaches zero.
            self._answered_at[record_id] = time.monotonic()
            if record := self._ledger.records.get(record_id):
                self._known_to[record] = sockets.identity(self.pods.socket)
                self._next_question.pop(record, None)
            self._wake.notify()

    def identify(self, records: Collection[Record], listing: Listing | None = None) -> dict[Record, list[DeviceEntry]]:
        """Store each record's pod in the record, and return each record's entries in the kubelet's checkpoint."""
        by_slot = {(record.device_plugin.resource, slot): record for record in records for slot in record.slots}
        entries: dict[Record, list[DeviceEntry]] = defaultdict(list)
        for entry in self.checkpoint.read() or ():
            for record in filter(None, {by_slot.get((entry.resource, slot)) for slot in entry.slots}):
                entries[record].append(entry)
        listed_names = {by_slot.get(slot): name for name, pod in (listing or {}).items() for slot in pod.slots}
        names = None
        for record in not_releasing(records):
            if not (record.device_plugin.answered or record.pod_uids or record.prepared_boot):
                continue  # Until Allocate has been answered, the checkpoint names the slots' previous pod.
            uids = tuple(sorted({entry.pod_uid for entry in entries[record]})) or record.pod_uids
            name = listed_names.get(record) or (record.pod if uids == record.pod_uids else "")
            if uids and not name:
                names = self.pods.names() if names is None else names
                name = names.get(uids[0], "")
            if (uids, name) != (record.pod_uids, record.pod):
                record.pod_uids, record.pod = uids, name
                self._ledger.save(record, sync=False)  # If this write is lost, the checkpoint says the same again.
                self._usage.changed.notify()
        return entries

    async def namespace_of(self, record: Record) -> str | None:
        """The namespace of the record's pod, or None if it cannot be told yet. Call it from PreStartContainer.

        Before the pod's first container has started, this lists pod resources. That list leaves out init containers,
        so it cannot tell for a pod in which only an init container has the devices.
        """
        self.identify([record])
        names = self.pods.names()
        if record.pod_uids and all(uid in names for uid in record.pod_uids):
            found = {names[uid] for uid in record.pod_uids}
        else:
            listing = await self.pods.listed()
            if listing is None or len(record.pod_uids) > 1:
                return None
            slots = slots_of([record])
            found = {name for name, pod in listing.items() if not slots.isdisjoint(pod.slots)}
        namespaces = {name.partition("/")[0] for name in found}
        return namespaces.pop() if len(namespaces) == 1 else None

    async def release_superseded(self, records: Sequence[Record], deadline: float) -> None:
        """Release the earlier holders of slots that the kubelet is allocating again, once their pods have stopped.

        Call it only from Allocate. The kubelet admits one pod at a time, so it is safe to list pod resources then.
        """
        while staying := not_releasing(records):
            evidence = self._evidence(staying, superseded=True)
            await self._release_stopped(evidence, _undecided(evidence))
            if not (staying := not_releasing(staying)):
                break
            if time.monotonic() >= deadline:
                self.lingering.update(staying)
                self._usage.changed.notify()
                self._wake.notify()
                devices = ", ".join(staying[0].shares)
                raise Failure(f"device {devices} is held by {staying[0].holder}, which has not stopped")
            await asyncio.sleep(min(2 * _PAUSE_SECONDS, deadline - time.monotonic()))
        await self._lifecycle.release(records, deadline)

    async def run(self, folders: FolderEvents) -> None:
        """Check the holders whenever a cgroup or a container's log link comes or goes, and on a timer."""
        with (
            folders.subscribe((), lambda _: self._wake.notify()) as events,
            self._admission.contended.calling(self._wake.notify),
        ):
            while True:
                seen = self._wake.count
                wait = await self._check_holders()
                records = not_releasing(self.records())
                watched = self.pods.cgroup_parents(uid for record in records for uid in record.pod_uids)
                if not all(record.pod for record in records):
                    watched.add(self.pods.links_folder)  # A new log link gives a pod's name.
                if not watched <= events.folders:
                    self._wake.notify()  # Something may have happened in a new folder before its watch began.
                events.follow(watched)
                await self._wake.wait(seen, wait)
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _check_holders(self) -> float | None:
        """Release the holders that have stopped. Returns how soon to check again if no event comes."""
        self._answered_at = {id: at for id, at in self._answered_at.items() if id in self._ledger.records}
        self._known_to = {record: kubelet for record, kubelet in self._known_to.items() if not record.releasing}
        self.lingering = set(not_releasing(self.lingering))
        if not (records := not_releasing(self.records())):
            return None
        evidence = self._evidence(records, superseded=False)
        await self._release_stopped(evidence, self._due_for_a_question(evidence))
        all_running = len(evidence) == len(records) and all(
            pod.state is PodState.RUNNING and record.pod for record, pod in evidence.items()
        )
        return self._timing.holder_poll * (_SLOW_POLL_FACTOR if all_running and self.pods.has_pod_cgroups() else 1)

    def _due_for_a_question(self, evidence: Evidence) -> list[Record]:
        """All the undecided records, if it is time to ask the kubelet about any of them. The pauses double."""
        now, poll, undecided = time.monotonic(), self._timing.holder_poll, _undecided(evidence)
        # Even the first question waits. A pod that has just stopped is about to lose its cgroup, which settles it.
        self._next_question = {record: self._next_question.get(record, (now + poll, poll)) for record in undecided}
        if all(now < due for due, _ in self._next_question.values()) or not self._kubelet_has_settled():
            return []
        for record, (due, pause) in self._next_question.items():
            if now >= due:
                # If the pod has a cgroup, its removal will announce the pod's end, so questions can be rare.
                has_cgroup = evidence[record].state is PodState.IDLE and self.pods.has_pod_cgroups()
                pause = min(2 * pause, self._timing.sweep if has_cgroup else poll * _SLOW_POLL_FACTOR)
                self._next_question[record] = now + pause, pause
        return undecided

    async def _release_stopped(self, evidence: Evidence, to_ask_about: Collection[Record]) -> None:
        # There must be no await between gathering a record's evidence and beginning its release.
        for record, pod in evidence.items():
            if verdict_without_kubelet(pod):
                self._lifecycle.begin_release(record)
        if not to_ask_about:
            return
        answered_at = {record: self._last_answer(record) for record in to_ask_about}
        reports = await self._ask_kubelet({record: evidence[record] for record in to_ask_about})
        # The kubelet may have started a container meanwhile. So skip the records that it has called about since, and
        # gather the others' evidence again.
        unchanged = [record for record in reports if answered_at[record] == self._last_answer(record)]
        for record, pod in self._evidence(unchanged, any(each.superseded for each in evidence.values())).items():
            if not record.releasing and has_stopped(pod, reports[record]):
                self._lifecycle.begin_release(record)

    def _last_answer(self, record: Record) -> float:
        """The previous agent may have answered just before this one started."""
        return self._answered_at.get(record.id, self._created_at)

    def _evidence(self, records: Sequence[Record], superseded: bool) -> Evidence:
        """Leaves out the records with a call in flight, so that nothing releases them."""
        self.identify(records)
        states = self.pods.states({uid for record in records for uid in record.pod_uids})
        return {
            record: PodLivenessEvidence(
                state=most_alive(states[uid] for uid in record.pod_uids),
                superseded=superseded,
                started=record.device_plugin.started and record.prepared_boot == self._ledger.boot,
                just_answered=time.monotonic() - self._last_answer(record) < self._timing.start_grace,
            )
            for record in records
            if record.id not in self._calls
        }

    def _kubelet_has_settled(self) -> bool:
        """Note which kubelet runs, and say whether it has had time to fill its list."""
        kubelet, now = sockets.identity(self.pods.socket), time.monotonic()
        if kubelet is not None and kubelet != self._kubelet:
            # The age of the socket is that of the kubelet, so an agent that starts under an old kubelet need not wait.
            self._kubelet, self._kubelet_started_at = kubelet, now - max(0, time.time() - kubelet[1] / 1e9)
        return kubelet is not None and now - self._kubelet_started_at >= self._timing.kubelet_settle

    async def _ask_kubelet(self, evidence: Evidence) -> dict[Record, KubeletReport]:
        had_settled, kubelet = self._kubelet_has_settled(), self._kubelet
        answer = await self.pods.listed()
        same_kubelet = sockets.identity(self.pods.socket) == kubelet  # It may have restarted during the call.
        settled, listing = had_settled and same_kubelet and answer is not None, answer or {}
        entries = self.identify(evidence.keys(), listing)
        listed_slots = {slot for pod in listing.values() for slot in pod.slots}
        # After a reboot no pod has a cgroup, and the list is empty until the kubelet has reached the API server. So an
        # empty list from a young kubelet says nothing about a pod of the previous boot.
        may_be_unfilled = not listing and time.monotonic() - self._kubelet_started_at < self._timing.sweep
        reports = {}
        for record, pod in evidence.items():
            if same_kubelet and record.pod in listing:
                self._known_to[record] = kubelet
            known = record in self._known_to and self._known_to[record] == kubelet
            if settled and record.pod and not known and pod.state is PodState.IDLE:
                known = await self.pods.has_finished(record.pod)
            of_this_boot = pod.started or record.begun_boot == self._ledger.boot
            reports[record] = KubeletReport(
                settled=settled and (known or of_this_boot or not may_be_unfilled),
                slots_listed=not listed_slots.isdisjoint(slots_of([record])),
                pod_name_known=bool(record.pod),
                init_only_pod_listed=record.pod in listing
                and all(entry.container not in listing[record.pod].containers for entry in entries[record]),
                known_to_kubelet=known,
            )
        return reports


def _undecided(evidence: Evidence) -> list[Record]:
    return [record for record, pod in evidence.items() if verdict_without_kubelet(pod) is None]
