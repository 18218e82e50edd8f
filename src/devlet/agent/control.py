"""Both ends of the Unix socket through which commands such as `devlet status` reach a running agent.

Each driver has one such socket in its folder, and only the agent's own user can open it. One line of JSON goes each
way: a request with a `command`, and a reply with a `result` or an `error`. The two ends may be of different releases.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from devlet.kubelet import sockets
from devlet.model.errors import Failure, explain
from devlet.platform.tasks import cancel

SOCKET_NAME = "devlet.sock"
_TIMEOUT_SECONDS = 30


@contextlib.asynccontextmanager
async def serve_control(path: Path, handle: Callable[[dict[str, Any]], Awaitable[object]]) -> AsyncIterator[None]:
    calls: set[asyncio.Task[None]] = set()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                try:
                    reply = {"result": await handle(json.loads(await reader.readline()))}
                except Exception as error:
                    reply = {"error": explain(error)}
                writer.write(json.dumps(reply).encode() + b"\n")
                await writer.drain()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(answer(reader, writer))
        calls.add(task)
        task.add_done_callback(calls.discard)

    server = await asyncio.start_unix_server(accept, sock=sockets.listen(path))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        server.close()
        await cancel(calls)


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
