"""Reads the topology of KFD, the compute half of AMD's kernel driver, which lists GPUs, partitions and their links.

Each node of the topology is a processor, a whole GPU or a partition of one. Its files have one name and one decimal
number on each line (drivers/gpu/drm/amd/amdkfd/kfd_topology.c). The kernel refuses to show a GPU's files to a process
whose device cgroup denies that GPU, so reading them can raise PermissionError in a container.
"""

from functools import cached_property
from pathlib import Path

from devlet.hardware import sysfs
from devlet.hardware.sysfs import HostFiles

NODES = "/sys/class/kfd/kfd/topology/nodes"
_XGMI_LINK = 11


def _properties(folder: Path) -> dict[str, int]:
    pairs = (line.partition(" ")[::2] for line in sysfs.read(folder / "properties").splitlines())
    return {name: int(value) for name, value in pairs if value.strip().isdecimal()}


class KfdNode:
    def __init__(self, number: int, folder: Path) -> None:
        self.number = number
        self._folder = folder

    @cached_property
    def properties(self) -> dict[str, int]:
        return _properties(self._folder)

    @property
    def render_node(self) -> str | None:
        """The name of its DRM node, such as renderD128. A processor has none."""
        minor = self.properties.get("drm_render_minor")
        return f"renderD{minor}" if minor and self.properties.get("simd_count") else None

    @property
    def location(self) -> str:
        """Its PCI address, except that a partition has its index in place of the function."""
        bus, rest = divmod(self.properties.get("location_id", 0), 256)
        return f"{self.properties.get('domain', 0):04x}:{bus:02x}:{rest >> 3:02x}.{rest & 7}"

    @property
    def architecture(self) -> str | None:
        """The name by which compilers know it: 90010 is gfx90a."""
        version = self.properties.get("gfx_target_version")
        return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None

    @property
    def memory(self) -> int | None:
        try:
            return _properties(self._folder / "mem_banks/0").get("size_in_bytes")
        except FileNotFoundError:
            return None

    @cached_property
    def xgmi_peers(self) -> frozenset[int]:
        """The numbers of the nodes that it has an XGMI link to."""
        folders = (self._folder / "io_links", self._folder / "p2p_links")
        links = (_properties(folder / name) for folder in folders for name in sysfs.names_in(folder))
        return frozenset(link["node_to"] for link in links if link.get("type") == _XGMI_LINK)


def kfd_nodes(host: HostFiles) -> list[KfdNode]:
    top = host.path(NODES)
    return [KfdNode(int(name), top / name) for name in sysfs.names_in(top) if name.isdecimal()]
