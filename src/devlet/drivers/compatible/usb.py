"""Matches USB devices against the `usb` rules of generic-device-plugin's config.

As in that plugin, a rule must equal both the vendor and the product, and a container gets only the device's node under
/dev/bus/usb. When a rule matches nothing, `nearest_miss` describes the most similar device for the message.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import devlet
from devlet import hardware
from devlet.drivers.compatible.generic_settings import UsbRule
from devlet.hardware.sysfs import USB_DEVICES, replaced

SYSFS = USB_DEVICES
NODES = "/dev/bus/usb"


@dataclass(frozen=True)
class UsbDevice:
    port: str
    vendor: str
    product: str
    serial: str
    node: str

    def fits(self, rule: UsbRule) -> bool:
        return (self.vendor, self.product) == (rule.vendor, rule.product) and rule.serial in ("", self.serial)


def _snapshot(device: hardware.UsbDevice) -> UsbDevice | None:
    try:
        vendor, product, node = device.vendor, device.product, device.node
    except (OSError, ValueError):  # The device has just been unplugged.
        return None
    try:
        # The serial is taken as it is, even if it is blank. `device.serial` would escape it.
        serial = replaced(device.read("serial"))
    except OSError:
        serial = ""
    return UsbDevice(device.name, vendor.lower(), product.lower(), serial, node)


def usb_devices(host: devlet.Host) -> list[UsbDevice]:
    """The ID of a group of devices is a hash of their nodes in this order, which is that of their names as text."""
    devices = sorted(hardware.usb_devices(host, root_hubs=True), key=lambda device: device.name)
    return list(filter(None, map(_snapshot, devices)))


def nearest_miss(rule: UsbRule, devices: Sequence[UsbDevice]) -> str:
    def likeness(device: UsbDevice) -> int:
        return 2 * (device.vendor == rule.vendor) + (device.product == rule.product)

    near = max(devices, key=likeness, default=None)
    if near is None or not likeness(near):
        return f"no USB device is {rule}"
    serial = ""
    if likeness(near) == 3:
        serial = f" with serial {near.serial!r:.80}" if near.serial else " with no serial"
    return f"{near.vendor}:{near.product}{serial} is on port {near.port}; the config asks for {rule}"
