"""Reads the protobuf in which client-go, from 1.32, writes slices. It takes JSON for an answer."""

from collections.abc import Iterator
from typing import Any

from devlet.sim.objects import Json

MAGIC = b"k8s\0"

# By field number: the JSON name, and a type or a nested shape. "name[]" is a list, and "name{}" a map.
Shape = dict[int, tuple[str, Any]]
_QUANTITY = object()
_COUNTERS = ("counters{}", {1: ("value", _QUANTITY)})
_ATTRIBUTES = ("attributes{}", {2: ("int", int), 3: ("bool", bool), 4: ("string", str), 5: ("version", str)})
_RANGE = {1: ("min", _QUANTITY), 2: ("max", _QUANTITY), 3: ("step", _QUANTITY)}
_POLICY = {1: ("default", _QUANTITY), 3: ("validValues[]", _QUANTITY), 4: ("validRange", _RANGE)}
_CAPACITY = ("capacity{}", {1: ("value", _QUANTITY), 2: ("requestPolicy", _POLICY)})
_CONSUMES = ("consumesCounters[]", {1: ("counterSet", str), 2: _COUNTERS})
_TAINTS = ("taints[]", {1: ("key", str), 2: ("value", str), 3: ("effect", str)})
_SHARED = ("allowMultipleAllocations", bool)
_FLAT = {1: ("name", str), 2: _ATTRIBUTES, 3: _CAPACITY, 4: _CONSUMES, 8: _TAINTS, 12: _SHARED}
_DEVICES = {
    "v1alpha3": {1: ("name", str), 2: ("basic", {1: _ATTRIBUTES, 2: ("capacity{}", _QUANTITY)})},
    "v1beta1": {1: ("name", str), 2: ("basic", {1: _ATTRIBUTES, 2: _CAPACITY, 3: _CONSUMES, 7: _TAINTS, 11: _SHARED})},
}
_OWNER = {1: ("kind", str), 3: ("name", str), 4: ("uid", str), 5: ("apiVersion", str), 6: ("controller", bool)}
_METADATA = {
    1: ("name", str),
    2: ("generateName", str),
    5: ("uid", str),
    6: ("resourceVersion", str),
    11: ("labels{}", str),
    12: ("annotations{}", str),
    13: ("ownerReferences[]", _OWNER),
}
_POOL = {1: ("name", str), 2: ("generation", int), 3: ("resourceSliceCount", int)}
_DELETE: Shape = {2: ("preconditions", {1: ("uid", str), 2: ("resourceVersion", str)})}
_ENVELOPE: Shape = {1: ("type", {1: ("apiVersion", str), 2: ("kind", str)}), 2: ("raw", bytes)}


def _slice(version: str) -> Shape:
    spec = {
        1: ("driver", str),
        2: ("pool", _POOL),
        3: ("nodeName", str),
        6: ("devices[]", _DEVICES.get(version, _FLAT)),
    }
    return {1: ("metadata", _METADATA), 2: ("spec", spec | {8: ("sharedCounters[]", {1: ("name", str), 2: _COUNTERS})})}


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number does not end")


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        value, at = _varint(data, at)
        if tag & 7 == 0:
            yield tag >> 3, value
        elif tag & 7 == 2 and at + value <= len(data):
            yield tag >> 3, data[at : at + value]
            at += value
        else:
            raise ValueError("a field is cut short, or of a type that slices do not have")


def _value(raw: Any, kind: Any) -> Any:
    if isinstance(kind, dict):
        return _message(raw, kind)
    if kind is _QUANTITY:
        return _message(raw, {1: ("text", str)})["text"]
    if kind is int:
        return raw - 2**64 if raw >= 2**63 else raw
    return raw.decode() if kind is str else bool(raw) if kind is bool else raw


def _message(data: bytes, shape: Shape) -> Json:
    result: Json = {}
    for number, raw in _fields(data):
        name, kind = shape.get(number, ("", None))
        if name.endswith("{}"):
            entry = _message(raw, {1: ("key", str), 2: ("value", kind)})
            result.setdefault(name[:-2], {})[entry["key"]] = entry.get("value", "")
        elif name.endswith("[]"):
            result.setdefault(name[:-2], []).append(_value(raw, kind))
        elif name and (raw != b"" or name == "string"):  # Go writes even the strings that are not set
            result[name] = _value(raw, kind)
    return result


def decoded(body: bytes) -> Json | None:
    """None for a kind that is not known here."""
    envelope = _message(body.removeprefix(MAGIC), _ENVELOPE)
    about, raw = envelope["type"], envelope.get("raw", b"")
    shape = {"ResourceSlice": _slice(about["apiVersion"].rpartition("/")[2]), "DeleteOptions": _DELETE}
    return {**about, **_message(raw, shape[about["kind"]])} if about["kind"] in shape else None
