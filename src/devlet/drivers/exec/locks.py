"""Keeps a hook away from a device while any process of an earlier hook for that device is alive.

The lock belongs to an open file description (fcntl(2)), which the hook's processes inherit. The kernel frees it when
the last of them has gone. It needs no process IDs, so it also holds between agents in different containers.

All of a driver's locks are single bytes of one empty file. So a hook needs one descriptor, and no file is left over.
"""

import contextlib
import fcntl
import hashlib
import os
import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from devlet.model.errors import NotYet

# A shell script can redirect the descriptors up to 9, which would close the lock.
_LOWEST_DESCRIPTOR = 10
# A process that another thread has just forked has a copy of each descriptor until it calls exec.
_PAUSES = (0, 0.002, 0.02, 0.2)


def _try_lock(descriptor: int, device: str) -> bool:
    offset = int.from_bytes(hashlib.sha256(device.encode()).digest()[:7])
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0))
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def locked(file: Path, devices: Iterable[str]) -> Iterator[int]:
    """Give the descriptor that holds the locks of these devices. Raises NotYet if one is taken."""
    with file.open("ab") as opened:
        descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, _LOWEST_DESCRIPTOR)
    try:
        for device in devices:
            for pause in _PAUSES:
                time.sleep(pause)
                if _try_lock(descriptor, device):
                    break
            else:
                raise NotYet(f"a process of an earlier hook for device {device} is still running, and has {file} open")
        yield descriptor
    finally:
        os.close(descriptor)
