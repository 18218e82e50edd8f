"""Every rule of `devlet check`, in the order in which they are tested, and the choice among them.

A rule comes after the rule that it needs.
"""

from collections.abc import Sequence

from devlet.checker.rules import claims, deviceplugins, hooks, lifetime, recovery, slices, startup
from devlet.checker.rules.rule import Rule
from devlet.model.errors import ConfigError
from devlet.model.schema import suggestion

_MODULES = (startup, slices, deviceplugins, claims, recovery, hooks, lifetime)
RULES: dict[str, Rule] = {rule.name: rule for module in _MODULES for rule in module.RULES}


def choose(only: Sequence[str] = (), skipped: Sequence[str] = ()) -> list[Rule]:
    """The rules for --rule and --skip. Prerequisites are added, and a rule that needs a skipped one is skipped too."""
    for name in (*only, *skipped):
        if name not in RULES:
            raise ConfigError(f"there is no rule {name!r:.80}; {suggestion(name, list(RULES))}")
    chains = [_with_prerequisites(name) for name in only or RULES]
    chosen = {name for chain in chains if not set(chain) & set(skipped) for name in chain}
    if not chosen:
        raise ConfigError("--skip leaves no rule to try; skip fewer")
    return [rule for name, rule in RULES.items() if name in chosen]


def _with_prerequisites(name: str | None) -> list[str]:
    return [name, *_with_prerequisites(RULES[name].needs)] if name else []
