"""Decides what a GPU with MIG is offered as, and readies those devices for their holders.

A MIG device that devlet did not make is offered as it is, by its UUID. With `mig: on-demand`, every partition that
still fits beside those is offered too, and so is the whole GPU if its mode can be switched. All of these draw on the
GPU's counters, so the agent never grants two that overlap.

The hooks go by `Device.data` and the journal, never by the setting, so a change of the setting leaves nothing behind.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import pynvml

from devlet.drivers.gpu.maker import Gpu, LeftOut, vendor_of
from devlet.drivers.gpu.nvidia import mig_instances as calls
from devlet.drivers.gpu.nvidia.container import ContainerEdits
from devlet.drivers.gpu.nvidia.library import NvmlFailure, explained
from devlet.drivers.gpu.nvidia.mig_changes import Journal, MigChanges
from devlet.drivers.gpu.nvidia.mig_profiles import Counters, Partition, Profile, profile_name, read_partitions
from devlet.hardware.names import names_of_path
from devlet.model.allocation import Allocation
from devlet.model.device import Device, Skipped
from devlet.model.driver import Driver
from devlet.model.edits import Edits, combine
from devlet.model.errors import Failure, NotYet, Rejected

Found = list[Gpu | Skipped]
Opened = Callable[[], contextlib.AbstractContextManager[None]]

_DESTROYED = "its MIG device has been destroyed, by a reset of the GPU or by another program; make the pod again"
_GPU_HAS_GONE = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_GPU_NOT_FOUND, pynvml.NVML_ERROR_NOT_FOUND)


def _partition_of(device: Device) -> Partition | None:
    data = device.data
    return Partition(data["profile_id"], data["start"], data["size"]) if "start" in data else None


def _part(whole: Gpu, profile: Profile, partition: Partition, compute_slices: int | None = None) -> Gpu:
    """The partition as a device that is made on demand."""
    name = profile_name(profile, whole.memory or profile.capacity["memory"], compute_slices)
    graphics = {"graphics": whole.address} if profile.suffix == "+gfx" else {}
    return replace(
        whole,
        # Without counters, claims are offered what fits in the order of the IDs. In this form the whole GPU is first,
        # and then the smallest profile, without engines that only one partition can have.
        id=f"{whole.id}-{name.replace('+', '.')}-{profile.id}-{partition.start}",
        profile=name,
        memory=profile.capacity["memory"],
        capacity={key: amount for key, amount in profile.capacity.items() if key != "memory"},
        attributes={**whole.attributes, "parentUUID": whole.id},
        occupies=[f"pci/{whole.address}/mig/{number}" for number in partition.slices],
        data={**whole.data, "parent": whole.id, **asdict(partition), **graphics},
    )


class Mig:
    """`opened` keeps NVML initialised. Only `devices_of` expects its caller to have seen to that."""

    def __init__(self, driver: Driver[Any], opened: Opened) -> None:
        self._driver = driver
        self._opened = opened
        self._edits = ContainerEdits(driver)
        self._locks: dict[str, threading.Lock] = {}
        self._known: dict[str, Found] = {}

    def _lock(self, uuid: str) -> threading.Lock:
        return self._locks.setdefault(uuid, threading.Lock())

    def devices_of(self, gpu: Any, whole: Gpu) -> Found:
        """What to offer for the GPU with the handle `gpu`. While a hook changes it, this is the last answer."""
        if (lock := self._lock(whole.id)).acquire(blocking=whole.id not in self._known):
            try:
                self._known[whole.id] = self._read(gpu, whole)
            finally:
                lock.release()
        return self._known[whole.id]

    def _read(self, gpu: Any, whole: Gpu) -> Found:
        setting, is_on = self._driver.settings.nvidia.mig, calls.mig_mode(gpu)
        on_demand = setting == "on-demand" and is_on is not None and not calls.is_vgpu_guest(gpu)
        switches = on_demand and calls.switches_freely(gpu)
        if not (is_on or switches):
            advice = "MIG mode is off, and this model switches only with a reset; use 'nvidia-smi -mig 1' and reboot"
            return [whole, LeftOut(f"partitions of {whole.id}", advice)] if on_demand else [whole]
        journal = Journal(self._driver.host, whole.id)
        if setting == "ignore" and not journal.made:
            return [whole]
        layout = calls.read_layout(gpu, journal.owns, with_empty=on_demand)
        found: Found = [self._existing(whole, layout, device) for device in layout.foreign_devices]
        if on_demand or journal.made:
            partitions = read_partitions(gpu, layout.profiles)
            counters = Counters(whole.id, layout.profiles, partitions, layout.foreign)
            if switches and not layout.foreign:
                data = {**whole.data, "parent": whole.id, "on_demand": True}
                found.append(replace(whole, consumes=counters.of_whole_gpu(), data=data))
            # A device with a node keeps its containers from starting while it has a fault.
            edits = Edits(device_nodes=self._edits.gpu(whole.data["minor"], whole.address).device_nodes[:1])
            destroyed = self._destroyed(whole.id, layout, journal)
            for each in filter(counters.fits, partitions if on_demand else journal.made):
                part = _part(whole, layout.profiles[each.profile_id], each)
                data, fault = {**part.data, "on_demand": True}, _DESTROYED if each in destroyed else None
                found.append(replace(part, consumes=counters.of_partition(each), edits=edits, data=data, fault=fault))
        advice = "it is in MIG mode and has no MIG devices; make some with nvidia-smi, or set 'mig: on-demand'"
        return found or [Skipped(whole.id, advice)]

    def _destroyed(self, uuid: str, layout: calls.Layout, journal: Journal) -> set[Partition | None]:
        """The held partitions that have lost their MIG device. The next instance may get its capability nodes."""
        ready = {partition for partition, made in journal.made.items() if made.step == "ready"}
        lost = ready - {partition for partition, instance in layout.own.items() if layout.inside(instance)}
        held = (device for allocation in (self._driver.allocations if lost else ()) for device in allocation.devices)
        return {_partition_of(each) for each in held if vendor_of(each) and each.data.get("parent") == uuid} & lost

    def _existing(self, whole: Gpu, layout: calls.Layout, device: calls.MigDevice) -> Gpu | Skipped:
        partition = layout.instances[device.gpu_instance_id].partition
        if not (profile := layout.profiles.get(partition.profile_id)):
            return Skipped(device.uuid, f"its profile {partition.profile_id} is newer than nvidia-ml-py; upgrade that")
        part = _part(whole, profile, partition, device.compute_slices)
        # The MIG devices of one GPU instance have its memory in common, and can be held together.
        occupies = [f"{name}/{device.compute_instance_id}" for name in part.occupies or ()]
        capacity = {**part.capacity, "multiprocessors": device.multiprocessors}
        part = replace(part, id=device.uuid, capacity=capacity, occupies=occupies, edits=Edits())
        try:
            edits = self._edits_of(part.data, device)
        except Failure as error:
            return replace(part, fault=str(error))
        # Other drivers know a MIG device only by the capability node of its compute instance.
        node = edits.device_nodes[2]
        names = [f"char/{node.major}:{node.minor}"] if node.major else names_of_path(self._driver.host, node.host_path)
        return replace(part, edits=edits, occupies=[*occupies, *names])

    def _edits_of(self, data: Mapping[str, Any], device: calls.MigDevice) -> Edits:
        return self._edits.mig(data["minor"], device.gpu_instance_id, device.compute_instance_id, data.get("graphics"))

    @contextlib.contextmanager
    def _changing(self, uuid: str) -> Iterator[MigChanges]:
        """Hooks for different partitions of one GPU run at the same time, so they take turns here."""
        try:
            with self._lock(uuid), self._opened():
                yield MigChanges(pynvml.nvmlDeviceGetHandleByUUID(uuid), Journal(self._driver.host, uuid))
        except pynvml.NVMLError_InUse as error:
            advice = "end the processes on the node that use it, which nvidia-smi lists"
            raise NotYet(f"{uuid}: {explained(error)}; {advice}") from None
        except pynvml.NVMLError as error:
            raise explained(error) from None
        except Rejected as error:
            raise Rejected(f"{uuid}: {error}") from None

    def prepare(self, devices: Sequence[Device]) -> Edits:
        """Make those of `devices` that are made on demand, and return their capability nodes."""
        edits = []
        for device in devices:
            data: Mapping[str, Any] = device.data
            if not data.get("on_demand"):
                continue
            with self._changing(data["parent"]) as changes:
                if partition := _partition_of(device):
                    edits.append(self._edits_of(data, changes.make(partition)))
                else:
                    changes.make_whole()
        return combine(edits)

    def release(self, allocation: Allocation[Any], devices: Sequence[Device]) -> None:
        """A shared device is destroyed with its last holder."""
        for device in devices:
            uuid = device.data.get("parent")
            if device not in allocation.exclusive or not uuid:
                continue
            with self._lock(uuid):
                if (journal := Journal(self._driver.host, uuid)).is_empty:
                    journal.save()  # This removes the file of an earlier boot.
                    continue
            try:
                with self._changing(uuid) as changes:
                    if device.data.get("on_demand") and (partition := _partition_of(device)):
                        changes.destroy(partition)
                    changes.restore_mode()
            except NvmlFailure as error:
                # The pod must be free to leave a lost GPU. The reset that it needs destroys the instance.
                if error.code not in _GPU_HAS_GONE:
                    raise
