"""The checks that every disk passes before a pod may have it, whichever driver offers it.

They run on the result of each `discover`, for the devices whose nodes lead to a disk. A free device that fails one is
not offered. A held device keeps the disk that it was given, since whatever uses that disk may be its own pod. If it
comes to lead to another disk, that one must pass the checks first, and until then the device has a fault.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from devlet.agent import disk_history
from devlet.agent.disk_history import History, Passed
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.preparing import PrepareRunner
from devlet.core.start_gate import SHELL
from devlet.hardware import udev
from devlet.hardware.attached import AttachedDisks
from devlet.hardware.disks import BLOCK_CLASS, Disk, disks_behind
from devlet.hardware.processes import ProcessUses, process_uses
from devlet.hardware.serials import serials_of
from devlet.hardware.sysfs import HostFiles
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


@dataclass
class _Case:
    """One device that leads to disks, during one check."""

    device: Device
    disks: list[Disk]
    serials: list[str]
    reason: str | None = None
    """Why no pod may have it."""


def _case_for(host: HostFiles, device: Device, behind: Callable[[DeviceNode], list[Disk]]) -> _Case | None:
    try:
        found = {node: behind(replace(node, container_path=None)) for node in device.edits.device_nodes}
        disks = list(dict.fromkeys(disk for each in found.values() for disk in each))
        if not disks:
            return None
        stale = (udev.stale_link(host, node.host_path) for node, each in found.items() if each and node.major is None)
        return _Case(device, disks, serials_of(disks[0]) if len(disks) == 1 else [], next(filter(None, stale), None))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        if any(device_problems(device)):  # the inventory refuses it, with a better message
            return None
        return _Case(device, [], [], f"{_UNKNOWN} which disk it is: {error}")


def _start_check(device: Device, disk: Disk) -> OciHook:
    """Under DRA the agent is not asked when a container restarts, so the runtime checks that the disk is the same."""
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
        """A dry run has no `rescan` and no `history_file`, and without `attachments` it leaves out that check."""
        self._host = host
        self._attachments = attachments
        self._held = held
        self._rescan = rescan
        self._history_file = history_file
        self._boot = boot
        self._history: History | None = None
        self.devices: frozenset[str] = frozenset()
        """The ids of the devices that led to a disk at the last check."""
        self.afresh = False
        """Set before a grant, so that the next check asks the API server and does not rely on the watch."""
        self._is_adopting = True
        self._lasting_opens: set[str] = set()
        self._logged: set[tuple[str, str]] = set()
        self._backoff = Backoff(0.5, 30)
        self._retry: asyncio.TimerHandle | None = None
        self._listening = contextlib.ExitStack()

    async def close(self) -> None:
        self._listening.close()
        if self._retry:
            self._retry.cancel()
        if self._attachments:
            await self._attachments.close()

    async def start(self, inventory: Inventory) -> None:
        """Call this after the holders are adopted and before anything is offered. It waits for the first check."""
        inventory.guard, begun = self, inventory.begun
        await inventory.ran.until(lambda: inventory.ran.count >= begun)  # a run without the guard may be under way
        if await self._cases(inventory.all_found()):
            inventory.stale.notify()
            await inventory.ran.until(lambda: inventory.ran.count > begun and not inventory.error)
        self._is_adopting = False

    async def _cases(self, found: Collection[object]) -> list[_Case]:
        # A driver's own fault keeps a device from every container already.
        devices = [item for item in found if isinstance(item, Device) and isinstance(item.id, str) and not item.fault]
        devices = [device for device in devices if getattr(device.edits, "device_nodes", None)]
        if not devices:
            return []
        behind = cache(partial(disks_behind, self._host))  # Many devices may share one host file.
        return await in_thread(lambda: [case for device in devices if (case := _case_for(self._host, device, behind))])

    async def check(
        self, found: Sequence[object], *, for_holders: bool = False
    ) -> tuple[Sequence[object], dict[str, tuple[OciHook, ...]]]:
        """`found` with the verdicts applied, and by id the hooks that a claim's containers must pass.

        With `for_holders`, `found` is from a config that has been replaced, and only its held devices matter.
        """
        cases = await self._cases(found)
        held = self._held()
        if for_holders:
            cases = [case for case in cases if case.device.id in held]
        history = self._history = self._history or disk_history.load(self._history_file, self._boot)
        for case in cases if self._is_adopting else ():
            if case.device.id in held and case.device.id not in history.devices and not case.reason:
                # An earlier release, or another plugin, gave it out. Its running holder is left alone.
                history.note(case.device.id, case.disks, case.serials)

        new = [(case, self._new_disks(case, history) if case.device.id in held else case.disks) for case in cases]
        # An empty drive or an unbound loop device has no data to protect.
        pending = [(case, filled) for case, disks in new if (filled := [disk for disk in disks if disk.size])]
        is_unsure = await self._judge(pending, history, for_holders)

        sound = [case for case in cases if not case.reason]
        if not for_holders:
            held = self._held()
            history.keep_only(held)
            self._follow(cases, is_unsure)
        for case in reversed(sound):  # of two devices with one id, the inventory keeps the first
            history.note(case.device.id, case.disks, case.serials)
        disk_history.save(self._history_file, history)
        hooks = {
            case.device.id: tuple(_start_check(case.device, disk) for disk in case.disks if disk.diskseq)
            for case in reversed(sound)
            if history.has_shell
        }
        verdicts = {id(case.device): _withheld(case.device, case.reason, held) for case in cases if case.reason}
        return [verdicts.get(id(item), item) for item in found] if verdicts else found, hooks

    def _new_disks(self, case: _Case, history: History) -> list[Disk]:
        """The disks of a held device that its holder did not have before."""
        passed = history.devices.get(case.device.id, Passed())
        new = [disk for disk in case.disks if disk.drive not in passed.drives]
        if new and passed.serials and case.serials and set(passed.serials).isdisjoint(case.serials):
            case.reason = (
                f"its holder was given the disk with the serial {passed.serials[0]!r:.80}, and {new[0].name} has "
                f"{case.serials[0]!r:.80}; attach that disk again, or replace the pod"
            )
        return new

    async def _judge(self, pending: list[tuple[_Case, list[Disk]]], history: History, for_holders: bool) -> bool:
        """Give each case its reason, if it has one. True if /proc could not be read."""
        processes = ProcessUses()
        if pending or (history.has_shell is None and history.devices):
            processes = await in_thread(partial(self._judge_uses, pending))
            history.has_shell = history.has_shell if processes.problem else processes.has_shell
        attachable = [
            (case, disk) for case, disks in pending for disk in disks if not (case.reason or disk.is_plugged_by_hand)
        ]
        if self._attachments and attachable:
            await self._judge_attachments(self._attachments, attachable, processes)
        elif self._attachments and not for_holders:
            await self._attachments.close()
        return bool(processes.problem)

    def _judge_uses(self, pending: list[tuple[_Case, list[Disk]]]) -> ProcessUses:
        def first_use(find: Callable[[Disk], str | None], disks: list[Disk]) -> str | None:
            try:
                return next((f"the host uses it: {use}" for disk in disks if (use := find(disk))), None)
            except (OSError, ValueError) as error:
                return f"{_UNKNOWN} whether the host uses it: {error}"

        def look() -> tuple[ProcessUses, list[tuple[_Case, str]]]:
            usage = DiskUsage(self._host, processes := process_uses(self._host))
            for case, disks in pending:
                case.reason = case.reason or first_use(usage.lasting_use, disks)
            opens = ((case, first_use(usage.opener, disks)) for case, disks in pending if not case.reason)
            return processes, [(case, use) for case, use in opens if use]

        processes, opens = look()
        if any(use not in self._lasting_opens for _, use in opens):
            time.sleep(_BRIEF_OPEN_SECONDS)
            before = {id(case) for case, _ in opens}
            processes, opens = look()
            opens = [(case, use) for case, use in opens if id(case) in before]
        for case, use in opens:
            case.reason = use
        self._lasting_opens = {use for _, use in opens}
        return processes

    async def _judge_attachments(
        self, attachments: Attachments, pending: list[tuple[_Case, Disk]], processes: ProcessUses
    ) -> None:
        afresh, self.afresh = self.afresh, False
        nodes = (node for case, _ in pending for node in case.device.edits.device_nodes)
        links = {path for node in nodes for path in (node.host_path, path_inside(node)) if path}
        try:
            current = await attachments.current({disk.instance for _, disk in pending}, afresh=afresh)
            attached = await in_thread(partial(AttachedDisks, self._host, current, processes.csi_volumes, links))
        except (Failure, OSError, ValueError) as error:
            for case, _ in pending:
                case.reason = f"{_UNKNOWN} whether Kubernetes has attached it: {error}"
        else:
            for case, disk in pending:
                case.reason = case.reason or attached.reason(disk)

    def _follow(self, cases: Sequence[_Case], is_unsure: bool) -> None:
        """Arrange for the next check, and log each new reason once."""
        had_disks, self.devices = bool(self.devices), frozenset(case.device.id for case in cases)
        if self._rescan is None:
            return
        if cases and not had_disks:
            self._listening.close()
            self._listening.enter_context(uevents(["block"], self._rescan))
        reasons = {(case.device.id, case.reason) for case in cases if case.reason}
        for device_id, reason in sorted(reasons - self._logged):
            level = logging.WARNING if reason.startswith(_UNKNOWN) else logging.INFO
            log.log(level, "device %s is withheld: %s", device_id, reason)
        self._logged = reasons
        if self._retry:
            self._retry.cancel()
        # No event tells of evidence that can be read again, or of udev having caught up.
        if is_unsure or any(reason.startswith(_UNKNOWN) or "udev" in reason for _, reason in reasons):
            self._retry = asyncio.get_running_loop().call_later(self._backoff.next(), self._rescan)
        else:
            self._backoff.reset()


def _withheld(device: Device, reason: str, held: Collection[str]) -> Device | Skipped:
    # It names no hardware, so that it does not keep the disk's rightful device off offer.
    return replace(device, fault=reason, occupies=()) if device.id in held else Skipped(device.id, reason)


def make_guard(
    ledger: Ledger, inventory: Inventory, runner: PrepareRunner, root: HostRoot, access: Access, directory: str
) -> DiskGuard:
    def held() -> set[str]:
        records = ledger.records.values()
        return {id for record in records if not (record.releasing or record.dra.admin) for id in record.shares}

    async def check_prepared(edits: Edits) -> None:
        """For the nodes that a driver's `prepare` returns, which no scan sees."""
        guard = DiskGuard(root, Attachments(access, lambda: None))
        try:
            [verdict], _ = await guard.check([Device("prepared", "prepared", edits=edits)])
        finally:
            await guard.close()
        if isinstance(verdict, Skipped):
            raise Rejected(f"the driver's prepare returned a disk that cannot be given out: {verdict.reason}")

    runner.check_prepared = check_prepared
    rescan, history_file = inventory.stale.notify, root.path(directory) / _HISTORY_FILE
    return DiskGuard(
        root,
        Attachments(access, rescan),
        held=held,
        rescan=rescan,
        history_file=history_file,
        boot=ledger.boot,
    )
