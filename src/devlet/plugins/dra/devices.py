"""What DRA calls a device's shares.

A shared device has one of two forms in slices: a device for each share, or a single one that claims take amounts of.
The ledger keeps a share of the first by its name, and one of the second as `<name>:<share ID>`.
"""

from devlet.model.device import Device, share_ids
from devlet.model.names import dns_label

# The capacity that counts the holders of a single device.
SHARES = "shares"
# The kubelet's checkpoint, which an adopted claim is known from, has no share IDs.
UNKNOWN_SHARE = "unknown"


def slot_names(device: Device) -> list[str]:
    """One for each holder that it can have."""
    return [dns_label(share) for share in share_ids(device)]


def single_name(device: Device) -> str:
    return dns_label(device.id)


def slot_key(name: str, share_id: str | None) -> str:
    return f"{name}:{share_id}" if share_id else name


def name_in(slot: str) -> str:
    return slot.partition(":")[0]


def share_in(slot: str) -> str | None:
    return slot.partition(":")[2] or None
