"""A device that cannot be granted promptly is not on offer, and the agent says why."""

import asyncio
import errno
from dataclasses import replace
from unittest import mock

import pytest

import devlet
from devlet.model.errors import Failure
from devlet.sim import SHORT_TIMING, PodFailure
from tests.agent.monitoring.test_probes_and_metrics import free_address, get, scrape
from tests.boards import APIS, NAME, ONE, RESOURCE, Boards, board, ids, is_offered, raising, request, run_by
from tests.core.ledger_files import command

# Allocate would outlast the test if it waited, and no pause ends unless the test ends it.
TIMING = replace(SHORT_TIMING, prompt=0.5, allocate_wait=600, first_pause=600, longest_pause=6000)
NEITHER, BOTH = (False, False), (True, True)


def failing_on(*bad):
    def prepare(allocation):
        if set(bad) & set(ids(allocation.devices)):
            raise devlet.Rejected("no firmware")

    return prepare


async def status(node, id="b0"):
    return next(device for device in (await command(node, "status"))["devices"] if device["id"] == id)


async def events_are(node, *reasons):
    await node.until(lambda: tuple(event["reason"] for event in node.api.events) == reasons)


async def refused(node, api, match="no firmware", **spec):
    with pytest.raises(PodFailure, match=match) as failure:
        await run_by(node, api, **spec)
    await node.delete_pod(failure.value._pod)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("waits", [False, True], ids=["hangs", "not yet"])
async def test_slow_release_withholds_its_device_until_it_is_done(node, boards, gate, api, waits):
    def release(allocation):
        if not gate.wait(0 if waits else None):
            raise devlet.NotYet("wiping")

    boards.on_release, address = release, free_address()
    await node.start_agent(boards.entry(), timing=TIMING, listen=address)
    deleting = asyncio.create_task(node.delete_pod(await run_by(node, api)))

    await events_are(node, "ReleaseSlow")
    await node.until(lambda: is_offered(node) == NEITHER)
    assert {"state": "releasing", "withheld": "slow-release"}.items() <= (await status(node)).items()
    assert (await scrape(address))["devlet_withheld_devices", "slow-release"] == 1
    code, body = await get(address, "/readyz")
    assert (code, "slow-release" in body) == (200, True)

    gate.set()
    await deleting
    await node.until(lambda: is_offered(node) == BOTH)
    await events_are(node, "ReleaseSlow", "DeviceRecovered")


@pytest.mark.parametrize("fails", [False, True], ids=["slow", "failing"])
async def test_allocate_stops_waiting_for_a_release(node, boards, gate, fails):
    boards.on_release = raising(OSError("stuck")) if fails else lambda allocation: gate.wait()
    await node.start_agent(boards.entry(), timing=replace(TIMING, prompt=0.3, holder_poll=600))
    await node.delete_pod(await run_by(node, "device-plugin"))

    with pytest.raises(Exception, match="b0 is not available"):
        await node.device_plugins.allocate(RESOURCE, ["b0"])

    assert len(boards.allocations("prepare")) == 1


@pytest.mark.parametrize("hangs", [False, True], ids=["not yet", "hangs"])
async def test_slow_release_of_one_share_takes_the_free_ones_only_while_its_hook_runs(node, gate, hangs):
    release = (lambda allocation: gate.wait()) if hangs else raising(devlet.NotYet("wiping"))
    await node.start_agent(Boards([board("b0", shares=3)], on_release=release).entry(), timing=TIMING)
    await node.run_pod(limits=ONE)
    await node.delete_pod(await node.run_pod(limits=ONE))

    await node.until(lambda: len(node.healthy(RESOURCE)) == (1 if hangs else 2))

    if not hangs:
        assert (await node.run_pod(limits=ONE)).phase == "Running"


async def test_slow_hook_of_a_claim_keeps_limits_from_its_shared_device_but_not_claims(node, gate):
    boards = Boards([board("b0", shares=2)], on_prepare=lambda allocation: gate.wait() and None)
    await node.start_agent(boards.entry(), timing=TIMING)
    starting = asyncio.create_task(run_by(node, "dra"))

    await node.until(lambda: boards.calls and not node.healthy(RESOURCE))
    assert len(node.published(NAME)) == 2

    gate.set()
    await starting
    await node.until(lambda: node.healthy(RESOURCE))


@pytest.mark.parametrize("api", APIS)
async def test_failed_prepare_withholds_its_device_until_it_is_cleared(node, boards, api):
    boards.on_prepare = failing_on("b0")
    await node.start_agent(boards.entry(), timing=TIMING)
    await refused(node, api)

    await events_are(node, "PrepareFailed")
    await node.until(lambda: "release b0" in boards.history() and is_offered(node) == NEITHER)
    await node.until(lambda: not node.agents[0].agent.runtimes[0].core.ledger.records)
    device = await status(node)
    assert (device["state"], device["withheld"]) == ("withheld", "failed-prepare")
    assert "no firmware" in device["reason"]

    assert await command(node, "clear", device="b0")
    await node.until(lambda: is_offered(node) == BOTH)


@pytest.mark.parametrize("attempt", ["fails", "succeeds", "hangs"])
async def test_clear_waits_for_a_retry_of_the_release_that_is_running(node, gate, attempt):
    def release(allocation):
        is_retry = len(boards.allocations("release")) > 1
        if not (is_retry and gate.wait() and attempt == "succeeds"):
            raise devlet.Rejected("the reset timed out")

    boards = Boards([board("b0")], on_release=release)
    await node.start_agent(boards.entry(), timing=replace(TIMING, prompt=0.1 if attempt == "hangs" else 600))
    await node.delete_pod(await run_by(node, "device-plugin"))
    await node.until(lambda: len(boards.allocations("release")) == 2)

    clearing = asyncio.create_task(node.agents[0].agent.runtimes[0].core.lifecycle.clear("b0"))
    await asyncio.sleep(0)  # It has begun to wait.
    if attempt == "hangs":
        with pytest.raises(Failure, match="a hook is at work on b0"):
            await clearing
        return
    gate.set()

    assert await clearing
    await node.until(lambda: is_offered(node) == BOTH)
    await run_by(node, "dra")


async def test_device_that_has_failed_returns_as_the_last_choice(node):
    boards = Boards(on_prepare=failing_on("b1"))
    await node.start_agent(boards.entry(), timing=replace(TIMING, first_pause=0.1))
    await refused(node, "device-plugin")
    await events_are(node, "PrepareFailed", "DeviceRecovered")
    await node.until(lambda: is_offered(node, "b1") == BOTH)

    assert "HAS_b0" in (await node.run_pod(limits=ONE)).main.env


async def test_prepare_that_runs_out_of_time_withholds_its_device(node, boards):
    boards.on_prepare = raising(devlet.NotYet("booting"))
    await node.start_agent(boards.entry(), timing=replace(TIMING, allocate_wait=1))
    await refused(node, "device-plugin", match="booting")

    await events_are(node, "PrepareFailed")
    await node.until(lambda: is_offered(node) == NEITHER)


async def test_three_failures_in_a_row_withhold_the_untried_devices_of_the_resource(node):
    boards = Boards([*(board(f"b{n}") for n in range(9)), board("other", resource="other")])
    await node.start_agent(boards.entry(), timing=TIMING)
    await node.delete_pod(await run_by(node, "dra"))
    boards.on_prepare = raising(devlet.Rejected("no firmware"))

    for left in (8, 7, 1):
        await refused(node, "device-plugin")
        await node.until(lambda left=left: len(node.healthy(RESOURCE)) == left)

    assert (node.healthy(RESOURCE), node.healthy(f"{NAME}/other")) == (["b0"], ["other"])


@pytest.mark.parametrize(("shares", "parameters"), [(1, {"bitstream": "fft"}), (2, None)], ids=["parameters", "shared"])
async def test_claim_that_may_have_caused_its_own_failure_withholds_nothing(node, shares, parameters):
    boards = Boards([board("b0", shares=shares)], on_prepare=failing_on("b0"))
    await node.start_agent(boards.entry(), timing=TIMING)
    with pytest.raises(PodFailure, match="no firmware") as failure:
        await node.run_pod(claims=[node.claim(request(parameters=parameters))])
    await node.delete_pod(failure.value._pod)

    assert (await status(node))["state"] == "free"


@pytest.mark.parametrize("requests", [[request(count=2)], [request(name="one"), request(name="two")]])
async def test_claim_for_several_devices_withholds_none_of_them(node, requests):
    boards = Boards(on_prepare=raising(devlet.Rejected("at most one")))
    await node.start_agent(boards.entry(), timing=TIMING)
    with pytest.raises(PodFailure, match="at most one") as failure:
        await node.run_pod(claims=[node.claim(*requests)])
    await node.delete_pod(failure.value._pod)

    assert [(await status(node, id))["state"] for id in ("b0", "b1")] == ["free", "free"]


@pytest.mark.parametrize(
    ("devices", "shares", "asked", "left_to_limits"),
    [(2, 1, 2, 0), (1, 4, 1, 0), (1, 4, 2, 4)],
    ids=["several devices", "one share", "some shares"],
)
async def test_failed_limit_leaves_a_device_that_may_be_good_to_claims(node, devices, shares, asked, left_to_limits):
    boards = Boards([board(f"b{n}", shares=shares) for n in range(devices)], on_prepare=failing_on("b0"))
    await node.start_agent(boards.entry(), timing=TIMING)
    with pytest.raises(PodFailure, match="no firmware"):
        await node.run_pod(limits={RESOURCE: asked})

    await node.until(lambda: not node.agents[0].agent.runtimes[0].core.ledger.records)
    await node.until(lambda: len(node.published(NAME)) == devices * shares)
    await node.until(lambda: len(node.healthy(RESOURCE)) == left_to_limits)


@pytest.mark.parametrize("api", APIS)
async def test_unwritable_disk_withholds_the_free_devices_and_makes_the_agent_unready(node, api):
    boards, address = Boards([board(f"b{n}", occupies=[f"test/{n}"]) for n in range(3)]), free_address()
    await node.start_agent(boards.entry(), timing=TIMING, listen=address)
    await node.run_pod(limits=ONE)
    error = OSError(errno.EROFS, "Read-only file system")

    with mock.patch("devlet.platform.files.replace_with", side_effect=error), mock.patch("os.fsync", side_effect=error):
        await refused(node, api, match="Read-only")
        await events_are(node, "LedgerUnwritable")
        await node.until(lambda: (node.healthy(RESOURCE), node.published(NAME)) == (["b2"], {}))
        code, body = await get(address, "/readyz")
        assert (code, "Read-only" in body, (await get(address, "/healthz"))[0]) == (503, True, 200)
        assert "Read-only" in (await command(node, "status"))["problems"][0]
        assert (await scrape(address))["devlet_withheld_devices", "disk"] == 2

    await events_are(node, "LedgerUnwritable", "DeviceRecovered")
    await node.until(lambda: is_offered(node, "b0") == is_offered(node, "b1") == BOTH)
    assert (await get(address, "/readyz")) == (200, "ok\n")


async def test_link_that_cannot_be_made_for_lack_of_room_is_blamed_on_the_disk(node):
    edits = devlet.Edits(device_nodes=[devlet.DeviceNode("/dev/null", "/dev/board")])
    await node.start_agent(Boards([board("b0", edits=edits, occupies=[])]).entry(), timing=TIMING)

    with mock.patch("devlet.plugins.deviceplugin.answers.make_link", side_effect=OSError(errno.ENOSPC, "No space")):
        await refused(node, "device-plugin", match="No space")

    await events_are(node, "LedgerUnwritable", "DeviceRecovered")
    await node.until(lambda: is_offered(node) == BOTH)
