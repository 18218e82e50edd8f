import asyncio
import re

import pytest

from devlet.sim import Request
from devlet.sim.controlplane.claim_status import ClaimStatuses
from devlet.sim.controlplane.http import ApiError
from devlet.sim.controlplane.schema import canonical
from tests.sim.controlplane.client import SETS, SLICES, TAINT, a_slice, call, part, post, shared

DRIVER = "example.com"


@pytest.mark.parametrize(
    ("sent", "stored"),
    [("1024Mi", "1Gi"), ("1.5Gi", "1536Mi"), (8, "8"), ("1000", "1k"), ("0.5", "500m"), ("1e4", "10e3"), ("0Gi", "0")],
)
def test_quantities_are_stored_in_canonical_form(sent, stored):
    assert canonical(sent) == stored


@pytest.mark.parametrize(
    ("release", "version", "device"),
    [
        ("1.31.4", "v1alpha3", {"name": "a", "basic": {"capacity": {"memory": "1Gi"}}}),
        ("1.32.3", "v1beta1", {"name": "a", "basic": {"capacity": {"memory": {"value": "1Gi"}}}}),
        ("1.33.4", "v1beta2", {"name": "a", "capacity": {"memory": {"value": "1Gi"}}}),
    ],
)
async def test_each_version_has_its_own_shape(make_node, release, version, device):
    node = await make_node(release)
    assert (await call(node, "GET", SLICES))[0] == 404
    status, created = await call(node, "POST", SLICES.replace("v1", version), a_slice([device], version))
    assert (status, created["spec"]["devices"]) == (201, [device])
    assert node.published("example.com") == {"a": {"name": "a", "capacity": {"memory": {"value": "1Gi"}}}}


@pytest.mark.parametrize(
    ("devices", "code", "named"),
    [
        ([{"name": f"d{n}"} for n in range(129)], 422, ["spec.devices:", "129", "128"]),
        ([{"name": "A_1"}], 422, ["spec.devices[0].name:", "A_1"]),
        ([{"name": "a"}] * 2, 422, ["spec.devices:", "Duplicate value"]),
        ([{"name": "a", "attributes": {"a-b": {"int": 1}}}], 422, ["spec.devices[0]:", "a-b"]),
        ([{"name": "a", "attributes": {"a": {"string": "é" * 33}}}], 422, ["spec.devices[0].attributes[a]:", "64"]),
        (
            [{"name": "a", "attributes": {"a": {"version": "v1.0.0"}}}],
            422,
            ["spec.devices[0].attributes[a]:", "v1.0.0"],
        ),
        ([{"name": "a", "attributes": {f"a{n}": {"int": 1} for n in range(33)}}], 422, ["spec.devices[0]:", "32"]),
        ([{"name": "a", "basic": {}}], 400, ["spec.devices[].basic"]),
    ],
)
async def test_slice_that_kubernetes_would_not_take_is_refused(node, devices, code, named):
    status, answer = await call(node, "POST", SLICES, a_slice(devices))
    assert status == code
    assert all(text in answer["message"] for text in named), answer["message"]


async def test_stale_update_and_delete_conflict(node):
    _, first = await call(node, "POST", SLICES, a_slice())
    path = f"{SLICES}/{first['metadata']['name']}"
    assert await call(node, "PUT", path, first) == (200, first)
    first["spec"]["pool"]["generation"] = 2
    assert [(await call(node, "PUT", path, first))[0] for _ in range(2)] == [200, 409]
    stale = {"resourceVersion": first["metadata"]["resourceVersion"]}
    assert (await call(node, "DELETE", path, {"preconditions": stale}))[0] == 409
    assert [(await call(node, "DELETE", path))[0] for _ in range(2)] == [200, 404]
    assert len(node.api.writes()) == 7


async def test_watch_replays_what_it_selects_until_the_history_is_compacted(node):
    _, listed = await call(node, "GET", SLICES)
    path = f"{SLICES}?watch=true&fieldSelector=spec.driver%3Dexample.com&resourceVersion="
    path += listed["metadata"]["resourceVersion"]
    await call(node, "POST", SLICES, a_slice())
    await call(node, "POST", SLICES, a_slice(driver="other.com"))
    watching = asyncio.create_task(call(node, "GET", path))
    await node.until(lambda: node.api.slices.watches)
    await node.restart_kubelet()
    node.api.expire_watches()
    _, *events = await watching
    assert [event["type"] for event in events] == ["ADDED", "DELETED", "ERROR"]
    assert await call(node, "GET", path) == (200, events[-1])
    assert events[-1]["object"]["code"] == 410


async def test_old_tokens_forbidden_verbs_and_outages_are_refused(node):
    old = node.api.token
    node.api.rotate_token()
    assert (await call(node, "GET", "/version", token=old))[0] == 401
    node.api.forbid("create", "resourceslices")
    assert (await call(node, "POST", SLICES, a_slice()))[0] == 403
    node.api.go_down()
    with pytest.raises(ConnectionError):
        await call(node, "GET", SLICES)
    node.api.come_back()
    assert (await call(node, "GET", SLICES))[0] == 200


async def test_node_status_takes_a_merge_patch(node):
    for patch in ({"a/a": "1", "b/b": "2"}, {"a/a": None}):
        _, patched = await call(node, "PATCH", "/api/v1/nodes/node-1/status", {"status": {"allocatable": patch}})
    assert patched["status"]["allocatable"] == {"b/b": "2"}
    assert patched["status"]["nodeInfo"]["kubeletVersion"] == "v1.34.3"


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
    for version, devices, sets, field_and_cause in [
        ("1.34.3", [part("a", 1)], [], r"consumesCounters: Invalid value.*sharedCounters"),
        ("1.35.0", [part("a", 1)], SETS, r"spec: Invalid value.*sharedCounters"),
        ("1.35.0", [], [{**SETS[0], "name": f"s{n}"} for n in range(9)], r"spec.sharedCounters: Too many: 9"),
        ("1.35.0", [{"name": f"d{n}", "taints": [TAINT]} for n in range(65)], [], r"spec.devices: Too many: 65"),
        ("1.34.3", [{"name": "a", "taints": [TAINT | {"effect": "None"}]}], [], r"taints.effect: Unsupported value"),
        (
            "1.34.3",
            [{"name": "a", "taints": [TAINT | {"value": "too hot"}]}],
            [],
            r"taints.value: Invalid value.*too hot",
        ),
        ("1.34.3", [shared(default="9")], [], r"requestPolicy: Invalid value.* 8"),
        ("1.34.3", [shared(default="2", validRange={"min": "1", "step": "2"})], [], r"validRange.step:"),
        (
            "1.34.3",
            [shared(default="1") | {"allowMultipleAllocations": False}],
            [],
            r"requestPolicy: Forbidden: allowMultipleAllocations",
        ),
    ]:
        node.upgrade(version, gates=True)
        status, answer = await post(node, devices, sets)
        assert status == 422, field_and_cause
        assert re.search(field_and_cause, answer["message"]), answer["message"]


async def test_apply_changes_only_the_managers_own_entries_of_allocated_devices(node):
    claim = node.allocate(node.claim(Request(DRIVER, devices=["a", "b"])))
    statuses, stored = ClaimStatuses(), node.api.claims[claim.namespace, claim.name]

    def apply(manager, *devices, uid=claim.uid):
        entries = [{"driver": DRIVER, "pool": "node-1", "device": device} for device in devices]
        sent = {"metadata": {"uid": uid}, "status": {"devices": entries}}
        statuses.store(stored, statuses.merge(stored, sent, manager, False, node.api.release), sent, manager)
        return [entry["device"] for entry in claim.status.get("devices", [])]

    assert [apply("x", "a"), apply("y", "b"), apply("x")] == [["a"], ["a", "b"], ["b"]]
    with pytest.raises(ApiError, match="'c'") as unallocated:
        apply("x", "c")
    with pytest.raises(ApiError, match=claim.uid) as other_claim:
        apply("x", "a", uid="another")
    assert (unallocated.value.code, other_claim.value.code) == (422, 409)
