"""The runtime's end of one NRI connection. It shares no code with the agent's end, so that each checks the other."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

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


class Link:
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
