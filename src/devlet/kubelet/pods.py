"""Tells whether the node's pods still run, and what they are called, without the API server.

The agent may release a device only when its pod has stopped. The main evidence is the pod's cgroup. A node with
`cgroupsPerQOS: false` has no cgroups for pods, and there the cgroups of the pod's containers stand in. A missing cgroup
counts as proof only on a node where the same kubelet's other pods have been seen with one.

The kubelet's pod-resources list is the second source. It is not enough alone, because it leaves out init containers,
and force-deleted pods that still run (pkg/kubelet/apis/podresources/server_v1.go). Neither source shows a pod's data.
"""

import asyncio
import enum
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import msgspec

from devlet.kubelet import methods, sockets
from devlet.kubelet.cgroups import (
    CGROUP_DIR,
    CONTAINER_LINKS_DIR,
    Cgroups,
    StartedPod,
    find_cgroups,
    has_process,
    hierarchy,
    started_pods,
)
from devlet.kubelet.client import Client
from devlet.kubelet.containers import RunningContainer, running_containers
from devlet.kubelet.proto import podresources_pb2 as wire
from devlet.kubelet.server import RpcError
from devlet.platform.root import HostRoot

_CALL_SECONDS = 2
# The pod-resources service allows a burst of 10 calls, and then 100 a second among all its clients.
_RATE_LIMIT_PAUSES = (0.02, 0.05, 0.2)


class PodState(enum.IntEnum):
    """What the cgroups show of a pod. The states are ordered from most to least likely to be alive."""

    RUNNING = enum.auto()
    """It has a process, if only that of its sandbox."""
    IDLE = enum.auto()
    """It has no process. It may be starting, between two runs of a container, or ending."""
    UNKNOWN = enum.auto()
    """The agent cannot see the host's cgroups or its container links."""
    NO_CONTAINERS = enum.auto()
    """The node is not known to have per-pod cgroups, and the kubelet keeps no container of this pod."""
    ABSENT = enum.auto()
    """Other pods have a cgroup and this one has none: the kubelet has not begun it, or is done with it."""


def most_alive(states: Iterable[PodState]) -> PodState:
    return min(states, default=PodState.UNKNOWN)


class ListedPod(msgspec.Struct, frozen=True):
    """A pod in the pod-resources list: its app containers and sidecars, and their devices as (resource, device ID)."""

    containers: frozenset[str]
    slots: frozenset[tuple[str, str]]


class Pods:
    def __init__(self, root: HostRoot, kubelet_dir: str) -> None:
        self.kubelet_folder = root.path(kubelet_dir)
        self.socket = root.path(f"{kubelet_dir}/pod-resources/kubelet.sock")
        self.links_folder = root.path(CONTAINER_LINKS_DIR)
        self._cgroup_mount = root.path(CGROUP_DIR)
        self._client = Client(self.socket)
        self._cgroups = Cgroups()
        self._kubelet_with_pod_cgroups: sockets.Identity | None = None

    def close(self) -> None:
        self._client.close()

    async def listed(self) -> dict[str, ListedPod] | None:
        """The pod-resources list by NAMESPACE/NAME, or None if the kubelet does not answer.

        Call it only when a decision waits on the answer. A call during another plugin's Allocate can make the kubelet
        give that plugin's device to two pods (https://github.com/kubernetes/kubernetes/pull/137534).
        """
        for pause in _RATE_LIMIT_PAUSES:
            try:
                reply = await self._client.call(methods.LIST_PODS, wire.ListPodResourcesRequest(), _CALL_SECONDS)
            except RpcError as error:
                if error.code != "RESOURCE_EXHAUSTED":
                    break
                await asyncio.sleep(pause)
                continue
            return {
                f"{pod.namespace}/{pod.name}": ListedPod(
                    frozenset(container.name for container in pod.containers),
                    frozenset((d.resource_name, id) for c in pod.containers for d in c.devices for id in d.device_ids),
                )
                for pod in reply.pod_resources
            }
        return None

    async def _get(self, pod: str) -> wire.PodResources | None:
        """Unlike List, this call is safe at any time. The kubelet answers it from 1.34."""
        namespace, _, name = pod.partition("/")
        request = wire.GetPodResourcesRequest(pod_namespace=namespace, pod_name=name)
        try:
            return (await self._client.call(methods.GET_POD, request, _CALL_SECONDS)).pod_resources
        except RpcError:
            return None

    async def claims_by_container(self, pod: str) -> dict[str, set[str]]:
        """The names of the claims that each app container and sidecar uses. Empty if the kubelet does not say."""
        found = await self._get(pod)
        containers = () if found is None else found.containers
        return {each.name: {claim.claim_name for claim in each.dynamic_resources} for each in containers}

    def running_containers(self, pod_uids: Collection[str]) -> list[RunningContainer]:
        return running_containers(self.links_folder, self._cgroup_mount, pod_uids)

    def may_run_started_container(self, uids: Collection[str]) -> bool:
        """False if no container that the kubelet has started in these pods has a process."""
        started = started_pods(self.links_folder)
        if started is None or any(None in started[uid].container_ids for uid in uids if uid in started):
            return True
        return bool(self.running_containers(uids))

    async def has_finished(self, pod: str) -> bool:
        """Whether Get finds the pod and List does not, which from 1.34 means that it has finished. False before."""
        if await self._get(pod) is None:
            return False
        # The List must come after the Get. A restarted kubelet may have learnt of the pod since any earlier List.
        listing = await self.listed()
        return listing is not None and pod not in listing

    def names(self) -> dict[str, str]:
        """NAMESPACE/NAME by UID, for the pods in which a container has been started."""
        return {uid: pod.name for uid, pod in (started_pods(self.links_folder) or {}).items()}

    def has_evidence(self) -> bool:
        """Whether the host's cgroups and container links are both there to read."""
        return self.links_folder.is_dir() and hierarchy(self._cgroup_mount) is not None

    def has_pod_cgroups(self) -> bool:
        """Whether a pod of the kubelet that runs now has been seen with a cgroup of its own."""
        kubelet = self._kubelet_with_pod_cgroups
        return kubelet is not None and kubelet == sockets.identity(self.socket)

    def cgroup_parents(self, uids: Iterable[str]) -> set[Path]:
        """The folders to watch for the removal of these pods' cgroups, as far as `states` has found those."""
        return {self._cgroups.pods[uid].parent for uid in uids if uid in self._cgroups.pods}

    def _search(self) -> Mapping[str, StartedPod] | None:
        """Find the cgroups afresh. Returns the started pods, or None if a missing cgroup proves nothing."""
        if (tree := hierarchy(self._cgroup_mount)) is None:
            return None
        try:
            self._cgroups = find_cgroups(tree, inside_pods=False)
            started = started_pods(self.links_folder)
            if started and started.keys().isdisjoint(self._cgroups.pods):
                # If the node is itself a pod, its own pods' cgroups are inside that pod's cgroup.
                self._cgroups = find_cgroups(tree, inside_pods=True)
        except OSError:
            return None
        # Only pods with a log link count. The tree may also hold another kubelet's, as of a kind cluster on this host.
        if started and not started.keys().isdisjoint(self._cgroups.pods):
            self._kubelet_with_pod_cgroups = sockets.identity(self.socket)
        return started

    def _state_by_pod_cgroup(self, uid: str) -> PodState | None:
        cgroup = self._cgroups.pods.get(uid)
        populated = has_process(cgroup) if cgroup else None
        if populated is None:
            return None
        return PodState.RUNNING if populated else PodState.IDLE

    def _state_without_pod_cgroup(self, uid: str, started: Mapping[str, StartedPod] | None) -> PodState:
        if started is None:
            return PodState.UNKNOWN
        ids = started[uid].container_ids if uid in started else set()
        if any(has_process(self._cgroups.containers[id]) for id in ids if id and id in self._cgroups.containers):
            return PodState.RUNNING
        if self.has_pod_cgroups():
            return PodState.ABSENT
        if None in ids:  # Without its ID a container's cgroup cannot be found, so it may run while its link is there.
            return PodState.RUNNING
        return PodState.IDLE if ids else PodState.NO_CONTAINERS

    def states(self, uids: Iterable[str]) -> dict[str, PodState]:
        """Each pod's state, by UID. The whole tree is searched, once, only if some pod's cgroup is not where it was."""
        known = {uid: self._state_by_pod_cgroup(uid) for uid in uids}
        started = None if all(known.values()) else self._search()
        known = {uid: state or self._state_by_pod_cgroup(uid) for uid, state in known.items()}
        if any(known.values()):
            self._kubelet_with_pod_cgroups = sockets.identity(self.socket)
        return {uid: state or self._state_without_pod_cgroup(uid, started) for uid, state in known.items()}

    async def running(self, uids: Collection[str]) -> set[str] | None:
        """Those of `uids` that may have a process, or None if the agent can tell for none of them."""
        states = self.states(uids)
        if set(states.values()) == {PodState.UNKNOWN}:
            return None
        return {uid for uid, state in states.items() if state in (PodState.RUNNING, PodState.UNKNOWN)}
