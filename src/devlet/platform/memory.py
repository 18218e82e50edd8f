"""Keeps the memory of a process that runs for months from creeping up. Neither cause is a leak."""

import asyncio
import ctypes
import gc

_FULL_COLLECTION_SECONDS = 600
# The parameters' numbers are those of glibc's malloc.h. See mallopt(3).
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGE_BYTES = 2**20


def limit_malloc() -> None:
    """Have all threads share one arena, and have large blocks go back to the kernel. Call it before any thread starts.

    Python now and then rebuilds its 2 MiB table of interned strings, on whichever thread is handling a path. By default
    glibc keeps the old table's memory in the arena where it was, so in time each arena has one.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # musl has neither this function nor arenas.
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _LARGE_BYTES)


async def collect_garbage() -> None:
    """Python starts a full collection only after many new objects, which a quiet agent may not make for months.

    Until then, an exception that is part of a reference cycle can keep a broken connection's large buffers.
    """
    while True:
        await asyncio.sleep(_FULL_COLLECTION_SECONDS)
        gc.collect()
