"""The device manager's side of the Device Plugin API, in plain values."""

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
from devlet.model.allocation import Claim
from devlet.sim.kubelet import Call
from devlet.sim.kubelet.device_manager import DeviceManager, PodResources
from devlet.sim.kubelet.device_plugins import DevicePlugins
from devlet.sim.kubelet.dra_manager import DraCalls, HealthStreams
from devlet.sim.kubelet.plugin_watcher import PluginWatcher, listening
from devlet.sim.machine import Machine
from devlet.sim.objects import Container, Pod
from devlet.sim.release import Release
from devlet.sim.waiting import until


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


def _plain(ids: Sequence[str], answer: dp.ContainerAllocateResponse) -> ContainerAnswer:
    return ContainerAnswer(
        ids=tuple(ids),
        env=dict(answer.envs),
        annotations=dict(answer.annotations),
        device_nodes=tuple((node.host_path, node.container_path, node.permissions) for node in answer.devices),
        mounts=tuple((mount.host_path, mount.container_path, mount.read_only) for mount in answer.mounts),
        cdi_ids=tuple(device.name for device in answer.cdi_devices),
    )


class DevicePluginClient:
    """Takes registrations on `kubelet.sock`, follows each plugin's list, and serves pod resources."""

    def __init__(self, plugins: DevicePlugins, admission: DeviceManager, pods: list[Pod]) -> None:
        self._plugins, self._admission, self._pods = plugins, admission, pods

    @property
    def devices(self) -> dict[str, dict[str, str]]:
        """By resource, each ID with its health."""
        listed = self._plugins.devices.items()
        return {resource: {id: device.health for id, device in devices.items()} for resource, devices in listed}

    async def wait_for(self, resource: str, seconds: float = 20) -> None:
        """Until a plugin has registered `resource` and sent a list. Raises TimeoutError."""
        try:
            await until(lambda: (endpoint := self._plugins.endpoint(resource)) and endpoint.listed, seconds)
        except TimeoutError:
            seen = ", ".join(sorted({call.resource_name for call in self._plugins.registrations})) or "nothing"
            raise TimeoutError(f"no list of {resource} in {seconds} s; Register was called for {seen}") from None

    async def allocate(self, resource: str, ids: Sequence[str]) -> ContainerAnswer:
        """A bare Allocate of any IDs, of which no record is kept. Like the kubelet's, it has no time limit."""
        return _plain(ids, await self._plugins.allocate(resource, ids))

    async def admit(self, pod: str, limits: Mapping[str, int]) -> dict[str, ContainerAnswer]:
        """Choose, allocate and pre-start for a pod of one container, by resource. Pod resources then lists it.

        Raises PodFailure if admission fails, and RpcError if PreStartContainer does.
        """
        if any(other.name == pod for other in self._pods):
            raise ValueError(f"pod {pod} is admitted already; remove it first, or use another name")
        container = Container("main", dict(limits))
        self._pods.append(new := Pod(pod, "default", [container]))
        try:
            async with self._admission.turn:
                await self._admission.admit(new)
            await self._admission.pre_start(new, container)
        except BaseException:
            self.remove(pod)
            raise
        return {grant.resource: _plain(grant.ids, grant.answer) for grant in self._admission.grants(new, container)}

    def remove(self, pod: str) -> None:
        """Free an admitted pod's devices. No call tells the plugin."""
        if not (found := next((other for other in self._pods if other.name == pod), None)):
            raise ValueError(f"no pod {pod} is admitted; give a name that admit() was given")
        found.deleted = True
        self._pods.remove(found)


# MERGED: The plugin watcher and the DRA calls, in plain values.


@dataclass(frozen=True, kw_only=True)
class PreparedDevice:
    pool: str
    name: str
    requests: tuple[str, ...]
    cdi_ids: tuple[str, ...]
    share_id: str | None


@dataclass(frozen=True, kw_only=True)
class ClaimAnswer:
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
        """What each refused registration was told."""
        return list(self._watcher.refusals)

    async def wait_for(self, driver: str, seconds: float = 20) -> None:
        """Until `driver` is registered. Raises TimeoutError."""
        try:
            await until(lambda: self._watcher.plugin(driver), seconds)
        except TimeoutError:
            cause = self.refusals[-1] if self.refusals else f"no socket in {self._watcher.folder} gave that name"
            raise TimeoutError(f"{driver} has not registered in {seconds} s: {cause}") from None

    async def prepare(self, driver: str, *claims: Claim) -> dict[str, ClaimAnswer]:
        """NodePrepareResources. The answers are by claim UID. Raises RpcError if the call as a whole fails."""
        answers = await self._calls.prepare(driver, *claims)
        return {
            uid: ClaimAnswer(error=a.error, devices=tuple(map(_prepared_device, a.devices)))
            for uid, a in answers.items()
        }

    async def unprepare(self, driver: str, *claims: Claim) -> dict[str, ClaimAnswer]:
        """NodeUnprepareResources, answered like `prepare`."""
        answers = await self._calls.unprepare(driver, *claims)
        return {uid: ClaimAnswer(error=answer.error) for uid, answer in answers.items()}

    def health(self, driver: str, pool: str, device: str) -> str:
        """Healthy, Unhealthy or Unknown, by the health stream. It is Unknown once the report expires or that ends."""
        return self._health.of(driver, pool, device).status


# MERGED: The clients together, with the lifetime of one kubelet process.


class KubeletClients:
    """Plays the kubelet in `root`/var/lib/kubelet inside `async with`. Entering it again is a kubelet restart.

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
        pods: list[Pod] = []
        self._watcher = PluginWatcher(machine, parsed, wipe=lambda _: None, dra=True)
        self._health = HealthStreams(machine, parsed, self._watcher)
        self._plugins = DevicePlugins(machine, parsed)
        admission, dra = DeviceManager(self._plugins), DraCalls(machine, parsed, self._watcher)
        self._pod_resources = PodResources(machine, parsed, admission, pods)
        self.calls: list[Call] = []
        """In the order in which they ended."""
        dra.calls = self._health.calls = self._plugins.calls = self.calls
        dra.deadline = call_seconds
        self.dra = DraClient(self._watcher, dra, self._health)
        self.device_plugins = DevicePluginClient(self._plugins, admission, pods)

    async def __aenter__(self) -> Self:
        # A starting kubelet deletes device plugins' sockets, which would wreck a node that has a real one.
        for socket in (self._plugins.folder / "kubelet.sock", self._pod_resources.socket):
            if listening(socket):
                raise ValueError(f"a kubelet is serving {socket} already; give a root of the test's own")
        async with contextlib.AsyncExitStack() as stack:
            for part in (self._plugins, self._pod_resources, self._watcher, self._health):
                stack.push_async_callback(part.stop)
            await self._plugins.start()
            await self._pod_resources.start()
            self._watcher.start()
            self._health.start()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()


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
