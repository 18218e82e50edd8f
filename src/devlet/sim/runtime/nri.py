"""The simulated runtime's NRI server, which tells plugins when pod sandboxes start and stop.

NRI is the runtime's plugin interface, and the agent uses it to attach devices to a pod's network namespace. As in
containerd (pkg/adaptation in containerd/nri), events go out one at a time and are not queued for an absent plugin. A
plugin that answers too slowly is disconnected, and the pod starts without it.

NRI runs ttrpc, a small RPC protocol, on two channels that share one socket. This module has its own framing and its
own message definitions, so that it checks the agent's end and does not mirror its mistakes.
"""

import asyncio
import itertools
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from devlet.agent.options import NRI_SOCKET
from devlet.kubelet import sockets
from devlet.platform.tasks import close_server
from devlet.sim.machine import Machine
from devlet.sim.objects import PodSandbox
from devlet.sim.proto import containerd_pb2 as wire
from devlet.sim.waiting import Tasks

SERVICES = "nri.pkg.api.v1alpha1"
# The IDs of the two channels, and ttrpc's two types of unary message.
_CALLS_TO_PLUGIN, _CALLS_TO_RUNTIME = 1, 2
_REQUEST, _RESPONSE = 1, 2
# The Go side cannot read a frame that is larger than its buffer.
_READ_BUFFER = 4096
_EVENTS = {"RunPodSandbox": 1, "StopPodSandbox": 2, "RemovePodSandbox": 3, "CreateContainer": 4}
_CONTAINER_CREATED, _CONTAINER_RUNNING = 1, 3
_UNKNOWN, _UNIMPLEMENTED = 2, 12
# Few enough that a test with three pods makes Synchronize come in several messages.
_SANDBOXES_PER_MESSAGE = 2
# A frame starts with its channel and size. A ttrpc message starts with its size, stream, type and flags.
_FRAME_HEADER, _MESSAGE_HEADER = struct.Struct(">II"), struct.Struct(">IIBx")

Serve = Callable[[wire.Request], str | None]
"""Handles one call from a plugin, and returns an error text or None."""


class PluginError(Exception):
    """The plugin answered a call with an error. `code` is a gRPC status code."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


class TtrpcConnection:
    """The runtime's end of one plugin's connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._streams = itertools.count(1, 2)
        self._pending_calls: dict[int, asyncio.Future[wire.Response | None]] = {}

    def close(self) -> None:
        self._writer.transport.abort()
        for answer in self._pending_calls.values():
            if not answer.done():
                answer.set_result(None)

    def _send(self, channel: int, stream: int, kind: int, data: bytes) -> None:
        """Send the header and the data in separate frames. Go's buffering can do so, and a plugin must cope."""
        for part in (_MESSAGE_HEADER.pack(len(data), stream, kind), data):
            if part and not self._writer.is_closing():
                self._writer.write(_FRAME_HEADER.pack(channel, len(part)) + part)

    async def call(self, method: str, payload: bytes) -> bytes:
        """Call the plugin. Raises PluginError if it answers with an error, and ConnectionError if it has gone."""
        if self._writer.is_closing():
            raise ConnectionError
        stream = next(self._streams)
        self._pending_calls[stream] = asyncio.get_running_loop().create_future()
        request = wire.Request(service=f"{SERVICES}.Plugin", method=method, payload=payload)
        self._send(_CALLS_TO_PLUGIN, stream, _REQUEST, request.SerializeToString())
        try:
            response = await self._pending_calls[stream]
        finally:
            del self._pending_calls[stream]
        if response is None:
            raise ConnectionError
        if response.status.code:
            raise PluginError(response.status.code, response.status.message)
        return response.payload

    async def read(self, serve: Serve) -> None:
        """Read until the plugin hangs up."""
        pending = {_CALLS_TO_PLUGIN: b"", _CALLS_TO_RUNTIME: b""}
        try:
            while True:
                channel, size = _FRAME_HEADER.unpack(await self._reader.readexactly(_FRAME_HEADER.size))
                assert size <= _READ_BUFFER, f"a frame of {size} bytes does not fit the runtime's buffer"
                data = pending[channel] + await self._reader.readexactly(size)
                while len(data) >= (end := _MESSAGE_HEADER.size + int.from_bytes(data[:4], "big")):
                    _, stream, kind = _MESSAGE_HEADER.unpack_from(data)
                    self._handle_message(channel, stream, kind, data[_MESSAGE_HEADER.size : end], serve)
                    data = data[end:]
                pending[channel] = data
        except (asyncio.IncompleteReadError, ConnectionError):
            return
        finally:
            self.close()

    def _handle_message(self, channel: int, stream: int, kind: int, body: bytes, serve: Serve) -> None:
        assert stream % 2 and kind == (_RESPONSE if channel == _CALLS_TO_PLUGIN else _REQUEST), "not a unary message"
        if channel == _CALLS_TO_RUNTIME:
            refusal = serve(wire.Request.FromString(body))
            status = wire.Status(code=_UNKNOWN, message=refusal) if refusal else None
            self._send(channel, stream, _RESPONSE, wire.Response(status=status).SerializeToString())
        elif (answer := self._pending_calls.get(stream)) and not answer.done():
            answer.set_result(wire.Response.FromString(body))


@dataclass(eq=False)
class _Plugin:
    connection: TtrpcConnection
    name: str = ""
    index: str = ""
    events: int = 0
    """The events that it subscribed to. Event number n is bit n - 1."""


def _describe_sandbox(sandbox: PodSandbox, namespaces: bool = True) -> wire.Sandbox:
    linux = wire.Linux(cgroup_parent="/kubepods", namespaces=[wire.Namespace(type="ipc")] if namespaces else [])
    if namespaces and sandbox.netns:
        linux.namespaces.add(type="network", path=sandbox.netns)
    pod = sandbox.pod
    return wire.Sandbox(
        id=sandbox.id, name=pod.name, uid=pod.uid, namespace=pod.namespace, runtime_handler="runc", linux=linux
    )


def _describe_containers(sandbox: PodSandbox) -> list[wire.Container]:
    states = dict.fromkeys(sandbox.pod.pids, _CONTAINER_RUNNING)
    states |= dict.fromkeys(sandbox.pod.held, _CONTAINER_CREATED)
    listed = states.items() if sandbox.running else ()
    return [
        wire.Container(id=f"{sandbox.id}-{name}", sandbox_id=sandbox.id, name=name, state=state)
        for name, state in listed
    ]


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
        if server := self._server:
            self._server = None
            self.hang_up()
            await close_server(server.close, server.sockets)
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

    def _register(self, plugin: _Plugin, request: wire.Request) -> str | None:
        if (method := f"{request.service}.{request.method}") != f"{SERVICES}.Runtime.RegisterPlugin":
            return f"unknown method {method}"
        registration = wire.Registration.FromString(request.payload)
        plugin.name, plugin.index = registration.name, registration.index
        if not re.fullmatch(r"\d\d-[A-Za-z0-9._+-]+", f"{plugin.index}-{plugin.name}"):
            return "invalid plugin name or index"
        self._tasks.start(self._configure(plugin))
        return None

    async def _configure(self, plugin: _Plugin) -> None:
        limit = round(self.request_seconds * 1000)
        request = wire.Configure(runtime_name="containerd", registration_timeout=5000, request_timeout=limit)
        try:
            answer = await plugin.connection.call("Configure", request.SerializeToString())
            plugin.events = wire.Configured.FromString(answer).events or -1  # an empty mask subscribes to every event
            async with self._event_lock, asyncio.timeout(self.request_seconds):
                await self._synchronize(plugin.connection)
                self._plugins = sorted([*self._plugins, plugin], key=lambda each: each.index)
        except (TimeoutError, ConnectionError, PluginError):
            self._drop(plugin)

    async def _synchronize(self, connection: TtrpcConnection) -> None:
        """List every sandbox for a new plugin. A stopped one looks like the others, and has its old namespace path."""
        pods = [_describe_sandbox(sandbox) for sandbox in self._sandboxes()]
        containers = [each for sandbox in self._sandboxes() for each in _describe_containers(sandbox)]
        while True:
            batch, pods = pods[:_SANDBOXES_PER_MESSAGE], pods[_SANDBOXES_PER_MESSAGE:]
            # All containers go in the first message, as NRI need not send them together with their sandboxes.
            listed, containers = wire.Synchronize(pods=batch, containers=containers, more=bool(pods)), []
            answer = wire.Synchronized.FromString(await connection.call("Synchronize", listed.SerializeToString()))
            assert answer.more == bool(pods) and not answer.updates, "Synchronize must echo `more`, and update nothing"
            if not pods:
                return

    async def tell(self, event: str, sandbox: PodSandbox) -> str | None:
        """Send an event, named as its RPC is, to each plugin that subscribed. Returns the first plugin's error."""
        if not self._plugins and not self._event_lock.locked():
            return None
        pod = _describe_sandbox(sandbox, self.namespaces_at_stop or event in ("RunPodSandbox", "CreateContainer"))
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

    async def _deliver(self, connection: TtrpcConnection, event: str, pod: wire.Sandbox) -> None:
        """Use the event's own RPC where the runtime would, and fall back to StateChange if the plugin lacks it."""
        if self.own_calls or event == "CreateContainer":
            try:
                await connection.call(event, wire.Event(pod=pod).SerializeToString())
                return
            except PluginError as error:
                if error.code != _UNIMPLEMENTED or event == "CreateContainer":
                    raise
        await connection.call("StateChange", wire.StateChange(event=_EVENTS[event], pod=pod).SerializeToString())
