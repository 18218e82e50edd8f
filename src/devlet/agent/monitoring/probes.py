"""Serves the liveness and readiness probes, and the metrics page.

`--listen` serves /healthz, /readyz and /metrics over HTTP. `--listen-grpc` serves the standard gRPC health service.
The agent is alive if its own gRPC sockets answer, so an outage of the kubelet or the API server never gets it
restarted. It is ready if it is alive, and every driver has registered and published its devices and can
write its ledger.

Anyone who can reach these ports can call them. So no request changes anything, and the work that requests cause is
limited. The HTTP server is a few lines of asyncio, since a web framework would not fit the agent's memory budget.
"""

import asyncio
import contextlib
import functools
import random
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from devlet.agent.control import serve_requests
from devlet.agent.monitoring.measurements import Measurements
from devlet.agent.options import Options
from devlet.agent.per_driver.supervisor import DriverSupervisor
from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto.health_pb2 import HealthCheckRequest, HealthCheckResponse
from devlet.kubelet.server import Route, RpcError, Server, serve_tcp, streaming, unary
from devlet.model.errors import Failure
from devlet.model.names import printable
from devlet.platform.telemetry import meters

if TYPE_CHECKING:
    from devlet.agent.monitoring.metrics import MetricsPage

# The liveness check calls one of these on each socket. With an empty request, none of them changes anything.
_HARMLESS: tuple[methods.Method[Any, Any], ...] = (methods.GET_OPTIONS, methods.GET_INFO, *methods.PREPARE.values())
_CALL_SECONDS = 3
# A driver may have hundreds of sockets, so each check calls a random sample of them.
_SOCKETS_PER_CHECK = 16
# A liveness result is reused for this long, so that a flood of probes cannot keep the agent busy.
_CACHE_SECONDS = 0.5
_WATCH_SECONDS = 5

_REQUEST_SECONDS = 10
_HEADER_BYTES_LIMIT = 8192
_CONNECTIONS_LIMIT = 64


async def _socket_problem(server: Server) -> str | None:
    method = next(method for method in _HARMLESS if server.serves(method))
    try:
        with Client(server.path, probing=True) as client:
            await client.call(method, method.request(), _CALL_SECONDS)
    except RpcError as error:
        # A missing socket is not the agent's fault. A kubelet that starts deletes the device plugins' sockets, and the
        # agent then makes them again.
        return str(error) if server.reachable else None
    return None


class HealthChecks:
    """Each check returns the problems that it finds, so an empty list is a pass."""

    def __init__(self, supervisors: Callable[[], list[DriverSupervisor]], unready: Callable[[], list[str]]) -> None:
        self._supervisors = supervisors
        self._unready = unready
        self._lock = asyncio.Lock()
        self._cached: tuple[float, list[str]] | None = None

    async def liveness(self) -> list[str]:
        async with self._lock:
            if self._cached is None or time.monotonic() - self._cached[0] > _CACHE_SECONDS:
                servers = [server for each in self._supervisors() for server in each.servers() if server.reachable]
                sample = random.sample(servers, min(len(servers), _SOCKETS_PER_CHECK))
                problems = await asyncio.gather(*map(_socket_problem, sample))
                self._cached = time.monotonic(), list(filter(None, problems))
            return self._cached[1]

    async def readiness(self) -> list[str]:
        return [*await self.liveness(), *self._unready()]

    def withheld(self) -> list[str]:
        """Lines for /readyz that do not fail it, as one bad device must not stop a rolling update. They name no pod."""
        return [
            f"{each.entry.name}: devices withheld for {cause}: {count}"
            for each in self._supervisors()
            if each.runtime and each.runtime.core
            for cause, count in sorted(each.runtime.core.usage.withholding.counts().items())
        ]

    def grpc_routes(self) -> list[Route]:
        return [unary(methods.CHECK_HEALTH, self._grpc_check), streaming(methods.WATCH_HEALTH, self._grpc_watch)]

    async def _grpc_response(self, service: str) -> HealthCheckResponse:
        check = {"": self.liveness, "liveness": self.liveness, "readiness": self.readiness}.get(service)
        if check is None:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="NOT_SERVING" if await check() else "SERVING")

    async def _grpc_check(self, request: HealthCheckRequest, _: float | None) -> HealthCheckResponse:
        response = await self._grpc_response(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            raise RpcError("NOT_FOUND", "the services are '', 'liveness' and 'readiness'")
        return response

    async def _grpc_watch(self, request: HealthCheckRequest) -> AsyncGenerator[HealthCheckResponse, None]:
        sent = None
        while True:
            if (response := await self._grpc_response(request.service)) != sent:
                yield (sent := response)
            await asyncio.sleep(_WATCH_SECONDS)


def _listen(host: str, port: int) -> socket.socket:
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Failure(f"cannot listen on {host}:{port}: {error.strerror}; choose another address") from None


@contextlib.asynccontextmanager
async def serve_probes(
    options: Options,
    supervisors: Callable[[], list[DriverSupervisor]],
    unready: Callable[[], list[str]],
    config_problem: Callable[[], str | None],
) -> AsyncIterator[None]:
    """Serve the agent's probes and metrics. Enter this before the drivers start: their tasks inherit the meters."""
    checks, measurements = HealthChecks(supervisors, unready), Measurements()

    @functools.cache
    def page() -> "MetricsPage":
        from devlet.agent.monitoring.metrics import MetricsPage

        return MetricsPage(measurements, supervisors, config_problem)

    async with contextlib.AsyncExitStack() as stack:
        if options.listen:
            meters.set(measurements)
            await stack.enter_async_context(_serve_http(_listen(*options.listen), lambda: page().render(), checks))
        if options.listen_grpc:
            await stack.enter_async_context(serve_tcp(_listen(*options.listen_grpc), checks.grpc_routes()))
        yield


def serve_program_probes(options: Options) -> contextlib.AbstractAsyncContextManager[None]:
    """The probes of `devlet run --program`. A program that fails ends the process, so any answer at all is a pass."""
    if not options.listen:
        return contextlib.nullcontext()
    from devlet.agent.monitoring.metrics import programs_page

    return _serve_http(_listen(*options.listen), programs_page, HealthChecks(supervisors=list, unready=list))


def _serve_http(
    listener: socket.socket, metrics_page: Callable[[], Awaitable[bytes]], checks: HealthChecks
) -> contextlib.AbstractAsyncContextManager[None]:
    # /health is the path that the probes of a plugin which devlet replaces may still ask for.
    check_by_path = {b"/healthz": checks.liveness, b"/health": checks.liveness, b"/readyz": checks.readiness}

    async def response(method: bytes, path: bytes) -> tuple[HTTPStatus, bytes]:
        if method not in (b"GET", b"HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, b""
        if path == b"/metrics":
            return HTTPStatus.OK, await metrics_page()
        if path not in check_by_path:
            return HTTPStatus.NOT_FOUND, b"try /healthz, /readyz or /metrics\n"
        problems = await check_by_path[path]()
        lines = [*(problems or ["ok"]), *(checks.withheld() if path == b"/readyz" else ())]
        status = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
        return status, "".join(f"{printable(line)}\n" for line in lines).encode()

    async def answer(reader: asyncio.StreamReader) -> bytes:
        method, target, _ = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)
        status, body = await response(method, target.partition(b"?")[0])
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\n"
            "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == b"HEAD" else body)

    return serve_requests(
        listener, answer, _REQUEST_SECONDS, max_connections=_CONNECTIONS_LIMIT, max_line_bytes=_HEADER_BYTES_LIMIT
    )
