"""What a rule of `devlet check` consists of.

A rule is one thing that Kubernetes expects of a plugin, together with a function that tests it on a simulated node.
The other modules of this package each list their rules in `RULES`.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from devlet.checker.node import SimulatedNode


@dataclass(frozen=True)
class Rule:
    name: str
    """Users give it to --rule and --skip and find it in reports, so it never changes."""
    scope: Literal["plugin", "resource", "driver"]
    """Whether the test runs once, for each Device Plugin resource, or for each DRA driver."""
    test: Callable[[SimulatedNode, str], Awaitable[str]]
    """Takes the name of the resource or driver. It returns what it saw, or raises `Failed` or `NotApplicable`."""
    effect: str
    """What a plugin that breaks the rule would do to a real cluster."""
    needs: str | None = "registers"
    """The rule that must pass first."""
    timeout_factor: float = 1
    """Each wait and call of the test gets this multiple of --timeout."""
    once: bool = False
    """The test is slow, so it stops at the first resource that passes."""
