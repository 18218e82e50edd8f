"""The interface between the `gpu` driver and the code for one maker's GPUs.

A maker says which GPUs exist and what a container needs to use them. The driver does what is the same for all makers:
it sorts GPUs into resources, adds shares and the common attributes, and builds each `Device`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from devlet.model.allocation import Allocation
from devlet.model.device import Counter, Device, Skipped, Version
from devlet.model.driver import Driver
from devlet.model.edits import NO_EDITS, Edits

Vendor = Literal["nvidia", "amd", "intel"]
Kind = Literal["gpu", "npu"]
PCI_VENDORS: Mapping[Vendor, str] = {"nvidia": "10de", "amd": "1002", "intel": "8086"}
# Where each change comes with a uevent or shows in /dev, a rescan only makes up for a lost event.
IDLE_RESCAN_SECONDS = 600


class LeftOut(Skipped):
    """A GPU that is not offered on purpose. `devlet doctor` reports every other `Skipped`, as "cause; fix"."""


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A whole GPU, or a partition of one, such as a MIG device."""

    id: str
    vendor: Vendor
    model: str
    address: str
    """The PCI address of the whole GPU, as sysfs spells it."""
    kind: Kind = "gpu"
    memory: int | None = None
    """In bytes, if the maker can tell."""
    profile: str | None = None
    """For a partition, its kind in the maker's words, such as "1g.10gb" or "cpx_nps4". None for a whole GPU."""
    occupies: Sequence[str] | None = None
    """As `Device.occupies`. Partitions of one GPU must not overlap each other, and each must overlap the GPU.

    By default it is "pci/<address>", or a name below that for a partition. The driver adds the GPU's own nodes.
    """
    edits: Edits = NO_EDITS
    fault: str | None = None
    attributes: Mapping[str, str | int | bool | Version] = field(default_factory=dict)
    """The attributes that only this maker has."""
    capacity: Mapping[str, str | int] = field(default_factory=dict)
    """The capacities other than `memory`."""
    consumes: Mapping[Counter, str | int] = field(default_factory=dict)
    data: Mapping[str, Any] = field(default_factory=dict)
    """The maker's own JSON. It is in `Device.data`, beside the key "vendor"."""


class Readings(NamedTuple):
    """A physical GPU's load and sensors. Each field is published as `gpu_<name>`, unless it is None."""

    utilization_ratio: float | None = None
    memory_used_bytes: float | None = None
    memory_total_bytes: float | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None
    energy_joules_total: float | None = None


def vendor_of(device: Device) -> Vendor | None:
    """None for a device that was granted while the config's entry had another type."""
    named = device.data.get("vendor") if isinstance(device.data, Mapping) else None
    return next((vendor for vendor in PCI_VENDORS if vendor == named), None)


class Maker:
    """The GPUs of one maker. Each method may block, and is given only devices that this maker found."""

    watch_paths: Sequence[str] = ()
    """Host folders besides /dev whose changes run `discover` again. They are read again after each run."""
    rescan_seconds: float = 30
    """How long to go without `discover` when there is no event."""

    def __init__(self, driver: Driver[Any]) -> None:
        self.driver = driver

    def discover(self) -> Iterable[Gpu | Skipped]:
        """Yield every GPU. One that cannot be read is `Skipped` or has a fault, and must not hide the others."""
        raise NotImplementedError

    def prepare(self, allocation: Allocation[Any], devices: Sequence[Device]) -> Edits:
        """Return what a container needs beyond the devices' own edits. It must be idempotent."""
        return NO_EDITS

    def release(self, allocation: Allocation[Any], devices: Sequence[Device]) -> None:
        """Undo `prepare`, which may have done all, part or none of its work."""

    def closeness(self, one: Device, other: Device) -> int:
        """How fast the link between two devices is. Higher is better, and 0 means that nothing is known."""
        return 0

    def whole_gpu(self, device: Device) -> tuple[str, str]:
        """The ID and the PCI address of the physical GPU that the device is, or is a part of. It must not block."""
        return device.id, device.id

    def readings(self, address: str) -> Readings:
        """It must not wake a GPU that sleeps, nor open one that is idle."""
        return Readings()

    def stop(self) -> None:
        """End whatever `discover` has started, such as a thread that waits for faults."""
