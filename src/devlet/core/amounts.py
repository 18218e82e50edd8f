"""Arithmetic on how much of a device an allocation takes. All amounts are exact fractions.

There are two kinds of amount. A capacity, such as memory, belongs to one device and is divided among its holders. A
counter belongs to a whole piece of hardware, and each partition of that hardware draws on it while it is held.
"""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import TypeVar

from devlet.core.record import Record
from devlet.model.device import Counter, Device
from devlet.model.quantity import quantity

Key = TypeVar("Key")
Draws = Mapping[tuple[str, str], Fraction]
"""How much is taken from each counter, by the counter's group and name."""


def total(parts: Iterable[Mapping[Key, Fraction]]) -> dict[Key, Fraction]:
    sums: dict[Key, Fraction] = {}
    for part in parts:
        for key, amount in part.items():
            sums[key] = sums.get(key, 0) + amount
    return sums


def even_share(device: Device) -> dict[str, Fraction]:
    """One share of each capacity. It is rounded down so that all shares fit: to a whole number, or to thousandths."""
    shares = {name: quantity(amount) / device.shares for name, amount in device.capacity.items()}
    if device.shares == 1:
        return shares
    return {
        name: Fraction(math.floor(share)) if share >= 1 else Fraction(math.floor(share * 1000), 1000)
        for name, share in shares.items()
    }


def capacity_of(record: Record, device: Device, slots: Iterable[str] | None = None) -> dict[str, Fraction]:
    """How much of each of the device's capacities the record takes. With `slots`, only those of its shares count."""
    even = even_share(device)
    own = (slot for slot in (record.slots if slots is None else slots) if record.slots[slot] == device.id)
    grants = (record.dra.consumed.get(slot, {}) for slot in own)
    return total({name: quantity(grant[name]) if name in grant else even[name] for name in even} for grant in grants)


def draws(*versions: Device) -> Draws:
    """What one device takes from shared counters. If its versions differ, the largest amount of each counts."""
    most: dict[tuple[str, str], Fraction] = {}
    for device in versions:
        for counter, amount in device.consumes.items():
            key = counter.group, counter.name
            most[key] = max(quantity(amount), most.get(key, Fraction(0)))
    return most


def short_counter(device: Device, taken: Draws) -> Counter | None:
    """A counter that has too little left for `device`."""
    for counter, amount in device.consumes.items():
        needed = quantity(amount)
        if needed and taken.get((counter.group, counter.name), 0) + needed > quantity(counter.total):
            return counter
    return None


def as_numbers(amounts: Mapping[str, Fraction]) -> dict[str, int | float]:
    return {name: int(amount) if amount.denominator == 1 else float(amount) for name, amount in amounts.items()}
