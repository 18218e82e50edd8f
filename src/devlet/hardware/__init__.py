"""Typed views of a node's hardware, read from sysfs and udev's database under the host root.

Drivers list their devices with this package, so that all of them read and spell hardware in the same way. Each
function takes the driver's `self.host`. docs/hardware.md is the reference.

The names in `__all__` are public. The modules of this package are not: they also hold the agent's own checks of disks.
"""

from devlet.hardware.devices import (
    BlockDevice,
    DrmDevice,
    IommuGroup,
    NetworkInterface,
    PciDevice,
    SysfsDevice,
    UsbDevice,
    block_devices,
    device_at,
    drm_devices,
    network_interfaces,
    owner_of,
    pci_device,
    pci_devices,
    usb_devices,
)
from devlet.hardware.sysfs import escaped
from devlet.hardware.udev import UdevRecord, udev_record

__all__ = [
    "BlockDevice",
    "DrmDevice",
    "IommuGroup",
    "NetworkInterface",
    "PciDevice",
    "SysfsDevice",
    "UdevRecord",
    "UsbDevice",
    "block_devices",
    "device_at",
    "drm_devices",
    "escaped",
    "network_interfaces",
    "owner_of",
    "pci_device",
    "pci_devices",
    "udev_record",
    "usb_devices",
]
