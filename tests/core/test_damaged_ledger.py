"""A damaged ledger is noticed and kept, and no device that it may affect is taken for clean."""

import os
import random
import shutil
import tempfile
from pathlib import Path

import pytest

import devlet
from devlet.core.record import from_fields
from devlet.sim import PodFailure
from tests.boards import APIS, RESOURCE, Boards, board, is_offered, raising, run_by
from tests.core.ledger_files import SAMPLE, command, content, copies, folder_of, hold, opened, sql
from tests.core.ledgers import format_1

SAMPLE_DEVICES = {id for fields in format_1.RECORDS.values() for id in fields["slots"].values()} | {"q1", "q2"}
SEEDS = int(os.environ.get("DEVLET_TEST_EXAMPLES", "150"))


@pytest.fixture
def in_memory():
    """A folder in which syncs cost nothing, where there is one."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
        yield Path(folder)


def test_damaged_record_puts_only_its_own_devices_in_doubt_and_for_good(sample, caplog):
    sql(sample, "UPDATE allocations SET body = replace(body, 'fft', 'fgt') WHERE id = 'dra-prepared'")
    with opened(sample) as ledger:
        assert content(ledger) == {id: each for id, each in format_1.RECORDS.items() if id != "dra-prepared"}
        ledger.quarantine("b0", "the driver's reason would end with the boot").result()
    assert any(each.levelname == "ERROR" and "dra-prepared" in each.args for each in caplog.records)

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
