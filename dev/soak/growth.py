"""Decides whether the agent's memory, descriptors and threads stayed flat.

A kill frees whatever the agent has leaked, so the first and the last sample of a run say nothing. There are two
comparisons instead:

- Within the life that served the most pods, the last third against the middle one. The first third is left out,
  because the agent imports code and fills caches in it. This shows a leak in the process.
- Across lives, the last third against the first, each at the same age. This shows stored state that grows.

A run that is too short for a comparison says so in its figures. The functions here are pure.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dev.soak.observations import Usage

LEAST_PODS = 150
LEAST_LIVES = 6
_AGES = 5, 15
_LIMITS = {"kibibytes": 1024, "descriptors": 8, "threads": 4}


class _Change(NamedTuple):
    where: str
    quantity: str
    before: int
    after: int

    def __str__(self) -> str:
        return f"{self.where}: {self.before} to {self.after} {self.quantity}; it may rise by {_LIMITS[self.quantity]}"


def _level(samples: Sequence[Usage], quantity: str) -> int:
    """The lower quartile. Pods that are under way cause peaks, and a leak raises the floor."""
    return int(statistics.quantiles((getattr(each, quantity) for each in samples), method="inclusive")[0])


def _compare(where: str, before: Sequence[Usage], after: Sequence[Usage]) -> Iterator[_Change | str]:
    if min(len(before), len(after)) < 2:
        yield f"{where}: not judged, for lack of samples"
    else:
        yield from (_Change(where, each, _level(before, each), _level(after, each)) for each in _LIMITS)


def _changes(usage: Sequence[Usage]) -> Iterator[_Change | str]:
    lives = [list(samples) for _, samples in itertools.groupby(usage, lambda each: each.life)]
    longest = max(lives, key=lambda life: life[-1].pods - life[0].pods, default=[])
    served = longest[-1].pods - longest[0].pods if longest else 0
    where = f"the agent that served the most pods ({served})"
    if served < LEAST_PODS:
        yield f"{where}: not judged, as that takes {LEAST_PODS}"
    else:
        thirds = [(min(2, 3 * (each.pods - longest[0].pods) // served), each) for each in longest]
        middle, last = ([each for third, each in thirds if third == wanted] for wanted in (1, 2))
        yield from _compare(where, middle, last)

    young = [found for life in lives if (found := [each for each in life if _AGES[0] <= each.age <= _AGES[1]])]
    where = f"{len(young)} agents at the age of {_AGES[0]} to {_AGES[1]} s"
    if len(young) < LEAST_LIVES:
        yield f"{where}: not judged, as that takes {LEAST_LIVES}"
    else:
        count = len(young) // 3
        yield from _compare(where, [*itertools.chain(*young[:count])], [*itertools.chain(*young[-count:])])


def findings(usage: Sequence[Usage]) -> list[str]:
    changes = (each for each in _changes(usage) if isinstance(each, _Change))
    return [str(each) for each in changes if each.after - each.before > _LIMITS[each.quantity]]


def figures(usage: Sequence[Usage]) -> Iterator[str]:
    if usage:
        yield "the agent's peaks: " + ", ".join(f"{max(getattr(u, each) for u in usage)} {each}" for each in _LIMITS)
    yield from map(str, _changes(usage))
