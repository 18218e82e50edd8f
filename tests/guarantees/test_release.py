"""A device is released before its next holder gets it, and never while a container has it."""

import asyncio
import shutil
from dataclasses import replace
from unittest import mock

import pytest

import devlet
from devlet.kubelet.pods import Pods
from devlet.sim import SHORT_TIMING, Container, PodFailure
from tests.boards import APIS, NAME, ONE, RESOURCE, Boards, is_offered, raising, request, run_by

INIT_ONLY = {"init_containers": [Container("init", ONE)], "containers": [Container("main")]}
SHAPES = {
    "token": {"limits": ONE},
    "no volumes": {"limits": ONE, "token_volume": False},
    "init only": INIT_ONLY,
    "init only, no volumes": {**INIT_ONLY, "token_volume": False},
}
shapes = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


async def agent_has_looked(node):
    """Wait until the agent has looked at its pods a few times, with every grace period over."""
    began = asyncio.get_running_loop().time()
    await node.until(lambda: asyncio.get_running_loop().time() > began + SHORT_TIMING.start_grace)
    await looks(node, 6)


async def looks(node, count):
    with mock.patch.object(Pods, "states", autospec=True, side_effect=Pods.states) as states:
        await node.until(lambda: states.call_count >= count)


@shapes
@pytest.mark.parametrize("version", ["1.32.3", "1.34.3"])
async def test_finished_pod_is_released_without_a_next_holder(make_node, boards, shape, version):
    node = await make_node(version)
    await node.start_agent(boards.entry())
    pod = await node.run_pod(**shape)

    await node.finish_pod(pod)

    await node.until(lambda: boards.history() == ["prepare b0", "release b0"])


@shapes
async def test_device_is_kept_through_a_crash_loop_and_a_kubelet_restart(node, boards, shape):
    await node.start_agent(boards.entry())
    pod = await node.run_pod(**shape)

    node.exit_container(pod)
    await agent_has_looked(node)
    await node.restart_kubelet()
    await agent_has_looked(node)

    assert boards.history() == ["prepare b0"]


@shapes
@pytest.mark.parametrize("cgroups", ["flat", "default"])
async def test_next_pod_waits_until_a_force_deleted_one_has_really_stopped(node, boards, shape, cgroups):
    if cgroups == "flat":
        node.machine.cgroups = "flat"
    await node.start_agent(boards.entry())
    first = await node.run_pod(**shape)
    node.force_delete_pod(first)
    await agent_has_looked(node)

    second = asyncio.create_task(node.run_pod(limits=ONE))
    await looks(node, 8)
    assert boards.history() == ["prepare b0"]
    await asyncio.gather(node.delete_pod(first), second)

    assert boards.history() == ["prepare b0", "release b0", "prepare b0"]


async def test_allocate_gives_up_on_a_pod_that_runs_on_and_its_slot_is_not_offered_meanwhile(node, boards):
    await node.start_agent(boards.entry(), timing=replace(SHORT_TIMING, allocate_wait=1))
    first = await node.run_pod("stubborn", limits=ONE)
    node.force_delete_pod(first)

    with pytest.raises(PodFailure, match="default/stubborn"):
        await node.run_pod(limits=ONE)
    await node.until(lambda: is_offered(node) == (False, False))

    await node.delete_pod(first)
    await node.until(lambda: is_offered(node) == (True, True))


@pytest.mark.parametrize("first_api", APIS)
@pytest.mark.parametrize("second_api", APIS)
async def test_reset_finishes_before_the_next_pod_starts_though_the_agent_was_down(node, boards, first_api, second_api):
    await node.start_agent(boards.entry())
    first = await run_by(node, first_api)
    await node.stop_agent()
    node.kubelet.stop_containers(first)
    if first_api == "device-plugin":
        await node.delete_pod(first)

    await node.start_agent(boards.entry())
    await node.delete_pod(first)
    await node.until(lambda: is_offered(node)[0])
    await run_by(node, second_api, "b0")

    assert boards.history() == ["prepare b0", "release b0", "prepare b0"]


async def test_pod_that_replaces_one_of_the_same_name_is_a_new_holder(node, boards):
    await node.start_agent(boards.entry())
    await node.delete_pod(await node.run_pod("db-0", limits=ONE))
    await node.run_pod("db-0", limits=ONE)
    assert boards.history() == ["prepare b0", "release b0", "prepare b0"]


async def test_device_of_a_pod_that_failed_admission_for_another_reason_is_released(node):
    boards = Boards()
    await node.start_agent(boards.entry())
    with pytest.raises(PodFailure):
        await node.run_pod(limits={RESOURCE: 2, "other.example.com/thing": 1})

    for _ in range(2):
        await node.run_pod(limits=ONE)

    assert [line.split()[0] for line in boards.history()] == ["prepare", "release", "prepare", "prepare"]


@pytest.mark.parametrize("api", APIS)
async def test_failed_release_keeps_the_device_out_of_service_across_restarts_until_it_succeeds(node, boards, api):
    boards.on_release = raising(devlet.Rejected("the reset timed out"))
    await node.start_agent(boards.entry())
    pod = await run_by(node, api)
    await asyncio.gather(node.delete_pod(pod), return_exceptions=True)
    await node.until(lambda: is_offered(node) == (False, False))

    await node.reboot()
    await node.start_agent(boards.entry())
    assert is_offered(node) == (False, False)

    boards.on_release = lambda allocation: None
    await node.until(lambda: is_offered(node) == (True, True))


async def test_fault_that_the_driver_stops_reporting_clears_by_itself(node, boards):
    await node.start_agent(boards.entry())
    boards.change("b0", fault="too hot")
    await node.until(lambda: is_offered(node) == (False, False))
    boards.change("b0", fault=None)
    await node.until(lambda: is_offered(node) == (True, True))


async def test_quarantine_outlasts_the_agent_and_ends_with_a_reboot(node, boards):
    await node.start_agent(boards.entry())
    boards.driver.quarantine("b0", "it smells")
    await node.until(lambda: is_offered(node) == (False, False))

    await node.stop_agent()
    await node.start_agent(boards.entry())
    assert is_offered(node) == (False, False)

    await node.reboot()
    await node.start_agent(boards.entry())
    assert is_offered(node) == (True, True)


async def test_claim_that_is_gone_is_swept_only_once_its_pod_has_stopped(node, boards):
    await node.start_agent(boards.entry(), timing=replace(SHORT_TIMING, sweep=0.05))
    pod = await run_by(node, "dra")
    node.force_delete_pod(pod)
    node.delete_claim(*pod.claims)
    other = node.allocate(node.claim(request("b0", admin=True)))
    await node.dra.prepare(NAME, other)
    node.delete_claim(other)
    await node.until(lambda: len(node.cdi_files()) == 1)  # so a sweep has seen both
    assert boards.history() == ["prepare b0"]

    node.kubelet.stop_containers(pod)
    node.machine.remove_pod_cgroup(pod)

    await node.until(lambda: boards.history() == ["prepare b0", "release b0"])
    assert node.cdi_files() == []


@pytest.mark.parametrize("api", APIS)
async def test_holder_whose_ledger_was_deleted_is_adopted_and_released(node, boards, api):
    await node.start_agent(boards.entry())
    pod = await run_by(node, api)
    await node.stop_agent()
    for path in node.path(f"/var/lib/kubelet/plugins/{NAME}").glob("ledger.db*"):
        path.unlink()

    await node.start_agent(boards.entry())
    assert is_offered(node) == (False, False)
    await node.restart_container(pod)
    await node.delete_pod(pod)

    await node.until(lambda: boards.history() == ["prepare b0", "release b0"])


async def test_pods_can_end_while_discover_fails(node, boards):
    await node.start_agent(boards.entry())
    pod = await run_by(node, "dra")
    await node.stop_agent()
    boards.devices = None

    await node.start_agent(boards.entry(), wait=False)
    await node.until(lambda: node.watcher.plugin(NAME) and node.path(node.watcher.plugin(NAME).endpoint).exists())
    await node.delete_pod(pod)

    assert boards.history() == ["prepare b0", "release b0"]


async def test_stray_cdi_files_go_and_other_drivers_files_stay(node, boards):
    await node.start_agent(boards.entry())
    await run_by(node, "dra")
    [held] = node.cdi_files()
    stray, foreign = held.with_stem(held.stem[:-4] + "dead"), held.with_name("vendor.json")
    for path in (stray, foreign):
        shutil.copy(held, path)

    await node.stop_agent()
    await node.start_agent(boards.entry())

    assert set(node.cdi_files()) == {held, foreign}
