"""The names and attributes that a device has in DRA.

A device with `shares` can have that many holders at once. ResourceSlices show it in one of two forms: a separate DRA
device for each share, or a single DRA device with `allowMultipleAllocations`, of which claims take amounts.

The ledger, which is the agent's record of who holds what, calls each held share a slot. In the first form a slot's key
is the DRA device's name. In the second it is `<name>:<share ID>`, with the share ID that the scheduler chose. These
keys are stored, so their spelling must not change.
"""

from devlet.kube.api import Object
from devlet.model.checks import VALUE_BYTES_LIMIT
from devlet.model.device import NUMA_NODE, Device, Version, share_ids
from devlet.model.names import dns_label

# In the single form, the capacity that counts the device's holders.
SHARES_CAPACITY = "shares"
# Stands for the share ID of a claim that was adopted from the kubelet's checkpoint, which stores no share IDs.
UNKNOWN_SHARE = "unknown"
# The binding condition and the binding failure condition. Allocated claims have copies, so these must not change.
PREPARED, PREPARE_FAILED = "Prepared", "PrepareFailed"


def slot_names(device: Device) -> list[str]:
    """The device's names in the form that has one DRA device for each share."""
    return [dns_label(share) for share in share_ids(device, device.dra_name)]


def single_name(device: Device) -> str:
    """The device's name in the form that has one DRA device for all shares."""
    return dns_label(device.dra_name or device.id)


def all_names(device: Device) -> list[str]:
    return [single_name(device), *slot_names(device)]


def slot_key(name: str, share_id: str | None) -> str:
    return f"{name}:{share_id}" if share_id else name


def device_name_of(slot: str) -> str:
    return slot.partition(":")[0]


def share_id_of(slot: str) -> str | None:
    return slot.partition(":")[2] or None


def _typed_value(value: str | int | bool | Version) -> Object:
    if isinstance(value, Version):
        return {"version": value.text}
    return {"bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "string": value}


def attributes(device: Device, *, with_numa: bool = True) -> Object:
    """The driver's attributes in the API's form, with the `resource`, `id` and NUMA node that devlet adds."""
    id = device.id if len(device.id.encode()) <= VALUE_BYTES_LIMIT else dns_label(device.id)
    numa = {NUMA_NODE: device.numa_node} if with_numa and device.numa_node is not None else {}
    values = {**numa, **device.attributes, "resource": device.resource, "id": id}
    return {name: _typed_value(value) for name, value in values.items()}
