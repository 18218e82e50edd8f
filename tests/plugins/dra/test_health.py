import asyncio
import threading
from dataclasses import replace

import pytest

import devlet
from devlet.core.timing import Timing
from devlet.sim import SHORT_TIMING, PodFailure
from tests.boards import NAME, RESOURCE, SHORT_DEADLINE, Boards, board, by_id, free, request, run_by, run_claim

HEALTHY = ("Healthy", "")


def taints(node, name="b0"):
    return {(taint["key"], taint["effect"]) for taint in node.published(NAME).get(name, {}).get("taints", [])}


async def shows(node, pod, status, name="b0"):
    await node.until(lambda: node.health(pod)[name].status == status)


@pytest.mark.parametrize(
    ("version", "gates", "service", "message"),
    [("1.34.3", True, "v1alpha1", ""), ("1.37.0", None, "v1", "too hot")],
)
async def test_fault_reaches_dp_the_holders_status_and_the_scheduler(make_node, version, gates, service, message):
    node = await make_node(version, gates=gates)
    boards = Boards([board(f"b{n}", edits=devlet.Edits()) for n in range(4)])  # each still needs its own CDI ID
    await node.start_agent(boards.entry())
    pod = await node.run_pod(claims=[node.claim(request("b0", "b1"))])
    await node.until(lambda: node.health(pod) == {"b0": HEALTHY, "b1": HEALTHY})

    boards.change("b1", fault="too hot")
    boards.change("b2", fault="too hot")
    await node.until(lambda: node.health(pod) == {"b0": HEALTHY, "b1": ("Unhealthy", message)})
    await node.until(lambda: node.healthy(RESOURCE) == ["b3"] and free(node) == {"b3"})
    assert taints(node, "b1") == taints(node, "b2") == {(f"{NAME}/fault", "NoSchedule")}
    assert {report.service for report in node.kubelet.health.reports} == {f"{service}.DRAResourceHealth"}

    tolerant = by_id("b2", tolerations=[{"operator": "Exists"}])
    node.dra.deadline = SHORT_DEADLINE
    with pytest.raises(PodFailure, match="too hot"):
        await node.run_pod(claims=[node.claim(tolerant)])
    assert boards.history() == ["prepare b0,b1"]

    boards.change("b1", fault=None)
    await node.until(lambda: node.health(pod)["b1"] == HEALTHY and not taints(node, "b1"))
    assert not node.evicted(pod)


@pytest.mark.parametrize("version", ["1.31.4", "1.34.3"])
async def test_faulty_device_is_withdrawn_where_the_server_drops_taints(make_node, version):
    node = await make_node(version)
    boards = Boards([board("b0", fault="too hot"), board("b1")], traits={"evict_after_seconds": 0})
    seen = []
    node.api.slices.on_write = lambda item: seen.extend(device["name"] for device in item["spec"].get("devices", []))
    await node.start_agent(boards.entry())
    assert seen == ["b1"], "it must not be on offer even for a moment"
    boards.change("b0", fault=None)
    await node.until(lambda: free(node) == {"b0", "b1"})


async def test_taint_is_written_once_and_keeps_its_date_across_other_writes_and_a_restart(make_node):
    node = await make_node("1.36.0")
    boards = Boards([board("b0", fault="a fault: with / odd text " * 100), board("b1")])
    await node.start_agent(boards.entry())
    await node.stop_agent()
    [item] = node.slices()
    item["spec"]["devices"][0]["taints"][0]["timeAdded"] = "2020-01-01T00:00:00Z"
    await node.start_agent(boards.entry())
    assert len(node.api.writes()) == 1

    boards.change("b1", fault="too hot")
    await node.until(lambda: taints(node, "b1"))
    assert node.published(NAME)["b0"]["taints"][0]["timeAdded"] == "2020-01-01T00:00:00Z"


async def test_unplugged_device_is_unhealthy_at_once_and_evicts_its_holder_only_if_it_stays_away(make_node):
    node = await make_node("1.36.0")
    boards = Boards(traits={"evict_after_seconds": 3600})
    await node.start_agent(boards.entry())
    pod, bystander = await run_by(node, "dra", "b0"), await run_by(node, "dra", "b1")

    boards.become(board("b1"))
    await shows(node, pod, "Unhealthy")
    await node.until(lambda: "b0" not in node.published(NAME) or taints(node))
    boards.become(board("b0"), board("b1"))
    await shows(node, pod, "Healthy")
    await node.until(lambda: "b0" in node.published(NAME) and not taints(node))
    assert not node.evicted(pod)

    await node.stop_agent()
    boards.traits["evict_after_seconds"] = 0.2
    await node.start_agent(boards.entry())
    boards.become(board("b1"))
    await node.until(lambda: node.evicted(pod))
    await node.delete_pod(pod)
    await node.until(lambda: "b0" not in node.published(NAME))
    assert not node.evicted(bystander)


@pytest.mark.parametrize("gates", [{}, {"DRAConsumableCapacity": False}], ids=["one-device", "slots"])
async def test_lasting_fault_evicts_every_sharer_and_a_blip_before_it_does_not_shorten_the_grace(make_node, gates):
    node = await make_node("1.36.0", gates=gates)
    boards = Boards([board("b0", shares=2)], traits={"evict_after_seconds": 1})
    await node.start_agent(boards.entry())
    pods = [await run_claim(node, request()) for _ in range(2)]
    [name] = pods[1].claims[0].devices
    boards.change("b0", fault="too hot")
    await shows(node, pods[1], "Unhealthy", name)
    boards.change("b0", fault=None)
    await shows(node, pods[1], "Healthy", name)
    reports = len(node.kubelet.health.reports)
    await node.until(lambda: len(node.kubelet.health.reports) > reports + 1)

    clock = asyncio.get_running_loop().time
    failed = clock()
    boards.change("b0", fault="too hot")
    await node.until(lambda: all(map(node.evicted, pods)))
    assert clock() - failed >= 1


async def test_health_is_sent_again_with_no_change_and_is_unknown_while_discover_hangs_or_fails(make_node):
    node = await make_node("1.36.0")
    boards, going_on = Boards(), threading.Event()
    await node.start_agent(boards.entry(), timing=replace(SHORT_TIMING, hung_discover=0.3))
    pod = await run_by(node, "dra", "b0")
    await shows(node, pod, "Healthy")
    reports = node.kubelet.health.reports
    reports.clear()
    await node.until(lambda: len(reports) >= 3)
    assert all([entry.device.device_name for entry in report.response.devices] == ["b0"] for report in reports)

    def broken():
        raise OSError("the bus is down")

    try:
        for trouble in (going_on.wait, broken):
            boards.on_discover = trouble
            boards.driver.changed()
            await shows(node, pod, "Unknown")
            assert [entry.health for entry in reports[-1].response.devices] == [0], "said by the agent, not by expiry"
            boards.on_discover = lambda: None
            going_on.set()
            boards.driver.changed()
            await shows(node, pod, "Healthy")
    finally:
        going_on.set()


async def test_health_that_is_not_sent_again_expires(make_node):
    node = await make_node("1.36.0")
    await node.start_agent(Boards().entry(), timing=replace(SHORT_TIMING, health_resend=3600))
    pod = await run_by(node, "dra", "b0")
    await shows(node, pod, "Healthy")
    node.kubelet.health.expiry_seconds = 0.1
    await shows(node, pod, "Unknown")


def test_health_is_sent_twice_within_the_kubelets_30_seconds():
    assert Timing().health_resend * 2 < 30


async def test_health_comes_back_after_a_kubelet_restart_and_a_takeover(make_node):
    node = await make_node("1.36.0")
    boards = Boards()
    old = await node.start_agent(boards.entry())
    pod = await run_by(node, "dra", "b0")
    await node.restart_kubelet()
    await shows(node, pod, "Healthy")

    await node.start_agent(boards.entry())
    await old.stop()
    boards.devices[0] = board("b0", fault="too hot")
    await node.until(lambda: boards.driver.changed() or node.health(pod)["b0"] == ("Unhealthy", "too hot"))
