"""One try at `prepare` or `release`, with the ledger writes around it in the order that makes a crash safe."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from devlet.core.amounts import capacity_of, plain
from devlet.core.database import LedgerError, written
from devlet.core.hooks import Hooks
from devlet.core.ledger import Ledger
from devlet.core.params import ParamsSchema
from devlet.core.record import Record
from devlet.core.state import durable_state
from devlet.core.usage import DeviceUsage
from devlet.model.allocation import Allocation, Api
from devlet.model.checks import edits_problems
from devlet.model.device import Device
from devlet.model.driver import Driver, attaches, has_hook
from devlet.model.edits import NO_EDITS, Edits
from devlet.model.errors import Rejected
from devlet.platform.signal import Signal

log = logging.getLogger(__name__)


class PrepareRunner:
    def __init__(self, driver: Driver[Any], hooks: Hooks, ledger: Ledger, holdings: DeviceUsage) -> None:
        self._driver = driver
        self._hooks = hooks
        self._ledger = ledger
        self._holdings = holdings
        self.params = ParamsSchema(type(driver))
        self.revoke: dict[Api, Callable[[Record], None]] = {}
        """Each front's way to take back what lets a container start with the allocation."""
        self.detach_all: Callable[[Record], Awaitable[None]] | None = None
        self.check_prepared: Callable[[Edits], Awaitable[None]] | None = None
        """Raises if the device nodes that `prepare` has returned lead to a disk that no pod may have."""
        self.busy: dict[str, Record] = {}
        """The devices that a hook is working on, and for whom."""
        self.on_report: Callable[[], None] = lambda: None
        """Called on the reporting hook's own thread."""
        self._freed = Signal()

    def allocation(self, record: Record, devices: Sequence[Device] | None = None) -> Allocation[Any]:
        devices = record.devices if devices is None else devices
        known = record.state

        def write(state: dict[str, Any]) -> None:
            nonlocal known
            self._ledger.save_state(record, known, state).result()
            known = state

        def report(device: str, said: dict[str, Any]) -> None:
            self._ledger.save_report(record, device, said)
            self.on_report()

        return Allocation(
            id=record.id,
            devices=tuple(devices),
            exclusive=self._holdings.exclusive(record, devices),
            params=self.params.build(record.params),
            set_by_claim=frozenset(record.set_by_claim),
            api=record.api,
            claim=record.claim,
            state=durable_state(known, write),
            consumed={device.id: plain(capacity_of(record, device)) for device in devices},
            shares={device.id: record.shares.get(device.id, 0) for device in devices},
            _devlet_report=report if record.claim else None,
        )

    def _runs(self, hook: str, record: Record) -> bool:
        return has_hook(self._driver, hook) and not record.admin

    @contextlib.asynccontextmanager
    async def turn(self, record: Record, sandbox: str = "") -> AsyncIterator[None]:
        """All of the devices at once: holding some while a hung hook has another would spread the hang."""
        hooked = sandbox or self._runs("prepare", record) or self._runs("release", record) or attaches(self._driver)
        # No device's id has a NUL.
        own = [f"\0{sandbox}"] if sandbox else []
        await self._freed.until(lambda: not hooked or self.busy.keys().isdisjoint([*record.shares, *own]))
        devices = [*record.shares, *own] if hooked else []
        self.busy.update(dict.fromkeys(devices, record))
        try:
            yield
        except asyncio.CancelledError:
            devices = []  # the agent is stopping, and the hook's thread runs on: nothing may follow it here
            raise
        finally:
            for device in devices:
                del self.busy[device]
            self._freed.notify()

    async def prepare(self, record: Record) -> None:
        """The record is not ready afterwards if it grew meanwhile."""
        async with self.turn(record):
            if record.releasing:
                return
            boot, slots, devices = self._ledger.boot, record.slots, self._found(record)
            if not self._runs("prepare", record):
                await self._save(record, devices=devices, begun_boot=boot, edits=NO_EDITS, prepared_boot=boot)
            else:
                allocation = self.allocation(record, devices)
                # The hook may reset a device under holders that are leaving, so no crash may bring them back.
                others = (other for device in allocation.exclusive for other in self._ledger.holders(device.id))
                leaving = dict.fromkeys(other for other in others if other.releasing and other.begun_boot)
                await self._save(record, *leaving, devices=devices, begun_boot=boot)
                edits = _checked(await self._hooks.call(self._driver.prepare, allocation, on_device=True))
                # Where the devices have a running holder already, whatever uses the disk may be that holder.
                if self.check_prepared and edits.device_nodes and len(allocation.exclusive) == len(devices):
                    await self.check_prepared(edits)
                if record.slots != slots:
                    return
                # A power cut that loses this write is a reboot, after which prepare runs again anyway.
                await self._save(record, sync=False, edits=edits, prepared_boot=boot)
        log.info("prepared")

    def _found(self, record: Record) -> tuple[Device, ...]:
        now = self._holdings.as_discovered(record)
        return tuple(old if new.fault else new for old, new in zip(record.devices, now, strict=True))

    async def _save(self, record: Record, *others: Record, sync: bool = True, **changes: object) -> None:
        before = {name: getattr(record, name) for name in changes}
        try:
            for name, value in changes.items():
                setattr(record, name, value)
            await written(self._ledger.save(record, *others, sync=sync))
        except Exception:
            for name, value in before.items():
                if getattr(record, name) is changes[name]:  # else the record has grown meanwhile
                    setattr(record, name, value)
            raise

    async def release(self, record: Record) -> None:
        if record.begun_boot:  # else nothing was written and no hook ran
            hooked = self._runs("release", record)
            # Without this, a crash in mid-release would leave a wiped device on record as prepared.
            await self._save(record, sync=hooked)
            if revoke := self.revoke.get(record.api):
                revoke(record)
            if self.detach_all and record.claim:
                await self.detach_all(record)
        async with self.turn(record):
            if record.begun_boot and self._runs("release", record) and record.devices:
                await self._hooks.call(self._driver.release, self.allocation(record), on_device=True)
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
    assert isinstance(result, Edits)
    return result
