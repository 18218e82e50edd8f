"""What a check comes to. These fields are public."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

_LISTED = 8


@dataclass(frozen=True)
class Result:
    check: str
    result: Literal["ok", "finding", "not-checked"]
    message: str
    fix: str | None = None


class CannotCheck(Exception):
    """What a check needs cannot be seen from here, which is no fault. The text says why."""


def ok(check: str, message: str) -> Result:
    return Result(check, "ok", message)


def finding(check: str, message: str, fix: str) -> Result:
    return Result(check, "finding", message, fix)


def not_checked(check: str, reason: object) -> Result:
    return Result(check, "not-checked", str(reason))


def some(names: Iterable[str]) -> str:
    """A list that stays readable in a large cluster."""
    unique = sorted(set(names))
    more = f" and {len(unique) - _LISTED} more" if len(unique) > _LISTED else ""
    return ", ".join(unique[:_LISTED]) + more
