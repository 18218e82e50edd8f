"""Unix socket files: making, probing and sweeping them."""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

PATH_LIMIT = 107

Identity = tuple[int, int]


def fits(path: str) -> bool:
    return len(os.fsencode(path)) <= PATH_LIMIT


@contextlib.contextmanager
def address(path: Path) -> Iterator[str]:
    """A name for `path` that the kernel accepts. The host root can push a good host path over the limit."""
    if fits(str(path)):
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def identity(path: Path) -> Identity | None:
    """Tells a socket from a later one at the same path, which may well have the same inode number."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_ino, status.st_mtime_ns) if stat.S_ISSOCK(status.st_mode) else None


def listen(path: Path) -> socket.socket:
    """A listening socket that only its owner can reach, in place of any file at `path`."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        os.fchmod(listener.fileno(), 0o600)  # the file takes this mode at bind, so it is never open to others
        path.unlink(missing_ok=True)
        with address(path) as name:
            listener.bind(name)
        listener.listen(128)
    except OSError:
        listener.close()
        raise
    return listener


def connect(path: Path) -> socket.socket:
    """Connecting to a Unix socket never waits: it succeeds or fails at once."""
    client = socket.socket(socket.AF_UNIX)
    try:
        client.setblocking(False)
        with address(path) as name:
            client.connect(name)
    except OSError:
        client.close()
        raise
    return client


def remove_dead(folder: Path, pattern: str) -> None:
    """Remove the sockets that nobody listens on. Those of another running agent stay."""
    for path in folder.glob(pattern):
        try:
            connect(path).close()
        except ConnectionRefusedError:
            path.unlink(missing_ok=True)
        except OSError:
            continue
