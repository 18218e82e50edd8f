"""The one rule for when two devices are the same hardware, and may not be held at once.

A device lists names for its hardware in `Device.occupies`. A name is like a path: "usb/1-1" is a USB device, and
"usb/1-1/1.0/tty" is a part of it. Two devices overlap if a name of one is equal to, or a part of, a name of the other.
Overlapping devices exclude each other unless both are meant to be shared.

The inventory applies this rule among one driver's devices, and admission applies it across drivers.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from devlet.model.device import Device

T = TypeVar("T")


def is_exclusive(device: Device) -> bool:
    """Whether a holder of this device must be the only user of its hardware."""
    return device.shares == 1 and not device.shares_hardware


def _wholes_of(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


class HardwareIndex(Generic[T]):
    """Finds the items whose hardware overlaps some names, without comparing every pair."""

    def __init__(self) -> None:
        self._by_name: dict[str, list[T]] = defaultdict(list)
        self._by_whole: dict[str, list[T]] = defaultdict(list)

    def add(self, names: Iterable[str], item: T) -> None:
        wholes: set[str] = set()
        for name in names:
            self._by_name[name].append(item)
            wholes.update(_wholes_of(name))
        for whole in wholes:
            self._by_whole[whole].append(item)

    def overlapping(self, names: Iterable[str]) -> Iterator[T]:
        """An item that overlaps through several names comes several times."""
        for name in sorted(names):
            yield from self._by_whole.get(name, ())
            for place in (name, *_wholes_of(name)):
                yield from self._by_name.get(place, ())
