"""The runtime's end of one NRI connection. It shares no code with the agent's end, so that each checks the other."""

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
_CALLS_TO_PLUGIN, _CALLS_TO_RUNTIME = 1, 2
_READ_BUFFER = 4096

Fields = defaultdict[int, list[Any]]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def message(*fields: tuple[int, int | str | bytes]) -> bytes:
    """Protobuf, from field numbers and values."""
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += _varint(number << 3) + _varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            encoded += _varint(number << 3 | 2) + _varint(len(data)) + data
    return encoded


def fields_of(data: bytes) -> Fields:
    rest = iter(data)

    def varint(byte: int) -> int:
        return byte if byte < 128 else byte & 127 | varint(next(rest)) << 7

    fields: Fields = defaultdict(list)
    for first in rest:
        key, value = varint(first), varint(next(rest))
        fields[key >> 3].append(bytes(itertools.islice(rest, value)) if key & 7 == 2 else value)
    return fields


class PluginError(Exception):
    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


def _number(value: int) -> bytes:
    return value.to_bytes(4, "big")


class TtrpcConnection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._streams = itertools.count(1, 2)
        self._awaited: dict[int, asyncio.Future[Fields | None]] = {}

    def close(self) -> None:
        self._writer.transport.abort()
        for answer in self._awaited.values():
            if not answer.done():
                answer.set_result(None)

    def _send(self, channel: int, stream: int, kind: int, data: bytes) -> None:
        """The header goes in a frame of its own, as Go's buffering may have it."""
        for part in (_number(len(data)) + _number(stream) + bytes([kind, 0]), data):
            if part and not self._writer.is_closing():
                self._writer.write(_number(channel) + _number(len(part)) + part)

    async def call(self, method: str, payload: bytes) -> Fields:
        """Raises `PluginError` for an answer that is one, and `ConnectionError` if the plugin has gone."""
        if self._writer.is_closing():
            raise ConnectionError
        stream = next(self._streams)
        self._awaited[stream] = asyncio.get_running_loop().create_future()
        self._send(_CALLS_TO_PLUGIN, stream, 1, message((1, f"{SERVICES}.Plugin"), (2, method), (3, payload)))
        try:
            response = await self._awaited[stream]
        finally:
            del self._awaited[stream]
        if response is None:
            raise ConnectionError
        status = fields_of(b"".join(response[1]))
        if any(status[1]):
            raise PluginError(status[1][0], b"".join(status[2]).decode())
        return fields_of(b"".join(response[2]))

    async def read(self, serve: Callable[[str, Fields], str | None]) -> None:
        """Until the plugin hangs up. `serve` takes each of its calls, and returns the reason if it refuses one."""
        pending = {_CALLS_TO_PLUGIN: b"", _CALLS_TO_RUNTIME: b""}
        try:
            while True:
                header = await self._reader.readexactly(8)
                channel, size = int.from_bytes(header[:4], "big"), int.from_bytes(header[4:], "big")
                assert size <= _READ_BUFFER, f"a frame of {size} bytes does not fit the runtime's buffer"
                data = pending[channel] + await self._reader.readexactly(size)
                while len(data) >= (end := 10 + int.from_bytes(data[:4], "big")):
                    self._take(channel, int.from_bytes(data[4:8], "big"), data[8], fields_of(data[10:end]), serve)
                    data = data[end:]
                pending[channel] = data
        except (asyncio.IncompleteReadError, ConnectionError):
            return
        finally:
            self.close()

    def _take(
        self, channel: int, stream: int, kind: int, body: Fields, serve: Callable[[str, Fields], str | None]
    ) -> None:
        assert stream % 2 and kind == (2 if channel == _CALLS_TO_PLUGIN else 1), "not a unary call or its answer"
        if channel == _CALLS_TO_RUNTIME:
            refusal = serve(b".".join([*body[1], *body[2]]).decode(), fields_of(b"".join(body[3])))
            self._send(channel, stream, 2, message((1, message((1, 2), (2, refusal)))) if refusal else b"")
        elif (answer := self._awaited.get(stream)) and not answer.done():
            answer.set_result(body)


# MERGED: NRI as containerd serves it: one call at a time, no queue for a plugin that is away, and no long wait for any.

_EVENTS = {"RunPodSandbox": 1, "StopPodSandbox": 2, "RemovePodSandbox": 3, "CreateContainer": 4}
_CREATED, _RUNNING = 1, 3
_UNIMPLEMENTED = 12


@dataclass(eq=False)
class _Plugin:
    link: TtrpcConnection
    name: str = ""
    index: str = ""
    events: int = 0


def _pod(sandbox: PodSandbox, namespaces: bool = True) -> bytes:
    spaces = [message((1, "ipc"))] if namespaces else []
    if namespaces and sandbox.netns:
        spaces.append(message((1, "network"), (2, sandbox.netns)))
    linux = message((3, "/kubepods"), *((5, space) for space in spaces))
    pod = sandbox.pod
    return message((1, sandbox.id), (2, pod.name), (3, pod.uid), (4, pod.namespace), (7, "runc"), (8, linux))


def _containers(sandbox: PodSandbox) -> list[bytes]:
    pod = sandbox.pod
    states = {**dict.fromkeys(pod.pids, _RUNNING), **dict.fromkeys(pod.held, _CREATED)} if sandbox.running else {}
    return [message((1, f"{sandbox.id}-{name}"), (2, sandbox.id), (3, name), (4, is_)) for name, is_ in states.items()]


class Nri:
    def __init__(self, machine: Machine, sandboxes: Callable[[], Sequence[PodSandbox]]) -> None:
        self.request_seconds: float = 2
        """A plugin that takes longer is dropped. Plugins are told this when they connect."""
        self.own_calls = False
        """Whether each event has a call of its own, as from NRI 0.12, and is not a StateChange."""
        self.namespaces_at_stop = True
        """containerd before 2.1 leaves them out."""
        self.chunk = 2
        """How many sandboxes each Synchronize lists."""
        self.connections = 0
        self.dropped: list[str] = []
        """The calls that ran out of time."""
        self._machine, self._sandboxes = machine, sandboxes
        self._plugins: list[_Plugin] = []
        self._links: set[TtrpcConnection] = set()
        self._server: asyncio.Server | None = None
        self._turn, self._tasks = asyncio.Lock(), Tasks()

    @property
    def running(self) -> bool:
        return self._server is not None

    @property
    def plugins(self) -> list[str]:
        """The names of those that get events."""
        return [plugin.name for plugin in self._plugins]

    async def start(self) -> None:
        if self.running:
            raise ValueError("NRI is running already")
        self._machine.folder(NRI_SOCKET.rpartition("/")[0])
        listener = sockets.listen(self._machine.path(NRI_SOCKET))
        self._server = await asyncio.start_unix_server(self._accept, sock=listener)

    async def stop(self) -> None:
        """Pods go on starting and stopping, unseen by any plugin."""
        if self._server:
            self._server.close()
            self._server = None
            self.hang_up()
            await self._tasks.stop()

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    def hang_up(self) -> None:
        for link in self._links:
            link.close()
        self._links.clear()
        self._plugins.clear()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = TtrpcConnection(reader, writer)
        if not self.running:
            link.close()
            return
        self.connections += 1
        self._links.add(link)
        self._tasks.start(self._serve(_Plugin(link)))

    async def _serve(self, plugin: _Plugin) -> None:
        try:
            await plugin.link.read(partial(self._register, plugin))
        finally:
            self._drop(plugin)

    def _drop(self, plugin: _Plugin) -> None:
        plugin.link.close()
        self._links.discard(plugin.link)
        self._plugins = [other for other in self._plugins if other is not plugin]

    def _register(self, plugin: _Plugin, method: str, request: Fields) -> str | None:
        if method != f"{SERVICES}.Runtime.RegisterPlugin":
            return f"unknown method {method}"
        plugin.name, plugin.index = (b"".join(request[number]).decode() for number in (1, 2))
        if not re.fullmatch(r"\d\d-[A-Za-z0-9._+-]+", f"{plugin.index}-{plugin.name}"):
            return "invalid plugin name or index"
        self._tasks.start(self._welcome(plugin))
        return None

    async def _welcome(self, plugin: _Plugin) -> None:
        limit = round(self.request_seconds * 1000)
        try:
            answer = await plugin.link.call("Configure", message((2, "containerd"), (4, 5000), (5, limit)))
            plugin.events = sum(answer[2]) or -1
            async with self._turn, asyncio.timeout(self.request_seconds):
                await self._synchronize(plugin.link)
                self._plugins = sorted([*self._plugins, plugin], key=lambda each: each.index)
        except (TimeoutError, ConnectionError, PluginError):
            self._drop(plugin)

    async def _synchronize(self, link: TtrpcConnection) -> None:
        """Stopped sandboxes are listed like the others, with the path that their namespace had."""
        sandboxes = self._sandboxes()
        pods, containers = list(map(_pod, sandboxes)), [each for box in sandboxes for each in _containers(box)]
        while True:
            now, pods = pods[: self.chunk], pods[self.chunk :]
            # Containers need not come in the same chunk as their sandbox.
            listed = message(*((1, pod) for pod in now), *((2, each) for each in containers), (3, bool(pods)))
            answer, containers = await link.call("Synchronize", listed), []
            assert any(answer[2]) == bool(pods) and not answer[1], "Synchronize must echo `more`, and update nothing"
            if not pods:
                return

    async def tell(self, event: str, sandbox: PodSandbox) -> str | None:
        """Send an event, by the name of its call, to each plugin. Returns the first error."""
        if not self._plugins and not self._turn.locked():
            return None
        pod = _pod(sandbox, self.namespaces_at_stop or event in ("RunPodSandbox", "CreateContainer"))
        async with self._turn:
            for plugin in [plugin for plugin in self._plugins if plugin.events >> (_EVENTS[event] - 1) & 1]:
                try:
                    async with asyncio.timeout(self.request_seconds):
                        await self._deliver(plugin.link, event, pod)
                except PluginError as error:
                    return str(error)
                except TimeoutError:
                    self.dropped.append(event)
                    self._drop(plugin)
                except ConnectionError:
                    self._drop(plugin)
        return None

    async def _deliver(self, link: TtrpcConnection, event: str, pod: bytes) -> None:
        if self.own_calls or event == "CreateContainer":
            try:
                await link.call(event, message((1, pod)))
                return
            except PluginError as error:
                if error.code != _UNIMPLEMENTED or event == "CreateContainer":
                    raise
        await link.call("StateChange", message((1, _EVENTS[event]), (2, pod)))
