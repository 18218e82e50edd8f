"""The HTTP layer of the simulated API server: JSON answers, watch streams and error statuses.

It speaks just enough HTTP/1.1, without TLS, on a free port of the loopback interface. It does not use h11, on which
the agent's client is built, so that the two cannot agree on a mistake. A handler returns either one JSON object, or
an async generator of events, which is sent as a chunked stream until either side closes the connection.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import parse_qsl, unquote, urlsplit

from devlet.platform.tasks import close_server
from devlet.sim.objects import Json
from devlet.sim.waiting import Tasks

Events = AsyncGenerator[Json, None]
Response = tuple[int, Json | str | Events]


@dataclass(frozen=True)
class HttpRequest:
    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]
    body: bytes


async def _read_request(reader: asyncio.StreamReader) -> HttpRequest:
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").strip().split("\r\n")
    method, target, _ = first.split(" ")
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    url = urlsplit(target)
    return HttpRequest(method, unquote(url.path), dict(parse_qsl(url.query)), headers, body)


def _response_head(status: int, framing: str) -> bytes:
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", "Content-Type: application/json", framing, "", ""]
    return "\r\n".join(lines).encode()


async def _send_events(events: Events, writer: asyncio.StreamWriter) -> None:
    async with contextlib.aclosing(events):
        async for event in events:
            line = json.dumps(event).encode() + b"\n"
            writer.write(b"%x\r\n%b\r\n" % (len(line), line))
    writer.write(b"0\r\n\r\n")
    writer.close()


class WebServer:
    """Listens on a free port, and passes every request to `answer`."""

    def __init__(self, answer: Callable[[HttpRequest], Response]) -> None:
        self.port = 0
        self._answer = answer
        self._server: asyncio.Server | None = None
        self._writers: set[asyncio.StreamWriter] = set()
        self._tasks = Tasks()
        self.refusing = False
        """While true, new connections are reset. Closing the port instead would let another process take it."""

    async def start(self) -> None:
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]

    def hang_up(self) -> None:
        for writer in list(self._writers):
            writer.transport.abort()
        self._writers.clear()

    async def stop(self) -> None:
        if self._server:
            self.refusing = True
            await close_server(self._server.close, self._server.sockets)
            self.hang_up()
            await self._tasks.stop()
            await self._server.wait_closed()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self.refusing:
            writer.transport.abort()
        else:
            self._writers.add(writer)
            self._tasks.start(self._serve_connection(reader, writer))

    async def _serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                status, body = self._answer(await _read_request(reader))
                if not isinstance(body, dict | str):
                    break
                data = (body if isinstance(body, str) else json.dumps(body)).encode()
                framing = f"Content-Length: {len(data)}"
                if status == HTTPStatus.TOO_MANY_REQUESTS and isinstance(body, dict):
                    framing += f"\r\nRetry-After: {body['details']['retryAfterSeconds']}"
                writer.write(_response_head(status, framing) + data)
            writer.write(_response_head(status, "Transfer-Encoding: chunked\r\nConnection: close"))
            sending = self._tasks.start(_send_events(body, writer))
            try:
                await reader.read()  # returns when either side closes
            finally:
                sending.cancel()
        self._writers.discard(writer)


class ApiError(Exception):
    """A request that the API server refuses. `status` is the Status object that it answers with."""

    def __init__(self, code: int, reason: str, message: str, **details: object) -> None:
        super().__init__(message)
        self.code = code
        self.status: Json = {
            "kind": "Status",
            "apiVersion": "v1",
            "metadata": {},
            "status": "Failure",
            "message": message,
            "reason": reason,
            "code": code,
            **({"details": details} if details else {}),
        }


def not_found(resource: str, name: str) -> ApiError:
    return ApiError(404, "NotFound", f'{resource} "{name}" not found')
