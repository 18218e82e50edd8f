"""The simulator's gated DRA features, tested without the agent."""

import pytest

from devlet.sim import Request, Unschedulable
from devlet.sim.controlplane.claim_status import ClaimStatuses
from devlet.sim.controlplane.http import ApiError
from tests.sim.test_apiserver import SLICES, a_slice, call

DRIVER = "example.com"
TAINT = {"key": "example.com/hot", "effect": "NoSchedule"}
SETS = [{"name": "card", "counters": {"memory": {"value": "2"}}}]


def part(name, memory):
    return {"name": name, "consumesCounters": [{"counterSet": "card", "counters": {"memory": {"value": str(memory)}}}]}


def shared(**policy):
    capacity = {"memory": {"value": "8", "requestPolicy": policy}}
    return {"name": "a", "allowMultipleAllocations": True, "capacity": capacity}


async def post(node, devices, sets=(), query="", **pool):
    body = a_slice(devices, **pool)
    body["spec"]["sharedCounters"] = list(sets)
    return await call(node, "POST", SLICES + query, body)


def take(node, **fields):
    try:
        return node.allocate(node.claim(Request(DRIVER, **fields))).results
    except Unschedulable:
        return []


async def test_dry_run_shows_what_the_gates_drop_and_stores_nothing(node):
    device = part("a", 1) | shared(default="1") | {"taints": [TAINT]}
    _, answer = await post(node, [device], SETS, "?dryRun=All")
    assert answer["spec"]["devices"] == [{"name": "a", "capacity": {"memory": {"value": "8"}}}]
    assert "sharedCounters" not in answer["spec"]
    node.upgrade("1.34.3", gates=True)
    _, answer = await post(node, [device], SETS, "?dryRun=All")
    assert answer["spec"]["devices"][0]["taints"][0].pop("timeAdded")
    assert (answer["spec"]["devices"], answer["spec"]["sharedCounters"]) == ([device], SETS)
    assert (node.slices(), node.api.writes()) == ([], [])


async def test_each_release_has_its_own_rules_for_gated_fields(node):
    for version, devices, sets, reason in [
        ("1.34.3", [part("a", 1)], [], "this slice's sharedCounters"),
        ("1.35.0", [part("a", 1)], SETS, "only one of"),
        ("1.35.0", [], [{**SETS[0], "name": f"s{n}"} for n in range(9)], "at most 8"),
        ("1.35.0", [{"name": f"d{n}", "taints": [TAINT]} for n in range(65)], [], "at most 64"),
        ("1.34.3", [{"name": "a", "taints": [TAINT | {"effect": "None"}]}], [], "Unsupported value"),
        ("1.34.3", [{"name": "a", "taints": [TAINT | {"value": "too hot"}]}], [], "label value"),
        ("1.34.3", [shared(default="9")], [], "larger than the capacity"),
        ("1.34.3", [shared(default="2", validRange={"min": "1", "step": "2"})], [], "on the steps"),
        ("1.34.3", [shared(default="1") | {"allowMultipleAllocations": False}], [], "must be true"),
    ]:
        node.upgrade(version, gates=True)
        status, answer = await post(node, devices, sets)
        assert (status, reason in answer.get("message", "")) == (422, True), reason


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


async def test_apply_changes_only_the_managers_own_entries_of_allocated_devices(node):
    claim = node.allocate(node.claim(Request(DRIVER, devices=["a", "b"])))
    statuses, stored = ClaimStatuses(), node.api.claims[claim.namespace, claim.name]

    def apply(manager, *devices, uid=claim.uid):
        entries = [{"driver": DRIVER, "pool": "node-1", "device": device} for device in devices]
        sent = {"metadata": {"uid": uid}, "status": {"devices": entries}}
        statuses.store(stored, statuses.merge(stored, sent, manager, False, node.api.release), sent, manager)
        return [entry["device"] for entry in claim.status.get("devices", [])]

    assert [apply("x", "a"), apply("y", "b"), apply("x")] == [["a"], ["a", "b"], ["b"]]
    with pytest.raises(ApiError, match="must be an allocated device"):
        apply("x", "c")
    with pytest.raises(ApiError, match="uid mismatch"):
        apply("x", "a", uid="another")
