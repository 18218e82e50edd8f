"""What the ResourceSlices depend on, besides the devices that the driver has discovered.

The scheduler counts only the claims that it has allocated. It does not know that a pod holds a device through the
Device Plugin API, or that devlet has taken a device out of service, so the slices must make up for that. `SliceInputs`
gathers these facts from the ledger, the agent's record of who holds what. It is a plain value: while it stays equal,
there is nothing to write.

`Features` says which optional fields the cluster accepts.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Literal

from devlet.core.amounts import Draws, capacity_of, draws, total
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.core.usage import DeviceUsage
from devlet.kube.api import Object
from devlet.model.allocation import DRA
from devlet.model.device import Device
from devlet.plugins.dra.devices import device_name_of, share_id_of, single_name, slot_names


@dataclass(frozen=True)
class Features:
    """The optional parts of DRA that a cluster has.

    The API server gives no error for a field whose feature gate is off. It drops the field
    (pkg/registry/resource/resourceslice/strategy.go), which could leave a faulty device on offer without its taint.
    """

    taints: bool = False
    sharing: bool = False
    counters: Literal["with devices", "apart"] | None = None
    """Where counters go: up to 1.34 in the slice of their devices, and from 1.35 in slices of their own."""
    binding: bool = False
    """True if the devices get binding conditions, which also needs a driver that asks for them."""

    def without_dropped(self, sent: Object, stored: Object) -> "Features":
        """The features that remain, given that the API server stored the slice spec `sent` as `stored`."""

        def kept(name: str) -> bool:
            return _has_field(stored, name) or not _has_field(sent, name)

        return Features(
            taints=self.taints and kept("taints"),
            sharing=self.sharing and kept("allowMultipleAllocations"),
            counters=self.counters if kept("consumesCounters") and kept("sharedCounters") else None,
            binding=self.binding and kept("bindingConditions"),
        )


def _has_field(spec: Object, name: str) -> bool:
    return bool(spec.get(name)) or any(device.get(name) for device in spec["devices"])


@dataclass(frozen=True)
class ShareUsage:
    """How one device is currently held, as far as its ResourceSlice entry depends on it."""

    single_form: bool | None = None
    """True if its claims hold it as one DRA device with share IDs, and False if they hold a DRA device for each share.

    The device must keep that form while they do. None if no claim holds it, or if it is not shared.
    """
    uncounted: int = 0
    """The held shares that the scheduler does not count: those that were given through the Device Plugin API, and
    those that claims hold under a name that the slices have stopped showing."""
    uncounted_capacity: Mapping[str, Fraction] = field(default_factory=dict)
    claimed_names: frozenset[str] = frozenset()
    """If there are uncounted shares, the names that claims hold. Only other names are withdrawn to make up for them."""


UNUSED = ShareUsage()


@dataclass(frozen=True)
class SliceInputs:
    """Each mapping is by device id. A partition is a device that draws on counters which it shares with others."""

    usage: Mapping[str, ShareUsage] = field(default_factory=dict)
    out_of_service: frozenset[str] = frozenset()
    """The devices that are quarantined or withheld, or whose release has failed."""
    cordoned: frozenset[str] = frozenset()
    lost: Sequence[Device] = ()
    """The devices that claims hold and that the driver has stopped finding."""
    occupied: Mapping[str, Draws] = field(default_factory=dict)
    """What each held, quarantined or cordoned partition takes from its counters."""
    awaited: Mapping[str, Draws] = field(default_factory=dict)
    """The same for each partition that a claim is waiting for."""


def _has_same_names(device: Device, record: Record) -> bool:
    """False if the device's names in the slices have changed since the holder got it."""
    recorded = (old for old in record.devices if old.id == device.id)
    return all((old.shares, old.dra_name) == (device.shares, device.dra_name) for old in recorded)


def _is_unshared_claim(device: Device, record: Record) -> bool:
    return record.api == DRA and _has_same_names(device, record) and not any(map(share_id_of, record.slots))


def _slots_on(device: Device, record: Record) -> list[str]:
    return [slot for slot, id in record.slots.items() if id == device.id]


def _claimed_slots(device: Device, records: Iterable[Record]) -> list[str]:
    return [slot for record in records if record.api == DRA for slot in _slots_on(device, record)]


def _uncounted_slots(device: Device, record: Record, single_form: bool) -> list[str]:
    slots = _slots_on(device, record)
    if record.api != DRA:
        return slots
    if single_form:
        return [slot for slot in slots if not share_id_of(slot) or device_name_of(slot) != single_name(device)]
    if _has_same_names(device, record):
        return []
    current_names = set(slot_names(device))
    return [slot for slot in slots if slot not in current_names]


def _share_usage(device: Device, holders: Sequence[Record], waiting: Sequence[Record]) -> ShareUsage:
    if device.shares == 1 and not waiting and all(_is_unshared_claim(device, holder) for holder in holders):
        return UNUSED  # The code below gives the same result, but this runs for each held device at each change.
    claimed = _claimed_slots(device, (*holders, *waiting))
    single_form = any(map(share_id_of, claimed))
    uncounted = {record: slots for record in holders if (slots := _uncounted_slots(device, record, single_form))}
    return ShareUsage(
        single_form=single_form if claimed and (single_form or device.shares > 1) else None,
        uncounted=sum(map(len, uncounted.values())),
        uncounted_capacity=total(capacity_of(record, device, slots) for record, slots in uncounted.items()),
        claimed_names=frozenset(map(device_name_of, claimed) if uncounted else ()),
    )


def _lost_devices(usage: DeviceUsage, ledger: Ledger) -> list[Device]:
    """A device that was only removed from the config is not lost, because its holders can still use it."""

    def is_lost(id: str) -> bool:
        claims = (record for record in ledger.holders(id) if record.api == DRA)
        return any(device.id == id and device.fault for record in claims for device in usage.current(record))

    return [device for device in usage.missing() if is_lost(device.id)]


def slice_inputs(usage: DeviceUsage, ledger: Ledger, inventory: Inventory) -> SliceInputs:
    waiting: dict[str, list[Record]] = {}
    for record in ledger.reserved.values():
        for id in record.shares:
            waiting.setdefault(id, []).append(record)
    devices = list(filter(None, map(usage.device, {*ledger.held_devices(), *waiting})))
    shares = {each.id: _share_usage(each, ledger.holders(each.id), waiting.get(each.id, ())) for each in devices}
    for id in usage.blocking_holds():  # Its hardware is held as another device, so none of its shares is free.
        device = inventory.snapshot.devices[id]
        names = map(device_name_of, _claimed_slots(device, (*ledger.holders(id), *waiting.get(id, ()))))
        shares[id] = replace(shares.get(id, UNUSED), uncounted=device.shares, claimed_names=frozenset(names))
    return SliceInputs(
        usage={id: each for id, each in shares.items() if each is not UNUSED and each != UNUSED},
        out_of_service=frozenset({*usage.out_of_service_ids(), *usage.withholding.from_claims()}),
        cordoned=frozenset(usage.cordons()),
        lost=_lost_devices(usage, ledger),
        occupied=usage.occupied(ledger.records.values()),
        awaited={device.id: draws(device) for device in devices if device.id in waiting and device.consumes},
    )
