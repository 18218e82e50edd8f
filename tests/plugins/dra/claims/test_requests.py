import pytest

from devlet.sim import Container, Request
from tests.boards import (
    NAME,
    RESOURCE,
    Boards,
    board,
    by_id,
    free,
    partitions,
    request,
    restart_with_deleted_ledger,
    run_claim,
)


@pytest.mark.parametrize("version", ["1.31.4", "1.34.3"])
async def test_pods_mix_claims_and_requests_and_a_shared_claim_is_held_until_its_last_pod_goes(make_node, version):
    node = await make_node(version)
    boards = Boards([board("b0"), board("b1"), board("x0", resource="x"), board("x1", resource="x")])
    await node.start_agent(boards.entry())
    common = node.claim(request(name="one", resource="board"), request(name="every", resource="x", all=True))
    first = await node.run_pod(claims=[common, node.claim(request())])
    second = await node.run_pod(containers=[Container(claims=[(common, "every")])])
    assert first.main.env.keys() == {"HAS_b0", "HAS_b1", "HAS_x0", "HAS_x1", "BITSTREAM"}
    assert second.main.env.keys() == {"HAS_x0", "HAS_x1", "BITSTREAM"}

    await node.delete_pod(first)
    assert sorted(boards.history()) == ["prepare b0", "prepare b1", "prepare x0,x1", "release b1"]
    await node.delete_pod(second)
    assert sorted(boards.history()[4:]) == ["release b0", "release x0,x1"]


async def test_prioritized_list_falls_back_with_the_parameters_of_the_list_and_of_its_choice(make_node):
    node = await make_node("1.33.4", gates=True)
    boards = Boards([board("b0", resource="big"), board("b1", resource="small")])
    await node.start_agent(boards.entry())
    choices = [
        Request(NAME, "big", name="big", parameters={"bitstream": "fft"}),
        Request(NAME, "small", name="small", class_parameters={"overclock": True}),
    ]
    for expected in ("HAS_b0", "HAS_b1"):
        claim = node.claim(request(name="any", first_available=choices, parameters={"clockSpeed": 7}))
        assert expected in (await node.run_pod(containers=[Container(claims=[(claim, "any")])])).main.env
    params = [allocation.params for allocation in boards.allocations("prepare")]
    assert [(p.bitstream, p.clock_speed, p.overclock) for p in params] == [("fft", 7, False), ("idle", 7, True)]


@pytest.mark.parametrize("version", ["1.31.4", "1.32.3", "1.36.0"])
async def test_admin_claim_sees_every_device_and_takes_no_share_or_counter(make_node, version):
    node = await make_node(version, gates=True)
    boards = Boards([board("b0", shares=2, capacity={"memory": 8}), board("b1"), *partitions()])
    await node.start_agent(boards.entry())
    await run_claim(node, by_id("b1"))

    admin = await node.run_pod(claims=[node.claim(request(all=True, admin=True))])
    assert admin.main.env.keys() >= {"HAS_b0", "HAS_b1", "HAS_c0-all"}
    assert free(node) >= {"b0", "c0-all"}
    await node.run_pod(limits={RESOURCE: 2})
    await run_claim(node, by_id("c0-all"))
    await node.delete_pod(admin)

    assert boards.history() == ["prepare b1", "prepare b0", "prepare c0-all"]


async def test_admin_claim_that_tolerates_the_taint_can_look_at_a_faulty_device(make_node):
    node = await make_node("1.36.0")
    boards = Boards([board("b0", fault="too hot")])
    await node.start_agent(boards.entry())
    pod = await run_claim(node, request(admin=True, tolerations=[{"operator": "Exists"}]))
    assert (pod.main.env, boards.calls) == ({"HAS_b0": "1"}, [])
    await node.until(lambda: node.health(pod) == {"b0": ("Unhealthy", "too hot")})


async def test_group_that_a_claim_is_reserved_for_is_not_shown_as_its_pod(node):
    running = await node.start_agent(Boards([board("b0")]).entry())
    claim = node.allocate(node.claim(request()))
    claim.status["reservedFor"] = [{"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "g", "uid": "1"}]

    await node.dra.prepare(NAME, claim)

    [device] = running.agent.supervisors[0].runtime.devices_status()
    assert [(holder["state"], holder["pod"], holder["podUids"]) for holder in device["holders"]] == [
        ("prepared", None, [])
    ]


async def test_admin_claim_that_is_adopted_holds_nothing_and_resets_nothing(node):
    boards = Boards([board("b0"), board("b1")])
    await node.start_agent(boards.entry())
    admin = await node.run_pod(claims=[node.claim(request(all=True, admin=True))])

    await restart_with_deleted_ledger(node, boards)

    await node.until(lambda: len(node.healthy(RESOURCE)) == 2)
    await run_claim(node, by_id("b1"))
    await node.restart_container(admin)
    await node.delete_pod(admin)
    assert boards.history() == ["prepare b1"]
