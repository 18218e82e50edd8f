"""A second agent can start while the first runs."""

import asyncio
from dataclasses import replace

import pytest

from devlet.sim import SHORT_TIMING, PodFailure
from tests.boards import NAME, ONE, RESOURCE, Boards, board, raising, request, run_by

PATIENT = replace(SHORT_TIMING, drain=60)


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


def bridges(node):
    return list(node.device_plugins.folder.glob("*-bridge.sock"))


@pytest.mark.parametrize("version", ["1.31.4", "1.34.3", "1.37.0"])
async def test_pod_with_a_limit_waits_while_neither_agent_serves(make_node, gate, version):
    node, boards = await make_node(version), Boards()
    first = await node.start_agent(boards.entry(), timing=PATIENT)
    second = await node.start_agent(boards.entry())
    boards.on_discover = gate.wait

    stopping = asyncio.create_task(first.stop())
    await node.until(lambda: second.agent.supervisors[0].runtime)
    starting = asyncio.create_task(node.run_pod(limits=ONE))
    await node.until(node.kubelet.device_manager.admission_lock.locked)
    gate.set()

    assert (await starting).phase == "Running"
    await stopping
    assert (boards.history(), bridges(node)) == (["prepare b1"], [])
    await second.stop()
    await node.until(lambda: not node.healthy(RESOURCE))


@pytest.mark.parametrize("version", ["1.34.3", "1.37.0"])
@pytest.mark.parametrize("cause", ["discover fails", "resource is gone"])
async def test_devices_turn_unhealthy_if_the_successor_does_not_serve_them(make_node, version, cause):
    node, later = await make_node(version), Boards([board("b0", resource="other")])
    if cause == "discover fails":
        later.on_discover = lambda: raising(OSError("the bus is busy"))(None)
    timing = replace(SHORT_TIMING, drain=0.2) if cause == "discover fails" else PATIENT
    first = await node.start_agent(Boards().entry(), timing=timing)
    await node.start_agent(later.entry())

    await asyncio.wait_for(first.stop(), 30)

    await node.until(lambda: not node.healthy(RESOURCE))
    assert bridges(node) == []


async def test_agent_with_no_successor_for_limits_registers_no_bridge(node, boards):
    first = await node.start_agent(boards.entry())
    await (await node.start_agent(boards.entry())).stop()
    await node.start_agent(boards.entry(), api="dra")
    await first.stop()
    assert len(node.device_plugins.registrations) == 1


async def test_agent_whose_hook_hangs_exits_and_leaves_no_device_on_offer(node, boards, gate):
    boards.on_release = lambda allocation: gate.wait() and None
    first = await node.start_agent(boards.entry(), timing=replace(SHORT_TIMING, drain=0.2))
    await node.start_agent(boards.entry())
    await node.delete_pod(await node.run_pod(limits=ONE))
    await node.until(lambda: boards.allocations("release"))

    await first.stop()

    with pytest.raises(PodFailure, match="no healthy devices"):
        await node.run_pod(limits=ONE)
    gate.set()
    await node.until(lambda: node.healthy(RESOURCE) == ["b0"])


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
