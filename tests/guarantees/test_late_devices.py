"""A running pod keeps a device that the driver finds only after the agent has started without a record of the pod."""

import shutil

import pytest

from tests.boards import NAME, ONE, RESOURCE, Boards, board, free, request


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
@pytest.mark.parametrize("found_at_start", [[], ["b0"]])
async def test_holder_is_adopted_before_its_late_device_is_offered(node, api, found_at_start):
    boards = Boards()
    await node.start_agent(boards.entry())
    if api == "dra":
        pod = await node.run_pod(claims=[node.claim(request(count=2))])
    else:
        pod = await node.run_pod(limits={RESOURCE: 2})
    await node.stop_agent()
    # Another plugin served the pod, so only the kubelet knows of it.
    for folder in (NAME, "_devlet"):
        shutil.rmtree(node.path(f"/var/lib/kubelet/plugins/{folder}"))
    shutil.rmtree(node.path("/var/run/cdi"), ignore_errors=True)
    boards.devices = [board(id) for id in found_at_start]
    await node.start_agent(boards.entry())

    boards.become(board("b0"), board("b1"), board("b2"))

    await node.until(lambda: "b2" in free(node) and "b2" in node.healthy(RESOURCE))
    assert {device.id for each in boards.driver.allocations for device in each.devices} == {"b0", "b1"}
    assert free(node) == {"b2"}
    assert "HAS_b2" in (await node.run_pod(limits=ONE)).main.env

    await node.delete_pod(pod)
    await node.until(lambda: free(node) == {"b0", "b1"})
    assert sorted(device.id for each in boards.allocations("release") for device in each.devices) == ["b0", "b1"]
