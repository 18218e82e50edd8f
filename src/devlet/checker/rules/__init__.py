"""Every rule, in the order of trying. Their names are public."""

from collections.abc import Sequence

from devlet.checker.rules import claims, deviceplugins, hooks, lifetime, recovery, slices, startup
from devlet.checker.verdicts import Rule
from devlet.model.errors import ConfigError
from devlet.model.schema import suggestion

_MODULES = (startup, slices, deviceplugins, claims, recovery, hooks, lifetime)
RULES: dict[str, Rule] = {rule.name: rule for module in _MODULES for rule in module.RULES}


def choose(only: Sequence[str] = (), skipped: Sequence[str] = ()) -> list[Rule]:
    """A chosen rule brings those that it needs, and a skipped one takes along those that need it."""
    for name in (*only, *skipped):
        if name not in RULES:
            raise ConfigError(f"there is no rule {name!r:.80}; {suggestion(name, list(RULES))}")
    chains = [_chain(name) for name in only or RULES]
    chosen = {name for chain in chains if not set(chain) & set(skipped) for name in chain}
    if not chosen:
        raise ConfigError("--skip leaves no rule to try; skip fewer")
    return [rule for name, rule in RULES.items() if name in chosen]


def _chain(name: str | None) -> list[str]:
    return [name, *_chain(RULES[name].needs)] if name else []
