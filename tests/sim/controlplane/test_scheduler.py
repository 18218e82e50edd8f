import pytest

from devlet.sim import Request, Unschedulable
from tests.sim.controlplane.client import SETS, SLICES, TAINT, a_slice, call, part, post, shared

DRIVER = "example.com"


def take(node, **fields):
    try:
        return node.allocate(node.claim(Request(DRIVER, **fields))).results
    except Unschedulable:
        return []


async def test_scheduler_takes_the_first_free_match_from_a_complete_pool(node):
    devices = [{"name": name, "attributes": {"fast": {"bool": name != "a"}}} for name in "abc"]
    fast = Request("example.com", attributes={"fast": True})
    await call(node, "POST", SLICES, a_slice(devices[:2], resourceSliceCount=2))
    with pytest.raises(Unschedulable):
        node.allocate(node.claim(fast))
    await call(node, "POST", SLICES, a_slice(devices[2:], resourceSliceCount=2))
    assert sorted(node.allocate(node.claim(Request("example.com", count=3, admin=True))).devices) == ["a", "b", "c"]
    assert sorted(node.allocate(node.claim(fast)).devices for _ in range(2)) == [["b"], ["c"]]
    with pytest.raises(Unschedulable):
        node.allocate(node.claim(fast))


async def test_scheduler_counts_counters_across_the_slices_of_a_pool(make_node):
    node = await make_node("1.36.0")
    await post(node, [part("half-a", 1), part("whole", 2), part("half-b", 1)], resourceSliceCount=2)
    await post(node, [], SETS, resourceSliceCount=2)
    assert not take(node, all=True)
    assert [[result["device"] for result in take(node)] for _ in range(3)] == [["half-a"], ["half-b"], []]


async def test_scheduler_rounds_capacity_up_and_stops_when_it_is_used(make_node):
    node = await make_node("1.36.0")
    await post(node, [shared(default="2", validRange={"min": "2", "step": "2"})])
    results = [*take(node, capacity={"memory": 5}), *take(node, capacity={"memory": 3}), *take(node), *take(node)]
    assert [result["consumedCapacity"] for result in results] == [{"memory": "6"}, {"memory": "2"}]
    assert len({result["shareID"] for result in results}) == 2


async def test_taint_keeps_claims_away_and_no_execute_evicts_all_but_those_that_tolerate_it(make_node):
    node = await make_node("1.36.0")
    _, item = await post(node, [{"name": "a", "taints": [TAINT]}, {"name": "b"}])
    tolerant = Request(DRIVER, tolerations=[{"key": TAINT["key"], "operator": "Exists"}])
    plain, staying = (node.create_pod(claims=[node.claim(asked)]) for asked in (Request(DRIVER), tolerant))
    assert (plain.claims[0].devices, staying.claims[0].devices) == (["b"], ["a"])
    item["spec"]["devices"] = [{"name": name, "taints": [TAINT | {"effect": "NoExecute"}]} for name in "ab"]
    await call(node, "PUT", f"{SLICES}/{item['metadata']['name']}", item)
    assert (node.evicted(plain), node.evicted(staying)) == (True, False)
