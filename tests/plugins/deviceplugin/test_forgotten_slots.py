"""A kubelet can take a live pod's slots for free ones. tests/node/test_forgotten_slots.py makes a real one do it."""

from unittest import mock

import pytest

from devlet.kubelet import methods
from devlet.kubelet.proto import deviceplugin_pb2 as wire
from devlet.kubelet.server import RpcError
from devlet.sim import Container, PodFailure
from devlet.sim.kubelet.device_manager import DeviceManager
from tests.boards import ONE, RESOURCE, SHORT_DEADLINE, Boards, board


async def preferred(node, available, count):
    question = wire.ContainerPreferredAllocationRequest(available_deviceIDs=available, allocation_size=count)
    request = wire.PreferredAllocationRequest(container_requests=[question])
    return (await node.device_plugins.call(RESOURCE, methods.GET_PREFERRED, request)).container_responses[0].deviceIDs


async def test_live_pods_slot_is_preferred_last_whatever_the_driver_advises(node):
    await node.start_agent(Boards(traits={"prefer": lambda *_: ["b1", "b0"]}).entry())
    await node.run_pod(limits=ONE)
    assert await preferred(node, ["b0", "b1"], 1) == ["b0"]
    assert await preferred(node, ["b0", "b1"], 2) == ["b0", "b1"]


async def test_slot_of_a_pod_that_has_yet_to_start_goes_to_no_other(node):
    boards = Boards([board("b0")])
    await node.start_agent(boards.entry())
    pod = node.create_pod("first", limits=ONE)
    await node.kubelet._admit(pod)
    node.kubelet.pods.append(node.create_pod("second"))

    request = wire.AllocateRequest(container_requests=[wire.ContainerAllocateRequest(devices_ids=["b0"])])
    with pytest.raises(RpcError, match=r"b0.*default/first"):
        await node.device_plugins.call(RESOURCE, methods.ALLOCATE, request, SHORT_DEADLINE)

    assert (await node.sync_pod(pod)).phase == "Running"
    assert boards.history() == ["prepare b0"]


async def test_init_container_that_has_yet_to_start_does_not_join_the_slots_next_holder(node):
    """Its slots are in no list, so it looks like a pod that was refused."""
    await node.start_agent(Boards([board("b0")]).entry())
    first = node.create_pod("first", init_containers=[Container("init", limits=ONE)])
    await node.kubelet._admit(first)
    with mock.patch.object(DeviceManager, "_choose", return_value=["b0"]):
        second = await node.run_pod(limits=ONE)

    with pytest.raises(PodFailure, match=".*".join(sorted([first.uid, second.uid]))):
        await node.sync_pod(first)

    await node.delete_pod(first)
    await node.restart_container(second)
    assert second.phase == "Running"
