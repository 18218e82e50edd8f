"""Listing pod resources can upset another plugin's Allocate, so the agent lists only when a decision waits on it."""

from unittest import mock

import pytest

from devlet.plugins.deviceplugin.allocator import Allocator
from devlet.sim import Container
from tests.boards import ONE, Boards, board
from tests.guarantees.test_release import agent_has_looked, shapes


@shapes
async def test_nothing_is_listed_from_a_pods_admission_to_its_release(node, shape):
    boards = Boards([board("b0")])
    await node.start_agent(boards.entry())
    pod = await node.run_pod(**shape)
    assert node.pod_resources.calls == 1  # inside Allocate, when no other plugin's can be in flight

    await node.delete_pod(await node.run_pod(containers=[Container("main")]))
    await node.stop_agent()
    await node.start_agent(boards.entry())
    await agent_has_looked(node)
    await node.finish_pod(pod)

    await node.until(lambda: boards.history() == ["prepare b0", "release b0"])
    assert node.pod_resources.calls == 1


async def test_pod_that_keeps_its_cgroup_while_a_volume_will_not_unmount_is_released(node):
    boards = Boards([board("b0")])
    await node.start_agent(boards.entry())
    pod = await node.run_pod(limits=ONE)

    with mock.patch.object(node.machine, "remove_pod_cgroup"):
        await node.finish_pod(pod)

    await node.until(lambda: boards.history() == ["prepare b0", "release b0"])


@pytest.fixture
def namespaces(monkeypatch):
    """What `namespace_of` says at each PreStartContainer."""
    seen, pre_start = [], Allocator.pre_start

    async def asking(self, resource, slots, deadline):
        [record] = self._holders.holding(resource, slots)
        seen.append(await self._holders.namespace_of(record))
        await pre_start(self, resource, slots, deadline)

    monkeypatch.setattr(Allocator, "pre_start", asking)
    return seen


@shapes
async def test_namespace_of_a_holder_is_known_before_its_first_container(node, namespaces, shape):
    await node.start_agent(Boards([board("b0")]).entry())
    await node.run_pod(namespace="other", containers=[Container("main")])
    await node.run_pod(namespace="shop", **shape)
    # The kubelet's list leaves out init containers, and the agent does not guess.
    assert namespaces == [None if "init_containers" in shape else "shop"]
