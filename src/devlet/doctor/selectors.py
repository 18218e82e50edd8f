"""Evaluates DRA's CEL selectors against a published device, as the scheduler would.

The CEL library is the optional extra `cel`. It cannot be given new value types, so Kubernetes' quantity is represented
as a double and its semver as bytes, and their functions are defined on those. A selector that uses anything else of
Kubernetes' own raises `CannotCheck`, and is never blamed for that.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from devlet.kube.api import Object
from devlet.model.doctor import CannotCheck
from devlet.model.quantity import quantity

# Finds the attribute and capacity domains that an expression looks up, as in device.attributes["example.com"].
_DOMAIN = re.compile(r"""\[\s*["']([^"']+)["']\s*\]""")


class SelectorError(Exception):
    """The selector fails for a device, which makes the scheduler give up on the whole claim."""


def _signed_quantity(text: str) -> float:
    return float(-quantity(text[1:]) if text.startswith("-") else quantity(text.removeprefix("+")))


def _precedence(version: bytes) -> tuple[Any, ...]:
    """A sort key with the order of Semantic Versioning, in which a pre-release comes before its release."""
    core, _, prerelease = version.decode().partition("+")[0].partition("-")
    parts = [(0, int(part), "") if part.isdecimal() else (1, 0, part) for part in prerelease.split(".")]
    return *map(int, core.split(".")), not prerelease, parts


@cache
def _environment() -> Any:
    try:
        from cel_expr_python import cel
        from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings
    except ImportError:
        raise CannotCheck("selectors cannot be evaluated without a CEL library; install devlet[cel]") from None
    kind = cel.Type
    overloads: dict[str, list[Any]] = {}

    def define(name: str, takes: list[Any], gives: Any, body: Callable[..., Any], member: bool = True) -> None:
        known = overloads.setdefault(name, [])
        known.append(cel.Overload(f"{name}{len(known)}", gives, takes, member, body))

    define("quantity", [kind.STRING], kind.DOUBLE, _signed_quantity, member=False)
    define("semver", [kind.STRING], kind.BYTES, lambda text: text.encode(), member=False)
    keys: list[tuple[Any, Callable[[Any], Any]]] = [(kind.DOUBLE, float), (kind.BYTES, _precedence)]
    for type, key in keys:
        define("compareTo", [type, type], kind.INT, lambda a, b, key=key: (key(a) > key(b)) - (key(a) < key(b)))
        define("isGreaterThan", [type, type], kind.BOOL, lambda a, b, key=key: key(a) > key(b))
        define("isLessThan", [type, type], kind.BOOL, lambda a, b, key=key: key(a) < key(b))
    define("asInteger", [kind.DOUBLE], kind.INT, lambda amount: int(amount))
    define("asApproximateFloat", [kind.DOUBLE], kind.DOUBLE, lambda amount: amount)
    for index, name in enumerate(("major", "minor", "patch")):
        define(name, [kind.BYTES], kind.INT, lambda version, index=index: _precedence(version)[index])
    return cel.NewEnv(
        variables={"device": kind.Map(kind.STRING, kind.DYN)},
        extensions=[
            ext_bindings.ExtBindings(),
            ext_lists.ExtLists(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
        ],
        functions=[cel.FunctionDecl(name, each) for name, each in overloads.items()],
    )


def _attribute_value(typed: Object) -> Any:
    ((kind, value),) = typed.items()
    return value.encode() if kind == "version" else [each.encode() for each in value] if kind == "versions" else value


def compile_selector(expression: str) -> Callable[[str, Object], bool]:
    """Return a function that tells whether the selector matches, given a driver's name and one of its devices."""
    try:
        program = _environment().compile(expression)
    except RuntimeError as error:
        # The API server has validated the expression, so it must use a function that only Kubernetes has.
        raise CannotCheck(
            f"the selector {expression!r} cannot be evaluated here: {str(error).splitlines()[0]}"
        ) from None

    def by_domain(driver: str, values: Object) -> Object:
        # In Kubernetes, looking up a domain that the device lacks gives an empty map and not an error.
        domains: Object = {domain: {} for domain in _DOMAIN.findall(expression)}
        for name, value in values.items():
            domain, _, bare = name.rpartition("/")
            domains.setdefault(domain or driver, {})[bare] = value
        return domains

    def matches(driver: str, device: Object) -> bool:
        attributes = {name: _attribute_value(typed) for name, typed in (device.get("attributes") or {}).items()}
        capacity = {name: _signed_quantity(amount["value"]) for name, amount in (device.get("capacity") or {}).items()}
        variable = {
            "driver": driver,
            "attributes": by_domain(driver, attributes),
            "capacity": by_domain(driver, capacity),
            "allowMultipleAllocations": bool(device.get("allowMultipleAllocations")),
        }
        value = program.eval(data={"device": variable}).value()
        if not isinstance(value, bool):
            raise SelectorError(f"the selector {expression!r} fails for device {device['name']} of {driver}: {value}")
        return value

    return matches
