"""Decoding of plain data into a driver's dataclasses, for settings and parameters alike.

Data is JSON, whose types are strict, or a tree with `Written` leaves, which take the type that is wanted.
msgspec checks constraints and parses the likes of dates. The walk is ours, because msgspec has no second
spelling of a key, no union of dataclasses and no place for `ClassOnly`, and gives a path only as prose.
"""

import dataclasses
import enum
import functools
import math
import pathlib
import re
import types
import typing
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from devlet.model.driver import ClassOnly
from devlet.model.errors import explain
from devlet.model.names import printable

KeyPath = tuple[str | int, ...]


class Invalid(Exception):
    """The data does not fit. The text has the cause and the fix; `path` leads to the value, by keys as written."""

    def __init__(self, path: KeyPath, text: str) -> None:
        super().__init__(printable(text))
        self.path = path


class Undecodable(Exception):
    """No data could fit: the mistake is in the type."""


@dataclass(frozen=True, slots=True)
class Written:
    """A scalar from a text file. `value` is what it means where no one type is asked for."""

    text: str
    value: str | int | float | bool | None


def read_scalar(text: str) -> Written:
    """By YAML 1.2's core rules, less those that mangle IDs or have no JSON form: leading zeros, octal, infinity."""
    if text in ("", "~", "null", "Null", "NULL"):
        return Written(text, None)
    if text in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return Written(text, text[0] in "tT")
    if len(text) <= 64:
        if re.fullmatch(r"[-+]?(0|[1-9][0-9]*)|0x[0-9a-fA-F]+", text):
            return Written(text, int(text, 0))
        if re.fullmatch(r"[-+]?(\.[0-9]+|(0|[1-9][0-9]*)(\.[0-9]*)?)([eE][-+]?[0-9]+)?", text):
            return Written(text, float(text) if math.isfinite(float(text)) else text)
    return Written(text, text)


# What a type asks for


@dataclass(frozen=True, slots=True)
class Shape:
    kind: Literal["any", "null", "scalar", "choice", "union", "list", "tuple", "mapping", "record"]
    type: Any = None
    parts: tuple["Shape", ...] = ()
    """A union's options, a list's item, a tuple's items, or a mapping's key and value."""
    limits: tuple[msgspec.Meta, ...] = ()
    class_only: bool = False


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    key: str
    shape: Shape
    default: Callable[[], Any] | None
    is_tag: bool = False
    """A tagged Struct's tag is in its data, and is no argument of its constructor."""


ANY = Shape("any")
_NULL = Shape("null")
_COLLECTIONS = {abc.Sequence: tuple, abc.Set: frozenset, list: list, set: set, frozenset: frozenset}
_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_LIMITS = {
    "gt": "above {}",
    "ge": "at least {}",
    "lt": "below {}",
    "le": "at most {}",
    "multiple_of": "a multiple of {}",
    "pattern": "matching {!r}",
    "min_length": "of length {} or more",
    "max_length": "of length {} or less",
}
_PARSED_BY_MSGSPEC = ("date", "datetime", "time", "timedelta", "UUID", "Decimal", "bytes")


def _is_record(cls: object) -> bool:
    return isinstance(cls, type) and (dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct))


def shape_of(hint: Any) -> Shape:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Annotated:
        limits = tuple(mark for mark in arguments if isinstance(mark, msgspec.Meta))
        shape = _limited(shape_of(arguments[0]), limits)
        return replace(shape, class_only=shape.class_only or any(ClassOnly in (m, type(m)) for m in arguments))
    if hint in (Any, object) or isinstance(hint, TypeVar):
        return ANY
    if hint in (None, types.NoneType):
        return _NULL
    if isinstance(hint, typing.NewType):
        return shape_of(hint.__supertype__)
    if type(hint).__name__ == "TypeAliasType":
        return shape_of(hint.__value__)
    if origin in (typing.Union, types.UnionType):
        return _union([shape_of(argument) for argument in arguments])
    if origin is Literal:
        return Shape("choice", arguments)
    if origin is tuple and arguments and arguments[-1] is not ...:
        return Shape("tuple", tuple, tuple(map(shape_of, arguments)))
    if origin is tuple or origin in _COLLECTIONS:
        return Shape("list", _COLLECTIONS.get(origin, tuple), (shape_of(arguments[0]) if arguments else ANY,))
    if origin in (dict, abc.Mapping, abc.MutableMapping):
        return Shape("mapping", dict, tuple(map(shape_of, arguments or (str, Any))))
    if _is_record(origin):
        return Shape("record", hint)
    if isinstance(hint, enum.EnumMeta):
        return Shape("choice", tuple(hint))
    if hint in _WORDS or hint is pathlib.Path or getattr(hint, "__name__", "") in _PARSED_BY_MSGSPEC:
        return Shape("scalar", hint)
    name = getattr(hint, "__name__", hint)
    raise Undecodable(f"{name} cannot be read from data; use a dataclass, list, dict, str, int, float, bool or Literal")


def _union(parts: list[Shape]) -> Shape:
    options = tuple(option for part in parts for option in (part.parts if part.kind == "union" else (part,)))
    # Null would otherwise be a way round the mark on `Annotated[T, ClassOnly] | None`.
    return Shape("union", parts=options, class_only=any(part.class_only for part in parts))


def _limited(shape: Shape, limits: tuple[msgspec.Meta, ...]) -> Shape:
    if shape.kind == "union":
        return replace(shape, parts=tuple(_limited(option, limits) for option in shape.parts))
    if shape.kind == "null" or not limits:
        return shape
    base = shape.type if shape.kind in ("scalar", "list", "mapping") else Any
    try:
        for meta in limits:
            msgspec.json.Decoder(Annotated[base, meta])
    except TypeError:
        raise Undecodable(f"{meta!r} does not apply to {_wanted(shape)}; put it on a type that it fits") from None
    return replace(shape, limits=shape.limits + limits)


def substituted(hint: Any, bound: Mapping[Any, Any]) -> Any:
    """`hint` with its type variables replaced by what they are `bound` to."""
    if isinstance(hint, TypeVar):
        return bound.get(hint, hint)
    if bound and typing.get_origin(hint) and getattr(hint, "__parameters__", ()):
        return hint[tuple(bound.get(variable, variable) for variable in hint.__parameters__)]
    return hint


def camel_case(name: str) -> str:
    first, *others = name.strip("_").split("_")
    return first + "".join(word[:1].upper() + word[1:] for word in others)


@functools.cache
def fields_of(record: Any) -> Mapping[str, Field]:
    """The fields of a dataclass or Struct, by key."""
    cls = typing.get_origin(record) or record
    bound = dict(zip(getattr(cls, "__parameters__", ()), typing.get_args(record), strict=False))
    try:
        hints = typing.get_type_hints(cls, include_extras=True)
    except Exception as error:
        fix = "define or import each type at the top level of its module"
        raise Undecodable(f"the annotations of {cls.__name__} cannot be read ({error}); {fix}") from None
    found: dict[str, Field] = {}
    declared: Iterable[Any]
    if issubclass(cls, msgspec.Struct):
        declared, config = msgspec.structs.fields(cls), cls.__struct_config__
        if tag := config.tag_field:
            found[tag] = Field(tag, tag, Shape("choice", (config.tag,)), lambda: config.tag, is_tag=True)
    else:
        declared = [field for field in dataclasses.fields(cls) if field.init]
    for field in declared:
        renamed = getattr(field, "encode_name", field.name)
        key = camel_case(renamed) if renamed == field.name else renamed
        if key in found:
            raise Undecodable(f"two fields of {cls.__name__} are both written {key!r}; rename one")
        try:
            shape = shape_of(substituted(hints[field.name], bound))
        except Undecodable as error:
            raise Undecodable(f"{cls.__name__}.{field.name}: {error}") from None
        if field.default is None and shape.kind != "any":
            shape = _union([shape, _NULL])
        found[key] = Field(field.name, key, shape, _default_of(field))
    return found


def _default_of(field: Any) -> Callable[[], Any] | None:
    absent = (dataclasses.MISSING, msgspec.NODEFAULT)
    if field.default_factory not in absent:
        return typing.cast("Callable[[], Any]", field.default_factory)
    return None if any(field.default is mark for mark in absent) else lambda: field.default


def records_in(shape: Shape, within: tuple[Any, ...] = ()) -> list[Any]:
    """Every record type that `shape` reaches. Raises Undecodable if any of them is."""
    if shape.kind != "record":
        return [record for part in shape.parts for record in records_in(part, within)]
    # Through a union, a small claim could then take exponential time to decode.
    if shape.type in within:
        raise Undecodable(f"{shape.type.__name__} contains itself; use a flat list, or a dict for the free-form part")
    inner = (records_in(field.shape, (*within, shape.type)) for field in fields_of(shape.type).values())
    return [shape.type, *(record for records in inner for record in records)]


def field_for(record: Any, key: object) -> Field | None:
    """The field that `key` names, in either spelling."""
    fields = fields_of(record)
    return fields.get(str(key)) or next((field for field in fields.values() if field.name == key), None)


# Messages


def dotted(path: KeyPath) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in path).removeprefix(".")


def suggestion(word: str, known: Iterable[str]) -> str:
    """The fix for a word that is none of `known`."""
    import difflib

    by_lower_case = {choice.lower(): choice for choice in known}
    if close := difflib.get_close_matches(word[:80].lower(), by_lower_case, n=1):
        return f"did you mean {by_lower_case[close[0]]!r}?"
    return f"use one of {', '.join(by_lower_case.values())}" if by_lower_case else "remove it"


def unknown_key(path: KeyPath, key: str, known: Iterable[str]) -> Invalid:
    where = f" in {dotted(path)}" if path else ""
    return Invalid((*path, key), f"unknown key {key!r:.80}{where}; {suggestion(key, known)}")


def _wanted(shape: Shape) -> str:
    if shape.kind == "union":
        return " or ".join(dict.fromkeys(_wanted(option) for option in shape.parts if option.kind != "null"))
    if shape.kind == "choice":
        return " or ".join(repr(encode(choice)) for choice in shape.type)
    if shape.kind == "scalar":
        noun = _WORDS.get(shape.type, f"a {shape.type.__name__.lower()}, as text")
    else:
        nouns = {"list": "a list", "tuple": f"a list of {len(shape.parts)}", "null": "null", "any": "a value"}
        noun = nouns.get(shape.kind, "a mapping")
    bounds = [(text, getattr(meta, name)) for meta in shape.limits for name, text in _LIMITS.items()]
    rules = " and ".join(text.format(bound) for text, bound in bounds if bound is not None)
    return f"{noun}, {rules}" if rules else noun


def _mismatch(shape: Shape, data: Any, path: KeyPath) -> Invalid:
    fix = f"use {_wanted(shape)}"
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


def _refusal(record: Any, data: Mapping[str, Any], path: KeyPath, error: Exception) -> Invalid:
    """A class's own objection. One that starts like "field: " or "field.key: " is placed at that value."""
    text = str(error) if isinstance(error, ValueError) and str(error) else explain(error)
    subject, colon, reason = text.partition(": ")
    name, _, rest = subject.partition(".")
    if colon and (field := field_for(record, name)):
        key = field.name if field.name in data else field.key
        path, text = (*path, key, *([rest] if rest else [])), reason
    return Invalid(path, f"{dotted(path)}: {text}" if path else text)


# Decoding and encoding


def _is_null(data: object) -> bool:
    return data is None or (isinstance(data, Written) and data.value is None)


def options_for(shape: Shape, data: object) -> list[Shape]:
    """The options of a union (or else `shape` itself) that have the form of `data`: a mapping, a list or a scalar."""
    kinds = ("scalar", "choice")
    if isinstance(data, Mapping) or (not isinstance(data, Written) and _is_record(type(data))):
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
        raise _mismatch(shape, data, path)
    if shape.kind == "record":
        return _decode_record(shape, data, path)
    try:
        value = _decode_plain(shape, data, path)
        for meta in shape.limits:
            msgspec.convert(value, Annotated[type(value), meta])
    except (ValueError, TypeError, OverflowError, msgspec.ValidationError):
        raise _mismatch(shape, data, path) from None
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
        elif isinstance(reading, str) and shape.type not in _WORDS:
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
    raise _mismatch(shape, data, path)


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
        raise _mismatch(shape, data, path)
    written = spelled(shape.type, data, path)
    arguments = {}
    for field in fields_of(shape.type).values():
        if (key := written.get(field.key)) is None:
            if field.default is None:
                missing = (*path, field.key)
                raise Invalid(missing, f"{dotted(missing)} is missing; set it to {_wanted(field.shape)}")
            continue
        left_empty = isinstance(data[key], Written) and data[key].value is None
        if left_empty and field.default and _NULL not in field.shape.parts:
            continue
        value = decode(field.shape, data[key], (*path, key))
        if not field.is_tag:
            arguments[field.name] = value
    try:
        return cls(**arguments)
    except Exception as error:
        raise _refusal(shape.type, data, path, error) from None


def encode(value: Any) -> Any:
    """The JSON that decodes to `value`. Raises TypeError if there is none."""
    if _is_record(type(value)):
        fields = fields_of(type(value)).values()  # type: ignore[arg-type]
        return {f.key: f.shape.type[0] if f.is_tag else encode(getattr(value, f.name)) for f in fields}
    if isinstance(value, Mapping):
        return {str(encode(key)): encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [encode(item) for item in value]
    return str(value) if isinstance(value, pathlib.PurePath) else msgspec.to_builtins(value)
