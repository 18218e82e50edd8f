"""One simulated node with its cluster: all that a test needs to hold."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from devlet.agent.options import CDI_DIR, KUBELET_DIR, Options
from devlet.config import entry_for
from devlet.config.entry import ApiChoice, Entry
from devlet.config.source import Source
from devlet.model.driver import Driver
from devlet.sim.agent import SHORT_TIMING, RunningAgent
from devlet.sim.controlplane.apiserver import ApiServer
from devlet.sim.controlplane.scheduler import Scheduler
from devlet.sim.kubelet.dra_manager import Health
from devlet.sim.kubelet.pod_sync import Kubelet
from devlet.sim.machine import Machine
from devlet.sim.objects import Container, Json, Pod, Request, ResourceClaim
from devlet.sim.release import Gates, Release
from devlet.sim.runtime import cdi
from devlet.sim.runtime.containers import Runtime
from devlet.sim.waiting import PATIENCE_SECONDS, until

T = TypeVar("T")

# A real kubelet's second, on the scale of SHORT_TIMING.
BLANK_SECONDS = 0.08


class Node:
    """Use with `async with`. `folder` becomes the host's root, and every host path is resolved under it.

    With `kubelet_link`, the standard kubelet folder is a link to `kubelet_dir`, as on MicroK8s.
    `gates` overrides feature gates by name; True turns on all that the release has.
    With `nri`, the runtime serves NRI from the start.
    """

    def __init__(
        self,
        folder: Path,
        version: str = "1.34.3",
        *,
        dra: bool = True,
        nri: bool = False,
        gates: Gates = None,
        name: str = "node-1",
        labels: Mapping[str, str] | None = None,
        kubelet_dir: str = KUBELET_DIR,
        kubelet_link: bool = False,
        cdi_dir: str = CDI_DIR,
    ) -> None:
        self.name, self.folder, self.cdi_dir = name, folder.resolve(), cdi_dir
        self.machine = Machine(self.folder, kubelet_dir)
        if kubelet_link:
            self.machine.link(KUBELET_DIR, kubelet_dir)
        self.machine.boot()
        labels = {"kubernetes.io/hostname": name, **(labels or {})}
        self.api = ApiServer(self.folder / "etc/kubernetes", Release.parse(version, gates), name, labels, dra)
        self.scheduler = Scheduler(self.api, name)
        self.kubelet = Kubelet(self.machine, self.api, Runtime(self.machine, cdi_dir))
        self.device_plugins, self.watcher = self.kubelet.device_plugins, self.kubelet.watcher
        self.dra, self.pod_resources = self.kubelet.dra, self.kubelet.pod_resources
        self.sandboxes, self.nri, self._starts_nri = self.kubelet.sandboxes, self.kubelet.sandboxes.nri, nri
        self.agents: list[RunningAgent] = []
        self._numbers = itertools.count(1)

    async def __aenter__(self) -> "Node":
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.api.stop)
            stack.push_async_callback(self.kubelet.stop)
            stack.push_async_callback(self.nri.stop)
            stack.push_async_callback(self.stop_agent)
            if self._starts_nri:
                await self.nri.start()
            await self.api.start()
            await self.kubelet.start()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def until(self, condition: Callable[[], T], timeout: float = PATIENCE_SECONDS) -> T:
        return await until(condition, timeout)

    # The agent

    def options(self, **overrides: Any) -> Options:
        placed: dict[str, Any] = {
            "node_name": self.name,
            "host_root": self.folder,
            "kubeconfig": str(self.api.kubeconfig),
            "kubelet_dir": self.machine.kubelet_dir,
            "cdi_dir": self.cdi_dir,
            "timing": SHORT_TIMING,
            "is_device_node": self.machine.is_device_node,
        }
        return Options(**placed | overrides)

    def flags(self) -> list[str]:
        """What points a `devlet run` process at this node. Start it with asyncio, so that the node can answer."""
        self.machine.make_fifos()
        names = ("node_name", "host_root", "kubeconfig", "kubelet_dir", "cdi_dir")
        return [f"--{name.replace('_', '-')}={getattr(self.options(), name)}" for name in names]

    async def start_agent(
        self, *drivers: type[Driver[Any]] | Entry, api: ApiChoice | None = None, wait: bool = True, **options: Any
    ) -> RunningAgent:
        entries = [driver if isinstance(driver, Entry) else entry_for(driver) for driver in drivers]
        agent = RunningAgent(entries, self.options(api=api, **options))
        self.agents.append(agent)
        if wait:
            await self.settled(agent)
        return agent

    async def start_agent_from(self, config: Path, **options: Any) -> RunningAgent:
        """An agent that follows edits of `config`."""
        source = Source(config=config)
        self.agents.append(agent := RunningAgent(source.load(), self.options(**options), source))
        await self.settled(agent)
        return agent

    async def settled(self, agent: RunningAgent) -> None:
        """Wait until the agent is ready, and the kubelet has read the list of each resource that it registered."""
        await agent.ready()
        await self.until(self.device_plugins.caught_up)

    async def stop_agent(self) -> None:
        """Stop every agent cleanly."""
        async with contextlib.AsyncExitStack() as stack:
            while self.agents:
                stack.push_async_callback(self.agents.pop().stop)

    # What the cluster sees

    def path(self, host_path: str) -> Path:
        return self.machine.path(host_path)

    def healthy(self, resource: str) -> list[str]:
        """The IDs of a Device Plugin resource that the kubelet would give out, held ones included."""
        return self.device_plugins.healthy(resource)

    def slices(self, driver: str | None = None) -> list[Json]:
        """In the v1 shape, whichever version they were written in."""
        return self.api.slices.select({"driver": driver} if driver else {})

    def published(self, driver: str) -> dict[str, Json]:
        """The devices that the scheduler sees, by name."""
        return {device["name"]: device for _, device in self.scheduler.offered(driver)}

    def health(self, pod: Pod) -> dict[str, Health]:
        """What a running pod's status says of its first container's DRA devices, by their names in the slices."""
        return self.kubelet.health_of(pod.containers[0])

    def evicted(self, pod: Pod) -> bool:
        """Whether a NoExecute taint has ever hit it. It runs on until `delete_pod`."""
        return pod.uid in self.scheduler.evicted

    def cdi_files(self) -> list[Path]:
        return cdi.files(self.path(self.cdi_dir))

    def report_status(self) -> None:
        """Copy the device counts to the Node object, as the kubelet does about every 10 s."""
        for resource, devices in self.device_plugins.devices.items():
            self.api.node["status"]["capacity"][resource] = str(len(devices))
            self.api.node["status"]["allocatable"][resource] = str(len(self.healthy(resource)))

    def wipe_slices(self) -> None:
        self.api.slices.wipe({})

    # Claims and pods

    def claim(self, *requests: Request, name: str = "", namespace: str = "default") -> ResourceClaim:
        """Create a claim, in place of any other of that name. Its first pod, or `allocate`, gives it devices."""
        claim = ResourceClaim(name or f"claim-{next(self._numbers)}", namespace, requests)
        self.scheduler.create(claim)
        return claim

    def allocate(self, claim: ResourceClaim) -> ResourceClaim:
        self.scheduler.allocate(claim)
        return claim

    def delete_claim(self, claim: ResourceClaim) -> None:
        del self.api.claims[claim.namespace, claim.name]

    def create_pod(
        self,
        name: str = "",
        *,
        limits: Mapping[str, int] | None = None,
        claims: Sequence[ResourceClaim] = (),
        containers: Sequence[Container] = (),
        init_containers: Sequence[Container] = (),
        namespace: str = "default",
        token_volume: bool = True,
        host_network: bool = False,
    ) -> Pod:
        """Schedule a pod, for `sync_pod` to start. `limits` and `claims` are short for one container, `main`."""
        if containers and (limits or claims):
            raise ValueError("give `limits` and `claims` to the containers, or leave `containers` out")
        containers = containers or [Container("main", limits or {}, claims)]
        pod = Pod(name or f"pod-{next(self._numbers)}", namespace, containers, init_containers, token_volume)
        pod.host_network = host_network
        if len({container.name for container in pod.all_containers}) < len(pod.all_containers):
            raise ValueError(f"pod {pod.name} has two containers of one name")
        if any(claim.namespace != namespace for claim in pod.claims):
            raise ValueError(f"pod {pod.name} can use only claims in its own namespace, {namespace}")
        for claim in pod.claims:
            self.scheduler.allocate(claim)
        for claim in pod.claims:
            self.scheduler.reserve(claim, pod.name, pod.uid)
        if host_network:  # the one thing that the agent reads from a pod
            metadata = {"namespace": namespace, "name": pod.name, "uid": pod.uid}
            self.api.objects["pods"].append({"metadata": metadata, "spec": {"hostNetwork": True}})
        return pod

    async def sync_pod(self, pod: Pod) -> Pod:
        """One attempt to start what is not running: at first, after a `PodFailure`, an exit or a reboot."""
        await self.kubelet.sync(pod)
        return pod

    async def run_pod(self, name: str = "", **spec: Any) -> Pod:
        """`create_pod`, then `sync_pod`."""
        return await self.sync_pod(self.create_pod(name, **spec))

    def exit_container(self, pod: Pod, name: str = "main") -> None:
        self.kubelet.exit_container(pod, name)

    async def restart_container(self, pod: Pod, name: str = "main") -> None:
        self.exit_container(pod, name)
        await self.sync_pod(pod)

    async def kill_sandbox(self, pod: Pod) -> None:
        """It dies with its containers, and stays listed. `sync_pod` then makes a new one."""
        self.kubelet.stop_containers(pod)
        pod.completed.clear()
        await self.sandboxes.stop(pod)

    async def finish_pod(self, pod: Pod) -> None:
        """Its containers exit for good, and the pod object stays."""
        await self.kubelet.terminate(pod)
        self._unreserve(pod)

    async def delete_pod(self, pod: Pod) -> None:
        """Also what ends a force-deleted pod. After a failed unprepare, call it again to retry."""
        await self.finish_pod(pod)
        pod.deleted = True
        await self.kubelet.clean_up(pod)

    def force_delete_pod(self, pod: Pod) -> None:
        """The cluster forgets the pod and frees its devices, while its containers run on until `delete_pod`."""
        pod.deleted = True
        self._unreserve(pod)

    def _unreserve(self, pod: Pod) -> None:
        for claim in pod.claims:
            self.scheduler.unreserve(claim, pod.uid)

    # Outages

    def upgrade(self, version: str, gates: Gates = None) -> None:
        """The control plane changes at once, and ends its watches. The kubelet follows when it is next started."""
        self.api.upgrade(Release.parse(version, gates))

    async def stop_kubelet(self) -> None:
        await self.kubelet.stop()

    async def start_kubelet(self, blank_seconds: float = BLANK_SECONDS) -> None:
        """It deletes device plugins' sockets and the node's slices, and for `blank_seconds` it lists no pods."""
        self.pod_resources.blank_for(blank_seconds)
        await self.kubelet.start()

    async def restart_kubelet(self, blank_seconds: float = BLANK_SECONDS) -> None:
        await self.stop_kubelet()
        await self.start_kubelet(blank_seconds)

    async def reboot(self) -> None:
        """Kill the agents and every container, and start the kubelet. `sync_pod` then brings each pod back."""
        while self.agents:
            await self.agents.pop().kill()
        await self.stop_kubelet()
        had_nri = self.nri.running
        await self.nri.stop()
        self.kubelet.lose_power()
        self.machine.boot()
        if had_nri:
            await self.nri.start()
        await self.start_kubelet()
