"""Makes one attempt at a driver's `attach` or `detach` hook. The caller decides when to try again.

These hooks join a claim's devices to a pod's sandbox, usually to its network namespace. Each such attachment is part of
the allocation's record in the ledger, the database of who holds what. The intent is synced to disk before `attach`
runs, so whatever `attach` began gets its `detach`, even after a crash.

A start gate keeps the pod's containers waiting. It opens only after `attach` is recorded as finished, and it closes
before `detach` begins.

CRI-O removes the path of a network namespace before it reports that the sandbox has stopped (stopPodSandbox in
server/sandbox_stop_linux.go). So the agent keeps each attached namespace open, and where the path has gone, `detach`
gets the path of that file descriptor under /proc. Only an agent that shares the host's process IDs can do that.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from devlet.core.database import PendingWrite, written
from devlet.core.hooks import Hooks
from devlet.core.ledger import Ledger
from devlet.core.preparing import PrepareRunner
from devlet.core.record import Attachment, Record
from devlet.core.start_gate import ContainerStartGate
from devlet.core.state import durable_state
from devlet.model.allocation import Allocation, Sandbox
from devlet.model.driver import Driver, DriverTraits
from devlet.model.errors import NotYet
from devlet.platform.root import HostRoot

log = logging.getLogger(__name__)

_GONE = "its network namespace has gone"


def _descriptor_path(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


class AttachRunner:
    def __init__(
        self,
        driver: Driver[Any],
        traits: DriverTraits,
        hooks: Hooks,
        ledger: Ledger,
        runner: PrepareRunner,
        root: HostRoot,
        gate: ContainerStartGate,
    ) -> None:
        self._driver = driver
        self._traits = traits
        self._hooks = hooks
        self._ledger = ledger
        self._runner = runner
        self._root = root
        self._gate = gate
        self._finishing: set[tuple[str, str]] = set()
        """The record and sandbox ID of each attach whose hook has returned, and whose gate is not open yet."""
        self._namespaces: dict[tuple[str, str], int] = {}
        """By record and sandbox ID, the file descriptor that keeps the attachment's network namespace alive."""

    def close(self) -> None:
        while self._namespaces:
            os.close(self._namespaces.popitem()[1])

    def is_attached(self, record: Record, sandbox_id: str) -> bool:
        """False while the result is being recorded and the gate opened, since either step may still fail."""
        attachment = record.dra.attachments.get(sandbox_id)
        return bool(attachment and attachment.stage == "attached" and (record.id, sandbox_id) not in self._finishing)

    def inode(self, netns: str) -> int | None:
        """The inode of a network namespace. 0 if it has gone, and None if the agent cannot see where it would be."""
        folder, _, name = netns.rpartition("/")
        try:
            # The last part is not resolved: under /proc it is a link that only the kernel can follow.
            return (self._root.path(folder) / name).stat().st_ino
        except FileNotFoundError:
            return 0 if self._root.path("/proc/1" if netns.startswith("/proc/") else folder).is_dir() else None
        except OSError:
            return None

    def has_namespace(self, attachment: Attachment) -> bool | None:
        """Whether the recorded path still leads to the same namespace, and not to another pod's. None if unknown."""
        if attachment.boot != self._ledger.boot:
            return False
        inode = self.inode(attachment.netns)
        return None if inode is None else inode != 0 and attachment.inode in (None, inode)

    def _netns(self, attachment: Attachment) -> str:
        return "" if self.has_namespace(attachment) is False else attachment.netns

    def _keep_namespace(self, record: Record, attachment: Attachment) -> None:
        if (record.id, attachment.sandbox) in self._namespaces or not self.has_namespace(attachment):
            return
        folder, _, name = attachment.netns.rpartition("/")
        with contextlib.suppress(OSError):  # The sandbox has just stopped.
            descriptor = os.open(self._root.path(folder) / name, os.O_RDONLY)
            if self.inode(_descriptor_path(descriptor)) == os.fstat(descriptor).st_ino == attachment.inode:
                self._namespaces[record.id, attachment.sandbox] = descriptor
            else:
                os.close(descriptor)

    @contextlib.contextmanager
    def _netns_for_detach(self, record: Record, attachment: Attachment) -> Iterator[str]:
        """The namespace is kept for one attempt, so that a failing hook cannot leave the pod's interfaces in use."""
        netns = self._netns(attachment)
        with contextlib.ExitStack() as kept:
            if (descriptor := self._namespaces.pop((record.id, attachment.sandbox), None)) is not None:
                kept.callback(os.close, descriptor)
                if netns:  # A slow hook may be waiting for the kernel to hand an interface back to the host.
                    kept.close()
                netns = netns or _descriptor_path(descriptor)
            try:
                yield netns
            except asyncio.CancelledError:
                # A plain hook goes on using the path. The descriptor's number must not come to name another pod's
                # namespace, so it stays open, on /dev/null.
                if descriptor is not None and netns == _descriptor_path(descriptor):
                    with open(os.devnull) as nothing:
                        os.dup2(nothing.fileno(), descriptor, inheritable=False)
                    kept.pop_all()
                raise

    def _sandbox(
        self, record: Record, attachment: Attachment, netns: str, others: Sequence[Allocation[Any]] = ()
    ) -> Sandbox:
        def write(_: dict[str, Any], state: dict[str, Any]) -> PendingWrite:
            attachment.state = state
            return self._ledger.save(record)

        return Sandbox(
            id=attachment.sandbox,
            netns=netns,
            pod_namespace=attachment.pod_namespace,
            pod_name=attachment.pod_name,
            pod_uid=attachment.pod_uid,
            allocations=tuple(others),
            state=durable_state(attachment.state, write),
        )

    async def attach(
        self, record: Record, wanted: Attachment, all_of_the_pod: Sequence[Record], is_live: Callable[[], bool]
    ) -> None:
        """It may have to wait for other hooks. It does nothing if the claim or the sandbox has ended by then."""
        async with self._runner.turn(record, wanted.sandbox):
            if not self._ledger.is_ready(record) or not is_live():
                return
            attachment = record.dra.attachments.get(wanted.sandbox, wanted)
            if self.inode(attachment.netns) == 0:
                raise NotYet(_GONE)
            # The dict is replaced and not changed, because a hook's thread may be encoding the record.
            record.dra.attachments = {**record.dra.attachments, attachment.sandbox: attachment}
            await written(self._ledger.save(record))
            self._keep_namespace(record, attachment)
            others = list(map(self._runner.allocation, all_of_the_pod))
            sandbox = self._sandbox(record, attachment, self._netns(attachment), others)
            if not sandbox.netns:
                raise NotYet(_GONE)
            await self._hooks.call(self._driver.attach, self._runner.allocation(record), sandbox, on_device=True)
            await self._finish(record, attachment)
        log.info("attached")

    async def _finish(self, record: Record, attachment: Attachment) -> None:
        self._finishing.add((record.id, attachment.sandbox))
        try:
            await self._save_stage(record, attachment, "attached")
            self._gate.open(record, attachment.sandbox)
        except OSError:
            attachment.stage = "attaching"  # Otherwise nothing would try again, and the containers would keep waiting.
            raise
        finally:
            self._finishing.remove((record.id, attachment.sandbox))

    async def _save_stage(self, record: Record, attachment: Attachment, stage: str) -> None:
        """This needs no sync. A power cut ends the sandbox too, and every attachment of an earlier boot is detached."""
        before, attachment.stage = attachment.stage, stage
        try:
            await written(self._ledger.save(record, sync=False))
        except Exception:
            attachment.stage = before
            raise

    async def detach(self, record: Record, sandbox_id: str) -> None:
        async with self._runner.turn(record, sandbox_id):
            if (attachment := record.dra.attachments.get(sandbox_id)) is None:
                return
            self._gate.close(record, sandbox_id)
            await self._save_stage(record, attachment, "detaching")
            self._gate.remove_notes(record_id=record.id, netns=attachment.netns)
            with self._netns_for_detach(record, attachment) as netns:
                if "detach" in self._traits.hooks and record.devices:  # `devlet clear` may have taken every device.
                    allocation, sandbox = self._runner.allocation(record), self._sandbox(record, attachment, netns)
                    await self._hooks.call(self._driver.detach, allocation, sandbox, on_device=True)
            record.dra.attachments = {id: other for id, other in record.dra.attachments.items() if id != sandbox_id}
            await written(self._ledger.save(record, sync=False))
        log.info("detached")

    async def detach_all(self, record: Record) -> None:
        for sandbox_id in reversed(list(record.dra.attachments)):
            await self.detach(record, sandbox_id)
        self._gate.remove(record.id)

    def restore(self) -> None:
        """Open the attached namespaces, and make the gates' files match the ledger. A crash may have parted them."""
        for id in self._gate.record_ids():
            if id not in self._ledger.records and self._ledger.complete:
                self._gate.remove(id)
        for record in self._ledger.records.values():
            for attachment in record.dra.attachments.values():
                self._keep_namespace(record, attachment)
                if attachment.stage == "attached" and attachment.boot == self._ledger.boot:
                    self._gate.open(record, attachment.sandbox)
