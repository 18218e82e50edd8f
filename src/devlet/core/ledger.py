"""The ledger: a driver's one record of who holds which device on the node, for both kubelet APIs.

It has a `Record` for each allocation, and the devices that are quarantined or cordoned. Decisions read the copy in
memory, whose records only the event loop adds or removes. The copy on disk lets the next agent carry on. Most methods
that write return a future, so that both hooks on threads and tasks on the loop can wait for the disk.

A lost record may have been about a device that was never cleaned. So if the driver has a `release` hook, every device
that a loss may affect is "in doubt": it stays quarantined, even across reboots, until an operator runs `devlet clear`.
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

from devlet.core.cordons import Cordon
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
"""Stored in place of a boot ID, for a quarantine that a reboot does not end."""

# Columns are named, and rows updated in place, so that a column which a later release adds is left alone.
_SAVE = """
    INSERT INTO allocations (id, body, crc, devices, devices_crc) VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
    SET body = excluded.body, crc = excluded.crc, devices = excluded.devices, devices_crc = excluded.devices_crc
"""
_QUARANTINE = """
    INSERT INTO quarantine (device, body, crc) VALUES (?, ?, ?) ON CONFLICT (device) DO UPDATE
    SET body = excluded.body, crc = excluded.crc
"""
_CORDON = """
    INSERT INTO cordons (device, body, crc) VALUES (?, ?, ?) ON CONFLICT (device) DO UPDATE
    SET body = excluded.body, crc = excluded.crc
"""
_MARK_COMPLETE: list[Statement] = [
    ("DELETE FROM meta WHERE key = 'lost'", ()),
    ("INSERT OR REPLACE INTO meta (key, value) VALUES ('complete', 1)", ()),
]


def _with_checksum(content: bytes) -> tuple[bytes, int]:
    """The checksum covers the stored bytes, so that a field which another release adds cannot look like damage."""
    return content, zlib.crc32(content)


def _verified(content: bytes, crc: int) -> bytes:
    if zlib.crc32(content) != crc:
        raise ValueError("its checksum is wrong")
    return content


def _save(saved: Record) -> Statement:
    # The devices also have a column of their own, which tells which ones a damaged body was about.
    return _SAVE, (saved.id, *_with_checksum(encode(saved)), *_with_checksum(json.dumps(list(saved.shares)).encode()))


def _forget(record_id: str) -> Statement:
    return "DELETE FROM allocations WHERE id = ?", (record_id,)


def _stored_cordon(device: str, body: bytes, crc: int) -> Cordon:
    """A damaged row still shows that the device is cordoned."""
    try:
        return msgspec.json.decode(_verified(body, crc), type=Cordon)
    except (ValueError, msgspec.MsgspecError) as error:
        log.error("the ledger's cordon of device %s is damaged: %s", device, error)
        return Cordon(reason="the stored reason is damaged")


def _unindex(index: dict[str, dict[str, Record]], key: str, record: Record) -> None:
    del index[key][record.id]
    if not index[key]:
        del index[key]


class Ledger:
    def __init__(self, folder: Path, boot: str, *, has_release_hook: bool, existed: bool = False) -> None:
        """`boot` is the kernel's boot ID. `existed` is True if the node shows signs of an earlier ledger."""
        self.boot = boot
        self.records: dict[str, Record] = {}
        self.reserved: dict[str, Record] = {}
        """The claims that wait for a device, in memory only. No Device Plugin pod may take it before them."""
        self.quarantined: dict[str, str] = {}
        """The reason for each quarantine, by device id."""
        self.cordons: dict[str, Cordon] = {}
        """By device id. The writer's thread replaces this dict, and nothing changes it in place."""
        self.on_report: Callable[[], None] = lambda: None
        """Called after `save_report`, on the thread of the hook that reported."""
        self.on_write_error: Callable[[BaseException], object] = lambda _: None
        """Called for each write that fails, on any thread."""
        self.lost: str | None = None
        """The damaged file's name, if records were lost and their devices are unknown. `mark_complete` resets it."""
        self.complete = False
        """True once the pods that had devices before this ledger, or before its last damage, are recorded in it."""
        self.unchecked: str | None = None
        """Like `lost`, but only an operator resets it. Until then, each device is in doubt when it first appears."""
        self._seen_since_loss: set[str] = set()
        self._doubted: set[str] = set()
        self.has_release_hook = has_release_hook
        self._by_device: dict[str, dict[str, Record]] = {}
        self._by_claim: dict[str, dict[str, Record]] = {}
        self._erasures: dict[Record, PendingWrite] = {}
        # A thread must queue the record that it has encoded before another encodes it, or the older form would win.
        self._order = threading.RLock()
        path = folder / FILE_NAME
        try:
            self._writer = Writer(self._load(path, existed))
        except (OSError, sqlite3.Error) as error:
            raise LedgerError(f"cannot open the ledger {path}: {error}; check that disk's space and health") from None

    def _load(self, path: Path, existed: bool) -> Database:
        """Read every row. A damaged record is deleted, and its devices are put in doubt."""
        database = Database(path, existed=existed)
        self.lost, self.complete = database.lost, database.complete
        if database.unchecked is not None:
            try:
                self.unchecked, self._seen_since_loss = msgspec.json.decode(
                    database.unchecked, type=tuple[str, set[str]]
                )
            except msgspec.MsgspecError:  # This row is damaged too, so every device is put in doubt again.
                self.unchecked = FILE_NAME
        self.cordons = {str(row[0]): _stored_cordon(*row) for row in database.cordons}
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
                listed = json.loads(_verified(devices, crc))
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
            self.add(decode(_verified(body, crc)))
        except ValueError as error:
            log.error("ledger record %s is damaged: %s", record_id, error)
            return False
        return True

    def _load_quarantine(self, device: str, body: bytes, crc: int) -> bool:
        try:
            stored = json.loads(_verified(body, crc))
        except ValueError as error:
            log.error("the ledger's quarantine of device %s is damaged: %s", device, error)
            return False
        if stored["boot"] in (self.boot, _EVERY_BOOT):
            self._quarantine(device, stored["reason"], stored["boot"])
        return True

    def _doubt(self, device: str, copy: str) -> Statement:
        cause = "the ledger was deleted" if copy == DELETED else f"see {copy}"
        reason = f"its ledger record may have been lost ({cause}); check the device, then run 'devlet clear'"
        return self._quarantine(device, reason, _EVERY_BOOT)

    def _quarantine(self, device: str, reason: str, boot: str) -> Statement:
        if boot == _EVERY_BOOT:
            self._doubted.add(device)
        # The dict is replaced and not changed, because this may run on a hook's thread while the loop reads it.
        self.quarantined = {**self.quarantined, device: printable(reason)}
        stored = {"reason": self.quarantined[device], "boot": _EVERY_BOOT if device in self._doubted else boot}
        return _QUARANTINE, (device, *_with_checksum(json.dumps(stored).encode()))

    def is_in_doubt(self, device: str) -> bool:
        """True if the device may have a holder whose record was lost."""
        return self.lost is not None or device in self._doubted

    def is_ready(self, record: Record) -> bool:
        """True if `prepare` has finished for the record in this boot, and no release has begun."""
        return record.prepared_boot == self.boot and record.edits is not None and not record.releasing

    def holders(self, device: str) -> Sequence[Record]:
        return tuple(self._by_device.get(device, {}).values())

    def held_devices(self) -> KeysView[str]:
        return self._by_device.keys()

    @property
    def has_claims(self) -> bool:
        return bool(self._by_claim)

    def of_claim(self, uid: str) -> list[Record]:
        return list(self._by_claim.get(uid, {}).values())

    def add(self, new: Record) -> None:
        """Add the record in memory only. From here on, no other allocation can take its shares."""
        self.records[new.id] = new
        if new.dra.claim:
            self._by_claim.setdefault(new.dra.claim.uid, {})[new.id] = new
        for device in new.shares:
            self._by_device.setdefault(device, {})[new.id] = new

    def drop(self, old: Record) -> None:
        """Remove the record from memory only, which frees its shares."""
        with self._order:
            del self.records[old.id]
            self._erasures.pop(old, None)
        if old.dra.claim:
            _unindex(self._by_claim, old.dra.claim.uid, old)
        for device in old.shares:
            _unindex(self._by_device, device, old)

    def is_recorded(self, kept: Record) -> bool:
        """False as soon as the record's erasure is queued, because a later write would bring its row back."""
        erasure = self._erasures.get(kept)
        return self.records.get(kept.id) is kept and (not erasure or (erasure.done() and bool(erasure.exception())))

    def _submit(self, statements: Sequence[Statement], sync: bool) -> PendingWrite:
        def report(done: PendingWrite) -> None:
            if error := done.exception():
                self.on_write_error(error)

        write = self._writer.submit(statements, sync)
        write.add_done_callback(report)
        return write

    def try_write(self) -> PendingWrite:
        """A synced commit that changes nothing but the count of commits."""
        with self._order:
            return self._submit([], sync=True)

    def save(self, *changed: Record, sync: bool = True) -> PendingWrite:
        with self._order:
            for each in changed:
                if not self.is_recorded(each):
                    raise LedgerError(f"allocation {each.id} has been released")
            return self._submit(list(map(_save, changed)), sync)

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
        """Apply only the keys that differ, because each hook and each of the driver's threads has its own copy."""
        with self._order:
            state = {key: value for key, value in changed.state.items() if key in after or key not in before}
            for key, value in after.items():
                # The values are compared as JSON text, because in Python 1 == True.
                if key not in before or json.dumps(value) != json.dumps(before[key]):
                    state[key] = value
            changed.state = state
            return self.save(changed)

    def save_report(self, changed: Record, device: str, report: dict[str, Any]) -> None:
        """This write is neither synced nor waited for. A report that comes after the release is dropped."""
        with self._order:
            if self.is_recorded(changed) and changed.dra.reports.get(device) != report:
                changed.dra.reports = {**changed.dra.reports, device: report}
                self.save(changed, sync=False)
        self.on_report()

    def erase(self, old: Record) -> PendingWrite:
        """Delete the row, without a sync. Losing this only repeats a release, and the next holder's write syncs it."""
        with self._order:
            self._erasures[old] = self._submit([_forget(old.id)], sync=False)
            return self._erasures[old]

    def quarantine(self, device: str, reason: str) -> PendingWrite:
        with self._order:
            return self._submit([self._quarantine(device, reason, self.boot)], sync=True)

    def save_cordon(self, device: str, cordon: Cordon | None) -> PendingWrite:
        """Set the device's cordon, or lift it with None. `cordons` changes only once the disk has the change."""

        def apply(done: PendingWrite) -> None:
            if not done.exception():
                self.cordons = {id: each for id, each in {**self.cordons, device: cordon}.items() if each}

        statement: Statement = ("DELETE FROM cordons WHERE device = ?", (device,))
        if cordon:
            statement = _CORDON, (device, *_with_checksum(msgspec.json.encode(cordon)))
        with self._order:
            write = self._submit([statement], sync=True)
            write.add_done_callback(apply)
            return write

    def save_clearance(self, device: str, holders: Iterable[Record]) -> PendingWrite:
        """On disk only, lift the device's quarantine and take the device away from `holders`."""
        with self._order:
            rows = [_save(holder.without(device)) for holder in holders if self.is_recorded(holder)]
            return self._submit([*rows, ("DELETE FROM quarantine WHERE device = ?", (device,))], sync=True)

    def clear(self, device: str, holders: Iterable[Record]) -> None:
        """In memory only, lift the device's quarantine and take the device away from `holders`."""
        with self._order:
            self.quarantined = {other: reason for other, reason in self.quarantined.items() if other != device}
            self._doubted.discard(device)
            for holder in filter(self.is_recorded, holders):
                self.drop(holder)
                rest = holder.without(device)
                holder.slots, holder.devices = rest.slots, rest.devices
                self.add(holder)

    def mark_complete(self, devices: Collection[str]) -> PendingWrite:
        """Record that every running holder is known. If records were lost, all of `devices` are put in doubt."""
        with self._order:
            if self.lost and self.has_release_hook:
                self.unchecked, self._seen_since_loss = self.lost, set()
            self.lost, self.complete = None, True
            return self._submit([*self._doubt_unseen(devices), *_MARK_COMPLETE], sync=True)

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
                self._submit(self._doubt_unseen(devices), sync=True)

    def trust_unseen(self) -> PendingWrite:
        """Stop putting new devices in doubt."""
        with self._order:
            self.unchecked = None
            return self._submit([("DELETE FROM meta WHERE key = 'unchecked'", ())], sync=True)

    @property
    def is_empty(self) -> bool:
        """True if deleting the ledger would lose nothing."""
        return not (self.records or self.quarantined or self.cordons or self.lost or self.unchecked)

    def close(self) -> None:
        with self._order:
            self._writer.close()
