"""The shared RDMA plugin's config on a simulated node."""

import shutil

import pytest

from devlet.sim import PodFailure, Request
from tests.drivers.sriov.conftest import PF, shared, sriov

DRIVER = "shared-rdma.rdma"
SECOND = "0000:02:00.0"
IDS = ["0", "1", "2"]


@pytest.fixture(autouse=True)
def _cards(nics):
    nics.nic(SECOND, None, "15b3:1017", "mlx5_core", class_="020700")
    nics.interface(SECOND, "ib0", type=32)
    nics.rdma(PF, 0)
    nics.rdma(SECOND, 1)


def nodes_of(*numbers, kinds=("uverbs", "umad", "issm")):
    return {"/dev/infiniband/rdma_cm", *(f"/dev/infiniband/{kind}{n}" for kind in kinds for n in numbers)}


@pytest.mark.parametrize(
    ("keys", "numbers"),
    [
        ({"devices": ["ens1", "ib0", "uplink"]}, [0, 1]),
        ({"selectors": {"vendors": ["8086"]}}, [0]),
        ({"selectors": {"deviceIDs": ["1017"], "drivers": ["mlx5_core"]}}, [1]),
        ({"selectors": {"ifNames": ["ens1", "ib0"], "linkTypes": ["infiniband"]}}, [1]),
    ],
)
async def test_each_share_has_the_nodes_of_all_matching_nics(node, start, keys, numbers):
    assert await start(shared(hca=keys)) == {"rdma/hca": IDS}
    for asks in ({"limits": {"rdma/hca": 1}}, {"claims": [node.claim(Request(DRIVER))]}):
        assert set((await node.run_pod(**asks)).main.device_nodes) == nodes_of(*numbers)


async def test_own_format_gives_management_nodes_only_on_request(node, start):
    await start(
        "drivers: [{type: host, preset: shared-rdma, resources: {a: {shares: 2, selectors: {ifNames: [ib0]}}}}]"
    )
    assert set((await node.run_pod(limits={"rdma/a": 1})).main.device_nodes) == nodes_of(1, kinds=["uverbs"])


async def test_attributes_are_those_that_the_nics_have_in_common(node, start):
    await start(shared(one={"devices": ["ib0"]}, two={"devices": ["ib0", "ens1"]}))
    devices = await node.until(lambda: node.published(DRIVER))
    standard = {
        each["attributes"]["resource"]["string"]: {key.partition("/")[2] for key in each["attributes"] if "/" in key}
        for each in devices.values()
    }
    assert standard == {"one": {"pciBusID", "pcieRoot"}, "two": {"pcieRoot"}}


@pytest.mark.parametrize("cause", ["exclusive mode", "no rdma_cm", "no shares"])
async def test_nothing_is_offered_where_the_plugin_offers_nothing(nics, start, cause):
    if cause == "exclusive mode":
        nics.add("/sys/module/ib_core/parameters/netns_mode")
        nics.path("/sys/module/ib_core/parameters/netns_mode").write_text("N\n")
    elif cause == "no rdma_cm":
        nics.remove("/dev/infiniband/rdma_cm")
    assert await start(shared(hca={"devices": ["ib0"], "rdmaHcaMax": 0 if cause == "no shares" else 3})) == {}


async def test_adopted_pod_keeps_its_nic_from_an_exclusive_entry_but_not_from_another_shared_resource(node, start):
    configs = shared(a={"devices": ["ib0"]}, b={"devices": ["ib0"]}), sriov(whole={"vendors": ["15b3"]})
    await start(configs[0])
    pod = await node.run_pod(limits={"rdma/a": 1})
    await node.stop_agent()
    for folder in (DRIVER, "_devlet"):
        shutil.rmtree(node.path(f"/var/lib/kubelet/plugins/{folder}"))

    await start(*configs)

    await node.until(lambda: not node.healthy("intel.com/whole"))
    assert sorted(node.healthy("rdma/a")) == sorted(node.healthy("rdma/b")) == IDS
    await node.delete_pod(pod)
    await node.until(lambda: node.healthy("intel.com/whole"))


async def test_share_keeps_its_verbs_node_from_a_rule_that_gives_it_to_one_pod(node, start):
    by_path = "drivers: [{type: host, name: a.example.com, resources: {verbs: {path: /dev/infiniband/uverbs1}}}]"
    assert "a.example.com/verbs" in await start(shared(hca={"devices": ["ib0"]}), by_path)
    await node.run_pod(limits={"rdma/hca": 1})
    with pytest.raises(PodFailure):
        await node.run_pod(limits={"a.example.com/verbs": 1})
