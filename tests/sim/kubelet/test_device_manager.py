import asyncio
import base64
import json

import pytest

from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto import deviceplugin_pb2 as dp
from devlet.kubelet.proto import podresources_pb2 as podresources
from devlet.kubelet.server import RpcError
from devlet.sim import Container, PodFailure

THING = "example.com/thing"


def checkpoint(node):
    return json.loads((node.device_plugins.folder / "kubelet_internal_checkpoint").read_text())["Data"]


async def listed(node):
    with Client(node.pod_resources.socket) as client:
        reply = await client.call(methods.LIST_PODS, podresources.ListPodResourcesRequest(), 5)
    return {
        pod.name: {each.name: [name for held in each.devices for name in held.device_ids] for each in pod.containers}
        for pod in reply.pod_resources
    }


async def get(node, pod):
    with Client(node.pod_resources.socket) as client:
        request = podresources.GetPodResourcesRequest(pod_name=pod.name, pod_namespace=pod.namespace)
        return (await client.call(methods.GET_POD, request, 5)).pod_resources


async def test_init_containers_devices_are_allocated_again_and_are_not_listed(node, device_plugin):
    plugin = await device_plugin(node)
    pod = await node.run_pod(
        "pod",
        init_containers=[Container("init", {THING: 2})],
        containers=[Container("first", {THING: 1}), Container("second", {THING: 2})],
    )
    assert plugin.allocated == plugin.pre_started == [["a", "b"], ["a"], ["b", "c"]]
    assert plugin.questions[-1].must_include_deviceIDs == ["b"]
    assert await listed(node) == {"pod": {"first": ["a"], "second": ["b", "c"]}}
    await node.restart_container(pod, "first")
    assert plugin.pre_started[3:] == [["a"]]  # the init container does not run again


async def test_advice_is_followed_only_where_it_is_possible(node, device_plugin):
    plugin = await device_plugin(node)
    plugin.advice = ["unknown", "c"]
    assert (await node.run_pod(limits={THING: 2})).main.device_ids == {THING: ["c", "a"]}
    with pytest.raises(PodFailure, match="Requested: 2, Available: 1") as failure:
        await node.run_pod(limits={THING: 2})
    assert (failure.value.reason, failure.value._pod.phase) == ("UnexpectedAdmissionError", "Failed")


async def test_first_answer_is_replayed_after_a_restart_and_a_reboot(node, device_plugin):
    first = await device_plugin(node)
    pod = await node.run_pod(limits={THING: 1})
    await node.restart_container(pod)
    await node.reboot()
    second = await device_plugin(node)
    await node.sync_pod(pod)
    assert pod.main.env == {"ANSWER": "1"}
    assert (first.allocated, len(first.pre_started)) == ([["a"]], 2)
    assert (second.allocated, len(second.pre_started)) == ([], 1)


async def test_pod_admitted_after_a_reboot_before_its_plugin_fails(node, device_plugin):
    await device_plugin(node)
    pod = await node.run_pod(limits={THING: 1})
    await node.reboot()
    with pytest.raises(PodFailure, match=f"UnexpectedAdmissionError.*unhealthy.*{THING}"):
        await node.sync_pod(pod)


async def test_checkpoint_names_the_pod_and_does_not_change_when_it_ends(node, device_plugin):
    await device_plugin(node)
    pod = await node.run_pod(limits={THING: 1})
    await node.delete_pod(pod)
    [entry] = checkpoint(node)["PodDeviceEntries"]
    assert dp.ContainerAllocateResponse.FromString(base64.b64decode(entry.pop("AllocResp"))).envs == {"ANSWER": "1"}
    assert entry == {"PodUID": pod.uid, "ContainerName": "main", "ResourceName": THING, "DeviceIDs": {"-1": ["a"]}}
    successor = await node.run_pod(limits={THING: 1})
    assert [entry["PodUID"] for entry in checkpoint(node)["PodDeviceEntries"]] == [successor.uid]


async def test_allocate_holds_up_other_admissions_and_the_removal_of_pod_folders(node, device_plugin):
    plugin = await device_plugin(node)
    old = await node.run_pod("old", limits={THING: 1})
    plugin.answering.clear()
    async with asyncio.TaskGroup() as group:
        group.create_task(node.run_pod("new", limits={THING: 1}))
        group.create_task(node.run_pod("behind"))
        await node.until(lambda: len(plugin.allocated) == 2)
        group.create_task(node.delete_pod(old))
        await node.until(lambda: old.deleted)
        assert await listed(node) == {"new": {"main": []}}
        assert node.path(f"/var/lib/kubelet/pods/{old.uid}").exists()
        plugin.answering.set()
    assert not node.path(f"/var/lib/kubelet/pods/{old.uid}").exists()


async def test_finished_pod_leaves_the_list_and_loses_its_token_but_get_finds_it(node):
    pod = await node.run_pod()
    volumes = node.path(f"/var/lib/kubelet/pods/{pod.uid}/volumes/kubernetes.io~projected")
    assert list(volumes.iterdir())
    await node.finish_pod(pod)
    assert not list(volumes.iterdir())
    assert await listed(node) == {}
    assert (await get(node, pod)).name == pod.name


async def test_force_deleted_pod_runs_on_while_its_device_is_given_out_again(node, device_plugin):
    await device_plugin(node)
    pod = await node.run_pod(limits={THING: 3})
    node.force_delete_pod(pod)
    assert await listed(node) == {}
    with pytest.raises(RpcError, match=pod.name):
        await get(node, pod)
    await node.run_pod(limits={THING: 3})
    process = node.path(f"/proc/{pod.pids['main']}")
    assert f"pod{pod.uid}" in (process / "cgroup").read_text()
    await node.delete_pod(pod)
    assert not process.exists()


async def test_restarted_kubelet_lists_no_pods_at_first(node):
    await node.run_pod("pod")
    await node.restart_kubelet(blank_seconds=3600)
    assert await listed(node) == {}
    node.pod_resources.blank_for(0)
    assert await listed(node) == {"pod": {"main": []}}


@pytest.mark.parametrize(("version", "healthy"), [("1.36.3", []), ("1.37.0", ["a", "b", "c"])])
async def test_old_streams_end_disconnects_its_successor_up_to_1_36(make_node, device_plugin, version, healthy):
    node = await make_node(version)
    old = await device_plugin(node, "old.sock")
    await device_plugin(node, "new.sock")
    old.leaving.set()
    await node.until(lambda: "old.sock" not in [each.socket_name for each in node.device_plugins.endpoints])
    assert node.healthy(THING) == healthy
    assert len(node.device_plugins.devices[THING]) == 3


async def test_streams_end_goes_unnoticed_after_a_failed_registration(node, device_plugin):
    plugin = await device_plugin(node, "old.sock")
    request = dp.RegisterRequest(version="v1beta1", endpoint="absent.sock", resource_name=THING)
    with Client(node.device_plugins.folder / "kubelet.sock") as kubelet, pytest.raises(RpcError):
        await kubelet.call(methods.REGISTER, request, 5)
    plugin.leaving.set()
    await node.until(lambda: not node.device_plugins.endpoint(THING).streaming)
    assert node.healthy(THING) == ["a", "b", "c"]


async def test_registration_fails_if_the_plugin_is_not_serving_yet(node):
    request = dp.RegisterRequest(version="v1beta1", endpoint="absent.sock", resource_name=THING)
    with Client(node.device_plugins.folder / "kubelet.sock") as kubelet, pytest.raises(RpcError, match="absent"):
        await kubelet.call(methods.REGISTER, request, 5)
