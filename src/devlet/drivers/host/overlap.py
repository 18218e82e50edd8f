"""Merges the devices that pods hold with those that the config matches now.

Where two devices are the same hardware, the inventory offers the first. So held devices come first here, and then the
config's own order. This module adds only what is particular to the `host` driver: a held device stays as it was given
out, and one piece of hardware has its `shares` once in a resource, however many rules match it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import devlet
from devlet.drivers.host.held import Held
from devlet.drivers.host.offer import Offer
from devlet.model.device import HardwareIndex, is_exclusive


def _as_held(held: Held, offers: HardwareIndex[Offer]) -> devlet.Device | None:
    """A shared device takes new holders too, so unlike an exclusive one it must follow the config where it can."""
    device = held.device
    if held.gone:
        return None
    if device.shares == 1 or held.hidden or device.slot_ids:
        return device
    matches = [offer.device for offer in offers.overlapping(held.keys)]
    same = (match for match in matches if match.resource == device.resource and match.shares > 1)
    return next((replace(match, id=device.id) for match in same), device if matches else None)


def _waits_for(held: Held, device: devlet.Device) -> bool:
    """Whether `device`, which has the hardware of `held`, cannot be offered until that is released."""
    if is_exclusive(device) or is_exclusive(held.device) or held.device.resource == device.resource:
        return True
    # One name has left the config and the other is new to it: a rename, which must not double the shares.
    return device.resource not in held.origin.neighbours and held.device.resource not in device.data["neighbours"]


def settle(held: Sequence[Held], offers: Sequence[Offer]) -> Iterator[Offer | devlet.Skipped]:
    matched, in_use, shared = HardwareIndex[Offer](), HardwareIndex[Held](), HardwareIndex[devlet.Device]()
    for offer in offers:
        matched.add(offer.keys, offer)
    for each in held:
        in_use.add(each.keys, each)
        if device := _as_held(each, matched):
            yield Offer(device, each.keys)
    held_ids = {each.device.id for each in held}
    for offer in offers:
        device = offer.device
        if holder := next((each for each in in_use.overlapping(offer.keys) if _waits_for(each, device)), None):
            if holder.device.resource != device.resource:
                reason = f"{device.id} is not offered while it is held as resource {holder.device.resource}"
                yield devlet.Skipped(device.resource, reason)
        elif all(other.resource != device.resource for other in shared.overlapping(offer.keys)):
            if device.shares > 1:
                shared.add(offer.keys, device)
            id = device.id
            # A holder keeps its ID even when its hardware has left, and this device has taken its port.
            while id in held_ids:
                id += "+"
            yield replace(offer, device=replace(device, id=id))
