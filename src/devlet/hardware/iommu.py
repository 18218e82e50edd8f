"""Says whether an IOMMU group can be used through VFIO, and which device nodes a container needs for it.

The kernel gives out a group only as a whole, and only while it is viable: no member has a driver that does DMA for the
host. Group numbers can change at a reboot, so callers store PCI addresses. Documentation/driver-api/vfio.rst in Linux
describes all of this.

Nothing here reads `driver_override`. That read takes the device's lock, which a hung unbind never gives up.
"""

import functools
import os
from fnmatch import fnmatchcase
from pathlib import Path

from devlet.hardware import sysfs
from devlet.hardware.devices import IommuGroup, PciDevice, SysfsDevice
from devlet.hardware.sysfs import HostFiles

VFIO_PCI = "vfio-pci"
CONTAINER_NODE = "/dev/vfio/vfio"
IOMMUFD_NODE = "/dev/iommu"
DEVICE_NODES = "/dev/vfio/devices/"
MODULES = "/lib/modules"
PCI_DRIVERS = "/sys/bus/pci/drivers"
NO_IOMMU_WARNING = "no IOMMU isolates it, so its pod can read and write all of the node's memory, and needs SYS_RAWIO"

# Besides VFIO's own, these are the drivers that set `driver_managed_dma`.
_HARMLESS_DRIVERS = (None, "pci-stub", "pcieport")
_BRIDGE_CLASS = "06"


def is_on_vfio(device: SysfsDevice) -> bool:
    """True for vfio-pci and its variants, and for any other driver that has registered the device with VFIO."""
    driver = device.driver
    return driver is not None and ("vfio" in driver or (device.folder / "vfio-dev").is_dir())


def is_bridge(function: PciDevice) -> bool:
    return function.class_code.startswith(_BRIDGE_CLASS)


def blockers(group: IommuGroup) -> list[SysfsDevice]:
    """The members whose drivers keep the group from being viable."""
    return [each for each in group.members if each.driver not in _HARMLESS_DRIVERS and not is_on_vfio(each)]


def why_not_viable(group: IommuGroup) -> str | None:
    """The reason is the end of a sentence about one of the group's functions."""
    if not (others := blockers(group)):
        return None
    named = " and ".join(f"{each.name}, which is bound to {each.driver}" for each in others)
    return f"shares IOMMU group {group.number} with {named}; bind the whole group to {VFIO_PCI}"


def missing_node(host: HostFiles, group: IommuGroup) -> str | None:
    """A node without which the group cannot be opened, if /dev lacks one."""
    return next((node for node in (group.node, CONTAINER_NODE) if not host.path(node).exists()), None)


def nodes_of(host: HostFiles, group: IommuGroup) -> list[str]:
    """The group's node and VFIO's control node. On a kernel with iommufd, also each member's node and /dev/iommu."""
    # A kernel without iommufd has the folder vfio-dev too, and makes no node for it.
    named = (DEVICE_NODES + name for each in group.members for name in sysfs.names_in(each.folder / "vfio-dev"))
    own = [node for node in named if host.path(node).exists()]
    return [group.node, CONTAINER_NODE, *([*own, IOMMUFD_NODE] if own and host.path(IOMMUFD_NODE).exists() else ())]


def allows_no_iommu(host: HostFiles) -> bool:
    """Whether VFIO makes up a group for a function that has none, when that function is bound."""
    return SysfsDevice(host, "/sys/module/vfio/parameters").read("enable_unsafe_noiommu_mode", "N") == "Y"


@functools.lru_cache(maxsize=1)
def _variants(file: Path, _modified: int) -> list[tuple[str, str]]:
    """Each variant module's pattern for a `modalias`, with the most exact first."""
    with file.open("rb") as lines:
        aliases = [os.fsdecode(line).split() for line in lines if line.startswith(b"alias vfio_pci:")]
    found = [(words[1].removeprefix("vfio_"), words[-1]) for words in aliases if words[-1] != "vfio_pci"]
    return sorted(found, key=lambda each: each[0].count("*"))


def variant_module(host: HostFiles, function: PciDevice) -> str | None:
    """The kernel module that takes the place of vfio-pci for this function, such as mlx5_vfio_pci."""
    try:
        file = host.path(f"{MODULES}/{sysfs.read(host.path('/proc/sys/kernel/osrelease'))}/modules.alias")
        variants = _variants(file, file.stat().st_mtime_ns)
    except FileNotFoundError:  # A kernel without modules has no such file.
        return None
    modalias = function.read("modalias", "")
    return next((module for pattern, module in variants if fnmatchcase(modalias, pattern)), None)


def loaded_driver(host: HostFiles, name: str) -> str | None:
    """The PCI driver of that name, if it is loaded. A module's name has '_' where its driver's may have '-'."""
    drivers = sysfs.names_in(host.path(PCI_DRIVERS))
    return next((each for each in drivers if each.replace("-", "_") == name.replace("-", "_")), None)
