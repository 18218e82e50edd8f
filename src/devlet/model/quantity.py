"""Reads and writes Kubernetes' quantities, such as 16Gi or 500m.

Capacities and counters are added up to decide whether a device has enough left. They are read as exact fractions, so
that rounding can never give out more than there is. Negative quantities are not accepted.
"""

import functools
import math
import re
from fractions import Fraction

QUANTITY = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:([KMGTPE]i|[numkMGTPE])|[eE]([-+]?[0-9]{1,2}))?")

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", 1)}
_DECIMAL = {letter: Fraction(1000) ** power for power, letter in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)}


@functools.lru_cache(maxsize=256)
def quantity(text: str | int) -> Fraction:
    """Raises ValueError if the text is not a quantity, or is negative."""
    match = QUANTITY.fullmatch(str(text))
    if not match:
        raise ValueError(f"{text!r:.60} is not a quantity of 0 or more")
    number, suffix, exponent = match.groups("")
    return Fraction(number) * (_BINARY.get(suffix) or _DECIMAL[suffix]) * Fraction(10) ** int(exponent or 0)


def spelled(amount: Fraction) -> str:
    """Write the amount as a quantity, rounded down to a thousandth."""
    if amount.denominator > 1:
        return f"{math.floor(amount * 1000)}m"
    whole = amount.numerator
    fitting = (f"{whole // unit}{name}" for name, unit in reversed(_BINARY.items()) if whole and not whole % unit)
    return next(fitting, str(whole))
