"""The NVML calls that read, make and destroy MIG instances, and that switch MIG mode.

A GPU instance is a partition of the GPU that exists. A compute instance is all or some of the processors of a GPU
instance, and is what NVML also calls a MIG device. Nothing here decides what may be destroyed. Each function blocks,
and raises `pynvml.NVMLError`.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pynvml

from devlet.drivers.gpu.nvidia.mig_profiles import NO_SUCH_PROFILE, Partition, Profile, read_profiles

_NOT_AVAILABLE = (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound)


@dataclass(frozen=True)
class MigDevice:
    uuid: str
    gpu_instance_id: int
    compute_instance_id: int
    compute_slices: int
    multiprocessors: int


@dataclass(frozen=True)
class GpuInstance:
    handle: Any
    id: int
    partition: Partition


@dataclass(frozen=True)
class Layout:
    """How a GPU is partitioned now."""

    profiles: Mapping[int, Profile]
    devices: list[MigDevice]
    instances: Mapping[int, GpuInstance]
    """By ID."""
    own: dict[Partition, GpuInstance]
    """The instances that devlet has made."""
    foreign: list[Partition]
    """Where the others are."""

    def inside(self, instance: GpuInstance) -> list[MigDevice]:
        return [device for device in self.devices if device.gpu_instance_id == instance.id]

    @property
    def foreign_devices(self) -> list[MigDevice]:
        return [each for each in self.devices if self.instances[each.gpu_instance_id].partition in self.foreign]


def mig_mode(gpu: Any) -> bool | None:
    """Whether MIG mode is on now, or None if the GPU has no MIG."""
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(gpu)[0])
    except _NOT_AVAILABLE:
        return None


def set_mig_mode(gpu: Any, on: bool) -> None:
    # A switch that failed stays pending, so the pending mode is compared too. The call itself then succeeds, and
    # returns the reason as the activation status.
    if pynvml.nvmlDeviceGetMigMode(gpu) != [on, on] and (status := pynvml.nvmlDeviceSetMigMode(gpu, int(on))):
        raise pynvml.NVMLError(status)


def switches_freely(gpu: Any) -> bool:
    """True from Hopper on. An Ampere GPU changes its MIG mode only with a reset, which devlet never does."""
    architecture = pynvml.nvmlDeviceGetArchitecture(gpu)
    return bool(pynvml.NVML_DEVICE_ARCH_HOPPER <= architecture != pynvml.NVML_DEVICE_ARCH_UNKNOWN)


def is_vgpu_guest(gpu: Any) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetVirtualizationMode(gpu) == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU)
    except _NOT_AVAILABLE:
        return False


def read_mig_devices(gpu: Any) -> list[MigDevice]:
    devices = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index)
        except pynvml.NVMLError_NotFound:
            continue
        ids = pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle)
        sizes = pynvml.nvmlDeviceGetAttributes(handle)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        devices.append(MigDevice(uuid, *ids, sizes.computeInstanceSliceCount, sizes.multiprocessorCount))
    return devices


def _described(handle: Any) -> GpuInstance:
    info = pynvml.nvmlGpuInstanceGetInfo(handle)
    return GpuInstance(handle, info.id, Partition(info.profileId, info.placement.start, info.placement.size))


def _read_gpu_instances(gpu: Any, profiles: Mapping[int, Profile]) -> list[GpuInstance]:
    """Every GPU instance, including those that have no MIG device. MIG mode must be on."""
    instances: list[GpuInstance] = []
    for profile in profiles.values():
        handles, count = (pynvml.c_nvmlGpuInstance_t * profile.most_instances)(), ctypes.c_uint()
        pynvml.nvmlDeviceGetGpuInstances(gpu, profile.id, handles, ctypes.byref(count))
        instances += map(_described, handles[: count.value])
    return instances


def read_layout(gpu: Any, owns: Callable[[GpuInstance, bool], bool], *, with_empty: bool = True) -> Layout:
    """`owns` is told whether an instance has a MIG device. Those that have none are listed only `with_empty`."""
    profiles, is_on = read_profiles(gpu), mig_mode(gpu)
    devices = read_mig_devices(gpu) if is_on else []
    instances = {each.id: each for each in _read_gpu_instances(gpu, profiles)} if is_on and with_empty else {}
    filled = {device.gpu_instance_id for device in devices}
    instances |= {id: _described(pynvml.nvmlDeviceGetGpuInstanceById(gpu, id)) for id in filled - instances.keys()}
    own = {each.partition: each for each in instances.values() if owns(each, each.id in filled)}
    foreign = [each.partition for each in instances.values() if each.partition not in own]
    return Layout(profiles, devices, instances, own, foreign)


def create_gpu_instance(gpu: Any, partition: Partition) -> GpuInstance:
    place = pynvml.c_nvmlGpuInstancePlacement_t(partition.start, partition.size)
    return _described(pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, partition.profile_id, ctypes.byref(place)))


def _compute_profiles(instance: GpuInstance) -> Iterator[Any]:
    shared = pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    for index in range(pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT):
        with contextlib.suppress(*NO_SUCH_PROFILE):
            yield pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance.handle, index, shared, version=1)


def create_compute_instance(instance: GpuInstance) -> None:
    """Make the one MIG device that has all of the instance's processors."""
    largest = max(_compute_profiles(instance), key=lambda info: (info.sliceCount, info.multiprocessorCount))
    pynvml.nvmlGpuInstanceCreateComputeInstance(instance.handle, largest.id)


def destroy_compute_instance(instance: GpuInstance, device: MigDevice) -> None:
    handle = pynvml.nvmlGpuInstanceGetComputeInstanceById(instance.handle, device.compute_instance_id)
    pynvml.nvmlComputeInstanceDestroy(handle)


def destroy_gpu_instance(instance: GpuInstance) -> None:
    pynvml.nvmlGpuInstanceDestroy(instance.handle)
