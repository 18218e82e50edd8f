"""NRI's two layers of framing: ttrpc messages, inside frames that carry two byte streams over one socket."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from devlet.model.errors import Failure

PLUGIN, RUNTIME = 1, 2
"""The channels, by who serves on each."""
REQUEST, RESPONSE = 1, 2

MESSAGE_LIMIT = 4 * 2**20
_FRAME = struct.Struct(">II")
_MESSAGE = struct.Struct(">IIBB")
FRAME_LIMIT = MESSAGE_LIMIT + _MESSAGE.size
# The runtime fails a read of a frame that is larger than its buffer.
_SENT_FRAME_LIMIT = 4096


class BadFrame(Failure):
    """The connection cannot be used after this."""


class Message(NamedTuple):
    channel: int
    stream: int
    kind: int
    data: bytes


def framed(message: Message) -> bytes:
    whole = _MESSAGE.pack(len(message.data), message.stream, message.kind, 0) + message.data
    parts = (whole[start : start + _SENT_FRAME_LIMIT] for start in range(0, len(whole), _SENT_FRAME_LIMIT))
    return b"".join(_FRAME.pack(message.channel, len(part)) + part for part in parts)


class Parser:
    """Takes bytes cut anywhere. What is too large is refused at its header, before any of it is kept."""

    def __init__(self) -> None:
        self._unframed = bytearray()
        self._channels = {PLUGIN: bytearray(), RUNTIME: bytearray()}

    def feed(self, data: bytes) -> list[Message]:
        self._unframed += data
        messages: list[Message] = []
        while len(self._unframed) >= _FRAME.size:
            channel, length = _FRAME.unpack_from(self._unframed)
            if channel not in self._channels:
                raise BadFrame(f"a frame is for the unknown channel {channel}")
            if length > FRAME_LIMIT:
                raise BadFrame(f"a frame has {length} bytes, over the limit of {FRAME_LIMIT}")
            if len(self._unframed) < (end := _FRAME.size + length):
                break
            self._channels[channel] += self._unframed[_FRAME.size : end]
            del self._unframed[:end]
            messages += self._whole_messages(channel)
        return messages

    def _whole_messages(self, channel: int) -> Iterator[Message]:
        pending = self._channels[channel]
        while len(pending) >= _MESSAGE.size:
            length, stream, kind, _ = _MESSAGE.unpack_from(pending)
            if length > MESSAGE_LIMIT:
                raise BadFrame(f"a message has {length} bytes, over the limit of {MESSAGE_LIMIT}")
            if len(pending) < (end := _MESSAGE.size + length):
                return
            data = bytes(pending[_MESSAGE.size : end])
            del pending[:end]
            yield Message(channel, stream, kind, data)
