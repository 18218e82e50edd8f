"""`--listen`: /healthz, /readyz and /metrics. Nothing here can change anything."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from http import HTTPStatus
from typing import Protocol

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from devlet.agent.runner import Runner
from devlet.agent.status import STATES, devices_status
from devlet.model.errors import Failure
from devlet.model.names import printable
from devlet.system.tasks import cancel

_REQUEST_SECONDS = 5
_HEAD_BYTES_LIMIT = 8192
_CONNECTIONS_LIMIT = 64


class Probed(Protocol):
    @property
    def runners(self) -> Sequence[Runner]: ...

    def unready(self) -> list[str]: ...


class _Devices(Collector):
    def __init__(self, agent: Probed) -> None:
        self._agent = agent

    def collect(self) -> Iterator[Metric]:
        gauge = GaugeMetricFamily("devlet_devices", "Devices by state.", labels=["driver", "resource", "state"])
        for runner in self._agent.runners:
            if runner.owner and runner.owner.lifecycle:
                counts = Counter((d["resource"], d["state"]) for d in devices_status(runner.owner.lifecycle))
                for resource in sorted({resource for resource, _ in counts}):
                    for state in STATES:
                        gauge.add_metric([runner.entry.name, resource, state], counts[resource, state])
        yield gauge


@contextlib.asynccontextmanager
async def serve_probes(address: tuple[str, int], agent: Probed) -> AsyncIterator[None]:
    registry = CollectorRegistry()
    registry.register(_Devices(agent))
    calls: set[asyncio.Task[None]] = set()

    def page(path: bytes) -> tuple[HTTPStatus, bytes]:
        if path == b"/metrics":
            return HTTPStatus.OK, generate_latest(registry)
        if path not in (b"/healthz", b"/readyz"):
            return HTTPStatus.NOT_FOUND, b"try /healthz, /readyz or /metrics\n"
        if path == b"/readyz" and (problems := agent.unready()):
            return HTTPStatus.SERVICE_UNAVAILABLE, "".join(f"{printable(line)}\n" for line in problems).encode()
        return HTTPStatus.OK, b"ok\n"

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_REQUEST_SECONDS):
                method, target, _ = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)
                allowed = method in (b"GET", b"HEAD")
                status, body = page(target.partition(b"?")[0]) if allowed else (HTTPStatus.METHOD_NOT_ALLOWED, b"")
                head = (
                    f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\n"
                    "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close\r\n\r\n"
                )
                writer.write(head.encode() + (b"" if method == b"HEAD" else body))
                await writer.drain()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(calls) >= _CONNECTIONS_LIMIT:  # or idle connections could use up the descriptors that devices need
            writer.close()
            return
        task = asyncio.create_task(answer(reader, writer))
        calls.add(task)
        task.add_done_callback(calls.discard)

    host, port = address
    try:
        server = await asyncio.start_server(accept, host or None, port, limit=_HEAD_BYTES_LIMIT)
    except OSError as error:
        raise Failure(f"cannot listen on {host}:{port}: {error.strerror}; choose another --listen") from None
    try:
        yield
    finally:
        server.close()
        await cancel(calls)
