"""Finds the standard PCI attributes of a device that a driver knows only by its nodes.

A claim aligns the devices of different drivers by these attributes. A wrong value would pair the wrong devices, so a
device that spans several PCI functions gets only the values that all of them have.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from devlet.hardware.devices import PciDevice, owner_of, pci_device
from devlet.hardware.sysfs import HostFiles
from devlet.model.device import NUMA_NODE, PCI_BUS_ID, Device


def nvidia_addresses(host: HostFiles, minor: str) -> Iterator[str]:
    """NVIDIA's nodes are not in /sys/dev. Its kernel module lists each GPU's minor number under its PCI address."""
    for file in host.path("/proc/driver/nvidia/gpus").glob("*/information"):
        with contextlib.suppress(OSError):
            if re.search(rf"^Device Minor:\s*{minor}$", file.read_text(errors="replace"), re.MULTILINE):
                yield file.parent.name


def _addresses(host: HostFiles, name: str) -> Iterator[str]:
    if name.startswith("pci/"):
        yield name.split("/")[1]
    elif gpu := re.fullmatch("/dev/nvidia([0-9]+)", name):
        yield from nvidia_addresses(host, gpu[1])
    elif name.startswith("/dev/vfio/") and isinstance(owner := owner_of(host, name), PciDevice):
        yield owner.name


def standard_attributes(host: HostFiles, names: Iterable[str]) -> dict[str, str | int]:
    """The attributes of the hardware that has these names, as `Device.occupies` takes them."""
    try:
        functions = [pci_device(host, address) for address in {a for name in names for a in _addresses(host, name)}]
        first, *others = [function.standard_attributes if function else {} for function in functions] or [{}]
    except (OSError, ValueError):  # The function has just gone.
        return {}
    return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}


def aligned(host: HostFiles, device: Device) -> Device:
    """The device with the attributes and the NUMA node of what it occupies, unless it has an address already."""
    if PCI_BUS_ID in device.attributes or not (found := standard_attributes(host, device.occupies or ())):
        return device
    numa_node = int(found[NUMA_NODE]) if NUMA_NODE in found else None
    return replace(device, attributes={**device.attributes, **found}, numa_node=numa_node)
