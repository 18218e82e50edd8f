"""NRI as containerd serves it: one call at a time, no queue for a plugin that is away, and no long wait for any."""

import asyncio
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from devlet.agent.options import NRI_SOCKET
from devlet.kubelet import sockets
from devlet.sim.machine import Machine
from devlet.sim.pods import PodSandbox
from devlet.sim.ttrpc import SERVICES, Fields, Link, PluginError, message
from devlet.sim.waiting import Tasks

_EVENTS = {"RunPodSandbox": 1, "StopPodSandbox": 2, "RemovePodSandbox": 3, "CreateContainer": 4}
_CREATED, _RUNNING = 1, 3
_UNIMPLEMENTED = 12


@dataclass(eq=False)
class _Plugin:
    link: Link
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
        self._links: set[Link] = set()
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
        link = Link(reader, writer)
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

    async def _synchronize(self, link: Link) -> None:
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

    async def _deliver(self, link: Link, event: str, pod: bytes) -> None:
        if self.own_calls or event == "CreateContainer":
            try:
                await link.call(event, message((1, pod)))
                return
            except PluginError as error:
                if error.code != _UNIMPLEMENTED or event == "CreateContainer":
                    raise
        await link.call("StateChange", message((1, _EVENTS[event]), (2, pod)))
