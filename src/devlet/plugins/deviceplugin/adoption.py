"""Records the pods that already hold a driver's devices and that the agent's ledger (its database of holders) lacks.

Such a pod got its devices from another plugin, or its record was lost. Without a record, the agent would give the same
hardware to a second pod. An adopted pod is released like any other when it has stopped.

The kubelet knows a device only by its slots, which are the IDs in a plugin's list. It takes the same hardware under
another ID for a free device. So there are three cases:

- The pod's slots, in the kubelet's checkpoint file, are ones that the driver has.
- The driver has replaced a plugin whose IDs differ, as after `devlet convert`. The checkpoint has the answer that each
  container got, and the host paths in that answer say which hardware the pod has.
- An ID is made from a device's paths, as some other plugins' IDs are, and the paths change while a pod holds it.
"""

import itertools
import logging
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import msgspec

from devlet.core.admission import Admission
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.core.snapshot import Snapshot
from devlet.core.usage import DeviceUsage
from devlet.hardware.names import names_at
from devlet.kubelet.checkpoints import DeviceEntry
from devlet.kubelet.pods import PodState
from devlet.model.device import Device, is_exclusive, slot_ids
from devlet.model.driver import Host
from devlet.model.edits import NO_EDITS
from devlet.model.names import digest
from devlet.plugins.deviceplugin.holders import HolderTracker, new_record, slots_of

log = logging.getLogger(__name__)


def _answered_paths(entry: DeviceEntry, devices: Iterable[Device]) -> list[str]:
    """The host paths that the container got.

    If another driver of devlet's answered, each is a link in a folder that this agent may not have mounted. Such a
    link is named after its target (see `DevicePathLinks`), so a guess at the target can be checked.
    """
    answer = entry.decoded_answer()
    # Mounts count only if there are no device nodes. Otherwise they are usually libraries, which many devices have.
    given = [(item.host_path, item.container_path) for item in answer.devices or answer.mounts]
    guesses = {inside for _, inside in given}.union(*map(_host_paths, devices))
    targets = {digest(path, 16): path for path in guesses}
    return [targets.get(posixpath.basename(path), path) for path, _ in given]


def _devices_behind(names_by_path: Iterable[Collection[str]], resource: str, snapshot: Snapshot) -> list[Device]:
    """The devices that a container of `resource` has, given the names of the hardware behind each of its paths."""
    matches = [set(snapshot.hardware.overlapping(names)) for names in names_by_path]
    exclusive = {device for devices in matches for device in devices if is_exclusive(device)}
    # Another resource that shares the hardware keeps a count of its own.
    shared = [{device for device in devices - exclusive if device.resource == resource} for devices in matches]
    # A control node belongs to several shared devices. It counts only if no other path tells them apart.
    decisive = [devices for devices in shared if len(devices) == 1] or shared
    return sorted(exclusive.union(*decisive), key=lambda device: (device.resource != resource, device.id))


def _extra_slot(slot: str, device: Device) -> str:
    """Make up a slot for a share that a pod holds without the kubelet knowing. It is listed as unhealthy."""
    return f"{slot}+{digest(device.id, 8)}"


def _host_paths(device: Device) -> set[str]:
    return {node.host_path for node in device.edits.device_nodes}


class PodAdopter:
    def __init__(
        self,
        admission: Admission,
        usage: DeviceUsage,
        ledger: Ledger,
        inventory: Inventory,
        host: Host,
        holders: HolderTracker,
        domain: str,
    ) -> None:
        self._admission = admission
        self._usage = usage
        self._ledger = ledger
        self._inventory = inventory
        self._host = host
        self._holders = holders
        self._domain = domain
        self._known_ids: Collection[str] = ()
        self._looked_up: set[str] = set()
        """The devices whose holders have been looked up in the kubelet's checkpoint."""

    async def adopt(self) -> None:
        """Call this once at start, after the first discovery and before any device is offered."""
        await self._adopt_by_id()
        await self._adopt_by_path()

    def _record_for(
        self, resource: str, slots: dict[str, str], pod_uids: tuple[str, ...], pod: str, *, started: bool = True
    ) -> Record:
        record = new_record(resource, slots, {})
        record.pod_uids, record.pod = pod_uids, pod
        if started:  # The driver's `prepare` hook must not run under a container that has the devices.
            record.device_plugin.started, record.edits = True, NO_EDITS
            record.begun_boot = record.prepared_boot = self._ledger.boot
        return record

    def _unrecorded_slots(self) -> dict[tuple[str, str], dict[str, str]]:
        """By pod UID and resource, the slots that the checkpoint has and no record, of devices not looked up yet."""
        domain, present = self._domain, self._inventory.snapshot.devices
        devices = [device for device in present.values() if device.id not in self._looked_up]
        if not devices:
            return {}
        self._looked_up = set(present)
        entries = [entry for entry in self._holders.checkpoint.read() or () if entry.resource.startswith(f"{domain}/")]
        if not entries:
            return {}
        ours = {(f"{domain}/{device.resource}", slot): device.id for device in devices for slot in slot_ids(device)}
        unrecorded = ours.keys() - slots_of(self._holders.records())
        by_pod: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for entry in entries:
            for slot in sorted(entry.slots):
                if (entry.resource, slot) in unrecorded:
                    by_pod[entry.pod_uid, entry.resource][slot] = ours[entry.resource, slot]
        return by_pod

    async def _adopt_by_id(self) -> None:
        """Adopt the pods that hold slots which the driver has."""
        if not (by_pod := self._unrecorded_slots()):
            return
        states, names = self._holders.pods.states({uid for uid, _ in by_pod}), self._holders.pods.names()
        for (uid, resource), slots in by_pod.items():
            if states[uid] in (PodState.ABSENT, PodState.NO_CONTAINERS):
                continue  # The checkpoint keeps a pod that has ended until the next Allocate.
            if states[uid] is not PodState.RUNNING and self._is_any_device_full(slots):
                continue  # The pod cannot start again without PreStartContainer, which decides then.
            started = states[uid] is not PodState.IDLE
            await self._admission.adopt(self._record_for(resource, slots, (uid,), names.get(uid, ""), started=started))

    def adopt_late_devices(self) -> None:
        """Adopt the running pods whose devices were not found at start, as when a GPU's driver did not answer.

        Call this before any task can see a new list of devices, and never await in it.
        """
        if not (by_pod := self._unrecorded_slots()):
            return
        states, names = self._holders.pods.states({uid for uid, _ in by_pod}), self._holders.pods.names()
        for (uid, resource), slots in by_pod.items():
            if states[uid] is PodState.RUNNING:
                self._admission.adopt_at_once(self._record_for(resource, slots, (uid,), names.get(uid, "")))
                self._admission.contended.notify()

    def _is_any_device_full(self, slots: Mapping[str, str]) -> bool:
        devices = self._inventory.snapshot.devices
        held = {id: sum(holder.shares[id] for holder in self._ledger.holders(id)) for id in slots.values()}
        return any(id in devices and count >= devices[id].shares for id, count in held.items())

    def _unknown_entries(self) -> list[DeviceEntry]:
        """The checkpoint's entries for this driver's resources, with only the slots that no device or record has."""
        snapshot = self._inventory.snapshot
        resources = {*snapshot.fixed_resources, *(device.resource for device in snapshot.devices.values())}
        served = {f"{self._domain}/{resource}" for resource in resources}
        entries = [entry for entry in self._holders.checkpoint.read() or () if entry.resource in served]
        known: dict[str, set[str]] = defaultdict(set)
        for device in snapshot.devices.values() if entries else ():
            known[f"{self._domain}/{device.resource}"].update(slot_ids(device))
        for record in self._holders.records():
            known[record.device_plugin.resource].update(record.slots)
        entries = [msgspec.structs.replace(entry, slots=entry.slots - known[entry.resource]) for entry in entries]
        return [entry for entry in entries if entry.slots]

    def _slots_by_path(self, entries: Sequence[DeviceEntry]) -> dict[str, str]:
        """Map one pod's slots of one resource to devices, going by the host paths in its answers.

        An answer does not say which slot had which path, so the pairing is arbitrary. Every device gets a slot.
        """
        snapshot, host = self._inventory.snapshot, self._host
        slots: dict[str, str] = {}
        # An init container's slots come again in the entries of later containers.
        for entry in sorted(entries, key=lambda entry: len(entry.slots)):
            names = (names_at(host, path) for path in _answered_paths(entry, snapshot.devices.values()))
            devices = _devices_behind(names, entry.resource.partition("/")[2], snapshot)
            new_devices = [device for device in devices if device.id not in slots.values()]
            new_slots = sorted(entry.slots - slots.keys())
            slots |= {slot: device.id for slot, device in zip(new_slots, itertools.cycle(new_devices or devices))}
            slots |= {_extra_slot(min(entry.slots), device): device.id for device in new_devices[len(new_slots) :]}
        return slots

    async def _adopt_by_path(self) -> None:
        """Adopt the running pods that hold one of the driver's resources under IDs that the driver does not have."""
        by_pod: dict[tuple[str, str], list[DeviceEntry]] = defaultdict(list)
        for entry in self._unknown_entries():
            by_pod[entry.pod_uid, entry.resource].append(entry)
        pods, devices = self._holders.pods, self._inventory.snapshot.devices
        states, names = pods.states({uid for uid, _ in by_pod}), pods.names() if by_pod else {}
        records: list[Record] = []
        old_slots: dict[str, list[str]] = defaultdict(list)
        for (uid, resource), entries in by_pod.items():
            if states[uid] in (PodState.RUNNING, PodState.UNKNOWN) and (slots := self._slots_by_path(entries)):
                records.append(self._record_for(resource, slots, (uid,), names.get(uid, "")))
                for slot in sorted({slot for entry in entries for slot in entry.slots} & slots.keys()):
                    if resource == f"{self._domain}/{devices[slots[slot]].resource}":
                        old_slots[slots[slot]].append(slot)
        held = {id: self._with_old_slots(devices[id], slots) for id, slots in old_slots.items()}
        for record in records:
            record.devices = tuple(held[id] for id in record.shares if id in held)
            await self._admission.adopt(record)
        if records:
            self._inventory.stale.notify()
        self._admission.contended.notify()  # This wakes the tracker of holders, which sleeps while there are none.

    def _with_old_slots(self, device: Device, old: Sequence[str]) -> Device:
        """The device, with the old IDs in the place of free ones.

        The `host` driver offers a held device as it was recorded. Its old IDs then stay healthy, and so the scheduler
        does not count the device twice, once as unhealthy and once for its pod.
        """
        taken = {slot for holder in self._ledger.holders(device.id) for slot in holder.slots}
        own = slot_ids(device)
        slots = [*(slot for slot in own if slot in taken), *old, *(slot for slot in own if slot not in taken)]
        return replace(device, slot_ids=tuple(dict.fromkeys(slots))[: device.shares])

    def follow_changed_ids(self) -> None:
        """If a held device has come back under a new ID, record its pod as a holder of the new ID too.

        Call this before any task can see a new list of devices, and never await in it. Two devices with the same
        hardware usually exclude each other, but those with `shares_hardware` do not, so nothing else keeps the new ID
        from a second pod. The pod gets a second record, so that its first is intact if the old ID returns.
        """
        devices, ledger = self._inventory.snapshot.devices, self._ledger
        known, self._known_ids = self._known_ids, devices.keys()
        for record in self._holders.records():
            for old in record.devices:
                if old.id in devices or not (old.slot_ids and old.shares_hardware) or record.releasing:
                    continue
                self._holders.identify([record])
                successors = [
                    new
                    for new in devices.values()
                    if new.id not in known
                    and new.resource == old.resource
                    and _host_paths(new) & _host_paths(old)
                    and all(holder.pod_uids != record.pod_uids for holder in ledger.holders(new.id))
                ]
                has_started = record.device_plugin.started and record.prepared_boot == ledger.boot
                if successors and record.pod_uids and has_started:
                    self._hold_successors(record, old, successors)

    def _hold_successors(self, record: Record, old: Device, successors: Sequence[Device]) -> None:
        held = [slot for slot, id in record.slots.items() if id == old.id]
        slots = {_extra_slot(slot, new): new.id for new in successors for slot in held}
        second = self._record_for(record.device_plugin.resource, slots, record.pod_uids, record.pod)
        second.devices = tuple(successors)
        log.info(
            "%s holds device %s, and so also %s, which is the same hardware under a new ID",
            record.holder,
            old.id,
            ", ".join(second.shares),
        )
        self._ledger.add(second)
        self._ledger.save(second, sync=False)  # The next start works it out again if this is lost.
        self._usage.changed.notify()
