import asyncio
import http.client
import json
from urllib.parse import urlsplit

import pytest

from devlet.sim import Request, Unschedulable
from devlet.sim.controlplane.schema import canonical

SLICES = "/apis/resource.k8s.io/v1/resourceslices"


async def call(node, method, path, body=None, token=None):
    """The status, and the JSON of each line, fetched by a client that shares no code with the server."""

    def fetch():
        connection = http.client.HTTPConnection(urlsplit(node.api.url).netloc, timeout=20)
        headers = {"Authorization": f"Bearer {token or node.api.token}", "Content-Type": "application/json"}
        if method == "PATCH":
            headers["Content-Type"] = "application/merge-patch+json"
        try:
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, *map(json.loads, response.read().splitlines())
        finally:
            connection.close()

    return await asyncio.to_thread(fetch)


def a_slice(devices=({"name": "a"},), version="v1", driver="example.com", **pool):
    pool = {"name": "node-1", "generation": 1, "resourceSliceCount": 1} | pool
    return {
        "apiVersion": f"resource.k8s.io/{version}",
        "kind": "ResourceSlice",
        "metadata": {"generateName": "node-1-"},
        "spec": {"driver": driver, "nodeName": "node-1", "pool": pool, "devices": list(devices)},
    }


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
    ("devices", "reason"),
    [
        ([{"name": f"d{n}"} for n in range(129)], "at most 128"),
        ([{"name": "A_1"}], "RFC 1123"),
        ([{"name": "a"}] * 2, "Duplicate"),
        ([{"name": "a", "attributes": {"a-b": {"int": 1}}}], "C identifier"),
        ([{"name": "a", "attributes": {"a": {"string": "é" * 33}}}], "64 bytes"),
        ([{"name": "a", "attributes": {"a": {"version": "v1.0.0"}}}], "v1.0.0"),
        ([{"name": "a", "attributes": {f"a{n}": {"int": 1} for n in range(33)}}], "exceed 32"),
        ([{"name": "a", "basic": {}}], "unknown field"),
    ],
)
async def test_slice_that_kubernetes_would_not_take_is_refused(node, devices, reason):
    status, answer = await call(node, "POST", SLICES, a_slice(devices))
    assert status in (400, 422)
    assert reason in answer["message"]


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
