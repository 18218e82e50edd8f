"""The parameters that a claim may pass to the `gpu` driver: those of NVIDIA's opaque configs that need nothing done.

A GPU always time-slices the processes that share it, so a claim that asks for that gets it. One that asks for MPS
expects limits that devlet does not set, and is refused. The fields are those of api/nvidia.com/resource/v1beta1 in
kubernetes-sigs/dra-driver-nvidia-gpu.
"""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class TimeSlicing:
    interval: Literal["Default", "Short", "Medium", "Long"] = "Default"
    """It has no effect: devlet changes no setting of a GPU for a claim."""


@dataclass(frozen=True)
class Sharing:
    strategy: Literal["TimeSlicing", "MPS"] = "TimeSlicing"
    time_slicing_config: TimeSlicing | None = None
    mps_config: Any = None

    def __post_init__(self) -> None:
        if self.strategy == "MPS":
            raise ValueError("strategy: devlet does not support MPS; use TimeSlicing, which limits no container")


@dataclass(frozen=True)
class GpuConfig:
    kind: str = "GpuConfig"
    sharing: Sharing | None = None
    iommu: Any = None
    """Only a VfioDeviceConfig has this. It is declared so that such a config is refused by its kind."""

    def __post_init__(self) -> None:
        if self.kind not in ("GpuConfig", "MigDeviceConfig") or self.iommu is not None:
            raise ValueError(f"kind: {self.kind!r:.80} is not supported here; use a GpuConfig or a MigDeviceConfig")
