"""The plugin watcher and the DRA calls, in plain values."""

from dataclasses import dataclass

from devlet.kubelet.proto import dra_pb2
from devlet.model.allocation import Claim
from devlet.sim.claims import DraCalls
from devlet.sim.health import HealthStreams
from devlet.sim.waiting import until
from devlet.sim.watcher import PluginWatcher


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


def _plain(device: dra_pb2.Device) -> PreparedDevice:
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
        return {uid: ClaimAnswer(error=a.error, devices=tuple(map(_plain, a.devices))) for uid, a in answers.items()}

    async def unprepare(self, driver: str, *claims: Claim) -> dict[str, ClaimAnswer]:
        """NodeUnprepareResources, answered like `prepare`."""
        answers = await self._calls.unprepare(driver, *claims)
        return {uid: ClaimAnswer(error=answer.error) for uid, answer in answers.items()}

    def health(self, driver: str, pool: str, device: str) -> str:
        """Healthy, Unhealthy or Unknown, by the health stream. It is Unknown once the report expires or that ends."""
        return self._health.of(driver, pool, device).status
