"""The kubelet's side of the Device Plugin API and of DRA, for testing a plugin that is written in any language.

These public classes wrap the same parts that the simulated node's kubelet is made of. They are async and run on the
real clock, with no API server and no container runtime. Answers come back as plain frozen values, so that a test never
depends on protobuf or gRPC types. docs/test-kit.md describes every name that is exported here.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from devlet.agent.options import KUBELET_DIR
from devlet.kubelet.proto import deviceplugin_pb2 as dp
from devlet.kubelet.proto import dra_pb2
from devlet.kubelet.server import RpcError
from devlet.kubelet.sockets import is_listening
from devlet.model.allocation import Claim
from devlet.sim.kubelet import Call
from devlet.sim.kubelet.dra_manager import DraCalls, HealthStreams
from devlet.sim.kubelet.plugin_watcher import PluginWatcher
from devlet.sim.kubelet.pod_sync import PluginManagers
from devlet.sim.machine import Machine
from devlet.sim.objects import Container, Pod
from devlet.sim.release import Release
from devlet.sim.waiting import until

__all__ = [
    "Call",
    "ClaimAnswer",
    "ContainerAnswer",
    "DevicePluginClient",
    "DraClient",
    "KubeletClients",
    "PreparedDevice",
    "RpcError",
]


@dataclass(frozen=True, kw_only=True)
class ContainerAnswer:
    """What Allocate answered for one container and one resource."""

    ids: tuple[str, ...]
    env: Mapping[str, str]
    annotations: Mapping[str, str]
    device_nodes: tuple[tuple[str, str, str], ...]
    """Each is the host path, the path in the container, and the permissions."""
    mounts: tuple[tuple[str, str, bool], ...]
    """Each is the host path, the path in the container, and whether it is read-only."""
    cdi_ids: tuple[str, ...]


def _container_answer(ids: Sequence[str], answer: dp.ContainerAllocateResponse) -> ContainerAnswer:
    return ContainerAnswer(
        ids=tuple(ids),
        env=dict(answer.envs),
        annotations=dict(answer.annotations),
        device_nodes=tuple((node.host_path, node.container_path, node.permissions) for node in answer.devices),
        mounts=tuple((mount.host_path, mount.container_path, mount.read_only) for mount in answer.mounts),
        cdi_ids=tuple(device.name for device in answer.cdi_devices),
    )


class DevicePluginClient:
    """Accepts registrations on `kubelet.sock`, follows each plugin's device list, and serves pod resources."""

    def __init__(self, kubelet: PluginManagers) -> None:
        self._plugins, self._manager, self._pods = kubelet.device_plugins, kubelet.device_manager, kubelet.pods

    @property
    def devices(self) -> dict[str, dict[str, str]]:
        """The health of each device ID, by resource."""
        listed = self._plugins.devices.items()
        return {resource: {id: device.health for id, device in devices.items()} for resource, devices in listed}

    async def wait_for(self, resource: str, seconds: float = 20) -> None:
        """Wait until a plugin has registered `resource` and sent its devices. Raises TimeoutError."""
        try:
            await until(lambda: (endpoint := self._plugins.endpoint(resource)) and endpoint.listed, seconds)
        except TimeoutError:
            seen = ", ".join(sorted({call.resource_name for call in self._plugins.registrations})) or "nothing"
            raise TimeoutError(f"no list of {resource} in {seconds} s; Register was called for {seen}") from None

    async def allocate(self, resource: str, ids: Sequence[str]) -> ContainerAnswer:
        """Call Allocate for any IDs, and keep no record of it. As in a real kubelet, it has no time limit."""
        return _container_answer(ids, await self._plugins.allocate(resource, ids))

    async def admit(self, pod: str, limits: Mapping[str, int]) -> dict[str, ContainerAnswer]:
        """Admit a pod with one container: choose devices, allocate them and pre-start. Returns the answers by resource.

        Pod resources then lists the pod. Raises PodFailure if admission fails, and RpcError if PreStartContainer does.
        """
        if any(other.name == pod for other in self._pods):
            raise ValueError(f"pod {pod} is admitted already; remove it first, or use another name")
        container = Container("main", dict(limits))
        self._pods.append(new := Pod(pod, "default", [container]))
        try:
            async with self._manager.admission_lock:
                await self._manager.admit(new)
            await self._manager.pre_start(new, container)
        except BaseException:
            self.remove(pod)
            raise
        return {
            each.resource: _container_answer(each.ids, each.answer)
            for each in self._manager.assignments(new, container)
        }

    def remove(self, pod: str) -> None:
        """Free an admitted pod's devices. The Device Plugin API has no call that tells the plugin."""
        if not (found := next((other for other in self._pods if other.name == pod), None)):
            raise ValueError(f"no pod {pod} is admitted; give a name that admit() was given")
        found.deleted = True
        self._pods.remove(found)


@dataclass(frozen=True, kw_only=True)
class PreparedDevice:
    """One device in a driver's answer to NodePrepareResources."""

    pool: str
    name: str
    requests: tuple[str, ...]
    cdi_ids: tuple[str, ...]
    share_id: str | None


@dataclass(frozen=True, kw_only=True)
class ClaimAnswer:
    """What a driver answered for one claim."""

    error: str
    """Empty on success."""
    devices: tuple[PreparedDevice, ...] = ()


def _prepared_device(device: dra_pb2.Device) -> PreparedDevice:
    return PreparedDevice(
        pool=device.pool_name,
        name=device.device_name,
        requests=tuple(device.request_names),
        cdi_ids=tuple(device.cdi_device_ids),
        share_id=device.share_id or None,
    )


class DraClient:
    """Registers the drivers whose sockets appear in `plugins_registry`, and calls the newest instance of each."""

    def __init__(self, watcher: PluginWatcher, calls: DraCalls, health: HealthStreams) -> None:
        self._watcher, self._calls, self._health = watcher, calls, health

    @property
    def drivers(self) -> dict[str, str]:
        """Each registered driver, with the advertised version that this release calls."""
        plugins = (self._watcher.plugin(plugin.driver) for plugin in self._watcher.plugins)
        return {plugin.driver: plugin.service for plugin in plugins if plugin}

    @property
    def refusals(self) -> list[str]:
        """The error that each refused registration was sent."""
        return list(self._watcher.refusals)

    async def wait_for(self, driver: str, seconds: float = 20) -> None:
        """Wait until `driver` is registered. Raises TimeoutError."""
        try:
            await until(lambda: self._watcher.plugin(driver), seconds)
        except TimeoutError:
            cause = self.refusals[-1] if self.refusals else f"no socket in {self._watcher.folder} gave that name"
            raise TimeoutError(f"{driver} has not registered in {seconds} s: {cause}") from None

    async def prepare(self, driver: str, *claims: Claim) -> dict[str, ClaimAnswer]:
        """Call NodePrepareResources, and return the answers by claim UID. Raises RpcError if the whole call fails."""
        answers = await self._calls.prepare(driver, *claims)
        return {
            uid: ClaimAnswer(error=a.error, devices=tuple(map(_prepared_device, a.devices)))
            for uid, a in answers.items()
        }

    async def unprepare(self, driver: str, *claims: Claim) -> dict[str, ClaimAnswer]:
        """Call NodeUnprepareResources, and return the answers as `prepare` does."""
        answers = await self._calls.unprepare(driver, *claims)
        return {uid: ClaimAnswer(error=answer.error) for uid, answer in answers.items()}

    def health(self, driver: str, pool: str, device: str) -> str:
        """Healthy, Unhealthy or Unknown. It is Unknown once the last report expires or the health stream ends."""
        return self._health.of(driver, pool, device).status


class KubeletClients:
    """Acts as the kubelet in `root`/var/lib/kubelet inside `async with`. Entering it again is a kubelet restart.

    `root` stands for `/` in every path that a plugin reports. `call_seconds` limits each DRA call.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        release: str = "1.34.3",
        *,
        gates: Mapping[str, bool] | bool | None = None,
        call_seconds: float = 45,
    ) -> None:
        parsed, machine = Release.parse(release, gates), Machine(Path(root).resolve(), KUBELET_DIR)
        self._kubelet = kubelet = PluginManagers(machine, parsed, wipe=lambda _: None, dra=True)
        dra = DraCalls(machine, parsed, kubelet.watcher)
        self.calls: list[Call] = []
        """The finished calls to plugins, in the order in which they ended."""
        dra.calls = kubelet.health.calls = kubelet.device_plugins.calls = self.calls
        dra.deadline = call_seconds
        self.dra = DraClient(kubelet.watcher, dra, kubelet.health)
        self.device_plugins = DevicePluginClient(kubelet)

    async def __aenter__(self) -> Self:
        # A starting kubelet deletes device plugins' sockets, which would wreck a node that has a real one.
        for socket in (self._kubelet.device_plugins.folder / "kubelet.sock", self._kubelet.pod_resources.socket):
            if is_listening(socket):
                raise ValueError(f"a kubelet is serving {socket} already; give a root of the test's own")
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.push_async_callback(self._kubelet.stop)
            await self._kubelet.start()
            on_failure.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._kubelet.stop()
