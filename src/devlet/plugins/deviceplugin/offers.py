"""Works out the slots that the kubelet is offered, and which of them it should pick.

A slot is an ID in the list that a device plugin sends to the kubelet. A device has one slot for each of its shares. The
Device Plugin API can say only that a slot is healthy or unhealthy. So a slot is listed as unhealthy whenever the
kubelet must not give it out: if its device has a fault or is out of service, or if the share is withheld, as when a
ResourceClaim holds it or it cannot be granted promptly. A slot that a pod holds stays listed, so that the pod's
containers can start again.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from devlet.core.inventory import Inventory
from devlet.core.record import Record
from devlet.core.usage import DeviceUsage
from devlet.model.device import Device, slot_ids
from devlet.plugins.deviceplugin.holders import HolderTracker, not_releasing, slots_of


class Slot(NamedTuple):
    device: str
    healthy: bool
    numa_node: int | None
    suspect: bool = False
    """True if the last prepare of its device failed."""


# By the resource's full name, and then by the slot's ID.
Offers = dict[str, dict[str, Slot]]


def offer(
    devices: Iterable[Device],
    held: Collection[str],
    withheld: Mapping[str, int],
    out_of_service: Collection[str],
    suspects: Collection[str] = (),
) -> dict[str, Slot]:
    """One resource's slots. `held` are the slots that pods have, and `withheld` counts shares by device id.

    A withheld share makes a free slot unhealthy, and never a held one. The scheduler already counts a pod
    against the healthy slots, whichever slot it holds, and the kubelet would still give out every free one.
    """
    slots = {}
    for device in devices:
        ids, count = slot_ids(device), withheld.get(device.id, 0)
        blocked = set([id for id in ids if id not in held][:count]) if count else ()
        usable = not device.fault and device.id not in out_of_service
        # All of a device's slots share these two values, as a device can have thousands of slots.
        normal = Slot(device.id, usable, device.numa_node, device.id in suspects)
        unhealthy = Slot(device.id, False, device.numa_node)
        slots.update({id: unhealthy if id in blocked else normal for id in ids})
    return slots


class OfferPlanner:
    """Works out every resource's slots. That is costly with many devices, so it redoes only what may have changed."""

    def __init__(self, domain: str, usage: DeviceUsage, inventory: Inventory, holders: HolderTracker) -> None:
        self._domain = domain
        self._usage = usage
        self._inventory = inventory
        self._holders = holders
        # The last result, and what it was made from.
        self._offers: Offers = {}
        self._inputs: object = None
        self._withheld: dict[str, int] = {}

    def plan(self) -> Offers:
        """If no input has changed, this returns the very same dicts as before, so that callers can compare by `is`."""
        usage = self._usage
        withheld, out_of_service, missing = usage.withheld(), usage.out_of_service_ids(), usage.missing()
        records = self._holders.records()
        outdated = self._outdated_slots(records)
        not_prompt, suspects = set(usage.withholding.devices()), usage.withholding.suspects()
        # A cordon is treated alike, so that its holders' slots stay healthy. After a reboot the kubelet rejects a pod
        # whose slots are not (devicesToAllocate in pkg/kubelet/cm/devicemanager/manager.go).
        not_prompt.update(filter(self._inventory.snapshot.devices.__contains__, usage.cordons()))
        withheld = dict(Counter(outdated.values()) + Counter(withheld))
        withheld |= {id: self._inventory.snapshot.devices[id].shares for id in not_prompt}
        # The scheduler gives an ended pod's slot to a waiting pod before the agent knows, and that pod fails.
        # So the slots of a pod that is about to be evicted turn unhealthy beforehand.
        leaving = usage.being_drained()
        held = {
            (record.device_plugin.resource, slot)
            for record in records
            for slot, id in record.slots.items()
            if id in withheld and not ((record.releasing or record in leaving) and id in not_prompt)
        }
        # The kubelet takes these for free, and would give them to one pod after another. But their pods still run, or
        # their release is slow.
        lingering = slots_of([*not_releasing(self._holders.lingering), *usage.withholding.slow_releases])
        inputs = (self._inventory.changed.count, out_of_service, missing, held, lingering, outdated, suspects)
        offers: Offers
        if inputs != self._inputs:
            fixed = self._inventory.snapshot.fixed_resources
            offers, devices = {f"{self._domain}/{resource}": {} for resource in fixed}, usage.devices()
        elif changed := {id for id, _ in self._withheld.items() ^ withheld.items()}:
            # Only claims have come or gone, so the other devices' slots stay as they are.
            offers, devices = dict(self._offers), list(filter(None, map(usage.device, changed)))
        else:
            return self._offers
        by_resource: dict[str, list[Device]] = defaultdict(list)
        for device in devices:
            by_resource[f"{self._domain}/{device.resource}"].append(device)
        for resource, own in by_resource.items():
            slots = offer(own, {slot for name, slot in held if name == resource}, withheld, out_of_service, suspects)
            offers[resource] = offers.get(resource, {}) | slots
        for (resource, slot), id in outdated.items():
            offers.setdefault(resource, {}).setdefault(slot, Slot(id, False, None))
        for resource, slot in lingering:
            if slot in offers.get(resource, ()):
                offers[resource][slot] = offers[resource][slot]._replace(healthy=False)
        self._inputs, self._withheld, self._offers = inputs, withheld, offers
        return offers

    def _outdated_slots(self, records: Sequence[Record]) -> dict[tuple[str, str], str]:
        """The held slots that their device has lost, as (resource, slot), each with the device's id.

        That happens when a device's shares or resource change under a running pod. Such a slot still takes a share.
        """
        outdated: dict[tuple[str, str], str] = {}
        for record in records:
            resource = record.device_plugin.resource
            for old in record.devices:
                new = self._usage.device(old.id) or old
                changed = (old.resource, old.shares, old.slot_ids) != (new.resource, new.shares, new.slot_ids)
                # A pod that has no answer of ours may have another plugin's IDs.
                if changed or record.device_plugin.answered is None:
                    kept = set(slot_ids(new)) if f"{self._domain}/{new.resource}" == resource else set()
                    outdated |= {(resource, s): id for s, id in record.slots.items() if id == old.id and s not in kept}
        return outdated


def choose(
    slots: Mapping[str, Slot],
    available: Collection[str],
    required: Sequence[str],
    count: int,
    *,
    held: Collection[str],
    advice: Sequence[str],
    pack: bool = False,
    fit_together: Callable[[Collection[str]], bool] = lambda _: True,
) -> list[str]:
    """The answer to GetPreferredAllocation: up to `count` slots, beginning with the `required` ones.

    By default each round takes one slot from each device, the least used first. With `pack`, the most used device is
    filled first. In both cases the devices in the driver's `advice` come before the others, and a free slot comes
    before a `held` one, which would have to wait for a release. Ties go to the last device, because the caller puts
    those last that claims are least likely to get, and so the two APIs seldom pick the same device at once. A device
    whose last prepare failed comes after all the others.
    """
    chosen = list(required)
    used = Counter(slots[id].device for id in {*held, *required} if id in slots)
    picked = Counter(slots[id].device for id in required if id in slots)
    rank = {device: index for index, device in reversed(list(enumerate(advice)))}
    free: dict[str, list[str]] = {}  # Each device's candidates, with the best last.
    for id in sorted((id for id in slots if id in available and id not in required), key=lambda id: id not in held):
        if slots[id].healthy:
            free.setdefault(slots[id].device, []).append(id)
    position = {device: index for index, device in enumerate(dict.fromkeys(slot.device for slot in slots.values()))}

    def cost(device: str) -> tuple[int, ...]:
        advised, waits = rank.get(device, len(rank)), free[device][-1] in held
        suspect = slots[free[device][-1]].suspect
        if pack:
            return suspect, advised, waits, -picked[device], -used[device], -position[device]
        return suspect, picked[device], advised, waits, used[device], -position[device]

    while free and len(chosen) < count:
        for device in sorted(free, key=cost):
            if len(chosen) == count:
                break
            if fit_together([*picked, device]):
                for _ in range(min(count - len(chosen), len(free[device])) if pack else 1):
                    chosen.append(free[device].pop())
                    picked[device] += 1
            else:
                free[device] = []
            if not free[device]:
                del free[device]
    return chosen
