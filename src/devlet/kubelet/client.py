"""A gRPC client of one Unix socket."""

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
    def __init__(self, path: Path, authority: str) -> None:
        super().__init__(path=str(path))
        self._socket_path = path
        self._authority = authority

    async def _create_connection(self) -> H2Protocol:
        connected = sockets.connect(self._socket_path)
        _, protocol = await self._loop.create_unix_connection(self._protocol_factory, sock=connected)
        if protocol.handler.connection_lost:  # type: ignore[attr-defined]
            raise ConnectionResetError("it hung up")  # grpclib would go on, to an AttributeError
        return protocol


class Client:
    """Connects at the first call, and again when need be. Every failure is an `RpcError`."""

    # Strict servers reset a call whose authority is a path.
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
    def _errors(self, name: str) -> Iterator[None]:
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
        with self._errors(method.name):
            call = grpclib.client.UnaryUnaryMethod(self._channel, method.path, method.request, method.reply)
            # grpclib ends a call by cancelling its task. Before Python 3.11.3, that breaks the task's later timeouts.
            return await asyncio.create_task(call(request, timeout=timeout, metadata=self._metadata))

    async def stream(self, method: Method[Request, Reply], request: Request) -> AsyncGenerator[Reply, None]:
        with self._errors(method.name):
            kind = Cardinality.UNARY_STREAM
            async with self._channel.request(method.path, kind, method.request, method.reply) as stream:
                await stream.send_message(request, end=True)
                async for reply in stream:
                    yield reply
