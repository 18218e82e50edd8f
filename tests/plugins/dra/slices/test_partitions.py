import contextlib
import random
from collections import Counter
from dataclasses import replace

import pytest

import devlet
from devlet.sim import PodFailure, Unschedulable
from tests.boards import NAME, SHORT_DEADLINE, Boards, board, by_id, free, partitions, request, run_claim, would_get

WHOLE, HALF = f"{NAME}/whole", f"{NAME}/half"
ALL = {"c0-all", "c0-left", "c0-right"}
LAYOUTS = pytest.mark.parametrize("version", ["1.33.4", "1.36.0"], ids=["same-slice", "separate-slices"])


def by_dp(node):
    return {*node.healthy(WHOLE), *node.healthy(HALF)}


@LAYOUTS
async def test_two_halves_run_together_while_the_whole_waits_and_the_reverse(make_node, version):
    node = await make_node(version, gates=True)
    await node.start_agent(Boards(partitions()).entry())
    halves = [await run_claim(node, request(resource="half")) for _ in range(2)]
    await node.delete_pod(halves[0])
    assert free(node) == {"c0-left"}
    await node.until(lambda: by_dp(node) == {"c0-left"})
    await node.delete_pod(halves[1])

    await run_claim(node, request(resource="whole"))
    assert free(node) == set()
    await node.until(lambda: by_dp(node) == set())
    node.dra.deadline = SHORT_DEADLINE
    with pytest.raises(PodFailure, match="c0-left"):
        await node.run_pod(claims=[node.claim(request("c0-left"))])


@LAYOUTS
async def test_what_dp_and_unplugged_devices_hold_is_taken_off_the_counters(make_node, version):
    node = await make_node(version, gates=True)
    boards = Boards(partitions())
    await node.start_agent(boards.entry())
    pod = await node.run_pod(limits={HALF: 1})
    [held] = pod.main.device_ids[HALF]
    await node.until(lambda: free(node) == ALL - {"c0-all", held} and by_dp(node) == ALL - {"c0-all"})
    await node.delete_pod(pod)
    await node.until(lambda: free(node) == ALL)

    pod = await run_claim(node, by_id("c0-left"))
    boards.become(*(device for device in boards.devices if device.id != "c0-left"), board("marker"))
    await node.until(lambda: free(node) == {"c0-right", "marker"})
    await node.delete_pod(pod)
    await node.until(lambda: free(node) == {"c0-all", "c0-right", "marker"})


async def test_held_half_that_is_withdrawn_for_a_fault_still_blocks_the_whole_and_only_that(make_node):
    node = await make_node(gates={"DRAPartitionableDevices": True})
    boards = Boards(partitions())
    await node.start_agent(boards.entry())
    await run_claim(node, by_id("c0-left"))
    boards.change("c0-left", fault="too hot")
    await node.until(lambda: "c0-left" not in node.published(NAME))
    await node.until(lambda: free(node) == {"c0-right"})


async def test_without_counters_only_devices_that_cannot_overlap_are_offered_until_an_upgrade(node):
    await node.start_agent(Boards(partitions()).entry())
    assert node.published(NAME).keys() == {"c0-all"}
    pod = await node.run_pod(limits={HALF: 1})
    await node.until(lambda: node.published(NAME).keys() == ALL - {"c0-all", *pod.main.device_ids[HALF]})
    other = await run_claim(node, request(resource="half"))
    await node.delete_pod(pod)
    await node.until(lambda: node.published(NAME).keys() == ALL - {"c0-all"})

    for version in ("1.34.3", "1.35.0"):
        await node.until(lambda: node.api.slices.watches)  # An upgrade shows only by ending the watch.
        node.upgrade(version, gates=True)
        await node.until(lambda v=version: len(node.slices()) == 1 + (v == "1.35.0") and len(node.published(NAME)) == 3)
        assert free(node) == ALL - {"c0-all", *other.claims[0].devices}


@LAYOUTS
async def test_many_cards_with_odd_names_fit_the_limits_and_a_restart_writes_nothing(make_node, version):
    node = await make_node(version, gates=True)
    boards = Boards([device for n in range(30) for device in partitions(f"GPU:{n}")] + [board("plain")])
    await node.start_agent(boards.entry())
    assert len(node.published(NAME)) == 91
    assert len(would_get(node, request(resource="whole", all=True))) == 30
    assert all(call.status < 300 for call in node.api.writes())
    await node.stop_agent()
    node.api.calls.clear()
    await node.start_agent(boards.entry())
    assert node.api.writes() == []


@LAYOUTS
async def test_shared_partition_draws_on_its_counters_once_however_many_hold_it(make_node, version):
    node = await make_node(version, gates=True)
    memory = devlet.Counter("c0", "memory", 2)
    halves = [board(id, resource="half", shares=2, consumes={memory: 1}) for id in "ab"]
    await node.start_agent(Boards([*halves, board("whole", resource="whole", consumes={memory: 2})]).entry())
    for id in "aabb":
        await run_claim(node, by_id(id))
    assert free(node) == set()


async def test_dp_is_advised_partitions_that_fit_together(node):
    devices = [replace(device, resource="half") for device in partitions()]
    await node.start_agent(Boards(devices).entry())
    assert sorted((await node.run_pod(limits={HALF: 2})).main.device_ids[HALF]) == ["c0-left", "c0-right"]


async def test_whole_is_not_on_offer_between_two_writes_while_its_half_is_held(make_node):
    node = await make_node("1.36.0", gates={"DRADeviceTaints": False})
    boards = Boards(partitions())
    await node.start_agent(boards.entry())
    await run_claim(node, by_id("c0-left"))
    offered = []
    node.api.slices.on_write = lambda item: offered.append("c0-all" in free(node))
    for fault in ("too hot", None):
        boards.change("c0-left", fault=fault)
        await node.until(lambda fault=fault: ("c0-left" in node.published(NAME)) != bool(fault))
    assert not any(offered)


@pytest.mark.parametrize(("seed", "gates"), [(1, True), (2, False)])
async def test_counters_and_capacity_are_never_over_committed_across_both_apis(make_node, seed, gates):
    node = await make_node("1.36.0", gates=gates)
    choose, live, totals = random.Random(seed), {}, []
    limits = {"left": 1, "right": 1, "shares": 4, "memory": 8}

    def prepare(allocation):
        live[allocation.id] = used = Counter()
        for device in allocation.devices:
            used.update({counter.name: 1 for counter in device.consumes if counter.name != "memory"})
            if device.id == "b0":
                used.update(memory=allocation.consumed["b0"]["memory"], shares=1)
        totals.append(sum(list(live.values()), Counter()))

    devices = [*partitions(), board("b0", shares=4, capacity={"memory": 8})]
    boards = Boards(devices, on_prepare=prepare, on_release=lambda allocation: live.pop(allocation.id, None) and None)
    await node.start_agent(boards.entry())
    pods = [await node.run_pod(limits={HALF: 1}), await run_claim(node, request(resource="half"))]
    pods.append(await run_claim(node, by_id("b0")))
    for _ in range(40):
        if pods and choose.random() < 0.3:
            node.dra.deadline = 45
            await node.delete_pod(pods.pop(choose.randrange(len(pods))))
            continue
        node.dra.deadline = SHORT_DEADLINE
        device, way = choose.choice(devices + devices[-1:] * 2), choose.choice(["dp", by_id, by_id, request])
        capacity = {"memory": choose.randint(1, 6)} if gates and device.id == "b0" else {}
        with contextlib.suppress(PodFailure, Unschedulable):
            if way == "dp":
                pods.append(node.create_pod(limits={f"{NAME}/{device.resource}": 1}))
            else:
                pods.append(node.create_pod(claims=[node.claim(way(device.id, capacity=capacity))]))
            await node.sync_pod(pods[-1])

    peaks = {name: max(total[name] for total in totals) for name in limits}
    assert all(0 < peaks[name] <= limit for name, limit in limits.items()), peaks
    node.dra.deadline = 45
    for pod in pods:
        await node.delete_pod(pod)
    await node.until(lambda: not live and by_dp(node) == ALL and free(node) >= {"c0-all", "b0"})
