"""The kubelet's handling of pods. Nothing is retried unasked, so a test decides when each attempt happens."""

import copy

from devlet.kubelet.server import RpcError
from devlet.sim.controlplane.apiserver import ApiServer
from devlet.sim.kubelet.device_manager import DeviceManager, PodResources
from devlet.sim.kubelet.device_plugins import DevicePlugins
from devlet.sim.kubelet.dra_manager import DraManager, Health, HealthStreams
from devlet.sim.kubelet.plugin_watcher import PluginWatcher
from devlet.sim.machine import Machine
from devlet.sim.objects import Container, Pod, PodFailure
from devlet.sim.release import HEALTH
from devlet.sim.runtime.containers import CreateError, Runtime, Sandboxes


class Kubelet:
    Watcher = PluginWatcher

    def __init__(self, machine: Machine, api: ApiServer, runtime: Runtime) -> None:
        self.running = False
        self.pods: list[Pod] = []
        self.release, self._api = copy.copy(api.release), api
        self.device_plugins = DevicePlugins(machine, self.release)
        here = {"nodeName": api.node["metadata"]["name"]}
        self.watcher = self.Watcher(machine, self.release, lambda of: api.slices.wipe(here | of), bool(api.versions))
        self.dra = DraManager(machine, self.release, self.watcher)
        self.health = HealthStreams(machine, self.release, self.watcher)
        self._admission = DeviceManager(self.device_plugins)
        self.pod_resources = PodResources(machine, self.release, self._admission, self.pods)
        self.sandboxes = Sandboxes(machine)
        self._machine, self._runtime = machine, runtime
        self._admitted: set[Pod] = set()
        self._stops = 0

    async def start(self) -> None:
        if self.running:
            raise ValueError("the kubelet is running already")
        self.running = True
        self.release.become(self._api.release)
        self._api.node["status"]["nodeInfo"]["kubeletVersion"] = str(self.release)
        await self.device_plugins.start()
        await self.pod_resources.start()
        self.watcher.start()
        self.health.start()

    async def stop(self) -> None:
        self.running = False
        self._stops += 1
        await self.health.stop()
        await self.watcher.stop()
        await self.pod_resources.stop()
        await self.device_plugins.stop()
        self.dra.forget_prepared()

    def health_of(self, container: Container) -> dict[str, Health]:
        """A pod's status names each device by its first CDI ID, so of those that share one it shows only the first."""
        shown: dict[str, tuple[str, Health]] = {}
        for driver, device in self.dra.devices(container) if self.release.has(HEALTH) else ():
            place = (driver, device.pool_name, device.device_name)
            resource_id = next(iter(device.cdi_device_ids), "/".join(place))
            shown.setdefault(resource_id, (device.device_name, self.health.of(*place)))
        return dict(shown.values())

    def lose_power(self) -> None:
        self._admitted.clear()
        self.sandboxes.lose_power()
        for pod in self.pods:
            self.stop_containers(pod)
            pod.completed.clear()
            if pod.active:
                pod.phase = "Pending"

    def _require_running(self) -> None:
        if not self.running:
            raise ValueError("the kubelet is stopped; start it first")

    async def sync(self, pod: Pod) -> None:
        """Take the pod as far towards running as it can go."""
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
            if pod.is_transient(container) and container.name in pod.pids:
                if container.lingers:
                    return
                self.exit_container(pod, container.name)
        if pod.active:
            pod.phase = "Running"

    async def _admit(self, pod: Pod) -> None:
        async with self._admission.turn:
            if pod not in self.pods:
                self.pods.append(pod)
            stops = self._stops
            try:
                await self._admission.admit(pod)
            except PodFailure:
                if stops == self._stops:  # a kubelet that died in the call has decided nothing
                    pod.phase = "Failed"
                raise
            self._admitted.add(pod)

    async def _start_container(self, pod: Pod, container: Container) -> None:
        try:
            await self._admission.pre_start(pod, container)
        except RpcError as error:
            raise PodFailure(pod, "CreateContainerConfigError", str(error)) from None
        if not pod.active:
            return
        grants = self._admission.grants(pod, container)
        try:
            given = self._runtime.create([grant.answer for grant in grants], self.dra.cdi_ids(container))
        except CreateError as error:
            raise PodFailure(pod, "CreateContainerError", str(error)) from None
        await self.sandboxes.admit_container(pod, container.name, given)
        if not pod.active:
            return
        given.device_ids = {grant.resource: grant.ids for grant in grants}
        pod.given[container.name] = given
        self._machine.start_container(pod, container.name)

    def exit_container(self, pod: Pod, name: str) -> None:
        self._machine.stop_container(pod, name)
        if any(container.name == name and pod.is_transient(container) for container in pod.all_containers):
            pod.completed.add(name)

    def stop_containers(self, pod: Pod) -> None:
        for name in list(pod.pids):
            self._machine.stop_container(pod, name)

    async def terminate(self, pod: Pod) -> None:
        """If unprepare fails, the pod stays as it is, with no containers, until this is called again."""
        self._require_running()
        self.stop_containers(pod)
        await self.sandboxes.stop(pod)
        await self.dra.unprepare_pod(pod)
        self._machine.unmount_volumes(pod)
        self._machine.remove_pod_cgroup(pod)
        if pod.phase != "Failed":
            pod.phase = "Succeeded"

    async def clean_up(self, pod: Pod) -> None:
        """The loop that removes a deleted pod's files is the one that admits pods, so it waits for any Allocate."""
        async with self._admission.turn:
            self._machine.remove_pod(pod)
            self._admitted.discard(pod)
            if pod in self.pods:
                self.pods.remove(pod)
        await self.sandboxes.remove(pod)
