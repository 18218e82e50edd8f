"""Which offer gets hardware that several match: a holder first, then the first in the config."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import devlet
from devlet.drivers.host.held import Held
from devlet.drivers.host.offer import Offer


@dataclass
class Outcome:
    devices: list[devlet.Device] = field(default_factory=list)
    skipped: list[devlet.Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    provisional: bool = False
    """Whether it may be another once a holder has left."""


def _above(key: str) -> Iterator[str]:
    while key := key.rpartition("/")[0]:
        yield key


class _Index:
    """Finds overlaps without comparing every pair."""

    def __init__(self) -> None:
        self._at: dict[str, list[Offer | Held]] = defaultdict(list)
        self._below: dict[str, list[Offer | Held]] = defaultdict(list)

    def add(self, item: Offer | Held) -> None:
        for key in item.keys:
            self._at[key].append(item)
        for place in {above for key in item.keys for above in _above(key)}:
            self._below[place].append(item)

    def overlapping(self, keys: Iterable[str]) -> Iterator[Offer | Held]:
        for key in sorted(keys):
            yield from self._below.get(key, ())
            for place in (key, *_above(key)):
                yield from self._at.get(place, ())


def _as_held(held: Held, offers: _Index) -> devlet.Device | None:
    """A shared device takes new holders too, so unlike an exclusive one it must follow the config where it can."""
    device = held.device
    if held.gone:
        return None
    if device.shares == 1 or held.hidden or device.slot_ids:
        return device
    matches = [offer.device for offer in offers.overlapping(held.keys)]
    same = (match for match in matches if match.resource == device.resource and match.shares > 1)
    return next((replace(match, id=device.id) for match in same), device if matches else None)


def _excludes(other: Offer | Held, device: devlet.Device) -> bool:
    if device.shares == 1 or other.device.shares == 1 or other.device.resource == device.resource:
        return True
    # One name has left the config and the other is new to it: a rename, which must not double the shares.
    is_new = isinstance(other, Held) and device.resource not in other.origin.neighbours
    return is_new and other.device.resource not in device.data["neighbours"]


def settle(held: Sequence[Held], offers: Sequence[Offer]) -> Outcome:
    matched, taken = _Index(), _Index()
    for offer in offers:
        matched.add(offer)
    for each in held:
        taken.add(each)
    outcome = Outcome([device for each in held if (device := _as_held(each, matched))])
    ids = {each.device.id for each in held}
    configured = {(offer.device.id, offer.device.resource, offer.device.shares) for offer in offers}
    outcome.provisional = any((kept.id, kept.resource, kept.shares) not in configured for kept in outcome.devices)
    for offer in offers:
        device = offer.device
        other = next((other for other in taken.overlapping(offer.keys) if _excludes(other, device)), None)
        outcome.provisional |= isinstance(other, Held) and other.device.resource != device.resource
        if other is None:
            id = device.id
            # A holder keeps its ID even when its hardware has left, and this has taken its port.
            while id in ids:
                id += "+"
            ids.add(id)
            taken.add(offer)
            outcome.devices.append(replace(device, id=id))
        elif all(rival.device.resource != other.device.resource for rival in matched.overlapping(offer.keys)):
            reason = f"{device.id} will be offered once it is no longer held as resource {other.device.resource}"
            outcome.skipped.append(devlet.Skipped(device.resource, reason))
        elif other.device.resource != device.resource:
            reason = f"{device.id} is not offered, as resource {other.device.resource} has the same hardware"
            outcome.skipped.append(devlet.Skipped(device.resource, reason))
            outcome.warnings.append(f"resource {device.resource}: {reason}; narrow one of them, or give both 'shares'")
        elif other.device.id != device.id and isinstance(other, Offer):
            reason = f"{device.id} is not offered, as {other.device.id} has one of its nodes"
            outcome.skipped.append(devlet.Skipped(device.resource, reason))
    return outcome
