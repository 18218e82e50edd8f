"""Notices that the ledger's disk cannot be written, and finds out when it can be again.

The ledger is the database of who holds what. No device is granted without a write to it, so every free device is
withheld from the first write that fails. No pod then causes a write, so this module tries one on a timer. While the
disk works, it does nothing.
"""

import asyncio
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from devlet.core.database import LedgerError, written
from devlet.core.ledger import Ledger
from devlet.core.withholding import Withholding
from devlet.platform.tasks import from_any_thread, in_thread

# SQLite reuses the space of its log, so one small commit can succeed on a disk that has no room for a whole grant.
_ROOM_BYTES = 256 * 1024


def _require_room(folders: Sequence[Path]) -> None:
    import tempfile

    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(_ROOM_BYTES))  # A file system may compress zeros to nothing.
            file.flush()
            os.fsync(file.fileno())


async def follow_disk(
    ledger: Ledger, withholding: Withholding, folders: Sequence[Path], on_recovery: Callable[[], None]
) -> None:
    """Run until cancelled. A grant writes in each of `folders`."""
    loop = asyncio.get_running_loop()
    ledger.on_write_error = lambda error: from_any_thread(loop, withholding.note_disk, str(error))
    while True:
        await withholding.disk_failed.until(lambda: withholding.disk_problem)
        await asyncio.sleep(withholding.timing.disk_check)
        try:
            await in_thread(lambda: _require_room(folders))
            await written(ledger.try_write())
        except (OSError, LedgerError):
            continue
        withholding.note_disk(None)
        on_recovery()
