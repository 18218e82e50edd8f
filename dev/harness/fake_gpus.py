"""Generates what the kernel shows of AMD's and Intel's GPUs, under a folder that serves as the host root.

Each GPU's device nodes come last, as they do in the kernel, so a running agent sees a whole GPU when /dev changes.
"""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

from devlet.platform.files import ensure_link

_KFD = "sys/class/kfd/kfd/topology/nodes"
_MODES = {1: "SPX", 2: "DPX", 4: "QPX", 8: "CPX"}
_PCIE, _XGMI = 2, 11


class FakeGpus:
    def __init__(self, root: Path, make_node: Callable[[Path], object] = Path.touch) -> None:
        self.root = root
        self._make_node = make_node
        self._buses, self._cards = itertools.count(0x81), itertools.count()
        self._platform_devices, self._kfd_nodes = itertools.count(), itertools.count(1)
        self._hives: dict[int, list[int]] = {}

    def write(self, folder: Path, **files: object) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(f"{text}\n")

    def folder(self, address: str) -> Path:
        return (self.root / "sys/bus/pci/devices" / address).resolve()

    def _link(self, place: Path, target: Path) -> None:
        ensure_link(place, os.path.relpath(target, place.parent))

    def _properties(self, folder: str, **values: int) -> None:
        self.write(self.root / _KFD / folder, properties="\n".join(f"{name} {n}" for name, n in values.items()))

    def _add_nodes(self, *names: str) -> None:
        for path in (self.root / "dev" / name for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                self._make_node(path)

    def _drm(self, parent: Path) -> tuple[str, str]:
        number = next(self._cards)
        names = f"card{number}", f"renderD{128 + number}"
        for name in names:
            self.write(parent / "drm" / name, uevent=f"DEVNAME=dri/{name}")
            self._link(self.root / "sys/class/drm" / name, parent / "drm" / name)
        return f"dri/{names[0]}", f"dri/{names[1]}"

    def function(self, vendor: str, device: str, class_code: str = "030000", numa: int = 0) -> str:
        """Add a PCI function with no driver, and return its address. Each NUMA node has one PCIe root."""
        address = f"0000:{next(self._buses):02x}:00.0"
        folder = self.root / f"sys/devices/pci0000:{0x40 * (numa + 1):02x}" / address
        self.write(folder, vendor=f"0x{vendor}", device=f"0x{device}", numa_node=numa, **{"class": f"0x{class_code}"})
        self._link(self.root / "sys/bus/pci/devices" / address, folder)
        return address

    def bind(self, address: str, driver: str) -> None:
        self.write(self.root / "sys/bus/pci/drivers" / driver)
        self._link(self.folder(address) / "driver", self.root / "sys/bus/pci/drivers" / driver)

    def amd(
        self,
        address: str | None = None,
        *,
        model: str = "AMD Instinct MI300X",
        memory: int = 192 << 30,
        partitions: int = 1,
        numa: int = 0,
        hive: int = 0,
        kfd: bool = True,
    ) -> str:
        """Load amdgpu for a new function, or for the one at `address`. GPUs of one `hive` above 0 have XGMI links."""
        address = address or self.function("1002", "74a1", "120000", numa)
        folder = self.folder(address)
        self.bind(address, "amdgpu")
        self.write(folder, product_name=model, mem_info_vram_total=memory)
        nodes = [self._drm(folder)]
        if kfd:
            self.write(folder, current_compute_partition=_MODES[partitions], current_memory_partition="NPS1")
            self._properties("0", cpu_cores_count=64, simd_count=0, drm_render_minor=0)
            platform = self.root / "sys/devices/platform"
            nodes += [self._drm(platform / f"amdgpu_xcp_{next(self._platform_devices)}") for _ in range(7)]
            for index, (_, render) in enumerate(nodes[:partitions]):
                number = next(self._kfd_nodes)
                self._properties(f"{number}/mem_banks/0", heap_type=1, size_in_bytes=memory // partitions)
                self._properties(f"{number}/io_links/0", type=_PCIE, node_from=number, node_to=0)
                self._join_hive(number, hive)
                self._properties(
                    str(number),
                    simd_count=1216 // partitions,
                    simd_per_cu=4,
                    gfx_target_version=90402,
                    device_id=0x74A1,
                    location_id=int(address[5:7], 16) * 256 + index,
                    domain=0,
                    drm_render_minor=int(render.removeprefix("dri/renderD")),
                )
        self._add_nodes(*["kfd"] * kfd, *itertools.chain(*nodes))
        return address

    def _join_hive(self, number: int, hive: int) -> None:
        peers = self._hives.setdefault(hive, []) if hive else []
        for one, other in (pair for peer in peers for pair in ((number, peer), (peer, number))):
            self._properties(f"{one}/io_links/{other}", type=_XGMI, node_from=one, node_to=other)
        peers.append(number)

    def intel(self, address: str | None = None, *, driver: str = "i915", device: str = "56a0", numa: int = 0) -> str:
        address = address or self.function("8086", device, numa=numa)
        self.bind(address, driver)
        self._add_nodes(*self._drm(self.folder(address)))
        return address

    def npu(self) -> str:
        address = self.function("8086", "7d1d", "120000")
        self.bind(address, "intel_vpu")
        self.write(folder := self.folder(address) / "accel/accel0", uevent="DEVNAME=accel/accel0")
        self._link(self.root / "sys/class/accel/accel0", folder)
        self._add_nodes("accel/accel0")
        return address
