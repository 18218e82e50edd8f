"""Both ends of the Unix socket through which commands such as `devlet status` reach a running agent.

Each driver has one such socket in its folder, and only the agent's own user can open it. One line of JSON goes each
way: a request with a `command`, and a reply with a `result` or an `error`. The two ends may be of different releases.
"""

import asyncio
import contextlib
import json
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from devlet.kubelet import sockets
from devlet.model.errors import Failure, explain
from devlet.platform.tasks import cancel, close_server

SOCKET_NAME = "devlet.sock"
_TIMEOUT_SECONDS = 30


@contextlib.asynccontextmanager
async def serve_requests(
    listener: socket.socket,
    answer: Callable[[asyncio.StreamReader], Awaitable[bytes]],
    seconds: float,
    *,
    max_connections: int | None = None,
    max_line_bytes: int = 2**16,
) -> AsyncIterator[None]:
    """Answer one request on each connection, within `seconds`. The agent's HTTP probes are served this way too."""
    connections: dict[asyncio.Task[None], asyncio.StreamWriter] = {}

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A client that is slow, goes away or sends a malformed request is disconnected.
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(seconds):
                writer.write(await answer(reader))
                await writer.drain()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # At the limit the oldest connection is closed. Idle clients can then neither use up the file descriptors nor
        # shut out a new client, such as the kubelet's probe.
        if max_connections and len(connections) >= max_connections:
            connections.pop(next(iter(connections))).close()
        task = asyncio.create_task(serve(reader, writer))
        connections[task] = writer
        task.add_done_callback(lambda _: connections.pop(task, None))

    server = await asyncio.start_server(accept, sock=listener, limit=max_line_bytes, start_serving=False)
    try:
        await server.start_serving()  # This can be cancelled, so it comes where the socket will be closed.
        yield
    finally:
        try:
            await close_server(server.close, [listener])
        finally:
            for writer in connections.values():
                writer.close()
            await cancel(connections)


@contextlib.asynccontextmanager
async def serve_control(path: Path, handle: Callable[[dict[str, Any]], Awaitable[object]]) -> AsyncIterator[None]:
    async def answer(reader: asyncio.StreamReader) -> bytes:
        try:
            reply = {"result": await handle(json.loads(await reader.readline()))}
        except Exception as error:
            reply = {"error": explain(error)}
        return json.dumps(reply).encode() + b"\n"

    async with serve_requests(sockets.listen(path), answer, _TIMEOUT_SECONDS):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def ask(path: Path, **request: object) -> Any:
    """Send one request and return its result. Raises OSError if no agent answers, and Failure if it refuses."""
    with sockets.connect(path) as connection:
        connection.settimeout(_TIMEOUT_SECONDS)
        connection.sendall(json.dumps(request).encode() + b"\n")
        with connection.makefile("rb") as replies:
            line = replies.readline()
    if not line.endswith(b"\n"):
        raise ConnectionResetError("the agent closed the connection without an answer")
    reply = json.loads(line)
    if "error" in reply:
        raise Failure(reply["error"])
    return reply["result"]
