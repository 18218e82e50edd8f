"""The public clients, against plugins that are not the agent."""

import asyncio
import contextlib

import pytest

from devlet import Claim
from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto import deviceplugin_pb2 as dp
from devlet.kubelet.proto import dra_pb2, drahealth_pb2, podresources_pb2, registration_pb2
from devlet.kubelet.server import Server, streaming, unary
from devlet.sim import PodFailure, until
from devlet.testing.clients import KubeletClients, RpcError

NAME, RESOURCE = "a.example.com", "a.example.com/b"
KUBELET = "var/lib/kubelet"


def always(reply):
    async def answer(*_):
        return reply

    return answer


def once(reply):
    async def send(_):
        yield reply
        await asyncio.Future()

    return send


def dra_plugin(root, versions, socket="a.sock", health="HEALTHY"):
    """It answers with the version that was called, and never answers an unprepare."""
    device = {"device": {"pool_name": "p", "device_name": "d"}, "health": health}
    report = drahealth_pb2.NodeWatchResourcesResponse(devices=[device])
    info = registration_pb2.PluginInfo(type="DRAPlugin", name=NAME, supported_versions=versions)
    routes = [
        unary(methods.GET_INFO, always(info)),
        unary(methods.NOTIFY_REGISTRATION, always(registration_pb2.RegistrationStatusResponse())),
        streaming(methods.WATCH_RESOURCES["v1alpha1.DRAResourceHealth"], once(report)),
    ]
    for version in versions:
        answer = dra_pb2.NodePrepareResourceResponse(devices=[dra_pb2.Device(device_name=version)])
        reply = dra_pb2.NodePrepareResourcesResponse(claims={"u": answer})
        routes.append(unary(methods.PREPARE[version], always(reply)))
        routes.append(unary(methods.UNPREPARE[version], lambda *_: asyncio.Future()))
    return Server(root / KUBELET / "plugins_registry" / socket, routes)


@pytest.mark.parametrize(
    ("release", "called"), [("1.31.4", "1.0.0"), ("1.33.4", "v1beta1.DRAPlugin"), ("1.34.3", "v1.DRAPlugin")]
)
async def test_release_picks_the_version_and_calls_are_timed(tmp_path, release, called):
    async with KubeletClients(tmp_path, release) as kubelet, dra_plugin(tmp_path, list(methods.PREPARE)):
        await kubelet.dra.wait_for(NAME)
        answer = (await kubelet.dra.prepare(NAME, Claim("default", "c", "u")))["u"]
        assert (kubelet.dra.drivers, answer.devices[0].name, answer.error) == ({NAME: called}, called, "")
    [call] = kubelet.calls
    assert (call.driver, call.method, call.code) == (NAME, "NodePrepareResources", "OK")
    assert call.seconds > 0


async def test_refused_plugin_and_unanswered_call(tmp_path):
    async with KubeletClients(tmp_path, call_seconds=0.02) as kubelet:
        async with dra_plugin(tmp_path, ["1.0.0"]):
            await until(lambda: kubelet.dra.refusals)
            with pytest.raises(TimeoutError, match=rf"{NAME}.*1\.0\.0"):
                await kubelet.dra.wait_for(NAME, 0)
        async with dra_plugin(tmp_path, ["v1.DRAPlugin"], "b.sock"):
            await kubelet.dra.wait_for(NAME)
            with pytest.raises(RpcError):
                await kubelet.dra.unprepare(NAME, Claim("default", "c", "u"))
    assert [(call.method, call.code) for call in kubelet.calls] == [("NodeUnprepareResources", "DEADLINE_EXCEEDED")]


async def test_health_stream_is_opened_replaced_and_cancelled(tmp_path):
    async with contextlib.AsyncExitStack() as plugins, KubeletClients(tmp_path, gates=True) as kubelet:
        for socket, health in [("a.sock", "Healthy"), ("b.sock", "Unhealthy")]:
            plugin = await plugins.enter_async_context(dra_plugin(tmp_path, ["v1.DRAPlugin"], socket, health.upper()))
            await until(lambda health=health: kubelet.dra.health(NAME, "p", "d") == health)
            plugin.unlink()
            await until(lambda: kubelet.dra.health(NAME, "p", "d") == "Unknown")
    assert [(call.method, call.code) for call in kubelet.calls] == [("NodeWatchResources", "CANCELLED")] * 2


async def test_device_plugin_serves_a_pod_that_pod_resources_lists(tmp_path):
    folder = tmp_path / KUBELET / "device-plugins"
    given = {"envs": {"A": "1"}, "devices": [{"host_path": "/h", "container_path": "/c", "permissions": "r"}]}
    routes = [
        unary(methods.GET_OPTIONS, always(dp.DevicePluginOptions(pre_start_required=True))),
        streaming(methods.LIST_AND_WATCH, once(dp.ListAndWatchResponse(devices=[{"ID": "x", "health": "Healthy"}]))),
        unary(methods.ALLOCATE, always(dp.AllocateResponse(container_responses=[given]))),
        unary(methods.PRE_START, always(dp.PreStartContainerResponse())),
    ]
    async with KubeletClients(tmp_path) as kubelet, Server(folder / "b.sock", routes):
        with pytest.raises(ValueError, match=r"device-plugins/kubelet\.sock"):
            await KubeletClients(tmp_path).__aenter__()
        with Client(folder / "kubelet.sock") as client:
            request = dp.RegisterRequest(version="v1beta1", endpoint="b.sock", resource_name=RESOURCE)
            await client.call(methods.REGISTER, request, 20)
        plugins = kubelet.device_plugins
        await plugins.wait_for(RESOURCE)
        assert plugins.devices == {RESOURCE: {"x": "Healthy"}}

        answer = (await plugins.admit("one", {RESOURCE: 1}))[RESOURCE]
        assert (answer.ids, answer.env, answer.device_nodes) == (("x",), {"A": "1"}, (("/h", "/c", "r"),))
        assert [call.method for call in kubelet.calls] == ["Allocate", "PreStartContainer"]
        with pytest.raises(PodFailure, match="Available: 0"):
            await plugins.admit("two", {RESOURCE: 1})
        with Client(tmp_path / KUBELET / "pod-resources/kubelet.sock") as client:
            [pod] = (await client.call(methods.LIST_PODS, podresources_pb2.ListPodResourcesRequest(), 20)).pod_resources
        assert (pod.name, pod.containers[0].devices[0].device_ids) == ("one", ["x"])
        plugins.remove("one")
        assert (await plugins.admit("two", {RESOURCE: 1}))[RESOURCE] == await plugins.allocate(RESOURCE, ["x"])
