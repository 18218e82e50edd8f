"""Checks a JSON Schema, or a value against one. The agent runs this file as a script, and never imports it.

A pod's author writes the value, and even a small one can make a schema take exponential time. A process of its own can
be given a limit of CPU time, and also keeps the library out of the agent's memory.

Standard input is `{"schema": ..., "value": ...}`, or to check the schema itself `{"schema": ..., "defaults": ...}`.
The script prints the problem, or nothing.
"""

import json
import re
import resource
import sys
from collections.abc import Iterator
from typing import Any

import re2
from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

_CPU_SECONDS = 2


def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    return re2.compile(pattern, options)


def _search(pattern: str, text: str) -> Any:
    return _compiled(pattern).search(text)


def _described(error: ValidationError | SchemaError) -> str:
    place = error.json_path.removeprefix("$").removeprefix(".")
    text = error.message if len(error.message) < 300 else f"{error.message[:100]} ... {error.message[-200:]}"
    return f"{place:.100}: {text}" if place else text


def _part_problems(part: Any, resolver: Any) -> Iterator[str]:
    keys = part.contents if isinstance(part.contents, dict) else {}
    for reference in (keys[key] for key in ("$ref", "$dynamicRef") if key in keys):
        try:
            resolver.lookup(reference)
        except Unresolvable:
            yield f"the reference {reference!r:.100} is not in this schema, and devlet fetches none; put it in $defs"
    for pattern in (keys.get("pattern", ""), *keys.get("patternProperties", ())):
        try:
            _compiled(pattern)
        except re2.error:
            yield f"the pattern {pattern!r:.100} is not valid in RE2; use no lookaround or backreference"
    for inner in part.subresources():
        yield from _part_problems(inner, resolver.in_subresource(inner))


def problem_of(request: dict[str, Any]) -> str:
    schema, nothing_remote = request["schema"], Registry[Any]()
    dialect = str(schema.get("$schema", Draft202012Validator.META_SCHEMA["$id"]))
    draft: Any = validators.validator_for({"$schema": dialect}, default=None)
    if draft is None:
        return f"$schema {dialect!r:.100} is not a known draft; remove it"
    errors = draft(schema, registry=nothing_remote, format_checker=draft.FORMAT_CHECKER).iter_errors
    if "value" in request:
        return _described(error) if (error := best_match(errors(request["value"]))) else ""
    try:
        draft.check_schema(schema)
    except SchemaError as invalid:
        return f"this is not a JSON Schema ({_described(invalid)}); correct it"
    root = specification_with(dialect).create_resource(schema)
    for problem in _part_problems(root, nothing_remote.resolver_with_root(root)):
        return problem
    wrong = (error for error in errors(request["defaults"]) if error.path)
    return next((f"the default of {_described(error)}; correct it" for error in wrong), "")


if __name__ == "__main__":
    # At the hard limit the kernel sends SIGKILL, which leaves no core file.
    limit = _CPU_SECONDS + round(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
    resource.setrlimit(resource.RLIMIT_CPU, (limit, limit))
    # The library matches values and keys with this function, in four keywords, and has no option for another. Python's
    # own can take exponential time, and its `$` also matches before a final line break, which JSON Schema forbids.
    re.search = _search  # type: ignore[assignment]
    sys.stdout.buffer.write(problem_of(json.load(sys.stdin)).encode(errors="replace"))
