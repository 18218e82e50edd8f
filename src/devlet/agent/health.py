"""Whether the agent is alive, and whether it is ready."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto import health_pb2 as wire
from devlet.kubelet.server import Route, RpcError, Server, streaming, unary

if TYPE_CHECKING:
    from devlet.agent.agent import Agent

# Each of these changes nothing when its request is empty.
_HARMLESS: tuple[methods.Method[Any, Any], ...] = (methods.GET_OPTIONS, methods.GET_INFO, *methods.PREPARE.values())
_CALL_SECONDS = 3
# A driver may have hundreds of sockets, and successive checks cover them between them.
_SOCKETS_PER_CHECK = 16
# Anybody who can reach the port can ask, and must not be able to keep the agent busy that way.
_FRESH_SECONDS = 0.5
_WATCH_SECONDS = 5
_Answer = wire.HealthCheckResponse


async def _call(server: Server) -> str | None:
    method = next(method for method in _HARMLESS if server.serves(method))
    try:
        with Client(server.path, probing=True) as client:
            await client.call(method, method.request(), _CALL_SECONDS)
    except RpcError as error:
        # A socket that has gone is no fault of ours: the kubelet deletes them, and they are made again.
        return str(error) if server.reachable else None
    return None


class Health:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._turn = asyncio.Lock()
        self._last: tuple[float, list[str]] | None = None

    async def dead(self) -> list[str]:
        """Calls the agent's own sockets as the kubelet would. No outage of the kubelet or API server shows here."""
        async with self._turn:
            if self._last is None or time.monotonic() - self._last[0] > _FRESH_SECONDS:
                servers = [
                    server for runner in self._agent.supervisors for server in runner.servers() if server.reachable
                ]
                found = await asyncio.gather(*map(_call, random.sample(servers, min(len(servers), _SOCKETS_PER_CHECK))))
                self._last = time.monotonic(), list(filter(None, found))
            return self._last[1]

    async def unready(self) -> list[str]:
        return [*await self.dead(), *self._agent.unready()]

    def routes(self) -> list[Route]:
        return [unary(methods.CHECK_HEALTH, self._check), streaming(methods.WATCH_HEALTH, self._watch)]

    async def _answer(self, service: str) -> wire.HealthCheckResponse:
        check = {"": self.dead, "liveness": self.dead, "readiness": self.unready}.get(service)
        if check is None:
            return _Answer(status=_Answer.SERVICE_UNKNOWN)
        return _Answer(status=_Answer.NOT_SERVING if await check() else _Answer.SERVING)

    async def _check(self, request: wire.HealthCheckRequest, _: float | None) -> wire.HealthCheckResponse:
        answer = await self._answer(request.service)
        if answer.status == _Answer.SERVICE_UNKNOWN:
            raise RpcError("NOT_FOUND", "the services are '', 'liveness' and 'readiness'")
        return answer

    async def _watch(self, request: wire.HealthCheckRequest) -> AsyncGenerator[wire.HealthCheckResponse, None]:
        sent = None
        while True:
            if (answer := await self._answer(request.service)) != sent:
                yield (sent := answer)
            await asyncio.sleep(_WATCH_SECONDS)
