"""A gRPC server on one Unix socket, on top of grpclib. Every socket that the kubelet calls is one of these.

A handler is a plain async function, bound to its method by `unary` or `streaming`. An exception in it becomes a gRPC
error with a printable message, which the kubelet puts in the pod's events.

The server makes up for the ways in which grpclib differs from what the kubelet expects: it closes its connections when
it stops, and refuses unknown methods in a form that Go understands. It removes its socket file only while that is
still its own, because during an upgrade the next agent may have bound the same path.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import grpclib.server
import msgspec
from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError

from devlet.kubelet import sockets
from devlet.kubelet.methods import Method, Reply, Request
from devlet.model.errors import Failure, explain
from devlet.model.names import printable
from devlet.platform.tasks import close_server, unexpected
from devlet.platform.telemetry import Outcome, call_outcome, meters

log = logging.getLogger(__name__)

# If a call times out, the pod's events say only that. So the agent answers with its own reason before the deadline.
# The manual promises a margin of 5 s, and the rest is for sending the answer.
ANSWER_MARGIN_SECONDS = 5.25

# Marks the agent's calls to itself, which the metrics leave out.
PROBE_HEADER = "devlet-probe"
_TCP_CONNECTIONS_LIMIT = 16

Stream = grpclib.server.Stream[Any, Any]


class RpcError(Failure):
    """A call failed. `code` is the name of a gRPC status, such as NOT_FOUND."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def answer_by(seconds: float) -> float:
    """The `time.monotonic` at which a handler must stop waiting and answer, if its caller gives up in `seconds`."""
    waiting = seconds - ANSWER_MARGIN_SECONDS
    return time.monotonic() + (waiting if waiting > 0 else seconds / 2)


class Route(msgspec.Struct, frozen=True):
    method: Method[Any, Any]
    cardinality: Cardinality
    answer: Callable[[Stream, Any], Awaitable[None]]


def unary(method: Method[Request, Reply], handler: Callable[[Request, float | None], Awaitable[Reply]]) -> Route:
    """`handler` takes the request and the seconds until the caller's deadline, or None if there is no deadline."""

    async def answer(stream: Stream, request: Request) -> None:
        seconds = None if stream.deadline is None else stream.deadline.time_remaining()
        await stream.send_message(await handler(request, seconds))

    return Route(method, Cardinality.UNARY_UNARY, answer)


def streaming(method: Method[Request, Reply], handler: Callable[[Request], AsyncGenerator[Reply, None]]) -> Route:
    """`handler` yields the replies. It is closed as soon as the caller disconnects."""

    async def answer(stream: Stream, request: Request) -> None:
        async with contextlib.aclosing(handler(request)) as replies:
            await stream.send_initial_metadata()
            async for reply in replies:
                await stream.send_message(reply)

    return Route(method, Cardinality.UNARY_STREAM, answer)


async def _unimplemented(_: Stream) -> None:
    raise GRPCError(Status.UNIMPLEMENTED, "unknown method")


class _Handlers(dict[str, Handler]):
    """Refuses unknown methods with UNIMPLEMENTED, by which the kubelet learns that an optional service is absent.

    grpclib's own refusal has no content type, and Go's gRPC then reports another code.
    """

    def get(self, path: str, _: object = None) -> Handler:
        return super().get(path, Handler(_unimplemented, Cardinality.UNARY_UNARY, object, object))


class _GrpclibServer(grpclib.server.Server):
    """Keeps a list of its connections, so that they can be limited and closed.

    grpclib leaves them open when it stops, but the kubelet learns that a plugin has gone only when they close.
    """

    # grpclib forgets its closed connections at every tenth new one. Each liveness probe makes one to each socket.
    __gc_interval__ = 1

    def __init__(self, service: Any, limit: int | None) -> None:
        super().__init__([service])
        self._mapping = _Handlers(self._mapping)
        self._limit = limit
        self.connections: list[Any] = []

    def _protocol_factory(self) -> Any:
        self.connections = [known for known in self.connections if not known.handler.closing]
        # The oldest is closed, so that idle connections cannot use up the agent's file descriptors.
        if self._limit and len(self.connections) >= self._limit and hasattr(self.connections[0], "processor"):
            self.connections[0].processor.close()
        self.connections.append(super()._protocol_factory())
        return self.connections[-1]


class _GrpclibService:
    """Presents routes to grpclib as a service, and tracks the unary calls in flight."""

    def __init__(self, routes: Iterable[Route], metered: bool) -> None:
        self.routes = list(routes)
        self.calls: set[asyncio.Task[Any]] = set()
        self._metered = metered

    def __mapping__(self) -> dict[str, Handler]:
        return {
            route.method.path: Handler(
                partial(self._handle, route), route.cardinality, route.method.request, route.method.reply
            )
            for route in self.routes
        }

    async def _handle(self, route: Route, stream: Stream) -> None:
        with contextlib.ExitStack() as stack:
            call_outcome.set(outcome := Outcome())
            if route.cardinality is Cardinality.UNARY_UNARY and (call := asyncio.current_task()):
                self.calls.add(call)
                call.add_done_callback(self.calls.discard)
                if self._metered and PROBE_HEADER not in (stream.metadata or ()):
                    stack.enter_context(meters.get().call(route.method.name, outcome))
            request = await stream.recv_message()
            try:
                await route.answer(stream, request)
            except RpcError as error:
                raise GRPCError(Status[error.code], printable(str(error))) from None
            except Exception as error:
                if unexpected(error):
                    log.exception("%s failed", route.method.name)
                raise GRPCError(Status.UNKNOWN, printable(explain(error))) from None


@contextlib.asynccontextmanager
async def _serving(
    listener: socket.socket, routes: _GrpclibService, limit: int | None = None
) -> AsyncIterator[_GrpclibServer]:
    server = _GrpclibServer(routes, limit)
    try:
        await server.start(sock=listener)
    except BaseException:
        listener.close()
        raise
    try:
        yield server
    finally:
        try:
            await close_server(server.close, [listener])
        finally:
            for protocol in server.connections:
                if hasattr(protocol, "processor"):
                    protocol.processor.close()
        await server.wait_closed()


def serve_tcp(listener: socket.socket, routes: Iterable[Route]) -> contextlib.AbstractAsyncContextManager[object]:
    """Use this only for the health service. No method that changes anything may be served on a network."""
    return _serving(listener, _GrpclibService(routes, metered=False), _TCP_CONNECTIONS_LIMIT)


class Server:
    """Serves `routes` at `path` inside `async with`. It never removes a socket that is not its own."""

    def __init__(self, path: Path, routes: Iterable[Route]) -> None:
        self.path = path
        self._routes = _GrpclibService(routes, metered=True)
        self._identity: sockets.Identity | None = None
        self._server: _GrpclibServer | None = None
        self._stack = contextlib.AsyncExitStack()

    def serves(self, method: Method[Any, Any]) -> bool:
        return any(route.method is method for route in self._routes.routes)

    @property
    def reachable(self) -> bool:
        """Whether the socket file is still ours. A starting kubelet deletes those of device plugins."""
        return self._identity is not None and sockets.identity(self.path) == self._identity

    @property
    def has_clients(self) -> bool:
        return self._server is not None and not all(each.handler.closing for each in self._server.connections)

    async def __aenter__(self) -> "Server":
        listener = sockets.listen(self.path)
        self._identity = sockets.identity(self.path)
        try:
            self._server = await self._stack.enter_async_context(_serving(listener, self._routes))
        except BaseException:
            self.unlink()
            raise
        return self

    def unlink(self) -> None:
        """Take no new connections, and keep those that are open."""
        if self.reachable:
            self.path.unlink(missing_ok=True)

    async def drain(self, seconds: float) -> None:
        """Wait up to `seconds` for the unary calls in flight. Streams never finish, so they are not waited for."""
        if self._routes.calls:
            await asyncio.wait(self._routes.calls, timeout=seconds)

    async def __aexit__(self, *_: object) -> None:
        self.unlink()
        await self._stack.aclose()
