"""The `tcp` fabric of a ComputeDomain: each node's daemon keeps a TCP connection to every other.

No data crosses the connections. They show that the nodes can reach each other, and a daemon is ready while it reaches
all of its peers. Any pod can connect, and pod addresses are reused, so both ends prove that they have the domain's key:

1. The listener sends a nonce.
2. The dialer sends its own nonce, and an HMAC of both.
3. If that is right, the listener sends its own HMAC. The connection then stays open and idle.
"""

import asyncio
import contextlib
import hmac
import logging
import secrets
import socket
from collections.abc import Callable, Sequence

from devlet.drivers.computedomain.loops import keep_one_task_each
from devlet.drivers.computedomain.names import Object, first_few
from devlet.platform.tasks import Backoff, close_server

log = logging.getLogger(__name__)

_NONCE_BYTES = _PROOF_BYTES = 32
_HANDSHAKE_SECONDS = 3
_FIRST_RETRY_SECONDS, _SLOWEST_RETRY_SECONDS = 0.1, 3
# The most connections that may be in their handshake at once, so that other pods cannot use up the file descriptors.
_HANDSHAKES_LIMIT = 512
_KEEPALIVE = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 3}


async def _until_closed(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    connection = writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    await reader.read(1)


class TcpMesh:
    def __init__(
        self, *, key: bytes, uid: str, node: str, address: str, port: int, changed: Callable[[], None]
    ) -> None:
        """`uid` is the domain's. `changed` is called whenever `waiting_for` may have a new answer."""
        self._key = key
        self._uid = uid
        self._node = node
        self._address = address
        self._port = port
        self._changed = changed
        self._peers: set[tuple[str, str]] = set()
        self._connected: set[tuple[str, str]] = set()
        self._wake = asyncio.Event()
        self._handshakes = 0
        self._is_listening = False

    def update_nodes(self, nodes: Sequence[Object], expected: int, changed: bool) -> None:
        self._peers = {(n["name"], n["ipAddress"]) for n in nodes if n.get("ipAddress") and n["name"] != self._node}
        self._wake.set()

    def waiting_for(self) -> str | None:
        if missing := sorted(name for name, _ in self._peers - self._connected):
            return f"its daemon on this node cannot reach {first_few(missing)}"
        return None if self._is_listening else "its daemon on this node is starting"

    def _proof(self, role: str, listener: str, nonces: bytes) -> bytes:
        """The HMAC covers the listener's node name, so a node at a reused address is not mistaken for another."""
        return hmac.digest(self._key, f"{role} {self._uid} {listener} ".encode() + nonces, "sha256")

    async def _handle_incoming(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._handshakes += 1
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            try:
                async with asyncio.timeout(_HANDSHAKE_SECONDS if self._handshakes <= _HANDSHAKES_LIMIT else 0):
                    writer.write(ours := secrets.token_bytes(_NONCE_BYTES))
                    nonces = ours + await reader.readexactly(_NONCE_BYTES)
                    proof = await reader.readexactly(_PROOF_BYTES)
            finally:
                self._handshakes -= 1
            if hmac.compare_digest(proof, self._proof("dialer", self._node, nonces)):
                writer.write(self._proof("listener", self._node, nonces))
                await _until_closed(reader, writer)

    async def _dial(self, name: str, address: str) -> bool:
        """Connect to a peer and wait until the connection ends. False if the other end failed the handshake."""
        async with contextlib.AsyncExitStack() as stack:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                reader, writer = await asyncio.open_connection(address, self._port)
                stack.callback(writer.close)
                ours = secrets.token_bytes(_NONCE_BYTES)
                nonces = await reader.readexactly(_NONCE_BYTES) + ours
                writer.write(ours + self._proof("dialer", name, nonces))
                proof = await reader.readexactly(_PROOF_BYTES)
                if not hmac.compare_digest(proof, self._proof("listener", name, nonces)):
                    return False
            stack.callback(self._changed)
            stack.callback(self._connected.discard, (name, address))
            self._connected.add((name, address))
            self._changed()
            await _until_closed(reader, writer)
            log.info("lost the connection to %s", name)
        return True

    async def _keep_dialing(self, name: str, address: str) -> None:
        backoff = Backoff(_FIRST_RETRY_SECONDS, _SLOWEST_RETRY_SECONDS)
        while True:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                if await self._dial(name, address):
                    backoff.reset()
            await asyncio.sleep(backoff.next())

    async def run(self) -> None:
        dialers: dict[tuple[str, str], asyncio.Task[None]] = {}
        is_stopping = False
        async with asyncio.TaskGroup() as tasks:

            def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
                if not is_stopping:
                    tasks.create_task(self._handle_incoming(reader, writer)).add_done_callback(lambda _: writer.close())
                else:
                    writer.close()

            server = await asyncio.start_server(accept, self._address, self._port, backlog=1024, start_serving=False)
            try:
                await server.start_serving()
                self._is_listening = True
                self._changed()
                while True:
                    await self._wake.wait()
                    self._wake.clear()
                    keep_one_task_each(self._peers, dialers, tasks, lambda peer: self._keep_dialing(*peer))
            finally:
                is_stopping = True
                await close_server(server.close, server.sockets)
