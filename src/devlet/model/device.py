"""The values that a driver's `discover` hook yields, and the rule for when two devices are the same hardware.

Building a `Device` never fails on a bad value, because an exception would end `discover` and hide the other devices.
The agent checks each device afterwards.

A device lists names for its hardware in `occupies`. A name is like a path: "usb/1-1" is a USB device, and
"usb/1-1/1.0/tty" is a part of it. Two devices overlap if a name of one is equal to, or a part of, a name of the other.
Overlapping devices cannot be held at once, unless both are meant to be shared.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, TypeVar

from devlet.model.edits import NO_EDITS, Edits

T = TypeVar("T")

# The attributes by which a claim aligns devices (the package deviceattribute in k8s.io/dynamic-resource-allocation).
NUMA_NODE = "resource.kubernetes.io/numaNode"
PCI_BUS_ID = "resource.kubernetes.io/pciBusID"
PCIE_ROOT = "resource.kubernetes.io/pcieRoot"


@dataclass(frozen=True, slots=True)
class Version:
    """An attribute that claims compare as a semantic version, such as `Version("1.2.0")`."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Counter:
    """An amount that partitions share, such as `Counter("gpu-0", "memory", "80Gi")`. `group` names the whole device."""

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
    """How many holders it can have at once."""
    numa_node: int | None = None
    edits: Edits = NO_EDITS
    fault: str | None = None
    """Why it is unusable, if it is."""
    data: Any = None
    """The driver's own JSON. It is not published, and it comes back in `release`."""
    slot_ids: Sequence[str] | None = None
    """Its IDs in the Device Plugin API, one for each share. Set this to match a plugin that is being replaced."""
    consumes: Mapping[Counter, str | int] = field(default_factory=dict)
    """For a partition, how much it takes of each counter."""
    occupies: Sequence[str] | None = None
    """The names of its hardware. If None, the agent works them out from its device nodes."""
    shares_hardware: bool = False
    """True if it may be held together with other shared devices that are the same hardware."""
    dra_name: str | None = None
    """Stands for `id` in its names in ResourceSlices. Set this to match a DRA driver that is being replaced."""

    def __hash__(self) -> int:
        return hash(self.id)


@dataclass(frozen=True, slots=True)
class Skipped:
    """Something that `discover` saw and does not offer, and why."""

    name: str
    reason: str


def share_ids(device: Device, base: str | None = None) -> list[str]:
    """One ID for each holder that the device can have at once, made from `base` or else from its id."""
    base = base or device.id
    return [base] if device.shares == 1 else [f"{base}::{n}" for n in range(device.shares)]


def slot_ids(device: Device) -> Sequence[str]:
    """The device's IDs in the Device Plugin API."""
    return device.slot_ids or share_ids(device)


def is_exclusive(device: Device) -> bool:
    """True if a holder of this device must be the only user of its hardware."""
    return device.shares == 1 and not device.shares_hardware


def _parents_of(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


class HardwareIndex(Generic[T]):
    """Finds the items whose hardware overlaps some names, without comparing every pair."""

    def __init__(self) -> None:
        self._by_name: dict[str, list[T]] = defaultdict(list)
        self._by_parent: dict[str, list[T]] = defaultdict(list)

    def add(self, names: Iterable[str], item: T) -> None:
        parents: set[str] = set()
        for name in names:
            self._by_name[name].append(item)
            parents.update(_parents_of(name))
        for parent in parents:
            self._by_parent[parent].append(item)

    def overlapping(self, names: Iterable[str]) -> Iterator[T]:
        """An item is yielded once for each name through which it overlaps."""
        for name in sorted(names):
            yield from self._by_parent.get(name, ())
            for place in (name, *_parents_of(name)):
                yield from self._by_name.get(place, ())
