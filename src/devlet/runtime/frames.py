"""Encodes and decodes the two layers of framing on a connection to the container runtime's NRI socket.

NRI runs two ttrpc connections, one in each direction, over one socket. The outer layer cuts each connection's bytes
into frames, whose header has a channel number and a length (pkg/net/multiplex/mux.go in containerd/nri). The inner
layer is ttrpc's: each message has a header with its length, stream ID, type and flags. A message may span several
frames. Nothing here does I/O.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from devlet.model.errors import Failure

PLUGIN, RUNTIME = 1, 2
"""The two channels, each named for the side that is its ttrpc server."""
REQUEST, RESPONSE = 1, 2
"""The types of ttrpc message."""

MESSAGE_LIMIT = 4 * 2**20
_FRAME_HEADER = struct.Struct(">II")
_MESSAGE_HEADER = struct.Struct(">IIBB")
FRAME_LIMIT = MESSAGE_LIMIT + _MESSAGE_HEADER.size
# The runtime's read fails if a frame is larger than its 4 KiB buffer (conn.Read in mux.go).
_SENT_FRAME_LIMIT = 4096


class BadFrame(Failure):
    """The bytes break the framing rules. There is no way to find the next frame, so the connection must be closed."""


class Message(NamedTuple):
    channel: int
    stream: int
    kind: int
    data: bytes


def framed(message: Message) -> bytes:
    whole = _MESSAGE_HEADER.pack(len(message.data), message.stream, message.kind, 0) + message.data
    parts = (whole[start : start + _SENT_FRAME_LIMIT] for start in range(0, len(whole), _SENT_FRAME_LIMIT))
    return b"".join(_FRAME_HEADER.pack(message.channel, len(part)) + part for part in parts)


class Parser:
    """Accepts bytes in pieces of any size. An oversized frame or message is refused at its header, unbuffered."""

    def __init__(self) -> None:
        self._received = bytearray()
        self._channels = {PLUGIN: bytearray(), RUNTIME: bytearray()}

    def feed(self, data: bytes) -> list[Message]:
        self._received += data
        messages: list[Message] = []
        while len(self._received) >= _FRAME_HEADER.size:
            channel, length = _FRAME_HEADER.unpack_from(self._received)
            if channel not in self._channels:
                raise BadFrame(f"a frame is for the unknown channel {channel}")
            if length > FRAME_LIMIT:
                raise BadFrame(f"a frame has {length} bytes, over the limit of {FRAME_LIMIT}")
            if len(self._received) < (end := _FRAME_HEADER.size + length):
                break
            self._channels[channel] += self._received[_FRAME_HEADER.size : end]
            del self._received[:end]
            messages += self._whole_messages(channel)
        return messages

    def _whole_messages(self, channel: int) -> Iterator[Message]:
        pending = self._channels[channel]
        while len(pending) >= _MESSAGE_HEADER.size:
            length, stream, kind, _ = _MESSAGE_HEADER.unpack_from(pending)
            if length > MESSAGE_LIMIT:
                raise BadFrame(f"a message has {length} bytes, over the limit of {MESSAGE_LIMIT}")
            if len(pending) < (end := _MESSAGE_HEADER.size + length):
                return
            data = bytes(pending[_MESSAGE_HEADER.size : end])
            del pending[:end]
            yield Message(channel, stream, kind, data)
