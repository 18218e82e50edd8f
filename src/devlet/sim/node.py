"""One simulated node with its cluster: the object that an async test holds.

`Node` wires up the API server, scheduler, kubelet and runtime, and runs real agents (devlet's node process) against
them. Its methods are the steps of a scenario: start an agent, create a claim, run a pod, restart the kubelet, reboot.
Nothing happens to a pod unless the test asks for it, so a failed start is retried only by another `sync_pod`. The
parts are public attributes, through which a test injects faults and reads what the agent sent.
"""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from devlet.agent.options import CDI_DIR, KUBELET_DIR, Options
from devlet.config import entry_for
from devlet.config.entry import ApiChoice, Entry
from devlet.config.source import Source
from devlet.model.driver import Driver
from devlet.sim.agent import SHORT_TIMING, RunningAgent
from devlet.sim.controlplane.apiserver import ApiServer
from devlet.sim.controlplane.scheduler import BINDING_SECONDS, Scheduler, binding_problem
from devlet.sim.kubelet.dra_manager import Health
from devlet.sim.kubelet.pod_sync import Kubelet
from devlet.sim.machine import Machine
from devlet.sim.objects import Container, Json, Pod, PodFailure, Request, ResourceClaim
from devlet.sim.release import Gates, Release
from devlet.sim.runtime import cdi
from devlet.sim.runtime.containers import Runtime
from devlet.sim.waiting import until

# A restarted kubelet lists no pods for about a second. This is that second on the scale of SHORT_TIMING.
BLANK_SECONDS = 0.08


class Node:
    """A node that runs inside `async with`. `folder` becomes the host's root, under which every host path resolves.

    With `kubelet_link`, the standard kubelet folder is a link to `kubelet_dir`, as on MicroK8s.
    `gates` overrides feature gates by name, and True turns on all that the release has.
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
        self.runtime = Runtime(self.machine, cdi_dir)
        self.kubelet = Kubelet(self.machine, self.api, self.runtime)
        self.device_plugins, self.watcher = self.kubelet.device_plugins, self.kubelet.watcher
        self.dra, self.pod_resources = self.kubelet.dra, self.kubelet.pod_resources
        self.sandboxes, self.nri, self._starts_nri = self.kubelet.sandboxes, self.kubelet.sandboxes.nri, nri
        self.agents: list[RunningAgent] = []
        self._unscheduled: set[str] = set()
        """The UIDs of the pods whose binding has failed."""
        self._numbers = itertools.count(1)

    async def __aenter__(self) -> "Node":
        async with contextlib.AsyncExitStack() as stack:
            for stop in (self.api.stop, self.kubelet.stop, self.nri.stop, self.stop_agent):
                stack.push_async_callback(stop)
            if self._starts_nri:
                await self.nri.start()
            await self.api.start()
            await self.kubelet.start()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    until = staticmethod(until)

    # The agent

    def options(self, **overrides: Any) -> Options:
        """The options that point an agent in this process at this node."""
        defaults: dict[str, Any] = {
            "node_name": self.name,
            "host_root": self.folder,
            "kubeconfig": str(self.api.kubeconfig),
            "kubelet_dir": self.machine.kubelet_dir,
            "cdi_dir": self.cdi_dir,
            "timing": SHORT_TIMING,
            "is_device_node": self.machine.is_device_node,
            "signal_container": self.machine.signal_container,
        }
        return Options(**defaults | overrides)

    def flags(self) -> list[str]:
        """The flags that point a `devlet run` process at this node. Start it with asyncio, so the node can answer."""
        self.machine.make_fifos()
        names = ("node_name", "host_root", "kubeconfig", "kubelet_dir", "cdi_dir")
        return [f"--{name.replace('_', '-')}={getattr(self.options(), name)}" for name in names]

    async def start_agent(
        self, *drivers: type[Driver[Any]] | Entry, api: ApiChoice | None = None, wait: bool = True, **options: Any
    ) -> RunningAgent:
        """Start an agent for driver classes or config entries. Unless `wait` is false, wait until it is ready."""
        entries = [driver if isinstance(driver, Entry) else entry_for(driver) for driver in drivers]
        return await self.launch_agent(entries, None, wait=wait, api=api, **options)

    async def start_agent_from(self, config: Path, **options: Any) -> RunningAgent:
        """Start an agent that follows edits of the file `config`."""
        source = Source(config=config)
        return await self.launch_agent(source.load(), source, **options)

    async def launch_agent(
        self, entries: Sequence[Entry], source: Source | None, *, wait: bool = True, **options: Any
    ) -> RunningAgent:
        self.agents.append(agent := RunningAgent(entries, self.options(**options), source))
        if wait:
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

    async def kill_agent(self) -> None:
        """End every agent with no orderly stop."""
        while self.agents:
            await self.agents.pop().kill()

    # What the cluster sees

    def path(self, host_path: str) -> Path:
        return self.machine.path(host_path)

    def healthy(self, resource: str) -> list[str]:
        """The IDs that the kubelet counts as healthy for a device plugin's resource, including those in use."""
        return self.device_plugins.healthy(resource)

    def slices(self, driver: str | None = None) -> list[Json]:
        """The ResourceSlices, in the shape of resource.k8s.io/v1 whichever version they were written in."""
        return self.api.slices.select({"driver": driver} if driver else {})

    def published(self, driver: str) -> dict[str, Json]:
        """The devices that the scheduler sees, by name."""
        return {device["name"]: device for _, device in self.scheduler.offered(driver)}

    def health(self, pod: Pod) -> dict[str, Health]:
        """What a running pod's status says of its first container's DRA devices, by device name."""
        return self.kubelet.health_of(pod.containers[0])

    def evicted(self, pod: Pod) -> bool:
        """True if a NoExecute taint has ever applied to the pod, or the agent deleted it. It runs till `delete_pod`."""
        return pod.uid in self.scheduler.evicted or pod.uid in self.api.deleted_pods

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
        """Create a claim, replacing any other of that name. Its first pod, or `allocate`, gives it devices."""
        claim = ResourceClaim(name or f"claim-{next(self._numbers)}", namespace, requests)
        self.scheduler.create(claim)
        return claim

    def allocate(self, claim: ResourceClaim) -> ResourceClaim:
        self.scheduler.allocate(claim)
        return claim

    def delete_claim(self, claim: ResourceClaim) -> None:
        self.api.delete_claim(claim.namespace, claim.name)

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
        name = name or f"pod-{next(self._numbers)}"
        pod = Pod(name, namespace, containers, init_containers, token_volume, host_network)
        if len({container.name for container in pod.all_containers}) < len(pod.all_containers):
            raise ValueError(f"pod {pod.name} has two containers of one name")
        if any(claim.namespace != namespace for claim in pod.claims):
            raise ValueError(f"pod {pod.name} can use only claims in its own namespace, {namespace}")
        self._schedule(pod)
        self.api.pods[namespace, pod.name] = pod.api_object()
        if host_network:
            metadata = {"namespace": namespace, "name": pod.name, "uid": pod.uid}
            self.api.objects["pods"].append({"metadata": metadata, "spec": {"hostNetwork": True}})
        return pod

    def _schedule(self, pod: Pod) -> None:
        for claim in pod.claims:
            self.scheduler.allocate(claim)
        for claim in pod.claims:
            self.scheduler.reserve(claim, pod.name, pod.uid)

    async def bind_pod(self, pod: Pod, seconds: float = BINDING_SECONDS) -> None:
        """Wait for the binding conditions of the pod's claims, if they have any.

        After a failure or a timeout, it deallocates the claims and raises PodFailure. The next call allocates again.
        """
        if not pod.active or pod in self.kubelet.pods:
            return
        if pod.uid in self._unscheduled:
            self._schedule(pod)
            self._unscheduled.remove(pod.uid)
        with contextlib.suppress(TimeoutError):
            await until(lambda: binding_problem(pod.claims) != "", seconds)
        if (problem := binding_problem(pod.claims)) is not None:
            self._unreserve(pod)
            self._unscheduled.add(pod.uid)
            raise PodFailure(pod, "FailedScheduling", problem or "device binding timeout")

    async def sync_pod(self, pod: Pod) -> Pod:
        """Make one attempt to start what is not running. Call it again after a failure, an exit or a reboot."""
        await self.bind_pod(pod)
        await self.kubelet.sync(pod)
        return pod

    async def run_pod(self, name: str = "", **spec: Any) -> Pod:
        """Schedule a pod with the arguments of `create_pod`, and start it."""
        return await self.sync_pod(self.create_pod(name, **spec))

    def exit_container(self, pod: Pod, name: str = "main") -> None:
        self.machine.stop_container(pod, name)

    async def restart_container(self, pod: Pod, name: str = "main") -> None:
        self.exit_container(pod, name)
        await self.sync_pod(pod)

    async def kill_sandbox(self, pod: Pod) -> None:
        """End the pod's sandbox and containers. The runtime still lists it, and `sync_pod` makes a new one."""
        self.kubelet.stop_containers(pod)
        pod.completed.clear()
        await self.sandboxes.stop(pod)

    async def finish_pod(self, pod: Pod) -> None:
        """End the pod's containers for good, as when a Job completes. The pod is not deleted."""
        await self.kubelet.terminate(pod)
        self._unreserve(pod)

    async def delete_pod(self, pod: Pod) -> None:
        """Stop and delete a pod, even a force-deleted one. If an unprepare fails, call this again to retry."""
        await self.finish_pod(pod)
        self._remove_from_api(pod)
        await self.kubelet.clean_up(pod)

    def force_delete_pod(self, pod: Pod) -> None:
        """The cluster forgets the pod and frees its devices, while its containers run on until `delete_pod`."""
        self._remove_from_api(pod)
        self._unreserve(pod)

    def _remove_from_api(self, pod: Pod) -> None:
        if not pod.deleted:
            self.api.pods.pop((pod.namespace, pod.name), None)
        pod.deleted = True

    def _unreserve(self, pod: Pod) -> None:
        for claim in pod.claims:
            self.scheduler.unreserve(claim, pod.uid)

    # Outages

    def upgrade(self, version: str, gates: Gates = None) -> None:
        """Upgrade the control plane, which ends its watches. The kubelet follows when it is next started."""
        self.api.upgrade(Release.parse(version, gates))

    async def stop_kubelet(self) -> None:
        await self.kubelet.stop()

    async def start_kubelet(self, blank_seconds: float = BLANK_SECONDS) -> None:
        """Start it, which deletes device plugins' sockets and the slices. It lists no pods for `blank_seconds`."""
        self.pod_resources.blank_for(blank_seconds)
        await self.kubelet.start()

    async def restart_kubelet(self, blank_seconds: float = BLANK_SECONDS) -> None:
        await self.stop_kubelet()
        await self.start_kubelet(blank_seconds)

    async def reboot(self) -> None:
        """Kill the agents and every container, and start the kubelet. `sync_pod` then brings each pod back."""
        await self.kill_agent()
        await self.kubelet.reboot_host()
        await self.start_kubelet()
