"""The two commands of CNI 1.1 that are about a whole network."""

import json
import shutil

import pytest

from devlet.agent.host import NodeHost
from devlet.drivers.network import driver
from devlet.drivers.network.chains import chain_of
from devlet.drivers.network.cni import Cni
from devlet.drivers.network.garbage import collect_garbage, without_gc
from devlet.platform.root import HostRoot
from tests.drivers.network.pretend import NAME, chain, entry, start, wants

TWO = chain({"type": "main"}, {"type": "tuner"})


@pytest.fixture
def host(tmp_path):
    return NodeHost("node-1", HostRoot(tmp_path / "host-1"), "/var/lib/driver")


def collect(host):
    return collect_garbage(host, Cni(host, ["/opt/cni/bin"], 30), chain_of(TWO))


def collections(plugins):
    return [call for call in plugins.all_calls if call.command == "GC"]


def valid(call):
    assert call.config["cni.dev/attachments"] == call.config["cni.dev/valid-attachments"]
    return {(each["containerID"], each["ifname"]) for each in call.config["cni.dev/valid-attachments"]}


async def test_network_is_off_offer_while_a_plugin_says_that_it_cannot_serve(node, plugins, monkeypatch, caplog):
    monkeypatch.setattr(driver, "_STATUS_SECONDS", 0.05)
    monkeypatch.setattr(driver, "_FAILED_STATUS_SECONDS", 0.05)

    def offered():
        return {each["name"] for item in node.slices() for each in item["spec"]["devices"] if not each.get("taints")}

    plugins.refuse("tuner", "STATUS", code=50, msg="no daemon")
    old = {**TWO, "cniVersion": "1.0.0", "name": "old"}
    await start(node, entry(networks={"lab": {"config": TWO, "shares": 1}, "old": {"config": old, "shares": 1}}))
    assert await node.until(offered) == {"old"}
    assert "no daemon" in caplog.text

    plugins.on("tuner", "STATUS", "")
    await node.until(lambda: offered() == {"lab", "old"})
    plugins.refuse("main", "STATUS", code=51, msg="no uplink")
    await node.until(lambda: offered() == {"old"})
    assert {call.config["name"] for call in plugins.all_calls} == {"lab"}


async def test_gc_at_start_keeps_the_attachments_of_every_entry_even_without_a_ledger(node, plugins):
    entries = [entry(name, networks={"lab": {"config": chain()}}) for name in (NAME, "other.example.com")]
    agent = await start(node, *entries)
    await node.until(lambda: collections(plugins))
    gone, *_ = [await node.run_pod(claims=[node.claim(wants(driver=each.name))]) for each in (entries[0], *entries)]
    await node.delete_pod(gone)
    added = [(call.container, call.name) for call in plugins.calls if call.command == "ADD"]
    await agent.stop()
    shutil.rmtree(node.path(f"/var/lib/kubelet/plugins/{NAME}"))
    plugins.take()

    await start(node, entries[0])

    [call] = await node.until(lambda: collections(plugins))
    assert valid(call) >= set(added[1:])
    assert added[0] not in valid(call)


async def test_only_networks_of_version_1_1_that_allow_it_get_gc(node, plugins):
    configs = {"off": chain(disableGC=True), "old": chain(cniVersion="1.0.0"), "on": chain()}
    await start(node, entry(networks={name: {"config": {**each, "name": name}} for name, each in configs.items()}))
    await node.until(lambda: collections(plugins))
    await node.delete_pod(await node.run_pod(claims=[node.claim(wants("on"))]))
    assert [call.config["name"] for call in collections(plugins)] == ["on"]


def test_gc_keeps_another_runtimes_attachments_and_goes_on_after_a_failure(host, plugins, caplog):
    for folder, network, container in [("results", "lab", "a"), ("multus/results", "lab", "b"), ("results", "x", "c")]:
        host.path(f"/var/lib/cni/{folder}").mkdir(parents=True, exist_ok=True)
        cached = json.dumps({"containerId": container, "ifName": "net1"})
        host.path(f"/var/lib/cni/{folder}/{network}-{container}-net1").write_text(cached)
    plugins.refuse("main", "GC", code=11, msg="it is locked")

    assert collect(host)

    kept = {("a", "net1"), ("b", "net1")}
    assert [(call.plugin, valid(call)) for call in collections(plugins)] == [("main", kept), ("tuner", kept)]
    assert "it is locked" in caplog.text


@pytest.mark.parametrize("text", ["", "{}"])
def test_gc_does_not_run_if_another_runtimes_record_cannot_be_read(host, plugins, caplog, text):
    host.path("/var/lib/cni/results").mkdir(parents=True)
    host.path("/var/lib/cni/results/lab-a-net1").write_text(text)
    collect(host)
    assert (collections(plugins), len(caplog.records)) == ([], 1)


@pytest.mark.parametrize("command", ["ADD", "DEL"])
async def test_gc_does_not_run_during_an_add_or_a_del(node, host, plugins, tmp_path, command):
    await start(node, entry(networks={"lab": {"config": chain(disableGC=True)}}))
    lock = host.path("/run/devlet/network-locks/lab")
    plugins.on("main", command, f"flock --nonblock {lock} true; echo $? >{tmp_path}/locked")
    await node.delete_pod(await node.run_pod(claims=[node.claim(wants())]))
    assert (tmp_path / "locked").read_text() == "1\n"
    with without_gc(host, TWO):
        assert not collect(host)
    assert collections(plugins) == []
