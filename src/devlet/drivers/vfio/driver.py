"""The `vfio` driver, which gives a pod an IOMMU group, for a virtual machine or a driver in user space.

A device is named by a PCI address, because a group's number can change at a reboot. For the same reason the nodes come
from `prepare`. A device occupies every function of its group, so no other entry gives one of them out meanwhile.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import devlet
from devlet.drivers.vfio import mediated
from devlet.drivers.vfio.binding import Bindings
from devlet.drivers.vfio.groups import Group, is_group
from devlet.drivers.vfio.host_use import HostUse
from devlet.drivers.vfio.settings import VfioRule, VfioSettings
from devlet.hardware import PciDevice, iommu, pci_devices
from devlet.model.edits import combine
from devlet.model.extensions import Caution, ChecksNode, DeclaresSize, SeesOtherHolders, Size
from devlet.model.kubevirt import HostDevice, ServesKubeVirt

if TYPE_CHECKING:
    from devlet.model.doctor import Result


class Vfio(devlet.Driver[None], DeclaresSize, SeesOtherHolders, ChecksNode, ServesKubeVirt):
    """The driver behind `type: vfio`."""

    settings: VfioSettings
    watch_subsystems = ("pci", "vfio", "vfio-dev", "mdev", "drivers")
    metadata_file = True  # KubeVirt finds a claim's device in it.
    watch_paths = ("/dev/vfio",)

    @property
    def fixed_resources(self) -> Sequence[str]:  # type: ignore[override]
        return tuple(self.settings.resources)

    @classmethod
    def size_of(cls, settings: VfioSettings) -> Size:
        count = len(settings.resources)
        return Size(resources=count, devices=count, shares=count)

    @classmethod
    def host_device(cls, device: devlet.Device) -> HostDevice | None:
        """Only a group's first function is named. KubeVirt would take another one in place of a second card."""
        if mediated.is_mediated(device):
            return HostDevice("mdev", device.id, str(device.attributes.get("mdevType", device.data["mdev"])))
        return HostDevice("pci", device.id, device.data["functions"][device.id]) if is_group(device) else None

    def check_node(self) -> "list[Result]":
        from devlet.drivers.vfio.checks import check_node

        return check_node(self.host, self.settings)

    def manifests(self) -> devlet.Manifests:
        if not self.settings.binds:
            return super().manifests()
        # `disks` adds the container that knows what the host has mounted or open. Only a privileged container's device
        # cgroup lets the agent open a group, which tells whether an unbind would hang.
        mounts = [devlet.Mount("/sys"), *(devlet.Mount(path, read_only=True) for path in ("/dev", iommu.MODULES))]
        return devlet.Manifests(mounts=mounts, privileged=True, disks=True)

    def discover(self) -> Iterator[devlet.Device | devlet.Skipped]:
        use, functions = HostUse(self.host), pci_devices(self.host)
        offered: dict[str, str] = {}  # The resource that has each name of `occupies`.
        for device in self._held(use):
            offered |= dict.fromkeys(device.occupies or (), device.resource)
            yield device
        rules = self.settings.resources.items()
        globs = {resource: rule.mdev.type.replace(" ", "_") for resource, rule in rules if rule.mdev}
        held = [device for each in self.allocations for device in each.devices if mediated.is_mediated(device)]
        yield from mediated.discover(self.host, globs, held)
        for resource, rule in rules:
            if rule.pci:
                yield from self._groups(resource, rule, functions, use, offered)

    def _held(self, use: HostUse) -> Iterator[devlet.Device]:
        """A held group is found by its addresses. It may be on another driver now, and its own pod uses it."""
        for device in (device for allocation in self.allocations for device in allocation.devices):
            try:
                if mediated.is_mediated(device):
                    continue
                if not is_group(device):
                    yield device
                elif group := Group.of_device(self.host, device):
                    yield replace(device, occupies=group.occupies, fault=None if group.bind else group.problem(use))
            except OSError:  # It has just been removed.
                continue

    def _groups(
        self, resource: str, rule: VfioRule, functions: Sequence[PciDevice], use: HostUse, offered: dict[str, str]
    ) -> Iterator[devlet.Device | devlet.Skipped]:
        matched = [function for function in functions if _matches(rule, function)]
        if not matched and resource not in offered.values():
            yield devlet.Skipped(resource, f"no PCI function has {' or '.join(map(str, rule.pci_matches))}")
        seen: set[str] = set()
        for function in matched:
            name = f"pci/{function.name}"
            if offered.get(name, resource) != resource:
                yield devlet.Skipped(resource, f"the IOMMU group of {function.name} is resource {offered[name]}")
            if name in offered or name in seen:
                continue
            try:
                group = Group.of_rule(self.host, rule, function, matched)
                seen.update(group.occupies)
                if problem := group.problem(use):
                    yield devlet.Skipped(resource, problem)
                    continue
                yield (device := group.device(resource))
            except (OSError, ValueError) as error:
                yield devlet.Skipped(resource, f"{function.name} cannot be read: {error}")
                continue
            offered |= dict.fromkeys(device.occupies or (), resource)
            if not device.attributes["isolated"]:
                yield Caution(f"device {device.id}", iommu.NO_IOMMU_WARNING)

    def prepare(self, allocation: devlet.Allocation[None]) -> devlet.Edits:
        use, bindings = HostUse(self.host), Bindings(self.host, allocation.state)
        # Every group is checked before any is touched. The node may have begun to use one since it was offered.
        groups = [self._checked(device, use) for device in allocation.devices if not mediated.is_mediated(device)]
        slices = [mediated.prepare(self.host, device) for device in allocation.devices if mediated.is_mediated(device)]
        for group in groups:
            # A GPU's sound function depends on the GPU, so it leaves first.
            for function in reversed(group.to_take()):
                driver = group.wanted_driver(function)
                bindings.take(function, iommu.loaded_driver(self.host, driver) or driver)
        return combine([*map(self._edits, groups), *slices])

    def _checked(self, device: devlet.Device, use: HostUse) -> Group:
        if not is_group(device):
            raise devlet.Rejected(f"the device {device.id} is from before this entry was of type vfio; replace the pod")
        if (group := Group.of_device(self.host, device)) is None:
            raise devlet.NotYet(f"the function {device.id} has gone")
        if group.occupies != tuple(device.occupies or ()):
            self.changed()
            raise devlet.NotYet(f"the IOMMU group of {device.id} has other members than when it was offered")
        if problem := group.problem(use):
            raise devlet.NotYet(problem)
        return group

    def _edits(self, group: Group) -> devlet.Edits:
        first = group.first
        if (kernels := first.iommu_group) is None or iommu.missing_node(self.host, kernels):
            raise devlet.NotYet(f"{first.name} is bound to {first.driver}, but its VFIO nodes are not there yet")
        if problem := iommu.why_not_viable(kernels):
            raise devlet.NotYet(f"{first.name} {problem}")
        # Each device has a variable of its own, because a container may have several claims and resources.
        variable = "VFIO_DEVICE_" + first.name.upper().replace(":", "_").replace(".", "_")
        addresses = ",".join(each.name for each in group.functions if iommu.is_on_vfio(each))
        return devlet.Edits(env={variable: addresses}, device_nodes=iommu.nodes_of(self.host, kernels))

    def release(self, allocation: devlet.Allocation[None]) -> None:
        Bindings(self.host, allocation.state).give_back()


def _matches(rule: VfioRule, function: PciDevice) -> bool:
    try:
        return any(match.matches(function) for match in rule.pci_matches)
    except OSError:  # It has just been removed.
        return False
