"""The node's one record of who holds what, for both APIs.

Decisions read the copy in memory, which only the event loop adds to or removes from. The methods that write
return a future, so that hooks on threads and tasks on the loop can each wait in their own way.
"""

import json
import logging
import sqlite3
import threading
import zlib
from collections.abc import Callable, Collection, Iterable, KeysView, Sequence
from pathlib import Path
from typing import Any

import msgspec

from devlet.core.database import (
    DELETED,
    MARK_LOST,
    Database,
    LedgerError,
    PendingWrite,
    Statement,
    Writer,
    keep_copy,
    written,
)
from devlet.core.record import Record, decode, encode
from devlet.model.names import printable

log = logging.getLogger(__name__)

FILE_NAME = "ledger.db"
_EVERY_BOOT = ""

# Columns are named, and rows updated in place, so that a column which a later release adds is left alone.
_SAVE = """
    INSERT INTO allocations (id, body, crc, devices, devices_crc) VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
    SET body = excluded.body, crc = excluded.crc, devices = excluded.devices, devices_crc = excluded.devices_crc
"""
_QUARANTINE = """
    INSERT INTO quarantine (device, body, crc) VALUES (?, ?, ?) ON CONFLICT (device) DO UPDATE
    SET body = excluded.body, crc = excluded.crc
"""


def _sealed(content: bytes) -> tuple[bytes, int]:
    """The checksum is over the bytes as stored: a field that another release adds cannot look like damage."""
    return content, zlib.crc32(content)


def _unsealed(content: bytes, crc: int) -> bytes:
    if zlib.crc32(content) != crc:
        raise ValueError("its checksum is wrong")
    return content


def _save(saved: Record) -> Statement:
    # The devices stand apart too, to tell which ones a damaged body was about.
    return _SAVE, (saved.id, *_sealed(encode(saved)), *_sealed(json.dumps(list(saved.shares)).encode()))


def _forget(record_id: str) -> Statement:
    return "DELETE FROM allocations WHERE id = ?", (record_id,)


class Ledger:
    def __init__(self, folder: Path, boot: str, *, has_release_hook: bool, existed: bool = False) -> None:
        """`has_release_hook` says that the driver has a `release` hook, so that a lost record may mean a dirty device.

        `existed` says that the node shows signs of an earlier ledger.
        """
        self.boot = boot
        self.records: dict[str, Record] = {}
        self.reserved: dict[str, Record] = {}
        """The claims that wait for a device, in memory only. No Device Plugin pod may take it before them."""
        self.quarantined: dict[str, str] = {}
        self.on_report: Callable[[], None] = lambda: None
        """Called after `save_report`, on the thread of the hook that reported."""
        self.lost: str | None = None
        """Names the damaged file, until `mark_complete` is told which devices its records may have been about."""
        self.complete = False
        """Whether the holders from before this ledger, or from before its last damage, have been adopted."""
        self.unchecked: str | None = None
        """Like `lost`, until the operator ends it: a device that was absent at that start may be dirty too."""
        self._seen_since_loss: set[str] = set()
        self._doubted: set[str] = set()
        self.has_release_hook = has_release_hook
        self._by_device: dict[str, dict[str, Record]] = {}
        self._by_claim: dict[str, dict[str, Record]] = {}
        self._erasures: dict[Record, PendingWrite] = {}
        # Whoever encodes a record first must also queue it first.
        self._order = threading.RLock()
        path = folder / FILE_NAME
        try:
            self._writer = Writer(self._load(path, existed))
        except (OSError, sqlite3.Error) as error:
            raise LedgerError(f"cannot open the ledger {path}: {error}; check that disk's space and health") from None

    def _load(self, path: Path, existed: bool) -> Database:
        """Read everything, and replace damaged records by doubt about their devices."""
        database = Database(path, existed=existed)
        self.lost, self.complete = database.lost, database.complete
        if database.unchecked is not None:
            self._load_unchecked(database.unchecked)
        bad_quarantines = [row[0] for row in database.quarantine if not self._load_quarantine(*row)]
        bad_records = [row for row in database.allocations if not self._load_record(*row[:3])]
        if not bad_quarantines and not bad_records:
            return database
        database.close()
        copy = keep_copy(path)
        log.error("the ledger is damaged; it is kept as %s, and its sound records are used", copy)
        self.complete = False
        repairs: list[Statement] = [("DELETE FROM meta WHERE key = 'complete'", ())]
        repairs += [self._doubt(str(device), copy.name) for device in bad_quarantines]
        for record_id, _, _, devices, crc in bad_records:
            repairs.append(_forget(record_id))
            try:
                listed = json.loads(_unsealed(devices, crc))
                repairs += [self._doubt(device, copy.name) for device in listed if self.has_release_hook]
            except ValueError:
                self.lost = copy.name
                repairs.append((MARK_LOST, (copy.name,)))
        database = Database(path)
        try:
            database.commit(repairs, sync=True)
        except LedgerError:
            database.close()
            raise
        return database

    def _load_record(self, record_id: str, body: bytes, crc: int) -> bool:
        try:
            self.add(decode(_unsealed(body, crc)))
        except ValueError as error:
            log.error("ledger record %s is damaged: %s", record_id, error)
            return False
        return True

    def _load_quarantine(self, device: str, body: bytes, crc: int) -> bool:
        try:
            stored = json.loads(_unsealed(body, crc))
        except ValueError as error:
            log.error("the ledger's quarantine of device %s is damaged: %s", device, error)
            return False
        if stored["boot"] in (self.boot, _EVERY_BOOT):
            self._quarantine(device, stored["reason"], stored["boot"])
        return True

    def _load_unchecked(self, stored: str) -> None:
        """If this entry is damaged itself, every device is doubted again."""
        try:
            self.unchecked, seen = msgspec.json.decode(stored, type=tuple[str, set[str]])
        except msgspec.MsgspecError:
            self.unchecked, seen = FILE_NAME, set()
        self._seen_since_loss = seen

    def _doubt(self, device: str, copy: str) -> Statement:
        cause = "the ledger was deleted" if copy == DELETED else f"see {copy}"
        reason = f"its ledger record may have been lost ({cause}); check the device, then run 'devlet clear'"
        return self._quarantine(device, reason, _EVERY_BOOT)

    def _quarantine(self, device: str, reason: str, boot: str) -> Statement:
        if boot == _EVERY_BOOT:
            self._doubted.add(device)
        # Replaced and not changed, as the loop may be reading it while a hook's thread is here.
        self.quarantined = {**self.quarantined, device: printable(reason)}
        stored = {"reason": printable(reason), "boot": _EVERY_BOOT if device in self._doubted else boot}
        return _QUARANTINE, (device, *_sealed(json.dumps(stored).encode()))

    def is_in_doubt(self, device: str) -> bool:
        """Whether it may have a holder whose record was lost."""
        return self.lost is not None or device in self._doubted

    def is_ready(self, record: Record) -> bool:
        """True if `prepare` has finished for the record in this boot, and no release has begun."""
        return record.prepared_boot == self.boot and record.edits is not None and not record.releasing

    def holders(self, device: str) -> Sequence[Record]:
        return tuple(self._by_device.get(device, {}).values())

    def held_devices(self) -> KeysView[str]:
        return self._by_device.keys()

    def of_claim(self, uid: str) -> list[Record]:
        return list(self._by_claim.get(uid, {}).values())

    def add(self, new: Record) -> None:
        """In memory alone: from here on no other allocation can take these shares."""
        self.records[new.id] = new
        if new.dra.claim:
            self._by_claim.setdefault(new.dra.claim.uid, {})[new.id] = new
        for device in new.shares:
            self._by_device.setdefault(device, {})[new.id] = new

    def drop(self, old: Record) -> None:
        """In memory alone."""
        with self._order:
            del self.records[old.id]
            self._erasures.pop(old, None)
        if old.dra.claim:
            del self._by_claim[old.dra.claim.uid][old.id]
            if not self._by_claim[old.dra.claim.uid]:
                del self._by_claim[old.dra.claim.uid]
        for device in old.shares:
            del self._by_device[device][old.id]
            if not self._by_device[device]:
                del self._by_device[device]

    def is_recorded(self, kept: Record) -> bool:
        """False from the moment that its erasure is queued: a write behind that would bring it back."""
        erasure = self._erasures.get(kept)
        return self.records.get(kept.id) is kept and (not erasure or (erasure.done() and bool(erasure.exception())))

    def save(self, *changed: Record, sync: bool = True) -> PendingWrite:
        with self._order:
            for each in changed:
                if not self.is_recorded(each):
                    raise LedgerError(f"allocation {each.id} has been released")
            return self._writer.submit(list(map(_save, changed)), sync)

    async def update(self, record: Record, *others: Record, sync: bool = True, **changes: object) -> None:
        """Set fields of `record`, and save it together with `others`. If the write fails, the fields are set back."""
        before = {name: getattr(record, name) for name in changes}
        try:
            for name, value in changes.items():
                setattr(record, name, value)
            await written(self.save(record, *others, sync=sync))
        except Exception:
            for name, value in before.items():
                if getattr(record, name) is changes[name]:  # Otherwise the record has gained slots meanwhile.
                    setattr(record, name, value)
            raise

    def save_state(self, changed: Record, before: dict[str, Any], after: dict[str, Any]) -> PendingWrite:
        """Only the keys that differ, as a hook and the driver's other threads each have a copy of their own."""
        with self._order:
            state = {key: value for key, value in changed.state.items() if key in after or key not in before}
            for key, value in after.items():
                # As text, since 1 == True.
                if key not in before or json.dumps(value) != json.dumps(before[key]):
                    state[key] = value
            changed.state = state
            return self.save(changed)

    def save_report(self, changed: Record, device: str, report: dict[str, Any]) -> None:
        """Not synced, and not waited for. A report that comes after the release is dropped."""
        with self._order:
            if self.is_recorded(changed) and changed.dra.reports.get(device) != report:
                changed.dra.reports = {**changed.dra.reports, device: report}
                self.save(changed, sync=False)
        self.on_report()

    def erase(self, old: Record) -> PendingWrite:
        """Not synced: losing this only repeats a release, and the next holder's intent syncs it."""
        with self._order:
            self._erasures[old] = self._writer.submit([_forget(old.id)], sync=False)
            return self._erasures[old]

    def quarantine(self, device: str, reason: str) -> PendingWrite:
        with self._order:
            return self._writer.submit([self._quarantine(device, reason, self.boot)], sync=True)

    def save_clearance(self, device: str, holders: Iterable[Record]) -> PendingWrite:
        """On disk alone: the device has no quarantine, and `holders` do not have it."""
        with self._order:
            rows = [_save(holder.without(device)) for holder in holders if self.is_recorded(holder)]
            return self._writer.submit([*rows, ("DELETE FROM quarantine WHERE device = ?", (device,))], sync=True)

    def clear(self, device: str, holders: Iterable[Record]) -> None:
        """In memory alone, the same."""
        with self._order:
            self.quarantined = {other: reason for other, reason in self.quarantined.items() if other != device}
            self._doubted.discard(device)
            for holder in filter(self.is_recorded, holders):
                self.drop(holder)
                rest = holder.without(device)
                holder.slots, holder.devices = rest.slots, rest.devices
                self.add(holder)

    def mark_complete(self, devices: Collection[str]) -> PendingWrite:
        """If records were lost, they may have been about any of `devices`."""
        with self._order:
            if self.lost and self.has_release_hook:
                self.unchecked, self._seen_since_loss = self.lost, set()
            statements = self._doubt_unseen(devices)
            statements.append(("DELETE FROM meta WHERE key = 'lost'", ()))
            statements.append(("INSERT OR REPLACE INTO meta (key, value) VALUES ('complete', 1)", ()))
            self.lost, self.complete = None, True
            return self._writer.submit(statements, sync=True)

    def _doubt_unseen(self, devices: Collection[str]) -> list[Statement]:
        if self.unchecked is None:
            return []
        doubts = [self._doubt(id, self.unchecked) for id in devices if id not in self._seen_since_loss]
        self._seen_since_loss.update(devices)
        stored = json.dumps([self.unchecked, sorted(self._seen_since_loss)])
        return [*doubts, ("INSERT OR REPLACE INTO meta (key, value) VALUES ('unchecked', ?)", (stored,))]

    def doubt_unseen(self, devices: Collection[str]) -> None:
        """Quarantine the devices that appear for the first time since the ledger was lost.

        The write is not waited for. If it is lost, the next start finds the same devices unseen.
        """
        if self.unchecked is not None and not self._seen_since_loss.issuperset(devices):
            with self._order:
                self._writer.submit(self._doubt_unseen(devices), sync=True)

    def trust_unseen(self) -> PendingWrite:
        with self._order:
            self.unchecked = None
            return self._writer.submit([("DELETE FROM meta WHERE key = 'unchecked'", ())], sync=True)

    @property
    def is_empty(self) -> bool:
        """Whether deleting it would lose nothing."""
        return not (self.records or self.quarantined or self.lost or self.unchecked)

    def close(self) -> None:
        with self._order:
            self._writer.close()
