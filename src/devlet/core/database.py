"""The SQLite file behind the ledger, which is a driver's durable record of who holds which device.

`Database` creates the file, migrates it, commits to it and notices its damage. A damaged file is never deleted. It is
copied aside, and the new file that replaces it is marked as having lost records.

`Writer` makes the commits on a thread, so that a disk sync never blocks the event loop. It keeps their order.
"""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import queue
import sqlite3
import struct
import threading
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from devlet.model.errors import Failure
from devlet.platform import files

log = logging.getLogger(__name__)

Statement = tuple[str, Sequence[object]]
PendingWrite = concurrent.futures.Future[None]
"""A thread waits for one with `.result()`, and a task with `await written(...)`."""

# Script N takes the schema from version N to N + 1. Released scripts never change. Older agents go on working with
# new tables, and with new columns that have a default; any other change must also raise `oldest_reader`.
MIGRATIONS = [
    """
    CREATE TABLE allocations (
        id TEXT PRIMARY KEY, devices BLOB NOT NULL, devices_crc INTEGER NOT NULL,
        body BLOB NOT NULL, crc INTEGER NOT NULL
    );
    CREATE TABLE quarantine (device TEXT PRIMARY KEY, body BLOB NOT NULL, crc INTEGER NOT NULL);
    CREATE TABLE meta (key TEXT PRIMARY KEY, value NOT NULL);
    INSERT INTO meta VALUES ('version', 0), ('oldest_reader', 1), ('commits', 0);
    """,
    "CREATE TABLE cordons (device TEXT PRIMARY KEY, body BLOB NOT NULL, crc INTEGER NOT NULL)",
]
MARK_LOST = "INSERT OR REPLACE INTO meta (key, value) VALUES ('lost', ?)"
DELETED = "deleted"
"""The value of `Database.lost` if the files were deleted. Otherwise that is the name of the damaged copy."""
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_TOOBIG)
# SQLite ignores its write-ahead log from the first damaged frame on, and reports nothing. To notice that loss, a second
# file has the number of synced commits and its complement. It is written after each sync, so it is never ahead.
_TALLY_SUFFIX = "-tally"
_TALLY = struct.Struct(">qq")


class LedgerError(Failure):
    """The ledger cannot be opened or written. No device is given out while that lasts."""


class _Damaged(Exception):
    pass


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _tally(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError, struct.error):
        count, complement = _TALLY.unpack(_beside(path, _TALLY_SUFFIX).read_bytes())
        if count == ~complement:
            return int(count)
    return 0


def _migrate(connection: sqlite3.Connection, version: int) -> None:
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        # The file's header has no checksum, so the version is in two places.
        mark = f"PRAGMA user_version = {number}; UPDATE meta SET value = {number} WHERE key = 'version'"
        connection.executescript(f"BEGIN; {script}; {mark}; COMMIT;")


def _create(path: Path, lost: str | None) -> None:
    """The file is built under another name and then renamed. So an empty ledger file is always a damaged one."""

    def build(temporary: Path) -> None:
        temporary.touch(0o600)
        with contextlib.closing(sqlite3.connect(temporary, isolation_level=None)) as connection:
            connection.execute("PRAGMA journal_mode = MEMORY")
            connection.execute("PRAGMA synchronous = OFF")
            _migrate(connection, 0)
            # The tally is not reset. If it were, a crash before the rename could make the damaged file look sound.
            connection.execute("UPDATE meta SET value = ? WHERE key = 'commits'", (_tally(path),))
            if lost:
                connection.execute(MARK_LOST, (lost,))
            connection.execute("PRAGMA journal_mode = WAL")
        files.sync(temporary)
        for suffix in ("-wal", "-shm"):
            _beside(path, suffix).unlink(missing_ok=True)

    files.replace_with(path, build)
    files.sync(path.parent)
    files.sync(path.parent.parent)


def keep_copy(path: Path) -> Path:
    """Copy a damaged ledger aside, and return the copy's path.

    No open connection may be used afterwards. Closing any descriptor of a file drops the process's POSIX locks on it.
    """
    parts = {suffix: part.read_bytes() for suffix in ("", "-wal") if (part := _beside(path, suffix)).exists()}
    # The copy is named after its content, so that an agent that keeps retrying does not fill the disk.
    copy = _beside(path, f".damaged-{zlib.crc32(b''.join(parts.values())):08x}")
    for suffix, content in {"": b"", **parts}.items():
        files.ensure_content(_beside(copy, suffix), content)
        files.sync(_beside(copy, suffix))
    return copy


class Database:
    """An open, undamaged database, and the rows that it had when it was opened. `Ledger` explains the flags."""

    allocations: list[tuple[Any, ...]]
    quarantine: list[tuple[Any, ...]]
    cordons: list[tuple[Any, ...]]
    lost: str | None
    complete: bool
    unchecked: str | None

    def __init__(self, path: Path, *, existed: bool = False) -> None:
        """`existed` is True if the node shows signs of an earlier ledger. Missing files then count as a loss."""
        self.path = path
        if not any(_beside(path, suffix).exists() for suffix in ("", "-wal", _TALLY_SUFFIX)):
            if existed:
                log.error("the ledger %s has been deleted, and a new one is started", path)
            _create(path, lost=DELETED if existed else None)
        if copy := self._open():
            _create(path, lost=copy.name)
            if self._open():
                raise LedgerError(f"the new ledger {path} is damaged too; check that disk's health")

    def _open(self) -> Path | None:
        """Open the file and return None. If it is damaged, leave it closed and return the path of a copy."""
        with contextlib.ExitStack() as stack:
            try:
                self._check_header()
                self._connection = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
                stack.callback(self._connection.close)
                version = self._read()
            except (_Damaged, sqlite3.Error, ValueError, TypeError, KeyError) as error:
                if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGE:
                    raise
                copy = keep_copy(self.path)  # This must come first, as SQLite deletes its log on closing.
                log.error("the ledger is damaged (%s); it is kept as %s, and a new one is started", error, copy)
                return copy
            self._connection.execute("PRAGMA journal_mode = WAL")
            _migrate(self._connection, version)
            self._tally = os.open(_beside(self.path, _TALLY_SUFFIX), os.O_WRONLY | os.O_CREAT, 0o600)
            stack.callback(os.close, self._tally)
            self._opened = stack.pop_all()
        return None

    def _check_header(self) -> None:
        """SQLite would treat an empty file as a new database, and a file with a wrong byte 18 as read-only."""
        try:
            with self.path.open("rb") as file:
                header = file.read(20)
        except FileNotFoundError:
            raise _Damaged("it is missing") from None
        if header[18:] not in (b"\1\1", b"\2\2"):
            raise _Damaged("its header is wrong" if header else "it is empty")

    def _read(self) -> int:
        execute = self._connection.execute
        execute("PRAGMA cache_size = -256")  # In KiB. The ledger keeps every record in memory anyway.
        [version] = execute("PRAGMA user_version").fetchone()
        meta = dict(execute("SELECT key, value FROM meta"))
        if not 1 <= meta["oldest_reader"] <= version == meta["version"]:
            raise _Damaged("its version is wrong")
        if meta["oldest_reader"] > len(MIGRATIONS):
            raise LedgerError(f"{self.path} has format {version}, from a newer devlet; run that release or a later one")
        if (verdict := execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise _Damaged(" ".join(verdict.split()))
        self._commits = int(meta["commits"])
        if self._commits < _tally(self.path):
            raise _Damaged("its latest writes are missing")
        self.lost = str(meta["lost"]) if "lost" in meta else None
        self.complete = "complete" in meta
        self.unchecked = str(meta["unchecked"]) if "unchecked" in meta else None
        body = "CAST(body AS BLOB), crc"
        self.allocations = execute(f"SELECT id, {body}, CAST(devices AS BLOB), devices_crc FROM allocations").fetchall()
        self.quarantine = execute(f"SELECT device, {body} FROM quarantine").fetchall()
        self.cordons = execute(f"SELECT device, {body} FROM cordons").fetchall() if version >= 2 else []
        return int(version)

    def commit(self, statements: Iterable[Statement], sync: bool) -> None:
        """Run the statements as one transaction. Without `sync`, it survives a crash but perhaps not a power cut."""
        execute = self._connection.execute
        try:
            execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            with self._connection:
                execute("BEGIN IMMEDIATE")
                for sql, values in statements:
                    execute(sql, values)
                if sync:
                    execute("UPDATE meta SET value = ? WHERE key = 'commits'", (self._commits + 1,))
        except Exception as error:
            message = f"cannot write the ledger {self.path}: {error}; check that disk's space and health"
            raise LedgerError(message) from None
        if sync:
            self._commits += 1
            with contextlib.suppress(OSError):  # A tally that lags can miss damage, but never reports any falsely.
                os.pwrite(self._tally, _TALLY.pack(self._commits, ~self._commits), 0)

    def close(self) -> None:
        self._opened.close()


async def written(write: PendingWrite) -> None:
    await asyncio.wrap_future(write)


class _Write(NamedTuple):
    statements: Sequence[Statement]
    sync: bool
    done: PendingWrite


class Writer:
    """Commits writes in the order given, and closes the database. Writes that queue up share one transaction."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._queue: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="ledger", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # The process may have reached its limit of threads.
            database.close()
            raise

    def submit(self, statements: Sequence[Statement], sync: bool) -> PendingWrite:
        if self._closed:
            raise LedgerError("the agent is stopping, and its ledger is closed")
        write = _Write(statements, sync, PendingWrite())
        write.done.set_running_or_notify_cancel()  # A caller that gives up must not be able to cancel the write.
        self._queue.put(write)
        return write.done

    def _commit(self, batch: Sequence[_Write]) -> None:
        try:
            self._database.commit([each for write in batch for each in write.statements], any(w.sync for w in batch))
        except LedgerError as error:
            if len(batch) == 1:
                batch[0].done.set_exception(error)
                return
            for write in batch:  # A write that cannot be made must not fail the others.
                self._commit([write])
        else:
            for write in batch:
                write.done.set_result(None)

    def _run(self) -> None:
        taken: list[_Write | None] = []
        while None not in taken:
            taken = [self._queue.get()]
            while not self._queue.empty():
                taken.append(self._queue.get())
            if batch := [write for write in taken if write]:
                self._commit(batch)
        self._database.close()

    def close(self) -> None:
        self._closed = True
        self._queue.put(None)
        self._thread.join()
