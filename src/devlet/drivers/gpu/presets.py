"""Presets, which give GPUs the names and IDs that a maker's own plugins give them, so that workloads need no change.

The kubelet and allocated claims know a held GPU only by these IDs and names. They must stay exactly those of the other
plugin, or devlet could not adopt its pods. Each class says where upstream spells them.
"""

import re
from dataclasses import replace
from typing import Literal

from devlet.drivers.gpu.maker import Gpu, Kind, Vendor
from devlet.model.checks import ATTRIBUTES_LIMIT
from devlet.model.device import Device
from devlet.model.extensions import Replaced

PresetName = Literal["nvidia", "nvidia-single", "amd", "amd-mixed", "intel", "intel-npu"]
SHARED_SUFFIX = ".shared"
"""What NVIDIA's plugin adds to the name of a shared resource, if `renameByDefault` is set."""


class Preset:
    vendor: Vendor
    kind: Kind = "gpu"
    plugin: Replaced
    resource_names = "gpu"
    """A regular expression for every name that `resource_of` can return."""

    def resource_of(self, gpu: Gpu) -> str:
        return "gpu"

    def adapt(self, gpu: Gpu, device: Device) -> Device:
        return device

    def owns(self, resource: str) -> bool:
        return re.fullmatch(self.resource_names, resource.removesuffix(SHARED_SUFFIX)) is not None


class NvidiaSingle(Preset):
    """See internal/rm in NVIDIA/k8s-device-plugin, and deviceinfo.go in kubernetes-sigs/dra-driver-nvidia-gpu.

    That plugin's IDs are UUIDs, with `::<n>` for a share, which is devlet's own form.
    """

    vendor = "nvidia"
    plugin = Replaced("gpu.nvidia.com", "nvidia.com", {f"{each}.nvidia.com": {"type": each} for each in ("gpu", "mig")})
    resource_names = "gpu|mig-.*"

    def adapt(self, gpu: Gpu, device: Device) -> Device:
        exists = not (gpu.profile and gpu.data.get("on_demand"))
        attributes = {
            "type": "mig" if gpu.profile else "gpu",
            "productName": device.attributes["model"],
            **({"uuid": gpu.id} if exists else {}),
            **device.attributes,
        }
        capacity = dict(device.capacity)
        if exists and gpu.profile and gpu.data.get("start") is not None:
            slices = {f"memorySlice{gpu.data['start'] + n}": 1 for n in range(gpu.data["size"])}
            # Beside devlet's own attributes, the largest MIG devices have no room for these.
            capacity |= slices if len(attributes) + len(capacity) + len(slices) < ATTRIBUTES_LIMIT else {}
        return replace(device, attributes=attributes, capacity=capacity, dra_name=_nvidia_device_name(gpu))


class Nvidia(NvidiaSingle):
    def resource_of(self, gpu: Gpu) -> str:
        return "mig-" + re.sub("[+,]", ".", gpu.profile) if gpu.profile else "gpu"


def _nvidia_device_name(gpu: Gpu) -> str | None:
    minor, profile_id, start = map(gpu.data.get, ("minor", "profile_id", "start"))
    if gpu.profile is None:
        return None if minor is None else f"gpu-{minor}"
    # NVIDIA's name cannot tell apart the compute instances of one GPU instance, such as 1c.3g.20gb.
    if None in (minor, profile_id, start) or re.match("[0-9]+c", gpu.profile):
        return None
    return f"gpu-{minor}-mig-{re.sub('[+,]', '-', gpu.profile.replace('.', ''))}-{profile_id}-{start}"


class Amd(Preset):
    """See ListAndWatch in ROCm/k8s-device-plugin. Its IDs are devlet's own: the PCI address, or `amdgpu_xcp_<n>`."""

    vendor = "amd"
    plugin = Replaced("gpu.amd.com", "amd.com", {})
    resource_names = "gpu|[a-z]px_nps[0-9]+"


class AmdMixed(Amd):
    def resource_of(self, gpu: Gpu) -> str:
        return gpu.data.get("partitioning") or "gpu"


class Intel(Preset):
    """See the function `scan` in cmd/gpu_plugin and cmd/npu_plugin of intel/intel-device-plugins-for-kubernetes."""

    vendor = "intel"
    plugin = Replaced("gpu.intel.com", "gpu.intel.com", {})
    resource_names = "i915|xe"

    def resource_of(self, gpu: Gpu) -> str:
        return str(gpu.attributes["driver"])

    def adapt(self, gpu: Gpu, device: Device) -> Device:
        return replace(device, slot_ids=tuple(f"{gpu.data['card']}-{n}" for n in range(device.shares)))


class IntelNpu(Intel):
    kind = "npu"
    plugin = Replaced("npu.intel.com", "npu.intel.com", {})
    resource_names = "accel"

    def resource_of(self, gpu: Gpu) -> str:
        return "accel"


PRESETS: dict[PresetName, Preset] = {
    "nvidia": Nvidia(),
    "nvidia-single": NvidiaSingle(),
    "amd": Amd(),
    "amd-mixed": AmdMixed(),
    "intel": Intel(),
    "intel-npu": IntelNpu(),
}
