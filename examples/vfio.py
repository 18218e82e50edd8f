"""Hands a PCI function to a pod through VFIO, and gives it back to its own driver afterwards.

This shows how a driver undoes its work after a crash. It does not check whether the node uses the function, so on a
real node use the built-in `type: vfio`, which docs/vfio.md describes.

drivers:
  - type: vfio.py:Vfio
    addresses: ["0000:3b:00.1"]
"""

from dataclasses import dataclass

import devlet
from devlet import hardware

DRIVERS = "/sys/bus/pci/drivers"
VFIO = "vfio-pci"


@dataclass
class Settings:
    addresses: list[str]


class Vfio(devlet.Driver):
    name = "vfio.example.com"
    settings: Settings

    def discover(self):
        for address in self.settings.addresses:
            function = hardware.pci_device(self.host, address)
            if function is None or function.iommu_group is None:
                yield devlet.Skipped(address, "there is no such function, or the IOMMU is off")
            elif len(function.iommu_group.devices) > 1:
                yield devlet.Skipped(address, "a pod would get the other functions of its IOMMU group too")
            else:
                ids = {name: function.read(name) for name in ("vendor", "device")}
                yield devlet.Device(address, "function", attributes=ids)

    def bind(self, function, driver, override):
        """Every step can be done twice, so it does not matter where an earlier try was cut short."""
        (function.folder / "driver_override").write_text(f"{override}\n")
        if function.driver not in (driver, None):
            (function.folder / "driver/unbind").write_text(function.name)
        if driver and function.driver is None:
            self.host.path(f"{DRIVERS}/{driver}/bind").write_text(function.name)

    def prepare(self, allocation):
        if not self.host.path(f"{DRIVERS}/{VFIO}").exists():
            raise devlet.Rejected("vfio-pci is not loaded; run 'modprobe vfio-pci' on the node")
        nodes = ["/dev/vfio/vfio"]
        for device in allocation.devices:
            function = hardware.pci_device(self.host, device.id)
            if function is None:
                raise devlet.NotYet(f"the function {device.id} has gone")
            # This is on disk before the function is touched. A second try must not record vfio-pci as its own driver.
            allocation.state.setdefault(device.id, function.driver)
            if device in allocation.exclusive:
                self.bind(function, VFIO, override=VFIO)
            nodes.append(function.iommu_group.node)
        return devlet.Edits(device_nodes=nodes, env={"VFIO_ADDRESSES": ",".join(d.id for d in allocation.devices)})

    def release(self, allocation):
        for device in allocation.exclusive:
            if device.id in allocation.state and (function := hardware.pci_device(self.host, device.id)):
                self.bind(function, allocation.state[device.id], override="")
