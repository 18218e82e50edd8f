"""A file lock that one process at a time holds, and that the kernel frees when its holder dies."""

import fcntl
import os
from pathlib import Path

from devlet.system.tasks import in_thread


class FileLock:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def try_acquire(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    async def acquire(self) -> None:
        # The lock belongs to the open file. If we have closed ours by the time the thread gets it, its copy is
        # the last, and closing that lets go.
        copy = os.dup(self._descriptor)

        def wait() -> None:
            try:
                fcntl.flock(copy, fcntl.LOCK_EX)
            finally:
                os.close(copy)

        await in_thread(wait)

    def close(self) -> None:
        os.close(self._descriptor)
