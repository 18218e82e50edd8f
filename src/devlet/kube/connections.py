"""HTTP/1.1 connections to one server, kept for a while after use. A general client costs 7 MiB and 1 ms a request."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import AsyncIterator, Mapping

import h11

from devlet.kube.credentials import Credentials

_IDLE_SECONDS = 30
_NEXT_ADDRESS_SECONDS = 0.25
_READ_BYTES = 2**16
# The kernel finds a dead peer under a quiet watch within 10 s, at no cost to the API server's own work.
_KEEPALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4),
]


def _next_address_after(host: str) -> float | None:
    """A name may stand for several servers, and one that is down must not use up the request's time."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return _NEXT_ADDRESS_SECONDS
    return None


class Connection:
    """Its methods raise `OSError` and `h11.ProtocolError`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.CLIENT)
        self.is_reused = False

    @property
    def is_open(self) -> bool:
        return not (self._reader.at_eof() or self._writer.is_closing())

    def close(self) -> None:
        self._writer.transport.abort()

    async def _event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._reader.read(_READ_BYTES))
        return event

    async def send(self, method: str, target: str, headers: Mapping[str, str], content: bytes) -> h11.Response:
        events = [h11.Request(method=method, target=target, headers=list(headers.items())), h11.Data(content)]
        self._writer.write(b"".join(self._http.send(event) or b"" for event in (*events, h11.EndOfMessage())))
        while not isinstance(event := await self._event(), h11.Response):
            if not isinstance(event, h11.InformationalResponse):
                raise ConnectionResetError("it closed the connection")
        return event

    async def chunk(self) -> bytes | None:
        """Of the response's body; None at its end."""
        event = await self._event()
        return bytes(event.data) if isinstance(event, h11.Data) else None

    async def body(self) -> bytes:
        chunks = []
        while (chunk := await self.chunk()) is not None:
            chunks.append(chunk)
        return b"".join(chunks)

    def recycle(self) -> bool:
        if self._http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self._http.start_next_cycle()
        self.is_reused = True
        return True


class Connections:
    def __init__(self, credentials: Credentials) -> None:
        self._to = credentials
        self._idle: dict[Connection, asyncio.TimerHandle] = {}

    def _drop(self, connection: Connection) -> None:
        self._idle.pop(connection).cancel()
        connection.close()

    def drop_idle(self) -> None:
        for connection in list(self._idle):
            self._drop(connection)

    async def _take(self) -> Connection:
        while self._idle:
            connection, timer = self._idle.popitem()
            timer.cancel()
            if connection.is_open:
                return connection
            connection.close()
        to = self._to
        reader, writer = await asyncio.open_connection(
            to.host, to.port, ssl=to.tls, server_hostname=to.tls_name, happy_eyeballs_delay=_next_address_after(to.host)
        )
        connection = Connection(reader, writer)
        if connection.is_open:
            for option in _KEEPALIVE:
                writer.get_extra_info("socket").setsockopt(*option)
        return connection

    @contextlib.asynccontextmanager
    async def borrowed(self) -> AsyncIterator[Connection]:
        """One whose response has not been read to its end is closed."""
        connection = await self._take()
        try:
            yield connection
        finally:
            if connection.recycle():
                self._idle[connection] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop, connection)
            else:
                connection.close()
