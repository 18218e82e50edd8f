"""The files through which the drivers on a node tell each other which hardware their pods hold.

Each driver records its holders in a database of its own, its ledger. It may run in another agent, or not run at all.
So each driver also keeps a summary of its holders in one folder that all agents on the node share. A grant reads the
others' summaries and writes its own under one file lock. A summary outlasts its driver, so a driver that has left the
config still protects its pods' hardware.

The ledger remains the source of truth. The summary is rewritten from it at each start, and so is not synced to disk.
"""

import contextlib
import fcntl
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from devlet.core.cordons import Cordon
from devlet.core.database import LedgerError
from devlet.platform import files

log = logging.getLogger(__name__)

_SUFFIX = ".json"


class Hold(msgspec.Struct, frozen=True, kw_only=True):
    """One holder of one device. Agents of other releases read this, so a new field needs a default."""

    device: str
    occupies: tuple[str, ...]
    """The names of the device's hardware, such as "pci/0000:03:00.0"."""
    exclusive: bool
    holder: str
    pod_uids: tuple[str, ...] = ()
    needs_release: bool = False
    """True if the driver has a `release` hook, so that the hardware is not clean when its pod has merely stopped."""
    waiting: bool = False
    """True for a claim that the scheduler has bound to the device, and that does not have it yet."""
    active: bool = True
    """False for a holder from before a reboot that has not been given its device again."""
    cordon: Cordon | None = None
    """Set if this stands for a cordon and not for a holder. Such a hold is never `active`, so it stops no holder."""


class HoldSummaries:
    """One driver's view of the shared folder. While it is open, other agents can see that the driver runs."""

    def __init__(self, folder: Path, driver: str) -> None:
        self.folder = folder
        self.driver = driver
        self.others: Mapping[str, tuple[Hold, ...]] = {}
        """The holds of each other driver, as of the last `read`."""
        self._written: Sequence[Hold] | None = None
        self._contents: dict[str, bytes] = {}
        try:
            with contextlib.ExitStack() as stack:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                self._folder_lock = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, self._folder_lock)
                with self.locked():
                    own = self._summary(driver)
                    self.ran_before = own.exists()
                    """True if an earlier agent had a ledger for this driver, unless that was empty at its exit."""
                    self.inherited = self._decode(driver, own.read_bytes()) if self.ran_before else ()
                    """This driver's summary as the previous agent left it."""
                    running = os.open(self._running_file(driver), os.O_RDONLY | os.O_CREAT, 0o600)
                    stack.callback(os.close, running)
                    fcntl.flock(running, fcntl.LOCK_SH)
                self._descriptors = stack.pop_all()
        except OSError as error:
            raise LedgerError(f"cannot use {folder}: {error.strerror}; apply devlet's manifests again") from None

    def _summary(self, driver: str) -> Path:
        return self.folder / f"{driver}{_SUFFIX}"

    def _running_file(self, driver: str) -> Path:
        return self.folder / f"{driver}.lock"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock out every other driver on the node. Never await inside, as their event loops block on this lock."""
        fcntl.flock(self._folder_lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._folder_lock, fcntl.LOCK_UN)

    def read(self) -> bool:
        """Bring `others` up to date. Returns whether it has changed."""
        contents = {}
        for name in files.names_in(self.folder):
            if name.endswith(_SUFFIX) and (driver := name.removesuffix(_SUFFIX)) != self.driver:
                with contextlib.suppress(FileNotFoundError):
                    contents[driver] = self._summary(driver).read_bytes()
        if contents == self._contents:
            return False
        before, self._contents = self.others, contents
        self.others = {driver: holds for driver in contents if (holds := self._decode(driver, contents[driver]))}
        return self.others != before

    def _decode(self, driver: str, content: bytes) -> tuple[Hold, ...]:
        try:
            return msgspec.json.decode(content, type=tuple[Hold, ...])
        except msgspec.MsgspecError as error:  # A power cut can leave the file empty, but ends every pod too.
            log.warning("%s is damaged, and is ignored until its driver starts: %s", self._summary(driver), error)
            return ()

    def write(self, holds: Sequence[Hold]) -> None:
        if holds != self._written:
            self._store(self.driver, holds)
            self._written = holds

    def _store(self, driver: str, holds: Sequence[Hold]) -> None:
        try:
            files.ensure_content(self._summary(driver), msgspec.json.encode(holds))
        except OSError as error:
            path = self._summary(driver)
            raise LedgerError(f"cannot write {path}: {error.strerror}; check that disk's space and health") from None

    def _is_running(self, driver: str) -> bool:
        """True if any agent on the node runs that other driver now. The caller must be inside `locked`."""
        try:
            with self._running_file(driver).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def stopped_drivers(self) -> list[str]:
        """The other drivers that have holders, and that no agent runs."""
        with self.locked() if self.others else contextlib.nullcontext():
            return [driver for driver in self.others if not self._is_running(driver)]

    def forget(self, driver: str, is_over: Callable[[Hold], bool]) -> None:
        """Remove holds from the summary of a driver that does not run. If it starts, it lists them again."""
        with self.locked():
            self.read()
            if driver in self.others and not self._is_running(driver):
                self._store(driver, [hold for hold in self.others[driver] if not is_over(hold)])
                self.read()

    def close(self, *, leave_summary: bool = True) -> None:
        """The summary also shows that a ledger existed. Without it, a deleted ledger is not treated as a loss."""
        if not leave_summary:
            with self.locked(), contextlib.suppress(OSError):
                self._summary(self.driver).unlink(missing_ok=True)
                self._running_file(self.driver).unlink(missing_ok=True)
        self._descriptors.close()
