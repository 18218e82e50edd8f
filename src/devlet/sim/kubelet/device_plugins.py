"""The simulated kubelet's connections to device plugins: registration, and each plugin's list of devices.

A plugin calls Register on kubelet.sock. The kubelet dials back before it answers, and then follows ListAndWatch. When
that stream ends, the kubelet marks the devices unhealthy and never dials again, so the plugin has to register anew.
A starting kubelet deletes the plugins' sockets. The real code is in pkg/kubelet/cm/devicemanager/plugin/v1beta1.
"""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from devlet.agent.options import DEVICE_PLUGIN_DIR
from devlet.kubelet import methods, sockets
from devlet.kubelet.client import Client
from devlet.kubelet.methods import Method, Reply, Request
from devlet.kubelet.proto import deviceplugin_pb2 as dp
from devlet.kubelet.server import RpcError, Server, unary
from devlet.sim.controlplane.validation import is_resource_name
from devlet.sim.kubelet import Call, timed
from devlet.sim.machine import Machine
from devlet.sim.release import Release
from devlet.sim.waiting import Tasks

CHECKPOINT = "kubelet_internal_checkpoint"
DIAL_SECONDS = 10
# The kubelet keeps gRPC's default limit on a received message, so a longer list ends the stream.
MESSAGE_BYTES_LIMIT = 4 * 2**20


@dataclass(eq=False)
class Endpoint:
    """The connection to one registered plugin. `listed` is true once its first list of devices has arrived."""

    resource: str
    socket_name: str
    client: Client
    listed: bool = False
    streaming: bool = True


class DevicePlugins:
    def __init__(self, machine: Machine, release: Release) -> None:
        self.folder = machine.folder(DEVICE_PLUGIN_DIR)
        self.devices: dict[str, dict[str, dp.Device]] = {}
        """The devices as the kubelet sees them, by resource and ID."""
        self.options: dict[str, dp.DevicePluginOptions] = {}
        """Each resource's options. They are kept when the plugin leaves, and lost when the kubelet stops."""
        self.lists: dict[str, list[dp.ListAndWatchResponse]] = {}
        """Every list that has arrived, by resource."""
        self.registrations: list[dp.RegisterRequest] = []
        """Every Register call that has arrived, answered or not."""
        self.calls: list[Call] = []
        self.answering = asyncio.Event()
        """A test clears this event to make Register calls wait before the kubelet dials back."""
        self.answering.set()
        self.on_list: Callable[[], None] = lambda: None
        self._release = release
        self.endpoints: list[Endpoint] = []
        self._tracked: dict[str, Endpoint] = {}
        """Up to 1.36, the client that the end of any of a resource's streams disconnects."""
        self._tasks = Tasks()
        self._serving = contextlib.AsyncExitStack()

    async def start(self) -> None:
        # Up to 1.32 the kubelet deletes every file here but its checkpoint. From 1.33 it deletes only sockets.
        for path in self.folder.iterdir():
            if path.is_socket() or (self._release.minor <= 32 and not path.is_dir() and path.name != CHECKPOINT):
                path.unlink(missing_ok=True)
        server = Server(self.folder / "kubelet.sock", [unary(methods.REGISTER, self._register)])
        await self._serving.enter_async_context(server)

    async def stop(self) -> None:
        await self._serving.aclose()
        await self._tasks.stop()
        for endpoint in list(self.endpoints):
            self._disconnect(endpoint)
        self._tracked.clear()
        self.options.clear()
        self.devices = {resource: {} for resource in self.devices}

    def healthy(self, resource: str) -> list[str]:
        return [device.ID for device in self.devices.get(resource, {}).values() if device.health == "Healthy"]

    def unhealthy(self, resource: str) -> list[str]:
        return [device.ID for device in self.devices.get(resource, {}).values() if device.health != "Healthy"]

    def caught_up(self) -> bool:
        """True if every connected plugin has sent its first list of devices."""
        return all(endpoint.listed or not endpoint.streaming for endpoint in self.endpoints)

    def endpoint(self, resource: str) -> Endpoint | None:
        """The newest connection for `resource`, which is the one that gets the calls."""
        return next((endpoint for endpoint in reversed(self.endpoints) if endpoint.resource == resource), None)

    async def call(
        self, resource: str, method: Method[Request, Reply], request: Request, timeout: float | None = None
    ) -> Reply:
        if not (endpoint := self.endpoint(resource)):
            raise RpcError("UNAVAILABLE", f"no plugin is connected for {resource}")
        with timed(self.calls, resource, method.name):
            return await endpoint.client.call(method, request, timeout)

    async def allocate(self, resource: str, ids: Sequence[str]) -> dp.ContainerAllocateResponse:
        """Call Allocate for any IDs, without recording them as assigned to a container."""
        request = dp.AllocateRequest(container_requests=[dp.ContainerAllocateRequest(devices_ids=ids)])
        reply = await self.call(resource, methods.ALLOCATE, request)
        if not reply.container_responses:
            raise RpcError("UNKNOWN", "no containers return in allocation response")
        return reply.container_responses[0]

    async def _register(self, request: dp.RegisterRequest, _: float | None) -> dp.Empty:
        self.registrations.append(request)
        await self.answering.wait()
        resource = request.resource_name
        if request.version != "v1beta1":
            raise RpcError("UNKNOWN", f'requested API version "{request.version}" is not supported by kubelet')
        if not is_resource_name(resource):
            raise RpcError("UNKNOWN", f'the ResourceName "{resource}" is invalid')
        if len(f"{DEVICE_PLUGIN_DIR}/{request.endpoint}".encode()) > sockets.PATH_LIMIT:
            raise RpcError("UNKNOWN", f"failed to dial device plugin: the path of {request.endpoint} is too long")
        connected = {(endpoint.resource, endpoint.socket_name) for endpoint in self.endpoints}
        if self._release.minor >= 37 and (resource, request.endpoint) in connected:
            raise RpcError("UNKNOWN", "device plugin already connected")
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._tracked.pop, resource, None)  # `connectClient` in handler.go
            client = on_failure.enter_context(Client(self.folder / request.endpoint.lstrip("/")))
            try:
                # A real kubelet sends no deadline and would wait for ever. The simulator gives up, so tests end.
                async with asyncio.timeout(DIAL_SECONDS):
                    options = await client.call(methods.GET_OPTIONS, dp.Empty(), None)
            except TimeoutError:
                raise RpcError("UNKNOWN", f"failed to get device plugin options in {DIAL_SECONDS} s") from None
            except RpcError as error:
                raise RpcError("UNKNOWN", f"failed to get device plugin options: {error}") from None
            on_failure.pop_all()
        endpoint = Endpoint(resource, request.endpoint, client)
        self.options[resource] = options
        # A client whose stream has ended gets no more calls, but those in flight go on.
        self.endpoints = [each for each in self.endpoints if each.resource != resource or each.streaming]
        self.endpoints.append(endpoint)
        self._tracked[resource] = endpoint
        self._serving.callback(client.close)
        self._tasks.start(self._follow_device_list(endpoint))
        return dp.Empty()

    async def _follow_device_list(self, endpoint: Endpoint) -> None:
        with contextlib.suppress(RpcError):
            async with contextlib.aclosing(endpoint.client.stream(methods.LIST_AND_WATCH, dp.Empty())) as lists:
                async for message in lists:
                    if message.ByteSize() > MESSAGE_BYTES_LIMIT or endpoint not in self.endpoints:
                        break
                    endpoint.listed = True
                    self.lists.setdefault(endpoint.resource, []).append(message)
                    self.devices[endpoint.resource] = {device.ID: device for device in message.devices}
                    self.on_list()
        endpoint.streaming = False
        if endpoint in self.endpoints:
            self._on_stream_end(endpoint)

    def _on_stream_end(self, endpoint: Endpoint) -> None:
        """Up to 1.36 the kubelet looks the plugin up by resource name (`runClient` in handler.go).

        So it disconnects a newer plugin. If it finds none, it does nothing, and goes on calling the newest.
        """
        resource = endpoint.resource
        if self._release.minor >= 37:
            self._disconnect(endpoint)
            if not self.endpoint(resource):
                self._mark_unhealthy(resource)
            return
        if endpoint is not self.endpoint(resource):
            self.endpoints.remove(endpoint)
        if tracked := self._tracked.pop(resource, None):
            self._disconnect(tracked)
            self._mark_unhealthy(resource)

    def _disconnect(self, endpoint: Endpoint) -> None:
        self.endpoints.remove(endpoint)
        endpoint.client.close()

    def _mark_unhealthy(self, resource: str) -> None:
        self.devices[resource] = {
            name: dp.Device(ID=name, health="Unhealthy", topology=device.topology)
            for name, device in self.devices.get(resource, {}).items()
        }
