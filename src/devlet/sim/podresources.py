"""The kubelet's pod-resources service, with the gaps that make it a poor witness of who holds a device."""

import contextlib
import time

from devlet.kubelet import methods
from devlet.kubelet.proto import podresources_pb2 as api
from devlet.kubelet.server import RpcError, Server, unary
from devlet.sim.admission import Admission
from devlet.sim.machine import Machine
from devlet.sim.pods import Pod
from devlet.sim.release import Release

CALLS_PER_SECOND = 100
BURST = 10


class PodResources:
    def __init__(self, machine: Machine, release: Release, admission: Admission, pods: list[Pod]) -> None:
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
