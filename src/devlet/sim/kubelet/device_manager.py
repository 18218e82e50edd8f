"""The simulated kubelet's device manager, which assigns device plugins' devices to containers and reports them.

When a pod is admitted, the manager picks IDs and calls Allocate once for each container and resource. It saves the
answer and replays it at every later start, even after a reboot. It never tells a plugin that a pod has ended. This
follows pkg/kubelet/cm/devicemanager/manager.go, except that it picks the first free IDs and not random ones.

A plugin can learn of assignments from the checkpoint file and from the pod-resources service. Both are simulated with
their real gaps, because the agent must not trust either one to say that a device is free.
"""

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

# The kubelet's time limit on PreStartContainer.
PRE_START_SECONDS = 30
# The rate limit of the pod-resources service, which all its clients share.
CALLS_PER_SECOND = 100
BURST = 10


@dataclass(frozen=True)
class Assignment:
    """The devices of one resource that one container has, and the Allocate answer that is replayed at each start."""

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


class _AdmissionDenied(Exception):
    """The kubelet itself finds no devices for a container, and so does not call Allocate."""


class DeviceManager:
    def __init__(self, plugins: DevicePlugins) -> None:
        self.admission_lock = asyncio.Lock()
        """The kubelet admits one pod at a time, so a slow Allocate holds up every other pod."""
        self._plugins = plugins
        self._assignments: list[Assignment] = []
        plugins.on_list = self._write_checkpoint

    def assignments(self, pod: Pod, container: Container) -> list[Assignment]:
        return [each for each in self._assignments if each.pod is pod and each.container == container.name]

    def forget_ended_pods(self) -> None:
        """Free their devices. The checkpoint still names those pods until something else causes a write."""
        self._assignments = [assignment for assignment in self._assignments if assignment.pod.active]

    async def admit(self, pod: Pod) -> None:
        """Allocate for each container in turn. An init container's devices are reused for the containers after it."""
        reusable: dict[str, list[str]] = {}
        for container in pod.all_containers:
            before = self.assignments(pod, container)
            try:
                for resource, count in container.limits.items():
                    await self._allocate(pod, container, resource, count, reusable.get(resource, []))
            except (RpcError, _AdmissionDenied) as error:
                message = f"Allocate failed due to {error}, which is unexpected"
                raise PodFailure(pod, "UnexpectedAdmissionError", message) from None
            if self.assignments(pod, container) != before:
                self._write_checkpoint()
            for assignment in self.assignments(pod, container):
                rest = [name for name in reusable.get(assignment.resource, []) if name not in assignment.ids]
                reusable[assignment.resource] = assignment.ids + rest if container in pod.init_containers else rest

    async def _allocate(self, pod: Pod, container: Container, resource: str, count: int, reusable: list[str]) -> None:
        self.forget_ended_pods()
        held = [name for each in self.assignments(pod, container) if each.resource == resource for name in each.ids]
        if not count or (held and container.name in pod.pids):
            return
        healthy = self._plugins.healthy(resource)
        if resource not in self._plugins.devices:
            raise _AdmissionDenied(f"cannot allocate unregistered device {resource}")
        if not healthy:
            raise _AdmissionDenied(f"no healthy devices present; cannot allocate unhealthy devices {resource}")
        if not set(held) <= set(healthy):
            raise _AdmissionDenied(f"previously allocated devices are no longer healthy; cannot allocate {resource}")
        if held:  # a pod that is admitted again after a reboot keeps its devices, with no new Allocate
            return
        listed = self._plugins.devices[resource]
        ids = await self._choose(resource, count, reusable[:count], healthy)
        answer = await self._plugins.allocate(resource, ids)
        by_numa_node: dict[str, list[str]] = {}
        for name in ids:
            nodes = listed[name].topology.nodes if name in listed else None
            by_numa_node.setdefault(str(nodes[0].ID if nodes else -1), []).append(name)
        self._assignments.append(Assignment(pod, container.name, resource, by_numa_node, answer))

    async def _choose(self, resource: str, count: int, reused: list[str], healthy: list[str]) -> list[str]:
        """Pick `count` IDs: the reused ones, then the free ones that the plugin prefers, then any other free ones."""
        needed = count - len(reused)
        used = {name for assignment in self._assignments if assignment.resource == resource for name in assignment.ids}
        free = [name for name in healthy if name not in used]
        if len(free) < needed:
            shortage = f"Requested: {needed}, Available: {len(free)}"
            raise _AdmissionDenied(f"requested number of devices unavailable for {resource}. {shortage}")
        options = self._plugins.options.get(resource)
        preferred = []
        if needed and options and options.get_preferred_allocation_available:
            container_request = dp.ContainerPreferredAllocationRequest(
                available_deviceIDs=free + reused, must_include_deviceIDs=reused, allocation_size=count
            )
            request = dp.PreferredAllocationRequest(container_requests=[container_request])
            reply = await self._plugins.call(resource, methods.GET_PREFERRED, request)
            preferred = [name for answer in reply.container_responses[:1] for name in answer.deviceIDs if name in free]
        return list(dict.fromkeys([*reused, *preferred, *free]))[:count]

    async def pre_start(self, pod: Pod, container: Container) -> None:
        for assignment in self.assignments(pod, container):
            options = self._plugins.options.get(assignment.resource)
            if options is None:
                raise RpcError(
                    "UNKNOWN", f"endpoint not found in cache for a registered resource: {assignment.resource}"
                )
            if options.pre_start_required:
                request = dp.PreStartContainerRequest(devices_ids=assignment.ids)
                await self._plugins.call(assignment.resource, methods.PRE_START, request, PRE_START_SECONDS)

    def _write_checkpoint(self) -> None:
        data = {
            "PodDeviceEntries": [assignment.checkpoint_entry() for assignment in self._assignments] or None,
            "RegisteredDevices": {resource: self._plugins.healthy(resource) for resource in self._plugins.devices},
        }
        # The real checksum is of Go's in-memory structures. Only a kubelet can verify it, so any number will do here.
        checkpoint = {"Data": data, "Checksum": zlib.crc32(json.dumps(data).encode())}
        replace_file(self._plugins.folder / CHECKPOINT, json.dumps(checkpoint, separators=(",", ":")))


class PodResources:
    """The pod-resources service (pkg/kubelet/apis/podresources/server_v1.go).

    It leaves out init containers, and force-deleted pods that still run. Before 1.34, List includes finished
    pods and Get is disabled.
    """

    def __init__(self, machine: Machine, release: Release, manager: DeviceManager, pods: list[Pod]) -> None:
        self.socket = machine.folder(f"{machine.kubelet_dir}/pod-resources") / "kubelet.sock"
        self.calls = 0
        self._release, self._manager, self._pods = release, manager, pods
        self._blank_until = 0.0
        self._tokens, self._refilled = float(BURST), time.monotonic()
        self._serving = contextlib.AsyncExitStack()

    async def start(self) -> None:
        routes = [unary(methods.LIST_PODS, self._list), unary(methods.GET_POD, self._get)]
        await self._serving.enter_async_context(Server(self.socket, routes))

    async def stop(self) -> None:
        await self._serving.aclose()

    def blank_for(self, seconds: float) -> None:
        """Answer successfully but with no pods for `seconds`, as a kubelet does just after it restarts."""
        self._blank_until = time.monotonic() + seconds

    def _known_pods(self) -> list[Pod]:
        """Count one call against the rate limit, and return the pods that the kubelet knows."""
        self.calls += 1
        now = time.monotonic()
        self._tokens, self._refilled = min(BURST, self._tokens + (now - self._refilled) * CALLS_PER_SECOND), now
        if self._tokens < 1:
            raise RpcError("RESOURCE_EXHAUSTED", "rejected by rate limit")
        self._tokens -= 1
        return [] if now < self._blank_until else [pod for pod in self._pods if not pod.deleted]

    async def _list(self, *_: object) -> api.ListPodResourcesResponse:
        pods = [pod for pod in self._known_pods() if pod.active or self._release.minor < 34]
        self._manager.forget_ended_pods()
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
        for container in pod.containers:
            devices = [
                api.ContainerDevices(resource_name=assignment.resource, device_ids=ids)
                for assignment in self._manager.assignments(pod, container)
                for ids in assignment.ids_by_numa_node.values()
            ]
            uses = container.uses if self._release.minor >= 34 else []
            claims = [api.DynamicResource(claim_name=claim.name) for claim, _ in uses]
            described.containers.add(name=container.name, devices=devices, dynamic_resources=claims)
        return described
