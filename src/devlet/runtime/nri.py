"""An NRI plugin that follows sandboxes, and can keep a container from being created."""

import asyncio
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from google.protobuf.message import DecodeError

from devlet.model.errors import Failure
from devlet.model.names import printable
from devlet.runtime.frames import PLUGIN, REQUEST, RESPONSE, RUNTIME, Message, Parser, framed
from devlet.runtime.proto import nri_pb2 as wire
from devlet.runtime.proto import ttrpc_pb2 as ttrpc

_PACKAGE = "nri.pkg.api.v1alpha1"
# Plugins are called in the order of this. Ours changes nothing that another could see, so any would do.
_INDEX = "50"
_RUN, _STOP, _REMOVE, _CREATE_CONTAINER = 1, 2, 3, 4
# From NRI 0.12 each event has a call of its own. Before, all came as StateChange.
_CALLS = {"RunPodSandbox": _RUN, "StopPodSandbox": _STOP, "RemovePodSandbox": _REMOVE}
_RUNNING = 3
_UNKNOWN, _UNIMPLEMENTED = 2, 12
_DEFAULT_REQUEST_SECONDS = 2
# After its time limit the runtime drops the plugin and goes ahead, so leave room for a busy node.
_SHARE_OF_LIMIT = 0.6
# Before its list, containerd spends 4 s on each pod that waits in the gate's hook. To hang up would start that over.
_HANDSHAKE_SECONDS = 600


@dataclass(frozen=True)
class PodSandbox:
    id: str
    namespace: str
    name: str
    uid: str
    netns: str
    """A host path. Empty if it has no network of its own, and in some runtimes' events once it has stopped."""


class Listener(Protocol):
    def listed(self, sandboxes: Sequence[PodSandbox], with_running_containers: Collection[str]) -> None:
        """All that the runtime has, the stopped ones included. It comes first on each connection."""

    def started(self, sandbox: PodSandbox) -> None: ...

    async def stopped(self, sandbox: PodSandbox, seconds: float) -> None:
        """The runtime destroys the namespace after this. Every pod on the node waits meanwhile."""

    async def creating_container(self, sandbox: PodSandbox, seconds: float) -> None:
        """Raise `Failure` to refuse. The kubelet tries again, whatever the pod's restart policy."""


def _sandbox(pod: wire.PodSandbox) -> PodSandbox:
    netns = next((each.path for each in pod.linux.namespaces if each.type == "network"), "")
    return PodSandbox(pod.id, pod.namespace, pod.name, pod.uid, netns)


class Session:
    """One connection. The runtime makes one call at a time."""

    def __init__(self, name: str, listener: Listener) -> None:
        self._name = name
        self._listener = listener
        self._seconds = _DEFAULT_REQUEST_SECONDS * _SHARE_OF_LIMIT
        self._sandboxes: list[PodSandbox] = []
        self._running: set[str] = set()
        self._is_synchronized = False

    async def run(self, connection: socket.socket) -> None:
        """Until the runtime hangs up. Raises `Failure` or `OSError` if it refuses the plugin, or makes no sense."""
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        parser = Parser()
        try:
            register = wire.RegisterPluginRequest(plugin_name=self._name, plugin_idx=_INDEX).SerializeToString()
            request = ttrpc.Request(service=f"{_PACKAGE}.Runtime", method="RegisterPlugin", payload=register)
            writer.write(framed(Message(RUNTIME, 1, REQUEST, request.SerializeToString())))
            async with asyncio.timeout(_HANDSHAKE_SECONDS) as handshake:
                while data := await reader.read(2**16):
                    for message in parser.feed(data):
                        writer.write(await self._take(message))
                    if self._is_synchronized:
                        handshake.reschedule(None)
                    await writer.drain()
        except TimeoutError:
            raise Failure(f"the runtime has not sent its list of pods in {_HANDSHAKE_SECONDS} s") from None
        except DecodeError as error:
            raise Failure(f"the runtime sent a message that cannot be read: {error}") from None
        finally:
            writer.transport.abort()

    async def _take(self, message: Message) -> bytes:
        if (message.channel, message.kind) == (RUNTIME, RESPONSE):
            status = ttrpc.Response.FromString(message.data).status
            if status.code:
                raise Failure(f"the runtime refused the plugin: {printable(status.message):.300}")
        if (message.channel, message.kind) != (PLUGIN, REQUEST):
            return b""
        request = ttrpc.Request.FromString(message.data)
        try:
            payload = await self._answer(request) if request.service == f"{_PACKAGE}.Plugin" else None
            unknown = ttrpc.Status(code=_UNIMPLEMENTED, message="unknown method")
            response = ttrpc.Response(status=unknown) if payload is None else ttrpc.Response(payload=payload)
        except Failure as error:
            response = ttrpc.Response(status=ttrpc.Status(code=_UNKNOWN, message=printable(str(error))))
        return framed(Message(PLUGIN, message.stream, RESPONSE, response.SerializeToString()))

    async def _answer(self, request: ttrpc.Request) -> bytes | None:
        match request.method:
            case "Configure":
                if milliseconds := wire.ConfigureRequest.FromString(request.payload).request_timeout:
                    self._seconds = milliseconds / 1000 * _SHARE_OF_LIMIT
                mask = sum(1 << (event - 1) for event in (_RUN, _STOP, _REMOVE, _CREATE_CONTAINER))
                return wire.ConfigureResponse(events=mask).SerializeToString()
            case "Synchronize":
                return self._synchronize(wire.SynchronizeRequest.FromString(request.payload))
            case "StateChange":
                change = wire.StateChangeEvent.FromString(request.payload)
                await self._event(change.event, change.pod)
            case "CreateContainer":
                await self._event(_CREATE_CONTAINER, wire.PodRequest.FromString(request.payload).pod)
            case method if method in _CALLS:
                await self._event(_CALLS[method], wire.PodRequest.FromString(request.payload).pod)
            case method if method != "Shutdown":
                return None
        return b""

    def _synchronize(self, chunk: wire.SynchronizeRequest) -> bytes:
        self._sandboxes += map(_sandbox, chunk.pods)
        self._running.update(each.pod_sandbox_id for each in chunk.containers if each.state == _RUNNING)
        if not chunk.more:
            self._listener.listed(self._sandboxes, self._running)
            self._sandboxes, self._running, self._is_synchronized = [], set(), True
        return wire.SynchronizeResponse(more=chunk.more).SerializeToString()

    async def _event(self, event: int, pod: wire.PodSandbox) -> None:
        if event == _RUN:
            self._listener.started(_sandbox(pod))
        elif event in (_STOP, _REMOVE):
            await self._listener.stopped(_sandbox(pod), self._seconds)
        elif event == _CREATE_CONTAINER:
            await self._listener.creating_container(_sandbox(pod), self._seconds)
