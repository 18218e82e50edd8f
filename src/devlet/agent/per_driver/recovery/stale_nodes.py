"""Finds the running containers whose device nodes are stale, because their device has come back with other numbers.

A runtime gives a container its own copy of each node, and lets it open only those device numbers. The agent has no
right to look inside a container. So it keeps the numbers of each allocation's nodes on the host, and when they change,
it notes which of the pod's containers run at that moment. Those have the old numbers for as long as they run.

The notes are kept in a file, so that a replug is also noticed if it happens while no agent runs. They are void after a
reboot, so the file is not synced.
"""

import contextlib
import logging
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import msgspec

from devlet.agent.per_driver.core_objects import Core
from devlet.agent.per_driver.events import EventReporter, Notice, pod_reference
from devlet.core.record import Record
from devlet.core.timing import Timing
from devlet.kubelet.containers import RunningContainer
from devlet.model.edits import NO_EDITS, DeviceNode, is_stand_in
from devlet.platform import files
from devlet.platform.folders import FolderEvents
from devlet.platform.root import HostRoot
from devlet.platform.signal import Signal
from devlet.plugins.deviceplugin.holders import HolderTracker
from devlet.plugins.dra.claims.pods import ClaimPods
from devlet.runtime.cdi import device_nodes

log = logging.getLogger(__name__)

FILE_NAME = "device-numbers.json"
_Numbers = dict[str, frozenset[str]]
"""By device id, the numbers of its nodes, such as "c188:0"."""


class _Allocation(msgspec.Struct):
    numbers: _Numbers = {}
    """As each device last had them while it was usable."""
    containers: dict[str, _Numbers] = {}
    """By ID, each container that was running when the numbers changed, with those that it was started with."""


class _File(msgspec.Struct):
    boot: str
    allocations: dict[str, _Allocation]


class StaleContainer(msgspec.Struct, frozen=True):
    container: RunningContainer
    record: Record
    devices: frozenset[str]
    """The ids of all the devices that the container has from the record."""
    stale: frozenset[str]


def _numbers_of(root: HostRoot, node: DeviceNode) -> frozenset[str] | None:
    """The numbers that a new container would get for a node or a folder of nodes. None if the node is missing."""
    if is_stand_in(node):
        return frozenset({"none"})
    if node.major is not None:
        return frozenset({f"{node.type}{node.major}:{node.minor}"})
    found = set()
    try:
        for path in (entry["hostPath"] for entry in device_nodes(node, root)):
            status = root.path(path).stat()
            kind = {stat.S_IFCHR: "c", stat.S_IFBLK: "b"}.get(stat.S_IFMT(status.st_mode))
            # A FIFO has no numbers, so its path stands in for them.
            found.add(f"{kind}{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}" if kind else path)
    except OSError:
        return None
    return frozenset(found)


def _is_replaced(given: frozenset[str], now: frozenset[str]) -> bool:
    """A container still works if its device has only gained a node, and a restart cannot help if it only lost one."""
    return bool(given - now and now - given)


class StaleNodes:
    def __init__(
        self,
        core: Core,
        root: HostRoot,
        directory: str,
        holders: HolderTracker,
        claim_pods: ClaimPods,
        events: EventReporter,
        timing: Timing,
        advice: str,
    ) -> None:
        """`advice` ends the reason for each stale container, until `advise` replaces it."""
        self._core, self._root, self._file, self._timing = core, root, root.path(directory) / FILE_NAME, timing
        self._holders, self._claim_pods, self._pods, self._events = holders, claim_pods, holders.pods, events
        self._first_advice = advice
        self._advice: dict[str, str] = {}
        self._allocations: dict[str, _Allocation] = {}
        self._saved: bytes | None = None
        self._devices_given: dict[tuple[str, str], frozenset[str]] = {}
        """By allocation and container ID."""
        self._wake = Signal()
        self.containers: list[StaleContainer] = []
        self.absent: dict[str, set[str]] = {}
        """By allocation, the devices that are faulty or lack a node."""
        self.changed_at: dict[str, float] = {}
        """By allocation, when one of its devices last went, came or changed."""
        self.changed = Signal()
        self.renumbered = Signal()
        """Notified as soon as any allocation's nodes have other numbers."""

    def status(self, allocation: str, device: str) -> list[dict[str, str]]:
        """The `stale` field of a holder in `devlet status`."""
        return [
            {"pod": it.pod, "podUid": it.pod_uid, "container": it.name, "reason": f"{it} {self._reason(it)}"}
            for it in (
                each.container for each in self.containers if each.record.id == allocation and device in each.stale
            )
            if device not in self.absent.get(allocation, ())
        ]

    def _reason(self, container: RunningContainer) -> str:
        return f"has the device nodes from before a replug; {self._advice.get(container.id, self._first_advice)}"

    def advise(self, container: RunningContainer, advice: str) -> None:
        if self._advice.get(container.id) != advice:
            self._advice[container.id] = advice
            self._core.usage.changed.notify()

    def dismiss(self, each: StaleContainer) -> None:
        """For a container that turns out not to have the allocation's devices."""
        self._devices_given[each.record.id, each.container.id] = frozenset()
        self._wake.notify()

    @contextlib.contextmanager
    def comparing(self) -> Iterator[None]:
        """Compare the numbers now and after each `discover`, before any container can start with the new ones."""
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            stored = msgspec.json.decode(self._file.read_bytes(), type=_File)
            self._allocations = stored.allocations if stored.boot == self._core.ledger.boot else {}

        def compare_all() -> None:
            if not self._core.inventory.error:
                self._compare(self._prepared().values())
                self._save()

        compare_all()
        with self._core.inventory.ran.calling(compare_all):
            yield

    def _prepared(self) -> dict[str, Record]:
        ledger = self._core.ledger
        return {id: r for id, r in ledger.records.items() if r.prepared_boot == ledger.boot and not r.releasing}

    def _running(self, records: Iterable[Record]) -> list[RunningContainer]:
        return self._pods.running_containers({uid for record in records for uid in self._pod_uids(record)})

    def _pod_uids(self, record: Record) -> set[str]:
        return self._claim_pods.pod_uids(record.dra.claim, [record]) if record.dra.claim else set(record.pod_uids)

    def _look_at(self, record: Record, numbers_of: Callable[[DeviceNode], frozenset[str] | None]) -> _Numbers:
        """The numbers of the record's usable devices. The others are noted as absent."""
        now, absent = {}, set()
        for device in self._core.usage.as_discovered(record):
            found = [
                numbers_of(node) for edits in (device.edits, record.edits or NO_EDITS) for node in edits.device_nodes
            ]
            if device.fault or None in found:
                absent.add(device.id)
            elif found:
                now[device.id] = frozenset(number for numbers in found for number in numbers or ())
        if absent != self.absent.setdefault(record.id, absent):
            self.absent[record.id] = absent
            self._note_change(record)
        return now

    def _note_change(self, record: Record) -> None:
        self.changed_at[record.id] = time.monotonic()
        self._wake.notify()

    def _compare(self, records: Iterable[Record]) -> None:
        numbers_of = cache(partial(_numbers_of, self._root))  # Many allocations may share one node.
        changed = {}
        for record in records:
            if now := self._look_at(record, numbers_of):
                known = self._allocations.setdefault(record.id, _Allocation())
                if any(known.numbers.get(id, numbers) != numbers for id, numbers in now.items()):
                    changed[record] = known.numbers
                known.numbers = known.numbers | now
        running = self._running(changed) if changed else []
        for record, before in changed.items():
            uids = self._pod_uids(record)
            for container in (each for each in running if each.pod_uid in uids):
                self._allocations[record.id].containers.setdefault(container.id, before)
            self._note_change(record)
        if changed:
            self.renumbered.notify()

    def _save(self) -> None:
        content = msgspec.json.encode(_File(self._core.ledger.boot, self._allocations)) if self._allocations else b""
        if content != self._saved:
            # On a full disk, only a replug during a restart of the agent goes unnoticed.
            with contextlib.suppress(OSError):
                if content:
                    files.ensure_content(self._file, content)
                else:
                    self._file.unlink(missing_ok=True)
                self._saved = content

    async def _devices_of(self, record: Record, container: RunningContainer) -> frozenset[str]:
        """The record's devices that this one of the pod's containers has. For a claim, all if in doubt."""
        key, devices = (record.id, container.id), frozenset(record.slots.values())
        if key in self._devices_given:
            return self._devices_given[key]
        if claim := record.dra.claim:
            claims = await self._pods.claims_by_container(container.pod)
            if container.name not in claims or not any(claim.name in names for names in claims.values()):
                return self._devices_given.get(key, devices)
            return self._devices_given.setdefault(key, devices if claim.name in claims[container.name] else frozenset())
        # A container is restarted on this evidence alone, so it has no device while the checkpoint cannot be read.
        entries = self._holders.identify([record])[record]
        own = (each for each in entries if (each.pod_uid, each.container) == (container.pod_uid, container.name))
        return frozenset(record.slots[slot] for entry in own for slot in entry.slots if slot in record.slots)

    async def _find_stale(self, records: dict[str, Record]) -> list[StaleContainer]:
        noted = [records[id] for id, known in self._allocations.items() if known.containers]
        running = {each.id: each for each in self._running(noted)} if noted else {}
        self._advice = {id: advice for id, advice in self._advice.items() if id in running}
        self._devices_given = {key: ids for key, ids in self._devices_given.items() if key[1] in running}
        # There must be no await before this is done, or a container that was noted meanwhile would be dropped.
        for known in self._allocations.values():
            known.containers = {id: given for id, given in known.containers.items() if id in running}
        candidates = [(r, running[id]) for r in noted for id in self._allocations[r.id].containers]
        found = []
        for record, container in candidates:
            devices, known = await self._devices_of(record, container), self._allocations[record.id]
            given = known.containers[container.id]
            if stale := frozenset(id for id in devices & given.keys() if _is_replaced(given[id], known.numbers[id])):
                found.append(StaleContainer(container, record, devices, stale))
        return found

    def _report(self, each: StaleContainer) -> None:
        container = each.container
        message = f"is back, but {container} {self._reason(container)}"
        log.warning("device %s %s", ",".join(sorted(each.stale)), message)
        about = pod_reference(container.pod, container.pod_uid)
        self._events.report(",".join(sorted(each.stale)), Notice("DeviceStale", message, about))

    async def run(self, folders: FolderEvents) -> None:
        """Take in new allocations, and keep `containers` up to date. Call it inside `comparing`."""
        usage = self._core.usage

        def wake_if_allocations_differ() -> None:
            if self._prepared().keys() != self.absent.keys():
                self._wake.notify()

        with (
            folders.subscribe((), lambda _: self._wake.notify()) as watch,
            usage.changed.calling(wake_if_allocations_differ),
        ):
            while True:
                seen, records = self._wake.count, self._prepared()
                for by_allocation in (self._allocations, self.absent, self.changed_at):
                    for id in by_allocation.keys() - records.keys():
                        del by_allocation[id]
                self._compare([record for id, record in records.items() if id not in self.absent])
                before, self.containers = self.containers, await self._find_stale(records)
                self._save()
                for each in self.containers:
                    if not any((old.container, old.record) == (each.container, each.record) for old in before):
                        self._report(each)
                if before or self.containers:
                    self.changed.notify()
                    usage.changed.notify()
                # A container's cgroup is removed when it ends, and the next one gets a log link.
                watched = {
                    f for each in self.containers for f in (each.container.cgroup.parent, self._pods.links_folder)
                }
                if not watched <= watch.folders:
                    self._wake.notify()  # The container may have ended before the watch began.
                watch.follow(watched)
                await self._wake.wait(seen, self._timing.sweep if self.containers else None)
