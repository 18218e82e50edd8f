"""Turns what a driver's `discover` hook yielded into a checked, unchanging `Snapshot` of its devices.

One bad device must never hide the others. So each device is checked alone against Kubernetes' limits and against the
devices before it, and one that fails is skipped with a reason. Everything here is a pure function.
"""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from devlet.model.checks import COUNTERS_LIMIT, as_text, checked_skipped, device_problems, publishable
from devlet.model.device import Device, HardwareIndex, Skipped, is_exclusive, share_ids, slot_ids
from devlet.model.edits import OciHook
from devlet.model.extensions import Caution, HeldOnly
from devlet.model.names import dns_label, resource_problem
from devlet.model.namespaces import AllowedNamespaces
from devlet.model.quantity import quantity

# The kubelet keeps gRPC's default limit on a message, so a resource's device list must fit in 4 MiB. Each entry takes
# the bytes of its ID and at most `_ENTRY_BYTES` more.
_LIST_BYTES_LIMIT = 4 * 2**20
_ENTRY_BYTES = 32


@dataclass(frozen=True)
class Snapshot:
    devices: Mapping[str, Device] = field(default_factory=dict)
    """The devices by id. They are published in this order, and the scheduler takes the first that fits."""
    skipped: tuple[Skipped, ...] = ()
    warnings: tuple[str, ...] = ()
    fixed_resources: tuple[str, ...] = ()
    """The resources that are served even while they have no devices."""
    displaced: Mapping[str, Device] = field(default_factory=dict)
    """By id, the devices that are not offered because an earlier one has the same hardware, or that are `HeldOnly`."""
    start_checks: Mapping[str, tuple[OciHook, ...]] = field(default_factory=dict)
    """By id, the OCI hooks that refuse a claim's container if the disk has been replaced since this snapshot."""

    def find(self, id: str) -> Device | None:
        """A displaced device is not offered, but it is still there for a pod that holds it."""
        return self.devices.get(id) or self.displaced.get(id)

    @functools.cached_property
    def names_hardware(self) -> bool:
        return any(device.occupies for device in self.devices.values())

    @functools.cached_property
    def hardware(self) -> HardwareIndex[Device]:
        index = HardwareIndex[Device]()
        for device in self.devices.values():
            index.add(device.occupies or (), device)
        return index

    @functools.cached_property
    def partitions(self) -> Mapping[str, list[Device]]:
        """For each group of shared counters, the devices that draw on it."""
        groups: dict[str, list[Device]] = {}
        for device in self.devices.values():
            for group in {counter.group for counter in device.consumes}:
                groups.setdefault(group, []).append(device)
        return groups


def natural_order(text: str) -> list[Any]:
    """Sorts gpu-2 before gpu-10."""
    return [(len(part), part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", text))]


def _with_counters_of(device: Device, totals: Mapping[str, dict[str, Fraction]]) -> dict[str, dict[str, Fraction]]:
    """The groups of `totals` that the device draws on, with its counters added. Raises ValueError on a mismatch."""
    groups = {counter.group: dict(totals.get(counter.group, {})) for counter in device.consumes}
    for counter in device.consumes:
        if groups[counter.group].setdefault(counter.name, quantity(counter.total)) != quantity(counter.total):
            raise ValueError(f"another device gives counter {counter.name!r:.60} another total; give each counter one")
        if len(groups[counter.group]) > COUNTERS_LIMIT:
            raise ValueError(f"group {counter.group!r:.60} has over {COUNTERS_LIMIT} counters; use fewer")
    return groups


def _excluded_by(device: Device, earlier: HardwareIndex[Device]) -> Device | None:
    """The earlier device with the same hardware that is offered in place of this one, if there is one.

    Two partitions never exclude each other here, because their counters say when they can be held together.
    """
    for other in earlier.overlapping(device.occupies or ()):
        if (is_exclusive(device) or is_exclusive(other)) and not (device.consumes and other.consumes):
            return other
    return None


def _equal(one: object, other: object) -> bool:
    """False also if the comparison raises, as it does for a numpy array in a device's `data`."""
    try:
        return one == other
    except Exception:
        return False


def examine(
    found: Iterable[object], fixed_resources: Iterable[str] = (), known: Mapping[str, Device] | None = None
) -> Snapshot:
    """Keep the valid devices, and say why each other is skipped. One that equals a `known` device is valid."""
    devices: dict[str, Device] = {}
    skipped: list[Skipped] = []
    warnings: list[str] = []
    taken: set[tuple[str, str]] = set()
    list_bytes: dict[str, int] = {}
    totals: dict[str, dict[str, Fraction]] = {}
    hardware = HardwareIndex[Device]()
    displaced: dict[str, Device] = {}

    def displace(device: Device, other: Device) -> None:
        if device.id != other.id:
            displaced[device.id] = device
        if device.resource != other.resource:
            reason = f"{device.id} is not offered, as resource {other.resource} has the same hardware"
            skipped.append(Skipped(device.resource, reason))
            warnings.append(f"resource {device.resource}: {reason}; narrow one of them, or give both 'shares'")
        elif device.id != other.id:
            skipped.append(Skipped(device.resource, f"{device.id} is not offered, as {other.id} has the same hardware"))

    def accept(device: Device) -> None:
        same = known.get(device.id) if known and isinstance(device.id, str) else None
        same = same if _equal(same, device) else None
        for problem in () if same else device_problems(device):
            raise ValueError(problem)
        if isinstance(device, HeldOnly):
            displaced[device.id] = device
            return
        if other := _excluded_by(device, hardware):
            displace(device, other)
            return
        names = {(device.resource, slot) for slot in slot_ids(device)}
        size = list_bytes.get(device.resource, 0) + sum(len(slot.encode()) + _ENTRY_BYTES for _, slot in names)
        names |= {
            ("", dns_label(share)) for share in {device.dra_name or device.id, *share_ids(device, device.dra_name)}
        }
        if device.id in devices or not taken.isdisjoint(names):
            raise ValueError("another device has its id, its dra_name or one of its slot ids; make them unique")
        if size > _LIST_BYTES_LIMIT:
            raise ValueError(f"resource {device.resource} is over the kubelet's 4 MiB; use fewer shares or shorter ids")
        groups = _with_counters_of(device, totals)
        checked, left_out = (same, []) if same else publishable(device)
        devices[checked.id] = checked
        totals.update(groups)
        hardware.add(device.occupies or (), device)
        warnings.extend(f"device {device.id}: {problem}" for problem in left_out)
        taken.update(names)
        list_bytes[device.resource] = size

    for item in found:
        if isinstance(item, Caution):
            warnings.append(f"{item.name}: {item.reason}")
            continue
        if isinstance(item, Skipped):
            skipped.append(checked_skipped(item))
            continue
        name = as_text(item.id if isinstance(item, Device) else item, 100)
        try:
            if not isinstance(item, Device):
                raise ValueError("discover must yield devlet.Device or devlet.Skipped")
            accept(item)
        except Exception as error:  # A driver's own objects may raise anything when they are read or compared.
            problem = as_text(str(error) if isinstance(error, ValueError) else error)
            skipped.append(Skipped(name, problem))
            warnings.append(f"device {name} is not offered: {problem}")
    ordered = {id: devices[id] for id in sorted(devices, key=natural_order)}
    problems = {name: resource_problem(name) for name in map(as_text, fixed_resources)}
    warnings += [f"resource {name!r:.80} is not served: {problem}" for name, problem in problems.items() if problem]
    served = tuple(name for name in problems if not problems[name])
    return Snapshot(ordered, tuple(skipped), tuple(warnings), served, displaced)


def is_unchanged(found: Sequence[object], fixed_resources: Sequence[str], known: Snapshot) -> bool:
    """True if `examine` would give `known` again, as it does after nearly every rescan.

    The order of the devices is ignored. It matters only when one is refused, and then there is a warning.
    """
    devices = {item.id: item for item in found if isinstance(item, Device) and isinstance(item.id, str)}
    skipped = tuple(checked_skipped(item) for item in found if isinstance(item, Skipped))
    if known.warnings or len(devices) + len(skipped) != len(found):
        return False
    return _equal((devices, skipped, tuple(fixed_resources)), (known.devices, known.skipped, known.fixed_resources))


def closed_devices(found: Snapshot, allowed: AllowedNamespaces) -> dict[str, str]:
    """The reason, by id, for each device that no namespace may use."""
    reasons = {resource: allowed.why_closed(resource) for resource in {d.resource for d in found.devices.values()}}
    return {id: reason for id, device in found.devices.items() if (reason := reasons[device.resource])}


def on_offer(found: Snapshot, allowed: AllowedNamespaces, withheld: Mapping[str, str]) -> Snapshot:
    """Return `found` with the `withheld` devices skipped, and with the restricted devices after the open ones.

    The scheduler takes the first device that fits a claim, and knows nothing of namespaces. In this order a claim of
    a broad class gets an open device while one is free.
    """
    restricted = set(filter(allowed.restricts, {device.resource for device in found.devices.values()}))
    if not restricted:
        return found
    ordered = sorted(found.devices.values(), key=lambda device: device.resource in restricted)
    devices = {device.id: device for device in ordered if device.id not in withheld}
    skipped = (*found.skipped, *(Skipped(id, reason) for id, reason in withheld.items()))
    return replace(found, devices=devices, skipped=skipped)
