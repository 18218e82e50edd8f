"""The `vfio` driver's settings, and the checks that they pass when the config is loaded.

Each message starts with the key that is wrong, which lets the config loader point at its line.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from devlet.hardware import PciDevice, ids
from devlet.model.names import resource_problem

_LIMIT = Meta(min_length=1, max_length=256)


@dataclass(frozen=True)
class PciMatch:
    """A key that is left out matches anything."""

    vendor: str | None = None
    device: str | None = None
    class_: str | None = None
    """The first 2, 4 or 6 hex digits of the class code."""
    driver: str | None = None
    """The kernel driver that the function has while no pod holds it."""
    address: str | None = None

    def __post_init__(self) -> None:
        for key in ("vendor", "device"):
            if (written := getattr(self, key)) is not None:
                object.__setattr__(self, key, ids.hex_id(key, written))
        if self.class_ is not None:
            object.__setattr__(self, "class_", ids.class_prefix(self.class_))
        if self.address is not None:
            object.__setattr__(self, "address", ids.pci_address(self.address))
        if self.driver == "":
            raise ValueError("driver: it is empty; remove it to match any driver")
        if not (self.vendor or self.class_ or self.driver or self.address):
            raise ValueError("this could match any PCI device; give a vendor, a class, a driver or an address")

    def matches(self, function: PciDevice) -> bool:
        return (
            (not self.address or self.address == function.name)
            and (not self.vendor or self.vendor == function.vendor)
            and (not self.device or self.device == function.product)
            and (not self.class_ or function.class_code.startswith(self.class_))
            and (not self.driver or self.driver == function.driver)
        )

    def __str__(self) -> str:
        return ", ".join(f"{key.rstrip('_')} {value}" for key, value in vars(self).items() if value)


@dataclass(frozen=True)
class MdevMatch:
    type: Annotated[str, _LIMIT]
    """A glob for the type's ID, such as nvidia-222, or for its name, such as GRID T4-1B."""


@dataclass(frozen=True)
class VfioRule:
    """Each IOMMU group that has a matching function is one device, and so is each matching mediated device."""

    pci: PciMatch | Annotated[tuple[PciMatch, ...], _LIMIT] | None = None
    bind: bool = False
    """Bind the group to VFIO when a pod gets it, and give it back to its own drivers afterwards."""
    vfio_driver: str | None = None
    """The driver that `bind` uses. By default, the kernel's variant of vfio-pci for the device, or else vfio-pci."""
    mdev: MdevMatch | None = None

    def __post_init__(self) -> None:
        if not (self.pci or self.mdev):
            raise ValueError("nothing is matched; add 'pci' or 'mdev'")
        if self.mdev and (self.pci or self.bind):
            raise ValueError("mdev: it cannot go with 'pci' or 'bind'; give mediated devices a resource of their own")
        if self.vfio_driver is not None and not self.bind:
            raise ValueError("vfioDriver: it goes with 'bind: true'; add that, or remove it")
        if self.vfio_driver is not None and not re.fullmatch(r"[\w-]{0,32}vfio[\w-]{0,32}", self.vfio_driver, re.ASCII):
            raise ValueError(f"vfioDriver: {self.vfio_driver!r:.60} is not a VFIO driver; write it like vfio-pci")
        for match in self.pci_matches if self.bind else ():
            # A maker of GPUs or NICs may make the node's chipset too, and nothing shows that a chipset is in use.
            if not (match.address or match.driver or (match.vendor and (match.device or match.class_))):
                raise ValueError(
                    f"pci: '{match}' is too broad for 'bind'; give an address, a driver, "
                    "or a vendor with a device or a class"
                )

    @property
    def pci_matches(self) -> tuple[PciMatch, ...]:
        return self.pci if isinstance(self.pci, tuple) else (self.pci,) if self.pci else ()


@dataclass(frozen=True)
class VfioSettings:
    resources: Annotated[Mapping[str, VfioRule], _LIMIT]

    def __post_init__(self) -> None:
        for name in self.resources:
            if problem := resource_problem(name):
                raise ValueError(f"resources.{name}: this cannot be a resource's name; {problem}")

    @property
    def binds(self) -> bool:
        return any(rule.bind for rule in self.resources.values())
