"""Keeps pods from getting a disk that the host uses or that Kubernetes has attached, whichever driver offers it.

A pod with such a disk could destroy the node's or another pod's data. So the result of each `discover` is checked, for
the devices whose nodes lead to a disk. Where the evidence cannot be read, the disk fails.

A free device that fails is not offered. A held device, which is one that a pod or a claim has, keeps the disk that it
was given: whatever uses that disk may be its own pod. If its path comes to lead to another disk, that disk must pass
the checks first, and until then the device has a fault.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import msgspec

from devlet.agent.per_driver import disk_history
from devlet.agent.per_driver.core_objects import Core
from devlet.agent.per_driver.disk_history import CheckedDisks, DiskHistory
from devlet.core.inventory import Inventory
from devlet.core.start_gate import SHELL
from devlet.hardware import udev
from devlet.hardware.attached import AttachedDisks
from devlet.hardware.disks import Disk, disks_behind
from devlet.hardware.processes import ProcessUses, process_uses
from devlet.hardware.serials import serials_of
from devlet.hardware.sysfs import BLOCK_CLASS, HostFiles
from devlet.hardware.usage import DiskUsage
from devlet.kube.access import Access
from devlet.kube.attachments import Attachments
from devlet.model.checks import device_problems
from devlet.model.device import Device, Skipped
from devlet.model.edits import DeviceNode, Edits, OciHook, path_inside
from devlet.model.errors import Failure, Rejected
from devlet.platform.root import HostRoot
from devlet.platform.tasks import Backoff, in_thread
from devlet.platform.uevents import uevents

log = logging.getLogger(__name__)

_HISTORY_FILE = "disks.json"
_UNKNOWN = "cannot tell"
# Tools such as fdisk -l open a disk for a moment. An open counts as use only if there is still one this much later.
_BRIEF_OPEN_SECONDS = 1
_START_CHECK = 'read -r now <"$1" && [ "$now" = "$2" ] || { echo "$3" >&2; exit 1; }'


class _Candidate(msgspec.Struct):
    """One device that leads to disks, during one check."""

    device: Device
    disks: list[Disk]
    serials: list[str]
    reason: str | None = None
    """Why no pod may have the device. None while it has failed no check."""


def _candidate_for(host: HostFiles, device: Device, behind: Callable[[DeviceNode], list[Disk]]) -> _Candidate | None:
    """None if the device leads to no disk. `behind` finds the disks that a device node leads to."""
    try:
        found = {node: behind(replace(node, container_path=None)) for node in device.edits.device_nodes}
        disks = list(dict.fromkeys(disk for each in found.values() for disk in each))
        if not disks:
            return None
        stale = (udev.stale_link(host, node.host_path) for node, each in found.items() if each and node.major is None)
        return _Candidate(
            device, disks, serials_of(disks[0]) if len(disks) == 1 else [], next(filter(None, stale), None)
        )
    except (OSError, ValueError, TypeError, AttributeError) as error:
        if any(device_problems(device)):  # the device is malformed, and the inventory refuses it with a better message
            return None
        return _Candidate(device, [], [], f"{_UNKNOWN} which disk it is: {error}")


def _start_check(device: Device, disk: Disk) -> OciHook:
    """A hook with which the runtime checks, at each container start, that the name still leads to the same disk.

    The kubelet does not call a DRA plugin when a container restarts. The kernel gives each disk that appears a new
    `diskseq`, so the hook compares that.
    """
    refusal = f"device {device.id} is unusable: {disk.name} is no longer the disk that was checked"
    arguments = [f"{BLOCK_CLASS}/{disk.whole_folder.name}/diskseq", str(disk.diskseq), refusal]
    return OciHook("createRuntime", [SHELL, "-c", _START_CHECK, "devlet-check-disk", *arguments])


class DiskGuard:
    def __init__(
        self,
        host: HostFiles,
        attachments: Attachments | None,
        *,
        held: Callable[[], Collection[str]] = frozenset,
        rescan: Callable[[], None] | None = None,
        history_file: Path | None = None,
        boot: str = "",
    ) -> None:
        """`held` returns the IDs of the held devices, and `rescan` has `discover` run again.

        A dry run has no `rescan` and no `history_file`. Without `attachments`, Kubernetes' volumes are not checked.
        """
        self._host = host
        self._attachments = attachments
        self._held = held
        self._rescan = rescan
        self._history_file = history_file
        self._boot = boot
        self._history: DiskHistory | None = None
        self.devices: frozenset[str] = frozenset()
        """The ids of the devices that led to a disk at the last check."""
        self.afresh = False
        """Set before an allocation, so that the next check asks the API server. The watch may lag behind it."""
        self._is_adopting = True
        self._confirmed_opens: set[str] = set()
        self._logged: set[tuple[str, str]] = set()
        self._backoff = Backoff(0.5, 30)
        self._retry: asyncio.TimerHandle | None = None
        self._block_events = contextlib.ExitStack()

    async def close(self) -> None:
        self._block_events.close()
        if self._retry:
            self._retry.cancel()
        if self._attachments:
            await self._attachments.close()

    async def start(self, inventory: Inventory) -> None:
        """Begin checking, and wait for the first check. Call this once `held` is complete and before any offer."""
        inventory.guard, begun = self, inventory.begun
        await inventory.ran.until(lambda: inventory.ran.count >= begun)  # a run without the guard may be under way
        if await self._candidates(inventory.all_found()):
            inventory.stale.notify()
            await inventory.ran.until(lambda: inventory.ran.count > begun and not inventory.error)
        self._is_adopting = False

    async def _candidates(self, found: Collection[object]) -> list[_Candidate]:
        # A device that its driver reports as faulty needs no check, since no container can get it.
        devices = [item for item in found if isinstance(item, Device) and isinstance(item.id, str) and not item.fault]
        devices = [device for device in devices if getattr(device.edits, "device_nodes", None)]
        if not devices:
            return []
        behind = cache(partial(disks_behind, self._host))  # Many devices may share one host file.
        return await in_thread(lambda: list(filter(None, (_candidate_for(self._host, d, behind) for d in devices))))

    async def check(
        self, found: Sequence[object], *, for_holders: bool = False
    ) -> tuple[Sequence[object], dict[str, tuple[OciHook, ...]]]:
        """Check what `discover` has found.

        Returns `found` with each failed device skipped or marked faulty, and by device ID the hooks that must pass
        before a claim's container starts. With `for_holders`, `found` comes from a config that has been replaced,
        and only its held devices matter.
        """
        candidates = await self._candidates(found)
        held = self._held()
        if for_holders:
            candidates = [candidate for candidate in candidates if candidate.device.id in held]
        history = self._history = self._history or disk_history.load(self._history_file, self._boot)
        for candidate in candidates if self._is_adopting else ():
            if candidate.device.id in held and candidate.device.id not in history.devices and not candidate.reason:
                # An earlier release or another plugin gave this disk out. Its pod is running, so it counts as checked.
                history.remember(candidate.device.id, candidate.disks, candidate.serials)

        new = [
            (candidate, self._new_disks(candidate, history) if candidate.device.id in held else candidate.disks)
            for candidate in candidates
        ]
        # An empty drive or an unbound loop device has no data to protect.
        pending = [(candidate, filled) for candidate, disks in new if (filled := [disk for disk in disks if disk.size])]
        cannot_read_proc = await self._check_disks(pending, history, for_holders)

        usable = [candidate for candidate in candidates if not candidate.reason]
        if not for_holders:
            held = self._held()
            history.keep_only(held)
            self._schedule_next_check(candidates, cannot_read_proc)
        for candidate in reversed(usable):  # of two devices with one id, the inventory keeps the first
            history.remember(candidate.device.id, candidate.disks, candidate.serials)
        disk_history.save(self._history_file, history)
        hooks = {
            candidate.device.id: tuple(_start_check(candidate.device, disk) for disk in candidate.disks if disk.diskseq)
            for candidate in reversed(usable)
            if history.has_shell
        }
        replacements = {
            id(candidate.device): _withheld(candidate.device, candidate.reason, held)
            for candidate in candidates
            if candidate.reason
        }
        return [replacements.get(id(item), item) for item in found] if replacements else found, hooks

    def _new_disks(self, candidate: _Candidate, history: DiskHistory) -> list[Disk]:
        """The disks of a held device that its holder did not have before."""
        checked = history.devices.get(candidate.device.id, CheckedDisks())
        new = [disk for disk in candidate.disks if disk.drive not in checked.drives]
        if new and checked.serials and candidate.serials and set(checked.serials).isdisjoint(candidate.serials):
            candidate.reason = (
                f"its holder was given the disk with the serial {checked.serials[0]!r:.80}, and {new[0].name} has "
                f"{candidate.serials[0]!r:.80}; attach that disk again, or replace the pod"
            )
        return new

    async def _check_disks(
        self, pending: list[tuple[_Candidate, list[Disk]]], history: DiskHistory, for_holders: bool
    ) -> bool:
        """Set `reason` on each candidate that fails. Returns True if the host's /proc could not be read."""
        processes = ProcessUses()
        if pending or (history.has_shell is None and history.devices):
            processes = await in_thread(partial(self._check_host_use, pending))
            history.has_shell = history.has_shell if processes.problem else processes.has_shell
        attachable = [
            (candidate, disk)
            for candidate, disks in pending
            for disk in disks
            if not (candidate.reason or disk.is_plugged_by_hand)
        ]
        if self._attachments and attachable:
            await self._check_attachments(self._attachments, attachable, processes)
        elif self._attachments and not for_holders:
            await self._attachments.close()
        return bool(processes.problem)

    def _check_host_use(self, pending: list[tuple[_Candidate, list[Disk]]]) -> ProcessUses:
        def first_use(find: Callable[[Disk], str | None], disks: list[Disk]) -> str | None:
            try:
                return next((f"the host uses it: {use}" for disk in disks if (use := find(disk))), None)
            except (OSError, ValueError) as error:
                return f"{_UNKNOWN} whether the host uses it: {error}"

        def scan() -> tuple[ProcessUses, list[tuple[_Candidate, str]]]:
            usage = DiskUsage(self._host, processes := process_uses(self._host))
            for candidate, disks in pending:
                candidate.reason = candidate.reason or first_use(usage.lasting_use, disks)
            opens = (
                (candidate, first_use(usage.opener, disks)) for candidate, disks in pending if not candidate.reason
            )
            return processes, [(candidate, use) for candidate, use in opens if use]

        processes, opens = scan()
        if any(use not in self._confirmed_opens for _, use in opens):
            time.sleep(_BRIEF_OPEN_SECONDS)
            before = {id(candidate) for candidate, _ in opens}
            processes, opens = scan()
            opens = [(candidate, use) for candidate, use in opens if id(candidate) in before]
        for candidate, use in opens:
            candidate.reason = use
        self._confirmed_opens = {use for _, use in opens}
        return processes

    async def _check_attachments(
        self, attachments: Attachments, pending: list[tuple[_Candidate, Disk]], processes: ProcessUses
    ) -> None:
        afresh, self.afresh = self.afresh, False
        nodes = (node for candidate, _ in pending for node in candidate.device.edits.device_nodes)
        links = {path for node in nodes for path in (node.host_path, path_inside(node)) if path}
        try:
            current = await attachments.current({disk.instance for _, disk in pending}, afresh=afresh)
            attached = await in_thread(partial(AttachedDisks, self._host, current, processes.csi_volumes, links))
        except (Failure, OSError, ValueError) as error:
            for candidate, _ in pending:
                candidate.reason = f"{_UNKNOWN} whether Kubernetes has attached it: {error}"
        else:
            for candidate, disk in pending:
                candidate.reason = candidate.reason or attached.reason(disk)

    def _schedule_next_check(self, candidates: Sequence[_Candidate], cannot_read_proc: bool) -> None:
        """Have `discover` run again when a result may have changed, and log each new reason once."""
        had_disks, self.devices = bool(self.devices), frozenset(candidate.device.id for candidate in candidates)
        if self._rescan is None:
            return
        if candidates and not had_disks:
            self._block_events.close()
            self._block_events.enter_context(uevents(["block"], self._rescan))
        reasons = {(candidate.device.id, candidate.reason) for candidate in candidates if candidate.reason}
        for device_id, reason in sorted(reasons - self._logged):
            level = logging.WARNING if reason.startswith(_UNKNOWN) else logging.INFO
            log.log(level, "device %s is withheld: %s", device_id, reason)
        self._logged = reasons
        if self._retry:
            self._retry.cancel()
        # No event says that evidence has become readable or that udev has caught up, so those cases are polled.
        if cannot_read_proc or any(reason.startswith(_UNKNOWN) or "udev" in reason for _, reason in reasons):
            self._retry = asyncio.get_running_loop().call_later(self._backoff.next(), self._rescan)
        else:
            self._backoff.reset()


def _withheld(device: Device, reason: str, held: Collection[str]) -> Device | Skipped:
    # The faulty device gives up its `occupies`. Otherwise it would block the device to which the new disk belongs.
    return replace(device, fault=reason, occupies=()) if device.id in held else Skipped(device.id, reason)


def make_guard(core: Core, root: HostRoot, access: Access, directory: str) -> DiskGuard:
    """The guard for a running driver. This also makes the driver's `prepare` results pass the checks."""

    def held() -> set[str]:
        records = core.ledger.records.values()
        return {id for record in records if not (record.releasing or record.dra.admin) for id in record.shares}

    async def check_prepared(edits: Edits) -> None:
        """Check the device nodes that a `prepare` hook returns, since they are in no result of `discover`."""
        guard = DiskGuard(root, Attachments(access, lambda: None))
        try:
            [result], _ = await guard.check([Device("prepared", "prepared", edits=edits)])
        finally:
            await guard.close()
        if isinstance(result, Skipped):
            raise Rejected(f"the driver's prepare returned a disk that cannot be given out: {result.reason}")

    core.runner.check_prepared = check_prepared
    rescan, history_file = core.inventory.stale.notify, root.path(directory) / _HISTORY_FILE
    return DiskGuard(
        root, Attachments(access, rescan), held=held, rescan=rescan, history_file=history_file, boot=core.ledger.boot
    )
