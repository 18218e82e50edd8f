"""One try at `attach` or `detach`, with the ledger writes and the gate in the order that makes a crash safe."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from devlet.core.database import written
from devlet.core.hooks import Hooks
from devlet.core.lifecycle import Lifecycle
from devlet.core.record import Attachment, Record
from devlet.core.start_gate import ContainerStartGate
from devlet.core.state import durable_state
from devlet.model.allocation import Allocation, Sandbox
from devlet.model.driver import has_hook
from devlet.model.errors import NotYet
from devlet.platform.root import HostRoot

log = logging.getLogger(__name__)

_GONE = "its network namespace has gone"


class AttachRunner:
    def __init__(self, lifecycle: Lifecycle, hooks: Hooks, root: HostRoot, gate: ContainerStartGate) -> None:
        self._driver = lifecycle.driver
        self._ledger = lifecycle.ledger
        self._holdings = lifecycle.holdings
        self._attempts = lifecycle.attempts
        self._hooks = hooks
        self._root = root
        self._gate = gate
        self._finishing: set[tuple[str, str]] = set()

    def is_attached(self, record: Record, sandbox_id: str) -> bool:
        """Not while it is being recorded and its gate opened, as either may yet fail."""
        attachment = record.attachments.get(sandbox_id)
        return bool(attachment and attachment.stage == "attached" and (record.id, sandbox_id) not in self._finishing)

    def inode(self, netns: str) -> int | None:
        """0 if the namespace has gone, and None if the agent cannot see the place where it would be."""
        try:
            # Not resolved: under /proc it is a link that only the kernel can follow.
            folder, _, name = netns.rpartition("/")
            return (self._root.path(folder) / name).stat().st_ino
        except FileNotFoundError:
            return 0 if self._root.path("/proc/1" if netns.startswith("/proc/") else folder).is_dir() else None
        except OSError:
            return None

    def has_namespace(self, attachment: Attachment) -> bool | None:
        """The same path may lead to another pod's by now."""
        if attachment.boot != self._ledger.boot:
            return False
        inode = self.inode(attachment.netns)
        return None if inode is None else inode != 0 and attachment.inode in (None, inode)

    def _sandbox(self, record: Record, attachment: Attachment, others: Sequence[Allocation[Any]]) -> Sandbox:
        def write(state: dict[str, Any]) -> None:
            attachment.state = state
            self._ledger.save(record).result()

        return Sandbox(
            id=attachment.sandbox,
            netns="" if self.has_namespace(attachment) is False else attachment.netns,
            pod_namespace=attachment.pod_namespace,
            pod_name=attachment.pod_name,
            pod_uid=attachment.pod_uid,
            allocations=tuple(others),
            state=durable_state(attachment.state, write),
        )

    async def attach(
        self, record: Record, wanted: Attachment, all_of_the_pod: Sequence[Record], is_live: Callable[[], bool]
    ) -> None:
        """Its turn may be long in coming, and it does nothing if the claim or the sandbox has ended by then."""
        async with self._attempts.turn(record, wanted.sandbox):
            if not self._holdings.is_ready(record) or not is_live():
                return
            attachment = record.attachments.get(wanted.sandbox, wanted)
            if self.inode(attachment.netns) == 0:
                raise NotYet(_GONE)
            # Replaced and not changed, as a hook's thread may be encoding the record.
            record.attachments = {**record.attachments, attachment.sandbox: attachment}
            await written(self._ledger.save(record))
            sandbox = self._sandbox(record, attachment, list(map(self._attempts.allocation, all_of_the_pod)))
            if not sandbox.netns:
                raise NotYet(_GONE)
            await self._hooks.call(self._driver.attach, self._attempts.allocation(record), sandbox, on_device=True)
            await self._finish(record, attachment)
        log.info("attached")

    async def _finish(self, record: Record, attachment: Attachment) -> None:
        self._finishing.add((record.id, attachment.sandbox))
        try:
            await self._mark(record, attachment, "attached")
            self._gate.open(record, attachment.sandbox)
        except OSError:
            attachment.stage = "attaching"  # else nothing would try again, and the containers would wait in vain
            raise
        finally:
            self._finishing.remove((record.id, attachment.sandbox))

    async def _mark(self, record: Record, attachment: Attachment, stage: str) -> None:
        """Not synced: a power cut takes the sandbox too, and any attachment of an earlier boot is detached."""
        before, attachment.stage = attachment.stage, stage
        try:
            await written(self._ledger.save(record, sync=False))
        except Exception:
            attachment.stage = before
            raise

    async def detach(self, record: Record, sandbox_id: str) -> None:
        async with self._attempts.turn(record, sandbox_id):
            if (attachment := record.attachments.get(sandbox_id)) is None:
                return
            self._gate.close(record, sandbox_id)
            await self._mark(record, attachment, "detaching")
            if has_hook(self._driver, "detach") and record.devices:  # none after `devlet clear`
                allocation, sandbox = self._attempts.allocation(record), self._sandbox(record, attachment, ())
                await self._hooks.call(self._driver.detach, allocation, sandbox, on_device=True)
            record.attachments = {id: other for id, other in record.attachments.items() if id != sandbox_id}
            await written(self._ledger.save(record, sync=False))
        log.info("detached")

    async def detach_all(self, record: Record) -> None:
        for sandbox_id in reversed(list(record.attachments)):
            await self.detach(record, sandbox_id)
        self._gate.remove(record.id)

    def restore_gates(self) -> None:
        """A crash may have come between a record and its file."""
        for name in self._gate.names():
            if name not in self._ledger.records and self._ledger.complete:
                self._gate.remove(name)
        for record in self._ledger.records.values():
            for attachment in record.attachments.values():
                if attachment.stage == "attached" and attachment.boot == self._ledger.boot:
                    self._gate.open(record, attachment.sandbox)
