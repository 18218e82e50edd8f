"""The node's one record of who holds what, for both APIs.

Decisions read the copy in memory, which only the event loop adds to or removes from. The methods that write
return a future, so that hooks on threads and tasks on the loop can each wait in their own way.
"""

import concurrent.futures
import json
import logging
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from devlet.core import database, record
from devlet.core.database import LedgerError, Statement
from devlet.core.record import Record
from devlet.model.names import printable

log = logging.getLogger(__name__)

FILE_NAME = "ledger.db"
EVERY_BOOT = ""

Written = concurrent.futures.Future[None]


def _forget(record_id: str) -> Statement:
    return "DELETE FROM allocations WHERE id = ?", (record_id,)


class Ledger:
    def __init__(self, folder: Path, boot: str, *, leaves_state: bool) -> None:
        """`leaves_state` says that the driver has a `release` hook, so that a lost record may mean a dirty device."""
        self.boot = boot
        self.records: dict[str, Record] = {}
        self.quarantined: dict[str, str] = {}
        self.lost: str | None = None
        """Names the damaged file, until `suspect` has been told which devices its records may have been about."""
        self._leaves_state = leaves_state
        self._path = folder / FILE_NAME
        self._by_device: dict[str, dict[str, Record]] = {}
        # Whoever encodes a record first must also queue it first.
        self._order = threading.RLock()
        try:
            connection = database.connect(self._path)
            try:
                repairs = self._load(connection)
            except BaseException:
                connection.close()
                raise
        except (OSError, sqlite3.Error) as error:
            raise LedgerError(f"cannot open the ledger {self._path}: {error}; check that disk and folder") from None
        self._writer = database.Writer(connection, self._path)
        if repairs and (failure := self._writer.submit(repairs, sync=True).exception()):
            self.close()
            raise failure

    def _load(self, connection: sqlite3.Connection) -> list[Statement]:
        """Read everything, and return the writes that replace damaged records by doubt about their devices."""
        for device, reason, boot in connection.execute("SELECT device, reason, boot FROM quarantine"):
            if boot in (self.boot, EVERY_BOOT):
                self.quarantined[device] = reason
        for (self.lost,) in connection.execute("SELECT value FROM meta WHERE key = 'lost'"):
            pass
        repairs: list[Statement] = []
        copy = None
        rows = connection.execute("SELECT id, CAST(devices AS BLOB), CAST(body AS BLOB), crc FROM allocations")
        for record_id, devices, body, crc in rows.fetchall():
            try:
                # Over the bytes as stored: a field that another release adds cannot look like damage.
                if zlib.crc32(body) != crc:
                    raise ValueError("its checksum is wrong")
                self.add(record.decode(body))
            except ValueError as error:
                copy = copy or database.keep_copy(self._path)
                log.error("ledger record %s is damaged (%s); the file is kept as %s", record_id, error, copy)
                repairs += [_forget(record_id), *self._doubt_listed(devices, copy.name)]
        return repairs

    def _doubt_listed(self, listed: bytes, copy: str) -> list[Statement]:
        try:
            devices = json.loads(listed)
        except ValueError:
            devices = None
        if isinstance(devices, list) and all(isinstance(device, str) for device in devices):
            return self._doubt(devices, copy)
        self.lost = copy
        return [(database.MARK_LOST, (copy,))]

    def _doubt(self, devices: Iterable[str], copy: str) -> list[Statement]:
        reason = f"its ledger record may have been lost (see {copy}); check the device, then run 'devlet clear'"
        return [self._quarantine(device, reason, EVERY_BOOT) for device in devices if self._leaves_state]

    def _quarantine(self, device: str, reason: str, boot: str) -> Statement:
        with self._order:
            # Replaced and not changed, as the loop may be reading it while a hook's thread is here.
            self.quarantined = {**self.quarantined, device: printable(reason)}
        return "INSERT OR REPLACE INTO quarantine VALUES (?, ?, ?)", (device, printable(reason), boot)

    def _write(self, statements: Sequence[Statement], sync: bool = True) -> Written:
        with self._order:
            return self._writer.submit(statements, sync)

    def holders(self, device: str) -> Sequence[Record]:
        return tuple(self._by_device.get(device, {}).values())

    def held_devices(self) -> Iterable[str]:
        return self._by_device.keys()

    def add(self, new: Record) -> None:
        """In memory alone: from here on no other allocation can take these shares."""
        self.records[new.id] = new
        for device in new.shares:
            self._by_device.setdefault(device, {})[new.id] = new

    def drop(self, old: Record) -> None:
        """In memory alone."""
        del self.records[old.id]
        for device in old.shares:
            del self._by_device[device][old.id]
            if not self._by_device[device]:
                del self._by_device[device]

    def save(self, changed: Record, *, sync: bool = True) -> Written:
        with self._order:
            if self.records.get(changed.id) is not changed:
                raise LedgerError(f"allocation {changed.id} has been released")
            body = record.encode(changed)
            # The devices stand apart too, to tell which ones a damaged body was about.
            row = (changed.id, json.dumps(list(changed.shares)).encode(), body, zlib.crc32(body))
            return self._write([("INSERT OR REPLACE INTO allocations VALUES (?, ?, ?, ?)", row)], sync)

    def save_state(self, changed: Record, state: dict[str, Any]) -> Written:
        with self._order:
            changed.state = state
            return self.save(changed)

    def erase(self, old: Record) -> Written:
        """Not synced: losing this only repeats a release, and the next holder's intent syncs it."""
        return self._write([_forget(old.id)], sync=False)

    def quarantine(self, device: str, reason: str) -> Written:
        return self._write([self._quarantine(device, reason, self.boot)])

    def lift_quarantine(self, device: str) -> Written:
        with self._order:
            self.quarantined = {other: reason for other, reason in self.quarantined.items() if other != device}
            return self._write([("DELETE FROM quarantine WHERE device = ?", (device,))])

    def suspect(self, devices: Iterable[str]) -> Written:
        doubts = self._doubt(devices, self.lost or FILE_NAME)
        self.lost = None
        return self._write([*doubts, ("DELETE FROM meta WHERE key = 'lost'", ())])

    def close(self) -> None:
        with self._order:
            self._writer.close()
