"""Decides which IOMMU groups the `vfio` driver offers, and which of their functions it may take from the host.

A group is one device, named after the first of its functions that the rule matches. `bind` takes only the functions
that the rule matches, and the parts of a matched graphics card. Any other member must have no driver of the host's, or
the group is not offered. The same checks run in `discover` and again in `prepare`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

import devlet
from devlet.drivers.vfio.host_use import HostUse
from devlet.drivers.vfio.settings import VfioRule
from devlet.hardware import PciDevice, iommu, pci_device

_DISPLAY_CLASS = "03"
# A graphics card's other functions: the sound of its displays, and its USB-C port with that port's controller.
_CARD_PARTS = ("0403", "0c03", "0c80")


class GroupData(msgspec.Struct):
    """A device's `data`. It is stored with the allocation, so it outlasts a change of the config."""

    functions: dict[str, str]
    """By address, the vendor and device ID of each function that is meant for the pod. The first names the device."""
    bind: bool = False
    vfio_driver: str | None = None


def is_group(device: devlet.Device) -> bool:
    """False if a driver of another type, such as `host`, had the entry's name when a pod got the device."""
    return isinstance(device.data, dict) and "functions" in device.data


def model_of(function: PciDevice) -> str:
    return f"{function.vendor}:{function.product}"


def members_with(function: PciDevice) -> list[PciDevice]:
    """The PCI functions of the function's group. Without an IOMMU, a function has no group until it is bound."""
    group = function.iommu_group
    return (group.devices if group else []) or [function]


def _is_part_of(part: PciDevice, card: PciDevice) -> bool:
    return (
        card.class_code.startswith(_DISPLAY_CLASS)
        and part.class_code.startswith(_CARD_PARTS)
        and (part.name[:-1], part.vendor) == (card.name[:-1], card.vendor)
    )


@dataclass(frozen=True)
class Group:
    host: devlet.Host
    functions: Sequence[PciDevice]
    """Those that are meant for the pod. The first names the device."""
    bind: bool
    vfio_driver: str | None

    @classmethod
    def of_rule(cls, host: devlet.Host, rule: VfioRule, first: PciDevice, matched: Sequence[PciDevice]) -> "Group":
        members, addresses = members_with(first), {each.name for each in matched}
        own = [each for each in members if each.name in addresses]
        others = [each for each in members if each in own or any(_is_part_of(each, card) for card in own)]
        return cls(host, list(dict.fromkeys([first, *others])), rule.bind, rule.vfio_driver)

    @classmethod
    def of_device(cls, host: devlet.Host, device: devlet.Device) -> "Group | None":
        """None if a function has gone, or if other hardware has its address now."""
        data = msgspec.convert(device.data, GroupData)
        functions = [each for address in data.functions if (each := pci_device(host, address))]
        if {each.name: model_of(each) for each in functions} != data.functions:
            return None
        return cls(host, sorted(functions, key=lambda each: each.name != device.id), data.bind, data.vfio_driver)

    @property
    def first(self) -> PciDevice:
        return self.functions[0]

    @property
    def is_isolated(self) -> bool:
        group = self.first.iommu_group
        return group is not None and group.is_isolated

    @property
    def occupies(self) -> tuple[str, ...]:
        return tuple(sorted({f"pci/{each.name}" for each in (*self.functions, *members_with(self.first))}))

    def to_take(self) -> list[PciDevice]:
        """The functions that `bind` has yet to move to VFIO."""
        return [each for each in self.functions if self.bind and not iommu.is_on_vfio(each)]

    def wanted_driver(self, function: PciDevice) -> str:
        return self.vfio_driver or iommu.variant_module(self.host, function) or iommu.VFIO_PCI

    def problem(self, use: HostUse) -> str | None:
        """Why no new pod can have the group at present."""
        return next(self._problems(use), None)

    def _problems(self, use: HostUse) -> Iterator[str]:
        first, group, to_take = self.first, self.first.iommu_group, self.to_take()
        if group is None and not (self.bind and iommu.allows_no_iommu(self.host)):
            yield f"{first.name} has no IOMMU group; turn the IOMMU on in the firmware and on the kernel's command line"
        if not (self.bind or iommu.is_on_vfio(first)):
            yield f"{first.name} is bound to {first.driver or 'no driver'}; bind it to vfio-pci, or set 'bind: true'"
        if group and not self.bind and (problem := iommu.why_not_viable(group)):
            yield f"{first.name} {problem}"
        for other in iommu.blockers(group) if group else ():
            if other not in to_take:
                yield (
                    f"{first.name} shares its IOMMU group with {other.name}, which is bound to {other.driver} and is "
                    "not to be taken; match it under 'pci' too, or move the card to another slot"
                )
        for function in to_take:
            if reason := use.of(function):
                yield f"{function.name} stays with the node: {reason}"
            if not iommu.loaded_driver(self.host, driver := self.wanted_driver(function)):
                other_way = "" if driver == iommu.VFIO_PCI or self.vfio_driver else ", or set 'vfioDriver: vfio-pci'"
                yield f"{function.name} needs the driver {driver}; run 'modprobe {driver}' on the node{other_way}"
        if group and not to_take and (node := iommu.missing_node(self.host, group)):
            yield f"{first.name} needs {node}, which is missing"

    def device(self, resource: str) -> devlet.Device:
        first = self.first
        data = GroupData({each.name: model_of(each) for each in self.functions}, self.bind, self.vfio_driver)
        ids = {"vendor": first.vendor, "device": first.product, "class": first.class_code}
        return devlet.Device(
            first.name,
            resource,
            attributes={**ids, "isolated": self.is_isolated, **first.standard_attributes},
            numa_node=first.numa_node,
            occupies=self.occupies,
            data=msgspec.to_builtins(data),
        )
