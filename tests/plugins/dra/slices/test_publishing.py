import gc
import weakref
from dataclasses import replace

import pytest

import devlet
from devlet.config import entry_for
from devlet.kube.client import _Connection
from devlet.sim import SHORT_TIMING
from devlet.sim.controlplane.apiserver import ApiError

NAME = "gpu.example.com"
# With the checks for a stalled watch off, only the watch can tell the agent of a change.
WATCH_ONLY = replace(SHORT_TIMING, wipe_window=0, wipe_check=3600)
RETURN_SECONDS = 10


def gpus(count):
    return [devlet.Device(f"gpu-{n}", "gpu", capacity={"memory": "1024Mi", "cores": 1000}) for n in range(count)]


class Rack:
    """The hardware behind a driver, which a test can change."""

    def __init__(self, devices):
        self.devices, self.scans = devices, 0
        rack = self

        class Gpu(devlet.Driver):
            name = NAME

            async def discover(self):
                rack.running, rack.scans = self, rack.scans + 1
                return list(rack.devices)

        self.driver = Gpu

    async def change(self, node, devices):
        self.devices, scans = devices, self.scans
        self.running.changed()
        await node.until(lambda: self.scans > scans)


async def start(node, devices, **options):
    rack = Rack(devices)
    rack.agent = await node.start_agent(rack.driver, api="dra", **options)
    return rack


async def published(node, count):
    await node.until(lambda: len(node.published(NAME)) == count, RETURN_SECONDS)


@pytest.mark.parametrize("version", ["1.31.4", "1.32.3", "1.33.4", "1.34.3"])
async def test_device_is_published_with_its_attributes_and_stays_as_it_is_across_a_restart(make_node, version):
    node = await make_node(version)
    node.watcher.wipe_seconds = 3600
    attributes = {"model": "a100", "cores": 8, "ecc": True, "firmware": devlet.Version("1.2.0")}
    devices = [devlet.Device("gpu-0", "gpu", attributes=attributes, capacity={"memory": "1024Mi", "lanes": 1000})]
    await start(node, devices)
    [item] = node.slices()
    assert item["spec"]["pool"]["name"] == item["spec"]["nodeName"] == "node-1"
    assert item["metadata"]["ownerReferences"][0]["uid"] == node.api.node["metadata"]["uid"]
    assert node.published(NAME)["gpu-0"] == {
        "name": "gpu-0",
        "attributes": {
            "id": {"string": "gpu-0"},
            "resource": {"string": "gpu"},
            "model": {"string": "a100"},
            "cores": {"int": 8},
            "ecc": {"bool": True},
            "firmware": {"version": "1.2.0"},
        },
        "capacity": {"memory": {"value": "1Gi"}, "lanes": {"value": "1k"}},
    }
    await node.stop_agent()
    await start(node, devices)
    assert node.slices() == [item]
    assert len(node.api.writes()) == 1


async def test_nothing_is_published_until_the_kubelet_has_registered_the_driver(node):
    node.watcher.to_ignore = 1000
    rack = await start(node, gpus(1), wait=False)
    await node.until(lambda: node.watcher.to_ignore < 999)  # a whole attempt has come and gone
    assert rack.scans and not node.api.writes()
    node.watcher.to_ignore = 0
    await published(node, 1)


async def test_driver_without_devices_publishes_one_empty_slice(node):
    await start(node, [])
    [item] = node.slices()
    assert "devices" not in item["spec"]


async def test_many_devices_are_split_over_slices_that_grow_and_shrink_as_one_pool(node):
    rack = await start(node, gpus(300))
    assert len(node.published(NAME)) == 300
    assert len(node.api.writes()) == len(node.slices()) >= 3
    for count in (600, 2):
        await rack.change(node, gpus(count))
        await published(node, count)
        await node.until(lambda: len(node.slices()) == node.slices()[0]["spec"]["pool"]["resourceSliceCount"])
    assert len(node.slices()) == 1
    assert all(call.status < 300 for call in node.api.writes())


async def test_no_change_writes_nothing_and_one_devices_change_rewrites_one_slice(node):
    devices = gpus(300)
    rack = await start(node, devices)
    node.api.calls.clear()
    await rack.change(node, devices)
    await rack.change(node, devices[::-1])
    devices[150] = replace(devices[150], attributes={"hot": True})
    await rack.change(node, devices)
    await node.until(lambda: "hot" in node.published(NAME).get("gpu-150", {}).get("attributes", {}))
    await node.stop_agent()
    assert [call.verb for call in node.api.writes()] == ["update"]


async def test_id_that_is_no_dns_label_gets_a_valid_name_of_its_own(node):
    await start(node, [devlet.Device(name, "gpu") for name in ("0000:01:00.0", "0000_01_00_0", "é" * 100)])
    assert len(node.published(NAME)) == 3


async def test_drivers_in_one_agent_leave_each_others_slices_alone(node):
    first, second = Rack(gpus(1)), Rack(gpus(2))
    await node.start_agent(first.driver, entry_for(second.driver, name="other.example.com"), api="dra")
    assert (len(node.published(NAME)), len(node.published("other.example.com"))) == (1, 2)
    assert [call.verb for call in node.api.writes()] == ["create", "create"]


async def test_slices_deleted_just_after_their_creation_return(node):
    await start(node, gpus(200), wait=False, timing=WATCH_ONLY)
    for _ in range(5):
        await node.until(node.slices, RETURN_SECONDS)
        node.wipe_slices()
    await published(node, 200)


async def test_slice_that_someone_edits_is_put_right(node):
    await start(node, gpus(2), timing=WATCH_ONLY)
    [item] = node.slices()
    node.api.slices.update(item["metadata"]["name"], item | {"spec": item["spec"] | {"devices": []}})
    await published(node, 2)


async def test_slices_that_the_kubelet_deletes_during_a_stalled_watch_return(node):
    await start(node, gpus(2))
    await node.until(lambda: node.api.slices.watches)
    node.api.stall_watches()
    await node.restart_kubelet()
    await published(node, 2)


async def test_slices_return_after_a_late_wipe_that_a_stalled_watch_hides(node):
    await start(node, gpus(2), timing=replace(SHORT_TIMING, wipe_window=3600))
    for _ in range(2):
        await node.until(lambda: node.api.slices.watches)
        node.api.stall_watches()
        node.wipe_slices()
        await published(node, 2)


async def test_connection_of_a_broken_watch_is_freed_without_the_garbage_collector(node, request):
    await start(node, gpus(2), timing=WATCH_ONLY)
    await node.until(lambda: node.api.slices.watches)
    connections = [weakref.ref(each) for each in gc.get_objects() if isinstance(each, _Connection) and each.is_open]
    request.addfinalizer(gc.enable)
    gc.disable()

    node.api.go_down()
    await node.until(lambda: not node.api.slices.watches)
    node.api.come_back()
    node.wipe_slices()
    await published(node, 2)

    assert connections
    await node.until(lambda: not any(each() for each in connections))


async def test_slices_deleted_while_the_watch_has_expired_return(node):
    await start(node, gpus(2), timing=WATCH_ONLY)
    await node.until(lambda: node.api.slices.watches)
    node.api.expire_watches()
    node.wipe_slices()
    await published(node, 2)


async def test_slices_deleted_as_the_token_rotates_return(node):
    await start(node, gpus(2), timing=WATCH_ONLY)
    node.api.rotate_token()
    node.wipe_slices()
    await published(node, 2)


async def test_slices_deleted_while_the_api_server_is_out_of_reach_return(node, caplog):
    await start(node, gpus(2), timing=WATCH_ONLY)
    node.api.go_down()
    node.wipe_slices()
    await node.until(lambda: "cannot reach the API server" in caplog.text)
    node.api.come_back()
    await published(node, 2)


@pytest.mark.parametrize(("verb", "status"), [("watch", 401), ("watch", 403), ("watch", 404), ("create", 404)])
async def test_request_that_keeps_failing_is_reported_once(node, caplog, monkeypatch, verb, status):
    authorize, refused = node.api._authorize, []

    def refuse(call, request):
        if (call.verb, call.resource) == (verb, "resourceslices"):
            refused.append(call)
            raise ApiError(status, "Refused", "the proxy says no")
        authorize(call, request)

    monkeypatch.setattr(node.api, "_authorize", refuse)
    await start(node, gpus(2), wait=False, timing=replace(WATCH_ONLY, sweep=0.01, first_retry=0.002))
    await node.until(lambda: len(refused) > 6)
    assert caplog.text.count("the proxy says no") == 1


async def test_missing_right_is_named_and_keeps_the_agent_unready_until_it_is_granted(node, caplog):
    node.api.forbid("create", "resourceslices")
    rack = await start(node, gpus(2), wait=False)
    await node.until(lambda: 'cannot create resource "resourceslices"' in caplog.text)
    assert rack.agent.agent.unready()
    node.api.allow("create", "resourceslices")
    await rack.agent.ready()
    assert len(node.published(NAME)) == 2
