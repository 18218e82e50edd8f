"""The soak's devlet driver. Its devices are lock files in a host folder.

Its prepare and release hooks lock the device's file and append to a journal, as the soak's containers do. A hook that
runs while a container still has the device therefore finds the file locked, and writes a "clash" line.
"""

import contextlib
import fcntl
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import devlet

HOOK_SECONDS = 0.05
"""How long each hook takes for a device. It is long enough that some kills land in the middle of a hook."""
SLOW_RELEASE_FILE = "slow-release"
"""No release ends while this file is in the folder."""
FAILING_PREPARE_FILE = "failing-prepare"
"""The prepare of the device that this file names fails. If the file is empty, it is given the next device's name."""


@dataclass(frozen=True)
class Settings:
    folder: str
    """The host folder of the lock files and the journal. Entries that have the same one offer the same devices."""
    count: int = 8
    hook_seconds: float = HOOK_SECONDS


def note(folder: Path, what: str, who: str, device: str) -> None:
    """Append a line to the journal. Its time is that of /proc/uptime, the finest clock that a pod's shell can read."""
    with (folder / "journal").open("a") as journal:
        journal.write(f"{time.clock_gettime(time.CLOCK_BOOTTIME):.2f} {what} {who} {device}\n")


@contextlib.contextmanager
def locked(folder: Path, who: str, device: str) -> Iterator[None]:
    with (folder / f"{device}.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note(folder, "clash", who, device)
        yield


def _fail_if_told(folder: Path, device: str) -> None:
    with contextlib.suppress(FileNotFoundError), (folder / FAILING_PREPARE_FILE).open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not (failing := file.read()):
            file.write(failing := device)
        if failing == device:
            raise devlet.Rejected(f"{device} is made to fail")


def work(folder: Path, hook: str, allocation: str, devices: Iterable[str], seconds: float = HOOK_SECONDS) -> None:
    """What "prepare" and "release" do, in every type of entry."""
    for device in devices:
        with locked(folder, allocation, device):
            note(folder, hook, allocation, device)
            time.sleep(seconds)
            if hook == "prepare":
                _fail_if_told(folder, device)
            while hook == "release" and (folder / SLOW_RELEASE_FILE).exists():
                time.sleep(seconds)
            note(folder, f"{hook}d", allocation, device)


class Locks(devlet.Driver[None]):
    settings: Settings

    def discover(self) -> Iterator[devlet.Device]:
        for id in (f"lock-{index}" for index in range(self.settings.count)):
            node = devlet.DeviceNode("/dev/null", f"/dev/locks/{id}")
            hardware = f"{self.settings.folder}/{id}.lock"
            yield devlet.Device(id=id, resource="lock", edits=devlet.Edits(device_nodes=[node]), occupies=[hardware])

    def prepare(self, allocation: devlet.Allocation[None]) -> None:
        self._work("prepare", allocation)

    def release(self, allocation: devlet.Allocation[None]) -> None:
        self._work("release", allocation)

    def _work(self, hook: str, allocation: devlet.Allocation[None]) -> None:
        devices = [device.id for device in allocation.devices]
        work(self.host.path(self.settings.folder), hook, allocation.id, devices, self.settings.hook_seconds)
