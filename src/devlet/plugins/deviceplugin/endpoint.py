"""Serves one resource's socket, keeps it registered with the kubelet, and streams the resource's slots.

No request of the Device Plugin API names its resource, so each resource needs a socket of its own. A slot is an ID in
the list that ListAndWatch sends, and stands for one share of a device.

The kubelet never dials a plugin a second time. When it restarts it deletes the plugins' sockets, and when a stream ends
it drops the plugin (pkg/kubelet/cm/devicemanager/plugin/v1beta1/handler.go). In both cases the endpoint closes its
socket, opens a new one, and registers again.
"""

import logging
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from pathlib import Path

from devlet.core.timing import Timing
from devlet.kubelet import methods, sockets
from devlet.kubelet.client import Client
from devlet.kubelet.proto import deviceplugin_pb2 as wire
from devlet.kubelet.server import Route, RpcError, Server, streaming, unary
from devlet.model.allocation import DEVICE_PLUGIN
from devlet.model.names import digest
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff
from devlet.platform.telemetry import meters
from devlet.plugins.deviceplugin.offers import Slot

log = logging.getLogger(__name__)

KUBELET_SOCKET = "kubelet.sock"
# The kubelet dials back before it answers Register, and allows itself 10 s for that
# (dial in pkg/kubelet/cm/devicemanager/plugin/v1beta1/client.go).
_REGISTER_SECONDS = 15
# The kubelet's socket appears a moment before the kubelet listens on it, so the first retry comes soon.
_FIRST_RETRY_SECONDS = 0.01
_FLUSH_SECONDS = 1

_OPTIONS = wire.DevicePluginOptions(pre_start_required=True, get_preferred_allocation_available=True)


def socket_prefix(driver: str) -> str:
    """How the names of a driver's sockets begin. The name is hashed, as a socket's path has at most 107 bytes."""
    return f"devlet-{digest(driver, 8)}-"


def resource_prefix(driver: str, resource: str) -> str:
    """How the names of one resource's sockets begin, by which an agent finds its successor's."""
    return socket_prefix(driver) + digest(resource, 8)


def new_socket_name(prefix: str, suffix: str = ".sock") -> str:
    """The name is new each time, because from 1.37 the kubelet refuses a path that it still takes for connected."""
    return f"{prefix}{secrets.token_hex(4)}{suffix}"


async def register(socket: Path, resource: str) -> None:
    request = wire.RegisterRequest(version="v1beta1", endpoint=socket.name, resource_name=resource, options=_OPTIONS)
    with Client(socket.with_name(KUBELET_SOCKET)) as client:
        await client.call(methods.REGISTER, request, _REGISTER_SECONDS)


async def _options(_: wire.Empty, __: float | None) -> wire.DevicePluginOptions:
    return _OPTIONS


OPTIONS_ROUTE = unary(methods.GET_OPTIONS, _options)


def _list_response(slots: dict[str, Slot]) -> wire.ListAndWatchResponse:
    message = wire.ListAndWatchResponse()
    for id, slot in slots.items():
        device = message.devices.add(ID=id, health="Healthy" if slot.healthy else "Unhealthy")
        if slot.numa_node is not None:
            device.topology.nodes.add(ID=slot.numa_node)
    return message


class Endpoint:
    def __init__(
        self, driver: str, resource: str, folder: Path, routes: Callable[["Endpoint"], Sequence[Route]], timing: Timing
    ) -> None:
        self.resource = resource
        self.slots: dict[str, Slot] = {}
        self._problem: str | None = "it has not registered yet"
        self.wake = Signal()  # Notify this when the kubelet's socket or ours may have changed.
        self.server: Server | None = None
        self._prefix = resource_prefix(driver, resource)
        self._folder = folder
        self._timing = timing
        self._routes = [
            OPTIONS_ROUTE,
            streaming(methods.LIST_AND_WATCH, self._list_and_watch),
            *routes(self),
        ]
        self._slots_changed = Signal()
        self._sent: dict[str, Slot] | None = None
        self._open_streams = 0
        self._streams_ever_opened = 0

    def offer(self, slots: dict[str, Slot]) -> None:
        """Send `slots` only if they have changed, because the kubelet rewrites its checkpoint at every message."""
        if slots != self.slots:
            self.slots = slots
            self._slots_changed.notify()

    async def flush(self) -> None:
        """Wait briefly until the current slots have been sent, if the kubelet is listening."""
        await self.wake.until(lambda: not self._open_streams or self._sent is self.slots, _FLUSH_SECONDS)

    def unready(self) -> str | None:
        """The reason why the kubelet cannot use this endpoint, if any."""
        watched = self.server and self.server.reachable and self._open_streams and self._sent is not None
        return self._problem or (None if watched else "the kubelet is not watching its devices")

    async def _list_and_watch(self, _: wire.Empty) -> AsyncGenerator[wire.ListAndWatchResponse, None]:
        self._open_streams += 1
        self._streams_ever_opened += 1
        try:
            while True:
                seen, slots = self._slots_changed.count, self.slots
                yield _list_response(slots)
                self._sent = slots
                self.wake.notify()
                await self._slots_changed.wait(seen)
        finally:
            self._open_streams -= 1
            self.wake.notify()

    async def run(self) -> None:
        backoff = Backoff(_FIRST_RETRY_SECONDS, self._timing.registration_wait)
        kubelet = self._folder / KUBELET_SOCKET
        while True:
            identity, began = sockets.identity(kubelet), time.monotonic()
            try:
                if identity is None:
                    fix = "check that the kubelet is running, and that this is its device plugin folder"
                    raise RpcError("UNAVAILABLE", f"{kubelet} is missing; {fix}")
                await self._register_and_serve(identity)
                self._problem = "the kubelet has dropped its registration"
            except (RpcError, OSError) as error:
                if self._problem != str(error):
                    log.warning("%s is not registered: %s", self.resource, error)
                self._problem = str(error)
            if time.monotonic() - began > self._timing.registration_wait:
                backoff.reset()
            if await self.wake.until(partial(self._is_new_kubelet, identity), backoff.next()):
                backoff.reset()

    def _is_new_kubelet(self, known: sockets.Identity | None) -> bool:
        return sockets.identity(self._folder / KUBELET_SOCKET) != known

    async def _register_and_serve(self, kubelet: sockets.Identity) -> None:
        """Returns when that kubelet has gone or has closed its stream."""
        opened, self._sent = self._streams_ever_opened, None
        async with Server(self._folder / new_socket_name(self._prefix), self._routes) as server:
            self.server = server

            def replaced() -> bool:
                return not server.reachable or self._is_new_kubelet(kubelet)

            await register(server.path, self.resource)
            self._problem = None
            self.wake.notify()
            meters.get().registration(DEVICE_PLUGIN)
            log.info("registered %s with the kubelet", self.resource)
            # The kubelet opens its stream a moment after it has answered.
            await self.wake.until(
                lambda: replaced() or self._streams_ever_opened > opened, self._timing.registration_wait
            )
            while self._open_streams and not replaced():
                await self.wake.wait(self.wake.count, self._timing.sweep)
