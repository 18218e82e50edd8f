"""Remembers which disks each device led to when it last passed the safety checks on disks.

The kernel reuses names such as /dev/sdb. A pod that holds a device may well have mounted its own disk, so that disk
must not be checked for use again. But another disk that has taken the name must be. This history tells the two apart,
and a file in the driver's folder keeps it for the next agent. A missing or damaged file counts as an empty history.
"""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec

from devlet.hardware.disks import Disk
from devlet.platform import files

log = logging.getLogger(__name__)


class CheckedDisks(msgspec.Struct):
    drives: list[str] = []
    """The `Disk.drive` of each of the device's disks."""
    serials: list[str] = []
    """The disk's serial numbers. Empty if the device leads to several disks."""


class DiskHistory(msgspec.Struct):
    boot: str = ""
    has_shell: bool | None = None
    """Whether the host has a shell to run the check at container start. None until the host's /proc has been read."""
    devices: dict[str, CheckedDisks] = {}

    def remember(self, id: str, disks: Sequence[Disk], serials: list[str]) -> None:
        self.devices[id] = CheckedDisks([disk.drive for disk in disks], serials)

    def keep_only(self, ids: Collection[str]) -> None:
        self.devices = {id: checked for id, checked in self.devices.items() if id in ids}


def load(file: Path | None, boot: str) -> DiskHistory:
    try:
        history = msgspec.json.decode(file.read_bytes(), type=DiskHistory) if file else DiskHistory()
    except (OSError, msgspec.DecodeError):
        history = DiskHistory()
    if history.boot == boot:
        return history
    # After a reboot the kernel numbers its disks afresh, and no pod has one open. Only the serials still hold.
    return DiskHistory(boot, devices={id: CheckedDisks([], checked.serials) for id, checked in history.devices.items()})


def save(file: Path | None, history: DiskHistory) -> None:
    try:
        if file and history.devices:
            files.ensure_content(file, msgspec.json.encode(history, order="sorted"))
        elif file:
            file.unlink(missing_ok=True)
    except (OSError, UnicodeError) as error:
        log.warning("cannot write %s: %s", file, error)
