"""python -m dev.bench.profiled FILE ARGUMENT...: runs `devlet ARGUMENT...`, and adds up the CPU time of each part.

A part is one of the agent's tasks, named after its outermost method, together with the threads that it starts. On
SIGUSR1 the sums go to FILE as JSON, and start again from zero. A function profiler would not do here. It slows Python
calls several times over, and does not see that a process which has slept runs on cold caches.
"""

import asyncio
import json
import signal
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from devlet import cli
from devlet.platform import files

SOCKETS = "Sockets, TLS and HTTP/2"
REST = "The event loop and the ledger's thread"


def _part_of(callback: Any) -> str:
    owner = getattr(callback, "__self__", None)
    if not isinstance(owner, asyncio.Task):
        return SOCKETS if isinstance(owner, asyncio.BaseTransport) else REST
    coroutine: Any = owner.get_coro()
    methods, is_grpc = [], coroutine.__qualname__ == "request_handler"
    while hasattr(coroutine, "cr_code"):
        if "/devlet/" in coroutine.cr_code.co_filename and coroutine.__qualname__[0].isupper():
            methods.append(coroutine.__qualname__)
        coroutine = coroutine.cr_await
    # A function inside a method usually only starts another class's work.
    if name := min(methods, key=lambda each: "<locals>" in each, default=None):
        return f"`{name.partition('.')[0]}`"
    return SOCKETS if is_grpc else REST


def _measure(file: Path) -> None:
    seconds: defaultdict[str, float] = defaultdict(float)
    run_handle, start_thread = asyncio.Handle._run, threading.Thread.start
    current, began = REST, time.process_time()

    def timed_handle(handle: Any) -> None:
        nonlocal current
        current, before = _part_of(handle._callback), time.thread_time()
        run_handle(handle)
        seconds[current] += time.thread_time() - before

    def timed_start(thread: Any) -> None:
        part, run = current, thread.run

        def timed_run() -> None:
            run()
            seconds[part] += time.thread_time()

        thread.run = timed_run
        start_thread(thread)

    def write(*_: object) -> None:
        nonlocal began
        seconds[REST] += time.process_time() - began - sum(seconds.values())
        files.ensure_content(file, json.dumps(seconds).encode())
        seconds.clear()
        began = time.process_time()

    asyncio.Handle._run = timed_handle  # type: ignore[method-assign, assignment]
    threading.Thread.start = timed_start  # type: ignore[method-assign, assignment]
    signal.signal(signal.SIGUSR1, write)


if __name__ == "__main__":
    _measure(Path(sys.argv.pop(1)))
    cli.main()
