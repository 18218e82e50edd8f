"""Finds the driver class that the `type` of a config entry names.

A `type` is a built-in driver, an entry point, `module:Class` or `FILE.py:Class`. Only the named driver is imported, to
keep the agent small. If importing it fails, the message gives the line in the driver's own code, with no traceback.
"""

import importlib
import os
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from devlet.drivers import BUILT_IN, PRESET_CLASSES
from devlet.model.driver import Driver
from devlet.model.errors import ConfigError, explain
from devlet.model.names import digest, printable
from devlet.model.schema import Invalid, decode, shape_of, suggestion

ENTRY_POINT_GROUP = "devlet.drivers"


def with_preset(reference: str, keys: object) -> str:
    """The reference to the class that an entry's `preset` selects, or else `reference`. Raises Invalid."""
    if not (reference in PRESET_CLASSES and isinstance(keys, dict) and "preset" in keys):
        return reference
    classes, preset = PRESET_CLASSES[reference], decode(shape_of(str), keys["preset"], ("preset",))
    if preset not in classes:
        raise Invalid(("preset",), f"type {reference} has no preset {preset!r:.80}; {suggestion(preset, classes)}")
    return classes[preset]


def import_driver(reference: str, folder: Path) -> type[Driver[Any]]:
    """Return the class for a `type`. A relative FILE.py is looked for in `folder`.

    Raises Invalid if the mistake is in `reference`, and ConfigError if it is in the driver's code.
    """
    if ":" not in reference and not reference.endswith(".py"):
        reference = BUILT_IN.get(reference) or _entry_point(reference)
    source, colon, name = reference.rpartition(":")
    if not colon:
        source, name = name, ""
    module = _run_file(folder / source) if source.endswith(".py") else _import_module(source)
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if _is_driver(found):
        return found  # type: ignore[no-any-return]
    drivers = [key for key, value in vars(module).items() if _is_driver(value)]
    fix = suggestion(name, drivers) if drivers else "define a class there that extends devlet.Driver"
    if not name:
        raise _bad_type(f"no class is named; write it like '{source}:{drivers[0] if drivers else 'Class'}'")
    if found is None:
        raise _bad_type(f"{source} has no class {name!r:.80}; {fix}")
    raise _bad_type(f"{name} in {source} is not a driver; name a class that extends devlet.Driver")


def _bad_type(text: str) -> Invalid:
    return Invalid(("type",), text)


def _is_driver(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Driver) and value is not Driver


def _entry_point(name: str) -> str:
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    installed = {point.name: f"{point.module}:{point.attr or ''}" for point in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in installed:
        fix = suggestion(name, [*BUILT_IN, *installed])
        other = "" if fix.endswith("?") else ", or write FILE.py:Class or module:Class"
        raise _bad_type(f"unknown driver type {name!r:.80}; {fix}{other}")
    return installed[name]


def _import_module(name: str) -> types.ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise _bad_type(f"{name!r:.80} is not a module's name; write FILE.py:Class or module:Class")
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise _bad_type(f"there is no module {name!r}; install it, or name its file as FILE.py:Class") from None
        package = name.partition(".")[0]
        raise _import_failure(name, error, lambda module: module.partition(".")[0] == package) from None


def _run_file(file: Path) -> types.ModuleType:
    """Run `file` without the import system, which would leave bytecode owned by root beside it."""
    try:
        source = file.read_bytes()
    except (OSError, ValueError) as error:
        raise _bad_type(f"cannot read {file} ({getattr(error, 'strerror', error)}); correct the path") from None
    absolute = os.path.abspath(file)
    # The file's own name could hide an installed module. For example, a driver for serial ports may be serial.py.
    name = f"devlet_driver_{digest(absolute + source.hex())}"
    if name in sys.modules:
        return sys.modules[name]
    # The file may import the files beside it. Its folder goes last on the path, so that they hide no module either.
    if (folder := os.path.dirname(absolute)) not in sys.path:
        sys.path.append(folder)
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = absolute
    try:
        exec(compile(source, absolute, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise _import_failure(absolute, error, name.__eq__) from None
    return module


def _import_failure(source: str, error: BaseException, is_own_module: Callable[[str], bool]) -> ConfigError:
    """Report `error` at the last line of the traceback that is in one of the driver's own modules."""
    place = f"{source}:1"
    for frame, line in traceback.walk_tb(error.__traceback__):
        if is_own_module(frame.f_globals.get("__name__", "")):
            place = f"{frame.f_code.co_filename}:{line}"
    if isinstance(error, SyntaxError):
        if error.filename and os.path.exists(error.filename):
            place = f"{error.filename}:{error.lineno or 1}"
        text = f"syntax error: {error.msg}; correct this line"
    elif isinstance(error, ImportError):
        text = f"{error}; correct the import, or install what it needs for {sys.executable}"
    else:
        text = f"importing the driver raised {explain(error)}; correct it, or move work that can fail into start()"
    return ConfigError(printable(f"{place}: {text}"))
