"""The pytest plugin, which provides the fixture and the mark `devlet_node`.

pytest loads it through an entry point in every project that has devlet installed. It therefore imports the simulator
only when a test uses the fixture.
"""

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
    """Check for leaks after a test has passed.

    Doing so here, and not in the fixture's teardown, makes a leak a failure of the test. The test's other fixtures and
    patches are also still in place, which the driver's `release` may need.
    """
    __tracebackhide__ = True
    if (node := item.stash.get(_NODE, None)) and (leaks := node._find_leaks()):
        pytest.fail(leaks, pytrace=False)
