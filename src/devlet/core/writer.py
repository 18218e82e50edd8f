"""Writing the ledger off the event loop."""

import asyncio
import concurrent.futures
import queue
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from devlet.core.database import Database, LedgerError, Statement

Written = concurrent.futures.Future[None]


async def written(write: Written) -> None:
    await asyncio.wrap_future(write)


@dataclass
class _Write:
    statements: Sequence[Statement]
    sync: bool
    done: Written = field(default_factory=Written)


class Writer:
    """Commits writes in the order given. Those that queue up behind one sync share the next."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._queue: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="ledger", daemon=True)
        self._thread.start()

    def submit(self, statements: Sequence[Statement], sync: bool) -> Written:
        if self._closed:
            raise LedgerError("the agent is stopping, and its ledger is closed")
        write = _Write(statements, sync)
        write.done.set_running_or_notify_cancel()  # so that a caller who gives up cannot take the write back
        self._queue.put(write)
        return write.done

    def _commit(self, batch: Sequence[_Write]) -> None:
        try:
            self._database.commit([each for write in batch for each in write.statements], any(w.sync for w in batch))
        except LedgerError as error:
            if len(batch) == 1:
                batch[0].done.set_exception(error)
                return
            for write in batch:  # one that cannot be written must not fail the others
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
