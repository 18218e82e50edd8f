"""Finds what GPUs of any maker show in sysfs: their PCI functions, DRM and accelerator nodes, and sensors."""

import contextlib
import posixpath
import re
from dataclasses import dataclass

from devlet.hardware import sysfs
from devlet.hardware.devices import DrmDevice, PciDevice, SysfsDevice, drm_devices, pci_devices
from devlet.hardware.sysfs import HostFiles

# Display controllers, and processing accelerators, which is the class of AMD's MI300.
_GPU_CLASSES = ("03", "12")
# For each quantity, the files that may have it, best first, and how many of their units make one. See the kernel's
# Documentation/gpu/amdgpu/thermal.rst, and sysfs-driver-intel-{i915,xe}-hwmon in Documentation/ABI/testing.
_SENSORS = {
    "utilization_ratio": (["gpu_busy_percent"], 100),
    "memory_used_bytes": (["mem_info_vram_used"], 1),
    "memory_total_bytes": (["mem_info_vram_total"], 1),
    "temperature_celsius": (["{hwmon}/temp1_input", "{hwmon}/temp2_input"], 1000),
    "power_watts": (["{hwmon}/power1_average", "{hwmon}/power1_input"], 10**6),
    "energy_joules_total": (["{hwmon}/energy1_input", "{hwmon}/energy2_input"], 10**6),
}


class GpuFunctions:
    """Lists the PCI functions that may be GPUs, whether or not a kernel driver is bound to them.

    A server has hundreds of functions, so each one's class is read only once for as long as its address exists.
    """

    def __init__(self, host: HostFiles) -> None:
        self._host = host
        self._vendors: dict[str, str | None] = {}

    def of(self, vendor: str) -> list[PciDevice]:
        functions, vendors = pci_devices(self._host), {}
        for function in functions:
            try:
                if function.name in self._vendors:
                    vendors[function.name] = self._vendors[function.name]
                elif code := function.class_code:
                    vendors[function.name] = function.vendor if code.startswith(_GPU_CLASSES) else None
            except OSError:  # It has just been removed.
                continue
        self._vendors = vendors
        return [function for function in functions if vendors.get(function.name) == vendor]


@dataclass(frozen=True)
class Renderer:
    """A render node, with the card node of the same device."""

    render: DrmDevice
    card: DrmDevice | None
    parent: str
    """The name of the device that has both: a PCI address, or a platform device such as amdgpu_xcp_3."""

    @property
    def nodes(self) -> list[str]:
        return [each.node for each in (self.card, self.render) if each]


def renderers(host: HostFiles) -> dict[str, Renderer]:
    """Every device that can render, by the name of its render node. A server's display chip has only a card node."""
    found = [(each, posixpath.dirname(posixpath.dirname(each.path))) for each in drm_devices(host)]
    cards = {parent: each for each, parent in found if each.name.startswith("card")}
    return {
        each.name: Renderer(each, cards.get(parent), posixpath.basename(parent))
        for each, parent in found
        if each.name.startswith("renderD")
    }


def accel_devices(host: HostFiles) -> list[SysfsDevice]:
    """The devices of the kernel's accelerator class, such as NPUs. The node of each is /dev/accel/<name>."""
    names = sysfs.names_in(host.path("/sys/class/accel"))
    return [SysfsDevice(host, f"/sys/class/accel/{name}") for name in names if re.fullmatch("accel[0-9]+", name)]


def gpu_sensors(function: PciDevice) -> dict[str, float]:
    """What amdgpu, i915 or xe shows of a GPU's load and sensors. A read can wake a GPU, so one that sleeps has none."""
    if function.read("power/runtime_status", "") == "suspended":
        return {}
    # i915 adds a folder for each tile, whose name is longer than the driver's.
    folders = (f"hwmon/{name}" for name in sysfs.names_in(function.folder / "hwmon"))
    hwmon = next((each for each in folders if function.read(f"{each}/name", "") == function.driver), "hwmon")
    found = {}
    for quantity, (files, scale) in _SENSORS.items():
        for file in files:
            with contextlib.suppress(OSError, ValueError):  # A file may exist for a sensor that the card lacks.
                found[quantity] = int(function.read(file.format(hwmon=hwmon))) / scale
                break
    return found
