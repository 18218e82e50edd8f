"""A pytest plugin that slows parts of the simulated node, to find tests that pass only on a quiet machine.

Such a test waits for one effect of a change, and then asserts another that usually comes first. On a busy machine that
fails once in many runs. When the part that produces the second effect always lags, it fails far more often.

Only async tests are run, because they are the ones that have the agent in their own process.
"""

import asyncio
import contextlib
import inspect
import itertools
import random
import selectors
import threading
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpclib.server
import pytest

from devlet.core.database import Database
from devlet.kube.client import Client
from devlet.sim import waiting

Pause = Callable[[], float]

_TURNS_PER_PAUSE = 100


def _delay_calls(
    patch: pytest.MonkeyPatch, owner: type, name: str, pause: Pause, when: Callable[[Any], bool] = lambda _: True
) -> None:
    original = getattr(owner, name)

    def delayed(self: object, *arguments: Any, **keywords: Any) -> Any:
        if when(self):
            time.sleep(pause())
        return original(self, *arguments, **keywords)

    patch.setattr(owner, name, delayed)


def _lag_ledger(patch: pytest.MonkeyPatch, pause: Pause) -> None:
    _delay_calls(patch, Database, "commit", pause)


def _lag_threads(patch: pytest.MonkeyPatch, pause: Pause) -> None:
    """Each plain hook runs on a new daemon thread. A test's own threads must not lag, or they would hide the race."""
    _delay_calls(patch, threading.Thread, "run", pause, when=lambda thread: thread.daemon)


def _lag_loop(patch: pytest.MonkeyPatch, pause: Pause) -> None:
    """The event loop stands still now and then, so a short timer fires before the work that it limits."""
    turns = itertools.count(1)
    _delay_calls(patch, selectors.DefaultSelector, "select", pause, when=lambda _: next(turns) % _TURNS_PER_PAUSE == 0)


def _lag_api(patch: pytest.MonkeyPatch, pause: Pause) -> None:
    """A request arrives late, and so does its answer."""
    send = Client._send

    @contextlib.asynccontextmanager
    async def delayed(*arguments: Any) -> AsyncIterator[Any]:
        await asyncio.sleep(pause())
        async with send(*arguments) as connection:
            await asyncio.sleep(pause())
            yield connection

    patch.setattr(Client, "_send", delayed)


def _lag_streams(patch: pytest.MonkeyPatch, pause: Pause) -> None:
    """The kubelet learns late of each list of devices, and of their health."""
    send = grpclib.server.Stream.send_message

    async def delayed(stream: Any, message: object) -> None:
        if stream._cardinality.server_streaming:
            await asyncio.sleep(pause())
        await send(stream, message)

    patch.setattr(grpclib.server.Stream, "send_message", delayed)


def _lag_polls(patch: pytest.MonkeyPatch, pause: Pause) -> None:
    """The test looks less often, so it misses a state that does not last."""
    sleep = waiting.pause
    patch.setattr(waiting, "pause", lambda seconds: sleep(seconds + pause()))


_PARTS = {
    "ledger": _lag_ledger,
    "threads": _lag_threads,
    "loop": _lag_loop,
    "api": _lag_api,
    "streams": _lag_streams,
    "polls": _lag_polls,
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--lag", required=True, action="append", choices=list(_PARTS), help="a part to slow; repeatable")
    parser.addoption("--lag-seconds", type=float, default=0.05, help="the longest pause (default: 0.05)")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if inspect.iscoroutinefunction(getattr(item, "obj", None))]


@pytest.fixture(autouse=True)
def _lag(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    chance, longest = random.Random(request.node.nodeid), request.config.getoption("--lag-seconds")
    for part in request.config.getoption("--lag"):
        _PARTS[part](monkeypatch, lambda: chance.uniform(longest / 2, longest))
