"""One resource's socket: serving it, and keeping it registered."""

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
# The kubelet dials back before it answers Register, and allows itself 10 s for that.
_REGISTER_SECONDS = 15
# Its socket appears a moment before it listens.
_FIRST_RETRY_SECONDS = 0.01
_FLUSH_SECONDS = 1

_OPTIONS = wire.DevicePluginOptions(pre_start_required=True, get_preferred_allocation_available=True)


def socket_prefix(driver: str) -> str:
    return f"devlet-{digest(driver, 8)}-"


def _message(slots: dict[str, Slot]) -> wire.ListAndWatchResponse:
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
        """What the kubelet is to know."""
        self.problem: str | None = "it has not registered yet"
        self.wake = Signal()
        """Notify this when the kubelet's socket may have changed, or ours."""
        self.server: Server | None = None
        self._prefix = socket_prefix(driver)
        self._folder = folder
        self._timing = timing
        self._routes = [
            unary(methods.GET_OPTIONS, self._options),
            streaming(methods.LIST_AND_WATCH, self._list_and_watch),
            *routes(self),
        ]
        self._offered = Signal()
        self._sent: dict[str, Slot] | None = None
        self._streams = 0
        self._streams_opened = 0

    def offer(self, slots: dict[str, Slot]) -> None:
        if slots != self.slots:  # the kubelet rewrites its checkpoint at every message
            self.slots = slots
            self._offered.notify()

    async def flush(self) -> None:
        await self.wake.until(lambda: not self._streams or self._sent is self.slots, _FLUSH_SECONDS)

    def unready(self) -> str | None:
        if self.problem is None and not (
            self.server and self.server.reachable and self._streams and self._sent is not None
        ):
            return "the kubelet is not watching its devices"
        return self.problem

    async def _options(self, _: wire.Empty, __: float | None) -> wire.DevicePluginOptions:
        return _OPTIONS

    async def _list_and_watch(self, _: wire.Empty) -> AsyncGenerator[wire.ListAndWatchResponse, None]:
        self._streams += 1
        self._streams_opened += 1
        try:
            while True:
                seen, slots = self._offered.count, self.slots
                yield _message(slots)
                self._sent = slots
                self.wake.notify()
                await self._offered.wait(seen)
        finally:
            self._streams -= 1
            self.wake.notify()

    async def run(self) -> None:
        backoff = Backoff(_FIRST_RETRY_SECONDS, self._timing.registration_wait)
        kubelet = self._folder / KUBELET_SOCKET
        while True:
            identity, began = sockets.identity(kubelet), time.monotonic()
            try:
                if identity is None:
                    raise RpcError("UNAVAILABLE", f"{kubelet} is missing; is the kubelet up, and that its folder?")
                await self._serve_once(identity)
                self.problem = "the kubelet has dropped its registration"
            except (RpcError, OSError) as error:
                if self.problem != str(error):
                    log.warning("%s is not registered: %s", self.resource, error)
                self.problem = str(error)
            if time.monotonic() - began > self._timing.registration_wait:
                backoff.reset()
            if await self.wake.until(partial(self._is_new_kubelet, identity), backoff.next()):
                backoff.reset()

    def _is_new_kubelet(self, known: sockets.Identity | None) -> bool:
        return sockets.identity(self._folder / KUBELET_SOCKET) != known

    async def _serve_once(self, kubelet: sockets.Identity) -> None:
        """Register, and serve until that kubelet has gone or has hung up: it never dials again by itself."""
        # A fresh name each time, as newer kubelets refuse a path that they still take for connected.
        name = f"{self._prefix}{secrets.token_hex(4)}.sock"
        request = wire.RegisterRequest(version="v1beta1", endpoint=name, resource_name=self.resource, options=_OPTIONS)
        opened, self._sent = self._streams_opened, None
        async with Server(self._folder / name, self._routes) as server:
            self.server = server

            def replaced() -> bool:
                return not server.reachable or self._is_new_kubelet(kubelet)

            with Client(self._folder / KUBELET_SOCKET) as client:
                await client.call(methods.REGISTER, request, _REGISTER_SECONDS)
            self.problem = None
            meters.get().registration(DEVICE_PLUGIN)
            log.info("registered %s with the kubelet", self.resource)
            await self.wake.until(lambda: replaced() or self._streams_opened > opened, self._timing.registration_wait)
            while self._streams and not replaced():
                await self.wake.wait(self.wake.count, self._timing.sweep)
