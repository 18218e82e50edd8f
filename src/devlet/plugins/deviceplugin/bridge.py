"""Keeps a resource available to the kubelet while one agent stops and its successor starts.

When a plugin's ListAndWatch stream ends, the kubelet marks its devices unhealthy and fails each pod that it then
admits. The successor cannot list devices until the old agent has given up the driver. So the old agent first registers
a bridge for each resource: a socket that lists nothing and holds the kubelet's calls. The successor deletes that socket
once it has registered. The bridge then forwards the calls to it, and closes.

Kubelets differ in what the end of a stream does (pkg/kubelet/cm/devicemanager/plugin/v1beta1/handler.go):

- From 1.37, the devices stay healthy while any other stream of the resource is open. The bridge keeps one open.
- Up to 1.36, the kubelet tracks only the newest client of a resource, and disconnects that one whichever stream ends.
  But a failed registration (connectClient) leaves it tracking none, and it then ignores the end of a stream
  (runClient) and still calls the newest client. So the bridge makes a registration fail, and ends its own stream.

In the second case the kubelet would not notice that the plugin is gone. A bridge that no successor replaces therefore
makes the kubelet mark the devices unhealthy before it closes.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from devlet.core.timing import Timing
from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.methods import Method, Reply, Request
from devlet.kubelet.proto import deviceplugin_pb2 as wire
from devlet.kubelet.server import Route, RpcError, Server, streaming, unary
from devlet.model.errors import explain
from devlet.platform.folders import FolderEvents
from devlet.platform.signal import Signal
from devlet.platform.tasks import background
from devlet.plugins.deviceplugin.endpoint import (
    OPTIONS_ROUTE,
    Endpoint,
    new_socket_name,
    register,
    resource_prefix,
    socket_prefix,
)

log = logging.getLogger(__name__)

_SUFFIX = "-bridge.sock"
_HELD_METHODS: tuple[Method[Any, Any], ...] = (methods.GET_PREFERRED, methods.ALLOCATE, methods.PRE_START)
# A bridge lasts for up to this many times `Timing.drain`: one each for the calls in flight, the driver's `stop` hook,
# and the successor's start. The kubelet admits no pod while a call is held.
_DRAINS_TO_WAIT = 3


class _Bridge:
    def __init__(self, driver: str, resource: str, folder: Path, timing: Timing) -> None:
        self._resource = resource
        self._prefix = resource_prefix(driver, resource)
        self._folder = folder
        self._timing = timing
        self._servers = contextlib.AsyncExitStack()
        self._registered: list[Server] = []
        self._wake = Signal()
        self._has_given_up = False
        self._successor: Path | None = None
        self._wait_is_over = asyncio.Event()
        self.is_open = asyncio.Event()

    def give_up(self) -> None:
        self._has_given_up = True
        self._wake.notify()

    async def run(self, folders: FolderEvents) -> None:
        def on_change(name: str | None) -> None:
            if name is None or name.startswith(self._prefix):
                self._wake.notify()

        async with self._servers:
            with self._logging_failure():
                try:
                    async with asyncio.timeout(self._timing.drain):
                        await self._open()
                finally:
                    self.is_open.set()
            if self._registered:
                with self._logging_failure(), folders.subscribe([self._folder], on_change):
                    await self._hand_over()

    @contextlib.contextmanager
    def _logging_failure(self) -> Iterator[None]:
        try:
            yield
        except (RpcError, OSError) as error:  # A TimeoutError is an OSError.
            log.warning("pods that ask for %s may fail during the takeover: %s", self._resource, explain(error))

    async def _open(self) -> None:
        end_stream = asyncio.Event()
        server = await self._register(end_stream)
        async with self._server([]) as refusing:
            with contextlib.suppress(RpcError):
                await register(refusing.path, self._resource)
        end_stream.set()
        await self._let_kubelet_act()
        if not server.has_clients:  # This kubelet tracks each client, and has gone back to the agent's own endpoint.
            await self._register(asyncio.Event())

    async def _hand_over(self) -> None:
        def is_deleted() -> bool:
            return not self._registered[-1].reachable

        await self._wake.until(lambda: is_deleted() or self._has_given_up, _DRAINS_TO_WAIT * self._timing.drain)
        endpoints = (path for path in self._folder.glob(f"{self._prefix}*") if not path.name.endswith(_SUFFIX))
        self._successor = next(endpoints, None) if is_deleted() else None
        self._wait_is_over.set()
        if self._successor is None:
            log.warning(
                "no agent has taken over %s, so the kubelet will take its devices for unhealthy", self._resource
            )
            end_stream = asyncio.Event()
            end_stream.set()
            await self._register(end_stream)
        await self._let_kubelet_act()
        await asyncio.gather(*(server.drain(self._timing.allocate_wait) for server in self._registered))

    async def _let_kubelet_act(self) -> None:
        """The kubelet gives no sign that it has seen a stream end, or has sent its last call to an old client."""
        await asyncio.sleep(self._timing.departure)

    def _server(self, routes: Sequence[Route]) -> Server:
        return Server(self._folder / new_socket_name(self._prefix, _SUFFIX), routes)

    async def _register(self, end_stream: asyncio.Event) -> Server:
        async def list_nothing(_: wire.Empty) -> AsyncGenerator[wire.ListAndWatchResponse, None]:
            await end_stream.wait()
            return
            yield

        held = [unary(method, partial(self._forward, method)) for method in _HELD_METHODS]
        server = self._server([OPTIONS_ROUTE, streaming(methods.LIST_AND_WATCH, list_nothing), *held])
        await self._servers.enter_async_context(server)
        await register(server.path, self._resource)
        self._registered.append(server)
        return server

    async def _forward(self, method: Method[Request, Reply], request: Request, seconds: float | None) -> Reply:
        began = time.monotonic()
        await self._wait_is_over.wait()
        if self._successor is None:
            raise RpcError("UNAVAILABLE", f"the agent has stopped, and no other has taken over {self._resource}")
        with Client(self._successor) as client:
            return await client.call(method, request, seconds and seconds - (time.monotonic() - began))


@contextlib.asynccontextmanager
async def bridging(
    driver: str, resources: Sequence[str], folder: Path, folders: FolderEvents, timing: Timing
) -> AsyncIterator[Callable[[], None]]:
    """Stop the driver inside this block. Its end waits for the successor, unless the yielded function is called."""
    bridges = [_Bridge(driver, resource, folder, timing) for resource in resources]

    def give_up() -> None:
        for bridge in bridges:
            bridge.give_up()

    async with asyncio.TaskGroup() as group:
        for bridge in bridges:
            group.create_task(bridge.run(folders))
        for bridge in bridges:
            await bridge.is_open.wait()
        yield give_up


def replacing_bridges(
    driver: str, folder: Path, endpoints: Mapping[str, Endpoint]
) -> contextlib.AbstractAsyncContextManager[None]:
    """The successor's part: delete each bridge once its resource is registered, or at once if that is not served."""
    by_prefix = {resource_prefix(driver, resource): endpoint for resource, endpoint in endpoints.items()}

    async def replace(bridge: Path) -> None:
        if endpoint := by_prefix.get(bridge.name[: len(resource_prefix(driver, ""))]):
            await endpoint.wake.until(lambda: not endpoint.unready())
        bridge.unlink(missing_ok=True)

    async def replace_all() -> None:
        await asyncio.gather(*map(replace, folder.glob(f"{socket_prefix(driver)}*{_SUFFIX}")))

    return background(replace_all())
