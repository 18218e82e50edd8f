"""The preset `sriov`, which offers PCI functions as k8snetworkplumbingwg/sriov-network-device-plugin does.

A device's ID is its bare PCI address, which Multus takes from the kubelet and passes to a CNI plugin. This driver never
binds, configures or moves a function. A CNI plugin moves its interface into a pod, and perhaps its RDMA device, so no
selector may depend on those being on the host. For the same reason the nodes come from `prepare`, not from `discover`.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

import devlet
from devlet import hardware
from devlet.drivers.sriov import container
from devlet.drivers.sriov.nics import NETWORK_CLASS, SRIOV_PLUGIN, link_type
from devlet.drivers.sriov.settings import Pool, Selector, SriovSettings, allows, allows_function
from devlet.hardware import PciDevice, iommu, rdma, routes, sysfs
from devlet.model.extensions import DeclaresSize, KnowsDomain, Replaced, ReplacesPlugin, Size

_CLASSES = {"netDevice": NETWORK_CLASS, "accelerator": "12"}


def _port_and_indexes(parent: PciDevice) -> tuple[str | None, dict[str, int]]:
    indexes = {function.name: index for index, function in parent.virtual_functions.items()}
    return next((each.name for each in parent.uplinks), None), indexes


class _Scan:
    """One run of `discover`. A card can have hundreds of functions, so each is read once for all selectors."""

    def __init__(self, host: devlet.Host) -> None:
        self._host = host
        self._uplinks = routes.Uplinks(host)
        self._ids = functools.cache(lambda function: (function.vendor, function.product, function.driver))
        self._parent = functools.cache(lambda function: function.physical_function)
        self._port_and_indexes = functools.cache(_port_and_indexes)

    def selects(self, selector: Selector, function: PciDevice) -> bool:
        asked = (selector.pci_addresses, selector.vendors, selector.devices, selector.drivers)
        if not all(map(allows, asked, (function.name, *self._ids(function)))):
            return False
        if selector.pf_names or selector.root_devices:
            if not (parent := self._parent(function)):
                return False
            port, indexes = self._port_and_indexes(parent)
            for parents, name in ((selector.pf_names, port), (selector.root_devices, parent.name)):
                if not allows_function(parents, name, indexes.get(function.name)):
                    return False
        if selector.acpi_indexes and function.read("acpi_index", "") not in selector.acpi_indexes:
            return False
        if selector.link_types and link_type(function) not in selector.link_types:
            return False
        # The kernel keeps the folder, empty, while the RDMA device is in a pod's network namespace.
        return (
            not selector.is_rdma
            or function.child("infiniband").folder.exists()
            or bool(rdma.rdma_devices_of(self._host, function))
        )

    def use_by_node(self, function: PciDevice) -> str | None:
        if function.virtual_functions:
            return "it has virtual functions"
        return next(filter(None, map(self._uplinks.use_of, function.network_interfaces)), None)


class SriovFunctions(devlet.Driver[None], ReplacesPlugin, KnowsDomain, DeclaresSize):
    settings: SriovSettings
    watch_subsystems = ("pci", "infiniband")
    watch_paths = ("/dev/vfio", sysfs.PCI_DEVICES)
    # No event says that a function has become the node's uplink.
    discover_before_use = True

    @classmethod
    def replaced(cls, settings: SriovSettings) -> Replaced:
        return SRIOV_PLUGIN

    @classmethod
    def size_of(cls, settings: SriovSettings) -> Size:
        return Size(*[len(settings.own_resources)] * 3)

    @property
    def fixed_resources(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.settings.own_resources

    def manifests(self) -> devlet.Manifests:
        seen = [devlet.Mount(path, read_only=True) for path in ("/dev", "/sys", routes.HOST_NET)]
        return devlet.Manifests(mounts=[*seen, devlet.Mount(container.INFO_FOLDER)])

    def discover(self) -> Iterator[devlet.Device | devlet.Skipped]:
        held = {device.id: device for allocation in self.allocations for device in allocation.devices if device.data}
        scan = _Scan(self.host)
        empty = dict.fromkeys(self.fixed_resources)
        for function in hardware.pci_devices(self.host):
            try:
                device = held.get(function.name)
                found = self._held(device, function) if device else self._match(function, scan)
            except (OSError, ValueError) as error:
                found = devlet.Skipped(function.name, f"it cannot be read: {error}")
            if found:
                empty.pop(found.resource if isinstance(found, devlet.Device) else found.name, None)
                yield found
        for resource in empty:
            yield devlet.Skipped(resource, "no function meets its selectors, or an earlier resource has each that does")

    def prepare(self, allocation: devlet.Allocation[None]) -> devlet.Edits:
        return container.prepare(self.host, self.domain, allocation.devices)

    def _held(self, device: devlet.Device, function: PciDevice) -> devlet.Device:
        """A held function keeps its resource, whatever its pod does to it and however the config changes."""
        # The plugin deletes its files when it stops, and a reboot does too. Multus reads them for each new sandbox.
        with contextlib.suppress(OSError):
            container.write_info_file(self.host, self.domain, device, function, only_if_missing=True)
        return replace(device, fault=container.fault_of(self.host, function, device.data["driver"]))

    def _match(self, function: PciDevice, scan: _Scan) -> devlet.Device | devlet.Skipped | None:
        class_code = function.class_code if function.driver else ""
        for resource, pool in self.settings.resources.items():
            if not class_code.startswith(_CLASSES[pool.device_type]):
                continue
            for selector in pool.listed_selectors:
                if not scan.selects(selector, function):
                    continue
                if "/" in resource:
                    return None
                if pool.device_type == "netDevice" and (use := scan.use_by_node(function)):
                    return devlet.Skipped(resource, f"{function.name} is not offered, as {use}")
                return self._device(function, resource, pool, selector)
        return None

    def _device(self, function: PciDevice, resource: str, pool: Pool, selector: Selector) -> devlet.Device:
        driver, info = function.driver or "", pool.additional_info
        group = function.iommu_group if driver == iommu.VFIO_PCI else None
        # Whoever opens a group's node can use each of its functions. A bridge cannot be used that way.
        members = [each for each in group.devices if not iommu.is_bridge(each)] if group else []
        return devlet.Device(
            function.name,
            resource,
            attributes={
                "vendor": function.vendor,
                "device": function.product,
                "driver": driver,
                **function.standard_attributes,
                # Multus finds a claim's function by these two (pkg/draclient in multus-cni).
                "k8s.cni.cncf.io/deviceID": function.name,
                "k8s.cni.cncf.io/resourceName": f"{self.domain}/{resource}",
            },
            numa_node=None if pool.exclude_topology else function.numa_node,
            fault=container.fault_of(self.host, function, driver),
            occupies=sorted({f"pci/{each.name}" for each in (function, *members)}),
            data=container.Offer(
                driver=driver,
                is_nic=pool.device_type == "netDevice",
                rdma=selector.is_rdma,
                vhost=selector.need_vhost_net,
                extra=None if info is None else {**info.get("*", {}), **info.get(function.name, {})},
            ),
        )
