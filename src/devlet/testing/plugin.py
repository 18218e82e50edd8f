"""The pytest plugin. It loads the simulator only for a test that asks for it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from devlet.testing.node import SimulatedNode

_NODE = pytest.StashKey["SimulatedNode"]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "devlet_node(release, **options): the arguments of the test's SimulatedNode")


@pytest.fixture
def devlet_node(request: pytest.FixtureRequest) -> Iterator["SimulatedNode"]:
    """A simulated Kubernetes node on which to start a driver and pods. The mark `devlet_node` sets it up."""
    from devlet.testing.node import SimulatedNode

    mark = request.node.get_closest_marker("devlet_node")
    node = request.node.stash[_NODE] = SimulatedNode(*mark.args, **mark.kwargs) if mark else SimulatedNode()
    try:
        yield node.__enter__()
    finally:
        del request.node.stash[_NODE]
        node._close()


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Runs after a test that passed. So a leak is the test's failure, and its fixtures and patches still stand."""
    __tracebackhide__ = True
    if (node := item.stash.get(_NODE, None)) and (leaks := node._leaks()):
        pytest.fail(leaks, pytrace=False)
