"""Rules, and what comes of them."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from devlet.checker.bench import Bench

Outcome = Literal["passed", "failed", "not-applicable"]
Scope = Literal["plugin", "resource", "driver"]


class Failed(Exception):
    """The plugin broke the rule. The text says what was seen."""


class NotApplicable(Exception):
    """The rule has nothing to judge. The text says why."""


@dataclass(frozen=True)
class Rule:
    name: str
    scope: Scope
    """It is tried once, for each Device Plugin resource, or for each DRA driver."""
    trial: Callable[["Bench", str], Awaitable[str]]
    """Takes the resource's or driver's name, and returns what it saw."""
    effect: str
    """What a failure would do to a cluster."""
    needs: str | None = "registers"
    """The rule that must pass first."""
    patience: float = 1
    """Its waits, as a multiple of the time limit."""
    once: bool = False
    """It is slow, so one resource that passes is enough."""


@dataclass(frozen=True)
class Verdict:
    rule: Rule
    outcome: Outcome
    saw: str
    seconds: float = 0
    output: Sequence[str] = ()
    """After a failure, the plugin's last lines."""


def some(items: Sequence[str], limit: int = 3) -> str:
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")
