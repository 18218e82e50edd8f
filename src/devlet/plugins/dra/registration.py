"""Opens the DRA plugin's two sockets, and keeps the plugin registered with the kubelet.

The kubelet's plugin watcher looks for sockets in `<kubelet-dir>/plugins_registry`. It calls GetInfo on each new one to
learn the plugin's endpoint, and deregisters the plugin only when that socket's file is removed
(pkg/kubelet/pluginmanager/pluginwatcher/plugin_watcher.go). So the endpoint always opens before the registration
socket and closes after it. The registration socket is created anew if the kubelet misses or refuses it.

Socket names include an instance ID, so that two agents can be registered at once during a rolling update.
"""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from devlet.core.timing import Timing
from devlet.kubelet import methods, sockets
from devlet.kubelet.proto import registration_pb2 as wire
from devlet.kubelet.server import Route, Server, unary
from devlet.model.allocation import DRA
from devlet.model.names import digest
from devlet.platform.folders import FolderEvents
from devlet.platform.root import HostRoot
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff
from devlet.platform.telemetry import meters

log = logging.getLogger(__name__)

INSTANCE_LENGTH = 6
_ANY_INSTANCE = "?" * INSTANCE_LENGTH


class _SocketTemplates(NamedTuple):
    """Paths below the kubelet's folder. `{digest}` stands for a digest of the driver's name and the instance ID."""

    endpoint: str
    registration: str


class Registrar:
    def __init__(self, driver: str, root: HostRoot, kubelet_dir: str, timing: Timing) -> None:
        self._driver = driver
        self._root = root
        self._timing = timing
        self._kubelet_dir = kubelet_dir
        self._templates = _fitting_templates(driver, kubelet_dir)
        self.servers: list[Server] = []
        """The endpoint's server and then the registration socket's, while both are open."""
        self._leaving = False
        self._refused = False
        self._wake = Signal()
        self.problem: str | None = "it has not registered with the kubelet yet"
        if self._templates is None:
            self.problem = (
                f"a socket's path has at most {sockets.PATH_LIMIT} bytes, and none fits in "
                f"{kubelet_dir}/plugins_registry; give the kubelet a shorter --root-dir"
            )
        self.registered = Signal()
        """Notified at each registration. The kubelet registers the plugin again whenever it starts."""

    def remove_dead_sockets(self) -> None:
        """Remove the sockets of crashed agents, which the kubelet keeps registered for as long as the files exist."""
        for template in reversed(self._templates or ()):
            folder, _, name = template.format(instance=_ANY_INSTANCE, digest=_ANY_INSTANCE).rpartition("/")
            sockets.remove_dead(self._root.path(f"{self._kubelet_dir}/{folder}"), name)

    def other_endpoint(self) -> Path | None:
        """The endpoint of another running agent that serves this driver."""
        if self._templates is None or "{digest}" in self._templates.endpoint:  # Such a name does not show its driver.
            return None
        folder, _, name = self._templates.endpoint.format(instance=_ANY_INSTANCE).rpartition("/")
        found = set(self._root.path(f"{self._kubelet_dir}/{folder}").glob(name)) - {each.path for each in self.servers}
        return next(filter(sockets.is_listening, found), None)

    async def leave(self) -> None:
        """Deregister, and let the calls in flight finish."""
        self._leaving = True
        servers = list(self.servers)
        for server in reversed(servers):
            server.unlink()
        if servers:
            await servers[0].drain(self._timing.drain)

    async def _get_info(self, endpoint: str, _: wire.InfoRequest, __: float | None) -> wire.PluginInfo:
        return wire.PluginInfo(
            type="DRAPlugin",
            name=self._driver,
            endpoint=endpoint,
            supported_versions=[*methods.PREPARE, *methods.WATCH_RESOURCES],
        )

    async def _notify_registration_status(
        self, status: wire.RegistrationStatus, _: float | None
    ) -> wire.RegistrationStatusResponse:
        self._refused = not status.plugin_registered
        if status.plugin_registered:
            self.problem = None
            log.info("registered for DRA with the kubelet")
            meters.get().registration(DRA)
            self.registered.notify()
        else:
            self.problem = f"the kubelet refused its registration: {status.error}"
            log.error("%s", self.problem)
        self._wake.notify()
        return wire.RegistrationStatusResponse()

    async def run(self, instance: str, routes: Sequence[Route], folders: FolderEvents) -> None:
        """Serve until the endpoint's socket is deleted."""
        if self._templates is None:
            log.error("DRA is not served: %s", self.problem)
            await asyncio.Future()  # No retry can help. The problem keeps the agent from being ready.
            return
        short_id = digest(f"{self._driver} {instance}", INSTANCE_LENGTH)
        endpoint_path, registration_path = (
            f"{self._kubelet_dir}/{template.format(instance=instance, digest=short_id)}" for template in self._templates
        )
        paths = [self._root.path(endpoint_path), self._root.path(registration_path)]
        registration_routes = [
            unary(methods.GET_INFO, partial(self._get_info, endpoint_path)),
            unary(methods.NOTIFY_REGISTRATION, self._notify_registration_status),
        ]
        backoff = Backoff(self._timing.registration_wait, self._timing.slowest_retry)
        for path in paths:
            path.parent.mkdir(0o750, parents=True, exist_ok=True)
        try:
            # The kubelet calls as soon as it sees the registration socket, so it opens last and closes first.
            with folders.subscribe([path.parent for path in paths], lambda _: self._wake.notify()):
                async with Server(paths[0], routes) as endpoint:
                    while endpoint.reachable:
                        async with Server(paths[1], registration_routes) as registration:
                            self.servers = [endpoint, registration]
                            await self._wait_until_new_socket_is_needed(backoff)
                        self.problem = self.problem or "its registration socket was deleted"
        finally:
            self.servers = []
            self.problem = self.problem or "it is not registered with the kubelet"

    async def _wait_until_new_socket_is_needed(self, backoff: Backoff) -> None:
        """Return when a socket was deleted, or registration did not succeed in time.

        The caller then creates a new socket, because before 1.36 the kubelet does not retry a refused registration.
        """

        def intact() -> bool:
            return all(server.reachable for server in self.servers)

        await self._wake.until(lambda: self.problem is None or not intact(), backoff.next())
        if self.problem and intact() and not self._refused:
            log.warning("the kubelet has not seen %s; is it up, and --kubelet-dir its root?", self.servers[1].path)
        while self._leaving or (self.problem is None and intact()):
            backoff.reset()
            await self._wake.wait(self._wake.count, self._timing.sweep)


def _fitting_templates(driver: str, kubelet_dir: str) -> _SocketTemplates | None:
    """The most descriptive names that keep each socket's path, as the kubelet sees it, within Linux's limit."""
    short = f"devlet-{digest(driver, 8)}"
    registry = "plugins_registry"
    # The plugin watcher accepts any name, and ignores one that starts with a dot. The last name of each list has 7
    # characters, so it fits wherever the kubelet's own pod-resources socket does.
    endpoints = [
        f"plugins/{driver}/dra-{{instance}}.sock",
        f"{registry}/.{short}-{{instance}}",
        f"{registry}/.{{digest}}",
    ]
    registrations = [
        f"{registry}/{driver}_{{instance}}-reg.sock",
        f"{registry}/{short}-{{instance}}.sock",
        f"{registry}/_{{digest}}",
    ]

    def fits(template: str) -> bool:
        return sockets.fits(f"{kubelet_dir}/{template.format(instance=_ANY_INSTANCE, digest=_ANY_INSTANCE)}")

    endpoint, registration = (next(filter(fits, templates), None) for templates in (endpoints, registrations))
    return _SocketTemplates(endpoint, registration) if endpoint and registration else None
