"""Requests to the API server, on plain dicts. Importing this costs memory, so DP alone never does."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from typing import Any
from urllib.parse import urlencode

import h11
import msgspec

from devlet.kube.api import ApiError, Object
from devlet.kube.connections import Connection, Connections
from devlet.kube.credentials import Credentials
from devlet.model.errors import explain

# A burst of claims would otherwise open a connection each.
CONCURRENT_REQUESTS = 8
REQUEST_SECONDS = 10
# For the body, which may be a list of thousands.
_BODY_SECONDS = 60

_decode = msgspec.json.Decoder(dict[str, Any]).decode


def _refusal(response: h11.Response, body: bytes) -> ApiError:
    try:
        message = str(_decode(body)["message"])
    except (msgspec.DecodeError, KeyError):
        message = body[:200].decode(errors="replace").strip()
    retry_after = dict(response.headers).get(b"retry-after", b"")
    return ApiError(
        response.status_code,
        f"the API server answered {response.status_code}: {message}",
        retry_after=min(int(retry_after[:9]), 300) if retry_after.isdigit() else 0,
    )


class Client:
    """Every failure of a request is an `ApiError`."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._connections = Connections(credentials)
        self._turns = asyncio.Semaphore(CONCURRENT_REQUESTS)

    async def close(self) -> None:
        self._connections.drop_idle()
        await asyncio.sleep(0)  # the loop closes the sockets

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, h11.RemoteProtocolError, msgspec.DecodeError) as error:
            raise ApiError(0, f"cannot reach the API server at {self._credentials.server} ({explain(error)})") from None
        except (h11.LocalProtocolError, UnicodeError):  # its text would show the token
            raise ApiError(0, "a request or the token has characters that HTTP cannot carry") from None

    @contextlib.asynccontextmanager
    async def _accepted(
        self, method: str, path: str, query: Mapping[str, str] | None, headers: Mapping[str, str], content: bytes
    ) -> AsyncIterator[Connection]:
        """A connection on which the body of a successful response comes next."""
        to = self._credentials
        target = to.prefix + path + (f"?{urlencode(query)}" if query else "")
        usual = {"Host": to.authority, "User-Agent": "devlet", "Accept": "application/json"}
        usual |= {"Content-Type": "application/json", "Content-Length": str(len(content))} if content else {}
        authorization, may_renew = await to.authorization(), True
        while True:
            sent = {**usual, **headers, **({"Authorization": authorization} if authorization else {})}
            async with contextlib.AsyncExitStack() as stack:
                async with asyncio.timeout(REQUEST_SECONDS):
                    connection = await stack.enter_async_context(self._connections.borrowed())
                    try:
                        response = await connection.send(method, target, sent, content)
                    except (ConnectionError, h11.RemoteProtocolError):
                        # The server may close an idle connection just as it is taken. Only a read is safe to repeat.
                        self._connections.drop_idle()
                        if connection.is_reused and method == "GET":
                            continue
                        raise
                    refusal = None if response.status_code // 100 == 2 else _refusal(response, await connection.body())
                if refusal is None:
                    yield connection
                    return
            if refusal.status != 401 or not may_renew:
                raise refusal
            refused, authorization, may_renew = authorization, await to.authorization(authorization), False
            if authorization == refused:
                raise refusal

    async def request(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        *,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Object:
        content = b"" if body is None else msgspec.json.encode(body)
        with self._errors():
            async with self._turns, self._accepted(method, path, query, headers or {}, content) as connection:
                async with asyncio.timeout(_BODY_SECONDS):
                    return _decode(await connection.body())

    async def watch(self, path: str, query: Mapping[str, str], seconds: int) -> AsyncGenerator[Object, None]:
        """Events until the server ends the watch, which it is asked to do after `seconds`."""
        query = {**query, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        with self._errors():
            async with self._accepted("GET", path, query, {}, b"") as connection:
                pending = b""
                while True:
                    async with asyncio.timeout(seconds + REQUEST_SECONDS):
                        if (chunk := await connection.chunk()) is None:
                            return
                    *lines, pending = (pending + chunk).split(b"\n")
                    for event in map(_decode, filter(bytes.strip, lines)):
                        if event["type"] == "ERROR":
                            raise ApiError(event["object"].get("code", 0), event["object"].get("message", ""))
                        yield event
