"""Describes the config file as a JSON Schema for editors, from the same dataclasses that the loader fills.

An editor decides the type of a YAML scalar from how it is written, so `0403` is a number and `"8"` is text. The loader
decides from the key. Each scalar type here therefore accepts every spelling that the loader accepts. The schema errs
towards accepting: it cannot express what a dataclass checks in `__post_init__`.
"""

from pathlib import Path
from typing import Any

from devlet.config.driver_class import settings_shape
from devlet.config.entry_keys import EntryKeys
from devlet.config.importing import import_driver
from devlet.config.loading import ENTRIES_LIMIT
from devlet.drivers import BUILT_IN, PRESET_CLASSES
from devlet.model.extensions import ReplacesPlugin
from devlet.model.names import LABEL_LIMIT
from devlet.model.schema import Field, Shape, encode, fields_of

Json = dict[str, Any]

_NUMBER_LIMITS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}
_TEXT_LIMITS = {"pattern": "pattern", "min_length": "minLength", "max_length": "maxLength"}
_LIST_LIMITS = {"min_length": "minItems", "max_length": "maxItems"}
_MAPPING_LIMITS = {"min_length": "minProperties", "max_length": "maxProperties"}
_DOMAIN = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
_ENTRY_KEYS: dict[str, Json] = {
    "name": {"description": "The DRA driver name.", "pattern": _DOMAIN, "maxLength": LABEL_LIMIT},
    "api": {"description": "Which of the kubelet's APIs to serve. Default: all that the driver can."},
    "domain": {"description": "The prefix of its Device Plugin API resources. Default: the name.", "pattern": _DOMAIN},
    "when": {"description": "The nodes that the entry is for: any of the names (globs), and all of the labels."},
    "sharePolicy": {"description": "Whether the Device Plugin API fills the least used devices first, or the most."},
    "evictAfterSeconds": {"description": "Evict the pods that hold a device that has been faulty or missing so long."},
    "onReplug": {"description": "Whether to restart a container whose device has come back with other nodes."},
    "deleteRejectedPods": {"description": "Delete a ReplicaSet's pods that the kubelet rejects, as after a reboot."},
    "podMetrics": {"description": "Serve a metric that names the pods that hold each device."},
    "metadataFile": {"description": "Mount the standard file of device metadata into containers with a claim."},
    "prepareBeforeBinding": {"description": "Prepare a claim when it is allocated, while the scheduler waits."},
    "extendedResources": {"description": "By resource, the name in pods' limits that DRA is to serve."},
    "allowedNamespaces": {"description": "By resource, the namespaces that may use it. Both may be globs."},
}


def config_schema() -> Json:
    """Return the schema in draft 7, which is the newest draft that every common editor supports in full."""
    own = {key: _field(field) | _ENTRY_KEYS[key] for key, field in fields_of(EntryKeys).items()}
    kind = {
        "description": "A built-in driver, an entry point in devlet.drivers, module:Class or FILE.py:Class.",
        "type": "string",
        "examples": list(BUILT_IN),
    }
    presets = {f"{name}-{key}": each for name, classes in PRESET_CLASSES.items() for key, each in classes.items()}
    entry = {
        "type": "object",
        "required": ["type"],
        "properties": {"type": kind, **own},
        "allOf": [_if_key("type", name, _entry_of(name)) for name in BUILT_IN],
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "devlet config",
        "type": "object",
        "required": ["drivers"],
        "properties": {"drivers": {"type": "array", "minItems": 1, "maxItems": ENTRIES_LIMIT, "items": entry}},
        "patternProperties": {"^x-": {"description": "devlet ignores this key, so it can hold YAML anchors."}},
        "additionalProperties": False,
        "definitions": {
            name: _built_in(reference, dict.fromkeys(["type", *own], True))
            for name, reference in (BUILT_IN | presets).items()
        },
    }


def _if_key(key: str, value: str, then: Json) -> Json:
    return {"if": {"required": [key], "properties": {key: {"const": value}}}, "then": then}


def _entry_of(name: str) -> Json:
    schema: Json = {"$ref": f"#/definitions/{name}"}
    for preset in PRESET_CLASSES.get(name, ()):
        schema = _if_key("preset", preset, {"$ref": f"#/definitions/{name}-{preset}"}) | {"else": schema}
    return schema


def _built_in(name: str, own_keys: Json) -> Json:
    """Describe the entries of one built-in driver. `own_keys` are listed so that they do not count as unknown."""
    driver = import_driver(name, Path())
    shape = settings_shape(driver)
    schema = _record(shape.type if shape else None)
    schema["properties"] = own_keys | schema["properties"]
    if not hasattr(driver, "name") and not issubclass(driver, ReplacesPlugin):
        schema["required"] = ["name", *schema.get("required", [])]
    return schema


def schema_of(shape: Shape) -> Json:
    return _structure(shape) | _limits(shape, {"description": "description"})


def _structure(shape: Shape) -> Json:
    parts = [schema_of(part) for part in shape.parts]
    match shape.kind:
        case "any":
            return {}
        case "null":
            return {"type": "null"}
        case "scalar":
            return _scalar(shape)
        case "choice":
            values = [encode(choice) for choice in shape.type]
            return {"enum": [*values, *(str(value) for value in values if type(value) is int)]}
        case "union":
            return _any_of(parts)
        case "list":
            return {"type": "array", "items": parts[0], **_limits(shape, _LIST_LIMITS)}
        case "tuple":
            return {"type": "array", "items": parts, "minItems": len(parts), "maxItems": len(parts)}
        case "mapping":
            return {"type": "object", "additionalProperties": parts[1], **_limits(shape, _MAPPING_LIMITS)}
        case "record":
            schema = _record(shape.type)
            return schema if "required" in schema else _or_null(schema)


def _limits(shape: Shape, keywords: dict[str, str]) -> Json:
    given = ((keyword, getattr(meta, name)) for meta in shape.limits for name, keyword in keywords.items())
    return {keyword: value for keyword, value in given if value is not None}


def _scalar(shape: Shape) -> Json:
    """JSON Schema applies `pattern` only to text and `minimum` only to numbers, so one schema can have both."""
    if shape.type is bool:
        words = "true|True|TRUE|false|False|FALSE|[Yy][Ee][Ss]|[Nn][Oo]|[Oo][Nn]|[Oo][Ff][Ff]"
        return {"type": ["boolean", "string"], "pattern": f"^({words})$"}
    if shape.type in (int, float):
        kind, digits = ("integer", "[0-9]+") if shape.type is int else ("number", "[0-9.]+([eE][-+]?[0-9]+)?")
        pattern = f"^([-+]?{digits}|0x[0-9a-fA-F]+)$"
        return {"type": [kind, "string"], "pattern": pattern, **_limits(shape, _NUMBER_LIMITS)}
    # Without quotes, the USB IDs 0403 and 1e10 are numbers to an editor.
    return {"type": ["string", "number", "boolean"], **_limits(shape, _TEXT_LIMITS)}


def _record(record: Any) -> Json:
    fields = list(fields_of(record).values()) if record else []
    schema: Json = {"type": "object", "properties": {field.key: _field(field) for field in fields}}
    # The snake_case spelling of a key is valid too. It is given as a pattern, so that an editor does not suggest it.
    if others := {f"^{field.name}$": _field(field) for field in fields if field.name != field.key}:
        schema["patternProperties"] = others
    needed = [field for field in fields if field.default is None]
    if required := [field.key for field in needed if field.name == field.key]:
        schema["required"] = required
    if either := [(field.key, field.name) for field in needed if field.name != field.key]:
        schema["allOf"] = [{"anyOf": [{"required": [key]} for key in keys]} for keys in either]
    return schema | {"additionalProperties": False}


def _field(field: Field) -> Json:
    schema = schema_of(field.shape)
    if field.default is None:
        return schema
    default = field.default()
    return _or_null(schema) | ({"default": default} if isinstance(default, str | int | float) else {})


def _any_of(options: list[Json]) -> Json:
    """Editors explain a mistake far better without `anyOf`, so a type that is merely optional does not use it."""
    others = [option for option in options if option != {"type": "null"}]
    schema = others[0] if len(others) == 1 else {"anyOf": others}
    return schema if others == options else _or_null(schema)


def _or_null(schema: Json) -> Json:
    """Also accept null, because a key with no value stands for its default."""
    for keyword, empty in (("type", "null"), ("enum", None), ("anyOf", {"type": "null"})):
        if keyword in schema:
            allowed = schema[keyword] if isinstance(schema[keyword], list) else [schema[keyword]]
            return schema | {keyword: allowed if empty in allowed else [*allowed, empty]}
    return schema
