"""Which pod holds each DP allocation, and releasing those whose pod has stopped."""

import asyncio
import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from devlet.core.lifecycle import Lifecycle
from devlet.core.record import Record
from devlet.core.timing import Timing
from devlet.deviceplugin.verdict import Signs, has_stopped, is_in_doubt
from devlet.kubelet import sockets
from devlet.kubelet.checkpoints import Checkpoint, DeviceEntry
from devlet.kubelet.pods import Folder, ListedPod, Pods
from devlet.model.allocation import DEVICE_PLUGIN
from devlet.model.device import slot_ids
from devlet.model.edits import NO_EDITS
from devlet.model.errors import Failure
from devlet.system.folders import FolderEvents
from devlet.system.signal import Signal

log = logging.getLogger(__name__)

Listing = Mapping[str, ListedPod]
# Where a pod has more than one UID on record, the sign that speaks most for its running counts.
_MOST_ALIVE_FIRST = (Folder.MOUNTED, Folder.BARE, Folder.UNKNOWN, Folder.UNMOUNTED, Folder.ABSENT)
# A listed pod with no volumes may end with no event, but is in no hurry either.
_QUIET_POLLS = 5
_PAUSE_SECONDS = 0.05


def new_record(resource: str, slots: dict[str, str], params: dict[str, object]) -> Record:
    return Record(id=f"dp-{secrets.token_hex(8)}", api=DEVICE_PLUGIN, resource=resource, slots=slots, params=params)


@dataclass(frozen=True)
class _Word:
    """What the kubelet lists."""

    kubelet: sockets.Identity | None
    pods: Listing
    from_it: bool
    """False if that kubelet was replaced during the call."""
    settled: bool
    """Whether a pod's absence from the list means anything."""


class Holders:
    def __init__(
        self, lifecycle: Lifecycle, pods: Pods, checkpoint: Checkpoint[list[DeviceEntry]], timing: Timing
    ) -> None:
        self._lifecycle = lifecycle
        self._ledger = lifecycle.ledger
        self.pods = pods
        self.checkpoint = checkpoint
        self._timing = timing
        self._began = time.monotonic()
        self._answered: dict[str, float] = {}
        self._kubelet: tuple[sockets.Identity | None, float] = (None, 0)
        self._listed_by: dict[Record, sockets.Identity | None] = {}
        self._wake = Signal()
        self.in_call: Counter[str] = Counter()
        """Those that the kubelet is asking about right now, and so certainly wants."""
        self.lingering: set[Record] = set()
        """Those whose pod the kubelet has given up, and that still run."""

    def records(self) -> list[Record]:
        return [record for record in self._ledger.records.values() if record.api == DEVICE_PLUGIN]

    def holding(self, resource: str, slots: Mapping[str, str]) -> list[Record]:
        candidates = dict.fromkeys(record for id in set(slots.values()) for record in self._ledger.holders(id))
        return [record for record in candidates if record.resource == resource and record.slots.keys() & slots.keys()]

    def perhaps_live(self, resource: str) -> set[str]:
        """Held slots that the kubelet's checkpoint still gives to a pod.

        If pod resources are listed during an Allocate, just as another pod ends, the kubelet takes that call's slots
        for free ones until the next pod ends. Its checkpoint has them all the same.
        """
        noted = {slot for entry in self.checkpoint.read() or () if entry.resource == resource for slot in entry.slots}
        staying = (record for record in self.records() if record.resource == resource and not record.releasing)
        return noted.intersection(slot for record in staying for slot in record.slots)

    def answered(self, record_id: str) -> None:
        self._answered[record_id] = time.monotonic()
        self._wake.notify()

    def identify(self, records: Collection[Record], listing: Listing | None = None) -> dict[Record, list[DeviceEntry]]:
        """Note each record's pod, and return its entries in the kubelet's checkpoint."""
        by_slot = {(record.resource, slot): record for record in records for slot in record.slots}
        entries: dict[Record, list[DeviceEntry]] = defaultdict(list)
        for entry in self.checkpoint.read() or ():
            for record in {by_slot.get((entry.resource, slot)) for slot in entry.slots}:
                if record is not None:
                    entries[record].append(entry)
        listed = {by_slot.get(slot): name for name, pod in (listing or {}).items() for slot in pod.slots}
        names = None
        for record in records:
            if record.releasing or not (record.answered or record.pod_uids or record.prepared_boot):
                continue  # until our answer, the checkpoint still names the pod before
            uids = tuple(sorted({entry.pod_uid for entry in entries[record]})) or record.pod_uids
            name = listed.get(record) or (record.pod if uids == record.pod_uids else "")
            if uids and not name:
                names = self.pods.names() if names is None else names
                name = names.get(uids[0], "")
            if (uids, name) != (record.pod_uids, record.pod):
                record.pod_uids, record.pod = uids, name
                self._ledger.save(record, sync=False)  # the checkpoint says the same if this is lost
        return entries

    def folder(self, record: Record) -> Folder:
        return min(map(self.pods.state, record.pod_uids), key=_MOST_ALIVE_FIRST.index, default=Folder.UNKNOWN)

    def _is_settled(self) -> bool:
        identity, now = sockets.identity(self.pods.socket), time.monotonic()
        if identity is not None and identity != self._kubelet[0]:
            # The socket's age spares an agent that starts under an old kubelet the wait.
            self._kubelet = identity, now - max(0, time.time() - identity[1] / 1e9)
        return identity is not None and now - self._kubelet[1] >= self._timing.kubelet_settle

    async def _ask_kubelet(self) -> _Word:
        settled, kubelet = self._is_settled(), self._kubelet[0]
        listing = await self.pods.listed()
        same = sockets.identity(self.pods.socket) == kubelet
        return _Word(kubelet, listing or {}, from_it=same, settled=settled and same and listing is not None)

    def _last_answer(self, record: Record) -> float:
        return self._answered.get(record.id, self._began)

    async def _signs(self, records: Sequence[Record], superseded: bool) -> dict[Record, Signs]:
        """For the records that the kubelet has not asked about in the meantime."""
        answered = {record: self._last_answer(record) for record in records}
        word = await self._ask_kubelet()
        entries = self.identify(records, word.pods)
        self._listed_by.update({record: word.kubelet for record in records if word.from_it and record.pod in word.pods})
        slots = {slot for pod in word.pods.values() for slot in pod.slots}
        signs = {
            record: Signs(
                superseded=superseded,
                kubelet_settled=word.settled,
                slots_listed=any((record.resource, slot) in slots for slot in record.slots),
                pod_listed=_is_init_only(record, entries, word.pods) if record.pod else None,
                once_listed=record in self._listed_by and self._listed_by[record] == word.kubelet,
                folder=self.folder(record),
                started=record.started and record.prepared_boot == self._ledger.boot,
                recent=time.monotonic() - answered[record] < self._timing.start_grace,
                finished=False,
                running=None,
            )
            for record in records
        }
        await self._look_closer(signs, word)
        unasked = (r for r in records if r.id not in self.in_call and answered[r] == self._last_answer(r))
        return {record: signs[record] for record in unasked}

    async def _look_closer(self, signs: dict[Record, Signs], word: _Word) -> None:
        """Fill in `running` and `finished`. They cost a scan and a call, so only a pod in doubt is looked for."""
        doubtful = {record for record, seen in signs.items() if is_in_doubt(seen)}
        running = await self.pods.running({uid for record in doubtful for uid in record.pod_uids})
        for record, seen in signs.items():
            unlisted = record in doubtful and word.settled and record.pod and record.pod not in word.pods
            worth_asking = unlisted and (running is None or not seen.once_listed)
            signs[record] = replace(
                seen,
                finished=bool(worth_asking and await self.pods.has_finished(record.pod)),
                running=None if running is None else not running.isdisjoint(record.pod_uids),
            )

    async def evict(self, records: Sequence[Record], deadline: float) -> None:
        """Release the earlier holders of slots that the kubelet is allocating again, once their pods have stopped."""
        while staying := [record for record in records if not record.releasing]:
            for record, signs in (await self._signs(staying, superseded=True)).items():
                if has_stopped(signs):
                    self._lifecycle.begin_release(record)
            if not (staying := [record for record in staying if not record.releasing]):
                break
            if time.monotonic() >= deadline:
                self.lingering.update(staying)
                self._lifecycle.changed.notify()
                self._wake.notify()
                devices = ", ".join(staying[0].shares)
                raise Failure(f"device {devices} is held by {staying[0].holder}, which has not stopped")
            await asyncio.sleep(min(2 * _PAUSE_SECONDS, deadline - time.monotonic()))
        await self._lifecycle.release(records, deadline)

    async def adopt(self, domain: str) -> None:
        """Take on the pods that got our devices from another plugin, or whose records were lost."""
        devices = self._lifecycle.inventory.snapshot.devices.values()
        entries = [entry for entry in self.checkpoint.read() or () if entry.resource.startswith(f"{domain}/")]
        if not entries:
            return
        ours = {(f"{domain}/{device.resource}", slot): device.id for device in devices for slot in slot_ids(device)}
        held = {(record.resource, slot) for record in self.records() for slot in record.slots}
        found: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for entry in entries:
            for slot in sorted(entry.slots):
                if (entry.resource, slot) in ours and (entry.resource, slot) not in held:
                    found[entry.pod_uid, entry.resource][slot] = ours[entry.resource, slot]
        running = await self.pods.running({uid for uid, _ in found})
        for (uid, resource), slots in found.items():
            runs = None if running is None else uid in running
            if not runs and self.pods.state(uid) in (Folder.ABSENT, Folder.UNMOUNTED):
                continue  # the checkpoint keeps ended pods
            if not runs and self._is_taken(slots):
                continue  # it cannot start again without asking
            record = new_record(resource, slots, {})
            record.pod_uids, record.pod = (uid,), self.pods.names().get(uid, "")
            if runs is not False:
                record.started, record.prepared_boot, record.edits = True, self._ledger.boot, NO_EDITS
            await self._lifecycle.adopt(record)

    def _is_taken(self, slots: Mapping[str, str]) -> bool:
        devices = self._lifecycle.inventory.snapshot.devices
        held = {id: sum(holder.shares[id] for holder in self._ledger.holders(id)) for id in slots.values()}
        return any(id in devices and count >= devices[id].shares for id, count in held.items())

    async def _sweep(self) -> float | None:
        """Returns how soon to look again if no event comes."""
        self._answered = {id: at for id, at in self._answered.items() if id in self._ledger.records}
        self._listed_by = {record: kubelet for record, kubelet in self._listed_by.items() if not record.releasing}
        self.lingering = {record for record in self.lingering if not record.releasing}
        records = [record for record in self.records() if not record.releasing]
        if not records:
            return None
        wait = self._timing.sweep
        signs = await self._signs(records, superseded=False)
        for record in records:
            seen = signs.get(record)
            if seen and has_stopped(seen):
                self._lifecycle.begin_release(record)
            elif seen and seen.slots_listed and seen.folder in (Folder.BARE, Folder.UNKNOWN):
                wait = min(wait, self._timing.holder_poll * _QUIET_POLLS)
            elif not (seen and seen.started and seen.folder is Folder.MOUNTED and seen.kubelet_settled):
                wait = min(wait, self._timing.holder_poll)
        return wait

    async def run(self, folders: FolderEvents) -> None:
        with (
            folders.subscribe((), lambda _: self._wake.notify()) as events,
            self._lifecycle.contended.calling(self._wake.notify),
        ):
            while True:
                seen = self._wake.count
                wait = await self._sweep()
                uids = {uid for record in self.records() if not record.releasing for uid in record.pod_uids}
                watched = {folder for uid in uids for folder in self.pods.volume_folders(uid)}
                if wait is not None:
                    watched |= {self.pods.kubelet_folder, self.pods.folder, self.pods.socket.parent}
                if not watched <= events.folders:
                    self._wake.notify()  # something may have happened there before the watch began
                events.follow(watched)
                await self._wake.wait(seen, wait)
                await asyncio.sleep(_PAUSE_SECONDS)


def _is_init_only(record: Record, entries: Mapping[Record, list[DeviceEntry]], listing: Listing) -> bool:
    """Whether the record's pod is listed, and the list would not show its slots."""
    pod = listing.get(record.pod)
    return pod is not None and all(entry.container not in pod.containers for entry in entries.get(record, ()))
