"""The `gpu` driver. It asks each maker for its GPUs, sorts them into resources, and describes all of them alike.

With a preset, it asks one maker only, and the devices get the names and IDs of that maker's own plugins.
"""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

import devlet
from devlet.drivers.gpu import rules
from devlet.drivers.gpu.maker import PCI_VENDORS, Gpu, LeftOut, Vendor, vendor_of
from devlet.drivers.gpu.makers import Makers
from devlet.drivers.gpu.metrics import GpuMetrics
from devlet.drivers.gpu.params import GpuConfig
from devlet.drivers.gpu.preference import closest
from devlet.drivers.gpu.presets import PRESETS, Preset
from devlet.drivers.gpu.settings import GpuSettings
from devlet.hardware import pci_device
from devlet.hardware.names import names_of_path
from devlet.model.checks import VALUE_BYTES_LIMIT
from devlet.model.device import NUMA_NODE, PCI_BUS_ID
from devlet.model.edits import combine
from devlet.model.errors import explain
from devlet.model.extensions import ChecksNode, DeclaresSize, Replaced, ReplacesPlugin, Size
from devlet.model.quantity import spelled

if TYPE_CHECKING:
    from devlet.model.doctor import Result

log = logging.getLogger(__name__)

# A node with a number opens one GPU. The others, such as /dev/kfd, go to every container and belong to no GPU.
_OWN_NODE = re.compile(r".*/(card|renderD|accel|nvidia)[0-9]+")


def _by_vendor(devices: Sequence[devlet.Device]) -> dict[Vendor, list[devlet.Device]]:
    groups: dict[Vendor, list[devlet.Device]] = {}
    for device in devices:
        if vendor := vendor_of(device):
            groups.setdefault(vendor, []).append(device)
    return groups


def _pci_attributes(host: devlet.Host, address: str) -> dict[str, str | int]:
    function = pci_device(host, address)
    return function.standard_attributes if function else {PCI_BUS_ID: address}


def _node_names(host: devlet.Host, node: devlet.DeviceNode) -> set[str]:
    if node.major is not None:
        return {f"char/{node.major}:{node.minor}"}
    return {node.host_path, *names_of_path(host, node.host_path)}


def _why_unmatched(gpu: Gpu) -> LeftOut:
    if gpu.kind == "npu":
        return LeftOut(gpu.id, "no rule matches this NPU; to offer it, add a resource with 'kind: npu'")
    facts = [gpu.vendor, repr(gpu.model), f"{gpu.memory >> 20}Mi" if gpu.memory else "memory unknown"]
    name = f"{gpu.profile} of {gpu.address}" if gpu.profile else gpu.id
    return LeftOut(name, f"no rule under 'resources' matches it ({', '.join(facts)})")


class Gpus(devlet.Driver[GpuConfig], DeclaresSize, ChecksNode, ReplacesPlugin):
    """The driver behind `type: gpu`."""

    settings: GpuSettings
    # A kernel driver that loads late shows as a module, as a PCI function that is bound, and as new nodes.
    watch_subsystems = ("pci", "drm", "accel", "kfd", "module")
    answer_seconds: float = 15
    """How long a maker may take to list its GPUs. After 20 s the agent would call every device's health unknown."""

    @cached_property
    def makers(self) -> Makers:
        return Makers(self)

    @cached_property
    def _metrics(self) -> GpuMetrics:
        return GpuMetrics()

    @property
    def preset(self) -> Preset | None:
        return self.settings.preset and PRESETS[self.settings.preset]

    @classmethod
    def replaced(cls, settings: GpuSettings) -> Replaced | None:
        return settings.preset and PRESETS[settings.preset].plugin

    @property
    def vendors(self) -> Collection[Vendor]:
        """The makers that a rule can match. No code of another maker is loaded."""
        if self.preset:
            return [self.preset.vendor]
        named = {rule.vendor for _, rule in self.settings.rules()} or {None}
        return [vendor for vendor in PCI_VENDORS if named & {vendor, None}]

    @property
    def fixed_resources(self) -> Sequence[str]:  # type: ignore[override]
        # A preset's names depend on the node's partitions and kernel drivers.
        return () if self.preset else tuple(self.settings.resources or [rules.DEFAULT_RESOURCE])

    @property
    def watch_paths(self) -> Sequence[str]:  # type: ignore[override]
        of_makers = (path for maker in self.makers.loaded.values() for path in maker.watch_paths)
        return ("/dev", "/dev/dri", "/dev/accel", *of_makers)

    @property
    def rescan_seconds(self) -> float:  # type: ignore[override]
        return self.makers.rescan_seconds

    @classmethod
    def size_of(cls, settings: GpuSettings) -> Size:
        shares = [rule.shares for _, rule in settings.rules()] or [1]
        return Size(resources=len(settings.resources or ()) or 1, devices=len(shares), shares=sum(shares))

    def manifests(self) -> devlet.Manifests:
        if "nvidia" in self.vendors:
            from devlet.drivers.gpu.nvidia.driver_root import MANIFESTS

            return MANIFESTS
        # Only a privileged container's device cgroup lets it open GPUs. Intel's query of memory opens them,
        # and KFD hides the topology of a GPU that the reader could not open.
        return replace(devlet.Manifests.to_see("/dev", "/sys"), privileged=True)

    def gpus(self) -> Iterator[Gpu | devlet.Skipped]:
        return self.makers.discover(self.vendors, self.answer_seconds)

    def discover(self) -> Iterator[devlet.Device | devlet.Skipped]:
        # Hundreds of partitions have the same few addresses and nodes.
        pci_attributes, node_names = cache(partial(_pci_attributes, self.host)), cache(partial(_node_names, self.host))
        skipped: list[devlet.Skipped] = []
        for gpu in self.gpus():
            if isinstance(gpu, devlet.Skipped):
                skipped.append(gpu)
            elif self.preset and gpu.kind != self.preset.kind:
                continue
            elif (placement := rules.place(self.settings, gpu)) is None:
                skipped.append(_why_unmatched(gpu))
            else:
                try:
                    own = (node for node in gpu.edits.device_nodes if _OWN_NODE.fullmatch(node.host_path))
                    names = {name for node in own for name in node_names(node)}
                    device = _device(gpu, placement, pci_attributes(gpu.address), names)
                    yield self.preset.adapt(gpu, device) if self.preset else device
                except (OSError, ValueError) as error:
                    skipped.append(devlet.Skipped(gpu.id, f"its PCI function cannot be read: {explain(error)}"))
        yield from dict.fromkeys(skipped)

    def prepare(self, allocation: devlet.Allocation[GpuConfig]) -> devlet.Edits:
        count = sum(allocation.shares.values())
        is_shared = any(device.shares > 1 for device in allocation.devices)
        if self.settings.one_share_each and allocation.api == "device-plugin" and is_shared and count > 1:
            raise devlet.Rejected(f"the limit is {count}, but a container may have only 1 share of a GPU; set it to 1")
        groups = _by_vendor(allocation.devices).items()
        return combine([self.makers.get(vendor).prepare(allocation, devices) for vendor, devices in groups])

    def release(self, allocation: devlet.Allocation[GpuConfig]) -> None:
        for vendor, devices in _by_vendor(allocation.devices).items():
            self.makers.get(vendor).release(allocation, devices)

    def prefer(
        self, available: Sequence[devlet.Device], required: Sequence[devlet.Device], count: int
    ) -> list[devlet.Device]:
        """The agent gives this hook 2 s and goes on without it, so a maker that hangs here refuses no pod."""
        # Advice would override the agent's own order, which spreads shares over the least used GPUs.
        if not 1 < count < len(available) or any(device.shares > 1 for device in available):
            return []
        failed: set[Vendor] = set()

        def closeness(one: devlet.Device, other: devlet.Device) -> int:
            if (vendor := one.data["vendor"]) not in failed:
                try:
                    return self.makers.get(vendor).closeness(one, other)
                except Exception as error:
                    failed.add(vendor)
                    log.warning("%s: GPUs are chosen without their links: %s", vendor, explain(error))
            return 0

        return closest(available, required, count, closeness)

    def device_metrics(self, devices: Sequence[devlet.Device]) -> dict[str, dict[str, float | None]]:
        return self._metrics.read(self.makers.loaded, devices)

    def stop(self) -> None:
        for maker in self.makers.loaded.values():
            maker.stop()

    def check_node(self) -> "list[Result]":
        from devlet.drivers.gpu.checks import check_gpus

        try:
            return check_gpus(self.name, list(self.discover()))
        finally:
            self.stop()


def _device(gpu: Gpu, placement: rules.Placement, pci: dict[str, str | int], node_names: set[str]) -> devlet.Device:
    # Partitions may have one node in common, so each occupies only a part of it.
    part = f"/partition/{gpu.id}" if gpu.profile else ""
    names = {*(gpu.occupies or [f"pci/{gpu.address}{part}"]), *(name + part for name in node_names)}
    numa_node = pci.get(NUMA_NODE)
    return devlet.Device(
        gpu.id,
        placement.resource,
        attributes={
            "vendor": gpu.vendor,
            "model": gpu.model.encode()[:VALUE_BYTES_LIMIT].decode(errors="ignore"),
            "kind": gpu.kind,
            "profile": gpu.profile or rules.WHOLE,
            **pci,
            **gpu.attributes,
        },
        capacity={**({"memory": spelled(Fraction(gpu.memory))} if gpu.memory else {}), **gpu.capacity},
        shares=placement.shares,
        numa_node=numa_node if isinstance(numa_node, int) else None,
        edits=gpu.edits,
        fault=gpu.fault,
        data={**gpu.data, "vendor": gpu.vendor},
        consumes=gpu.consumes,
        occupies=tuple(sorted(names)),
    )
