"""Atomic changes to files, and a lock between processes.

The container runtime and other agents read files that this agent writes, and it may be killed at any moment. So each
file is written under a temporary name and then renamed: a reader sees the old content or the new, and never a part.
Nothing is synced to disk unless the caller uses `sync`.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable
from pathlib import Path

from devlet.platform.tasks import in_thread

# The temporary file is beside the real one, because the runtime notices the rename of a CDI file only within a folder.
# It ignores the temporary file, as it reads only names that end in .json or .yaml.
TEMPORARY_SUFFIX = ".tmp"


def replace_with(path: Path, make: Callable[[Path], object]) -> None:
    """Have `make` create a file at a temporary path, and rename that to `path`."""
    temporary = path.with_name(path.name + TEMPORARY_SUFFIX)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary.unlink(missing_ok=True)
    try:
        make(temporary)
        temporary.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def ensure_content(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read, unless it has that content already."""
    with contextlib.suppress(OSError):
        if path.read_bytes() == content:
            return

    def write(temporary: Path) -> None:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)

    replace_with(path, write)


def ensure_link(path: Path, target: str) -> None:
    with contextlib.suppress(OSError):
        if os.readlink(path) == target:
            return
    replace_with(path, lambda temporary: temporary.symlink_to(target))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def names_in(folder: Path) -> list[str]:
    """The names of the folder's entries. The list is empty if the folder does not exist."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


class FileLock:
    """A lock that one process at a time holds. The kernel frees it when its holder dies."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def try_acquire(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    async def acquire(self) -> None:
        # The waiting thread cannot be cancelled, so it gets its own descriptor of the same open file. If the caller
        # has given up and closed the lock by the time the thread gets it, closing this last descriptor frees it.
        copy = os.dup(self._descriptor)

        def wait() -> None:
            try:
                fcntl.flock(copy, fcntl.LOCK_EX)
            finally:
                os.close(copy)

        await in_thread(wait, if_not_started=lambda: os.close(copy))

    def close(self) -> None:
        os.close(self._descriptor)
