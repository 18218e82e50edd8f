"""The simulated runtime's NRI server, which tells plugins when pod sandboxes start and stop.

NRI is the runtime's plugin interface, and the agent uses it to attach devices to a pod's network namespace. As in
containerd (pkg/adaptation in containerd/nri), events go out one at a time and are not queued for an absent plugin. A
plugin that answers too slowly is disconnected, and the pod starts without it.

NRI runs ttrpc, a small RPC protocol, on two channels that share one socket. This module has its own framing and its
own protobuf codec, with field numbers written out, so that it checks the agent's end and does not mirror its mistakes.
"""

import asyncio
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from devlet.agent.options import NRI_SOCKET
from devlet.kubelet import sockets
from devlet.sim.machine import Machine
from devlet.sim.objects import PodSandbox
from devlet.sim.waiting import Tasks

SERVICES = "nri.pkg.api.v1alpha1"
# The IDs of the two channels, and ttrpc's two types of unary message.
_CALLS_TO_PLUGIN, _CALLS_TO_RUNTIME = 1, 2
_REQUEST, _RESPONSE = 1, 2
# The Go side cannot read a frame that is larger than its buffer.
_READ_BUFFER = 4096
_EVENTS = {"RunPodSandbox": 1, "StopPodSandbox": 2, "RemovePodSandbox": 3, "CreateContainer": 4}
_CONTAINER_CREATED, _CONTAINER_RUNNING = 1, 3
_UNIMPLEMENTED = 12
# Few enough that a test with three pods makes Synchronize come in several messages.
_SANDBOXES_PER_MESSAGE = 2

Fields = defaultdict[int, list[Any]]
"""A decoded protobuf message: the values of each field, by field number."""


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def message(*fields: tuple[int, int | str | bytes]) -> bytes:
    """Encode a protobuf message from pairs of a field number and a value."""
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += _varint(number << 3) + _varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            encoded += _varint(number << 3 | 2) + _varint(len(data)) + data
    return encoded


def fields_of(data: bytes) -> Fields:
    """Decode a protobuf message that has only varint and length-delimited fields."""
    rest = iter(data)

    def varint(byte: int) -> int:
        return byte if byte < 128 else byte & 127 | varint(next(rest)) << 7

    fields: Fields = defaultdict(list)
    for first in rest:
        key, value = varint(first), varint(next(rest))
        fields[key >> 3].append(bytes(itertools.islice(rest, value)) if key & 7 == 2 else value)
    return fields


class PluginError(Exception):
    """The plugin answered a call with an error. `code` is a gRPC status code."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


def _uint32(value: int) -> bytes:
    return value.to_bytes(4, "big")


class TtrpcConnection:
    """The runtime's end of one plugin's connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._streams = itertools.count(1, 2)
        self._pending_calls: dict[int, asyncio.Future[Fields | None]] = {}

    def close(self) -> None:
        self._writer.transport.abort()
        for answer in self._pending_calls.values():
            if not answer.done():
                answer.set_result(None)

    def _send(self, channel: int, stream: int, kind: int, data: bytes) -> None:
        """Send the header and the data in separate frames. Go's buffering can do so, and a plugin must cope."""
        for part in (_uint32(len(data)) + _uint32(stream) + bytes([kind, 0]), data):
            if part and not self._writer.is_closing():
                self._writer.write(_uint32(channel) + _uint32(len(part)) + part)

    async def call(self, method: str, payload: bytes) -> Fields:
        """Call the plugin. Raises PluginError if it answers with an error, and ConnectionError if it has gone."""
        if self._writer.is_closing():
            raise ConnectionError
        stream = next(self._streams)
        self._pending_calls[stream] = asyncio.get_running_loop().create_future()
        self._send(_CALLS_TO_PLUGIN, stream, _REQUEST, message((1, f"{SERVICES}.Plugin"), (2, method), (3, payload)))
        try:
            response = await self._pending_calls[stream]
        finally:
            del self._pending_calls[stream]
        if response is None:
            raise ConnectionError
        status = fields_of(b"".join(response[1]))
        if any(status[1]):
            raise PluginError(status[1][0], b"".join(status[2]).decode())
        return fields_of(b"".join(response[2]))

    async def read(self, serve: Callable[[str, Fields], str | None]) -> None:
        """Read until the plugin hangs up. `serve` handles each of its calls, and returns an error text or None."""
        pending = {_CALLS_TO_PLUGIN: b"", _CALLS_TO_RUNTIME: b""}
        try:
            while True:
                header = await self._reader.readexactly(8)
                channel, size = int.from_bytes(header[:4], "big"), int.from_bytes(header[4:], "big")
                assert size <= _READ_BUFFER, f"a frame of {size} bytes does not fit the runtime's buffer"
                data = pending[channel] + await self._reader.readexactly(size)
                while len(data) >= (end := 10 + int.from_bytes(data[:4], "big")):
                    self._handle_message(
                        channel, int.from_bytes(data[4:8], "big"), data[8], fields_of(data[10:end]), serve
                    )
                    data = data[end:]
                pending[channel] = data
        except (asyncio.IncompleteReadError, ConnectionError):
            return
        finally:
            self.close()

    def _handle_message(
        self, channel: int, stream: int, kind: int, body: Fields, serve: Callable[[str, Fields], str | None]
    ) -> None:
        assert stream % 2 and kind == (_RESPONSE if channel == _CALLS_TO_PLUGIN else _REQUEST), "not a unary message"
        if channel == _CALLS_TO_RUNTIME:
            refusal = serve(b".".join([*body[1], *body[2]]).decode(), fields_of(b"".join(body[3])))
            self._send(channel, stream, _RESPONSE, message((1, message((1, 2), (2, refusal)))) if refusal else b"")
        elif (answer := self._pending_calls.get(stream)) and not answer.done():
            answer.set_result(body)


@dataclass(eq=False)
class _Plugin:
    connection: TtrpcConnection
    name: str = ""
    index: str = ""
    events: int = 0
    """The events that it subscribed to. Event number n is bit n - 1."""


def _encode_sandbox(sandbox: PodSandbox, namespaces: bool = True) -> bytes:
    spaces = [message((1, "ipc"))] if namespaces else []
    if namespaces and sandbox.netns:
        spaces.append(message((1, "network"), (2, sandbox.netns)))
    linux = message((3, "/kubepods"), *((5, space) for space in spaces))
    pod = sandbox.pod
    return message((1, sandbox.id), (2, pod.name), (3, pod.uid), (4, pod.namespace), (7, "runc"), (8, linux))


def _encode_containers(sandbox: PodSandbox) -> list[bytes]:
    states = dict.fromkeys(sandbox.pod.pids, _CONTAINER_RUNNING)
    states |= dict.fromkeys(sandbox.pod.held, _CONTAINER_CREATED)
    listed = states.items() if sandbox.running else ()
    return [message((1, f"{sandbox.id}-{name}"), (2, sandbox.id), (3, name), (4, state)) for name, state in listed]


class Nri:
    def __init__(self, machine: Machine, sandboxes: Callable[[], Sequence[PodSandbox]]) -> None:
        self.request_seconds: float = 2
        """A plugin that takes longer to answer is disconnected. Plugins are told this limit when they connect."""
        self.own_calls = False
        """If true, each event is sent as its own RPC, as from NRI 0.12. Otherwise it is sent as StateChange."""
        self.namespaces_at_stop = True
        """If false, the stop and remove events carry no namespaces, as with containerd before 2.1."""
        self.connections = 0
        self.dropped: list[str] = []
        """The events that a plugin did not answer in time."""
        self._machine, self._sandboxes = machine, sandboxes
        self._plugins: list[_Plugin] = []
        self._open_connections: set[TtrpcConnection] = set()
        self._server: asyncio.Server | None = None
        self._event_lock, self._tasks = asyncio.Lock(), Tasks()

    @property
    def running(self) -> bool:
        return self._server is not None

    @property
    def plugins(self) -> list[str]:
        """The names of the plugins that are synchronized and get events."""
        return [plugin.name for plugin in self._plugins]

    async def start(self) -> None:
        if self.running:
            raise ValueError("NRI is running already")
        self._machine.folder(NRI_SOCKET.rpartition("/")[0])
        listener = sockets.listen(self._machine.path(NRI_SOCKET))
        self._server = await asyncio.start_unix_server(self._accept, sock=listener)

    async def stop(self) -> None:
        """Stop serving NRI. Pods still start and stop, but no plugin hears of it."""
        if self._server:
            self._server.close()
            self._server = None
            self.hang_up()
            await self._tasks.stop()

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    def hang_up(self) -> None:
        for connection in self._open_connections:
            connection.close()
        self._open_connections.clear()
        self._plugins.clear()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = TtrpcConnection(reader, writer)
        if not self.running:
            connection.close()
            return
        self.connections += 1
        self._open_connections.add(connection)
        self._tasks.start(self._serve(_Plugin(connection)))

    async def _serve(self, plugin: _Plugin) -> None:
        try:
            await plugin.connection.read(partial(self._register, plugin))
        finally:
            self._drop(plugin)

    def _drop(self, plugin: _Plugin) -> None:
        plugin.connection.close()
        self._open_connections.discard(plugin.connection)
        self._plugins = [other for other in self._plugins if other is not plugin]

    def _register(self, plugin: _Plugin, method: str, request: Fields) -> str | None:
        if method != f"{SERVICES}.Runtime.RegisterPlugin":
            return f"unknown method {method}"
        plugin.name, plugin.index = (b"".join(request[number]).decode() for number in (1, 2))
        if not re.fullmatch(r"\d\d-[A-Za-z0-9._+-]+", f"{plugin.index}-{plugin.name}"):
            return "invalid plugin name or index"
        self._tasks.start(self._configure(plugin))
        return None

    async def _configure(self, plugin: _Plugin) -> None:
        limit = round(self.request_seconds * 1000)
        try:
            answer = await plugin.connection.call("Configure", message((2, "containerd"), (4, 5000), (5, limit)))
            plugin.events = sum(answer[2]) or -1  # an empty mask subscribes to every event
            async with self._event_lock, asyncio.timeout(self.request_seconds):
                await self._synchronize(plugin.connection)
                self._plugins = sorted([*self._plugins, plugin], key=lambda each: each.index)
        except (TimeoutError, ConnectionError, PluginError):
            self._drop(plugin)

    async def _synchronize(self, connection: TtrpcConnection) -> None:
        """List every sandbox for a new plugin. A stopped one looks like the others, and has its old namespace path."""
        pods = [_encode_sandbox(sandbox) for sandbox in self._sandboxes()]
        containers = [each for sandbox in self._sandboxes() for each in _encode_containers(sandbox)]
        while True:
            batch, pods = pods[:_SANDBOXES_PER_MESSAGE], pods[_SANDBOXES_PER_MESSAGE:]
            # All containers go in the first message, as NRI need not send them together with their sandboxes.
            listed = message(*((1, pod) for pod in batch), *((2, each) for each in containers), (3, bool(pods)))
            answer, containers = await connection.call("Synchronize", listed), []
            assert any(answer[2]) == bool(pods) and not answer[1], "Synchronize must echo `more`, and update nothing"
            if not pods:
                return

    async def tell(self, event: str, sandbox: PodSandbox) -> str | None:
        """Send an event, named as its RPC is, to each plugin that subscribed. Returns the first plugin's error."""
        if not self._plugins and not self._event_lock.locked():
            return None
        pod = _encode_sandbox(sandbox, self.namespaces_at_stop or event in ("RunPodSandbox", "CreateContainer"))
        async with self._event_lock:
            for plugin in [plugin for plugin in self._plugins if plugin.events >> (_EVENTS[event] - 1) & 1]:
                try:
                    async with asyncio.timeout(self.request_seconds):
                        await self._deliver(plugin.connection, event, pod)
                except PluginError as error:
                    return str(error)
                except TimeoutError:
                    self.dropped.append(event)
                    self._drop(plugin)
                except ConnectionError:
                    self._drop(plugin)
        return None

    async def _deliver(self, connection: TtrpcConnection, event: str, pod: bytes) -> None:
        """Use the event's own RPC where the runtime would, and fall back to StateChange if the plugin lacks it."""
        if self.own_calls or event == "CreateContainer":
            try:
                await connection.call(event, message((1, pod)))
                return
            except PluginError as error:
                if error.code != _UNIMPLEMENTED or event == "CreateContainer":
                    raise
        await connection.call("StateChange", message((1, _EVENTS[event]), (2, pod)))
