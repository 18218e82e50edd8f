"""AMD's GPUs and their partitions, from the KFD topology. The image brings ROCm or Mesa, so no library is bound.

IDs are those of AMD's own device plugin. A GPU and its first partition have the PCI address. The kernel makes a
platform device for each further partition, such as amdgpu_xcp_3, whose name is the ID. Those devices exist in every
partition mode, so only the topology says which are real. Partitions are never changed here.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from types import MappingProxyType

from devlet.drivers.gpu.drm import DrmMaker, or_skipped, why_no_render_node
from devlet.drivers.gpu.maker import PCI_VENDORS, Gpu
from devlet.drivers.gpu.rules import WHOLE
from devlet.hardware import PciDevice, escaped, pci_device
from devlet.hardware.gpus import Renderer, renderers
from devlet.hardware.kfd import KfdNode, kfd_nodes
from devlet.model.device import Device, Skipped
from devlet.model.edits import Edits
from devlet.model.errors import explain

_SAME_GPU, _XGMI = 2, 1


def _model(function: PciDevice | None, device_id: str) -> str:
    """Only server cards have a name in sysfs."""
    name = escaped(function.read("product_name", "")).strip() if function else ""
    return name or f"AMD {device_id}"


def _mode(function: PciDevice | None) -> str | None:
    """Such as cpx_nps4. None for a GPU that cannot be partitioned."""
    files = ("current_compute_partition", "current_memory_partition")
    modes = [function.read(file, "").strip().lower() for file in files] if function else []
    return "_".join(mode for mode in modes if mode not in ("", "unknown")) or None


def _node_numbers(renderer: Renderer | None, render_node: str) -> dict[str, int]:
    card = {"cardIndex": int(renderer.card.name.removeprefix("card"))} if renderer and renderer.card else {}
    return {**card, "renderIndex": int(render_node.removeprefix("renderD"))}


class Amd(DrmMaker):
    _nodes: Mapping[int, KfdNode] = MappingProxyType({})

    def discover(self) -> Iterator[Gpu | Skipped]:
        nodes: dict[str, KfdNode] = {}
        unreadable = []
        for node in kfd_nodes(self.driver.host):
            try:
                if node.render_node:
                    nodes[node.render_node] = node
            except OSError as error:
                fix = "; run the agent in a privileged container" * isinstance(error, PermissionError)
                unreadable.append(Skipped(f"KFD node {node.number}", f"it cannot be read: {explain(error)}{fix}"))
        self._nodes = {node.number: node for node in nodes.values()}
        drm, functions = (
            renderers(self.driver.host),
            {each.name: each for each in self.functions.of(PCI_VENDORS["amd"])},
        )
        parents = {name: renderer.parent for name, renderer in drm.items()}
        # The last digit of a location is a PCI function for a whole GPU, and an index for a partition.
        addresses = {
            name: parents[name] if parents.get(name) in functions else f"{node.location[:-1]}0"
            for name, node in nodes.items()
        }
        parts = Counter(addresses.values())
        for name, node in nodes.items():
            address = addresses[name]
            yield or_skipped(address, partial(self._with_kfd, name, node, drm.get(name), address, parts[address] > 1))
        yield from unreadable
        by_parent = {renderer.parent: renderer for renderer in drm.values()}
        for address, function in functions.items():
            if address not in by_parent and address not in parts:
                yield why_no_render_node(function, ("amdgpu",))
            elif address not in parts and not unreadable:  # An unreadable node may be this GPU, or a partition of it.
                yield or_skipped(address, partial(self._without_kfd, function, by_parent[address]))

    def _with_kfd(self, render_node: str, node: KfdNode, renderer: Renderer | None, address: str, split: bool) -> Gpu:
        function, properties = pci_device(self.driver.host, address), node.properties
        mode, device_id = _mode(function), f"{properties.get('device_id', 0):04x}"
        is_partition = split or (mode or "spx").startswith(("dpx", "tpx", "qpx", "cpx"))
        nodes = ["/dev/kfd", *(renderer.nodes if renderer else [f"/dev/dri/{render_node}"])]
        attributes: dict[str, str | int | None] = {
            "driver": "amdgpu",
            "deviceID": device_id,
            "architecture": node.architecture,
            "partitionMode": mode,
            "computeUnits": properties["simd_count"] // (properties.get("simd_per_cu") or 1),
            **_node_numbers(renderer, render_node),
        }
        return Gpu(
            id=renderer.parent if renderer else f"{address}-{render_node}" if split else address,
            vendor="amd",
            model=_model(function, device_id),
            address=address,
            memory=node.memory,
            profile=(mode or "unknown") if is_partition else None,
            edits=Edits(device_nodes=nodes),
            fault=self.missing_node(nodes),
            attributes={name: value for name, value in attributes.items() if value is not None},
            data={"address": address, "kfdNode": node.number, "partitioning": mode},
        )

    def _without_kfd(self, function: PciDevice, renderer: Renderer) -> Gpu:
        """KFD leaves out cards that ROCm cannot use. They still serve VA-API and Vulkan."""
        return Gpu(
            id=function.name,
            vendor="amd",
            model=_model(function, function.product),
            address=function.name,
            memory=int(function.read("mem_info_vram_total", "0")) or None,
            edits=Edits(device_nodes=renderer.nodes),
            fault=self.missing_node(renderer.nodes),
            attributes={
                "driver": function.driver or "amdgpu",
                "deviceID": function.product,
                **_node_numbers(renderer, renderer.render.name),
            },
            data={"address": function.name, "kfdNode": None, "partitioning": None},
        )

    def whole_gpu(self, device: Device) -> tuple[str, str]:
        """The first partition has the GPU's address as its ID, so a partitioned GPU needs another."""
        address = device.data["address"]
        return device.id if device.attributes["profile"] == WHOLE else f"gpu-{address}", address

    def closeness(self, one: Device, other: Device) -> int:
        if one.data["address"] == other.data["address"]:
            return _SAME_GPU
        node = self._nodes.get(one.data["kfdNode"])
        return _XGMI if node and other.data["kfdNode"] in node.xgmi_peers else 0
