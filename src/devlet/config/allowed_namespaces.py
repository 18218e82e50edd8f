"""Reading and checking the entry key `allowedNamespaces`. What it means is in model/namespaces.py.

A mistake in this key could leave a resource open to every namespace without any sign, so the checks are strict. They
also keep each glob to characters that mean the same to Python's fnmatch and, once translated, to CEL's regular
expressions.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from devlet.config.entry import Entry
from devlet.model import names
from devlet.model.driver import Driver
from devlet.model.namespaces import AllowedNamespaces, with_wildcards_as
from devlet.model.schema import Invalid, decode, shape_of, suggestion

_SET = re.compile(r"\[([^]]*)\]")
_SET_MEMBERS = re.compile(r"!?(?:[0-9]-[0-9]|[a-z]-[a-z]|[A-Z]-[A-Z]|[0-9a-zA-Z])+")
_GLOBS = "a glob may also have '*', '?' and sets such as '[0-9]'"


def _sets_are_valid(glob: str) -> bool:
    return all(
        _SET_MEMBERS.fullmatch(members) and all(low <= high for low, high in re.findall("(.)-(.)", members))
        for members in _SET.findall(glob)
    )


def _as_list(namespaces: str | tuple[str, ...]) -> tuple[str, ...]:
    return (namespaces,) if isinstance(namespaces, str) else namespaces


@dataclass(frozen=True)
class NamespaceKeys:
    allowed_namespaces: Mapping[str, tuple[str, ...] | str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for resource, namespaces in self.allowed_namespaces.items():
            place = f"allowedNamespaces.{resource}"
            if "/" in resource:
                bare = resource.rpartition("/")[2]
                raise ValueError(f"{place}: a resource is named here without its domain; write {bare!r:.80}")
            if names.resource_problem(with_wildcards_as(resource, "x")) or not _sets_are_valid(resource):
                raise ValueError(f"{place}: no resource can have this name; {names.resource_problem('')}; {_GLOBS}")
            for glob in _as_list(namespaces):
                if not (names.is_dns_label(with_wildcards_as(glob, "x")) and glob == glob.lower()):
                    fix = "list each one separately, in at most 63 lower-case letters, digits and '-'"
                    raise ValueError(f"{place}: no namespace can be named {glob!r:.80}; {fix}; {_GLOBS}")
                if not _sets_are_valid(glob):
                    raise ValueError(f"{place}: {glob!r:.80} has a set that cannot be used; write it like '[a-c0-9]'")


def allowed_namespaces_for(driver: type[Driver[Any]], keys: Mapping[str, Any]) -> AllowedNamespaces:
    written = decode(shape_of(NamespaceKeys), keys).allowed_namespaces
    by_resource = {resource: _as_list(namespaces) for resource, namespaces in written.items()}
    return AllowedNamespaces(by_resource, required=bool(driver.requires_allowed_namespaces))


def check_keys_match(entry: Entry, spelling: str) -> None:
    """Refuse a key that matches none of the driver's fixed resources. `spelling` is how the file has the entry key."""
    try:
        resources = [str(resource) for resource in entry.unbound_driver().fixed_resources]
    except Exception:  # this driver knows its resources only on a node, where `devlet devices` makes the same check
        return
    for key in entry.allowed_namespaces.keys_matching_none_of(resources) if resources else ():
        problem = f"{spelling} names {key!r:.80}, which matches no resource of {entry.name}"
        raise Invalid((spelling, key), f"{problem}; {suggestion(key, resources)}")
