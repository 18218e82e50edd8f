"""Notes the agent's memory, descriptors and threads once a second, and scrapes it as Prometheus would.

It also saves the observations once a minute, so that a run of hours can be judged while it is under way.
"""

import contextlib
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path

from dev import harness
from dev.soak.observations import Observations, Usage, now

_SAMPLES_PER_SCRAPE = 5
_SAMPLES_PER_SAVE = 60


def usage_of(pid: int, *, life: int, age: float, pods: int) -> Usage:
    """Raises OSError if the process has ended."""
    process = Path(f"/proc/{pid}")
    descriptors = len(list((process / "fd").iterdir()))
    status = dict(re.findall(r"^(\w+):\s+(\d+)", (process / "status").read_text(), re.MULTILINE))
    if "RssAnon" not in status:
        raise ProcessLookupError(pid)
    memory = int(status["RssAnon"]) + int(status["VmSwap"])
    return Usage(
        life=life, age=age, pods=pods, kibibytes=memory, descriptors=descriptors, threads=int(status["Threads"])
    )


@contextlib.contextmanager
def sampling(agent: harness.Agent, run: Observations, save: Callable[[], None]) -> Iterator[None]:
    stopped = threading.Event()

    def sample() -> None:
        last_pid, life, born = None, 0, now()
        for tick in itertools.count():
            with contextlib.suppress(OSError, HTTPException):  # The agent has just been killed, or is starting.
                if pid := agent.pid:
                    if pid != last_pid:
                        last_pid, life, born = pid, life + 1, now()
                    run.usage.append(usage_of(pid, life=life, age=round(now() - born, 2), pods=len(run.pods)))
                    if tick % _SAMPLES_PER_SCRAPE == 0:
                        agent.node.http_get(agent.port, "/metrics")
            if tick % _SAMPLES_PER_SAVE == 0:
                save()
            if stopped.wait(1):
                return

    with ThreadPoolExecutor(1, "sampling") as thread:
        sampler = thread.submit(sample)
        try:
            yield
        finally:
            stopped.set()
    sampler.result()
