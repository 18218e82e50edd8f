import pytest

import devlet
from devlet.agent.per_driver.recovery.stale_nodes import FILE_NAME
from devlet.sim import Container
from tests.agent.per_driver.recovery.sticks import Sticks, discoveries, events, stale, status_of
from tests.boards import APIS, NAME, ONE, board, request, run_by


@pytest.mark.parametrize("api", APIS)
async def test_status_shows_the_container_with_the_dead_node_until_it_restarts(node, api):
    sticks = Sticks(node)
    await node.start_agent(sticks.entry())
    main = Container("main", claims=[node.claim(request())]) if api == "dra" else Container("main", ONE)
    pod = await node.run_pod("app", containers=[main, Container("proxy")])
    await discoveries(node, 1)
    assert (status_of(node)["state"], stale(node)) == ("held", [])

    sticks.unplug()
    await node.until(lambda: status_of(node)["state"] == "faulty")
    path = sticks.plug()
    await node.until(lambda: status_of(node)["state"] == "stale" and events(node, "DeviceStale") == ["app"])
    [entry] = status_of(node)["holders"][0]["stale"]
    assert entry == {"pod": "default/app", "podUid": pod.uid, "container": "main", "reason": status_of(node)["reason"]}
    assert pod.signals == []
    assert not [call for call in node.api.calls if call.resource == "pods"]

    await node.restart_container(pod)
    await node.until(lambda: status_of(node)["state"] == "held")
    assert pod.main.device_nodes["/dev/b0"].host_path == path

    await node.delete_pod(pod)
    await node.until(lambda: not node.path(f"/var/lib/kubelet/plugins/{NAME}/{FILE_NAME}").exists())


@pytest.mark.parametrize("api", APIS)
async def test_replug_while_no_agent_runs_is_noticed_and_stays_so_until_a_reboot(node, api):
    sticks = Sticks(node)
    await node.start_agent(sticks.entry())
    pod = await run_by(node, api)
    await discoveries(node, 1)
    await node.kill_agent()
    sticks.plug()
    for _ in range(2):
        await node.start_agent(sticks.entry())
        await node.until(lambda: stale(node) == ["main"])
        await node.stop_agent()

    await node.reboot()
    sticks.plug()
    await node.start_agent(sticks.entry())
    await node.sync_pod(pod)
    await discoveries(node)
    assert status_of(node)["state"] == "held"


async def test_container_is_not_stale_once_its_device_has_the_first_numbers_again(node):
    sticks = Sticks(node)
    await node.start_agent(sticks.entry())
    await run_by(node, "dra")
    sticks.plug()
    await node.until(lambda: stale(node))
    sticks.unplug()
    await node.until(lambda: status_of(node)["state"] == "faulty")
    assert stale(node) == []
    sticks.plug(path="/dev/ttyUSB0")
    await node.until(lambda: status_of(node)["state"] == "held")


async def test_device_is_stale_only_when_a_node_was_replaced(node):
    sticks = Sticks(node)
    await node.start_agent(sticks.entry())

    async def has(*minors):
        nodes = [devlet.DeviceNode("", f"/dev/card{n}", major=116, minor=n) for n in minors]
        sticks.become(board("b0", edits=devlet.Edits(device_nodes=nodes)))
        await discoveries(node)

    await has(1, 2)
    await run_by(node, "dra")
    for minors in [(1, 2, 3), (1,)]:
        await has(*minors)
        assert stale(node) == []
    await has(1, 4)
    await node.until(lambda: stale(node) == ["main"])


async def test_pod_whose_name_leaves_no_room_for_a_whole_container_id_is_found(node):
    sticks = Sticks(node)
    await node.start_agent(sticks.entry())
    await run_by(node, "dra", name="a" * 200)
    sticks.plug()
    await node.until(lambda: stale(node) == ["main"])


async def test_damaged_file_is_replaced(node):
    sticks = Sticks(node)
    node.machine.write(f"/var/lib/kubelet/plugins/{NAME}/{FILE_NAME}", '{"boot": 1')
    await node.start_agent(sticks.entry())
    await run_by(node, "dra")
    sticks.plug()
    await node.until(lambda: stale(node) == ["main"])
