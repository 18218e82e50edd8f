import asyncio
import contextlib
import copy
import json
import shutil
import threading

import pytest

import devlet
from devlet.core.database import Database, LedgerError, PendingWrite
from devlet.core.hooks import Hooks
from devlet.core.state import STATE_BYTES_LIMIT, durable_state
from tests.boards import Boards, board, run_by
from tests.core.ledger_files import folder_of, opened


def into(written):
    def write(before, after):
        written.append(after)
        done = PendingWrite()
        done.set_result(None)
        return done

    return write


def test_every_change_at_any_depth_is_written():
    stored, written = {"old": {"list": [1]}}, []
    state = durable_state(stored, into(written))

    state["old"]["list"].append(2)
    state.setdefault("drivers", {})["a"] = "nvme"
    del state["old"]

    assert written[0] == {"old": {"list": [1, 2]}}
    assert written[-2:] == [{"old": {"list": [1, 2]}, "drivers": {"a": "nvme"}}, {"drivers": {"a": "nvme"}}]
    assert stored == {"old": {"list": [1]}}


def test_copy_is_a_plain_value():
    written = []
    copy.deepcopy(durable_state({"a": [1]}, into(written)))["a"].append(2)
    assert written == []


@pytest.mark.parametrize("value", [{1}, float("nan"), "x" * STATE_BYTES_LIMIT], ids=["set", "nan", "large"])
def test_what_cannot_be_stored_is_refused_at_its_assignment(value):
    written = []
    with pytest.raises((TypeError, ValueError), match=r"allocation\.state"):
        durable_state({}, into(written))["key"] = value
    assert written == []


def test_list_that_was_put_in_stays_the_drivers_own_object():
    written, mine = [], []
    state = durable_state({}, into(written))
    state["k"] = mine

    mine.append(1)
    assert (state["k"], written[-1]) == ([1], {"k": [1]})
    state["k"].append(2)
    assert (mine, written[-1]) == ([1, 2], {"k": [1, 2]})


@pytest.mark.parametrize("fails", [False, True])
async def test_change_through_the_drivers_own_object_is_saved_when_the_hook_ends(fails):
    written = []

    def hook(state):
        state["k"] = mine = {"steps": []}
        mine["steps"].append(1)
        if fails:
            raise OSError("the board is busy")

    with pytest.raises(OSError, match="busy") if fails else contextlib.nullcontext():
        await Hooks().call(hook, durable_state({}, into(written)))

    assert written[-1] == {"k": {"steps": [1]}}


def test_refused_change_is_undone_so_that_later_ones_are_stored():
    written, mine = [], [1]
    state = durable_state({"old": {}}, into(written))
    state["mine"] = mine
    loop = []
    loop.append(loop)

    for spoil in (
        lambda: state["old"].update(bad={1}),
        lambda: state.update(loop=loop),
        lambda: (mine.append(object()), state["old"]),
    ):
        with pytest.raises(TypeError, match=r"allocation\.state"):
            spoil()
    state["old"]["good"] = True

    assert written[-1] == state == {"old": {"good": True}, "mine": [1]}


def test_state_can_be_changed_while_it_is_iterated_and_moved_about():
    written = []
    state = durable_state({"a": [1], "b": [2]}, into(written))
    for items in state.values():
        items.append(0)
    state["both"] = {"first": state["a"]}
    state["a"] += [3]

    assert written[-1] == json.loads(json.dumps(state)) == {"a": [1, 0, 3], "b": [2, 0], "both": {"first": [1, 0, 3]}}


def test_same_value_is_written_again_after_its_write_failed():
    writes = []

    def write(before, after):
        writes.append(PendingWrite())
        writes[-1].set_exception(LedgerError("full")) if len(writes) == 1 else writes[-1].set_result(None)
        return writes[-1]

    state = durable_state({}, write)
    with pytest.raises(LedgerError):
        state["k"] = 1
    state["k"] = 1
    state["k"] = 1

    assert len(writes) == 2


async def test_update_state_lets_the_loop_run_during_a_slow_sync_and_returns_when_a_kill_cannot_lose_it(
    node, tmp_path, monkeypatch
):
    commit, syncing, may_finish, stored = Database.commit, threading.Event(), threading.Event(), []

    def slow_commit(self, statements, sync):
        if sync and b"nvme" in repr(statements).encode():
            syncing.set()
            assert may_finish.wait(10), "the event loop was blocked"
        commit(self, statements, sync)

    async def prepare(allocation):
        await allocation.update_state({"was": {"driver": "nvme"}})
        stored.append(shutil.copytree(folder_of(node), tmp_path / "killed", ignore=shutil.ignore_patterns("*.sock")))

    monkeypatch.setattr(Database, "commit", slow_commit)
    await node.start_agent(Boards([board("b0")], on_prepare=prepare).entry())
    pod = asyncio.create_task(run_by(node, "dra"))

    await node.until(syncing.is_set)
    assert not stored
    may_finish.set()
    await pod

    with opened(stored[0]) as ledger:
        assert [record.state for record in ledger.records.values()] == [{"was": {"driver": "nvme"}}]


async def test_update_state_works_on_a_sandbox_that_a_test_has_built():
    sandbox = devlet.Sandbox(id="s", netns="", pod_namespace="default", pod_name="web", pod_uid="u")
    await sandbox.update_state({"k": 1})
    assert sandbox.state == {"k": 1}
