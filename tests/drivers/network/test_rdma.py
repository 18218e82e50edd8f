"""Which RDMA nodes come with an interface or a network, and where the RDMA device is meanwhile."""

import asyncio
import threading
from pathlib import Path

import pytest
import yaml

import devlet
from devlet.agent.host import NodeHost
from devlet.config import load_config
from devlet.drivers.network import Networks, rdma_netlink, survey
from devlet.drivers.network.rdma_moves import RdmaMoves
from devlet.drivers.network.rdma_netlink import NODE
from devlet.model.errors import ConfigError
from devlet.platform.root import HostRoot
from devlet.sim import PodFailure
from tests.drivers.network.pretend import NAME, chain, entry, start, wants
from tests.drivers.network.rdma_cards import Cards
from tests.drivers.network.test_in_the_agent import shown

VERBS = ["rdma_cm", "uverbs0"]
ALL = ["issm0", "rdma_cm", "umad0", "uverbs0"]


@pytest.fixture
def cards(tmp_path, kernel, monkeypatch):
    return Cards(tmp_path / "host-1", kernel, monkeypatch)


def fast(rdma=None):
    return {"interfaces": {"fast": {"names": ["ens*"], **({"rdma": rdma} if rdma else {})}}}


def lab(parent="ens1", **more):
    return {"networks": {"lab": {"config": chain(cniVersion="1.0.0"), "parent": parent, **more}}}


def host_of(cards):
    return NodeHost("node-1", HostRoot(cards.tree.root), "/var/lib/driver")


def driver_with(cards, settings):
    driver = Networks()
    driver.settings, driver.host = entry(**settings).settings, host_of(cards)
    return driver


def offered(cards, settings):
    """For each device, its fault or else the names of its nodes."""
    devices = [each for each in driver_with(cards, settings).discover() if isinstance(each, devlet.Device)]
    return [each.fault or sorted(Path(node.host_path).name for node in each.edits.device_nodes) for each in devices]


def nodes_in(pod):
    return sorted(Path(path).name for path in pod.given["main"].device_nodes)


@pytest.mark.parametrize(("rdma", "nodes"), [(None, VERBS), ("verbs", VERBS), ("management", ALL), ("none", [])])
def test_interface_comes_with_the_nodes_of_its_own_card(cards, rdma, nodes):
    cards.add("ens1")
    cards.add("uplink")
    assert offered(cards, fast(rdma)) == [nodes]


def test_verbs_that_reach_further_than_the_interface_must_be_asked_for(cards):
    cards.add("ens1", "uplink")
    cards.add("ens2", link_layer="InfiniBand")
    assert offered(cards, fast()) == [[], []]
    assert offered(cards, fast("verbs")) == [VERBS, ["rdma_cm", "uverbs1"]]

    cards.make_exclusive()
    two_ports, one_port = offered(cards, fast("verbs"))
    assert "other ports" in two_ports and one_port == ["rdma_cm", "uverbs1"]


def test_interface_without_rdma_has_a_fault_only_where_rdma_is_asked_for(cards, kernel):
    cards.unregister(cards.devices[cards.add("ens1")])
    kernel.add("ens2", kind="veth")
    assert offered(cards, fast()) == [[], []]
    assert ["ib_uverbs" in fault for fault in offered(cards, fast("verbs"))] == [True, True]


def test_interface_whose_rdma_device_is_in_an_unknown_namespace_has_a_fault(cards):
    cards.change(cards.add("ens1"), namespace=Path("/elsewhere"))
    assert "mlx5_0 is in another" in offered(cards, fast())[0]


def test_network_has_rdma_only_on_request_and_only_in_shared_mode(cards, kernel):
    cards.add("ens1")
    assert [offered(cards, lab(**more)) for more in ({}, {"rdma": "verbs"}, {"rdma": "management"})] == [
        [[]],
        [VERBS],
        [ALL],
    ]
    kernel.add("plain")
    assert "no RDMA device" in offered(cards, lab("plain", rdma="verbs"))[0]
    cards.make_exclusive()
    assert "exclusive" in offered(cards, lab(rdma="verbs"))[0]


def test_network_finds_the_card_under_a_vlan_on_a_bond(cards, kernel):
    cards.add("ens1")
    kernel.add("bond0", kind="bond")
    kernel.add("bond0.7", kind="vlan", lower=kernel.on_node["bond0"].index)
    kernel.add("ens1", master=kernel.on_node["bond0"].index)
    assert offered(cards, lab("bond0.7", rdma="verbs")) == [VERBS]


def test_interface_that_two_resources_list_is_still_one_port(cards):
    cards.add("ens1")
    assert offered(cards, {"interfaces": {"a": {"names": ["ens1"]}, "b": {"names": ["ens*"]}}})[0] == VERBS


async def test_rdma_device_goes_with_its_interface_or_to_shares_but_not_to_both(node, cards, tmp_path):
    cards.add("ens1")
    pool = "hca: {shares: 2, selectors: {vendors: ['15b3']}}"
    (tmp_path / "shared.yaml").write_text(f"drivers: [{{type: host, preset: shared-rdma, resources: {{{pool}}}}}]")
    await start(node, entry(**fast()))
    await node.start_agent(*load_config(tmp_path / "shared.yaml"))

    pod = await node.run_pod(claims=[node.claim(wants("fast"))])
    with pytest.raises(PodFailure):
        await node.run_pod(limits={"rdma/hca": 1})
    await node.delete_pod(pod)

    await node.until(lambda: node.healthy("rdma/hca"))
    await node.run_pod(limits={"rdma/hca": 1})
    await node.until(lambda: not node.published(NAME))


def test_network_with_rdma_needs_a_parent():
    with pytest.raises(ConfigError, match=r"rdma.*parent"):
        entry(**lab("", rdma="verbs"))


def test_doctor_names_the_missing_module_and_checks_the_memory_lock_only_with_rdma(cards):
    def fixes(rdma):
        return {each.check: each.fix for each in driver_with(cards, fast(rdma)).check_node()}

    card = cards.devices[cards.add("ens1")]
    assert (fixes(None), fixes("none")) == ({"rdma-modules": None, "memory-lock": None}, {})
    cards.tree.remove("/dev/infiniband/rdma_cm")
    assert "rdma_ucm" in fixes(None)["rdma-modules"]
    cards.unregister(card)
    assert "ib_uverbs" in fixes("verbs")["rdma-modules"] and fixes(None) == {}


async def test_in_shared_mode_the_device_stays_and_a_claim_cannot_ask_for_more(node, cards):
    cards.add("ens1")
    await start(node, entry(**fast()))
    greedy = node.create_pod(claims=[node.claim(wants("fast", rdma="management"))])
    with pytest.raises(PodFailure, match="rdma"):
        await node.sync_pod(greedy)
    await node.delete_pod(greedy)

    pod = await node.run_pod(claims=[node.claim(wants("fast"))])
    assert (nodes_in(pod), cards.names_in(NODE)) == (VERBS, {0: "mlx5_0"})


async def test_container_does_not_restart_while_its_rdma_device_is_gone(node, cards):
    cards.add("ens1")
    await start(node, entry(**fast()))
    pod = await node.run_pod(claims=[node.claim(wants("fast"))])
    cards.unregister(cards.devices[0])
    await node.until(lambda: "RDMA device has gone" in node.cdi_files()[0].read_text())
    with pytest.raises(PodFailure, match="RDMA device has gone"):
        await node.restart_container(pod)

    cards.change(0)
    await node.until(lambda: "RDMA device has gone" not in node.cdi_files()[0].read_text())
    assert nodes_in(await node.sync_pod(pod)) == VERBS


async def sync_pod(node, pod):
    """The runtime may look for a node while its device moves. The kubelet then tries again."""
    while True:
        try:
            return await node.sync_pod(pod)
        except PodFailure as failure:
            if "failed to stat" not in str(failure):
                raise
            await asyncio.sleep(0.02)


async def run_pod(node, name="", **spec):
    return await sync_pod(node, node.create_pod(name, **spec))


@pytest.fixture
async def exclusive(node, cards):
    cards.add("ens1")
    cards.make_exclusive()
    await start(node, entry(**fast()))


async def test_device_moves_into_one_pod_at_a_time_and_comes_back_under_its_name(node, cards, exclusive):
    claim = node.claim(wants("fast"))
    first = await run_pod(node, "first", claims=[claim])
    namespace = cards.devices[0].namespace
    assert namespace != NODE and nodes_in(first) == VERBS

    second = node.create_pod(claims=[claim])
    with pytest.raises(PodFailure, match="pod first "):
        await sync_pod(node, second)
    assert cards.devices[0].namespace == namespace

    cards.change(0, name="mine")
    await node.delete_pod(first)
    await node.until(lambda: cards.devices[0].namespace not in (NODE, namespace))
    await node.delete_pod(second)
    assert cards.names_in(NODE) == {0: "mlx5_0"}


async def test_container_gets_the_node_that_the_device_has_after_the_move(node, cards):
    other = cards.add("uplink")
    cards.add("ens1")
    cards.unregister(cards.devices[other])
    cards.make_exclusive()
    await start(node, entry(**fast()))
    assert nodes_in(await run_pod(node, claims=[node.claim(wants("fast"))])) == VERBS


@pytest.mark.parametrize("moved", [False, True])
async def test_move_is_finished_and_undone_after_a_crash(node, cards, exclusive, monkeypatch, moved):
    tried = []

    def interrupted(*arguments):
        if moved:
            cards.move(*arguments)
        tried.append(arguments)
        raise devlet.NotYet("interrupted")

    def fail(*_):
        raise devlet.NotYet("interrupted")

    monkeypatch.setattr(rdma_netlink, "move", interrupted)
    monkeypatch.setattr(rdma_netlink, "names_in", lambda namespace: (fail if tried else cards.names_in)(namespace))
    pod = node.create_pod(claims=[claim := node.claim(wants("fast"))])
    with pytest.raises(PodFailure, match="interrupted"):
        await sync_pod(node, pod)
    await node.kill_agent()
    monkeypatch.setattr(rdma_netlink, "move", cards.move)
    monkeypatch.setattr(rdma_netlink, "names_in", cards.names_in)
    await start(node, entry(**fast()))

    await node.until(lambda: shown(node, claim))
    await sync_pod(node, pod)
    assert cards.devices[0].namespace == tried[0][-1] and nodes_in(pod) == VERBS
    await node.delete_pod(pod)
    assert cards.names_in(NODE) == {0: "mlx5_0"}


async def test_release_waits_for_a_namespace_that_outlives_its_pod(node, cards, exclusive, monkeypatch):
    kernel_is_busy, looks, take_back = threading.Lock(), [], RdmaMoves.take_back

    def look(moves):
        with kernel_is_busy:
            looks.append(moves)
            take_back(moves)

    monkeypatch.setattr(RdmaMoves, "take_back", look)
    pod = await run_pod(node, claims=[node.claim(wants("fast"))])
    cards.change(0, name="mine", namespace=Path("/kept-alive"))
    deleting = asyncio.create_task(node.delete_pod(pod))
    await node.until(lambda: len(looks) > 1)
    assert not deleting.done()

    with kernel_is_busy:
        cards.change(0, namespace=NODE)
    await deleting
    assert cards.names_in(NODE) == {0: "mlx5_0"}


async def test_device_that_cannot_move_fails_the_pod_only_where_rdma_is_asked_for(node, cards, exclusive, caplog):
    cards.movable = False
    await node.delete_pod(await run_pod(node, claims=[node.claim(wants("fast"))]))
    assert "immovable" in caplog.text

    await node.stop_agent()
    await start(node, entry(**fast("verbs")))
    with pytest.raises(PodFailure, match="immovable"):
        await run_pod(node, claims=[node.claim(wants("fast"))])


def test_survey_lists_functions_and_rdma_devices_and_suggests_no_management_node(cards):
    cards.add("ens1")
    cards.add("ens1v0")
    card, function = (f"/sys/devices/pci0000:00/0000:03:00.{number}" for number in (0, 1))
    cards.tree.path(f"{card}/sriov_totalvfs").write_text("8\n")
    cards.tree.link(f"{card}/virtfn0", "../0000:03:00.1")
    cards.tree.link(f"{function}/physfn", "../0000:03:00.0")

    functions, shared = found = survey.survey(host_of(cards))
    assert "1 of 8" in functions.description and "0000:03:00.1 (ens1v0, mlx5_1)" in functions.description
    assert shared.nodes == ("/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm")
    network, host = yaml.safe_load(survey.example_entry(found))
    assert offered(cards, {"interfaces": network["interfaces"]}) == [["rdma_cm", "uverbs1"]]
    assert host["resources"] == {"rdma-mlx5-0": {"shares": 100, "selectors": {"ifNames": ["ens1"]}}}

    cards.make_exclusive()
    assert yaml.safe_load(survey.example_entry(survey.survey(host_of(cards)))) == [network]
