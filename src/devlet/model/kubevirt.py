"""What KubeVirt needs from a device plugin that is not its own: a variable in the pod, and a line in its config.

KubeVirt's launcher reads one variable for each resource, and gives each of the virtual machine's devices the next
address in it (pkg/virt-launcher/virtwrap/device/hostdevice/addresspool.go in kubevirt/kubevirt). A claim must not set
that variable, because it would replace the one from a limit in the same container. KubeVirt finds a claim's device in
the metadata file.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from devlet.model.device import Device

MDEV_UUID = "mdevUUID"
"""The attribute by which KubeVirt knows a mediated device in the metadata file. It has no domain."""

_PREFIXES = {"pci": "PCI_RESOURCE", "mdev": "MDEV_PCI_RESOURCE", "usb": "USB_RESOURCE"}


class HostDevice(NamedTuple):
    """One device, as KubeVirt names it."""

    kind: Literal["pci", "mdev", "usb"]
    address: str
    """A PCI address, a UUID, or BUS:NUMBER in decimal."""
    model: str | None
    """VENDOR:PRODUCT, or a mediated device's type. None if the device is not set up for virtual machines."""


class ServesKubeVirt:
    """A base for a built-in driver whose devices a virtual machine can have."""

    @classmethod
    def host_device(cls, device: Device) -> HostDevice | None:
        """This runs on the event loop, so it must read no file."""
        raise NotImplementedError


def _host_device(driver: type, device: Device) -> HostDevice | None:
    return driver.host_device(device) if issubclass(driver, ServesKubeVirt) else None


def variables(driver: type, resource: str, devices: Iterable[Device]) -> dict[str, str]:
    """The variables of a container that has `devices` through its limit of `resource`, a name with its domain."""
    suffix = resource.upper().replace("/", "_").replace(".", "_")  # Hyphens stay.
    addresses: dict[str, list[str]] = {}
    for device in devices:
        if found := _host_device(driver, device):
            addresses.setdefault(f"{_PREFIXES[found.kind]}_{suffix}", []).append(found.address)
    return {name: ",".join(each) for name, each in addresses.items()}


def permitted_host_devices(driver: type, domain: str, devices: Iterable[Device]) -> dict[str, list[dict[str, Any]]]:
    """The lists of `spec.configuration.permittedHostDevices` in the KubeVirt object."""
    lists: dict[str, list[dict[str, Any]]] = {}
    for device in devices:
        if (found := _host_device(driver, device)) and found.model:
            vendor, _, product = found.model.partition(":")
            by_kind: dict[str, tuple[str, dict[str, Any]]] = {
                "pci": ("pciHostDevices", {"pciVendorSelector": found.model.upper()}),
                "mdev": ("mediatedDevices", {"mdevNameSelector": found.model}),
                "usb": ("usb", {"selectors": [{"vendor": vendor, "product": product}]}),
            }
            key, selector = by_kind[found.kind]
            item = {"resourceName": f"{domain}/{device.resource}", **selector, "externalResourceProvider": True}
            if item not in lists.setdefault(key, []):
                lists[key].append(item)
    return lists
