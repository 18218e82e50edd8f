"""Faults to put into devlet, to show that the proofs would notice them."""

from unittest import mock

from devlet.core.admission import Admission
from devlet.core.attaching import AttachRunner
from devlet.core.ledger import Ledger


def no_exclusivity_check():
    return mock.patch.object(Admission, "_lack_of_shares", lambda *_: None)


def no_gate_restored():
    return mock.patch.object(AttachRunner, "restore", lambda _: None)


def no_write_before_the_hook():
    save = Ledger.update

    async def save_all_but_intent(self, record, *others, **changes):
        if "begun_boot" in changes and "prepared_boot" not in changes:
            record.begun_boot, record.devices = changes["begun_boot"], changes["devices"]
        else:
            await save(self, record, *others, **changes)

    return mock.patch.object(Ledger, "update", save_all_but_intent)
