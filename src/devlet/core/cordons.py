"""A cordon: an operator's order to give one device to nobody new, as `kubectl cordon` does for a node.

A cordon is not a fault. The device's holders keep it, can start containers with it, and are not evicted. The ledger
stores each cordon until `devlet uncordon`, whether or not the device is still there. `Admission` enforces it, and
`HardwareOwnership` extends it to the other devices on the node that are the same hardware.
"""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from devlet.core.snapshot import Snapshot
from devlet.model.device import is_exclusive

# The reason is repeated in events, in refusals of pods and in a metric's label.
REASON_LIMIT = 200


class Cordon(msgspec.Struct, frozen=True, kw_only=True):
    """Agents of other releases read this, so a new field needs a default."""

    reason: str = ""
    since: str = ""
    """When the device was cordoned, in the form of RFC 3339."""
    draining: bool = False
    """True if the operator is about to evict the holders. That changes only what `OfferPlanner` tells the kubelet."""
    resource: str = ""
    occupies: tuple[str, ...] = ()
    """The names of the device's hardware. They stand in for the device while `discover` does not find it."""
    own_hardware: tuple[str, ...] = ()
    """Those of the names that no other device may use at all. Shared devices can go on using the rest."""


class CordonedAs(NamedTuple):
    """A cordon that applies to a device, with the device that the operator named."""

    driver: str | None
    """None for this driver."""
    device: str
    cordon: Cordon


def with_hardware(cordon: Cordon, id: str, snapshot: Snapshot) -> Cordon:
    """`cordon`, with the resource and hardware that its device has now. A faulty device may not know its hardware."""
    device = snapshot.find(id)
    if device is None or (device.fault and not device.occupies):
        return msgspec.structs.replace(cordon, resource=device.resource) if device else cordon

    # The shared devices of one resource often have a control node in common, such as /dev/kfd. A cordon on one of them
    # must not reach all the others through that.
    def is_own(name: str) -> bool:
        others = snapshot.hardware.overlapping([name])
        return is_exclusive(device) or not any(each.id != id and each.resource == device.resource for each in others)

    names = tuple(device.occupies or ())
    own = tuple(filter(is_own, names))
    return msgspec.structs.replace(cordon, resource=device.resource, occupies=names, own_hardware=own)


def describe(id: str, cordons: Iterable[CordonedAs]) -> str:
    """Why the device `id` goes to nobody new, in words for a message."""

    def one(each: CordonedAs) -> str:
        through = f" of {each.driver}" if each.driver else ""
        is_direct = each.device == id and not each.driver
        what = "it is cordoned" if is_direct else f"its hardware is cordoned, as device {each.device}{through}"
        return f"{what}: {each.cordon.reason}" if each.cordon.reason else what

    return "; ".join(map(one, cordons))
