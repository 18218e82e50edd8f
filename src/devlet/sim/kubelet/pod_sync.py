"""The simulated kubelet as a whole: its plugin-facing parts, and the steps by which it starts and stops a pod.

A pod is admitted (Allocate), its claims are prepared, its sandbox is created, and then each container is started
(PreStartContainer). A step that fails raises PodFailure with the reason that the pod's event would have. Unlike a
real kubelet, this one retries nothing by itself, so a test decides when each attempt happens. A test can delete a
pod during any await, which is why `pod.active` is checked again between the steps.
"""

import contextlib
import copy
from collections.abc import Callable

from devlet.kubelet.server import RpcError
from devlet.sim.controlplane.apiserver import ApiServer
from devlet.sim.kubelet.device_manager import DeviceManager, PodResources
from devlet.sim.kubelet.device_plugins import DevicePlugins
from devlet.sim.kubelet.dra_manager import DraManager, Health, HealthStreams
from devlet.sim.kubelet.plugin_watcher import PluginWatcher
from devlet.sim.machine import Machine
from devlet.sim.objects import Container, Pod, PodFailure
from devlet.sim.release import HEALTH, Release
from devlet.sim.runtime.containers import CreateError, Runtime, Sandboxes


class PluginManagers:
    """The parts of a kubelet that plugins connect to. They need no API server and no container runtime."""

    Watcher = PluginWatcher

    def __init__(self, machine: Machine, release: Release, wipe: Callable[[dict[str, str]], object], dra: bool) -> None:
        self.release = release
        self.pods: list[Pod] = []
        self.device_plugins = DevicePlugins(machine, release)
        self.device_manager = DeviceManager(self.device_plugins)
        self.pod_resources = PodResources(machine, release, self.device_manager, self.pods)
        self.watcher = self.Watcher(machine, release, wipe, dra)
        self.health = HealthStreams(machine, release, self.watcher)

    async def start(self) -> None:
        await self.device_plugins.start()
        await self.pod_resources.start()
        self.watcher.start()
        self.health.start()

    async def stop(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for part in (self.device_plugins, self.pod_resources, self.watcher, self.health):
                stack.push_async_callback(part.stop)


class Kubelet(PluginManagers):
    def __init__(self, machine: Machine, api: ApiServer, runtime: Runtime) -> None:
        on_node = {"nodeName": api.node["metadata"]["name"]}
        super().__init__(machine, copy.copy(api.release), lambda of: api.slices.wipe(on_node | of), bool(api.versions))
        self.running = False
        self.dra = DraManager(machine, self.release, self.watcher)
        self.sandboxes = Sandboxes(machine)
        self._machine, self._api, self._runtime = machine, api, runtime
        self._admitted: set[Pod] = set()
        self._stops = 0

    async def start(self) -> None:
        """Start in the control plane's current release."""
        if self.running:
            raise ValueError("the kubelet is running already")
        self.running = True
        self.release.become(self._api.release)
        self._api.node["status"]["nodeInfo"]["kubeletVersion"] = str(self.release)
        await super().start()

    async def stop(self) -> None:
        self.running = False
        self._stops += 1
        await super().stop()
        self.dra.forget_prepared()

    def health_of(self, container: Container) -> dict[str, Health]:
        """The health of the container's DRA devices as the pod's status shows it, by device name.

        The status identifies a device by its first CDI ID. If several devices share that ID, it shows only the first.
        """
        shown: dict[str, tuple[str, Health]] = {}
        for driver, device in self.dra.devices(container) if self.release.has(HEALTH) else ():
            place = (driver, device.pool_name, device.device_name)
            resource_id = next(iter(device.cdi_device_ids), "/".join(place))
            shown.setdefault(resource_id, (device.device_name, self.health.of(*place)))
        return dict(shown.values())

    async def reboot_host(self) -> None:
        """Cut the power and boot again, up to the point where the kubelet would be started.

        Every container and sandbox ends, and no plugin is told. Each pod must then be admitted again.
        """
        await self.stop()
        had_nri = self.sandboxes.nri.running
        await self.sandboxes.nri.stop()
        self._admitted.clear()
        self.sandboxes.lose_power()
        for pod in self.pods:
            self.stop_containers(pod)
            pod.completed.clear()
            if pod.active:
                pod.phase = "Pending"
        self._machine.boot()
        if had_nri:
            await self.sandboxes.nri.start()

    def _require_running(self) -> None:
        if not self.running:
            raise ValueError("the kubelet is stopped; start it first")

    async def sync(self, pod: Pod) -> None:
        """Take the pod as far towards Running as it can go. Raises PodFailure."""
        self._require_running()
        if not pod.active:
            raise ValueError(f"pod {pod.name} has ended, and cannot run again")
        if pod not in self._admitted:
            await self._admit(pod)
        if pod.active and not (pod.sandbox and pod.sandbox.running):
            self._machine.create_pod_cgroup(pod)
            self._machine.mount_volumes(pod)
            await self.dra.prepare_pod(pod)
            if pod.active:
                self._machine.create_sandbox(pod)
                await self.sandboxes.run(pod)
        for container in pod.all_containers:
            if pod.active and container.name not in pod.pids and container.name not in pod.completed:
                await self._start_container(pod, container)
            if container in pod.init_containers and container.name in pod.pids:
                self._machine.stop_container(pod, container.name)
                pod.completed.add(container.name)
        if pod.active:
            pod.phase = "Running"

    async def _admit(self, pod: Pod) -> None:
        async with self.device_manager.admission_lock:
            if pod not in self.pods:
                self.pods.append(pod)
            stops = self._stops
            try:
                await self.device_manager.admit(pod)
            except PodFailure:
                if stops == self._stops:  # a kubelet that stopped during Allocate has not rejected the pod
                    pod.phase = "Failed"
                raise
            self._admitted.add(pod)

    async def _start_container(self, pod: Pod, container: Container) -> None:
        try:
            await self.device_manager.pre_start(pod, container)
        except RpcError as error:
            raise PodFailure(pod, "CreateContainerConfigError", str(error)) from None
        if not pod.active:
            return
        assignments = self.device_manager.assignments(pod, container)
        try:
            given = self._runtime.create([each.answer for each in assignments], self.dra.cdi_ids(container))
        except CreateError as error:
            raise PodFailure(pod, "CreateContainerError", str(error)) from None
        await self.sandboxes.admit_container(pod, container.name, given)
        if not pod.active:
            return
        given.device_ids = {each.resource: each.ids for each in assignments}
        pod.given[container.name] = given
        self._machine.start_container(pod, container.name)

    def stop_containers(self, pod: Pod) -> None:
        for name in list(pod.pids):
            self._machine.stop_container(pod, name)

    async def terminate(self, pod: Pod) -> None:
        """Stop the pod and unprepare its claims. If that fails, the pod stays Terminating until the next call."""
        self._require_running()
        self.stop_containers(pod)
        await self.sandboxes.stop(pod)
        await self.dra.unprepare_pod(pod)
        self._machine.unmount_volumes(pod)
        self._machine.remove_pod_cgroup(pod)
        if pod.phase != "Failed":
            pod.phase = "Succeeded"

    async def clean_up(self, pod: Pod) -> None:
        """Remove a deleted pod's files. A kubelet does this in its admission loop, so it waits for any Allocate."""
        async with self.device_manager.admission_lock:
            self._machine.remove_pod(pod)
            self._admitted.discard(pod)
            if pod in self.pods:
                self.pods.remove(pod)
        await self.sandboxes.remove(pod)
