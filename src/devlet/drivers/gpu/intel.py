"""Intel's GPUs, from DRM, and its NPUs. The image brings the VA-API or oneAPI libraries, so none is bound.

The ID is the PCI address, because the number of a card depends on the order in which kernel drivers load.
"""

from collections.abc import Iterator
from functools import cached_property, partial

from devlet.drivers.gpu.drm import DrmMaker, or_skipped, why_no_render_node
from devlet.drivers.gpu.maker import PCI_VENDORS, Gpu, LeftOut
from devlet.hardware import PciDevice, SysfsDevice
from devlet.hardware.gpus import Renderer, accel_devices, renderers
from devlet.hardware.intel_memory import local_memory
from devlet.model.device import Skipped
from devlet.model.edits import Edits, Mount


class Intel(DrmMaker):
    @cached_property
    def _memory(self) -> dict[tuple[str, str], int]:
        """By address and render node. The query wakes a sleeping GPU, so it is made only once."""
        return {}

    def discover(self) -> Iterator[Gpu | Skipped]:
        by_parent = {renderer.parent: renderer for renderer in renderers(self.driver.host).values()}
        for function in self.functions.of(PCI_VENDORS["intel"]):
            if function.name in by_parent:
                yield or_skipped(function.name, partial(self._gpu, function, by_parent[function.name]))
            elif function.class_code.startswith("03"):
                yield why_no_render_node(function, ("i915", "xe"))
        for accel in accel_devices(self.driver.host):
            owner = accel.owner
            if isinstance(owner, PciDevice) and owner.read("vendor", "") == f"0x{PCI_VENDORS['intel']}":
                yield or_skipped(owner.name, partial(self._npu, owner, accel))

    def _gpu(self, function: PciDevice, renderer: Renderer) -> Gpu | Skipped:
        if int(function.read("sriov_numvfs", "0")):
            return LeftOut(function.name, "it is divided into SR-IOV virtual functions, which are offered in its place")
        # Intel's compute runtime finds a GPU's address from these names, which udev makes on the host.
        by_path = [
            Mount(each.node, f"/dev/dri/by-path/pci-{function.name}-{role}", read_only=True)
            for role, each in (("card", renderer.card), ("render", renderer.render))
            if each
        ]
        card = {"cardIndex": int(renderer.card.name.removeprefix("card"))} if renderer.card else {}
        return Gpu(
            id=function.name,
            vendor="intel",
            model=f"Intel {function.product}",
            address=function.name,
            memory=self._memory_of(function, renderer),
            edits=Edits(device_nodes=renderer.nodes, mounts=by_path),
            fault=self.missing_node(renderer.nodes),
            attributes={
                "driver": function.driver or "unknown",
                "deviceID": function.product,
                **card,
                "renderIndex": int(renderer.render.name.removeprefix("renderD")),
            },
            data={"card": (renderer.card or renderer.render).name},
        )

    def _memory_of(self, function: PciDevice, renderer: Renderer) -> int | None:
        key = function.name, renderer.render.name
        try:
            if key not in self._memory:
                self._memory[key] = local_memory(self.driver.host, function.driver, renderer)
        except OSError:  # The GPU is usable all the same, and the next run asks again.
            return None
        return self._memory[key] or None

    def _npu(self, function: PciDevice, accel: SysfsDevice) -> Gpu:
        node = f"/dev/accel/{accel.name}"
        return Gpu(
            id=function.name,
            vendor="intel",
            kind="npu",
            model=f"Intel NPU {function.product}",
            address=function.name,
            edits=Edits(device_nodes=[node]),
            fault=self.missing_node([node]),
            attributes={
                "driver": function.driver or "unknown",
                "deviceID": function.product,
                "accelIndex": int(accel.name.removeprefix("accel")),
            },
            data={"card": accel.name},
        )
