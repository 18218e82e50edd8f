"""Fixtures for every test: simulated nodes, and a check that an async test leaves nothing running."""

import asyncio
import contextlib
import inspect
import itertools
import sys

import pytest

from devlet.sim import Node


def pytest_runtest_setup(item):
    if item.get_closest_marker("cel") and sys.version_info >= (3, 15):
        pytest.importorskip("cel_expr_python")


@pytest.fixture
async def tidy_loop():
    """Fail a test that leaves a task running, or an exception that nothing awaited."""
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    yield
    leaked = asyncio.all_tasks() - {asyncio.current_task()}
    if leaked:
        _, leaked = await asyncio.wait(leaked, timeout=1)  # a task that was just cancelled needs a turn to end
    assert not leaked, "tasks outlived the test"
    assert not errors, "the event loop reported errors"


@pytest.fixture(autouse=True)
def _async_tests_are_tidy(request):
    if inspect.iscoroutinefunction(getattr(request.node, "obj", None)):
        request.getfixturevalue("tidy_loop")


@pytest.fixture
async def make_node(tmp_path, tidy_loop):
    """`await make_node("1.31.4", dra=False)` starts a node, which stops with the test."""
    folders = (tmp_path / f"host-{number}" for number in itertools.count(1))
    async with contextlib.AsyncExitStack() as stack:
        yield lambda *args, **options: stack.enter_async_context(Node(next(folders), *args, **options))


@pytest.fixture
async def node(make_node):
    return await make_node()
