"""Waits for a condition. On a timeout, the error describes the state at that moment."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Generous, as only a failing test waits this long, but under the 60 s after which the kubelet retries a failed prepare.
TIMEOUT_SECONDS = 50.0


def wait_for(
    what: str,
    probe: Callable[[], T | None],
    *,
    timeout: float = TIMEOUT_SECONDS,
    explain: Callable[[], str] = str,
) -> T:
    """The first true value that `probe` returns."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}\n{explain()}".rstrip())
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return found
