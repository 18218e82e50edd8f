"""The kubelet's choice of devices for each container, and its record of the answers."""

import asyncio
import base64
import contextlib
import json
import time
import zlib
from dataclasses import dataclass

from devlet.kubelet import methods
from devlet.kubelet.proto import deviceplugin_pb2 as dp
from devlet.kubelet.proto import podresources_pb2 as api
from devlet.kubelet.server import RpcError, Server, unary
from devlet.sim.kubelet.device_plugins import CHECKPOINT, DevicePlugins
from devlet.sim.machine import Machine, replace_file
from devlet.sim.objects import Container, Json, Pod, PodFailure
from devlet.sim.release import Release

PRE_START_SECONDS = 30


@dataclass(frozen=True)
class Grant:
    """The devices of one resource that one container has, and the answer that is replayed at its every start."""

    pod: Pod
    container: str
    resource: str
    ids_by_numa_node: dict[str, list[str]]
    answer: dp.ContainerAllocateResponse

    @property
    def ids(self) -> list[str]:
        return [name for names in self.ids_by_numa_node.values() for name in names]

    def checkpoint_entry(self) -> Json:
        return {
            "PodUID": self.pod.uid,
            "ContainerName": self.container,
            "ResourceName": self.resource,
            "DeviceIDs": self.ids_by_numa_node,
            "AllocResp": base64.b64encode(self.answer.SerializeToString()).decode(),
        }


class _Denied(Exception):
    pass


class DeviceManager:
    def __init__(self, plugins: DevicePlugins) -> None:
        self.turn = asyncio.Lock()
        """Pods are admitted one at a time."""
        self._plugins = plugins
        self._grants: list[Grant] = []
        plugins.on_list = self._write_checkpoint

    def grants(self, pod: Pod, container: Container) -> list[Grant]:
        return [grant for grant in self._grants if grant.pod is pod and grant.container == container.name]

    def forget_ended_pods(self) -> None:
        """The checkpoint still names them until something else makes the kubelet write it."""
        self._grants = [grant for grant in self._grants if grant.pod.active]

    async def admit(self, pod: Pod) -> None:
        reusable: dict[str, list[str]] = {}
        for container in pod.all_containers:
            before = self.grants(pod, container)
            try:
                for resource, count in container.limits.items():
                    await self._allocate(pod, container, resource, count, reusable.get(resource, []))
            except (RpcError, _Denied) as error:
                message = f"Allocate failed due to {error}, which is unexpected"
                raise PodFailure(pod, "UnexpectedAdmissionError", message) from None
            if self.grants(pod, container) != before:
                self._write_checkpoint()
            for grant in self.grants(pod, container):
                rest = [name for name in reusable.get(grant.resource, []) if name not in grant.ids]
                reusable[grant.resource] = grant.ids + rest if pod.is_transient(container) else rest

    async def _allocate(self, pod: Pod, container: Container, resource: str, count: int, reusable: list[str]) -> None:
        self.forget_ended_pods()
        held = [name for grant in self.grants(pod, container) if grant.resource == resource for name in grant.ids]
        if not count or (held and container.name in pod.pids):
            return
        healthy = self._plugins.healthy(resource)
        if resource not in self._plugins.devices:
            raise _Denied(f"cannot allocate unregistered device {resource}")
        if not healthy:
            raise _Denied(f"no healthy devices present; cannot allocate unhealthy devices {resource}")
        if not set(held) <= set(healthy):
            raise _Denied(f"previously allocated devices are no longer healthy; cannot allocate {resource}")
        if held:
            return
        listed = self._plugins.devices[resource]
        ids = await self._choose(resource, count, reusable[:count], healthy)
        answer = await self._plugins.allocate(resource, ids)
        by_numa_node: dict[str, list[str]] = {}
        for name in ids:
            nodes = listed[name].topology.nodes if name in listed else None
            by_numa_node.setdefault(str(nodes[0].ID if nodes else -1), []).append(name)
        self._grants.append(Grant(pod, container.name, resource, by_numa_node, answer))

    async def _choose(self, resource: str, count: int, reused: list[str], healthy: list[str]) -> list[str]:
        needed = count - len(reused)
        used = {name for grant in self._grants if grant.resource == resource for name in grant.ids}
        free = [name for name in healthy if name not in used]
        if len(free) < needed:
            shortage = f"Requested: {needed}, Available: {len(free)}"
            raise _Denied(f"requested number of devices unavailable for {resource}. {shortage}")
        options = self._plugins.options.get(resource)
        preferred = []
        if needed and options and options.get_preferred_allocation_available:
            question = dp.ContainerPreferredAllocationRequest(
                available_deviceIDs=free + reused, must_include_deviceIDs=reused, allocation_size=count
            )
            request = dp.PreferredAllocationRequest(container_requests=[question])
            reply = await self._plugins.call(resource, methods.GET_PREFERRED, request)
            preferred = [name for advice in reply.container_responses[:1] for name in advice.deviceIDs if name in free]
        return list(dict.fromkeys([*reused, *preferred, *free]))[:count]

    async def pre_start(self, pod: Pod, container: Container) -> None:
        for grant in self.grants(pod, container):
            options = self._plugins.options.get(grant.resource)
            if options is None:
                raise RpcError("UNKNOWN", f"endpoint not found in cache for a registered resource: {grant.resource}")
            if options.pre_start_required:
                request = dp.PreStartContainerRequest(devices_ids=grant.ids)
                await self._plugins.call(grant.resource, methods.PRE_START, request, PRE_START_SECONDS)

    def _write_checkpoint(self) -> None:
        data = {
            "PodDeviceEntries": [grant.checkpoint_entry() for grant in self._grants] or None,
            "RegisteredDevices": {resource: self._plugins.healthy(resource) for resource in self._plugins.devices},
        }
        # The real checksum is over a dump of Go's own structures, which no reader outside the kubelet can check.
        checkpoint = {"Data": data, "Checksum": zlib.crc32(json.dumps(data).encode())}
        replace_file(self._plugins.folder / CHECKPOINT, json.dumps(checkpoint, separators=(",", ":")))


# MERGED: The kubelet's pod-resources service, with the gaps that make it a poor witness of who holds a device.

CALLS_PER_SECOND = 100
BURST = 10


class PodResources:
    def __init__(self, machine: Machine, release: Release, admission: DeviceManager, pods: list[Pod]) -> None:
        self.socket = machine.folder(f"{machine.kubelet_dir}/pod-resources") / "kubelet.sock"
        self.calls = 0
        self._release, self._admission, self._pods = release, admission, pods
        self._blank_until = 0.0
        self._tokens, self._refilled = float(BURST), time.monotonic()
        self._serving = contextlib.AsyncExitStack()

    async def start(self) -> None:
        routes = [unary(methods.LIST_PODS, self._list), unary(methods.GET_POD, self._get)]
        await self._serving.enter_async_context(Server(self.socket, routes))

    async def stop(self) -> None:
        await self._serving.aclose()

    def blank_for(self, seconds: float) -> None:
        """Succeed and know of no pods, as a kubelet does that has just restarted."""
        self._blank_until = time.monotonic() + seconds

    def _known_pods(self) -> list[Pod]:
        self.calls += 1
        now = time.monotonic()
        self._tokens, self._refilled = min(BURST, self._tokens + (now - self._refilled) * CALLS_PER_SECOND), now
        if self._tokens < 1:
            raise RpcError("RESOURCE_EXHAUSTED", "rejected by rate limit")
        self._tokens -= 1
        return [] if now < self._blank_until else [pod for pod in self._pods if not pod.deleted]

    async def _list(self, *_: object) -> api.ListPodResourcesResponse:
        pods = [pod for pod in self._known_pods() if pod.active or self._release.minor < 34]
        self._admission.forget_ended_pods()
        return api.ListPodResourcesResponse(pod_resources=map(self._describe, pods))

    async def _get(self, request: api.GetPodResourcesRequest, _: float | None) -> api.GetPodResourcesResponse:
        pods = self._known_pods()
        if self._release.minor < 34:
            raise RpcError("UNKNOWN", "PodResources API Get method disabled")
        for pod in pods:
            if (pod.namespace, pod.name) == (request.pod_namespace, request.pod_name):
                return api.GetPodResourcesResponse(pod_resources=self._describe(pod))
        raise RpcError("UNKNOWN", f"pod {request.pod_name} in namespace {request.pod_namespace} not found")

    def _describe(self, pod: Pod) -> api.PodResources:
        described = api.PodResources(name=pod.name, namespace=pod.namespace)
        for container in pod.all_containers:
            if not pod.is_transient(container):
                devices = [
                    api.ContainerDevices(resource_name=grant.resource, device_ids=ids)
                    for grant in self._admission.grants(pod, container)
                    for ids in grant.ids_by_numa_node.values()
                ]
                described.containers.add(name=container.name, devices=devices)
        return described
