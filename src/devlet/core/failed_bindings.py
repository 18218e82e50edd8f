"""Hides devices from claims after a prepare before binding has failed, so that the scheduler picks others.

The scheduler allocates such a claim again, and would pick the same devices if they were on offer. The devices that the
claim failed on earlier are hidden again too. Otherwise it could go back and forth between two broken ones, and never
reach another node. Those attempts make up the claim's "round", which ends when it fails on one device a second time.

A claim's author can cause a failure with its parameters or its size, and must not be able to keep a node's devices
from other tenants in that way. Such a claim hides only what it held in full, and only until it is allocated again. If
it keeps failing, it may have one whole round. A namespace gets one such round in each `Timing.binding`.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence

import msgspec

from devlet.core.amounts import capacity_of, even_share
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.core.timing import Timing
from devlet.model.allocation import Claim
from devlet.platform.signal import Signal

log = logging.getLogger(__name__)


class _Failure(msgspec.Struct):
    at: float
    ids: set[str]
    reason: str
    may_be_to_blame: bool
    timer: asyncio.TimerHandle | None
    """It runs for as long as `ids` are hidden."""


class _Round(msgspec.Struct):
    claim_uid: str | None
    """None once the round has ended."""
    at: float


def _sets_params_or_amounts(record: Record) -> bool:
    amounts = record.dra.consumed and any(capacity_of(record, each) != even_share(each) for each in record.devices)
    return bool(record.dra.set_by_claim or amounts)


class FailedBindings:
    def __init__(self, ledger: Ledger, timing: Timing, changed: Signal) -> None:
        self._ledger = ledger
        self._timing = timing
        self._changed = changed
        self._latest: dict[str, _Failure] = {}
        """By claim UID."""
        self._rounds: dict[str, _Round] = {}
        """By namespace, the recent round of a claim that may be to blame."""

    def hidden(self) -> dict[str, str]:
        """The reason for each hidden device, by id."""
        return {id: each.reason for each in self._latest.values() if each.timer for id in each.ids}

    def end_at(self) -> float:
        """On the event loop's clock. 0 if nothing is hidden."""
        return max((each.timer.when() for each in self._latest.values() if each.timer), default=0)

    def note_failure(self, claim: Claim, records: Sequence[Record], reason: str) -> None:
        loop, seconds = asyncio.get_running_loop(), self._timing.first_pause
        now, long_ago = loop.time(), loop.time() - self._timing.binding
        self._latest = {uid: each for uid, each in self._latest.items() if each.timer or each.at > long_ago}
        self._rounds = {namespace: each for namespace, each in self._rounds.items() if each.at > long_ago}
        self._show_again(claim.uid)

        shares = Counter(id for record in records if not record.dra.admin for id in record.slots.values())
        to_blame = shares.total() > 1 or any(map(_sets_params_or_amounts, records))
        failed = [device for record in records if not self._ledger.is_ready(record) for device in record.devices]
        ids, earlier = {device.id for device in failed if shares[device.id]}, self._latest.get(claim.uid)
        if earlier and ids.isdisjoint(earlier.ids) and (not to_blame or self._take_round(claim, now)):
            ids |= earlier.ids
        elif to_blame:
            ids = {device.id for device in failed if shares[device.id] >= device.shares}
            if (current := self._rounds.get(claim.namespace)) and current.claim_uid == claim.uid:
                current.claim_uid = None

        reason = f"no claim gets it for up to {seconds:g} s, as the prepare of claim {claim} failed: {reason}"
        timer = loop.call_later(seconds, self._show_again, claim.uid) if ids else None
        self._latest[claim.uid] = _Failure(now, ids, reason, to_blame, timer)
        if ids:
            log.warning("no new claim gets %s for up to %g s", ", ".join(sorted(ids)), seconds)
            self._changed.notify()

    def _take_round(self, claim: Claim, now: float) -> bool:
        current = self._rounds.setdefault(claim.namespace, _Round(claim.uid, now))
        if current.claim_uid == claim.uid:
            current.at = now
        return current.claim_uid == claim.uid

    def note_claim_moved(self, uid: str) -> None:
        """The claim has been deleted, or has a new allocation on any node."""
        if uid in self._latest and self._latest[uid].may_be_to_blame:
            self._show_again(uid)

    def _show_again(self, uid: str) -> None:
        if (failure := self._latest.get(uid)) and failure.timer:
            failure.timer.cancel()
            failure.timer = None
            self._changed.notify()

    def clear(self, id: str) -> bool:
        """Offer the device again. False if it was not hidden."""
        hiding = [each for each in self._latest.values() if each.timer and id in each.ids]
        for each in hiding:
            each.ids.remove(id)
            self._changed.notify()
        return bool(hiding)
