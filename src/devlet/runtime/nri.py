"""The plugin's side of the Node Resource Interface (NRI), through which containerd and CRI-O report on pods.

The plugin connects and registers. The runtime then calls Configure, lists its pods with Synchronize, and sends events.
This plugin subscribes to the start, stop and removal of sandboxes and to the creation of containers, and passes them
to a `Listener`. It never changes a container, but it can refuse one.

Every call must be answered within the runtime's time limit, which is 2 s by default. After that the runtime
disconnects the plugin and goes ahead without it (pkg/adaptation/plugin.go in containerd/nri).
"""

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
# The runtime calls plugins in the order of their indexes. Ours changes nothing that another sees, so any would do.
_PLUGIN_INDEX = "50"
# NRI's event numbers.
_RUN, _STOP, _REMOVE, _CREATE_CONTAINER = 1, 2, 3, 4
# From NRI 0.12 each sandbox event has its own method. Older runtimes send those three through StateChange.
_EVENT_OF_METHOD = {
    "RunPodSandbox": _RUN,
    "StopPodSandbox": _STOP,
    "RemovePodSandbox": _REMOVE,
    "CreateContainer": _CREATE_CONTAINER,
}
_CONTAINER_RUNNING = 3
# ttrpc uses gRPC's status codes.
_UNKNOWN, _UNIMPLEMENTED = 2, 12
_DEFAULT_REQUEST_SECONDS = 2
# The listener gets only this much of the runtime's time limit, so that the answer is in time on a busy node too.
_FRACTION_OF_TIME_LIMIT = 0.6
# Before it lists its pods, containerd spends 4 s on each one whose container is waiting in an OCI hook for its attach.
# Reconnecting would start that over, so this limit is long.
_HANDSHAKE_SECONDS = 600


@dataclass(frozen=True)
class PodSandbox:
    id: str
    namespace: str
    name: str
    uid: str
    netns: str
    """The host path of its network namespace. Empty with hostNetwork, and in containerd 1.7's stop events."""


class Listener(Protocol):
    def listed(self, sandboxes: Sequence[PodSandbox], with_running_containers: Collection[str]) -> None:
        """Called first on each connection, with all sandboxes, stopped ones too, and the IDs of those in use."""

    def started(self, sandbox: PodSandbox) -> None: ...

    async def stopped(self, sandbox: PodSandbox, seconds: float) -> None:
        """Return within `seconds`, while every pod on the node waits. containerd then destroys the namespace."""

    async def creating_container(self, sandbox: PodSandbox, seconds: float) -> None:
        """Raise `Failure` to refuse the container. The kubelet tries again, whatever the pod's restart policy."""


def _sandbox(pod: wire.PodSandbox) -> PodSandbox:
    netns = next((each.path for each in pod.linux.namespaces if each.type == "network"), "")
    return PodSandbox(pod.id, pod.namespace, pod.name, pod.uid, netns)


class Session:
    """One connection. Calls are handled in turn, since the runtime makes only one at a time."""

    def __init__(self, name: str, listener: Listener) -> None:
        self._name = name
        self._listener = listener
        self._listener_seconds = _DEFAULT_REQUEST_SECONDS * _FRACTION_OF_TIME_LIMIT
        self._sandboxes: list[PodSandbox] = []
        self._with_running_containers: set[str] = set()
        self._is_synchronized = False

    async def run(self, connection: socket.socket) -> None:
        """Serve until the runtime disconnects. Raises `Failure` or `OSError` on a refusal or a broken connection."""
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        parser = Parser()
        try:
            register = wire.RegisterPluginRequest(plugin_name=self._name, plugin_idx=_PLUGIN_INDEX).SerializeToString()
            request = ttrpc.Request(service=f"{_PACKAGE}.Runtime", method="RegisterPlugin", payload=register)
            writer.write(framed(Message(RUNTIME, 1, REQUEST, request.SerializeToString())))
            async with asyncio.timeout(_HANDSHAKE_SECONDS) as handshake:
                while data := await reader.read(2**16):
                    for message in parser.feed(data):
                        writer.write(await self._reply_to(message))
                    if self._is_synchronized:
                        handshake.reschedule(None)
                    await writer.drain()
        except TimeoutError:
            raise Failure(f"the runtime has not sent its list of pods in {_HANDSHAKE_SECONDS} s") from None
        except DecodeError as error:
            raise Failure(f"the runtime sent a message that cannot be read: {error}") from None
        finally:
            writer.transport.abort()

    async def _reply_to(self, message: Message) -> bytes:
        """The bytes to send in reply, which are empty for anything but a request."""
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
        """The response's payload, or None for an unknown method."""
        match request.method:
            case "Configure":
                if milliseconds := wire.ConfigureRequest.FromString(request.payload).request_timeout:
                    self._listener_seconds = milliseconds / 1000 * _FRACTION_OF_TIME_LIMIT
                mask = sum(1 << (event - 1) for event in (_RUN, _STOP, _REMOVE, _CREATE_CONTAINER))
                return wire.ConfigureResponse(events=mask).SerializeToString()
            case "Synchronize":
                return self._synchronize(wire.SynchronizeRequest.FromString(request.payload))
            case "StateChange":
                change = wire.StateChangeEvent.FromString(request.payload)
                await self._handle_event(change.event, change.pod)
            case method if method in _EVENT_OF_METHOD:
                await self._handle_event(_EVENT_OF_METHOD[method], wire.PodRequest.FromString(request.payload).pod)
            case method if method != "Shutdown":
                return None
        return b""

    def _synchronize(self, chunk: wire.SynchronizeRequest) -> bytes:
        """A long list comes in several chunks. The runtime disconnects unless each answer repeats `more`."""
        self._sandboxes += map(_sandbox, chunk.pods)
        self._with_running_containers.update(
            each.pod_sandbox_id for each in chunk.containers if each.state == _CONTAINER_RUNNING
        )
        if not chunk.more:
            self._listener.listed(self._sandboxes, self._with_running_containers)
            self._sandboxes, self._with_running_containers, self._is_synchronized = [], set(), True
        return wire.SynchronizeResponse(more=chunk.more).SerializeToString()

    async def _handle_event(self, event: int, pod: wire.PodSandbox) -> None:
        if event == _RUN:
            self._listener.started(_sandbox(pod))
        elif event in (_STOP, _REMOVE):
            await self._listener.stopped(_sandbox(pod), self._listener_seconds)
        elif event == _CREATE_CONTAINER:
            await self._listener.creating_container(_sandbox(pod), self._listener_seconds)
