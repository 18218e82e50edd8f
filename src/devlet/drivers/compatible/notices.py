"""Warnings from `discover`, which runs far more often than anything changes."""

import logging
from collections.abc import Iterable

log = logging.getLogger(__name__)

_LIMIT = 20


class Notices:
    def __init__(self) -> None:
        self._standing: set[str] = set()

    def update(self, warnings: Iterable[str]) -> None:
        """Log those that did not hold last time."""
        now = set(warnings)
        new = sorted(now - self._standing)
        self._standing = now
        for warning in new[:_LIMIT]:
            log.warning("%s", warning)
        if len(new) > _LIMIT:
            log.warning("%d more warnings like these are left out", len(new) - _LIMIT)
