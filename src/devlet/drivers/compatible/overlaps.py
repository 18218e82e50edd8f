"""Warns when another plugin's config offers the same hardware more than once.

The original plugins allow that, and count the pods of each offer separately, so several pods can hold one device.
devlet keeps that behaviour for their configs, and only logs a warning.
"""

import logging
from collections.abc import Iterable, Iterator

import devlet
from devlet.hardware.names import names_at
from devlet.model.device import HardwareIndex

log = logging.getLogger(__name__)

_OFFERS_NAMED = 5
_WARNINGS_LOGGED = 20


class WarningLog:
    """Logs a warning only when it first appears, because `discover` runs far more often than anything changes."""

    def __init__(self) -> None:
        self._previous: set[str] = set()

    def update(self, warnings: Iterable[str]) -> None:
        current = set(warnings)
        new, self._previous = sorted(current - self._previous), current
        for warning in new[:_WARNINGS_LOGGED]:
            log.warning("%s", warning)
        if len(new) > _WARNINGS_LOGGED:
            log.warning("%d more warnings like these are left out", len(new) - _WARNINGS_LOGGED)


def overlap_warnings(host: devlet.Host, offers: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Yield a warning for each piece of hardware that several `offers` reach. An offer is a resource and a path."""
    names = {offer: names_at(host, offer[1]) for offer in offers}
    index = HardwareIndex[tuple[str, str]]()
    for offer, own in names.items():
        index.add(own, offer)
    # Hardware has several names, such as its path and its device number. The path sorts first, and the warning uses it.
    for target, own in {min(own): own for own in names.values() if own}.items():
        # A folder overlaps each node in it. That is reported once, for the node.
        ways = {offer for offer in index.overlapping(own) if not min(names[offer]).startswith(f"{target}/")}
        if len(ways) > 1:
            listed = ", ".join(f"{resource} (as {path})" for resource, path in sorted(ways)[:_OFFERS_NAMED])
            fix = "for one holder at a time, see 'devlet convert'"
            yield f"{target} is offered {len(ways)} times, so several pods can hold it at once: {listed}; {fix}"
