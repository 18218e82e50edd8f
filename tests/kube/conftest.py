"""An API server on a local port, whose every reply the test chooses."""

import asyncio
import contextlib
import json

import pytest

from devlet.kube.access import Access


class Head(str):
    """A request's head, with the client's `certificate`."""


def answer(status, body=b"{}", extra=""):
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n{extra}\r\n".encode() + body


@pytest.fixture
async def serve_access(tmp_path):
    """`reply` gets each request's head, and returns the bytes to send, a future of them, or None to hang up."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(reply, user=None, prefix="", host="127.0.0.1", tls=None, cluster=None):
            heads, connections = [], []

            async def talk(reader, writer):
                connections.append(asyncio.current_task())
                with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
                    while True:
                        heads.append(Head((await reader.readuntil(b"\r\n\r\n")).decode()))
                        heads[-1].certificate = writer.get_extra_info("peercert")
                        if (sent := reply(heads[-1])) is None:
                            return
                        writer.write(sent if isinstance(sent, bytes) else await sent)

            server = await stack.enter_async_context(await asyncio.start_server(talk, "127.0.0.1", 0, ssl=tls))
            address = f"http{'s' if tls else ''}://{host}:{server.sockets[0].getsockname()[1]}{prefix}"
            config = {
                "current-context": "c",
                "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "home"}}],
                "clusters": [{"name": "c", "cluster": {"server": address, **(cluster or {})}}],
                "users": [{"name": "u", "user": user or {}}],
            }
            (tmp_path / "config").write_text(json.dumps(config))
            access = Access(str(tmp_path / "config"), "node")
            stack.push_async_callback(lambda: asyncio.gather(*connections))
            stack.push_async_callback(access.aclose)
            assert access.namespace == "home"
            return access, heads, connections

        yield start


@pytest.fixture
def serve(serve_access):
    async def start(*arguments, **options):
        access, heads, connections = await serve_access(*arguments, **options)
        return await access.client(), heads, connections

    return start
