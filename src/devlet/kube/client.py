"""Requests to the API server, on plain dicts. Importing this costs memory, so DP alone never does."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any

import httpx2 as httpx
import msgspec
from lightkube.config.client_adapter import ConnectionParams
from lightkube.config.kubeconfig import KubeConfig, SingleConfig
from lightkube.core.exceptions import ConfigError as CredentialsError

from devlet.kube.access import ApiError, Object
from devlet.model.errors import ConfigError, explain

# A burst of claims would otherwise open a connection each.
CONCURRENT_REQUESTS = 8
REQUEST_SECONDS = 10
# The kernel finds a dead peer under a quiet watch within 10 s, at no cost to the API server's own work.
_KEEPALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4),
]


def _refusal(response: httpx.Response) -> ApiError:
    try:
        message = str(response.json()["message"])
    except (ValueError, KeyError, TypeError):
        message = response.text[:200].strip()
    retry_after = response.headers.get("Retry-After", "")
    return ApiError(
        response.status_code,
        f"the API server answered {response.status_code}: {message}",
        retry_after=min(int(retry_after), 300) if retry_after.isdecimal() else 0,
    )


@contextlib.contextmanager
def _loading(kubeconfig: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # lightkube lets through whatever a malformed file causes
        source = kubeconfig or "the pod's service account"
        raise ConfigError(f"{source}: cannot load credentials ({explain(error)}); check --kubeconfig") from None


def credentials(kubeconfig: str | None) -> SingleConfig:
    with _loading(kubeconfig):
        context = (KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_service_account()).get()
        assert context is not None
        return context


class Client:
    """Every failure of a request is an `ApiError`."""

    def __init__(self, kubeconfig: str | None) -> None:
        context = credentials(kubeconfig)
        with _loading(kubeconfig):
            connection = ConnectionParams().httpx_params(context)
        self._server = connection["base_url"]
        self._http = httpx.AsyncClient(
            base_url=self._server,
            auth=connection["auth"],
            timeout=REQUEST_SECONDS,
            headers={"User-Agent": "devlet", "Accept": "application/json"},
            transport=httpx.AsyncHTTPTransport(verify=connection["verify"], socket_options=_KEEPALIVE),
        )
        self._turns = asyncio.Semaphore(CONCURRENT_REQUESTS)

    async def close(self) -> None:
        await self._http.aclose()

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, OSError, CredentialsError, msgspec.DecodeError) as error:
            raise ApiError(0, f"cannot reach the API server at {self._server} ({explain(error)})") from None

    async def request(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        *,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Object:
        content = None if body is None else msgspec.json.encode(body)
        sent = {"Content-Type": "application/json", **(headers or {})}
        with self._errors():
            async with self._turns:
                response = await self._http.request(method, path, content=content, params=query, headers=sent)
            if not response.is_success:
                raise _refusal(response)
            return msgspec.json.decode(response.content, type=dict[str, Any])

    async def watch(self, path: str, query: Mapping[str, str], seconds: int) -> AsyncGenerator[Object, None]:
        """Events until the server ends the watch, which it is asked to do after `seconds`."""
        query = {**query, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        timeout = httpx.Timeout(REQUEST_SECONDS, read=seconds + REQUEST_SECONDS)
        with self._errors():
            async with self._http.stream("GET", path, params=query, timeout=timeout) as response:
                if not response.is_success:
                    await response.aread()
                    raise _refusal(response)
                pending = b""
                async for chunk in response.aiter_bytes():
                    *lines, pending = (pending + chunk).split(b"\n")
                    for line in filter(bytes.strip, lines):
                        event = msgspec.json.decode(line, type=dict[str, Any])
                        if event["type"] == "ERROR":
                            raise ApiError(event["object"].get("code", 0), event["object"].get("message", ""))
                        yield event
