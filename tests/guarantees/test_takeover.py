"""A second agent can start while the first runs."""

import asyncio

import pytest

from tests.boards import NAME, ONE, RESOURCE, Boards, request, run_by


def sockets(node):
    return {path for path in node.path("/var/lib/kubelet").rglob("*") if path.is_socket()}


@pytest.mark.parametrize("version", ["1.31.4", "1.32.3", "1.34.3", "1.37.0"])
async def test_successor_takes_over_holders_and_capacity_and_keeps_its_sockets(make_node, version):
    node, boards = await make_node(version), Boards()
    first = await node.start_agent(boards.entry())
    pod = await run_by(node, "dra")
    before = sockets(node)

    second = await node.start_agent(boards.entry())
    assert before <= sockets(node)
    its_own = sockets(node) - before
    assert bool(its_own) == (version >= "1.33")
    await first.stop()
    await node.until(lambda: second.agent.supervisors[0].runtime)
    await node.settled(second)

    await node.until(lambda: node.healthy(RESOURCE) == ["b1"])
    assert its_own <= sockets(node)
    await node.run_pod(limits=ONE)
    await node.delete_pod(pod)
    assert boards.history() == ["prepare b0", "prepare b1", "release b0"]


async def test_call_that_reaches_the_successor_early_is_held_until_it_owns_the_driver(node, boards):
    first = await node.start_agent(boards.entry())
    endpoint = node.watcher.plugin(NAME).endpoint
    await node.start_agent(boards.entry())
    await node.until(lambda: node.watcher.plugin(NAME).endpoint != endpoint)
    claim = node.allocate(node.claim(request()))
    node.dra.deadline = 5.5
    assert "another agent" in (await node.dra.prepare(NAME, claim))[claim.uid].error

    node.dra.deadline = 45
    pod, _ = await asyncio.gather(node.run_pod(claims=[claim]), first.stop())

    assert (pod.phase, boards.history()) == ("Running", ["prepare b0"])


async def test_successor_runs_no_hook_while_a_thread_of_the_first_is_still_at_work(node, boards, gate):
    boards.on_prepare = lambda allocation: gate.wait() and None
    first = await node.start_agent(boards.entry())
    starting = asyncio.create_task(run_by(node, "dra"))
    await node.until(lambda: boards.calls)
    await first.stop()
    await asyncio.gather(starting, return_exceptions=True)

    second = await node.start_agent(boards.entry())
    assert second.agent.supervisors[0].runtime is None

    gate.set()
    await node.until(lambda: second.agent.supervisors[0].runtime)
