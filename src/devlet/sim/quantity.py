"""Quantities, which the API server stores in a canonical form: what was sent as 1024Mi is read back as 1Gi."""

import math
import re
from fractions import Fraction

_BINARY = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
_DECIMAL = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]
_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+))(?:([KMGTPE]i)|[eE]([-+]?\d{1,3})|([numkMGTPE]?))")
_NANO = 10**9


def _parts(quantity: object) -> tuple[str, ...]:
    match = _QUANTITY.fullmatch(str(quantity))
    if not match:
        raise ValueError(f"{quantity!r} is not a quantity")
    return match.groups("")


def amount(quantity: object) -> Fraction:
    number, binary, exponent, decimal = _parts(quantity)
    if binary:
        return Fraction(number) * Fraction(1024) ** _BINARY.index(binary)
    return Fraction(number) * Fraction(10) ** (int(exponent) if exponent else 3 * _DECIMAL.index(decimal) - 9)


def canonical(quantity: object) -> str:
    _, binary, exponent, _ = _parts(quantity)
    value = amount(quantity)
    if binary and value >= 1024 and value.denominator == 1:
        power = max(power for power in range(len(_BINARY)) if value % 1024**power == 0)
        return f"{value // 1024**power}{_BINARY[power]}"
    nanos = math.ceil(value * _NANO)
    if not nanos:
        return "0"
    power = max(power for power in range(len(_DECIMAL)) if nanos % 1000**power == 0)
    suffix = f"e{3 * power - 9}" if exponent and _DECIMAL[power] else _DECIMAL[power]
    return f"{nanos // 1000**power}{suffix}"
