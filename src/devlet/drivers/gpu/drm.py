"""What AMD's and Intel's GPUs have in common: sysfs describes them, and a container needs only their device nodes."""

from collections.abc import Callable, Iterable
from functools import cached_property

from devlet.drivers.gpu.maker import IDLE_RESCAN_SECONDS, Gpu, LeftOut, Maker, Readings
from devlet.hardware import PciDevice, pci_device
from devlet.hardware.gpus import GpuFunctions, gpu_sensors
from devlet.model.device import Skipped
from devlet.model.errors import explain


class DrmMaker(Maker):
    rescan_seconds = IDLE_RESCAN_SECONDS

    @cached_property
    def functions(self) -> GpuFunctions:
        return GpuFunctions(self.driver.host)

    def readings(self, address: str) -> Readings:
        function = pci_device(self.driver.host, address)
        return Readings(**gpu_sensors(function)) if function else Readings()

    def missing_node(self, nodes: Iterable[str]) -> str | None:
        """A fault, if one of the nodes does not exist. A runtime would refuse to create the container."""
        missing = next((node for node in nodes if not self.driver.host.path(node).exists()), None)
        return missing and f"{missing} does not exist; check that the host's /dev is a devtmpfs, and is mounted here"


def or_skipped(name: str, read: Callable[[], Gpu | Skipped]) -> Gpu | Skipped:
    try:
        return read()
    except (OSError, ValueError) as error:
        return Skipped(name, f"it cannot be read from sysfs: {explain(error)}")


def why_no_render_node(function: PciDevice, modules: tuple[str, ...]) -> Skipped:
    """`modules` are the kernel drivers that can serve the maker's GPUs."""
    driver = function.driver
    if driver is None:
        return Skipped(function.name, f"no kernel driver is bound to this GPU; load {' or '.join(modules)}")
    if driver in modules:
        return Skipped(function.name, f"{driver} has made no render node for this GPU; look for its errors in dmesg")
    return LeftOut(function.name, f"it is bound to {driver}, and not to {' or '.join(modules)}")
