"""The kubelet dials DRA sockets by their whole paths, which have at most 107 bytes."""

import pytest

from devlet.config import entry_for
from devlet.kubelet import sockets
from tests.plugins.dra.test_registration import Gpu, serves_a_claim

# With a longer root, the kubelet cannot make the temporary name of its own pod-resources socket.
LONGEST = sockets.PATH_LIMIT - len("/pod-resources/4294967295")


def folder(length):
    return "/srv/".ljust(length, "k")


@pytest.mark.parametrize("version", ["1.32.3", "1.34.3"])
@pytest.mark.parametrize("length", [63, LONGEST])
async def test_two_drivers_are_served_under_a_long_kubelet_folder(make_node, version, length):
    node = await make_node(version, kubelet_dir=folder(length))
    names = ["a.example.com", "b.example.com"]
    await node.start_agent(*(entry_for(Gpu, name=name) for name in names))
    assert [await serves_a_claim(node, name) for name in names] == [True, True]


async def test_agent_that_cannot_serve_dra_is_not_ready_and_still_serves_limits(make_node):
    node = await make_node(kubelet_dir=folder(LONGEST + 1))
    agent = (await node.start_agent(Gpu, wait=False)).agent
    await node.until(lambda: node.healthy(f"{Gpu.name}/gpu"))
    assert (await node.run_pod(limits={f"{Gpu.name}/gpu": 1})).main.env == {"GPU": "0"}
    await node.until(lambda: [folder(LONGEST + 1) in problem for problem in agent.unready()] == [True])
