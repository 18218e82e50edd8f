"""What `discover` yields."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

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
