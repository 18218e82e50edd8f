"""The walk over data and its shape together."""

import math
import pathlib
import typing
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from devlet.model.schema.messages import Invalid, KeyPath, dotted, mismatch, refusal, unknown_key
from devlet.model.schema.shapes import NULL, WORDS, Shape, encode, field_for, fields_of, is_record, wanted
from devlet.model.schema.written import Written, read_scalar


def _is_null(data: object) -> bool:
    return data is None or (isinstance(data, Written) and data.value is None)


def options_for(shape: Shape, data: object) -> list[Shape]:
    """The options of a union (or else `shape` itself) that have the form of `data`: a mapping, a list or a scalar."""
    kinds = ("scalar", "choice")
    if isinstance(data, Mapping) or (not isinstance(data, Written) and is_record(type(data))):
        kinds = ("mapping", "record")
    elif isinstance(data, list | tuple):
        kinds = ("list", "tuple")
    return [option for option in (shape.parts if shape.kind == "union" else [shape]) if option.kind in (*kinds, "any")]


def decode(shape: Shape, data: Any, path: KeyPath = ()) -> Any:
    """A fresh value of `shape`, or Invalid. The caller limits how deep `data` is."""
    if shape.kind == "union":
        return _decode_union(shape, data, path)
    if shape.kind == "null" and _is_null(data):
        return None
    if shape.kind == "any":
        return _untyped(data)
    if shape.kind == "record" and isinstance(data, Written) and data.value is None:
        data = {}
    if not options_for(shape, data):
        raise mismatch(shape, data, path)
    if shape.kind == "record":
        return _decode_record(shape, data, path)
    try:
        value = _decode_plain(shape, data, path)
        for meta in shape.limits:
            msgspec.convert(value, Annotated[type(value), meta])
    except (ValueError, TypeError, OverflowError, msgspec.ValidationError):
        raise mismatch(shape, data, path) from None
    return value


def _untyped(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {key: _untyped(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_untyped(item) for item in data]
    return data.value if isinstance(data, Written) else data


def _decode_plain(shape: Shape, data: Any, path: KeyPath) -> Any:
    """Raises ValueError or TypeError if `data` itself is at fault, and Invalid for what is inside it."""
    if shape.kind == "mapping":
        keys, values = shape.parts
        return {
            decode(keys, Written(str(key), str(key)), (*path, str(key))): decode(values, value, (*path, str(key)))
            for key, value in data.items()
        }
    if shape.kind in ("list", "tuple"):
        pairs = zip(shape.parts * len(data) if shape.kind == "list" else shape.parts, data, strict=True)
        return shape.type(decode(part, item, (*path, index)) for index, (part, item) in enumerate(pairs))
    readings = [data]
    if isinstance(data, Written):
        readings = [None] if data.value is None else [data.value, data.text, read_scalar(data.text).value]
        # Only where a bool is wanted is there no doubt what these mean.
        if shape.type is bool and data.text.lower() in ("yes", "on", "no", "off"):
            readings = [data.text.lower() in ("yes", "on")]
    for reading in readings:
        if shape.kind == "choice":
            for choice in shape.type:
                if choice is reading or (type(plain := encode(choice)) is type(reading) and plain == reading):
                    return choice
        elif shape.type is float:
            if type(reading) in (int, float) and math.isfinite(reading):
                return float(reading)
        elif isinstance(reading, shape.type) and isinstance(reading, bool) == (shape.type is bool):
            return reading
        elif isinstance(reading, str) and shape.type not in WORDS:
            return pathlib.Path(reading) if shape.type is pathlib.Path else msgspec.convert(reading, shape.type)
    raise ValueError


def _decode_union(shape: Shape, data: Any, path: KeyPath) -> Any:
    if _is_null(data) and any(option.kind == "null" for option in shape.parts):
        return None
    options = options_for(shape, data)
    # Between scalar types, the value's own type chooses first.
    readings = [data.value, data] if isinstance(data, Written) and len(options) > 1 else [data]
    errors = []
    for reading in readings:
        for option in options:
            try:
                return decode(option, reading, path)
            except Invalid as error:
                errors.append((option, error))
    if isinstance(data, Mapping | list | tuple) and errors:
        raise max(errors, key=lambda failed: likeness(failed[0], data))[1]
    raise mismatch(shape, data, path)


def likeness(option: Shape, data: Any) -> int:
    """How many of the entries of `data` a record would take, to pick the error that its writer needs."""
    score = 0
    for key in data if option.kind == "record" else ():
        field = field_for(option.type, key)
        if field and field.shape.kind == "choice":
            score += 2 * (_untyped(data[key]) in map(encode, field.shape.type))
        elif field:
            score += 1
    return score


def spelled(record: Any, data: Mapping[str, Any], path: KeyPath) -> dict[str, str]:
    """How each field in `data` is written there, by the field's key."""
    written: dict[str, str] = {}
    for key in data:
        if not (field := field_for(record, key)):
            raise unknown_key(path, str(key), fields_of(record))
        if field.key in written:
            both = f"{dotted((*path, written[field.key]))} is given again as {key!r}"
            raise Invalid((*path, key), f"{both}; keep only {field.key!r}")
        written[field.key] = key
    return written


def _decode_record(shape: Shape, data: Any, path: KeyPath) -> Any:
    cls = typing.get_origin(shape.type) or shape.type
    if isinstance(data, cls):
        return data
    if not isinstance(data, Mapping):
        raise mismatch(shape, data, path)
    written = spelled(shape.type, data, path)
    arguments = {}
    for field in fields_of(shape.type).values():
        if (key := written.get(field.key)) is None:
            if field.default is None:
                missing = (*path, field.key)
                raise Invalid(missing, f"{dotted(missing)} is missing; set it to {wanted(field.shape)}")
            continue
        left_empty = isinstance(data[key], Written) and data[key].value is None
        if left_empty and field.default and NULL not in field.shape.parts:
            continue
        value = decode(field.shape, data[key], (*path, key))
        if not field.is_tag:
            arguments[field.name] = value
    try:
        return cls(**arguments)
    except Exception as error:
        raise refusal(shape.type, data, path, error) from None
