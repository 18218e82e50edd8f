"""Creates, connects to, identifies and cleans up Unix socket files.

The kubelet and its plugins find each other through socket files, and notice a restart when a file is replaced. So the
agent needs to tell a socket from its successor at the same path, which `identity` does. These functions also work with
paths over the kernel's limit. Mounting the host's files under a prefix can push a valid host path over it.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

# The size of sun_path in struct sockaddr_un, less its closing NUL. See unix(7).
PATH_LIMIT = 107

# A socket file's inode number, and its modification time in nanoseconds.
Identity = tuple[int, int]


def fits(path: str) -> bool:
    return len(os.fsencode(path)) <= PATH_LIMIT


@contextlib.contextmanager
def address(path: Path) -> Iterator[str]:
    """A name for `path` that is short enough for the kernel. It is valid only inside the `with` block."""
    if fits(str(path)):
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def identity(path: Path) -> Identity | None:
    """None if there is no socket at `path`. The time is included because a later socket often reuses the inode."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_ino, status.st_mtime_ns) if stat.S_ISSOCK(status.st_mode) else None


def listen(path: Path) -> socket.socket:
    """A listening socket that only its owner can reach, in place of any file at `path`."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        os.fchmod(listener.fileno(), 0o600)  # The file takes this mode at bind, so it is never open to others.
        path.unlink(missing_ok=True)
        with address(path) as name:
            listener.bind(name)
        listener.listen(128)
    except OSError:
        listener.close()
        raise
    return listener


def connect(path: Path) -> socket.socket:
    """This never blocks the event loop, as a non-blocking connect to a Unix socket succeeds or fails at once."""
    client = socket.socket(socket.AF_UNIX)
    try:
        client.setblocking(False)
        with address(path) as name:
            client.connect(name)
    except OSError:
        client.close()
        raise
    return client


def is_listening(path: Path) -> bool:
    """True if a process accepts connections on the socket."""
    try:
        connect(path).close()
    except OSError:
        return False
    return True


def remove_dead(folder: Path, pattern: str) -> None:
    """Remove the sockets that nobody listens on. Those of another running agent stay."""
    for path in folder.glob(pattern):
        try:
            connect(path).close()
        except ConnectionRefusedError:
            path.unlink(missing_ok=True)
        except OSError:
            continue
