"""A small HTTP/1.1 client for the API server: JSON requests and watches, over a pool of connections.

devlet has its own client because a general one costs 7 MiB on every node, and 1 ms a request. Every failure is raised
as an `ApiError`, whose text never contains a credential. A request is repeated in only three cases: a GET whose reused
connection turns out to be closed, a 401 after which other credentials are available, and a 429, which means that the
server has not acted on the request. Callers do all other retries.
"""

import asyncio
import contextlib
import ipaddress
import random
import socket
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from urllib.parse import urlencode

import h11
import msgspec

from devlet.kube.api import SLOW_REQUEST_SECONDS, TOO_LARGE, ApiError, Object
from devlet.kube.credentials import Credentials
from devlet.kube.decoding import decode
from devlet.model.errors import explain
from devlet.platform import yaml_json
from devlet.platform.tasks import Backoff

# Without a limit, a burst of claims would open one connection each. Watches do not count against it. Reads and
# writes each have this many, so that writes which wait for an admission webhook cannot delay a prepare's reads.
CONCURRENT_REQUESTS = 8
# The time allowed for connecting, and for the headers of the response to a read.
REQUEST_SECONDS = 10
# A watch has stalled if it is silent for this much longer than the server was asked to keep it open.
_WATCH_GRACE_SECONDS = 5
# A throttled request is repeated for this long, which is less than the 45 s that the kubelet gives a prepare.
_THROTTLED_SECONDS = 30
# The body gets longer, as it may be a list of thousands of objects.
_BODY_SECONDS = 60
_LONGEST_RETRY_AFTER_SECONDS = 300
_IDLE_SECONDS = 30
_NEXT_ADDRESS_SECONDS = 0.25
_READ_BYTES = 2**16
# These detect a dead server within 10 s, without any API request. The kernel sends no keepalive probe while a request
# is unacknowledged, so the last option covers that case (tcp(7)).
_KEEPALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4),
    (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 9000),
]


def _happy_eyeballs_delay(host: str) -> float | None:
    """A host name may resolve to several servers, and one that is down must not use up the request's time."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return _NEXT_ADDRESS_SECONDS
    return None


class _Connection:
    """One connection, which carries one request at a time. Its methods raise `OSError` and `h11.ProtocolError`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, tls: ssl.SSLContext | None) -> None:
        self.tls = tls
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

    async def send(self, method: str, target: str, headers: Sequence[tuple[str, str]], content: bytes) -> h11.Response:
        events = [h11.Request(method=method, target=target, headers=list(headers)), h11.Data(content)]
        self._writer.write(b"".join(self._http.send(event) or b"" for event in (*events, h11.EndOfMessage())))
        while not isinstance(event := await self._event(), h11.Response):
            if not isinstance(event, h11.InformationalResponse):
                raise ConnectionResetError("the server closed the connection")
        return event

    async def chunk(self) -> bytes | None:
        """The next part of the response's body, or None at its end."""
        event = await self._event()
        return bytes(event.data) if isinstance(event, h11.Data) else None

    async def body(self, max_bytes: int | None = None) -> bytes:
        chunks, size = [], 0
        while (chunk := await self.chunk()) is not None:
            chunks.append(chunk)
            if max_bytes and (size := size + len(chunk)) > max_bytes:
                raise ApiError(TOO_LARGE, f"the API server's answer is over {max_bytes} bytes")
        return b"".join(chunks)

    def recycle(self) -> bool:
        """Prepare for another request. False if the last exchange is incomplete, or the server wants to close."""
        if self._http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self._http.start_next_cycle()
        self.is_reused = True
        return True


class _Pool:
    """Keeps each idle connection for a while, since a TLS handshake costs more than most requests."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._idle: dict[_Connection, asyncio.TimerHandle] = {}

    def _drop(self, connection: _Connection) -> None:
        self._idle.pop(connection).cancel()
        connection.close()

    def drop_idle(self) -> None:
        for connection in list(self._idle):
            self._drop(connection)

    def _take_idle(self, tls: ssl.SSLContext | None) -> _Connection | None:
        while self._idle:
            connection, timer = self._idle.popitem()
            timer.cancel()
            if connection.is_open and connection.tls is tls:  # a connection keeps the certificate that it began with
                return connection
            connection.close()
        return None

    async def _connect(self, tls: ssl.SSLContext | None) -> _Connection:
        server = self._credentials
        if server.proxy:
            reader, writer = await server.proxy.tunnel(server.host, server.port)
        else:
            delay = _happy_eyeballs_delay(server.host)
            reader, writer = await asyncio.open_connection(server.host, server.port, happy_eyeballs_delay=delay)
        connection = _Connection(reader, writer, tls)
        try:
            if not connection.is_open:
                raise ConnectionResetError("the server closed the connection")
            for option in _KEEPALIVE:
                writer.get_extra_info("socket").setsockopt(*option)
            if tls:
                await writer.start_tls(tls, server_hostname=server.tls_name)
        except BaseException:
            connection.close()
            raise
        return connection

    @contextlib.asynccontextmanager
    async def borrowed(self, tls: ssl.SSLContext | None) -> AsyncIterator[_Connection]:
        """Lend a connection. It returns to the pool only if its response has been read to the end."""
        async with asyncio.timeout(REQUEST_SECONDS):
            connection = self._take_idle(tls) or await self._connect(tls)
        try:
            yield connection
        finally:
            if connection.recycle():
                self._idle[connection] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop, connection)
            else:
                connection.close()


def _error_from(response: h11.Response, body: bytes) -> ApiError:
    try:
        message = str(decode(body)["message"])
    except (msgspec.DecodeError, KeyError):
        message = body[:200].decode(errors="replace").strip()
    retry_after = dict(response.headers).get(b"retry-after", b"")
    return ApiError(
        response.status_code,
        f"the API server answered {response.status_code}: {message}",
        retry_after=min(int(retry_after[:9]), _LONGEST_RETRY_AFTER_SECONDS) if retry_after.isdigit() else 0,
    )


class Client:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._pool = _Pool(credentials)
        self._read_limit = asyncio.Semaphore(CONCURRENT_REQUESTS)
        self._write_limit = asyncio.Semaphore(CONCURRENT_REQUESTS)

    async def close(self) -> None:
        self._pool.drop_idle()
        await asyncio.sleep(0)  # the event loop closes the sockets on its next iteration

    @contextlib.contextmanager
    def _as_api_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, h11.RemoteProtocolError, msgspec.DecodeError) as error:
            self._pool.drop_idle()  # whatever broke this connection has probably broken them too
            raise ApiError(0, f"cannot reach the API server at {self._credentials.server} ({explain(error)})") from None
        except (h11.LocalProtocolError, UnicodeError):  # the error's own text would show the token
            raise ApiError(0, "a request or the token has characters that HTTP cannot carry") from None

    @contextlib.asynccontextmanager
    async def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None,
        headers: Mapping[str, str],
        content: bytes,
        seconds: float,
    ) -> AsyncIterator[_Connection]:
        """Send a request, and yield the connection once a 2xx status has arrived. The caller reads the body."""
        server = self._credentials
        target = server.prefix + path + (f"?{urlencode(query)}" if query else "")
        common_headers = {"Host": server.authority, "User-Agent": "devlet", "Accept": "application/json"}
        common_headers |= {"Content-Type": "application/json", "Content-Length": str(len(content))} if content else {}
        identity, may_renew = await server.identity(), True
        while True:
            sent = [*{**common_headers, **headers}.items(), *identity.headers]
            async with self._pool.borrowed(identity.tls) as connection:
                async with asyncio.timeout(seconds):
                    try:
                        response = await connection.send(method, target, sent, content)
                    except (ConnectionError, h11.RemoteProtocolError):
                        # The server may close an idle connection just as it is reused. Only a GET is safe to repeat.
                        self._pool.drop_idle()
                        if connection.is_reused and method == "GET":
                            continue
                        raise
                    refusal = (
                        None if response.status_code // 100 == 2 else _error_from(response, await connection.body())
                    )
                if refusal is None:
                    yield connection
                    return
            # The credentials may have been rotated since they were read, so a 401 gets one retry with fresh ones.
            if refusal.status != 401 or not may_renew:
                raise refusal
            refused, identity, may_renew = identity, await server.identity(identity), False
            if identity == refused:
                raise refusal

    async def request(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        *,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        slow: bool = False,
        repeat_throttled: bool = True,
        max_bytes: int | None = None,
    ) -> Object:
        """`slow` gives a read as long as a write has, for a list that may be large.

        Turn `repeat_throttled` off for an eviction, where a 429 is also the refusal of a disruption budget.
        An answer of over `max_bytes` is not read to its end, and raises the status `TOO_LARGE`.
        """
        content = b"" if body is None else yaml_json.encode(body)
        limit = self._read_limit if method == "GET" else self._write_limit
        seconds = SLOW_REQUEST_SECONDS if slow or method != "GET" else REQUEST_SECONDS
        backoff, give_up_at = Backoff(0.1, REQUEST_SECONDS), time.monotonic() + _THROTTLED_SECONDS
        while True:
            try:
                with self._as_api_errors():
                    async with limit, self._send(method, path, query, headers or {}, content, seconds) as connection:
                        async with asyncio.timeout(_BODY_SECONDS):
                            return decode(await connection.body(max_bytes))
            except ApiError as error:
                pause = max(error.retry_after * random.uniform(1, 1.25), backoff.next())
                if error.status != 429 or not repeat_throttled or time.monotonic() + pause > give_up_at:
                    raise
            await asyncio.sleep(pause)

    async def text(self, path: str, query: Mapping[str, str]) -> str:
        """GET something that is not JSON, such as a container's log."""
        with self._as_api_errors():
            async with self._read_limit, self._send("GET", path, query, {}, b"", REQUEST_SECONDS) as connection:
                async with asyncio.timeout(_BODY_SECONDS):
                    return (await connection.body()).decode(errors="replace")

    async def request_unless_missing(
        self, method: str, path: str, body: Object | None = None, *, query: Mapping[str, str] | None = None
    ) -> Object | None:
        """Like `request`, but a 404 gives None."""
        try:
            return await self.request(method, path, body, query=query)
        except ApiError as error:
            if error.status != 404:
                raise
        return None

    async def watch(self, path: str, query: Mapping[str, str], seconds: int) -> AsyncGenerator[Object, None]:
        """Yield events until the server ends the watch, which it is asked to do after `seconds`.

        An ERROR event inside the stream raises `ApiError` with its status, just as a refused request does. So does
        a watch that the server fails to end, with the status 0.
        """
        query = {**query, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        with self._as_api_errors():
            async with self._send("GET", path, query, {}, b"", REQUEST_SECONDS) as connection:
                pending = b""
                while True:
                    try:
                        async with asyncio.timeout(seconds + _WATCH_GRACE_SECONDS):
                            if (chunk := await connection.chunk()) is None:
                                return
                    except TimeoutError:
                        raise TimeoutError("a watch has stalled") from None
                    *lines, pending = (pending + chunk).split(b"\n")
                    for event in map(decode, filter(bytes.strip, lines)):
                        if event["type"] == "ERROR":
                            code, message = event["object"].get("code", 0), event["object"].get("message", "")
                            raise ApiError(code, f"the API server ended a watch with {code}: {message}")
                        yield event
