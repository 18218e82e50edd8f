"""The rules for what a driver's `device_metrics` hook returns: numbers by name, for each device by ID.

Prometheus refuses a whole page for one bad line, so each bad item is left out and the rest are kept. The work and the
result are bounded, however much the hook returned.
"""

import itertools
import math
import numbers
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

NAMES_LIMIT = 64
ITEMS_LIMIT = 10_000
_ID_LENGTH_LIMIT = 256
# Prometheus' libraries take a name that ends in _created for the time at which another series began. The agent
# puts a prefix before each name, so "created" is such a name too.
_NAME = re.compile("(?!created$)[a-z][a-z0-9_]{0,99}(?<!_created)")


class CheckedMetrics(NamedTuple):
    values: dict[str, dict[str, float]]
    problem: str | None
    """Why the first item that was left out was left out."""


def is_counter(name: str) -> bool:
    return name.endswith("_total")


def _items(result: Mapping[object, object]) -> Iterator[tuple[object, object, object] | str | None]:
    """Each device yields something, so that a flood of devices with no numbers also reaches the limit."""
    for id, values in result.items():
        if not isinstance(values, Mapping):
            yield f"{id!r:.80} has a {type(values).__name__}; give it numbers by name, such as {{'power_watts': 70}}"
        else:
            yield from ((id, *item) for item in values.items()) if values else [None]


def _is_finite(value: object) -> bool:
    try:
        return isinstance(value, numbers.Real) and math.isfinite(value)
    except OverflowError:
        return False


def check_metrics(result: object) -> CheckedMetrics:
    if not isinstance(result, Mapping):
        return CheckedMetrics({}, f"it returned a {type(result).__name__}; return a dict by device ID")
    kept: dict[str, dict[str, float]] = {}
    names: set[str] = set()

    def keep(id: object, name: object, value: object) -> str | None:
        if not (isinstance(id, str) and 0 < len(id) <= _ID_LENGTH_LIMIT and id.isprintable()):
            return f"{id!r:.80} is no ID; use printable text of at most {_ID_LENGTH_LIMIT} characters"
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            return f"{id}: the name {name!r:.80} is bad; use up to 100 of a-z, 0-9 and _, with no last word 'created'"
        if value is None:
            return None
        if not _is_finite(value):
            return f"{id}: {name} is not a finite number; give one, or leave it out"
        assert isinstance(value, numbers.Real)
        if is_counter(name) and value < 0:
            return f"{id}: {name} is negative; a name that ends in _total is a counter, so choose another"
        if name not in names and len(names) == NAMES_LIMIT:
            return f"it has over {NAMES_LIMIT} names; use the same names for every device"
        names.add(name)
        kept.setdefault(id, {})[name] = float(value)
        return None

    problem, items = None, _items(result)
    for item in itertools.islice(items, ITEMS_LIMIT):
        found = keep(*item) if isinstance(item, tuple) else item
        problem = problem or found
    if list(itertools.islice(items, 1)):
        problem = f"it has over {ITEMS_LIMIT} numbers; return fewer"
    return CheckedMetrics(kept, problem)
