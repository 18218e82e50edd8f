"""The USB devices that sysfs lists, and how near each comes to a rule."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import devlet
from devlet.drivers.compatible.generic_settings import UsbRule

SYSFS = "/sys/bus/usb/devices"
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


def _read(file: Path) -> str:
    with open(file, "rb") as stream:
        return stream.read(4096).decode(errors="replace").removesuffix("\n")


def _device(host: devlet.Host, port: str) -> UsbDevice | None:
    try:
        folder = host.path(f"{SYSFS}/{port}")
        vendor, product, bus, number = (_read(folder / name) for name in ("idVendor", "idProduct", "busnum", "devnum"))
        node = f"{NODES}/{int(bus):03}/{int(number):03}"
    except (OSError, ValueError):
        return None  # an interface, or unplugged just now
    try:
        serial = _read(folder / "serial")
    except OSError:
        serial = ""
    return UsbDevice(port, vendor.lower(), product.lower(), serial, node)


def usb_devices(host: devlet.Host) -> list[UsbDevice]:
    try:
        ports = sorted(os.listdir(host.path(SYSFS)))
    except OSError:
        return []
    return [device for port in ports if (device := _device(host, port))]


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
