"""The settings of the presets `sriov` and `shared-rdma`, and their selectors.

Selectors have the keys and the meaning that they have in the two plugins, so that a converted config picks the same
devices. A device must meet every key of a selector, and any value of a key. Values are compared as written.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from devlet.model.checks import SHARES_LIMIT
from devlet.model.names import resource_problem

# Under the Device Plugin API each resource is a socket and a server.
RESOURCES_LIMIT = 256
SELECTORS_LIMIT = 256
Values = Annotated[tuple[str, ...], Meta(max_length=4096)]

_INDEXES = "[0-9]{1,5}(-[0-9]{1,5})?"
_PARENT = re.compile(f"[^#]+(#{_INDEXES}(,{_INDEXES})*)?")


def allows(values: Values, value: str | None) -> bool:
    return not values or value in values


def allows_function(parents: Values, parent: str | None, index: int | None) -> bool:
    """Whether a list such as ["eth0#0,2-7"] has a virtual function. As in the plugin, a parent's first item decides."""
    for item in parents:
        name, _, ranges = item.partition("#")
        if parent and index is not None and name.lower() == parent.lower():
            bounds = (each.split("-") for each in ranges.split(","))
            return not ranges or any(int(each[0]) <= index <= int(each[-1]) for each in bounds)
    return not parents


def _check_names(names: Iterable[str]) -> None:
    for name in names:
        if problem := resource_problem(name):
            raise ValueError(f"resources.{name}: this cannot be a resource's name; {problem}")


@dataclass(frozen=True)
class PciSelector:
    vendors: Values = ()
    devices: Values = ()
    drivers: Values = ()
    pci_addresses: Values = ()


@dataclass(frozen=True)
class Selector(PciSelector):
    acpi_indexes: Values = ()
    pf_names: Values = ()
    root_devices: Values = ()
    link_types: Values = ()
    is_rdma: bool = False
    need_vhost_net: bool = False

    def __post_init__(self) -> None:
        for key, parents in (("pfNames", self.pf_names), ("rootDevices", self.root_devices)):
            for item in parents:
                if not _PARENT.fullmatch(item):
                    raise ValueError(f"{key}: {item!r:.80} has no valid range of functions; write it like NAME#0,2-7")


@dataclass(frozen=True)
class Pool:
    selectors: Selector | Annotated[tuple[Selector, ...], Meta(min_length=1, max_length=SELECTORS_LIMIT)]
    device_type: Literal["netDevice", "accelerator"] = "netDevice"
    exclude_topology: bool = False
    additional_info: Mapping[str, Mapping[str, str]] | None = None
    """By PCI address or "*", values for the key `extra` of the _INFO variable."""

    @property
    def listed_selectors(self) -> tuple[Selector, ...]:
        return self.selectors if isinstance(self.selectors, tuple) else (self.selectors,)


@dataclass(frozen=True)
class SriovSettings:
    preset: Literal["sriov"]
    resources: Annotated[Mapping[str, Pool], Meta(min_length=1, max_length=RESOURCES_LIMIT)]
    """A function goes to the first resource that selects it. One named DOMAIN/NAME is left to another entry."""

    def __post_init__(self) -> None:
        _check_names(name.rpartition("/")[2] for name in self.resources)

    @property
    def own_resources(self) -> tuple[str, ...]:
        return tuple(name for name in self.resources if "/" not in name)


@dataclass(frozen=True)
class NicSelector:
    vendors: Values = ()
    deviceIDs: Values = ()  # The plugin's spelling has no snake_case form.
    drivers: Values = ()
    if_names: Values = ()
    link_types: Values = ()


@dataclass(frozen=True)
class SharedPool:
    shares: Annotated[int, Meta(ge=0, le=SHARES_LIMIT)]
    selectors: NicSelector = field(default_factory=NicSelector)
    management: bool = False
    """Also give the umad and issm nodes, with which a pod can manage the fabric."""

    def __post_init__(self) -> None:
        if self.selectors == NicSelector():
            raise ValueError('this could match any NIC; add \'selectors\', such as {"ifNames": ["ib0"]}')


@dataclass(frozen=True)
class SharedRdmaSettings:
    preset: Literal["shared-rdma"]
    resources: Annotated[Mapping[str, SharedPool], Meta(min_length=1, max_length=RESOURCES_LIMIT)]

    def __post_init__(self) -> None:
        _check_names(self.resources)
