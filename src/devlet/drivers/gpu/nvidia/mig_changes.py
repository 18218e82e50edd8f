"""Makes and destroys MIG devices on one GPU, so that a crash at any step can be undone and nobody else's is destroyed.

NVML cannot say who made an instance, and gives a new one the ID and UUID of an earlier one. So each step is written to
a journal before it is taken, and an instance is devlet's only if the journal says that it may exist in that form.

The journal is not `Allocation.state`, because `discover` must read it also while an allocation is being released, and
because the holders of a shared device have one instance between them. It is valid for one boot and is never synced:
a reboot destroys every instance, and turns MIG mode off on each GPU whose mode devlet switches.
"""

import json
from dataclasses import astuple
from typing import Any, Literal, NamedTuple

import pynvml

from devlet.drivers.gpu.nvidia import mig_instances as calls
from devlet.drivers.gpu.nvidia.mig_instances import GpuInstance, MigDevice
from devlet.drivers.gpu.nvidia.mig_profiles import Partition
from devlet.model.driver import Host
from devlet.model.errors import Rejected
from devlet.model.names import dns_label
from devlet.platform.files import ensure_content
from devlet.platform.root import boot_id

Step = Literal["empty", "changing", "ready"]
"""An "empty" GPU instance may exist, and has no MIG device. A "changing" one may have one, and a "ready" one does."""


class Made(NamedTuple):
    step: Step
    gpu_instance_id: int | None


class Journal:
    """What devlet has changed on one GPU in this boot. The file exists only while there is something to undo."""

    def __init__(self, host: Host, uuid: str) -> None:
        self._path = host.path(host.directory) / f"mig-{dns_label(uuid)}.json"
        self._boot = boot_id(host)
        self.made: dict[Partition, Made] = {}
        self.mode_before: bool | None = None
        """The MIG mode to go back to, if devlet has switched it."""
        try:
            stored = json.loads(self._path.read_bytes())
        # Only a power cut damages the file, which is then out of date. `devlet devices` may run without root.
        except (FileNotFoundError, PermissionError, ValueError):
            return
        if stored["boot"] == self._boot:
            self.made = {Partition(*each["partition"]): Made(each["step"], each["id"]) for each in stored["made"]}
            self.mode_before = stored["modeBefore"]

    @property
    def is_empty(self) -> bool:
        return not self.made and self.mode_before is None

    def save(self) -> None:
        if self.is_empty:
            self._path.unlink(missing_ok=True)
            return
        made = [{"partition": astuple(each), "step": step, "id": id} for each, (step, id) in self.made.items()]
        ensure_content(
            self._path, json.dumps({"boot": self._boot, "made": made, "modeBefore": self.mode_before}).encode()
        )

    def note(self, partition: Partition, step: Step, gpu_instance_id: int | None = None) -> None:
        self.made[partition] = Made(step, gpu_instance_id)
        self.save()

    def forget(self, partition: Partition) -> None:
        self.made.pop(partition, None)
        self.save()

    def owns(self, instance: GpuInstance, has_devices: bool) -> bool:
        made = self.made.get(instance.partition)
        if made is None or made.gpu_instance_id not in (None, instance.id):
            return False
        return made.step != "empty" or not has_devices


class MigChanges:
    """The changes to one GPU during one hook. Each is idempotent, and the caller lets only one run at a time."""

    def __init__(self, gpu: Any, journal: Journal) -> None:
        self._gpu = gpu
        self._journal = journal
        self._layout = calls.read_layout(gpu, journal.owns)

    def make(self, partition: Partition) -> MigDevice:
        if any(map(partition.overlaps, self._layout.foreign)):
            raise Rejected("a MIG instance that devlet did not make has taken its place; make the pod again")
        # The agent grants no two partitions that overlap, so such an instance has lost its holder and its release.
        for other in [each for each in self._journal.made if each != partition and each.overlaps(partition)]:
            self.destroy(other)
        self._switch(True)
        if not (instance := self._layout.own.get(partition)):
            self._journal.note(partition, "empty")
            try:
                instance = self._layout.own[partition] = calls.create_gpu_instance(self._gpu, partition)
            except pynvml.NVMLError_InsufficientResources:  # Whatever is in that place is someone else's.
                self._journal.forget(partition)
                raise
        if not self._layout.inside(instance):
            self._journal.note(partition, "changing", instance.id)
            calls.create_compute_instance(instance)
            self._layout.devices[:] = calls.read_mig_devices(self._gpu)
        self._journal.note(partition, "ready", instance.id)
        return self._layout.inside(instance)[0]

    def destroy(self, partition: Partition) -> None:
        if instance := self._layout.own.get(partition):
            for device in self._layout.inside(instance):
                self._journal.note(partition, "changing", instance.id)
                calls.destroy_compute_instance(instance, device)
                self._layout.devices.remove(device)
            self._journal.note(partition, "empty", instance.id)
            calls.destroy_gpu_instance(instance)
            del self._layout.own[partition]
        self._journal.forget(partition)

    def make_whole(self) -> None:
        """Turn MIG mode off, for a holder of the whole GPU."""
        if self._layout.foreign:
            raise Rejected("it now has a MIG instance that devlet did not make; make the pod again")
        for partition in list(self._journal.made):
            self.destroy(partition)
        self._switch(False)

    def _switch(self, on: bool) -> None:
        if calls.mig_mode(self._gpu) == on:
            return
        if not calls.switches_freely(self._gpu):
            raise Rejected("its MIG mode has changed, and only a reset can change it back; make the pod again")
        if self._journal.mode_before is None:
            self._journal.mode_before = not on
            self._journal.save()
        calls.set_mig_mode(self._gpu, on)

    def restore_mode(self) -> None:
        """Go back to the mode that devlet found, once its last instance has gone. Foreign instances keep MIG on."""
        if self._journal.mode_before is None or self._journal.made:
            return
        if not self._layout.foreign:
            calls.set_mig_mode(self._gpu, self._journal.mode_before)
        self._journal.mode_before = None
        self._journal.save()
