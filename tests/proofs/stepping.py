"""The real life cycle and ledger, on a clock and a disk that move only when told to, so that a run can be replayed."""

import asyncio
import collections
import contextlib
import sqlite3
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from devlet.core.admission import Admission
from devlet.core.database import LedgerError, PendingWrite
from devlet.core.holds import HoldSummaries
from devlet.core.hooks import Hooks
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import Lifecycle
from devlet.core.ownership import HardwareOwnership
from devlet.core.params import ParamsSchema
from devlet.core.preparing import PrepareRunner
from devlet.core.snapshot import examine
from devlet.core.timing import Timing
from devlet.core.usage import DeviceUsage
from devlet.model.driver import DriverTraits

TIMING = Timing(first_retry=1, slowest_prepare_retry=2, slowest_retry=4, reservation=10)


class Loop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self):
        return self.now

    def run_until_idle(self):
        for _ in range(10_000):
            self.call_soon(self.stop)
            self.run_forever()
            if not self._ready and not any(t.when() <= self.now and not t.cancelled() for t in self._scheduled):
                return
        raise AssertionError("the event loop is spinning")


class _Awaited(PendingWrite):
    """A write that a hook blocks on is made at once, with all before it, as there is no other thread to make it."""

    def __init__(self, disk):
        super().__init__()
        self._disk = disk

    def result(self, timeout=None):
        while not self.done():
            self._disk.commit()
        return super().result()


class Disk:
    """Stands in for the writer's thread. Commits are real, and the files are kept as the last sync left them."""

    def __init__(self, folder):
        self.folder = folder
        self.full = False
        self.commits_left = None
        """If not None, the disk stalls after this many."""
        self._queue = collections.deque()
        self._synced = None

    def attach(self, database):
        self._database = database
        self._synced = self._synced or self._files()
        return self

    def submit(self, statements, sync):
        done = _Awaited(self)
        done.set_running_or_notify_cancel()
        self._queue.append((statements, sync, done))
        return done

    def step(self):
        """Whether there was a commit to make."""
        if not self._queue or self.commits_left == 0:
            return False
        if self.commits_left:
            self.commits_left -= 1
        self.commit()
        return True

    def commit(self):
        statements, sync, done = self._queue.popleft()
        if self.full:
            done.set_exception(LedgerError("database or disk is full"))
            return
        self._database.commit(statements, sync)
        if sync:
            self._synced = self._files()
        done.set_result(None)

    def _files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir() if not path.name.endswith("-shm")}

    def abandon(self, power_cut):
        """Leave the files as a kill or a power cut would, undoing the checkpoint that closing makes."""
        files = self._synced if power_cut else self._files()
        self._queue.clear()
        self._database.close()
        for path in self.folder.iterdir():
            path.unlink()
        for name, content in files.items():
            (self.folder / name).write_bytes(content)

    def rows(self):
        with contextlib.closing(sqlite3.connect(self.folder / "ledger.db")) as connection:
            return connection.execute("SELECT id FROM allocations").fetchall()


class Agent:
    """One life of the agent's core. Nothing of it outlasts `die` but what is on the disk."""

    def __init__(self, driver, disk, boot):
        self.driver, self._disk = driver, disk
        self.loop = Loop()
        self._errors = []
        self.loop.set_exception_handler(lambda _, context: self._errors.append(context))
        self._held = contextlib.ExitStack()
        for module in ("admission", "lifecycle"):
            self._held.enter_context(
                mock.patch(f"devlet.core.{module}.time", SimpleNamespace(monotonic=self.loop.time))
            )
        with mock.patch("devlet.core.ledger.Writer", disk.attach):
            self.ledger = Ledger(disk.folder, boot, has_release_hook=True)
        summaries = HoldSummaries(Path(self._held.enter_context(tempfile.TemporaryDirectory())), "only")
        self._held.callback(summaries.close)
        hooks, ledger = Hooks(), self.ledger
        inventory = self._inventory = Inventory(driver, hooks, TIMING)
        ownership = HardwareOwnership(inventory, ledger, summaries)
        usage = self.usage = DeviceUsage(inventory, ledger, ownership, TIMING)
        self.admission = Admission(inventory, ledger, usage, ownership, TIMING)
        runner = PrepareRunner(driver, DriverTraits.of(type(driver)), ParamsSchema(type(driver)), hooks, ledger, usage)
        self.lifecycle = Lifecycle(
            self.admission,
            runner,
            ledger,
            TIMING,
            withholding=usage.withholding,
            changed=usage.changed,
            rediscover=inventory.stale,
        )
        self._calls = []
        self.discover()
        self.start(self._open())

    async def _open(self):
        self.lifecycle.recover()
        await self.admission.open()

    def discover(self):
        self._inventory.snapshot = examine(self.driver.discover())
        self.usage.changed.notify()

    def start(self, call):
        self._calls.append(self.loop.create_task(call))
        return self._calls[-1]

    def settle(self):
        self.loop.run_until_idle()
        while self._disk.step():
            self.loop.run_until_idle()
        for call in self._calls:
            if call.done() and not call.cancelled():
                call.result()
        assert not self._errors, self._errors

    def die(self, power_cut=False):
        self._disk.abandon(power_cut)
        # Whatever the tasks do as they unwind goes nowhere.
        self.ledger._writer = Disk(None)
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_idle()
        for call in self._calls:
            if not call.cancelled():
                call.exception()
        self.loop.close()
        self._held.close()
