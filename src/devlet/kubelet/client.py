"""A gRPC client for one Unix socket, on top of grpclib.

The agent uses it to call the kubelet, and the simulator and the checker use it to call plugins. It hides grpclib from
its callers: every failure is an `RpcError` with a gRPC status code. It also reaches sockets whose paths are too long
for the kernel, as they can be when the host's files are mounted under a prefix.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path

import grpclib.client
from grpclib.const import Cardinality
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.protocol import H2Protocol

from devlet.kubelet import sockets
from devlet.kubelet.methods import Method, Reply, Request
from devlet.kubelet.server import PROBE_HEADER, RpcError


class _Channel(grpclib.client.Channel):
    """Connects through `sockets.connect`, and sends the given `:authority` in place of the socket's path."""

    def __init__(self, path: Path, authority: str) -> None:
        super().__init__(path=str(path))
        self._socket_path = path
        self._authority = authority

    async def _create_connection(self) -> H2Protocol:
        connected = sockets.connect(self._socket_path)
        _, protocol = await self._loop.create_unix_connection(self._protocol_factory, sock=connected)
        if protocol.handler.connection_lost:  # type: ignore[attr-defined]
            # grpclib would use the closed connection, and fail with an AttributeError.
            raise ConnectionResetError("the server closed the connection")
        return protocol


class Client:
    """Connects at the first call, and again after a lost connection.

    The authority is "localhost" by default, because strict servers reset a call whose authority is a path. `probing`
    marks the agent's health checks of its own sockets, which its metrics leave out.
    """

    def __init__(self, path: Path, authority: str = "localhost", *, probing: bool = False) -> None:
        self._metadata = {PROBE_HEADER: "1"} if probing else None
        self._path = path
        self._channel = _Channel(path, authority)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    @contextlib.contextmanager
    def _as_rpc_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except GRPCError as error:
            raise RpcError(error.status.name, error.message or error.status.name) from None
        except TimeoutError:
            raise RpcError("DEADLINE_EXCEEDED", f"{self._path} did not answer {name} in time") from None
        except (OSError, StreamTerminatedError, ProtocolError) as error:
            reason = getattr(error, "strerror", None) or error
            raise RpcError("UNAVAILABLE", f"cannot call {name} on {self._path}: {reason}") from None

    async def call(self, method: Method[Request, Reply], request: Request, timeout: float | None) -> Reply:
        with self._as_rpc_errors(method.name):
            call = grpclib.client.UnaryUnaryMethod(self._channel, method.path, method.request, method.reply)
            # grpclib ends a call by cancelling its task. Before Python 3.11.3, that breaks the task's later timeouts.
            return await asyncio.create_task(call(request, timeout=timeout, metadata=self._metadata))

    async def stream(self, method: Method[Request, Reply], request: Request) -> AsyncGenerator[Reply, None]:
        with self._as_rpc_errors(method.name):
            kind = Cardinality.UNARY_STREAM
            async with self._channel.request(method.path, kind, method.request, method.reply) as stream:
                await stream.send_message(request, end=True)
                async for reply in stream:
                    yield reply
