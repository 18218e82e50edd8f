"""One device as slices show it."""

import functools
from collections.abc import Sequence
from fractions import Fraction

from devlet.core.amounts import even_share
from devlet.kube.api import Object
from devlet.model.checks import ATTRIBUTES_LIMIT, VALUE_BYTES_LIMIT
from devlet.model.device import Device, Version
from devlet.model.names import dns_label
from devlet.model.quantity import quantity, spelled
from devlet.plugins.dra.slots import SHARES, single_name, slot_names
from devlet.plugins.dra.stock import Use

NUMA_NODE = "resource.kubernetes.io/numaNode"

Entries = dict[str, Object | None]
"""By name, with None for one that is withdrawn for now."""


def can_be_single(device: Device) -> bool:
    has_room = len(device.attributes) + len(device.capacity) < ATTRIBUTES_LIMIT
    return device.shares > 1 and has_room and SHARES not in {*device.capacity, *device.attributes}


def _attribute(value: str | int | bool | Version) -> Object:
    if isinstance(value, Version):
        return {"version": value.text}
    return {"bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "string": value}


def attributes(device: Device, *, with_numa: bool = True) -> Object:
    id = device.id if len(device.id.encode()) <= VALUE_BYTES_LIMIT else dns_label(device.id)
    numa = {NUMA_NODE: device.numa_node} if with_numa and device.numa_node is not None else {}
    values = {**numa, **device.attributes, "resource": device.resource, "id": id}
    return {name: _attribute(value) for name, value in values.items()}


def _facts(device: Device, capacity: Object, taints: Sequence[Object]) -> Object:
    facts = {
        "attributes": attributes(device, with_numa=len(device.attributes) + len(capacity) < ATTRIBUTES_LIMIT),
        "capacity": capacity,
        "taints": list(taints),
    }
    return {name: value for name, value in facts.items() if value}


# Thousands of devices have the same few capacities, and exact arithmetic is slow.
@functools.lru_cache(maxsize=256)
def _capacity_of_slot(whole: tuple[tuple[str, str | int], ...], shares: int) -> Object:
    """A claim selects by what a slot shows, and is granted an even share. So a slot shows no more than that."""
    if shares == 1:
        return {name: {"value": str(amount)} for name, amount in whole}
    even = even_share(Device("", "", capacity=dict(whole), shares=shares))
    return {name: {"value": spelled(amount)} for name, amount in even.items()}


def as_slots(device: Device, use: Use, taints: Sequence[Object]) -> Entries:
    names = slot_names(device)
    withdrawn = set([name for name in reversed(names) if name not in use.claimed][: use.unseen]) if use.unseen else ()
    facts = _facts(device, _capacity_of_slot(tuple(device.capacity.items()), device.shares), taints)
    return {name: None if name in withdrawn else {"name": name, **facts} for name in names}


@functools.lru_cache(maxsize=256)
def _capacity_left(
    whole: tuple[tuple[str, str | int], ...], shares: int, unseen: int, taken: tuple[tuple[str, Fraction], ...]
) -> Object | None:
    """A claim that names no amount gets an even share; left to itself, the scheduler would give it all."""
    left = {key: quantity(amount) - dict(taken).get(key, 0) for key, amount in whole}
    even = even_share(Device("", "", capacity=dict(whole), shares=shares))
    if unseen >= shares or any(left[key] < even[key] for key in left):
        return None
    capacity: Object = {
        key: {"value": spelled(left[key]), "requestPolicy": {"default": spelled(even[key]), "validRange": {"min": "0"}}}
        for key in left
    }
    one_each = {"default": "1", "validValues": ["1"]}
    return {**capacity, SHARES: {"value": str(shares - unseen), "requestPolicy": one_each}}


def as_single(device: Device, use: Use, taints: Sequence[Object]) -> Entries:
    name, taken = single_name(device), tuple(use.unseen_capacity.items())
    capacity = _capacity_left(tuple(device.capacity.items()), device.shares, use.unseen, taken)
    return {name: capacity and {"name": name, "allowMultipleAllocations": True, **_facts(device, capacity, taints)}}
