"""Makes one attempt at a driver's `prepare` or `release` hook. The caller decides when to try again.

Each allocation has a record in the ledger, the database of who holds what. The writes around a hook are ordered so that
a crash at any point is safe: the intent is synced to disk before the hook runs, and the hook counts as finished only
once that is recorded. Whatever `prepare` began therefore gets its `release`.

Hooks that touch the same device run one at a time, and hooks for other devices never wait for them.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from devlet.core.amounts import as_numbers, capacity_of
from devlet.core.database import LedgerError, written
from devlet.core.hooks import Hooks
from devlet.core.ledger import Ledger
from devlet.core.params import ParamsSchema
from devlet.core.record import Record
from devlet.core.state import durable_state
from devlet.core.usage import DeviceUsage
from devlet.model.allocation import AddedAttributes, Allocation, Api
from devlet.model.checks import edits_problems, plain
from devlet.model.device import Device
from devlet.model.driver import Driver, DriverTraits
from devlet.model.edits import NO_EDITS, Edits
from devlet.model.errors import Rejected
from devlet.model.extensions import KeepsAllocationFiles
from devlet.platform.signal import Signal
from devlet.platform.tasks import in_thread

log = logging.getLogger(__name__)


class PrepareRunner:
    def __init__(
        self,
        driver: Driver[Any],
        traits: DriverTraits,
        params: ParamsSchema,
        hooks: Hooks,
        ledger: Ledger,
        usage: DeviceUsage,
    ) -> None:
        self._driver = driver
        self._traits = traits
        self._params = params
        self._hooks = hooks
        self._ledger = ledger
        self._usage = usage
        self._freed = Signal()
        self.busy: dict[str, Record] = {}
        """By device id, the record whose hook is working on the device."""
        self.revoke: dict[Api, Callable[[Record], None]] = {}
        """For each API, removes the files that let a container start with the allocation. It runs before `release`."""
        self.detach_all: Callable[[Record], Awaitable[None]] | None = None
        """Detaches a claim from its pods' sandboxes. It runs before `release`."""
        self.check_prepared: Callable[[Edits], Awaitable[None]] | None = None
        """Raises if the device nodes that `prepare` returned lead to a disk that no pod may have."""

    def allocation(
        self, record: Record, devices: Sequence[Device] | None = None, added: AddedAttributes | None = None
    ) -> Allocation[Any]:
        """The record as a hook sees it. `added` collects the attributes that `prepare` adds."""
        devices = record.devices if devices is None else devices
        return Allocation(
            id=record.id,
            devices=tuple(devices),
            exclusive=self._usage.exclusive(record, devices),
            params=self._params.build(record.params),
            set_by_claim=frozenset(record.dra.set_by_claim),
            api=record.api,
            claim=record.dra.claim,
            state=durable_state(record.state, partial(self._ledger.save_state, record)),
            consumed={device.id: as_numbers(capacity_of(record, device)) for device in devices},
            shares={device.id: record.shares.get(device.id, 0) for device in devices},
            _devlet_report=partial(self._ledger.save_report, record) if record.dra.claim else None,
            _devlet_attributes=added,
        )

    def _runs(self, hook: str, record: Record) -> bool:
        return hook in self._traits.hooks and not record.dra.admin

    @contextlib.asynccontextmanager
    async def turn(self, record: Record, sandbox: str = "") -> AsyncIterator[None]:
        """Wait until no other hook works on the record's devices or in that sandbox, and keep the others out.

        All of the devices are taken at once. Holding some while a hung hook has another would spread the hang.
        """
        hooked = sandbox or self._runs("prepare", record) or self._runs("release", record) or self._traits.attaches
        own = [f"\0{sandbox}"] if sandbox else []  # No device's id has a NUL.
        await self._freed.until(lambda: not hooked or self.busy.keys().isdisjoint([*record.shares, *own]))
        taken = [*record.shares, *own] if hooked else []
        self.busy.update(dict.fromkeys(taken, record))
        try:
            with self._usage.withholding.timing_hook(record) if taken else contextlib.nullcontext():
                yield
        except asyncio.CancelledError:
            taken = []  # The agent is stopping. The hook's thread may still run, so its devices stay busy.
            raise
        finally:
            for key in taken:
                del self.busy[key]
            self._freed.notify()

    async def wait_for_hooks(self, records: Sequence[Record], seconds: float) -> bool:
        """Wait until no hook runs for any of the records. False if one still does after `seconds`."""
        return await self._freed.until(lambda: not any(record in self.busy.values() for record in records), seconds)

    async def prepare(self, record: Record) -> None:
        """If the record gains slots while the hook runs, it is not ready afterwards and needs another attempt."""
        async with self.turn(record):
            if record.releasing:
                return
            boot, slots, ledger = self._ledger.boot, record.slots, self._ledger
            versions = zip(record.devices, self._usage.as_discovered(record), strict=True)
            devices = tuple(old if new.fault else new for old, new in versions)
            if not self._runs("prepare", record):
                await ledger.update(record, devices=devices, begun_boot=boot, edits=NO_EDITS, prepared_boot=boot)
            else:
                added: AddedAttributes = {}
                allocation = self.allocation(record, devices, added)
                # The hook may reset a device whose other holders are releasing. They are synced too, so that a crash
                # cannot bring them back as prepared.
                others = (other for device in allocation.exclusive for other in ledger.holders(device.id))
                leaving = dict.fromkeys(other for other in others if other.releasing and other.begun_boot)
                await ledger.update(record, *leaving, devices=devices, begun_boot=boot)
                edits = _checked(await self._hooks.call(self._driver.prepare, allocation, on_device=True))
                # A disk that has a running holder already is in use, and the check would refuse it for that.
                if self.check_prepared and edits.device_nodes and len(allocation.exclusive) == len(devices):
                    await self.check_prepared(edits)
                if record.slots != slots:
                    return
                if record.dra.has_metadata:
                    record.dra.added_attributes = dict(added)
                # Only a power cut can lose this write, and after a reboot `prepare` runs again anyway.
                await ledger.update(record, sync=False, edits=edits, prepared_boot=boot)
        log.info("prepared")

    async def release(self, record: Record) -> None:
        if record.begun_boot:  # Otherwise nothing was written, and no hook ran.
            # Without this write, a crash during the hook would leave a wiped device on record as prepared.
            await written(self._ledger.save(record, sync=self._runs("release", record)))
            if revoke := self.revoke.get(record.api):
                revoke(record)
            if self.detach_all and record.dra.claim:
                await self.detach_all(record)
        async with self.turn(record):
            if record.begun_boot and self._runs("release", record) and record.devices:
                await self._hooks.call(self._driver.release, self.allocation(record), on_device=True)
            elif isinstance(self._driver, KeepsAllocationFiles):
                await in_thread(partial(self._driver.remove_files, record.id))
            try:
                await written(self._ledger.erase(record))
            except LedgerError:
                if record.begun_boot:
                    raise
            self._ledger.drop(record)
        log.info("released")


def _checked(result: object) -> Edits:
    if result is None:
        return NO_EDITS
    for problem in edits_problems(result):
        raise Rejected(f"the driver's prepare returned something unusable: {problem}")
    edits: Edits = plain(result)
    return edits
