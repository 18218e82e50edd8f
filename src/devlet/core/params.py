"""Builds the `allocation.params` that a driver's hooks get, from the opaque configs in a ResourceClaim.

A driver declares its parameters as a dataclass. Their values are merged from three layers, of which the later wins: the
dataclass's defaults, the DeviceClass, and the claim. The result is stored as JSON with the allocation, and each hook
gets a fresh object that is built from that JSON.

A pod's author writes the claim's layer, so it is untrusted. Its size and depth are checked before it is walked, and it
may not change a field that is marked `ClassOnly`.
"""

import contextlib
import json
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from devlet.model import schema
from devlet.model.driver import Driver
from devlet.model.errors import ConfigError, Rejected, explain
from devlet.model.names import printable
from devlet.model.schema import Invalid, KeyPath, Shape, decode, dotted, encode, fields_of

# This is Kubernetes' own limit on one opaque config. API servers enforce it only from 1.32.
BYTES_LIMIT = 10 * 1024
DEPTH_LIMIT = 32

_CLASS, _CLAIM = "the DeviceClass", "the claim"
# Kubernetes asks that opaque configs have these keys. They are ignored unless the driver has fields for them.
_TYPE_META = ("apiVersion", "kind")


@dataclass
class _NoParams:
    pass


class ParamsSchema:
    def __init__(self, driver: type[Driver[Any]]) -> None:
        try:
            self._shape = schema.shape_of(_params_type(driver, {}) or _NoParams)
            if self._shape.kind not in ("record", "mapping"):
                raise schema.Undecodable("they are a JSON object; put a dataclass in devlet.Driver[...]")
            for record in schema.records_in(self._shape):
                _check_defaults(record)
        except schema.Undecodable as error:
            raise ConfigError(f"the parameters of {driver.__name__} cannot be used: {error}") from None

    def merge(self, from_class: Sequence[object], from_claim: Sequence[object]) -> dict[str, Any]:
        """Return the complete parameters as JSON. Raises `Rejected` if they are not valid."""
        setters: dict[KeyPath, str] = {}
        merged: dict[str, Any] = _overlay(self._shape, None, {}, (), {})
        for layer in from_class:
            merged = self._add(merged, layer, _CLASS, setters)
        fixed = dict(_class_only(self._shape, merged))
        for layer in from_claim:
            merged = self._add(merged, layer, _CLAIM, setters)
        left = dict(_class_only(self._shape, merged))
        for path, value in fixed.items():
            if path not in left or left[path] != value:
                raise _rejected(_CLAIM, f"only a DeviceClass may change {dotted(path)}; do not replace what holds it")
        try:
            decode(self._shape, merged)
        except Invalid as error:
            raise _rejected(setters.get(error.path), error) from None
        return merged

    def names_in(self, layers: Sequence[Any]) -> list[str]:
        """The top-level fields that `layers` set. `merge` must have accepted those layers."""
        keys = {key for layer in layers for key in layer}
        if self._shape.kind != "record":
            return sorted(keys.difference(_TYPE_META))
        return sorted({field.name for key in keys if (field := schema.field_for(self._shape.type, key))})

    def build(self, stored: Mapping[str, Any]) -> Any:
        """Build a fresh value for a hook. This never refuses: a release must run even if the driver has changed."""
        return None if self._shape.type is _NoParams else _best_effort(self._shape, stored)

    def _add(self, merged: dict[str, Any], layer: object, who: str, setters: dict[KeyPath, str]) -> dict[str, Any]:
        touched: dict[KeyPath, None] = {}
        try:
            patch = _copy_within_limits(layer)
            for key in _TYPE_META:
                if self._shape.kind != "record" or not schema.field_for(self._shape.type, key):
                    patch.pop(key, None)
            if patch and self._shape.type is _NoParams:
                raise Invalid((), f"unknown key {next(iter(patch))!r:.80}; this driver takes no parameters, remove it")
            if who == _CLAIM and patch:
                for path, _ in _class_only(self._shape, patch):
                    raise Invalid(path, f"only a DeviceClass may set {dotted(path)}; remove it from the claim")
            result: dict[str, Any] = _overlay(self._shape, merged, patch, (), touched)
        except Invalid as error:
            raise _rejected(who, error) from None
        setters.update(dict.fromkeys(touched, who))
        return result


def _rejected(who: str | None, reason: object) -> Rejected:
    return Rejected(printable(f"bad parameters from {who}: {reason}" if who else f"bad parameters: {reason}"))


def _params_type(cls: type, bound: Mapping[Any, Any]) -> Any:
    """Find the P of `Driver[P]` among the bases of `cls`, at any depth. None if no base gives one."""
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        origin: Any = typing.get_origin(base) or base
        if not (isinstance(origin, type) and issubclass(origin, Driver)):
            continue
        arguments = [schema.substituted(_evaluated(argument, cls), bound) for argument in typing.get_args(base)]
        if origin is not Driver:
            found = _params_type(origin, dict(zip(vars(origin).get("__parameters__", ()), arguments, strict=False)))
        else:
            found = arguments[0] if arguments else None
        if found not in (None, type(None), Any) and not isinstance(found, typing.TypeVar):
            return found
    return None


def _evaluated(hint: Any, cls: type) -> Any:
    if not isinstance(hint, typing.ForwardRef):
        return hint
    name = hint.__forward_arg__
    if (found := getattr(sys.modules.get(cls.__module__), name, None)) is None:
        raise schema.Undecodable(f"{name!r} is not defined; define it at the top level of the module")
    return found


def _check_defaults(record: Any) -> None:
    """Defaults are stored and read back like any other value, so they too must fit."""
    for field in fields_of(record).values():
        try:
            if field.default:
                decode(field.shape, json.loads(json.dumps(encode(field.default()), allow_nan=False)), (field.name,))
        except Exception as error:
            reason = error if isinstance(error, Invalid) else f"{field.name} is not JSON ({explain(error)}); change it"
            raise schema.Undecodable(f"in the defaults of {record.__name__}, {reason}") from None


def _copy_within_limits(layer: object) -> dict[str, Any]:
    """Copy one opaque config. Raises `Invalid` if it is too deep, too large or not a JSON object."""
    if not isinstance(layer, dict):
        raise Invalid((), "they are not a JSON object; write them as keys and values")
    level: list[Any] = [layer]
    for _ in range(DEPTH_LIMIT):
        inside = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inside if isinstance(item, dict | list)]
    if level:
        raise Invalid((), f"they are nested more than {DEPTH_LIMIT} deep; flatten them")
    try:
        text = json.dumps(layer, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except (TypeError, ValueError) as error:
        raise Invalid((), f"they are not JSON ({error}); use JSON values only") from None
    if len(text) > BYTES_LIMIT:
        raise Invalid((), f"they take {len(text)} bytes; keep them within {BYTES_LIMIT}")
    return dict(json.loads(text))


def _children(shape: Shape, data: Any) -> Iterator[tuple[Any, Shape, Any]]:
    """Yield the key, shape and value of each item of a list or mapping. A key that `shape` lacks is left out."""
    if isinstance(data, list):
        parts = shape.parts if shape.kind == "tuple" else (shape.parts or (shape,)) * len(data)
        yield from zip(range(len(data)), parts, data, strict=False)
    elif isinstance(data, Mapping):
        for key, value in data.items():
            if shape.kind != "record":
                yield key, shape.parts[1] if shape.parts else shape, value
            elif field := schema.field_for(shape.type, key):
                yield field.key, field.shape, value


def _class_only(shape: Shape, data: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the values in `data` that only a DeviceClass may set. In a union, a mark on any option counts."""
    if shape.class_only:
        yield path, data
        return
    for option in schema.options_for(shape, data):
        for key, part, child in _children(option, data):
            yield from _class_only(part, child, (*path, key))


def _overlay(shape: Shape, base: Any, patch: Any, path: KeyPath, touched: dict[KeyPath, None]) -> Any:
    """Lay `patch` over `base`, and add each path that it sets to `touched`.

    Objects are merged, and any other value is replaced. The result has its defaults filled in, and camelCase keys.
    """
    touched[path] = None
    options = schema.options_for(shape, patch)
    if not options or not isinstance(patch, dict | list):
        return patch
    if len(options) > 1:
        return _overlay_union(shape, options, base, patch, path, touched)
    [shape] = options
    if isinstance(patch, list):
        items = [_overlay(part, None, item, (*path, index), touched) for index, part, item in _children(shape, patch)]
        return items + patch[len(items) :]
    merged = dict(base) if isinstance(base, dict) else {}
    if shape.kind == "record":
        schema.spelled(shape.type, patch, path)
        for key, field in fields_of(shape.type).items():
            if key not in merged and field.default:
                merged[key] = encode(field.default())
    for key, part, value in _children(shape, patch):
        merged[key] = _overlay(part, merged.get(key), value, (*path, key), touched)
    return merged


def _overlay_union(
    shape: Shape, options: list[Shape], base: Any, patch: Any, path: KeyPath, touched: dict[KeyPath, None]
) -> Any:
    """Where several kinds of object are allowed, the patch amends `base` if it can, and otherwise replaces it."""
    if isinstance(base, dict):
        for option in options:
            with contextlib.suppress(Invalid):
                decode(option, base)
                decode(option, amended := _overlay(option, base, patch, path, touched))
                return amended
    decode(shape, patch, path)
    for option in options[:-1]:
        with contextlib.suppress(Invalid):
            decode(option, patch)
            return _overlay(option, None, patch, path, touched)
    return _overlay(options[-1], None, patch, path, touched)


def _best_effort(shape: Shape, data: Any, default: Any = None) -> Any:
    """Decode as much of `data` as fits `shape`, for parameters that another version of the driver stored.

    A scalar of the right type keeps its stored value, even if it breaks a limit. One of another type gets its default.
    """
    with contextlib.suppress(Invalid):
        return decode(shape, data)
    options = schema.options_for(shape, data)
    if not options or not isinstance(data, Mapping | list):
        choices = (choice for option in options if option.kind == "choice" for choice in option.type)
        same_type = type(data) in (*(option.type for option in options), *map(type, choices))
        return default() if default and not same_type else decode(schema.ANY, data)
    shape = max(options, key=lambda option: schema.likeness(option, data))
    if shape.kind == "record":
        return _best_effort_record(shape.type, {key: value for key, _, value in _children(shape, data)})
    found = {key: _best_effort(part, value) for key, part, value in _children(shape, data)}
    if shape.kind == "mapping":
        return {_best_effort(shape.parts[0], schema.Written(key, key)): value for key, value in found.items()}
    return tuple(found.values()) if shape.type is tuple else list(found.values())


def _best_effort_record(record: Any, data: Mapping[str, Any]) -> Any:
    arguments = {
        field.name: _best_effort(field.shape, data[key], field.default) if key in data else None
        for key, field in fields_of(record).items()
        if not field.is_tag and (key in data or not field.default)
    }
    cls = typing.get_origin(record) or record
    with contextlib.suppress(Exception):
        return cls(**arguments)

    # The class's __post_init__ refuses the stored values, so build a subclass that ignores its error.
    def ignore_objections(self: Any) -> None:
        with contextlib.suppress(Exception):
            cls.__post_init__(self)

    return type(cls)(cls.__name__, (cls,), {"__post_init__": ignore_objections})(**arguments)
