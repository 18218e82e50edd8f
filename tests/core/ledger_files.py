"""Opens ledgers and looks into their files, for the tests of the stored form, of damage and of writing."""

import asyncio
import contextlib
import sqlite3
from pathlib import Path

from devlet.agent.control import SOCKET_NAME, ask
from devlet.core.ledger import Ledger
from devlet.core.record import Record, to_fields
from tests.boards import NAME, board
from tests.core.ledgers import format_1

SAMPLE = Path(__file__).parent / "ledgers/format-1.db"


def opened(folder, boot="boot-1"):
    return contextlib.closing(Ledger(folder, boot, has_release_hook=True))


def sql(folder, statement, *values):
    with contextlib.closing(sqlite3.connect(folder / "ledger.db")) as connection, connection:
        return connection.execute(statement, values).fetchall()


def content(ledger):
    """The fields that format 1 has."""
    return {id: {name: to_fields(r)[name] for name in format_1.RECORDS[id]} for id, r in ledger.records.items()}


def hold(ledger, id, device=None):
    device = device or board(id)
    record = Record(id=id, api="dra", slots={device.id: device.id}, devices=(device,))
    ledger.add(record)
    ledger.save(record).result()
    return record


def copies(folder):
    return [path for path in folder.glob("ledger.db.damaged-*") if not path.name.endswith("-wal")]


def folder_of(node):
    return node.path(f"/var/lib/kubelet/plugins/{NAME}")


async def command(node, name, **arguments):
    return await asyncio.to_thread(ask, folder_of(node) / SOCKET_NAME, command=name, **arguments)
