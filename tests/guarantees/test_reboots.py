"""A finished prepare is not run again in the same boot, and is after a reboot."""

import pytest

import devlet
from devlet.sim import PodFailure
from tests.boards import APIS, NAME, ONE, RESOURCE, board, ids, request, run_by


@pytest.mark.parametrize("api", APIS)
async def test_prepare_runs_again_after_a_reboot_and_not_after_a_restart(node, boards, api):
    boards.on_prepare = lambda allocation: allocation.state.update(runs=allocation.state.get("runs", 0) + 1)
    await node.start_agent(boards.entry())
    pod = await run_by(node, api)

    await node.stop_agent()
    await node.start_agent(boards.entry())
    await node.dra.prepare(NAME, *pod.claims)
    await node.restart_container(pod)
    assert boards.history() == ["prepare b0"]

    await node.reboot()
    await node.start_agent(boards.entry())
    await node.sync_pod(pod)

    first, second = boards.allocations("prepare")
    assert (second.id, ids(second.exclusive), second.state) == (first.id, ["b0"], {"runs": 2})
    assert pod.main.env == {"HAS_b0": "1"}


async def test_holder_that_did_not_survive_a_reboot_makes_way_with_no_api_server(node, boards):
    await node.start_agent(boards.entry(), kubeconfig=None)
    pod = await node.run_pod(limits=ONE)
    await node.reboot()
    node.force_delete_pod(pod)

    await node.start_agent(boards.entry(), kubeconfig=None)
    await node.run_pod(limits=ONE)

    assert boards.history() == ["prepare b0", "release b0", "prepare b0"]
    assert node.api.calls == []


async def test_late_agent_lets_the_same_claims_pod_run_and_its_first_list_is_whole(node, boards):
    boards.devices = [board(f"b{n}") for n in range(3)]
    await node.start_agent(boards.entry())
    pod = await node.run_pod(claims=[node.claim(request())])
    await node.reboot()
    with pytest.raises(PodFailure, match="FailedPrepareDynamicResources"):
        await node.sync_pod(pod)
    node.device_plugins.lists.clear()

    await node.start_agent(boards.entry())

    assert (await node.sync_pod(pod)).phase == "Running"
    first = node.device_plugins.lists[RESOURCE][0].devices
    assert {device.ID: device.health for device in first} == {"b0": "Unhealthy", "b1": "Healthy", "b2": "Healthy"}


async def test_replayed_answer_follows_a_host_path_that_has_changed(node, boards):
    def at(path):
        node.machine.write(path, "")
        return devlet.Edits(device_nodes=[devlet.DeviceNode(path, "/dev/fpga")])

    boards.on_prepare = lambda allocation: at("/dev/vfio/7")
    await node.start_agent(boards.entry())
    pod = await node.run_pod(limits=ONE)

    await node.reboot()
    boards.on_prepare = lambda allocation: at("/dev/vfio/9")
    await node.start_agent(boards.entry())
    await node.sync_pod(pod)

    assert pod.main.device_nodes["/dev/fpga"].host_path == "/dev/vfio/9"


@pytest.mark.parametrize(
    ("edits", "changed"),
    [
        (lambda n: devlet.Edits(env={"GROUP": n}), "variable GROUP"),
        (lambda n: devlet.Edits(device_nodes=[f"/dev/vfio/{n}"]), "the path /dev/vfio/9"),
    ],
)
async def test_container_does_not_start_with_a_replayed_answer_that_is_no_longer_true(node, boards, edits, changed):
    for group in "79":
        node.machine.write(f"/dev/vfio/{group}", "")
    boards.on_prepare = lambda allocation: edits("7")
    await node.start_agent(boards.entry())
    pod = await node.run_pod(limits=ONE)

    await node.reboot()
    boards.on_prepare = lambda allocation: edits("9")
    await node.start_agent(boards.entry())

    with pytest.raises(PodFailure, match=changed):
        await node.sync_pod(pod)
