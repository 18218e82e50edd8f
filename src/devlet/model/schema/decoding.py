"""Builds a typed value from plain data, or says where the data does not fit and how to fix it.

`decode` walks the data together with a `Shape`, which describes a type annotation. The data is JSON, or a tree from a
config file whose scalars are `Written`: text that has not been given a type yet. Every error is an `Invalid` with the
path to the bad value, so that the caller can name a line in the file.
"""

import math
import pathlib
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec

from devlet.model.errors import explain
from devlet.model.names import printable
from devlet.model.schema.shapes import (
    NULL,
    WORDS,
    Shape,
    Written,
    encode,
    field_for,
    fields_of,
    is_record,
    read_scalar,
    wanted,
)

KeyPath = tuple[str | int, ...]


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
    """Return a fresh value of `shape`, or raise `Invalid`. The caller must have limited the depth of `data`."""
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
        # YAML 1.1 reads these words as booleans, and YAML 1.2 as text. Where a bool is wanted, the meaning is clear.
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
    # Among several scalar types, the one that the text has by itself is tried first.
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
    """Score how well a mapping fits one option of a union. The best option's error is the one to show."""
    score = 0
    for key in data if option.kind == "record" else ():
        field = field_for(option.type, key)
        if field and field.shape.kind == "choice":
            score += 2 * (_untyped(data[key]) in map(encode, field.shape.type))
        elif field:
            score += 1
    return score


def spelled(record: Any, data: Mapping[str, Any], path: KeyPath) -> dict[str, str]:
    """Map each field's key to its spelling in `data`. Raises `Invalid` for an unknown key, or one given twice."""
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


class Invalid(Exception):
    """The data does not fit. The text has the cause and the fix; `path` leads to the value, by keys as written."""

    def __init__(self, path: KeyPath, text: str) -> None:
        super().__init__(printable(text))
        self.path = path


def dotted(path: KeyPath) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in path).removeprefix(".")


def suggestion(word: str, known: Iterable[str]) -> str:
    """Word the fix for a name that is not one of `known`."""
    import difflib

    by_lower_case = {choice.lower(): choice for choice in known}
    if close := difflib.get_close_matches(word[:80].lower(), by_lower_case, n=1):
        return f"did you mean {by_lower_case[close[0]]!r}?"
    return f"use one of {', '.join(by_lower_case.values())}" if by_lower_case else "remove it"


def unknown_key(path: KeyPath, key: str, known: Iterable[str]) -> Invalid:
    where = f" in {dotted(path)}" if path else ""
    return Invalid((*path, key), f"unknown key {key!r:.80}{where}; {suggestion(key, known)}")


def mismatch(shape: Shape, data: Any, path: KeyPath) -> Invalid:
    fix = f"use {wanted(shape)}"
    if isinstance(data, Mapping):
        shown = "a mapping"
        if len(data) == 1 and isinstance(only := next(iter(data.values())), Written) and not only.text:
            fix += ", and put text that starts with '{' in quotes"
    elif isinstance(data, list | tuple):
        shown = f"a list of {len(data)}"
    elif isinstance(data, Written):
        shown = f"{data.text!r:.60}" if data.text or data.value is not None else "empty"
    else:
        shown = {None: "null", True: "true", False: "false"}[data] if isinstance(data, bool | None) else f"{data!r:.60}"
    return Invalid(path, f"{dotted(path) or 'the value'} is {shown}; {fix}")


def refusal(record: Any, data: Mapping[str, Any], path: KeyPath, error: Exception) -> Invalid:
    """Wrap an error from the class's constructor. If it starts with "field: " or "field.key: ", it gets that path."""
    text = str(error) if isinstance(error, ValueError) and str(error) else explain(error)
    subject, colon, reason = text.partition(": ")
    name, _, rest = subject.partition(".")
    if colon and (field := field_for(record, name)):
        key = field.name if field.name in data else field.key
        path, text = (*path, key, *([rest] if rest else [])), reason
    return Invalid(path, f"{dotted(path)}: {text}" if path else text)
