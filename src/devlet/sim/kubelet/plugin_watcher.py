"""The simulated kubelet's plugin watcher, through which DRA drivers register.

A driver registers by creating a socket in plugins_registry. The kubelet calls GetInfo on it, and reports the outcome
with NotifyRegistrationStatus (pkg/kubelet/pluginmanager). The driver stays registered until that socket file is
removed or replaced, even if its process has died. The kubelet deletes the node's ResourceSlices when it starts, and a
driver's slices after its last instance leaves (pkg/kubelet/cm/dra/plugin/dra_plugin_manager.go).
"""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from devlet.kubelet import methods, sockets
from devlet.kubelet.client import Client
from devlet.kubelet.proto import registration_pb2 as registration
from devlet.kubelet.server import RpcError
from devlet.sim.machine import Machine
from devlet.sim.release import Release
from devlet.sim.waiting import Tasks, pause

# These are shortened for tests. A real kubelet checks every second, and backs off from 0.5 s to two minutes.
SCAN_SECONDS = 0.01
FIRST_RETRY_SECONDS = 0.05
SLOWEST_RETRY_SECONDS = 2
# A real kubelet gives GetInfo one second, which a correct plugin can miss on a busy test machine.
CALL_SECONDS = 5


@dataclass(frozen=True)
class Plugin:
    """One registered instance of a DRA driver."""

    driver: str
    endpoint: str
    """The host path of its DRA socket, as it reported it."""
    service: str
    """The one of its advertised services that this kubelet calls."""
    registration_socket: Path
    versions: tuple[str, ...]
    """Every service that it advertised."""


def _sockets_in(folder: Path) -> Iterator[tuple[Path, sockets.Identity]]:
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            if identity := sockets.identity(path):
                yield path, identity


class PluginWatcher:
    def __init__(self, machine: Machine, release: Release, wipe: Callable[[dict[str, str]], object], dra: bool) -> None:
        """`wipe` deletes the node's slices whose spec has the given fields. Without `dra`, drivers are refused."""
        self.folder = machine.folder(f"{machine.kubelet_dir}/plugins_registry")
        self.plugins: list[Plugin] = []
        """The registered instances, oldest first."""
        self.refusals: list[str] = []
        """The error that each refused registration was sent."""
        self.to_ignore = 0
        """A test sets this to make the kubelet overlook that many new sockets, each until it is created again."""
        self.wipe_seconds: float = 30 if release.minor >= 33 else 0
        """How long after a driver's last instance has left its slices are deleted."""
        self._machine, self._release, self._wipe_slices = machine, release, wipe
        self.dra = dra
        self._pending_wipes: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks()

    def start(self) -> None:
        self._wipe_slices({})
        self._tasks.start(self._scan())

    async def stop(self) -> None:
        await self._tasks.stop()
        self.plugins.clear()

    def plugin(self, driver: str) -> Plugin | None:
        """The instance that gets the calls: the newest, or from 1.34 the newest that can be reached."""
        instances = [plugin for plugin in self.plugins if plugin.driver == driver]
        if self._release.minor >= 34 and len(instances) > 1:
            instances.sort(key=lambda plugin: sockets.is_listening(self._machine.path(plugin.endpoint)))
        return instances[-1] if instances else None

    async def _scan(self) -> None:
        seen: dict[tuple[Path, sockets.Identity], asyncio.Task[None]] = {}
        while True:
            present = list(_sockets_in(self.folder))
            for gone in seen.keys() - present:
                seen.pop(gone).cancel()
                self._deregister(gone[0])
            for new in present:
                if new not in seen:
                    seen[new] = self._tasks.start(self._register(new[0]))
            await pause(SCAN_SECONDS)

    async def _register(self, path: Path) -> None:
        host_path = f"{self._machine.kubelet_dir}/plugins_registry/{path.relative_to(self.folder)}"
        delay = FIRST_RETRY_SECONDS
        while True:
            if self.to_ignore and sockets.is_listening(path):
                self.to_ignore -= 1
                return
            with contextlib.suppress(RpcError), Client(path, authority=quote(host_path, safe="")) as client:
                if sockets.fits(host_path) and await self._greet(client, path, host_path):
                    return
            await asyncio.sleep(delay)
            delay = min(delay * 2, SLOWEST_RETRY_SECONDS)

    async def _greet(self, client: Client, path: Path, host_path: str) -> bool:
        """Run the registration handshake. Returns False if the plugin was refused, and must be tried again."""
        info = await client.call(methods.GET_INFO, registration.InfoRequest(), CALL_SECONDS)
        service = self._release.dra_service(info.supported_versions)
        plugin = Plugin(info.name, info.endpoint or host_path, service or "", path, tuple(info.supported_versions))
        if refusal := self._reason_to_refuse(info, plugin):
            self.refusals.append(refusal)
            await client.call(methods.NOTIFY_REGISTRATION, registration.RegistrationStatus(error=refusal), CALL_SECONDS)
            return False
        self.plugins.append(plugin)
        if wipe := self._pending_wipes.pop(plugin.driver, None):
            wipe.cancel()
        with contextlib.suppress(RpcError):
            status = registration.RegistrationStatus(plugin_registered=True)
            await client.call(methods.NOTIFY_REGISTRATION, status, CALL_SECONDS)
        return True

    def _reason_to_refuse(self, info: registration.PluginInfo, plugin: Plugin) -> str | None:
        others = [other for other in self.plugins if other.driver == plugin.driver]
        if info.type != "DRAPlugin" or not self.dra:
            return f"RegisterPlugin error -- no handler registered for plugin type: {info.type}"
        if not plugin.service:
            return f"none of the supported gRPC service versions were offered: {list(info.supported_versions)}"
        if others and self._release.minor == 31:
            return f"another plugin with the same name is already registered: {plugin.driver}"
        if self._release.minor >= 33 and any(other.endpoint == plugin.endpoint for other in others):
            return f"endpoint {plugin.endpoint} already registered for DRA driver plugin {plugin.driver}"
        return None

    def _deregister(self, path: Path) -> None:
        for leaving in [plugin for plugin in self.plugins if plugin.registration_socket == path]:
            self.plugins.remove(leaving)
            if self._release.minor <= 32:  # these releases deregister by driver name, so a newer instance goes too
                self.plugins[:] = [plugin for plugin in self.plugins if plugin.driver != leaving.driver]
            if not self.plugin(leaving.driver):
                self._pending_wipes[leaving.driver] = self._tasks.start(self._wipe_after_delay(leaving.driver))

    async def _wipe_after_delay(self, driver: str) -> None:
        await asyncio.sleep(self.wipe_seconds)
        self._wipe_slices({"driver": driver})
