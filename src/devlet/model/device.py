"""What `discover` yields."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, TypeVar

from devlet.model.edits import NO_EDITS, Edits


@dataclass(frozen=True, slots=True)
class Version:
    """An attribute that claims compare as a semantic version, such as `Version("1.2.0")`."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Counter:
    """Something that partitions draw on, such as `Counter("gpu-0", "memory", "80Gi")`. `group` is the whole's name."""

    group: str
    name: str
    total: str | int


@dataclass(frozen=True, slots=True)
class Device:
    """One piece of hardware. `id` is stable and unique in the driver; `resource` groups interchangeable ones."""

    id: str
    resource: str
    _: KW_ONLY
    attributes: Mapping[str, str | int | bool | Version] = field(default_factory=dict)
    capacity: Mapping[str, str | int] = field(default_factory=dict)
    shares: int = 1
    numa_node: int | None = None
    edits: Edits = NO_EDITS
    fault: str | None = None
    data: Any = None
    slot_ids: Sequence[str] | None = None
    consumes: Mapping[Counter, str | int] = field(default_factory=dict)
    occupies: Sequence[str] | None = None
    shares_hardware: bool = False

    def __hash__(self) -> int:
        return hash(self.id)


@dataclass(frozen=True, slots=True)
class Skipped:
    """Something that `discover` saw and does not offer, and why."""

    name: str
    reason: str


def share_ids(device: Device) -> list[str]:
    """One ID for each holder that the device can have at once."""
    return [device.id] if device.shares == 1 else [f"{device.id}::{n}" for n in range(device.shares)]


def slot_ids(device: Device) -> Sequence[str]:
    """The device's IDs in the Device Plugin API."""
    return device.slot_ids or share_ids(device)


# MERGED: The one rule for when two devices are the same hardware, and may not be held at once.
# MERGED:
# MERGED: A device lists names for its hardware in `Device.occupies`. A name is like a path: "usb/1-1" is a USB device, and
# MERGED: "usb/1-1/1.0/tty" is a part of it. Two devices overlap if a name of one is equal to, or a part of, a name of the other.
# MERGED: Overlapping devices exclude each other unless both are meant to be shared.
# MERGED:
# MERGED: The inventory applies this rule among one driver's devices, and admission applies it across drivers.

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
