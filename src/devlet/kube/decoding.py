"""Decodes the API server's JSON, including the parts that it passes on just as a user wrote them.

A claim's opaque parameters are such a part (`RawExtension`). Go's parser lets them nest 10,000 deep and have text that
is not Unicode, and msgspec accepts neither. One such claim must not make a whole list or watch unreadable. So its
parameters are decoded to a value that is still too deep or not Unicode, which is refused if the claim is ever prepared.
"""

import contextlib
import json
import re
from typing import Any

import msgspec

from devlet.kube.api import Object

_DEPTH_KEPT = 100
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')
_decode = msgspec.json.Decoder(dict[str, Any]).decode


def _without_deep_values(content: bytes) -> bytes:
    kept, depth, start = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(content):
        if token[0] in b"[{":
            depth += 1
            if depth == _DEPTH_KEPT:
                kept.append(content[start : token.start()])
        elif token[0] in b"]}":
            if depth == _DEPTH_KEPT:
                start = token.end()
            depth -= 1
    return b"null".join([*kept, content[start:] if depth < _DEPTH_KEPT else b""])


def decode(content: bytes) -> Object:
    """Raises `msgspec.DecodeError` unless `content` is a JSON object."""
    try:
        return _decode(content)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        with contextlib.suppress(ValueError):
            if isinstance(found := json.loads(_without_deep_values(content).decode(errors="surrogateescape")), dict):
                return found
        raise msgspec.DecodeError(str(error)) from None
