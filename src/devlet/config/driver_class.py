"""Checks a driver's class when it is loaded: its hooks' signatures, its attributes and the type of its settings.

A mistake here would otherwise show only when a pod first needs the hook. Each message starts with the file and line in
the driver's source, because that is what its author must change.
"""

import ast
import inspect
import math
import os
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

from devlet.core.params import ParamsSchema
from devlet.model import schema
from devlet.model.allocation import DEVICE_PLUGIN, DRA
from devlet.model.driver import Driver
from devlet.model.errors import ConfigError
from devlet.model.names import printable

_HOOKS = ("discover", "prepare", "release", "attach", "detach", "start", "stop", "monitor", "device_metrics")
_ARGUMENTS = {
    **dict.fromkeys(("prepare", "release"), ("allocation",)),
    **dict.fromkeys(("attach", "detach"), ("allocation", "sandbox")),
    "device_metrics": ("devices",),
}


def source_place(cls: type, attribute: str = "") -> str:
    """Return FILE:LINE of the statement that sets `attribute` in the class or a base, or else of the class."""
    setters = (base for base in cls.__mro__ if attribute in vars(base) or attribute in inspect.get_annotations(base))
    if (owner := next(setters, cls)) is Driver:
        owner = cls
    try:
        lines, first = inspect.getsourcelines(owner)
        file = inspect.getfile(owner)
        # The source of a nested class is indented, and parses only as the body of another statement.
        indented = lines[0][0].isspace()
        tree = ast.parse("if 1:\n" * indented + "".join(lines))
    except (OSError, TypeError, SyntaxError):
        return f"{owner.__module__}:{owner.__qualname__}"
    definition = next(node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    line = next((node.lineno for node in definition.body if _name_set_by(node) == attribute), definition.lineno)
    return f"{file}:{first + line - 1 - indented}"


def _name_set_by(node: ast.stmt) -> str | None:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return getattr(node.targets[0] if isinstance(node, ast.Assign) else node.target, "id", None)
    return getattr(node, "name", None)


def class_error(cls: type, attribute: str, text: object) -> ConfigError:
    return ConfigError(printable(f"{source_place(cls, attribute)}: {text}"))


def check_class(cls: type[Driver[Any]]) -> None:
    for attribute, problem in _problems(cls):
        raise class_error(cls, attribute, problem)
    try:
        ParamsSchema(cls)
    except ConfigError as error:
        raise class_error(cls, "", error) from None


def _accepts_arguments(function: Any, count: int) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(count))
    except TypeError:
        return False
    return True


def _problems(cls: type[Driver[Any]]) -> Iterator[tuple[str, str]]:
    if cls.discover is Driver.discover:
        yield "", f"{cls.__name__} has no discover(); add one that yields a devlet.Device for each device"
    if not _accepts_arguments(cls.__init__, 1):
        yield "__init__", f"{cls.__name__}() needs arguments; take none, and read self.settings in start()"
    for name in _HOOKS:
        hook = inspect.getattr_static(cls, name)
        arguments = ("self", *_ARGUMENTS.get(name, ()))
        if not callable(getattr(cls, name)) or (
            inspect.isfunction(hook) and not _accepts_arguments(hook, len(arguments))
        ):
            yield name, f"{cls.__name__}.{name} cannot be called as a hook; write 'def {name}({', '.join(arguments)})'"
    apis: Any = cls.apis
    if not (isinstance(apis, list | tuple) and apis and all(api in (DEVICE_PLUGIN, DRA) for api in apis)):
        yield "apis", f"apis is {apis!r:.80}; use a list of {DEVICE_PLUGIN!r}, {DRA!r} or both"
    # A property may depend on the settings, so it has no value to check yet.
    seconds: Any = cls.rescan_seconds
    if not hasattr(seconds, "__get__") and not (type(seconds) in (int, float) and 0 < seconds < math.inf):
        yield "rescan_seconds", f"rescan_seconds is {seconds!r:.80}; use a number above 0"
    paths: Any = cls.watch_paths
    if not hasattr(paths, "__get__") and not (isinstance(paths, list | tuple) and all(map(_is_absolute, paths))):
        yield "watch_paths", f"watch_paths is {paths!r:.80}; use a list of absolute paths, such as ['/dev']"
    subsystems: Any = cls.watch_subsystems
    if isinstance(subsystems, str):
        yield "watch_subsystems", f"watch_subsystems is {subsystems!r:.80}; use a list, such as ['usb']"


def _is_absolute(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and os.path.isabs(path)


def settings_shape(cls: type[Driver[Any]]) -> schema.Shape | None:
    """Describe the dataclass that the class's `settings` is annotated with. Return None if it takes no settings."""
    owner = next(base for base in cls.__mro__ if "settings" in inspect.get_annotations(base))
    if owner is Driver:
        return None
    # Only this annotation is evaluated. The others may use names that are imported only for a type checker.
    holder = types.SimpleNamespace(__annotations__={"settings": inspect.get_annotations(owner)["settings"]})
    module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        shape = schema.shape_of(typing.get_type_hints(holder, module, dict(vars(owner)))["settings"])
        if shape.kind != "record":
            raise schema.Undecodable("its type is not a dataclass; annotate it with one")
        schema.records_in(shape)
    except schema.Undecodable as error:
        raise class_error(cls, "settings", f"{cls.__name__}.settings cannot be used: {error}") from None
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        text = f"the type of {cls.__name__}.settings cannot be found ({error}); define it at the module's top level"
        raise class_error(cls, "settings", text) from None
    return shape
