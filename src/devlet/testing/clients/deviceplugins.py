"""The device manager's side of the Device Plugin API, in plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from devlet.kubelet.proto import deviceplugin_pb2 as dp
from devlet.sim.admission import Admission
from devlet.sim.deviceplugins import DevicePlugins
from devlet.sim.pods import Container, Pod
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

    def __init__(self, plugins: DevicePlugins, admission: Admission, pods: list[Pod]) -> None:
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
