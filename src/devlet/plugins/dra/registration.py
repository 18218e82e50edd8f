"""The DRA endpoint's socket, and its registration through the kubelet's plugin watcher."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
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


class _Names(NamedTuple):
    """Templates for paths below the kubelet's folder. `both` is a digest of the driver and the instance."""

    endpoint: str
    registration: str


class Registrar:
    def __init__(self, driver: str, root: HostRoot, kubelet_dir: str, timing: Timing) -> None:
        self._driver = driver
        self._root = root
        self._timing = timing
        self._kubelet_dir = kubelet_dir
        self._names = _fitting_names(driver, kubelet_dir)
        self.servers: list[Server] = []
        self._leaving = False
        self._refused = False
        self._wake = Signal()
        self.problem: str | None = "it has not registered with the kubelet yet"
        if self._names is None:
            self.problem = (
                f"a socket's path has at most {sockets.PATH_LIMIT} bytes, and none fits in "
                f"{kubelet_dir}/plugins_registry; give the kubelet a shorter --root-dir"
            )
        self.registered = Signal()
        """Notified at each registration, which is also at each start of the kubelet."""

    def remove_dead_sockets(self) -> None:
        """The kubelet keeps a crashed agent registered for as long as its socket is there."""
        for template in reversed(self._names or ()):
            folder, _, name = template.format(instance=_ANY_INSTANCE, both=_ANY_INSTANCE).rpartition("/")
            sockets.remove_dead(self._root.path(f"{self._kubelet_dir}/{folder}"), name)

    async def leave(self) -> None:
        """Deregister, and let the calls in flight finish."""
        self._leaving = True
        servers = list(self.servers)
        for server in reversed(servers):
            server.unlink()
        if servers:
            await servers[0].drain(self._timing.drain)

    async def _info(self, endpoint: str, _: wire.InfoRequest, __: float | None) -> wire.PluginInfo:
        return wire.PluginInfo(
            type="DRAPlugin",
            name=self._driver,
            endpoint=endpoint,
            supported_versions=[*methods.PREPARE, *methods.WATCH_RESOURCES],
        )

    async def _notify(self, status: wire.RegistrationStatus, _: float | None) -> wire.RegistrationStatusResponse:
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
        if self._names is None:
            log.error("DRA is not served: %s", self.problem)
            await asyncio.Future()  # the problem stays, and keeps the agent from being ready
            return
        both = digest(f"{self._driver} {instance}", INSTANCE_LENGTH)
        endpoint_path, registration_path = (
            f"{self._kubelet_dir}/{template.format(instance=instance, both=both)}" for template in self._names
        )
        paths = [self._root.path(endpoint_path), self._root.path(registration_path)]
        registering = [
            unary(methods.GET_INFO, partial(self._info, endpoint_path)),
            unary(methods.NOTIFY_REGISTRATION, self._notify),
        ]
        backoff = Backoff(self._timing.registration_wait, self._timing.slowest_retry)
        for path in paths:
            path.parent.mkdir(0o750, parents=True, exist_ok=True)
        try:
            # The kubelet calls as soon as it sees the registration socket, so that opens last and closes first.
            with folders.subscribe([path.parent for path in paths], lambda _: self._wake.notify()):
                async with Server(paths[0], routes) as endpoint:
                    while endpoint.reachable:
                        async with Server(paths[1], registering) as registration:
                            self.servers = [endpoint, registration]
                            await self._stay(backoff)
                        self.problem = self.problem or "its registration socket was deleted"
        finally:
            self.servers = []
            self.problem = self.problem or "it is not registered with the kubelet"

    async def _stay(self, backoff: Backoff) -> None:
        """Return when a new socket is due: the kubelet does not look twice at one that it missed or refused."""

        def intact() -> bool:
            return all(server.reachable for server in self.servers)

        await self._wake.until(lambda: self.problem is None or not intact(), backoff.next())
        if self.problem and intact() and not self._refused:
            log.warning("the kubelet has not seen %s; is it up, and --kubelet-dir its root?", self.servers[1].path)
        while self._leaving or (self.problem is None and intact()):
            backoff.reset()
            await self._wake.wait(self._wake.count, self._timing.sweep)


def _fitting_names(driver: str, kubelet_dir: str) -> _Names | None:
    """The most telling names that fit. The kubelet dials these paths, so they must fit as it spells them."""
    short = f"devlet-{digest(driver, 8)}"
    registry = "plugins_registry"
    # The watcher takes any name, and passes over one that starts with a dot. The last of each list has 7 characters,
    # which fits wherever the kubelet's own pod-resources socket does.
    endpoints = [
        f"plugins/{driver}/dra-{{instance}}.sock",
        f"{registry}/.{short}-{{instance}}",
        f"{registry}/.{{both}}",
    ]
    registrations = [
        f"{registry}/{driver}_{{instance}}-reg.sock",
        f"{registry}/{short}-{{instance}}.sock",
        f"{registry}/_{{both}}",
    ]

    def fits(template: str) -> bool:
        return sockets.fits(f"{kubelet_dir}/{template.format(instance=_ANY_INSTANCE, both=_ANY_INSTANCE)}")

    endpoint, registration = (next(filter(fits, templates), None) for templates in (endpoints, registrations))
    return _Names(endpoint, registration) if endpoint and registration else None
