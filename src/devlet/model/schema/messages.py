"""Saying where data does not fit, why, and how to put it right."""

from collections.abc import Iterable, Mapping
from typing import Any

from devlet.model.errors import explain
from devlet.model.names import printable
from devlet.model.schema.shapes import Shape, field_for, wanted
from devlet.model.schema.written import Written

KeyPath = tuple[str | int, ...]


class Invalid(Exception):
    """The data does not fit. The text has the cause and the fix; `path` leads to the value, by keys as written."""

    def __init__(self, path: KeyPath, text: str) -> None:
        super().__init__(printable(text))
        self.path = path


def dotted(path: KeyPath) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in path).removeprefix(".")


def suggestion(word: str, known: Iterable[str]) -> str:
    """The fix for a word that is none of `known`."""
    import difflib

    by_lower_case = {choice.lower(): choice for choice in known}
    if close := difflib.get_close_matches(word[:80].lower(), by_lower_case, n=1):
        return f"did you mean {by_lower_case[close[0]]!r}?"
    return f"use one of {', '.join(by_lower_case.values())}" if by_lower_case else "remove it"


def unknown_key(path: KeyPath, key: str, known: Iterable[str]) -> Invalid:
    where = f" in {dotted(path)}" if path else ""
    return Invalid((*path, key), f"unknown key {key!r:.80}{where}; {suggestion(key, known)}")


def mismatch(shape: Shape, data: Any, path: KeyPath) -> Invalid:
    fix = f"use {wanted(shape)}"
    if isinstance(data, Mapping):
        shown = "a mapping"
        if len(data) == 1 and isinstance(only := next(iter(data.values())), Written) and not only.text:
            fix += ", and put text that starts with '{' in quotes"
    elif isinstance(data, list | tuple):
        shown = f"a list of {len(data)}"
    elif isinstance(data, Written):
        shown = f"{data.text!r:.60}" if data.text or data.value is not None else "empty"
    else:
        shown = {None: "null", True: "true", False: "false"}[data] if isinstance(data, bool | None) else f"{data!r:.60}"
    return Invalid(path, f"{dotted(path) or 'the value'} is {shown}; {fix}")


def refusal(record: Any, data: Mapping[str, Any], path: KeyPath, error: Exception) -> Invalid:
    """A class's own objection. One that starts like "field: " or "field.key: " is placed at that value."""
    text = str(error) if isinstance(error, ValueError) and str(error) else explain(error)
    subject, colon, reason = text.partition(": ")
    name, _, rest = subject.partition(".")
    if colon and (field := field_for(record, name)):
        key = field.name if field.name in data else field.key
        path, text = (*path, key, *([rest] if rest else [])), reason
    return Invalid(path, f"{dotted(path)}: {text}" if path else text)
