"""Checks the config key `allowedNamespaces`, which lists for each resource the namespaces whose pods may use it.

A mistake in this key could leave a resource open to every namespace without any sign, so the checks are strict. They
also keep each glob to characters that mean the same to Python's fnmatch and, once translated, to the regular
expressions of the admission policy in the cluster. model/namespaces.py enforces the key.
"""

import re
from collections.abc import Mapping

from devlet.config.entry import Entry
from devlet.model import names
from devlet.model.namespaces import with_wildcards_as
from devlet.model.schema import Invalid, suggestion

_SET = re.compile(r"\[([^]]*)\]")
_SET_MEMBERS = re.compile(r"!?(?:[0-9]-[0-9]|[a-z]-[a-z]|[A-Z]-[A-Z]|[0-9a-zA-Z])+")
_GLOBS = "a glob may also have '*', '?' and sets such as '[0-9]'"


def _sets_are_valid(glob: str) -> bool:
    return all(
        _SET_MEMBERS.fullmatch(members) and all(low <= high for low, high in re.findall("(.)-(.)", members))
        for members in _SET.findall(glob)
    )


def check_globs(by_resource: Mapping[str, tuple[str, ...]]) -> None:
    """Raise ValueError for a glob that no resource or no namespace could match."""
    for resource, namespaces in by_resource.items():
        if problem := _resource_glob_problem(resource) or next(filter(None, map(_namespace_problem, namespaces)), None):
            raise ValueError(f"allowedNamespaces.{resource}: {problem}")


def _resource_glob_problem(glob: str) -> str | None:
    if "/" in glob:
        return f"a resource is named here without its domain; write {glob.rpartition('/')[2]!r:.80}"
    if names.resource_problem(with_wildcards_as(glob, "x")) or not _sets_are_valid(glob):
        return f"no resource can have this name; {names.resource_problem('')}; {_GLOBS}"
    return None


def _namespace_problem(glob: str) -> str | None:
    if not (names.is_dns_label(with_wildcards_as(glob, "x")) and glob == glob.lower()):
        fix = "list each one separately, in at most 63 lower-case letters, digits and '-'"
        return f"no namespace can be named {glob!r:.80}; {fix}; {_GLOBS}"
    if not _sets_are_valid(glob):
        return f"{glob!r:.80} has a set that cannot be used; write it like '[a-c0-9]'"
    return None


def check_keys_match(entry: Entry, spelling: str) -> None:
    """Refuse a glob that matches none of the driver's resources. `spelling` is how the file spells this key."""
    try:
        resources = [str(resource) for resource in entry.unbound_driver().fixed_resources]
    except Exception:  # this driver knows its resources only on a node, where `devlet devices` makes the same check
        return
    for key in entry.allowed_namespaces.keys_matching_none_of(resources) if resources else ():
        problem = f"{spelling} names {key!r:.80}, which matches no resource of {entry.name}"
        raise Invalid((spelling, key), f"{problem}; {suggestion(key, resources)}")
