import asyncio
import os
import threading
from dataclasses import replace

import pytest

import devlet
from devlet.config import entry_for
from devlet.kubelet.server import RpcError
from devlet.sim import SHORT_TIMING, Container, PodFailure
from tests.boards import NAME, ONE, RESOURCE, Boards, board, ids, raising


async def test_container_gets_its_devices_edits_and_what_prepare_returns(node):
    node.path("/dev").mkdir(exist_ok=True)
    node.path("/dev/fpga0").touch()
    node.path("/opt/sdk").mkdir(parents=True)
    edits = devlet.Edits(
        env={"A": "b c"},
        device_nodes=[devlet.DeviceNode("/dev/fpga0", "/dev/fpga", permissions="r")],
        mounts=[devlet.Mount("/opt/sdk", read_only=True)],
        annotations={"note": "x"},
    )
    boards = Boards([board("b0", edits=edits)])
    await node.start_agent(boards.entry())

    given = (await node.run_pod(limits=ONE)).main

    assert given.env == {"A": "b c", "BITSTREAM": "idle"}
    assert given.annotations == {"note": "x"}
    assert (given.device_nodes["/dev/fpga"].host_path, given.device_nodes["/dev/fpga"].permissions) == (
        "/dev/fpga0",
        "r",
    )
    assert (given.mounts["/opt/sdk"].host_path, given.mounts["/opt/sdk"].read_only) == ("/opt/sdk", True)
    [allocation] = boards.allocations("prepare")
    assert (allocation.api, allocation.claim, ids(allocation.exclusive)) == ("device-plugin", None, ["b0"])


async def test_list_has_a_slot_for_each_share_with_health_and_numa_node(node):
    devices = [
        board("b0", shares=2, numa_node=1),
        board("b1", fault="too hot"),
        board("b2", shares=2, slot_ids=["x", "y"], numa_node=-1),
    ]
    await node.start_agent(Boards(devices).entry())

    listed = node.device_plugins.devices[RESOURCE].values()

    assert {(d.ID, d.health, *(n.ID for n in d.topology.nodes)) for d in listed} == {
        ("b0::0", "Healthy", 1),
        ("b0::1", "Healthy", 1),
        ("b1", "Unhealthy"),
        ("x", "Healthy"),
        ("y", "Healthy"),
    }


async def test_domain_replaces_the_drivers_name_in_the_resource(node):
    await node.start_agent(Boards().entry(domain="old.example.com"))
    assert node.healthy("old.example.com/board") == ["b0", "b1"]


async def test_unknown_id_fails_that_call_alone(node):
    await node.start_agent(Boards().entry())
    with pytest.raises(RpcError, match=f"{RESOURCE}.*b9") as refusal:
        await node.device_plugins.allocate(RESOURCE, ["b0", "b9"])
    assert refusal.value.code == "NOT_FOUND"
    assert (await node.run_pod(limits={RESOURCE: 2})).phase == "Running"


async def test_rejected_prepare_fails_the_pod_with_its_reason_and_is_released(node):
    boards = Boards([board("b0")], on_prepare=raising(devlet.Rejected("no licence")))
    await node.start_agent(boards.entry())

    with pytest.raises(PodFailure, match="no licence"):
        await node.run_pod(limits=ONE)
    boards.on_prepare = lambda allocation: None
    await node.until(lambda: "DeviceRecovered" in str(node.api.events) and node.healthy(RESOURCE))
    await node.run_pod(limits=ONE)

    assert boards.history() == ["prepare b0", "release b0", "prepare b0"]


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (devlet.Edits(groups=[20]), "groups.*api: dra"),
        (devlet.Edits(oci_hooks=[devlet.OciHook("poststop", ["/bin/true"])]), "oci_hooks.*api: dra"),
        (devlet.Edits(env={"N": 3}), r"\bN\b.*\b3\b"),
        ({"env": {}}, r"devlet\.Edits"),
    ],
)
async def test_edits_that_cannot_be_delivered_fail_loudly(node, result, reason):
    await node.start_agent(Boards(on_prepare=lambda allocation: result).entry())
    with pytest.raises(PodFailure, match=reason):
        await node.run_pod(limits=ONE)


async def test_init_containers_devices_and_the_next_containers_are_one_allocation(node):
    boards = Boards(on_prepare=lambda allocation: devlet.Edits(env={"IDS": ",".join(sorted(ids(allocation.devices)))}))
    await node.start_agent(boards.entry())

    pod = await node.run_pod(init_containers=[Container("init", ONE)], containers=[Container("main", {RESOURCE: 2})])

    assert pod.main.env == {"HAS_b0": "1", "HAS_b1": "1", "IDS": "b0,b1"}
    assert pod.given["init"].env == {"HAS_b1": "1", "IDS": "b1"}
    assert len({allocation.id for _, allocation in boards.calls}) == 1
    assert not boards.allocations("release")


async def test_shared_devices_are_spread_and_each_is_listed_once(node):
    boards = Boards([board("b0", shares=4), board("b1", shares=4)])
    await node.start_agent(boards.entry())

    await node.run_pod(limits={RESOURCE: 2})
    await node.run_pod(limits={RESOURCE: 4})

    first, second = boards.allocations("prepare")
    assert sorted(ids(first.devices)) == sorted(ids(second.devices)) == ["b0", "b1"]
    assert (len(first.exclusive), len(second.exclusive)) == (2, 0)


@pytest.mark.parametrize(("advice", "expected"), [(lambda found: found[1:2], "b1"), (lambda found: 1 / 0, "b2")])
async def test_drivers_preference_is_followed_and_its_failure_is_harmless(node, advice, expected):
    class Picky(devlet.Driver):
        name = NAME

        def discover(self):
            return [board("b0"), board("b1"), board("b2")]

        def prefer(self, available, required, count):
            return advice(available)

    await node.start_agent(entry_for(Picky))
    assert (await node.run_pod(limits=ONE)).main.device_ids == {RESOURCE: [expected]}


@pytest.mark.skipif(os.geteuid() != 0, reason="mknod needs root")
async def test_device_node_with_numbers_needs_no_host_file(node):
    edits = devlet.Edits(device_nodes=[devlet.DeviceNode(container_path="/dev/channel", major=1, minor=5)])
    await node.start_agent(Boards([board("b0", edits=edits)]).entry())

    [spec] = (await node.device_plugins.allocate(RESOURCE, ["b0"])).devices

    assert spec.container_path == "/dev/channel"
    assert node.path(spec.host_path).stat().st_rdev == os.makedev(1, 5)


async def test_vanished_device_is_listed_unhealthy_before_it_is_dropped(node):
    boards = Boards()
    await node.start_agent(boards.entry())

    boards.become(board("b0"))
    await node.until(lambda: list(node.device_plugins.devices[RESOURCE]) == ["b0"])

    sent = [{d.ID: d.health for d in message.devices}.get("b1") for message in node.device_plugins.lists[RESOURCE]]
    assert sent == ["Healthy", "Unhealthy", None]


async def test_vanished_device_stays_listed_while_an_allocate_is_in_flight(node):
    may_finish = threading.Event()
    boards = Boards(on_prepare=lambda allocation: may_finish.wait(30) and None)
    await node.start_agent(boards.entry(), timing=replace(SHORT_TIMING, departure=0, allocate_wait=30))
    call = asyncio.create_task(node.device_plugins.allocate(RESOURCE, ["b0"]))
    await node.until(lambda: boards.calls)

    boards.become(board("b0"))
    await node.until(lambda: "b1" not in node.healthy(RESOURCE))
    listed = list(node.device_plugins.devices[RESOURCE])
    may_finish.set()
    await call

    assert listed == ["b0", "b1"]
    await node.until(lambda: list(node.device_plugins.devices[RESOURCE]) == ["b0"])


async def test_allocate_that_fails_after_prepare_releases_its_devices_at_once(node):
    boards = Boards([board("b0")], on_prepare=lambda allocation: devlet.Edits(groups=[20]))
    await node.start_agent(boards.entry(), timing=replace(SHORT_TIMING, start_grace=3600))

    with pytest.raises(PodFailure, match="groups"):
        await node.run_pod(limits=ONE)

    await node.until(lambda: boards.history() == ["prepare b0", "release b0"])
