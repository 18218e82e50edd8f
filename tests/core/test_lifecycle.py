import asyncio

import pytest

import devlet
from devlet.core.database import Database
from devlet.model.errors import Failure
from devlet.sim import until
from tests.boards import board, ids
from tests.core.wiring import claim, pod, within


async def prepare(core, wanted):
    [record] = await core.lifecycle.prepare([wanted], within(10), wait_if_held=False)
    return record


async def test_record_that_gains_a_device_during_its_hook_is_prepared_again(start_core):
    core, seen, may_finish = await start_core(board("b0"), board("b1")), [], asyncio.Event()

    async def hook(allocation):
        seen.append(ids(allocation.devices))
        await may_finish.wait()

    core.driver.on_prepare = hook
    first = asyncio.create_task(prepare(core, pod("a", "b0")))
    await until(lambda: seen)
    second = asyncio.create_task(prepare(core, pod("a", "b0", "b1")))
    await until(lambda: core.ledger.holders("b1"))
    may_finish.set()
    await asyncio.gather(first, second)

    assert seen == [["b0"], ["b0", "b1"]]


async def test_hooks_on_one_shared_device_run_one_at_a_time(start_core):
    core, events = await start_core(board("b0", shares=2)), []

    async def hook(allocation):
        events.append(f"{allocation.id} begins")
        await allocation.update_state({"step": 1})
        events.append(f"{allocation.id} ends")

    core.driver.on_prepare = hook
    await asyncio.gather(prepare(core, claim("a", "b0")), prepare(core, claim("b", "b0")))

    assert events == ["a begins", "a ends", "b begins", "b ends"]


async def test_intent_is_synced_before_each_hook(start_core, monkeypatch):
    core, commit, events = await start_core(board("b0")), Database.commit, []

    def note(self, statements, sync):
        commit(self, statements, sync)
        events.append("sync" if sync else "write")

    async def hook(allocation):
        events.append("hook")

    monkeypatch.setattr(Database, "commit", note)
    core.driver.on_prepare = core.driver.on_release = hook
    await core.lifecycle.release([await prepare(core, claim("a", "b0"))], within(10))

    assert events == ["sync", "hook", "write"] * 2


@pytest.mark.parametrize(("error", "out_of_service"), [(devlet.NotYet, set()), (OSError, {"b0"})])
async def test_release_that_only_waits_does_not_put_its_device_out_of_service(start_core, error, out_of_service):
    core = await start_core(board("b0"))

    async def hook(allocation):
        raise error("the board is cooling")

    core.driver.on_release = hook
    record = await prepare(core, claim("a", "b0"))
    core.lifecycle.begin_release(record)
    await until(lambda: core.lifecycle.last_error(record))

    assert core.usage.out_of_service_ids() == out_of_service
    with pytest.raises(Failure, match="b0"):
        await core.admission.admit([claim("next", "b0")], within(0), wait_if_held=False)
