"""Views of mediated devices: the slices of a GPU or another parent that its kernel driver offers through VFIO.

Documentation/driver-api/vfio-mediated-device.rst in Linux describes these files.
"""

import posixpath

from devlet.hardware import sysfs
from devlet.hardware.devices import IommuGroup, SysfsDevice
from devlet.hardware.sysfs import HostFiles

_DEVICES = "/sys/bus/mdev/devices"


class MediatedDevice(SysfsDevice):
    """One mediated device. Its `name` is its UUID."""

    @property
    def type_id(self) -> str:
        """The kernel's name for its type, such as nvidia-222."""
        return sysfs.escaped((self.folder / "mdev_type").readlink().name)

    @property
    def type_name(self) -> str:
        """The type's own name with '_' for spaces, such as GRID_T4-1B, or else its ID. KubeVirt spells it so."""
        return sysfs.escaped(self.read("mdev_type/name", "")).strip().replace(" ", "_") or self.type_id

    @property
    def parent(self) -> SysfsDevice:
        return SysfsDevice(self._host, posixpath.dirname(self.path))

    @property
    def iommu_group(self) -> IommuGroup | None:
        """None until the parent's driver has registered the device with VFIO."""
        number = self._link_name("iommu_group")
        return IommuGroup(self._host, int(number)) if number else None


def mediated_devices(host: HostFiles) -> list[MediatedDevice]:
    return [MediatedDevice(host, f"{_DEVICES}/{name}") for name in sysfs.names_in(host.path(_DEVICES))]
