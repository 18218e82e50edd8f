"""The exported names, with their members and signatures."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

from devlet.config.importing import ENTRY_POINT_GROUP

PACKAGES = ("devlet", "devlet.testing", "devlet.testing.clients")
_PROTOCOLS = ("__enter__", "__aenter__")


def lines() -> Iterator[str]:
    yield f"entry point group {ENTRY_POINT_GROUP}"
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            yield from (f"python {line}" for line in _class(f"{package.__name__}.{name}", getattr(package, name)))


def _class(name: str, cls: type) -> Iterator[str]:
    yield name
    own = [base for base in cls.__mro__ if base.__module__.startswith("devlet.")]
    if issubclass(cls, Exception):
        yield from (f"{name} extends {base.__name__}" for base in cls.__bases__ if base not in own)
    if _is_made_by_users(cls):
        yield from _signature(name, vars(cls)["__init__"])
    members = {member for base in own for member in (*vars(base), *inspect.get_annotations(base))}
    for member in members | _set_by_init(cls):
        if member.startswith("_") and member not in _PROTOCOLS:
            continue
        value = inspect.getattr_static(cls, member, None)
        function = value.__func__ if isinstance(value, classmethod) else value
        if inspect.isfunction(function):
            yield from _signature(f"{name}.{member}", function)
        elif isinstance(value, str | int | float | tuple) and not dataclasses.is_dataclass(cls):
            yield f"{name}.{member} = {value!r}"
        else:
            yield f"{name}.{member}"


def _is_made_by_users(cls: type) -> bool:
    """A constructor that needs one of devlet's private types is private too."""
    init = vars(cls).get("__init__")
    if not inspect.isfunction(init) or getattr(cls, "_is_protocol", False):
        return False
    exported = {name for package in PACKAGES for name in importlib.import_module(package).__all__}
    needs = (each.annotation for each in inspect.signature(init).parameters.values() if each.default is each.empty)
    return not any(
        isinstance(need, type) and need.__module__.startswith("devlet.") and need.__name__ not in exported
        for need in needs
    )


def _set_by_init(cls: type) -> set[str]:
    if dataclasses.is_dataclass(cls) or "__init__" not in vars(cls) or getattr(cls, "_is_protocol", False):
        return set()
    targets = re.findall(r"^ +(self\.[^=(\n]*)=", inspect.getsource(vars(cls)["__init__"]), re.MULTILINE)
    return set(re.findall(r"self\.(\w+)", " ".join(targets)))


def _signature(name: str, function: Any) -> Iterator[str]:
    """One line for what a call must give, and one for each thing that it may."""
    needed = []
    for position, each in enumerate(list(inspect.signature(function).parameters.values())[1:], 1):
        if each.name.startswith("_"):
            continue
        is_keyword = each.kind is each.KEYWORD_ONLY
        if each.default is each.empty:
            needed.append("*" * (each.kind is each.VAR_POSITIONAL) + each.name + "=" * is_keyword)
        else:
            default = (
                f"{type(each.default).__name__}()" if dataclasses.is_dataclass(each.default) else repr(each.default)
            )
            yield f"{name}(..., {each.name}={default})" + ("" if is_keyword else f" at position {position}")
    yield f"{name}({', '.join(needed)})" + " async" * inspect.iscoroutinefunction(function)
