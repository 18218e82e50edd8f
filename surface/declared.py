"""What can be read off the code's own declarations: commands, schemas, and the names of rules and events."""

import ast
import enum
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_type_hints

import typer
import yaml

import devlet
from devlet.checker.rules import RULES
from devlet.cli.app import app
from devlet.config.importing import BUILT_IN, import_driver
from devlet.config.json_schema import config_schema, schema_of
from devlet.deploy.presets import PRESETS
from devlet.drivers.compatible.generic_settings import Resource
from devlet.drivers.compatible.smarter import Rule
from devlet.drivers.computedomain.definitions import domain_definition, member_definition
from devlet.drivers.computedomain.names import Names
from devlet.drivers.mock import SimpleSettings
from devlet.model.schema import fields_of, shape_of

SOURCE = Path(devlet.__file__).parent
CHART = Path(__file__).parent.parent / "chart/devlet"


def lines() -> Iterator[str]:
    for section in (_commands, _config, _other_formats, _parameters, _custom_resources, _chart, _fixtures):
        yield from section()
    yield from (f"check rule {name}" for name in RULES)
    yield from (f"doctor check {name}" for name in _first_arguments("doctor", "ok", "finding", "not_checked"))
    yield from (f"event {reason}" for reason in _first_arguments("agent", "Notice"))
    yield from (f"json log .{each.arg}" for call in _calls(".", "about") for each in call.keywords if each.arg)


def _choices(hint: Any) -> list[str]:
    kinds = (kind for kind in (hint, *get_args(hint)) if isinstance(kind, enum.EnumType))
    return [choice for kind in kinds for choice in map(str, kind)]


def _commands() -> Iterator[str]:
    top: Any = typer.main.get_command(app)
    for name, command in {"devlet": top, **{f"devlet {n}": each for n, each in top.commands.items()}}.items():
        yield f"command {name}"
        hints = get_type_hints(inspect.unwrap(command.callback))
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            spellings = [f"argument {arguments.index(each) + 1}"] if each in arguments else each.opts
            variables = [each.envvar] if isinstance(each.envvar, str) else each.envvar or ()
            facts = [f"reads ${variable}" for variable in variables]
            facts += [f"takes {choice}" for choice in _choices(hints.get(each.name))]
            facts += [f"defaults to {each.default}"] * bool(each.default) + ["is repeatable"] * each.multiple
            yield from (f"command {name} {spelling}" + " (required)" * each.required for spelling in spellings)
            yield from (f"command {name} {spellings[0]} {fact}" for fact in facts)
    yield from (f"command devlet manifests --preset takes {preset}" for preset in PRESETS)


def _keys(schema: Any, path: str) -> Iterator[str]:
    """Of a JSON Schema. `[]` is any item of a list, and `*` any key of a mapping."""
    if not isinstance(schema, dict):
        return
    yield from (f"{path} takes {json.dumps(value)}" for value in schema.get("enum", ()) if value is not None)
    if "default" in schema:
        yield f"{path} defaults to {json.dumps(schema['default'])}"
    for key, part in schema.get("properties", {}).items():
        if part is not True:
            place = path + key if path.endswith(" ") else f"{path}.{key}"
            yield place + " (required)" * (key in schema.get("required", ()))
            yield from _keys(part, place)
    for option in schema.get("anyOf", ()):
        # Where a value may stand alone or in a list, its keys are listed once.
        is_one_or_many = len(schema["anyOf"]) > 1 and "items" in option
        yield from [f"{path} takes a list", *_keys(option["items"], path)] if is_one_or_many else _keys(option, path)
    yield from _keys(schema.get("items"), f"{path}[]")
    yield from _keys(schema.get("additionalProperties"), f"{path}.*")


def _config() -> Iterator[str]:
    schema = config_schema()
    yield from _keys(schema, "config ")
    for name, definition in schema["definitions"].items():
        yield f"config type {name}"
        yield from _keys(definition, f"config type {name}: ")


def _other_formats() -> Iterator[str]:
    formats = {
        "generic-device-plugin": Resource,
        "smarter-device-manager": Rule,
        "simple-device-plugin": SimpleSettings,
    }
    for name, record in formats.items():
        yield from _keys(schema_of(shape_of(record)), f"config of {name}: ")


def _parameters() -> Iterator[str]:
    """What claims may say to the built-in drivers."""
    for name in BUILT_IN:
        [params] = get_args(vars(import_driver(name, Path()))["__orig_bases__"][0])
        if params is not type(None):
            yield from (f"parameter {name}: {key}" for key in fields_of(params))


def _custom_resources() -> Iterator[str]:
    for definition in (domain_definition, member_definition):
        spec = definition(Names("example.com"))["spec"]
        for version in spec["versions"]:
            yield from _keys(version["schema"]["openAPIV3Schema"], f"kind {spec['names']['kind']} {version['name']}: ")


def _chart() -> Iterator[str]:
    yield from _keys(json.loads((CHART / "values.schema.json").read_text()), "chart ")
    for key, value in yaml.safe_load((CHART / "values.yaml").read_text()).items():
        if value:
            yield f"chart {key} defaults to {json.dumps(value)}"


def _fixtures() -> Iterator[str]:
    for node in ast.parse((SOURCE / "testing/plugin.py").read_bytes()).body:
        if isinstance(node, ast.FunctionDef) and any("fixture" in ast.unparse(each) for each in node.decorator_list):
            yield f"pytest fixture {node.name}"


def _calls(folder: str, *functions: str) -> Iterator[ast.Call]:
    for file in (SOURCE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in functions:
                yield node


def _first_arguments(folder: str, *functions: str) -> Iterator[str]:
    """The texts that calls of these functions begin with."""
    parts = (part for call in _calls(folder, *functions) for first in call.args[:1] for part in ast.walk(first))
    return (part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str))
