"""The sizes into which a GPU can be cut with MIG, their names, and the counters that keep partitions apart.

A profile is one size, such as 1g.5gb. It can be placed on only some ranges of the GPU's memory slices, and a profile at
one placement is a partition. NVML lists profiles by an index, and takes their ID everywhere else. The two differ: the
smallest profile has the index 0 and the ID 19.
"""

import ctypes
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import pynvml

from devlet.model.device import Counter

MIB = 2**20
# By the index of a profile, which is NVML_GPU_INSTANCE_PROFILE_* in nvml.h, what its name ends with.
_SUFFIXES = {
    **dict.fromkeys((0x7, 0x8), "+me"),
    **dict.fromkeys((0xA, 0xB, 0xC, 0x11), "+gfx"),
    **dict.fromkeys((0xD, 0xE), "-me"),
    **dict.fromkeys((0xF, 0x10), "+me.all"),
}
_COUNTER_NAMES = {"copyEngines": "copy-engines", "jpegEngines": "jpeg-engines", "ofaEngines": "ofa-engines"}
# A GPU has only some of the profiles, and an old driver does not know the later indexes.
NO_SUCH_PROFILE = (pynvml.NVMLError_NotSupported, pynvml.NVMLError_InvalidArgument)


@dataclass(frozen=True)
class Profile:
    id: int
    compute_slices: int
    suffix: str
    capacity: Mapping[str, int]
    """With `memory` in bytes."""
    most_instances: int


@dataclass(frozen=True)
class Partition:
    profile_id: int
    start: int
    size: int

    @property
    def slices(self) -> range:
        return range(self.start, self.start + self.size)

    def overlaps(self, other: "Partition") -> bool:
        return not set(self.slices).isdisjoint(other.slices)


def read_profiles(gpu: Any) -> dict[int, Profile]:
    """The GPU's profiles by ID."""
    profiles = {}
    for index in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
        try:
            info = pynvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu, index, version=1)
        except NO_SUCH_PROFILE:
            continue
        capacity = {
            "memory": info.memorySizeMB * MIB,
            "multiprocessors": info.multiprocessorCount,
            "copyEngines": info.copyEngineCount,
            "decoders": info.decoderCount,
            "encoders": info.encoderCount,
            "jpegEngines": info.jpegCount,
            "ofaEngines": info.ofaCount,
        }
        profiles[info.id] = Profile(info.id, info.sliceCount, _SUFFIXES.get(index, ""), capacity, info.instanceCount)
    return profiles


def read_partitions(gpu: Any, profiles: Iterable[int]) -> list[Partition]:
    """Every profile at every placement, whether or not MIG mode is on."""
    partitions = []
    for id in profiles:
        count = ctypes.c_uint()
        try:
            pynvml.nvmlDeviceGetGpuInstancePossiblePlacements(gpu, id, None, ctypes.byref(count))
        except NO_SUCH_PROFILE:
            continue
        places = (pynvml.c_nvmlGpuInstancePlacement_t * count.value)()
        pynvml.nvmlDeviceGetGpuInstancePossiblePlacements(gpu, id, places, ctypes.byref(count))
        partitions += [Partition(id, place.start, place.size) for place in places[: count.value]]
    return partitions


def profile_name(profile: Profile, gpu_memory: int, compute_slices: int | None = None) -> str:
    """The name that NVIDIA's plugins use (go-nvlib, pkg/nvlib/device/mig_profile.go), such as 1c.3g.20gb.

    `compute_slices` is for a MIG device that has only a part of its GPU instance.
    """
    eighths = math.ceil(Fraction(8 * profile.capacity["memory"], gpu_memory))
    gigabytes = (eighths * math.ceil(Fraction(gpu_memory, 2**30)) + 4) // 8
    part = "" if compute_slices in (None, profile.compute_slices) else f"{compute_slices}c."
    return f"{part}{profile.compute_slices}g.{gigabytes}gb{profile.suffix}"


class Counters:
    """One GPU's counters: one for each memory slice, and each capacity at its largest over the profiles.

    `foreign` are the GPU instances that devlet did not make. What they take is left out of the totals.
    """

    def __init__(
        self, group: str, profiles: Mapping[int, Profile], partitions: Sequence[Partition], foreign: Iterable[Partition]
    ) -> None:
        self._profiles = profiles
        left: dict[str, int] = {}
        for partition in partitions:
            left |= {name: max(amount, left.get(name, 0)) for name, amount in self._amounts(partition).items()}
        for partition in foreign:
            left |= {name: max(0, left.get(name, 0) - amount) for name, amount in self._amounts(partition).items()}
        self._counters = {name: Counter(group, name, total) for name, total in left.items()}
        self._left = left

    def _amounts(self, partition: Partition) -> dict[str, int]:
        profile = self._profiles.get(partition.profile_id)
        amounts = {_COUNTER_NAMES.get(name, name): n for name, n in profile.capacity.items()} if profile else {}
        return amounts | {f"memory-slice-{number}": 1 for number in partition.slices}

    def fits(self, partition: Partition) -> bool:
        return all(amount <= self._left[name] for name, amount in self._amounts(partition).items())

    def of_partition(self, partition: Partition) -> dict[Counter, int]:
        return {self._counters[name]: amount for name, amount in self._amounts(partition).items()}

    def of_whole_gpu(self) -> dict[Counter, int]:
        return {self._counters[name]: total for name, total in self._left.items()}
