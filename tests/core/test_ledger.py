"""The ledger's stored form across releases, its damage, and a disk that is full."""

import asyncio
import contextlib
import json
import os
import random
import shutil
import sqlite3
import tempfile
import threading
import zlib
from dataclasses import dataclass, fields
from pathlib import Path
from types import MappingProxyType

import pytest

import devlet
from devlet.agent.control import SOCKET_NAME, ask
from devlet.core import database
from devlet.core.database import Database, LedgerError
from devlet.core.ledger import Ledger
from devlet.core.record import DevicePluginDetails, DraDetails, Record, from_fields, to_fields
from devlet.model.errors import Failure
from devlet.sim import PodFailure
from tests.boards import APIS, NAME, RESOURCE, Boards, board, is_offered, raising, request, run_by
from tests.core.ledgers import format_1, format_1_owners, format_1_sandboxes

SAMPLE = Path(__file__).parent / "ledgers/format-1.db"
SAMPLE_DEVICES = {id for fields in format_1.RECORDS.values() for id in fields["slots"].values()} | {"q1", "q2"}
SEEDS = int(os.environ.get("DEVLET_TEST_EXAMPLES", "150"))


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


@pytest.fixture
def sample(tmp_path):
    shutil.copy(SAMPLE, tmp_path / "ledger.db")
    return tmp_path


@pytest.fixture
def in_memory():
    """A folder in which syncs cost nothing, where there is one."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
        yield Path(folder)


@pytest.fixture
def newer_release(monkeypatch):
    @contextlib.contextmanager
    def running(script):
        with monkeypatch.context() as patch:
            patch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, script])
            yield

    return running


# The stored form


def test_sample_of_format_1_opens_whole(sample):
    assert zlib.crc32(SAMPLE.read_bytes()) == 0x262EFD8D, "a sample never changes"
    with opened(sample) as ledger:
        assert content(ledger) == format_1.RECORDS
        assert list(ledger.records["dra-prepared"].slots) == ["c2", "b0-0-5d41402a"]
        assert (ledger.quarantined, ledger.lost, ledger.complete) == (format_1.QUARANTINED, None, True)
        assert {record.id for record in ledger.holders("b0")} == {"dra-prepared", "dp-started"}
        assert [record.id for record in ledger.holders("c2")] == ["dra-prepared"]
    with opened(sample, "boot-2") as ledger:
        assert (content(ledger), ledger.quarantined) == (format_1.RECORDS, format_1.QUARANTINED_IN_EVERY_BOOT)
    assert copies(sample) == []


def test_sample_with_sandboxes_opens_whole_and_is_written_back_whole(tmp_path):
    stored = SAMPLE.with_name("format-1-sandboxes.db").read_bytes()
    assert zlib.crc32(stored) == 0xBDAFAF56, "a sample never changes"
    (tmp_path / "ledger.db").write_bytes(stored)
    for _ in range(2):
        with opened(tmp_path) as ledger:
            for id, values in format_1_sandboxes.RECORDS.items():
                assert {name: to_fields(ledger.records[id])[name] for name in values} == values
            ledger.save(*ledger.records.values()).result()


def test_sample_with_hardware_names_and_a_lost_ledger_opens_whole(tmp_path):
    shutil.copy(SAMPLE.with_name("format-1-owners.db"), tmp_path / "ledger.db")
    seen = format_1_owners.SEEN_SINCE_LOSS
    with opened(tmp_path) as ledger:
        assert (ledger.records["dp-owner"].devices, set(ledger.quarantined)) == ((format_1_owners.DEVICE,), {seen})
        ledger.clear(seen, ())
        ledger.doubt_unseen([seen, "new"])
        assert set(ledger.quarantined) == {"new"}


def test_every_field_is_written_so_that_format_1_readers_find_it(sample, tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    with opened(folder) as ledger:
        for id, values in format_1.RECORDS.items():
            ledger.add(from_fields({"id": id, **values}))
        ledger.save(*ledger.records.values()).result()

    def includes(new, old):
        if isinstance(old, dict):
            return all(key in new and includes(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(includes, new, old)) if isinstance(old, list) else new == old

    old, new = ({id: json.loads(b) for id, b in sql(f, "SELECT id, body FROM allocations")} for f in (sample, folder))
    assert includes(new, old)
    declared = {field.name for kind in (Record, DraDetails, DevicePluginDetails) for field in fields(kind)}
    assert new["dp-begun"].keys() == declared - {"foreign", "dra", "device_plugin"}


def test_subclasses_and_mappings_of_a_driver_can_be_stored(tmp_path):
    @dataclass(frozen=True)
    class Board(devlet.Device):
        handle: object = None

    edits = devlet.Edits(oci_hooks=[devlet.OciHook("prestart", ["/hook"], env=MappingProxyType({"A": "1"}))])
    with opened(tmp_path) as ledger:
        hold(ledger, "a", Board("b0", "board", edits=edits, handle=object()))
    with opened(tmp_path) as ledger:
        assert ledger.records["a"].devices == (devlet.Device("b0", "board", edits=edits),)


def test_migration_runs_once_and_keeps_everything(sample, newer_release):
    with newer_release("CREATE TABLE ports AS SELECT id FROM allocations"):
        for _ in range(2):
            with opened(sample) as ledger:
                assert (content(ledger), ledger.quarantined) == (format_1.RECORDS, format_1.QUARANTINED)
        assert sql(sample, "PRAGMA user_version") == [(len(database.MIGRATIONS),)]
    assert sql(sample, "SELECT count(*) FROM ports") == [(len(format_1.RECORDS),)]


def test_migration_that_fails_changes_nothing(sample, newer_release):
    with newer_release("DELETE FROM allocations; SELECT * FROM nowhere"), pytest.raises(LedgerError, match="nowhere"):
        opened(sample)
    with opened(sample) as ledger:
        assert content(ledger) == format_1.RECORDS


def test_ledger_that_needs_a_newer_release_is_refused_and_left_alone(sample, newer_release):
    oldest = len(database.MIGRATIONS) + 1
    with newer_release(f"UPDATE meta SET value = {oldest} WHERE key = 'oldest_reader'"), opened(sample):
        pass
    before = (sample / "ledger.db").read_bytes()

    with pytest.raises(LedgerError, match=f"has format {oldest}, from a newer devlet; run that release or a later"):
        opened(sample)

    assert ((sample / "ledger.db").read_bytes(), copies(sample)) == (before, [])


def add_future_fields(folder):
    for id, body in sql(folder, "SELECT id, body FROM allocations"):
        stored = json.loads(body)
        stored["leases"] = [{"id": "s1"}]
        stored["devices"][0]["wiring"] = [["slices", 2]]
        body = json.dumps(stored).encode()
        sql(folder, "UPDATE allocations SET body = ?, crc = ? WHERE id = ?", body, zlib.crc32(body), id)


def test_what_a_newer_release_added_is_still_there_after_an_older_one_has_written(sample, newer_release):
    with newer_release("ALTER TABLE allocations ADD COLUMN port DEFAULT 0; UPDATE allocations SET port = 7"):
        opened(sample).thing.close()
    add_future_fields(sample)

    with opened(sample) as ledger:
        assert content(ledger) == format_1.RECORDS
        ledger.save_state(ledger.records["dp-begun"], {}, {"new": 1}).result()

    [(body, port)] = sql(sample, "SELECT body, port FROM allocations WHERE id = 'dp-begun'")
    stored = json.loads(body)
    assert (stored["state"], port) == ({"new": 1}, 7)
    assert (stored["leases"], stored["devices"][0]["wiring"]) == ([{"id": "s1"}], [["slices", 2]])


@pytest.mark.parametrize("api", APIS)
async def test_pod_lives_through_an_upgrade_and_a_rollback(node, api, newer_release):
    boards = Boards([board("b0")], on_prepare=lambda allocation: allocation.state.update(was="nvme"))
    await node.start_agent(boards.entry())
    pod = await run_by(node, api)
    await node.stop_agent()
    with newer_release("ALTER TABLE allocations ADD COLUMN port DEFAULT 0; CREATE TABLE ports (id)"):
        await node.start_agent(boards.entry())
        await node.stop_agent()
    add_future_fields(folder_of(node))

    await node.start_agent(boards.entry())
    await node.restart_container(pod)
    await node.delete_pod(pod)

    await node.until(lambda: boards.history() == ["prepare b0", "release b0"] and all(is_offered(node)))
    assert boards.allocations("release")[0].state == {"was": "nvme"}
    assert copies(folder_of(node)) == []


# Writing


def test_record_cannot_be_written_back_behind_its_erasure(tmp_path):
    with opened(tmp_path) as ledger:
        record = hold(ledger, "a")
        ledger.erase(record)
        with pytest.raises(LedgerError, match="has been released"):
            ledger.save_state(record, {}, {"late": True})
    assert sql(tmp_path, "SELECT id FROM allocations") == []


def test_write_that_cannot_be_made_does_not_fail_those_queued_with_it(tmp_path, monkeypatch):
    commit, queued = Database.commit, threading.Event()
    monkeypatch.setattr(Database, "commit", lambda *arguments: queued.wait() and commit(*arguments))
    with opened(tmp_path) as ledger:
        writes = [ledger.quarantine(device, "it smells") for device in ("b0", "not text: \udc80", "b1")]
        queued.set()
        assert [type(write.exception()) for write in writes] == [type(None), LedgerError, type(None)]


async def test_copies_of_an_allocations_state_do_not_undo_each_other(node):
    boards = Boards(on_prepare=lambda allocation: allocation.state.update(kept=1, dropped=1))
    await node.start_agent(boards.entry())
    pod = await run_by(node, "dra")
    [one], [other] = boards.driver.allocations, boards.driver.allocations

    one.state["kept"] = True
    del one.state["dropped"]
    other.state["added"] = 2

    await node.delete_pod(pod)
    assert json.dumps(boards.allocations("release")[0].state) == '{"kept": true, "added": 2}'


# Damage


def test_damaged_record_puts_only_its_own_devices_in_doubt_and_for_good(sample, caplog):
    sql(sample, "UPDATE allocations SET body = replace(body, 'fft', 'fgt') WHERE id = 'dra-prepared'")
    with opened(sample) as ledger:
        assert content(ledger) == {id: each for id, each in format_1.RECORDS.items() if id != "dra-prepared"}
        ledger.quarantine("b0", "the driver's reason would end with the boot").result()
    assert "ledger record dra-prepared is damaged" in caplog.text

    with opened(sample, "boot-2") as ledger:
        [copy] = copies(sample)
        assert (ledger.quarantined.keys(), ledger.lost) == ({"b0", "c2", "q2"}, None)
        assert copy.name in ledger.quarantined["c2"]
        assert b'"fgt"' in copy.read_bytes()


def test_record_whose_devices_cannot_be_told_puts_all_in_doubt(sample):
    sql(sample, """UPDATE allocations SET body = '', devices = '["p2"]' WHERE id = 'dp-begun'""")
    for _ in range(2):
        with opened(sample) as ledger:
            assert ledger.lost == copies(sample)[0].name


def with_unmerged_log(folder):
    """The sample's files as a killed agent leaves them, with its latest writes in SQLite's log alone."""
    shutil.copy(SAMPLE, folder / "ledger.db")
    sql(folder, "DELETE FROM allocations WHERE id LIKE 'dp-%'")
    with opened(folder) as ledger:
        for id in format_1.RECORDS.keys() - ledger.records.keys():
            ledger.add(record := from_fields({"id": id, **format_1.RECORDS[id]}))
            ledger.save(record).result()
        return {name: (folder / name).read_bytes() for name in ("ledger.db", "ledger.db-wal", "ledger.db-tally")}


def damaged(content, chance):
    content = bytearray(content)
    # Most of the file is unused, and damage there proves little.
    at = chance.choice([chance.randrange(min(100, len(content))), *chance.choices(range(len(content)), content, k=4)])
    match chance.choice(["bit", "bit", "bytes", "zeros", "cut"]):
        case "bit":
            content[at] ^= 1 << chance.randrange(8)
        case "bytes":
            content[at : at + 16] = chance.randbytes(16)
        case "zeros":
            content[at : at + 512] = bytes(512)
        case "cut":
            del content[at:]
    return content


@pytest.mark.parametrize("name", ["ledger.db", "ledger.db-wal", "ledger.db-tally", "closed ledger.db"])
def test_random_damage_loses_nothing_unnoticed(tmp_path, in_memory, name):
    files = {"ledger.db": SAMPLE.read_bytes()} if name.startswith("closed") else with_unmerged_log(tmp_path)
    name = name.removeprefix("closed ")
    for seed in range(SEEDS // 10 if name.endswith("tally") else SEEDS):
        (folder := in_memory / f"seed-{seed}").mkdir()
        for each, original in files.items():
            (folder / each).write_bytes(damaged(original, random.Random(seed)) if each == name else original)

        with opened(folder) as ledger:
            assert all(format_1.RECORDS[id] == found for id, found in content(ledger).items()), seed
            if ledger.lost:
                ledger.mark_complete(SAMPLE_DEVICES).result()
            missing = [each for id, each in format_1.RECORDS.items() if id not in ledger.records and not each["admin"]]
            affected = {id for each in missing for id in each["slots"].values()}
            assert affected | {"q1", "q2"} <= ledger.quarantined.keys(), seed
            assert copies(folder) or not missing, seed
            hold(ledger, "new")
        with opened(folder) as ledger:
            assert "new" in ledger.records, seed
        shutil.rmtree(folder)


DAMAGE = {
    "one record": lambda path: sql(path.parent, "UPDATE allocations SET crc = crc + 1"),
    "noise": lambda path: path.write_bytes(random.Random(1).randbytes(path.stat().st_size)),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: os.truncate(path, 0),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("kind", DAMAGE)
async def test_agent_serves_on_after_damage_and_takes_no_affected_device_for_clean(node, api, kind, caplog):
    boards, path = Boards([board("b0")]), folder_of(node) / "ledger.db"
    await node.start_agent(boards.entry())
    pod = await run_by(node, api)
    await node.stop_agent()
    DAMAGE[kind](path)
    bad = path.read_bytes() if path.exists() else b""

    await node.start_agent(boards.entry())
    [copy], [device] = copies(path.parent), (await command(node, "status"))["devices"]
    assert copy.read_bytes() == bad
    assert copy.name in caplog.text
    assert (device["state"], copy.name in device["reason"]) == ("out-of-service", True)
    assert [(holder["api"], holder["podUids"]) for holder in device["holders"]] == [(api, [pod.uid])]

    boards.become(board("b0"), board("b1"))
    if kind != "one record":  # Any device may have been held, also one that was absent at that start.
        await node.until(lambda: "b1" in node.device_plugins.unhealthy(RESOURCE))
        assert is_offered(node, "b1") == (False, False)
        assert await command(node, "clear", device="b1")
    await node.until(lambda: all(is_offered(node, "b1")))
    await run_by(node, "dra", "b1")
    await node.restart_container(pod)
    await node.delete_pod(pod)
    await node.until(lambda: boards.history() == ["prepare b0", "prepare b1", "release b0"])

    await node.reboot()
    await node.start_agent(boards.entry())
    assert is_offered(node) == (False, False)
    assert await command(node, "clear", device="b0")
    await node.until(lambda: is_offered(node) == (True, True))


async def test_unfinished_release_does_not_reset_a_device_under_a_holder_whose_record_was_lost(node):
    boards = Boards([board("b0", shares=2)], on_release=raising(devlet.Rejected("not now")))
    await node.start_agent(boards.entry())
    leaving, _ = await run_by(node, "dra"), await run_by(node, "dra")
    with pytest.raises(PodFailure):
        await node.delete_pod(leaving)
    await node.stop_agent()
    sql(folder_of(node), "UPDATE allocations SET crc = 0 WHERE id NOT LIKE ?", f"{leaving.claims[0].uid}%")

    boards.on_release = lambda allocation: None
    await node.start_agent(boards.entry())
    await node.delete_pod(leaving)

    assert {allocation.exclusive for allocation in boards.allocations("release")} == {()}


# A full disk


@pytest.fixture
def disk(monkeypatch):
    """While `full`, SQLite may not grow the file and every commit needs room, so it fails as on a full disk."""

    class Disk:
        full = False

    commit = Database.commit

    def commit_if_there_is_room(self, statements, sync):
        self._connection.execute(f"PRAGMA max_page_count = {1 if Disk.full else 2**30}")
        ballast = [("INSERT INTO meta VALUES ('ballast', zeroblob(1000000))", ())] if Disk.full else []
        commit(self, [*statements, *ballast], sync)

    monkeypatch.setattr(Database, "commit", commit_if_there_is_room)
    return Disk


FULL = "cannot write the ledger .*ledger.db: database or disk is full; check that disk's space"


@pytest.mark.parametrize("api", APIS)
async def test_full_disk_refuses_a_pod_before_any_hook_and_serves_the_next_when_there_is_room(node, disk, api):
    boards = Boards([board("b0")])
    await node.start_agent(boards.entry())
    disk.full = True
    with pytest.raises(PodFailure, match=FULL) as failure:
        await run_by(node, api)
    assert (boards.history(), node.cdi_files()) == ([], [])
    await node.delete_pod(failure.value._pod)

    disk.full = False
    await node.until(lambda: all(is_offered(node)))
    await run_by(node, api)
    assert boards.history() == ["prepare b0"]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stores", [False, True], ids=["outcome", "state"])
async def test_disk_that_fills_during_prepare_is_no_success_and_the_device_is_released(node, disk, api, stores):
    def fill(allocation):
        disk.full = True
        if stores:
            allocation.state["was"] = "nvme"

    boards = Boards([board("b0")], on_prepare=fill)
    await node.start_agent(boards.entry())
    with pytest.raises(PodFailure, match=FULL) as failure:
        await run_by(node, api)
    assert node.cdi_files() == []

    disk.full = False
    await node.until(lambda: api == "dra" or boards.allocations("release"))
    await node.delete_pod(failure.value._pod)
    await node.until(lambda: boards.history() == ["prepare b0", "release b0"] and all(is_offered(node)))


async def test_unprepare_on_a_full_disk_fails_and_the_release_finishes_by_itself_later(node, disk):
    boards = Boards([board("b0")])
    await node.start_agent(boards.entry())
    claim = node.allocate(node.claim(request()))
    await node.dra.prepare(NAME, claim)
    disk.full = True

    assert "disk is full" in (await node.dra.unprepare(NAME, claim))[claim.uid].error
    await node.until(lambda: is_offered(node) == (False, False))
    assert boards.history() == ["prepare b0"]

    disk.full = False
    await node.until(lambda: boards.history() == ["prepare b0", "release b0"] and all(is_offered(node)))


async def test_clear_on_a_full_disk_fails_and_changes_nothing(node, disk):
    boards = Boards([board("b0")])
    await node.start_agent(boards.entry())
    boards.driver.quarantine("b0", "it smells")
    disk.full = True

    with pytest.raises(Failure, match=FULL):
        await command(node, "clear", device="b0")

    assert (await command(node, "status"))["devices"][0]["state"] == "out-of-service"
    disk.full = False
    assert await command(node, "clear", device="b0")


async def test_agent_that_cannot_repair_its_ledger_says_why_and_starts_when_there_is_room(node, disk, caplog):
    folder_of(node).mkdir(parents=True)
    with opened(folder_of(node)) as ledger:
        hold(ledger, "b0")
    sql(folder_of(node), "UPDATE allocations SET crc = 0")
    disk.full = True

    agent = await node.start_agent(Boards().entry(), wait=False)
    await node.until(lambda: caplog.text.count("ledger record b0 is damaged") > 2)
    await node.until(lambda: "disk is full" in " ".join(agent.agent.unready()))

    disk.full = False
    await node.settled(agent)
    assert (is_offered(node, "b0"), is_offered(node, "b1")) == ((False, False), (True, True))
    assert len(copies(folder_of(node))) == 1
