import pytest

from devlet.sim import PodFailure
from tests.boards import (
    NAME,
    ONE,
    RESOURCE,
    SHORT_DEADLINE,
    Boards,
    board,
    ids,
    request,
    restart_with_deleted_ledger,
    run_claim,
    would_get,
)

GI = 2**30


def card(shares=4):
    return board("b0", shares=shares, capacity={"memory": "80Gi"})


def memory(amount, *devices):
    return request(*devices, capacity={"memory": amount})


@pytest.mark.parametrize(("gates", "entries"), [(True, 1), (False, 3)], ids=["one-device", "slots"])
async def test_three_claims_of_different_namespaces_share_a_device_and_a_fourth_waits(make_node, gates, entries):
    node = await make_node(gates=gates)
    boards = Boards([board("B:0", shares=3, capacity={"memory": "80Gi", "lanes": 2})])
    await node.start_agent(boards.entry())
    assert len(node.published(NAME)) == entries

    pods = [await run_claim(node, request(), namespace) for namespace in "abc"]
    assert not would_get(node, request())
    assert [ids(allocation.exclusive) for allocation in boards.allocations("prepare")] == [["B:0"], [], []]
    for allocation in boards.allocations("prepare"):
        assert allocation.consumed["B:0"]["memory"] == pytest.approx(80 * GI / 3, rel=0.001)

    await node.delete_pod(pods[1])
    assert (await run_claim(node, request(), "d")).main.env["HAS_B:0"] == "1"


async def test_claims_take_amounts_and_both_hooks_are_told_also_after_a_restart(make_node):
    node = await make_node("1.36.0")
    boards = Boards([card()])
    await node.start_agent(boards.entry())
    small, _ = await run_claim(node, memory("4Gi")), await run_claim(node, memory("70Gi"))
    assert (would_get(node, memory("6Gi")), would_get(node, memory("7Gi"))) == (["b0"], [])
    await node.until(lambda: node.healthy(RESOURCE) == [])  # a DP share is 20Gi

    await node.stop_agent()
    await node.start_agent(boards.entry())
    node.dra.deadline = SHORT_DEADLINE
    with pytest.raises(PodFailure, match="b0"):
        await node.run_pod(claims=[node.claim(memory("7Gi", "b0"))])
    node.dra.deadline = 45
    await node.delete_pod(small)
    assert [allocation.consumed["b0"]["memory"] / GI for _, allocation in boards.calls] == [4, 70, 4]


@pytest.mark.parametrize(("held", "dp_shares"), [(4, 3), (70, 0)])
async def test_adopted_claim_is_counted_by_what_it_was_granted(make_node, held, dp_shares):
    node = await make_node("1.36.0")
    boards = Boards([card()])
    await node.start_agent(boards.entry())
    pod = await run_claim(node, memory(f"{held}Gi"))

    await restart_with_deleted_ledger(node, boards)
    await node.until(lambda: [each.consumed for each in boards.driver.allocations] == [{"b0": {"memory": held * GI}}])
    await node.until(lambda: len(node.healthy(RESOURCE)) == dp_shares)
    await run_claim(node, memory(f"{80 - held}Gi"))
    assert not (await node.dra.prepare(NAME, *pod.claims))[pod.claims[0].uid].error
    assert boards.allocations("release") == []
    await node.delete_pod(pod)
    assert [each.consumed for each in boards.allocations("release")] == [{"b0": {"memory": held * GI}}]


async def test_each_holder_takes_exactly_one_share_even_twice_in_one_request(make_node):
    node = await make_node("1.36.0")
    boards = Boards([card()])
    await node.start_agent(boards.entry())
    assert not would_get(node, request(capacity={"shares": 3}))
    await node.run_pod(claims=[node.claim(request("b0", "b0"))])
    assert boards.calls[0][1].consumed == {"b0": {"memory": 40 * GI}}
    for _ in range(2):
        await run_claim(node, request(capacity={"shares": 0, "memory": 0}))
    assert not would_get(node, request(capacity={"shares": 0, "memory": 0}))
    await node.until(lambda: node.healthy(RESOURCE) == [])


async def test_two_requests_of_one_claim_can_share_one_device(make_node):
    node = await make_node("1.36.0")
    boards = Boards([card(2)])
    await node.start_agent(boards.entry())
    claim = node.allocate(node.claim(request(name="a", capacity={"memory": "1Gi"}), request(name="b")))

    answer = (await node.dra.prepare(NAME, claim))[claim.uid]

    assert [device.share_id for device in answer.devices] == [result["shareID"] for result in claim.results]
    assert sorted(allocation.consumed["b0"]["memory"] / GI for _, allocation in boards.calls) == [1, 40]
    await node.until(lambda: node.healthy(RESOURCE) == [])


async def test_what_dp_holds_is_taken_off_the_published_capacity_down_to_nothing(make_node):
    node = await make_node("1.36.0")
    boards = Boards([card()])
    await node.start_agent(boards.entry())
    pods = []
    for left in (60, 40, 20):
        pods.append(await node.run_pod(limits=ONE))
        await node.until(lambda left=left: not would_get(node, memory(f"{left + 1}Gi")))
        assert would_get(node, memory(f"{left}Gi"))
    pods.append(await node.run_pod(limits=ONE))
    await node.until(lambda: not would_get(node, memory(1)))
    assert [allocation.consumed["b0"]["memory"] / GI for _, allocation in boards.calls] == [20] * 4

    for pod in pods:
        await node.delete_pod(pod)
    await node.until(lambda: would_get(node, memory("80Gi")))
    assert all(call.status < 300 for call in node.api.writes())


async def test_held_device_keeps_its_slots_through_an_upgrade_and_a_restart(node):
    boards = Boards([board("b0", shares=2), board("b1", shares=2)])
    await node.start_agent(boards.entry())
    pod = await run_claim(node, request(attributes={"id": "b0"}))
    slots = {name for name, device in node.published(NAME).items() if device["attributes"]["id"]["string"] == "b0"}

    node.upgrade("1.36.0")
    await node.until(lambda: node.published(NAME).keys() == {*slots, "b1"})
    await node.stop_agent()
    node.wipe_slices()
    await node.start_agent(boards.entry())
    assert node.published(NAME).keys() == {*slots, "b1"}

    await node.delete_pod(pod)
    await node.until(lambda: node.published(NAME).keys() == {"b0", "b1"})


async def test_claim_that_was_allocated_a_slot_just_before_the_form_changed_still_runs(node):
    await node.start_agent(Boards([board("b0", shares=2)]).entry())
    pod = node.create_pod(claims=[node.claim(request())])
    node.upgrade("1.36.0")
    await node.until(lambda: node.published(NAME).keys() == {"b0"})

    await node.sync_pod(pod)
    await node.until(lambda: len(node.published(NAME)) == 2)
    await run_claim(node, request())
    assert not would_get(node, request())


async def test_shares_stay_bounded_when_the_gate_is_turned_off_under_a_holder(make_node):
    node = await make_node("1.36.0")
    await node.start_agent(Boards([board("b0", shares=2)]).entry())
    pod = await run_claim(node, request())

    node.upgrade("1.36.0", gates=False)
    await node.restart_kubelet()
    await node.until(lambda: node.slices() and node.watcher.plugin(NAME))
    assert not would_get(node, request(count=2))

    await node.delete_pod(pod)
    await node.until(lambda: would_get(node, request(count=2)))


@pytest.mark.parametrize(("traits", "cards"), [({}, 2), ({"share_policy": "pack"}, 1)], ids=["spread", "pack"])
async def test_dp_spreads_or_packs_two_shares_and_lists_each_device_once(node, traits, cards):
    boards = Boards([board("b0", shares=4), board("b1", shares=4)], traits=traits)
    await node.start_agent(boards.entry())
    await node.run_pod(limits={RESOURCE: 2})
    await node.run_pod(limits={RESOURCE: 2})
    first, second = (ids(allocation.devices) for allocation in boards.allocations("prepare"))
    assert len(first) == len(set(first)) == cards
    assert sorted(second) == sorted(first)
