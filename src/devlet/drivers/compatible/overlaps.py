"""Finds the hardware that an imported config offers more than once.

The original programs allow that, and count the holders of each offer apart. So devlet does the same, and warns.
"""

from collections.abc import Iterable, Iterator

import devlet
from devlet.hardware.names import names_at
from devlet.model.device import HardwareIndex

_OFFERS_NAMED = 5


def overlap_warnings(host: devlet.Host, offers: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Each of `offers` is a resource and one of its host paths."""
    names = {offer: names_at(host, offer[1]) for offer in offers}
    index = HardwareIndex[tuple[str, str]]()
    for offer, own in names.items():
        index.add(own, offer)
    for target, own in {min(own): own for own in names.values() if own}.items():  # A path sorts before other names.
        # A folder overlaps each node in it. That is reported once, for the node.
        ways = {offer for offer in index.overlapping(own) if not min(names[offer]).startswith(f"{target}/")}
        if len(ways) > 1:
            listed = ", ".join(f"{resource} (as {path})" for resource, path in sorted(ways)[:_OFFERS_NAMED])
            fix = "for one holder at a time, see 'devlet convert'"
            yield f"{target} is offered {len(ways)} times, so several pods can hold it at once: {listed}; {fix}"
