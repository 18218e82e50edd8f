"""Bare plugins, so that the simulator's rules are tested without the agent."""

import asyncio
import contextlib
import json

import pytest

from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto import deviceplugin_pb2 as dp
from devlet.kubelet.proto import dra_pb2 as dra
from devlet.kubelet.proto import registration_pb2 as registration
from devlet.kubelet.server import Server, streaming, unary


class DevicePlugin:
    """Offers a, b and c as example.com/thing."""

    def __init__(self):
        self.allocated, self.pre_started, self.questions, self.advice = [], [], [], []
        self.answering, self.leaving = asyncio.Event(), asyncio.Event()
        self.answering.set()
        self.routes = [
            unary(methods.GET_OPTIONS, self.options),
            streaming(methods.LIST_AND_WATCH, self.watch),
            unary(methods.GET_PREFERRED, self.prefer),
            unary(methods.ALLOCATE, self.allocate),
            unary(methods.PRE_START, self.pre_start),
        ]

    async def options(self, *_):
        return dp.DevicePluginOptions(pre_start_required=True, get_preferred_allocation_available=True)

    async def watch(self, _):
        yield dp.ListAndWatchResponse(devices=[dp.Device(ID=name, health="Healthy") for name in "abc"])
        await self.leaving.wait()

    async def prefer(self, request, _):
        self.questions += request.container_requests
        return dp.PreferredAllocationResponse(container_responses=[{"deviceIDs": self.advice}])

    async def allocate(self, request, _):
        [container] = request.container_requests
        self.allocated.append(list(container.devices_ids))
        await self.answering.wait()
        return dp.AllocateResponse(container_responses=[{"envs": {"ANSWER": str(len(self.allocated))}}])

    async def pre_start(self, request, _):
        self.pre_started.append(list(request.devices_ids))
        return dp.PreStartContainerResponse()


class DraPlugin:
    """Gives each result of a claim one CDI device, which sets a variable named after its request."""

    def __init__(self, node, endpoint, versions):
        self.node, self.endpoint, self.versions = node, endpoint, versions
        self.calls, self.statuses, self.error = [], [], ""
        self.routes = [unary(methods.GET_INFO, self.info), unary(methods.NOTIFY_REGISTRATION, self.notify)]
        self.routes += [unary(method, self.prepare) for method in methods.PREPARE.values()]
        self.routes += [unary(method, self.unprepare) for method in methods.UNPREPARE.values()]

    async def info(self, *_):
        return registration.PluginInfo(
            type="DRAPlugin", name="example.com", endpoint=self.endpoint, supported_versions=self.versions
        )

    async def notify(self, status, _):
        self.statuses.append(status)
        return registration.RegistrationStatusResponse()

    async def prepare(self, request, _):
        self.calls.append("prepare")
        self.state_at_prepare = self.node.path("/var/lib/kubelet/dra_manager_state").read_text()
        reply = dra.NodePrepareResourcesResponse()
        for claim in request.claims:
            reply.claims[claim.uid].error = self.error
            allocation = self.node.api.claims[claim.namespace, claim.name]["status"]["allocation"]
            for result in allocation["devices"]["results"]:
                device = {"name": result["device"], "containerEdits": {"env": [f"{result['request']}=1"]}}
                spec = {"cdiVersion": "0.3.0", "kind": "example.com/thing", "devices": [device]}
                self.node.machine.write(f"/var/run/cdi/{result['device']}.json", json.dumps(spec))
                reply.claims[claim.uid].devices.add(
                    request_names=[result["request"]], cdi_device_ids=[f"example.com/thing={result['device']}"]
                )
        return reply

    async def unprepare(self, request, _):
        self.calls.append("unprepare")
        answer = dra.NodeUnprepareResourceResponse(error=self.error)
        return dra.NodeUnprepareResourcesResponse(claims={claim.uid: answer for claim in request.claims})


@pytest.fixture
async def servers(make_node):
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def device_plugin(servers):
    async def start(node, socket="thing.sock"):
        plugin, folder = DevicePlugin(), node.device_plugins.folder
        await servers.enter_async_context(Server(folder / socket, plugin.routes))
        with Client(folder / "kubelet.sock") as kubelet:
            request = dp.RegisterRequest(version="v1beta1", endpoint=socket, resource_name="example.com/thing")
            await kubelet.call(methods.REGISTER, request, 5)
        await node.until(node.device_plugins.caught_up)
        return plugin

    return start


@pytest.fixture
def dra_plugin(servers):
    async def start(node, socket="thing.sock", versions=tuple(methods.PREPARE)):
        plugin = DraPlugin(node, f"/var/lib/kubelet/plugins_registry/{socket}", versions)
        plugin.server = await servers.enter_async_context(Server(node.path(plugin.endpoint), plugin.routes))
        await node.until(lambda: plugin.statuses)
        return plugin

    return start
