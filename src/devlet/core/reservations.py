"""The file that carries the reservations of waiting claims over to the next agent.

A claim whose device is held gets a reservation, so that no Device Plugin pod takes the device before the kubelet tries
the claim again. That try can be 90 s away, and a new agent hears of the claim no sooner.

No hook has run for a reservation, and losing one only costs the claim its turn. So the file is apart from the ledger,
is not synced to disk, and never fails a request. It has one stored `Record` on each line.
"""

import logging
from collections.abc import Collection
from pathlib import Path

from devlet.core.record import Record, decode, encode
from devlet.platform import files

log = logging.getLogger(__name__)


class ReservationFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "reservations.jsonl"

    def read(self) -> list[Record]:
        try:
            return [decode(line) for line in self._path.read_bytes().splitlines()]
        except FileNotFoundError:
            return []
        except (OSError, ValueError) as error:
            log.warning("cannot read %s, so waiting claims may lose their turn: %s", self._path, error)
            return []

    def write(self, records: Collection[Record]) -> None:
        try:
            if records:
                files.ensure_content(self._path, b"\n".join(map(encode, records)))
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            log.warning("cannot write %s, so waiting claims may lose their turn at a restart: %s", self._path, error)
