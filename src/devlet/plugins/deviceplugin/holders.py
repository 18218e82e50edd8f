"""Which pod holds each DP allocation, and releasing those whose pod has stopped."""

import asyncio
import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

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

log = logging.getLogger(__name__)

Listing = Mapping[str, ListedPod]
# A pod whose volumes are slow to unmount keeps its cgroup, so no event announces that its processes have ended.
_QUIET_POLLS = 4
_PAUSE_SECONDS = 0.05


def new_record(resource: str, slots: dict[str, str], params: dict[str, object]) -> Record:
    details = DevicePluginDetails(resource=resource)
    return Record(id=f"dp-{secrets.token_hex(8)}", api=DEVICE_PLUGIN, slots=slots, params=params, device_plugin=details)


@dataclass(frozen=True)
class _Answer:
    """One answer of the pod-resources service."""

    kubelet: sockets.Identity | None
    pods: Listing
    from_it: bool
    """False if that kubelet was replaced during the call."""
    settled: bool
    """Whether a pod's absence from the list means anything."""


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
        self._began = time.monotonic()
        self._answered: dict[str, float] = {}
        self._kubelet: tuple[sockets.Identity | None, float] = (None, 0)
        self._listed_by: dict[Record, sockets.Identity | None] = {}
        self._doubts: dict[Record, tuple[float, float]] = {}
        """For each holder in doubt, when the kubelet is next asked about it, and the pause that led there."""
        self._wake = Signal()
        self.in_call: Counter[str] = Counter()
        """Those that the kubelet is asking about right now, and so certainly wants."""
        self.lingering: set[Record] = set()
        """Those whose pod the kubelet has given up, and that still run."""

    def records(self) -> list[Record]:
        return [record for record in self._ledger.records.values() if record.api == DEVICE_PLUGIN]

    def holding(self, resource: str, slots: Mapping[str, str]) -> list[Record]:
        candidates = dict.fromkeys(record for id in set(slots.values()) for record in self._ledger.holders(id))
        return [
            record
            for record in candidates
            if record.device_plugin.resource == resource and record.slots.keys() & slots.keys()
        ]

    def perhaps_live(self, resource: str) -> set[str]:
        """Held slots that the kubelet's checkpoint still gives to a pod.

        If pod resources are listed during an Allocate, just as another pod ends, the kubelet takes that call's slots
        for free ones until the next pod ends. Its checkpoint has them all the same.
        """
        noted = {slot for entry in self.checkpoint.read() or () if entry.resource == resource for slot in entry.slots}
        staying = (
            record for record in self.records() if record.device_plugin.resource == resource and not record.releasing
        )
        return noted.intersection(slot for record in staying for slot in record.slots)

    def answered(self, record_id: str) -> None:
        self._answered[record_id] = time.monotonic()
        if record := self._ledger.records.get(record_id):
            self._listed_by[record] = sockets.identity(self.pods.socket)
            self._doubts.pop(record, None)
        self._wake.notify()

    def identify(self, records: Collection[Record], listing: Listing | None = None) -> dict[Record, list[DeviceEntry]]:
        """Note each record's pod, and return its entries in the kubelet's checkpoint."""
        by_slot = {(record.device_plugin.resource, slot): record for record in records for slot in record.slots}
        entries: dict[Record, list[DeviceEntry]] = defaultdict(list)
        for entry in self.checkpoint.read() or ():
            for record in {by_slot.get((entry.resource, slot)) for slot in entry.slots}:
                if record is not None:
                    entries[record].append(entry)
        listed = {by_slot.get(slot): name for name, pod in (listing or {}).items() for slot in pod.slots}
        names = None
        for record in records:
            if record.releasing or not (record.device_plugin.answered or record.pod_uids or record.prepared_boot):
                continue  # until our answer, the checkpoint still names the pod before
            uids = tuple(sorted({entry.pod_uid for entry in entries[record]})) or record.pod_uids
            name = listed.get(record) or (record.pod if uids == record.pod_uids else "")
            if uids and not name:
                names = self.pods.names() if names is None else names
                name = names.get(uids[0], "")
            if (uids, name) != (record.pod_uids, record.pod):
                record.pod_uids, record.pod = uids, name
                self._ledger.save(record, sync=False)  # the checkpoint says the same if this is lost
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
            slots = {(record.device_plugin.resource, slot) for slot in record.slots}
            found = {name for name, pod in listing.items() if not slots.isdisjoint(pod.slots)}
        namespaces = {name.partition("/")[0] for name in found}
        return namespaces.pop() if len(namespaces) == 1 else None

    def state(self, record: Record) -> PodState:
        return most_alive(self.pods.states(record.pod_uids).values())

    def _is_settled(self) -> bool:
        identity, now = sockets.identity(self.pods.socket), time.monotonic()
        if identity is not None and identity != self._kubelet[0]:
            # The socket's age spares an agent that starts under an old kubelet the wait.
            self._kubelet = identity, now - max(0, time.time() - identity[1] / 1e9)
        return identity is not None and now - self._kubelet[1] >= self._timing.kubelet_settle

    async def _ask_kubelet(self) -> _Answer:
        settled, kubelet = self._is_settled(), self._kubelet[0]
        listing = await self.pods.listed()
        same = sockets.identity(self.pods.socket) == kubelet
        return _Answer(kubelet, listing or {}, from_it=same, settled=settled and same and listing is not None)

    def _last_answer(self, record: Record) -> float:
        return self._answered.get(record.id, self._began)

    def _signs(self, records: Sequence[Record], superseded: bool) -> dict[Record, PodLivenessEvidence]:
        self.identify(records)
        states = self.pods.states({uid for record in records for uid in record.pod_uids})
        return {
            record: PodLivenessEvidence(
                state=most_alive(states[uid] for uid in record.pod_uids),
                superseded=superseded,
                started=record.device_plugin.started and record.prepared_boot == self._ledger.boot,
                recent=time.monotonic() - self._last_answer(record) < self._timing.start_grace,
            )
            for record in records
            if record.id not in self.in_call
        }

    async def _reports(self, signs: Mapping[Record, PodLivenessEvidence]) -> dict[Record, KubeletReport]:
        answer = await self._ask_kubelet()
        entries = self.identify(signs.keys(), answer.pods)
        slots = {slot for pod in answer.pods.values() for slot in pod.slots}
        # After a reboot no pod has a cgroup, and the list is empty until the kubelet has reached the API server.
        may_be_blank = not answer.pods and time.monotonic() - self._kubelet[1] < self._timing.sweep
        reports = {}
        for record, seen in signs.items():
            if answer.from_it and record.pod in answer.pods:
                self._listed_by[record] = answer.kubelet
            known = record in self._listed_by and self._listed_by[record] == answer.kubelet
            if answer.settled and record.pod and not known and seen.state is PodState.IDLE:
                known = await self.pods.has_finished(record.pod)
            reports[record] = KubeletReport(
                settled=answer.settled and (known or not may_be_blank or self._is_of_this_boot(record, seen)),
                slots_listed=any((record.device_plugin.resource, slot) in slots for slot in record.slots),
                pod_listed=_is_init_only(record, entries, answer.pods) if record.pod else None,
                known_to_kubelet=known,
            )
        return reports

    def _is_of_this_boot(self, record: Record, signs: PodLivenessEvidence) -> bool:
        return signs.started or record.begun_boot == self._ledger.boot

    async def _release_stopped(
        self, signs: Mapping[Record, PodLivenessEvidence], to_ask_about: Collection[Record]
    ) -> None:
        for record, seen in signs.items():
            if verdict_without_kubelet(seen):
                self._lifecycle.begin_release(record)
        if not to_ask_about:
            return
        answered = {record: self._last_answer(record) for record in to_ask_about}
        reports = await self._reports({record: signs[record] for record in to_ask_about})
        # The kubelet may have started a container while it was being asked.
        unasked = [record for record in reports if answered[record] == self._last_answer(record)]
        for record, seen in self._signs(unasked, any(each.superseded for each in signs.values())).items():
            if not record.releasing and has_stopped(seen, reports[record]):
                self._lifecycle.begin_release(record)

    async def evict(self, records: Sequence[Record], deadline: float) -> None:
        """Release the earlier holders of slots that the kubelet is allocating again, once their pods have stopped."""
        while staying := [record for record in records if not record.releasing]:
            # The kubelet admits one pod at a time, so no other plugin's Allocate is in flight for a list to upset.
            signs = self._signs(staying, superseded=True)
            await self._release_stopped(signs, _in_doubt(signs))
            if not (staying := [record for record in staying if not record.releasing]):
                break
            if time.monotonic() >= deadline:
                self.lingering.update(staying)
                self._usage.changed.notify()
                self._wake.notify()
                devices = ", ".join(staying[0].shares)
                raise Failure(f"device {devices} is held by {staying[0].holder}, which has not stopped")
            await asyncio.sleep(min(2 * _PAUSE_SECONDS, deadline - time.monotonic()))
        await self._lifecycle.release(records, deadline)

    async def _sweep(self) -> float | None:
        """Returns how soon to look again if no event comes."""
        self._answered = {id: at for id, at in self._answered.items() if id in self._ledger.records}
        self._listed_by = {record: kubelet for record, kubelet in self._listed_by.items() if not record.releasing}
        self.lingering = {record for record in self.lingering if not record.releasing}
        records = [record for record in self.records() if not record.releasing]
        if not records:
            return None
        signs = self._signs(records, superseded=False)
        await self._release_stopped(signs, self._due(signs))
        is_quiet = len(signs) == len(records) and all(
            seen.state is PodState.RUNNING and record.pod for record, seen in signs.items()
        )
        return self._timing.holder_poll * (_QUIET_POLLS if is_quiet and self.pods.has_pod_cgroups() else 1)

    def _due(self, signs: Mapping[Record, PodLivenessEvidence]) -> list[Record]:
        """The holders in doubt, if it is time to ask the kubelet about any of them. The pauses grow."""
        now, poll, doubtful = time.monotonic(), self._timing.holder_poll, _in_doubt(signs)
        # A pod that has just stopped is about to lose its cgroup, which spares the question.
        self._doubts = {record: self._doubts.get(record, (now + poll, poll)) for record in doubtful}
        if all(now < due for due, _ in self._doubts.values()) or not self._is_settled():
            return []
        for record, (due, pause) in self._doubts.items():
            if now >= due:
                # Where the pod has a cgroup, the removal of that will announce its end.
                is_announced = signs[record].state is PodState.IDLE and self.pods.has_pod_cgroups()
                pause = min(2 * pause, self._timing.sweep if is_announced else poll * _QUIET_POLLS)
                self._doubts[record] = now + pause, pause
        return doubtful

    async def run(self, folders: FolderEvents) -> None:
        with (
            folders.subscribe((), lambda _: self._wake.notify()) as events,
            self._admission.contended.calling(self._wake.notify),
        ):
            while True:
                seen = self._wake.count
                wait = await self._sweep()
                records = [record for record in self.records() if not record.releasing]
                watched = self.pods.cgroup_parents(uid for record in records for uid in record.pod_uids)
                if not all(record.pod for record in records):
                    watched.add(self.pods.links_folder)
                if not watched <= events.folders:
                    self._wake.notify()  # something may have happened there before the watch began
                events.follow(watched)
                await self._wake.wait(seen, wait)
                await asyncio.sleep(_PAUSE_SECONDS)


def _in_doubt(signs: Mapping[Record, PodLivenessEvidence]) -> list[Record]:
    return [record for record, seen in signs.items() if verdict_without_kubelet(seen) is None]


def _is_init_only(record: Record, entries: Mapping[Record, list[DeviceEntry]], listing: Listing) -> bool:
    """Whether the record's pod is listed, and the list would not show its slots."""
    pod = listing.get(record.pod)
    return pod is not None and all(entry.container not in pod.containers for entry in entries.get(record, ()))
