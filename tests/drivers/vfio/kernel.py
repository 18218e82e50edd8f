"""A hand-made /sys whose `write` binds and unbinds PCI functions as Linux does. tests/vm has the real thing."""

import errno
import os
import shutil

from devlet.drivers.vfio import binding
from tests.drivers.host.tree import Tree

NIC, GPU, SOUND = "0000:3b:00.1", "0000:65:00.0", "0000:65:00.1"


class Kernel(Tree):
    def __reduce__(self):
        return Kernel, (self.root,)

    def load(self, *drivers):
        for driver in drivers:
            self._write(self.path(f"/sys/bus/pci/drivers/{driver}"), bind="", unbind="")

    def function(self, address, ids, class_, driver, group, override="(null)"):
        self.insert(address, ids, class_=class_)
        self.rewrite(address, driver_override=override)
        if group is not None:
            self.regroup(address, group)
        if driver:
            self.load(driver)
            self.probe(address, driver)

    def nic(self, address=NIC, group=42, driver="igbvf", **options):
        self.function(address, "8086:10ca", "020000", driver, group, **options)

    def card(self):
        self.function(GPU, "1002:744c", "030000", "amdgpu", 7)
        self.function(SOUND, "1002:ab30", "040300", "snd_hda_intel", 7)

    def needs_variant(self):
        self.rewrite(NIC, modalias="pci:v00008086d000010CAsv00008086sd00000000bc02sc00i00")
        self._write(self.path("/proc/sys/kernel"), osrelease="6.12.0")
        aliases = (
            "alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci\nalias vfio_pci:v00008086d000010CAsv*sd*bc*sc*i* igb_vfio_pci"
        )
        self._write(self.path("/lib/modules/6.12.0"), **{"modules.alias": aliases})

    def _place(self, address):
        return f"/{self.sysfs(address).relative_to(self.root)}"

    def regroup(self, address, group):
        for old in self.path("/sys/kernel/iommu_groups").glob(f"*/devices/{address}"):
            old.unlink()
        folder = f"/sys/kernel/iommu_groups/{group}"
        self._link_within_sysfs(self.sysfs(address) / "iommu_group", folder)
        self._link_within_sysfs(self.path(f"{folder}/devices/{address}"), self._place(address))

    def probe(self, address, driver):
        folder = self.sysfs(address)
        self._link_within_sysfs(folder / "driver", f"/sys/bus/pci/drivers/{driver}")
        if "vfio" in driver:
            if not (folder / "iommu_group").exists():
                self._write(self.path("/sys/kernel/iommu_groups/0"), name="vfio-noiommu")
                self.regroup(address, 0)
            group = (folder / "iommu_group").resolve()
            self.add("/dev/vfio/vfio", f"/dev/vfio/{'noiommu-' * (group / 'name').exists()}{group.name}")
        elif driver == "igbvf":
            self._write(folder / "net/eth1", flags="0x1002", uevent="IFINDEX=5")
        elif driver == "amdgpu":
            self._write(folder / "drm/renderD128", dev="226:128", uevent="DEVNAME=dri/renderD128")
            self.add("/dev/dri/renderD128")

    def remove_driver(self, address):
        folder = self.sysfs(address)
        (folder / "driver").unlink(missing_ok=True)
        if (folder / "drm").exists():
            shutil.rmtree(self.path("/dev/dri"))
        for made in ("net", "drm"):
            shutil.rmtree(folder / made, ignore_errors=True)

    def binding(self, address=NIC):
        folder = self.sysfs(address)
        driver = (folder / "driver").readlink().name if (folder / "driver").is_symlink() else None
        return driver, (folder / "driver_override").read_text().strip()

    def write(self, file, text, lock):
        if file.name == "driver_override":
            file.write_text(f"{text or '(null)'}\n")
            return
        (driver, override), asked = self.binding(text), file.parent.name
        if file.name == "unbind" and driver == asked:
            self.remove_driver(text)
        elif file.name == "bind" and not driver and (override == asked or (override, asked) == ("(null)", "igbvf")):
            self.probe(text, asked)
        else:
            raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))

    def install(self, monkeypatch):
        monkeypatch.setattr(binding, "write", self.write)
