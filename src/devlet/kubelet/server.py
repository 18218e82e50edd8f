"""A gRPC server on one Unix socket."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpclib.server
from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError

from devlet.kubelet import sockets
from devlet.kubelet.methods import Method, Reply, Request
from devlet.model.errors import Failure, explain
from devlet.model.names import printable
from devlet.system.tasks import unexpected

log = logging.getLogger(__name__)

# A call that times out puts no reason of ours on the pod. We promise 5 s; the rest is for sending the answer.
ANSWER_MARGIN_SECONDS = 5.25

Stream = grpclib.server.Stream[Any, Any]


class RpcError(Failure):
    """A call failed. `code` is the name of a gRPC status, such as NOT_FOUND."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def answer_by(seconds: float) -> float:
    """When, on `time.monotonic`, to stop waiting and give the reason, if the caller gives up in `seconds`."""
    waiting = seconds - ANSWER_MARGIN_SECONDS
    return time.monotonic() + (waiting if waiting > 0 else seconds / 2)


@dataclass(frozen=True)
class Route:
    method: Method[Any, Any]
    cardinality: Cardinality
    answer: Callable[[Stream, Any], Awaitable[None]]


def unary(method: Method[Request, Reply], handler: Callable[[Request, float | None], Awaitable[Reply]]) -> Route:
    """`handler` takes the request, and the seconds until the caller gives up if it said."""

    async def answer(stream: Stream, request: Request) -> None:
        seconds = None if stream.deadline is None else stream.deadline.time_remaining()
        await stream.send_message(await handler(request, seconds))

    return Route(method, Cardinality.UNARY_UNARY, answer)


def streaming(method: Method[Request, Reply], handler: Callable[[Request], AsyncGenerator[Reply, None]]) -> Route:
    """`handler` is closed as soon as the caller leaves."""

    async def answer(stream: Stream, request: Request) -> None:
        async with contextlib.aclosing(handler(request)) as replies:
            await stream.send_initial_metadata()
            async for reply in replies:
                await stream.send_message(reply)

    return Route(method, Cardinality.UNARY_STREAM, answer)


class _Server(grpclib.server.Server):
    """grpclib leaves connections open at close, and the kubelet learns that a plugin has gone only from those."""

    def __init__(self, service: Any) -> None:
        super().__init__([service])
        self.connections: list[Any] = []

    def _protocol_factory(self) -> Any:
        self.connections = [known for known in self.connections if not known.handler.closing]
        self.connections.append(super()._protocol_factory())
        return self.connections[-1]


class Server:
    """Serves `routes` at `path` inside `async with`. It never removes a socket that is not its own."""

    def __init__(self, path: Path, routes: Iterable[Route]) -> None:
        self.path = path
        self._routes = list(routes)
        self._identity: sockets.Identity | None = None
        self._calls: set[asyncio.Task[Any]] = set()

    def __mapping__(self) -> dict[str, Handler]:
        return {
            route.method.path: Handler(self._guard(route), route.cardinality, route.method.request, route.method.reply)
            for route in self._routes
        }

    def _guard(self, route: Route) -> Callable[[Stream], Awaitable[None]]:
        async def handle(stream: Stream) -> None:
            call = asyncio.current_task()
            assert call is not None
            if route.cardinality is Cardinality.UNARY_UNARY:
                self._calls.add(call)
                call.add_done_callback(self._calls.discard)
            request = await stream.recv_message()
            try:
                await route.answer(stream, request)
            except RpcError as error:
                raise GRPCError(Status[error.code], printable(str(error))) from None
            except Exception as error:
                if unexpected(error):
                    log.exception("%s failed", route.method.name)
                raise GRPCError(Status.UNKNOWN, printable(explain(error))) from None

        return handle

    @property
    def reachable(self) -> bool:
        """Whether the socket file is still ours. A starting kubelet deletes those of device plugins."""
        return self._identity is not None and sockets.identity(self.path) == self._identity

    async def __aenter__(self) -> "Server":
        listener = sockets.listen(self.path)
        self._identity = sockets.identity(self.path)
        self._server = _Server(self)
        try:
            await self._server.start(sock=listener)
        except BaseException:
            listener.close()
            self.unlink()
            raise
        return self

    def unlink(self) -> None:
        """Take no new connections, and keep those that are open."""
        if self.reachable:
            self.path.unlink(missing_ok=True)

    async def drain(self, seconds: float) -> None:
        """Give the calls in flight that long to finish. Streams never do, and are not waited for."""
        if self._calls:
            await asyncio.wait(self._calls, timeout=seconds)

    async def __aexit__(self, *_: object) -> None:
        self.unlink()
        await asyncio.sleep(0)  # a connection that was just accepted gets its transport
        self._server.close()
        await asyncio.sleep(0)
        for protocol in self._server.connections:
            if hasattr(protocol, "processor"):
                protocol.processor.close()
        await self._server.wait_closed()
