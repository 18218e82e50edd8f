"""Which disks each device led to when it last passed the checks in `disk_guard.py`.

That is how the agent tells a holder's own disk, which the holder may be using, from one that has taken its name since.
A file keeps it for the next agent.
"""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec

from devlet.hardware.disks import Disk
from devlet.platform import files

log = logging.getLogger(__name__)


class Passed(msgspec.Struct):
    drives: list[str] = []
    """The `Disk.drive` of each of the device's disks."""
    serials: list[str] = []
    """Empty unless the device is one disk."""


class History(msgspec.Struct):
    boot: str = ""
    has_shell: bool | None = None
    """Whether the host has a shell for the hook in CDI files. None until its /proc has been read."""
    devices: dict[str, Passed] = {}

    def note(self, id: str, disks: Sequence[Disk], serials: list[str]) -> None:
        self.devices[id] = Passed([disk.drive for disk in disks], serials)

    def keep_only(self, ids: Collection[str]) -> None:
        self.devices = {id: passed for id, passed in self.devices.items() if id in ids}


def load(file: Path | None, boot: str) -> History:
    try:
        history = msgspec.json.decode(file.read_bytes(), type=History) if file else History()
    except (OSError, msgspec.DecodeError):
        history = History()
    if history.boot == boot:
        return history
    # After a reboot the kernel counts its disks anew, and no pod has one open. Only the serials still mean something.
    return History(boot, devices={id: Passed([], passed.serials) for id, passed in history.devices.items()})


def save(file: Path | None, history: History) -> None:
    try:
        if file and history.devices:
            files.ensure_content(file, msgspec.json.encode(history, order="sorted"))
        elif file:
            file.unlink(missing_ok=True)
    except (OSError, UnicodeError) as error:
        log.warning("cannot write %s: %s", file, error)
