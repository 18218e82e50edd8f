"""Nothing waits behind unrelated work, and the kubelet always gets the real reason."""

import asyncio
import contextlib
import threading
from dataclasses import replace

import pytest

import devlet
from devlet.kubelet import methods
from devlet.kubelet.proto import deviceplugin_pb2
from devlet.sim import SHORT_TIMING, PodFailure
from tests.boards import APIS, NAME, ONE, RESOURCE, SHORT_DEADLINE, Boards, ids, raising, request, run_by


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("error", [devlet.NotYet("booting"), OSError("busy"), SystemExit(1), StopIteration()], ids=repr)
async def test_errors_are_retried_inside_the_call(node, boards, api, error):
    boards.on_prepare = lambda allocation: raising(error)(allocation) if len(boards.calls) < 3 else None
    await node.start_agent(boards.entry())
    await run_by(node, api)
    assert boards.history() == ["prepare b0"] * 3


@pytest.mark.parametrize("api", APIS)
async def test_rejection_is_not_retried(node, boards, api):
    boards.on_prepare = raising(devlet.Rejected("wrong firmware"))
    await node.start_agent(boards.entry())
    with pytest.raises(PodFailure, match="wrong firmware"):
        await run_by(node, api)
    assert len(boards.allocations("prepare")) == 1


@pytest.mark.parametrize("api", APIS)
async def test_reason_reaches_the_pod_when_time_runs_out(node, boards, api):
    boards.on_prepare = raising(devlet.NotYet("the link is training"))
    await node.start_agent(boards.entry(), timing=replace(SHORT_TIMING, allocate_wait=1))
    node.dra.deadline = SHORT_DEADLINE
    with pytest.raises(PodFailure, match="the link is training"):
        await run_by(node, api)


async def test_changed_retries_a_waiting_hook_at_once(node, boards):
    boards.on_prepare = raising(devlet.NotYet("booting"))
    await node.start_agent(boards.entry(), timing=replace(SHORT_TIMING, first_retry=600, slowest_prepare_retry=600))
    starting = asyncio.create_task(run_by(node, "dra"))
    await node.until(lambda: boards.calls)

    boards.on_prepare = lambda allocation: None
    boards.driver.changed()

    await node.until(starting.done)
    assert starting.result().phase == "Running"


async def test_prepare_can_wait_for_a_second_claim_on_the_same_device(node, boards):
    def prepare(allocation):
        if allocation.claim.name == "worker" and len(boards.driver.allocations) < 2:
            raise devlet.NotYet("waiting for the daemon")

    boards.devices, boards.on_prepare = [replace(boards.devices[0], shares=2)], prepare
    await node.start_agent(boards.entry())
    worker = asyncio.create_task(node.run_pod(claims=[node.claim(request(), name="worker")]))
    await node.until(lambda: boards.calls)

    await node.run_pod(claims=[node.claim(request(), name="daemon")])

    assert (await worker).phase == "Running"


async def test_slow_hook_carries_on_and_later_calls_join_it(node, boards, gate):
    boards.on_prepare = lambda allocation: gate.wait() and None
    await node.start_agent(boards.entry())
    claim = node.allocate(node.claim(request()))
    node.dra.deadline = SHORT_DEADLINE
    assert "prepare is still running" in (await node.dra.prepare(NAME, claim))[claim.uid].error

    node.dra.deadline, reads = 45, len(node.api.calls)
    retries = asyncio.gather(*(node.dra.prepare(NAME, claim) for _ in range(3)))
    await node.until(lambda: sum(call.resource == "resourceclaims" for call in node.api.calls[reads:]) >= 3)
    gate.set()

    assert [answer[claim.uid].error for answer in await retries] == [""] * 3
    assert boards.history() == ["prepare b0"]


async def test_unprepare_that_overtakes_its_prepare_releases_after_it_and_a_late_retry_is_refused(node, boards, gate):
    boards.on_prepare = lambda allocation: gate.wait() and None
    await node.start_agent(boards.entry())
    claim = node.allocate(node.claim(request()))
    preparing = asyncio.create_task(node.dra.prepare(NAME, claim))
    await node.until(lambda: boards.calls)

    unpreparing = asyncio.create_task(node.dra.unprepare(NAME, claim))
    assert "unprepared" in (await preparing)[claim.uid].error
    assert boards.history() == ["prepare b0"]
    gate.set()

    assert (await unpreparing)[claim.uid].error == ""
    assert "unprepared" in (await node.dra.prepare(NAME, claim))[claim.uid].error
    assert (boards.history(), node.cdi_files()) == (["prepare b0", "release b0"], [])


async def test_claim_can_be_prepared_again_for_a_later_pod(node, boards):
    await node.start_agent(boards.entry())
    claim = node.claim(request())
    await node.delete_pod(await node.run_pod(claims=[claim]))
    assert (await node.run_pod(claims=[claim])).main.env["HAS_b0"] == "1"


async def test_hung_hook_and_dropped_streams_hold_up_nobody_else_and_leave_no_threads(node, gate):
    boards = Boards(on_prepare=lambda allocation: gate.wait() and None if ids(allocation.devices) == ["b0"] else None)
    await node.start_agent(boards.entry())
    hung = asyncio.create_task(run_by(node, "dra"))
    await node.until(lambda: boards.calls)
    threads, tasks = threading.active_count(), len(asyncio.all_tasks())

    client = node.device_plugins.endpoint(RESOURCE).client
    for _ in range(200):
        async with contextlib.aclosing(client.stream(methods.LIST_AND_WATCH, deviceplugin_pb2.Empty())) as lists:
            await anext(lists)
    await node.run_pod(limits=ONE)

    assert not hung.done()
    await node.until(lambda: threading.active_count() <= threads and len(asyncio.all_tasks()) <= tasks + 5)
    gate.set()
    await hung
