"""The ledger's SQLite file: creating it, migrating it, surviving its damage, and writing it off the event loop."""

import concurrent.futures
import contextlib
import logging
import queue
import shutil
import sqlite3
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from devlet.model.errors import Failure
from devlet.system import files

log = logging.getLogger(__name__)

Statement = tuple[str, Sequence[object]]

# Script N takes the schema from version N to N + 1. Released scripts never change. One that older agents
# cannot work with must also raise `oldest_reader`.
MIGRATIONS = [
    """
    CREATE TABLE allocations (id TEXT PRIMARY KEY, devices BLOB NOT NULL, body BLOB NOT NULL, crc INTEGER NOT NULL);
    CREATE TABLE quarantine (device TEXT PRIMARY KEY, reason TEXT NOT NULL, boot TEXT NOT NULL);
    CREATE TABLE meta (key TEXT PRIMARY KEY, value NOT NULL);
    INSERT INTO meta VALUES ('oldest_reader', 1);
    """,
]
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
MARK_LOST = "INSERT OR REPLACE INTO meta VALUES ('lost', ?)"


class LedgerError(Failure):
    """The ledger cannot be opened or written, so nothing may be promised."""


class _Damaged(Exception):
    pass


def _migrate(connection: sqlite3.Connection, version: int) -> None:
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")


def _create(path: Path, lost: str | None) -> None:
    """The file appears whole, so one that is empty can only be damaged."""

    def build(temporary: Path) -> None:
        temporary.touch(0o600)
        with contextlib.closing(sqlite3.connect(temporary, isolation_level=None)) as connection:
            connection.execute("PRAGMA journal_mode = MEMORY")
            connection.execute("PRAGMA synchronous = OFF")
            _migrate(connection, 0)
            if lost:
                connection.execute(MARK_LOST, (lost,))
            connection.execute("PRAGMA journal_mode = WAL")
        files.sync(temporary)
        for suffix in ("-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)

    files.replace_with(path, build)
    files.sync(path.parent)
    files.sync(path.parent.parent)


def keep_copy(path: Path) -> Path:
    copy = path.with_name(f"{path.name}.damaged-{time.time_ns()}")
    for suffix in ("", "-wal"):
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(f"{path}{suffix}", f"{copy}{suffix}")
    return copy


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        connection.execute("PRAGMA cache_size = -256")  # KiB; every record is in memory anyway
        [version] = connection.execute("PRAGMA user_version").fetchone()
        [verdict] = connection.execute("PRAGMA quick_check(1)").fetchone()
        if not version or verdict != "ok":
            raise _Damaged(verdict if version else "it is empty")
        [[oldest_reader]] = connection.execute("SELECT value FROM meta WHERE key = 'oldest_reader'")
        if oldest_reader > len(MIGRATIONS):
            raise LedgerError(f"{path} has format {version}, from a newer devlet; run that release or a later one")
        for table in ("allocations", "quarantine", "meta"):
            connection.execute(f"SELECT * FROM {table}").fetchall()
    except BaseException as error:
        connection.close()
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if isinstance(error, sqlite3.Error | ValueError | TypeError) and code in _DAMAGE:
            raise _Damaged(error) from None
        raise
    try:
        connection.execute("PRAGMA journal_mode = WAL")
        _migrate(connection, version)
    except BaseException:
        connection.close()
        raise
    return connection


def connect(path: Path) -> sqlite3.Connection:
    """A sound database. In place of a damaged one, a new one that is marked as having lost its records."""
    if not path.exists():
        _create(path, lost=None)
    try:
        return _connect(path)
    except _Damaged as damage:
        copy = keep_copy(path)
        log.error("the ledger is damaged (%s); it is kept as %s, and a new one is started", damage, copy)
        _create(path, lost=copy.name)
        return _connect(path)


@dataclass
class _Write:
    statements: Sequence[Statement]
    sync: bool
    done: concurrent.futures.Future[None] = field(default_factory=concurrent.futures.Future)


class Writer:
    """Commits writes in the order given. Those that queue up behind one sync share the next."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection = connection
        self._path = path
        self._queue: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="ledger", daemon=True)
        self._thread.start()

    def submit(self, statements: Sequence[Statement], sync: bool) -> concurrent.futures.Future[None]:
        """Without `sync`, a write outlasts the process but perhaps not a power cut."""
        if self._closed:
            raise LedgerError("the agent is stopping, and its ledger is closed")
        write = _Write(statements, sync)
        write.done.set_running_or_notify_cancel()  # so that a caller who gives up cannot take the write back
        self._queue.put(write)
        return write.done

    def _commit(self, batch: Sequence[_Write]) -> None:
        self._connection.execute(f"PRAGMA synchronous = {'FULL' if any(w.sync for w in batch) else 'NORMAL'}")
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            for write in batch:
                for sql, values in write.statements:
                    self._connection.execute(sql, values)

    def _run(self) -> None:
        taken: list[_Write | None] = []
        while None not in taken:
            taken = [self._queue.get()]
            while not self._queue.empty():
                taken.append(self._queue.get())
            batch = [write for write in taken if write]
            try:
                if batch:
                    self._commit(batch)
            except Exception as error:
                for write in batch:
                    message = f"cannot write the ledger {self._path}: {error}; check that disk's space and health"
                    write.done.set_exception(LedgerError(message))
            else:
                for write in batch:
                    write.done.set_result(None)
        self._connection.close()

    def close(self) -> None:
        self._closed = True
        self._queue.put(None)
        self._thread.join()
