"""Hands a PCI function to a pod through VFIO, and gives it back to its own driver afterwards.

drivers:
  - type: vfio.py:Vfio
    addresses: ["0000:3b:00.1"]
"""

from dataclasses import dataclass

import devlet

PCI = "/sys/bus/pci"
VFIO = "vfio-pci"


@dataclass
class Settings:
    addresses: list[str]


class Vfio(devlet.Driver):
    name = "vfio.example.com"
    settings: Settings

    def function(self, address):
        return self.host.path(f"{PCI}/devices/{address}")

    def bound_driver(self, address):
        link = self.function(address) / "driver"
        return link.resolve().name if link.exists() else None

    def discover(self):
        for address in self.settings.addresses:
            group = self.function(address) / "iommu_group"
            if not group.exists():
                yield devlet.Skipped(address, "there is no such function, or the IOMMU is off")
            elif len(list((group / "devices").iterdir())) > 1:
                yield devlet.Skipped(address, "a pod would get the other functions of its IOMMU group too")
            else:
                ids = {name: (self.function(address) / name).read_text().strip() for name in ("vendor", "device")}
                yield devlet.Device(address, "function", attributes=ids)

    def bind(self, address, driver, override):
        """Every step can be done twice, so it does not matter where an earlier try was cut short."""
        (self.function(address) / "driver_override").write_text(f"{override}\n")
        if self.bound_driver(address) not in (driver, None):
            (self.function(address) / "driver/unbind").write_text(address)
        if driver and self.bound_driver(address) is None:
            self.host.path(f"{PCI}/drivers/{driver}/bind").write_text(address)

    def prepare(self, allocation):
        if not self.host.path(f"{PCI}/drivers/{VFIO}").exists():
            raise devlet.Rejected("vfio-pci is not loaded; run 'modprobe vfio-pci' on the node")
        nodes = ["/dev/vfio/vfio"]
        for device in allocation.devices:
            # On disk before the function is touched. A second try must not take vfio-pci for its own driver.
            allocation.state.setdefault(device.id, self.bound_driver(device.id))
            if device in allocation.exclusive:
                self.bind(device.id, VFIO, override=VFIO)
            nodes.append(f"/dev/vfio/{(self.function(device.id) / 'iommu_group').resolve().name}")
        return devlet.Edits(device_nodes=nodes, env={"VFIO_ADDRESSES": ",".join(d.id for d in allocation.devices)})

    def release(self, allocation):
        for device in allocation.exclusive:
            if device.id in allocation.state and self.function(device.id).exists():
                self.bind(device.id, allocation.state[device.id], override="")
