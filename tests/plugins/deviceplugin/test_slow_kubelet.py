"""A restarted kubelet answers, and lists no pods, for as long as it waits for the runtime or the API server."""

import asyncio

import pytest

from devlet.sim import SHORT_TIMING
from tests.boards import ONE, Boards, board


@pytest.fixture
def boards():
    return Boards([board("b0")])


async def restart_slowly(node, boards):
    """Return once the agent has looked at the empty list a few times, with every grace period over."""
    await node.restart_kubelet(blank_seconds=3600)
    clock = asyncio.get_running_loop().time
    patience = clock() + max(SHORT_TIMING.kubelet_settle, SHORT_TIMING.start_grace)
    await node.until(lambda: clock() > patience)
    calls = node.pod_resources.calls
    await node.until(lambda: node.pod_resources.calls > calls + 1 or boards.allocations("release"))


async def test_device_stays_with_a_container_that_is_between_two_runs(node, boards):
    await node.start_agent(boards.entry())
    pod = await node.run_pod(limits=ONE, token_volume=False)
    node.exit_container(pod)

    await restart_slowly(node, boards)

    assert boards.history() == ["prepare b0"]
    node.pod_resources.blank_for(0)
    await node.finish_pod(pod)
    await node.until(lambda: boards.history() == ["prepare b0", "release b0"])


@pytest.mark.parametrize("token", [True, False])
async def test_device_stays_with_a_pod_that_has_not_started(node, boards, token):
    await node.start_agent(boards.entry())
    pod = node.create_pod(limits=ONE, token_volume=token)
    await node.kubelet._admit(pod)
    node.machine.create_pod_cgroup(pod)
    node.machine.mount_volumes(pod)
    node.machine.create_sandbox(pod)

    await restart_slowly(node, boards)

    assert boards.history() == ["prepare b0"]
