"""The kubelet's end of DRA drivers' health streams."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto import drahealth_pb2 as api
from devlet.kubelet.server import RpcError
from devlet.sim.calls import Call, timed
from devlet.sim.machine import Machine
from devlet.sim.release import HEALTH, Release
from devlet.sim.waiting import Tasks, pause
from devlet.sim.watcher import SCAN_SECONDS, Plugin, PluginWatcher

# A real kubelet waits 5 s.
REOPEN_SECONDS = 0.05
MESSAGE_BYTES_LIMIT = 1024


class Health(NamedTuple):
    status: Literal["Healthy", "Unhealthy", "Unknown"]
    message: str = ""


@dataclass(frozen=True)
class Report:
    service: str
    response: api.NodeWatchResourcesResponse
    at: float


class HealthStreams:
    def __init__(self, machine: Machine, release: Release, watcher: PluginWatcher) -> None:
        self.expiry_seconds: float = 30
        """How long a device's health lasts, unless from 1.35 the driver says otherwise."""
        self.reports: list[Report] = []
        """Every message that has arrived."""
        self.calls: list[Call] = []
        self._machine, self._release, self._watcher = machine, release, watcher
        self._latest: dict[str, dict[tuple[str, str], tuple[api.DeviceHealth, float]]] = {}
        self._tasks = Tasks()

    def start(self) -> None:
        if self._release.has(HEALTH):
            self._tasks.start(self._scan())

    async def stop(self) -> None:
        await self._tasks.stop()

    def of(self, driver: str, pool: str, device: str) -> Health:
        if not (latest := self._latest.get(driver, {}).get((pool, device))):
            return Health("Unknown")
        entry, received = latest
        own_seconds = max(entry.health_check_timeout_seconds, 0) if self._release.minor >= 35 else 0
        if time.monotonic() - received > (own_seconds or self.expiry_seconds):
            return Health("Unknown")
        message = entry.message if self._release.minor >= 36 else ""
        if len(message.encode()) > MESSAGE_BYTES_LIMIT:
            message = message.encode()[: MESSAGE_BYTES_LIMIT - 3].decode(errors="ignore") + "..."
        if entry.health == api.DeviceHealth.UNKNOWN:
            return Health("Unknown", message)
        return Health("Healthy" if entry.health == api.DeviceHealth.HEALTHY else "Unhealthy", message)

    async def _scan(self) -> None:
        following: dict[Plugin, asyncio.Task[None]] = {}
        while True:
            for gone in following.keys() - self._watcher.plugins:
                following.pop(gone).cancel()
            for plugin in self._watcher.plugins:
                if plugin not in following:
                    following[plugin] = self._tasks.start(self._follow(plugin))
            await pause(SCAN_SECONDS)

    async def _follow(self, plugin: Plugin) -> None:
        while service := self._release.health_service(plugin.versions):
            try:
                await self._read(plugin, service)
            except RpcError as error:
                if error.code == "UNIMPLEMENTED" and self._release.minor >= 37:
                    return
            finally:
                self._latest.pop(plugin.driver, None)  # whichever of the driver's instances it came from
            await pause(REOPEN_SECONDS)

    async def _read(self, plugin: Plugin, service: str) -> None:
        method = methods.WATCH_RESOURCES[service]
        with timed(self.calls, plugin.driver, method.name), Client(self._machine.path(plugin.endpoint)) as client:
            stream = client.stream(method, api.NodeWatchResourcesRequest())
            async with contextlib.aclosing(stream):
                async for response in stream:
                    now = time.monotonic()
                    self.reports.append(Report(service, response, now))
                    # A device that a message leaves out keeps its health until that expires.
                    self._latest.setdefault(plugin.driver, {}).update(
                        ((entry.device.pool_name, entry.device.device_name), (entry, now)) for entry in response.devices
                    )
