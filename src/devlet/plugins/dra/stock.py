"""All that the slices depend on in the ledger, as a value: while it stays equal, there is nothing to write."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

from devlet.core.amounts import Draws, capacity_of, draws, total
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.core.usage import DeviceUsage
from devlet.model.allocation import DRA
from devlet.model.device import Device
from devlet.plugins.dra.slots import name_in, share_in, slot_names


@dataclass(frozen=True)
class Use:
    """Of one device."""

    single: bool | None = None
    """The form that its claims hold it in, which it must keep. None if no claim holds it, or it is not shared."""
    unseen: int = 0
    """The shares that the scheduler does not count: DP's, and those of claims under a name that has gone."""
    unseen_capacity: Mapping[str, Fraction] = field(default_factory=dict)
    claimed: frozenset[str] = frozenset()
    """With unseen shares, the names that claims hold. Those stay, so that the shares are taken from the free ones."""


UNUSED = Use()


@dataclass(frozen=True)
class Stock:
    uses: Mapping[str, Use] = field(default_factory=dict)
    unserviceable: frozenset[str] = frozenset()
    lost: Sequence[Device] = ()
    """Devices that claims hold and that are no longer found."""
    occupied: Mapping[str, Draws] = field(default_factory=dict)
    """What each partition takes that is held or quarantined."""
    awaited: Mapping[str, Draws] = field(default_factory=dict)
    """The same for those that a claim is waiting for."""


def _is_plain_claim(record: Record) -> bool:
    unshared = all(old.shares == 1 for old in record.devices)
    return record.api == DRA and unshared and not any(map(share_in, record.slots))


def _use(device: Device, holders: Sequence[Record], waiting: Sequence[Record]) -> Use:
    if device.shares == 1 and not waiting and all(map(_is_plain_claim, holders)):
        return UNUSED  # as below, but this runs for each held device at each change

    def slots(record: Record) -> list[str]:
        return [slot for slot, id in record.slots.items() if id == device.id]

    claimed = [slot for record in (*holders, *waiting) if record.api == DRA for slot in slots(record)]
    single = any(map(share_in, claimed))

    def unseen(record: Record) -> list[str]:
        if record.api != DRA:
            return slots(record)
        if single:
            return [slot for slot in slots(record) if not share_in(slot)]
        if all(old.shares == device.shares for old in record.devices if old.id == device.id):
            return []
        names = set(slot_names(device))
        return [slot for slot in slots(record) if slot not in names]

    hidden = {record: own for record in holders if (own := unseen(record))}
    return Use(
        single=single if claimed and (single or device.shares > 1) else None,
        unseen=sum(map(len, hidden.values())),
        unseen_capacity=total(capacity_of(record, device, own) for record, own in hidden.items()),
        claimed=frozenset(map(name_in, claimed) if hidden else ()),
    )


def lost_devices(usage: DeviceUsage, ledger: Ledger) -> list[Device]:
    """Not those that only an edit of the config has dropped: their holders still have them."""

    def is_lost(id: str) -> bool:
        claims = (record for record in ledger.holders(id) if record.api == DRA)
        return any(device.id == id and device.fault for record in claims for device in usage.current(record))

    return [device for device in usage.missing() if is_lost(device.id)]


def take_stock(usage: DeviceUsage, ledger: Ledger, inventory: Inventory) -> Stock:
    waiting: dict[str, list[Record]] = {}
    for record in ledger.reserved.values():
        for id in record.shares:
            waiting.setdefault(id, []).append(record)
    devices = list(filter(None, map(usage.device, {*ledger.held_devices(), *waiting})))
    uses = {device.id: _use(device, ledger.holders(device.id), waiting.get(device.id, ())) for device in devices}
    for id in usage.blocking_holds():
        device, own = inventory.snapshot.devices[id], (*ledger.holders(id), *waiting.get(id, ()))
        claimed = (slot for record in own if record.api == DRA for slot, held in record.slots.items() if held == id)
        uses[id] = replace(uses.get(id, UNUSED), unseen=device.shares, claimed=frozenset(map(name_in, claimed)))
    return Stock(
        uses={id: use for id, use in uses.items() if use is not UNUSED and use != UNUSED},
        unserviceable=frozenset(usage.out_of_service_ids()),
        lost=lost_devices(usage, ledger),
        occupied=usage.occupied(ledger.records.values()),
        awaited={device.id: draws(device) for device in devices if device.id in waiting and device.consumes},
    )
