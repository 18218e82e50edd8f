"""`--listen` and `--listen-grpc`: probes and metrics. Nothing here can change anything."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import TYPE_CHECKING

from devlet.agent.health import Health
from devlet.agent.options import Options
from devlet.kubelet.server import serve_tcp
from devlet.model.errors import Failure
from devlet.model.names import printable
from devlet.platform.tasks import cancel
from devlet.platform.telemetry import meters

if TYPE_CHECKING:
    from devlet.agent.agent import Agent

_REQUEST_SECONDS = 10
_HEAD_BYTES_LIMIT = 8192
_CONNECTIONS_LIMIT = 64


def _listen(host: str, port: int) -> socket.socket:
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Failure(f"cannot listen on {host}:{port}: {error.strerror}; choose another address") from None


@contextlib.asynccontextmanager
async def serve_probes(options: Options, agent: "Agent") -> AsyncIterator[None]:
    health = Health(agent)
    async with contextlib.AsyncExitStack() as stack:
        if options.listen:
            from devlet.agent.monitoring.metrics import Metrics

            meters.set(metrics := Metrics(agent))  # the drivers' tasks inherit it
            await stack.enter_async_context(_serve_http(_listen(*options.listen), metrics.page, health))
        if options.listen_grpc:
            await stack.enter_async_context(serve_tcp(_listen(*options.listen_grpc), health.routes()))
        yield


def serve_programs_probes(options: Options) -> contextlib.AbstractAsyncContextManager[None]:
    """A program that fails ends the process, so an answer from its event loop is all that shows it to be alive."""
    if not options.listen:
        return contextlib.nullcontext()
    from devlet.agent.monitoring.metrics import programs_page

    return _serve_http(_listen(*options.listen), programs_page, None)


@contextlib.asynccontextmanager
async def _serve_http(
    listener: socket.socket, metrics: Callable[[], bytes], health: Health | None
) -> AsyncIterator[None]:
    calls: dict[asyncio.Task[None], asyncio.StreamWriter] = {}

    async def page(path: bytes) -> tuple[HTTPStatus, bytes]:
        if path == b"/metrics":
            return HTTPStatus.OK, metrics()
        if path not in (
            b"/healthz",
            b"/readyz",
            b"/health",
        ):  # the last is for the probes of a plugin that devlet replaces
            return HTTPStatus.NOT_FOUND, b"try /healthz, /readyz or /metrics\n"
        if health and (problems := await (health.unready() if path == b"/readyz" else health.dead())):
            return HTTPStatus.SERVICE_UNAVAILABLE, "".join(f"{printable(line)}\n" for line in problems).encode()
        return HTTPStatus.OK, b"ok\n"

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_REQUEST_SECONDS):
                method, target, _ = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)
                allowed = method in (b"GET", b"HEAD")
                status, body = (
                    await page(target.partition(b"?")[0]) if allowed else (HTTPStatus.METHOD_NOT_ALLOWED, b"")
                )
                head = (
                    f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\n"
                    "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close\r\n\r\n"
                )
                writer.write(head.encode() + (b"" if method == b"HEAD" else body))
                await writer.drain()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The oldest makes way: idle connections must neither use up descriptors nor shut out the kubelet's probe.
        if len(calls) >= _CONNECTIONS_LIMIT:
            calls.pop(next(iter(calls))).close()
        task = asyncio.create_task(answer(reader, writer))
        calls[task] = writer
        task.add_done_callback(lambda _: calls.pop(task, None))

    server = await asyncio.start_server(accept, sock=listener, limit=_HEAD_BYTES_LIMIT)
    try:
        yield
    finally:
        server.close()
        for writer in calls.values():
            writer.close()
        await cancel(calls)
