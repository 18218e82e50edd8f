"""Writes to the ledger keep their order, and a write that fails promises nothing."""

import json
import os
import threading

import pytest

from devlet.core.database import Database, LedgerError
from devlet.model.errors import Failure
from devlet.sim import PodFailure
from tests.boards import APIS, NAME, Boards, board, is_offered, no_new_threads, request, run_by
from tests.core.ledger_files import command, copies, folder_of, hold, opened, sql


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


FULL = r"ledger\.db.*database or disk is full"  # The file, and SQLite's own words for the cause.


@pytest.mark.parametrize("api", APIS)
async def test_full_disk_refuses_a_pod_before_any_hook_and_serves_the_next_when_there_is_room(node, disk, api):
    boards = Boards([board("b0")])
    await node.start_agent(boards.entry())
    disk.full = True
    with pytest.raises(PodFailure, match=FULL) as failure:
        await run_by(node, api)
    assert (boards.history(), node.cdi_files()) == ([], [])
    await node.delete_pod(failure.value._pod)
    await node.until(lambda: not any(is_offered(node)))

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


async def test_cordon_and_uncordon_on_a_full_disk_fail_and_change_nothing(node, disk):
    await node.start_agent(Boards().entry())
    await command(node, "cordon", device="b0")
    disk.full = True

    for name, id in [("uncordon", "b0"), ("cordon", "b1")]:
        with pytest.raises(Failure, match=FULL):
            await command(node, name, device=id)

    assert [bool(device["cordons"]) for device in (await command(node, "status"))["devices"]] == [True, False]


async def test_agent_that_cannot_repair_its_ledger_says_why_and_starts_when_there_is_room(node, disk, caplog):
    folder_of(node).mkdir(parents=True)
    with opened(folder_of(node)) as ledger:
        hold(ledger, "b0")
    sql(folder_of(node), "UPDATE allocations SET crc = 0")
    disk.full = True

    agent = await node.start_agent(Boards().entry(), wait=False)
    await node.until(lambda: sum("b0" in each.args for each in caplog.records if each.levelname == "ERROR") > 2)
    await node.until(lambda: "disk is full" in " ".join(agent.agent.unready()))

    disk.full = False
    await node.settled(agent)
    assert (is_offered(node, "b0"), is_offered(node, "b1")) == ((False, False), (True, True))
    assert len(copies(folder_of(node))) == 1


def test_ledger_whose_thread_cannot_start_leaves_no_file_open(tmp_path):
    before = len(os.listdir("/proc/self/fd"))
    with no_new_threads(), pytest.raises(RuntimeError) as failure:
        opened(tmp_path)
    assert len(os.listdir("/proc/self/fd")) == before, failure.value
