from dataclasses import replace

import pytest

from devlet.sim import SHORT_TIMING
from tests.agent.per_driver.recovery.sticks import discoveries, events, problems, runtime_of, status_of
from tests.boards import APIS, Boards, board, request, run_by


def deletions(node):
    return [call.name for call in node.api.writes("pods")]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("left", [[], [board("b0", fault="too hot")]], ids=["missing", "faulty"])
async def test_holder_of_a_lasting_fault_is_evicted_once_with_no_gate(node, api, left):
    boards = Boards([board("b0")])
    await node.start_agent(boards.entry(evictAfterSeconds=0.05))
    pod = await run_by(node, api, name="holder")
    boards.become(board("b0"), board("b1"))
    await discoveries(node, 1)
    await run_by(node, "dra", "b1")

    boards.become(*left, board("b1"))
    await node.until(lambda: node.evicted(pod) and events(node, "DeviceEviction") == ["holder"])
    await discoveries(node)
    assert deletions(node) == ["holder"]


async def test_with_taints_kubernetes_evicts_the_claims_and_the_agent_only_the_limits(make_node):
    node = await make_node("1.36.0")
    boards = Boards([board("b0", shares=3)])
    await node.start_agent(boards.entry(evictAfterSeconds=0))
    plain = await run_by(node, "dra")
    tolerant = await node.run_pod(claims=[node.claim(request(tolerations=[{"operator": "Exists"}]))])
    limit = await run_by(node, "device-plugin", name="limit")

    boards.become()
    await node.until(lambda: node.evicted(plain) and node.evicted(limit))
    await discoveries(node)
    assert (deletions(node), node.evicted(tolerant)) == (["limit"], False)


@pytest.mark.parametrize(("version", "api"), [("1.34.3", "device-plugin"), ("1.34.3", "dra"), ("1.36.0", "dra")])
async def test_fault_that_discover_cannot_confirm_evicts_nobody(make_node, version, api):
    node = await make_node(version)
    boards = Boards([board("b0")])
    await node.start_agent(boards.entry(evictAfterSeconds=0))
    pod = await run_by(node, api)

    def broken():
        raise OSError("the bus is down")

    boards.on_discover = lambda: boards.devices or setattr(boards, "on_discover", broken)
    boards.become()
    await node.until(lambda: runtime_of(node).inventory.error)
    await discoveries(node, 10)
    assert (status_of(node)["state"], node.evicted(pod)) == ("faulty", False)

    boards.on_discover = lambda: None
    boards.become()
    await node.until(lambda: node.evicted(pod))


@pytest.mark.parametrize(("version", "api"), [("1.34.3", "device-plugin"), ("1.36.0", "dra")])
async def test_driver_that_finds_nothing_at_first_has_time_to_find_its_devices(make_node, version, api):
    node = await make_node(version)
    boards = Boards([board("b0")])
    await node.start_agent(boards.entry(evictAfterSeconds=0))
    pod = await run_by(node, api)
    await node.stop_agent()

    boards.devices = []
    await node.start_agent(boards.entry(evictAfterSeconds=0), timing=replace(SHORT_TIMING, evict_after_start=3600))
    await discoveries(node, 10)
    assert not node.evicted(pod)

    await node.stop_agent()
    await node.start_agent(boards.entry(evictAfterSeconds=0))
    await node.until(lambda: node.evicted(pod))


@pytest.mark.parametrize("version", ["1.34.3", "1.36.0"])
async def test_quarantine_and_a_resource_that_left_the_config_evict_nobody(make_node, version):
    node = await make_node(version)
    boards = Boards([board("b0"), board("b1", resource="old")], traits={"fixed_resources": ["board", "old"]})
    await node.start_agent(boards.entry(evictAfterSeconds=0))
    pods = [await run_by(node, "device-plugin"), await run_by(node, "dra", "b1")]
    await node.stop_agent()

    boards.devices, boards.traits = [board("b0")], {"fixed_resources": ["board"]}
    await node.start_agent(boards.entry(evictAfterSeconds=0), timing=replace(SHORT_TIMING, evict_after_start=0))
    boards.driver.quarantine("b0", "it may be dirty")
    await discoveries(node, 10)
    assert [status_of(node, id)["state"] for id in ("b0", "b1")] == ["out-of-service", "faulty"]
    assert not any(map(node.evicted, pods))


async def test_refusal_shows_in_status_and_is_tried_again(node):
    boards = Boards([board("b0")])
    await node.start_agent(boards.entry(evictAfterSeconds=0))
    pod = await run_by(node, "device-plugin")
    node.api.forbid("delete", "pods")
    boards.become()
    await node.until(lambda: len(deletions(node)) > 1)
    assert ["'delete' on pods" in each for each in await problems(node)] == [True]
    node.api.allow("delete", "pods")
    await node.until(lambda: events(node, "DeviceEviction"))
    assert (node.evicted(pod), await problems(node)) == (True, [])


async def test_later_pod_of_the_same_name_is_not_evicted(node):
    boards = Boards([board("b0")])
    await node.start_agent(boards.entry(evictAfterSeconds=0))
    old = await run_by(node, "device-plugin", name="db-0")
    await node.until(lambda: status_of(node)["holders"][0]["pod"])
    node.force_delete_pod(old)
    new = node.create_pod("db-0")
    boards.become()
    await node.until(lambda: deletions(node))
    assert not node.evicted(new)
