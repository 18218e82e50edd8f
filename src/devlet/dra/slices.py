"""Which ResourceSlices there should be, and the fewest writes that get there."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from devlet.kube.access import Object
from devlet.kube.resource import quantity
from devlet.model.checks import VALUE_BYTES_LIMIT
from devlet.model.device import Device, Version, share_ids
from devlet.model.names import digest, dns_label

# The API allows 128, but only 64 once a device has a taint.
DEVICES_PER_SLICE = 64


def slot_names(device: Device) -> list[str]:
    """Its names in slices: one for each holder that it can have."""
    return [dns_label(share) for share in share_ids(device)]


def _attribute(value: str | int | bool | Version) -> Object:
    if isinstance(value, Version):
        return {"version": value.text}
    return {"bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "string": value}


def _facts(device: Device) -> Object:
    id = device.id if len(device.id.encode()) <= VALUE_BYTES_LIMIT else dns_label(device.id)
    attributes = {**device.attributes, "resource": device.resource, "id": id}
    facts: Object = {"attributes": {name: _attribute(value) for name, value in attributes.items()}}
    if device.capacity:
        facts["capacity"] = {name: {"value": str(amount)} for name, amount in device.capacity.items()}
    return facts


def entries(
    devices: Iterable[Device], held: Collection[str], withheld: Mapping[str, int], unusable: Collection[str]
) -> dict[str, Object | None]:
    """Every slot by name, with None for one that is withdrawn for now.

    `held` names the slots that claims have. Those stay, so that a share that DP has is taken from the free ones.
    """
    wanted: dict[str, Object | None] = {}
    for device in devices:
        names = slot_names(device)
        if device.fault or device.id in unusable:
            withdrawn = set(names)
        else:
            withdrawn = set([name for name in reversed(names) if name not in held][: withheld.get(device.id, 0)])
        facts = _facts(device)
        wanted.update({name: None if name in withdrawn else {"name": name, **facts} for name in names})
    return wanted


@dataclass(frozen=True)
class Pool:
    driver: str
    node: str
    node_uid: str | None

    def slice_name(self, index: int) -> str:
        """Fixed names make a second create fail, and sort in the order in which the scheduler takes devices."""
        readable = f"{index:04}-{self.node}-{self.driver}"[:240].rstrip("-.")
        return f"{readable}-{digest(f'{self.node} {self.driver}', 6)}"

    def slice(self, index: int, devices: list[Object], generation: int, count: int) -> Object:
        metadata: Object = {"name": self.slice_name(index)}
        if self.node_uid:
            owner = {"apiVersion": "v1", "kind": "Node", "name": self.node, "uid": self.node_uid, "controller": True}
            metadata["ownerReferences"] = [owner]
        pool = {"name": self.node, "generation": generation, "resourceSliceCount": count}
        spec = {"driver": self.driver, "nodeName": self.node, "pool": pool, "devices": devices}
        return {"metadata": metadata, "spec": spec}


@dataclass(frozen=True)
class Plan:
    delete: list[Object]
    write: list[Object]


def _comparable(device: Object) -> Object:
    if not device.get("capacity"):
        return device
    return {**device, "capacity": {name: quantity(amount["value"]) for name, amount in device["capacity"].items()}}


def _same_devices(old: Sequence[Object], new: Sequence[Object]) -> bool:
    return old == new or list(map(_comparable, old)) == list(map(_comparable, new))


def _arrange(wanted: Mapping[str, Object | None], before: Sequence[Sequence[str]]) -> list[list[str]]:
    """A device stays in its slice, so that one change is one write, and no name is in two slices on the way."""
    offered = {name: None for name, entry in wanted.items() if entry is not None}
    groups = [[name for name in names if offered.pop(name, False) is None] for names in before]
    needed = max(1, -(-len(wanted) // DEVICES_PER_SLICE))
    groups += [[] for _ in range(needed - len(groups))]
    newcomers = iter(offered)
    position = {name: index for index, name in enumerate(wanted)}
    for group in groups:
        group.extend(itertools.islice(newcomers, max(0, DEVICES_PER_SLICE - len(group))))
        group.sort(key=position.__getitem__)
    while len(groups) > needed and not groups[-1]:
        groups.pop()
    return groups


def plan_slices(pool: Pool, wanted: Mapping[str, Object | None], published: Mapping[str, Object]) -> Plan:
    ours = {name: slice for name, slice in published.items() if slice["spec"]["pool"]["name"] == pool.node}
    indices = [int(name[:4]) for name in ours if name[:4].isdecimal() and name == pool.slice_name(int(name[:4]))]
    before = [ours.get(pool.slice_name(index)) for index in range(max(indices, default=-1) + 1)]
    groups = _arrange(wanted, [[d["name"] for d in old["spec"]["devices"]] if old else [] for old in before])
    kept = {index: old for index, old in enumerate(before[: len(groups)]) if old}

    # Readers count the slices of the newest generation, so only a change in their number needs a new one.
    generation = max((slice["spec"]["pool"]["generation"] for slice in ours.values()), default=0)
    current = {"name": pool.node, "generation": generation, "resourceSliceCount": len(groups)}
    if not any(old["spec"]["pool"] == current for old in kept.values()):
        generation += 1

    writes = []
    for index, names in enumerate(groups):
        new = pool.slice(index, [entry for name in names if (entry := wanted[name])], generation, len(groups))
        if old := kept.get(index):
            owned = not pool.node_uid or old["metadata"].get("ownerReferences") == new["metadata"]["ownerReferences"]
            same = old["spec"]["pool"] == new["spec"]["pool"]
            if owned and same and _same_devices(old["spec"]["devices"], new["spec"]["devices"]):
                continue
            new["metadata"] = {**old["metadata"], **new["metadata"]}
        writes.append(new)
    staying = {old["metadata"]["name"] for old in kept.values()}
    return Plan([slice for name, slice in published.items() if name not in staying], writes)
