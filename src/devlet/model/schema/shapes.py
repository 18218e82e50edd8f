"""Describes a type annotation as a `Shape`: a small tree that says which data the type accepts.

The decoder, the error messages and the JSON Schema all read shapes, so only this module deals with Python's `typing`.
A "record" here is a dataclass or a msgspec Struct. Its fields have camelCase keys, and their Python names are accepted
too. `encode` turns a typed value back into JSON, and `Written` is a scalar from a config file that has no type yet.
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
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from devlet.model.driver import ClassOnly


class Undecodable(Exception):
    """The type itself cannot be used, whatever the data. This is a mistake of the driver's author."""


class Shape(msgspec.Struct, frozen=True):
    kind: Literal["any", "null", "scalar", "choice", "union", "list", "tuple", "mapping", "record"]
    type: Any = None
    parts: tuple["Shape", ...] = ()
    """A union's options, a list's item, a tuple's items, or a mapping's key and value."""
    limits: tuple[msgspec.Meta, ...] = ()
    class_only: bool = False


class Field(msgspec.Struct, frozen=True):
    name: str
    key: str
    shape: Shape
    default: Callable[[], Any] | None
    is_tag: bool = False
    """True for the tag of a tagged Struct, which is in the data but is not an argument of the constructor."""


ANY = Shape("any")
NULL = Shape("null")
_COLLECTIONS = {abc.Sequence: tuple, abc.Set: frozenset, list: list, set: set, frozenset: frozenset}
WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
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


def is_record(cls: object) -> bool:
    return isinstance(cls, type) and (dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct))


def shape_of(hint: Any) -> Shape:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Annotated:
        limits = tuple(mark for mark in arguments if isinstance(mark, msgspec.Meta))
        shape = _limited(shape_of(arguments[0]), limits)
        return msgspec.structs.replace(
            shape, class_only=shape.class_only or any(ClassOnly in (m, type(m)) for m in arguments)
        )
    if hint in (Any, object) or isinstance(hint, TypeVar):
        return ANY
    if hint in (None, types.NoneType):
        return NULL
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
    if is_record(origin):
        return Shape("record", hint)
    if isinstance(hint, enum.EnumMeta):
        return Shape("choice", tuple(hint))
    if hint in WORDS or hint is pathlib.Path or getattr(hint, "__name__", "") in _PARSED_BY_MSGSPEC:
        return Shape("scalar", hint)
    name = getattr(hint, "__name__", hint)
    raise Undecodable(f"{name} cannot be read from data; use a dataclass, list, dict, str, int, float, bool or Literal")


def _union(parts: list[Shape]) -> Shape:
    options = tuple(option for part in parts for option in (part.parts if part.kind == "union" else (part,)))
    # The whole union takes the mark. Otherwise a claim could set an `Annotated[T, ClassOnly] | None` to null.
    return Shape("union", parts=options, class_only=any(part.class_only for part in parts))


def _limited(shape: Shape, limits: tuple[msgspec.Meta, ...]) -> Shape:
    if shape.kind == "union":
        return msgspec.structs.replace(shape, parts=tuple(_limited(option, limits) for option in shape.parts))
    if shape.kind == "null" or not limits:
        return shape
    base = shape.type if shape.kind in ("scalar", "list", "mapping") else Any
    try:
        for meta in limits:
            msgspec.json.Decoder(Annotated[base, meta])
    except TypeError:
        raise Undecodable(f"{meta!r} does not apply to {wanted(shape)}; put it on a type that it fits") from None
    return msgspec.structs.replace(shape, limits=shape.limits + limits)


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
            shape = _union([shape, NULL])
        found[key] = Field(field.name, key, shape, _default_of(field))
    return found


def _default_of(field: Any) -> Callable[[], Any] | None:
    absent = (dataclasses.MISSING, msgspec.NODEFAULT)
    if field.default_factory not in absent:
        return typing.cast("Callable[[], Any]", field.default_factory)
    return None if any(field.default is mark for mark in absent) else lambda: field.default


def records_in(shape: Shape, within: tuple[Any, ...] = ()) -> list[Any]:
    """Every record type that `shape` reaches. Raises `Undecodable` if one of them cannot be used."""
    if shape.kind != "record":
        return [record for part in shape.parts for record in records_in(part, within)]
    # With a recursive type inside a union, a small claim could take exponential time to decode.
    if shape.type in within:
        raise Undecodable(f"{shape.type.__name__} contains itself; use a flat list, or a dict for the free-form part")
    inner = (records_in(field.shape, (*within, shape.type)) for field in fields_of(shape.type).values())
    return [shape.type, *(record for records in inner for record in records)]


def field_for(record: Any, key: object) -> Field | None:
    """The field that `key` names, in either spelling."""
    fields = fields_of(record)
    return fields.get(str(key)) or next((field for field in fields.values() if field.name == key), None)


def wanted(shape: Shape) -> str:
    """Describe in words what `shape` accepts, for a message."""
    if shape.kind == "union":
        return " or ".join(dict.fromkeys(wanted(option) for option in shape.parts if option.kind != "null"))
    if shape.kind == "choice":
        return " or ".join(repr(encode(choice)) for choice in shape.type)
    if shape.kind == "scalar":
        noun = WORDS.get(shape.type, f"a {shape.type.__name__.lower()}, as text")
    else:
        nouns = {"list": "a list", "tuple": f"a list of {len(shape.parts)}", "null": "null", "any": "a value"}
        noun = nouns.get(shape.kind, "a mapping")
    bounds = [(text, getattr(meta, name)) for meta in shape.limits for name, text in _LIMITS.items()]
    rules = " and ".join(text.format(bound) for text, bound in bounds if bound is not None)
    return f"{noun}, {rules}" if rules else noun


def encode(value: Any) -> Any:
    """The JSON that decodes to `value`. Raises TypeError if there is none."""
    if is_record(type(value)):
        fields = fields_of(type(value)).values()  # type: ignore[arg-type]
        return {f.key: f.shape.type[0] if f.is_tag else encode(getattr(value, f.name)) for f in fields}
    if isinstance(value, Mapping):
        return {str(encode(key)): encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [encode(item) for item in value]
    return str(value) if isinstance(value, pathlib.PurePath) else msgspec.to_builtins(value)


class Written(msgspec.Struct, frozen=True):
    """A scalar from a text file. `value` is what it means where no one type is asked for."""

    text: str
    value: str | int | float | bool | None
    quoted: bool = False


def read_scalar(text: str) -> Written:
    """Read a scalar by YAML 1.2's core rules, with exceptions that stay text.

    Numbers with leading zeros and octal numbers are usually IDs, and infinity has no form in JSON.
    """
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
