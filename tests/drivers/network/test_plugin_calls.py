"""The hooks, called by hand: what the plugins get, and what is undone when."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import devlet
from devlet.agent.host import NodeHost
from devlet.drivers.network import Networks
from devlet.drivers.network.netlink import Link
from devlet.drivers.network.plans import NetworkParams
from devlet.platform.root import HostRoot
from tests.drivers.network.pretend import NAME, chain, entry

TWO = ({"type": "main", "ipam": {"type": "leases"}}, {"type": "tuner"})


@pytest.fixture
def prepared(tmp_path, plugins, kernel):
    def make(config=None, *, name=NAME, timeout=30, settings=None, **parameters):
        driver = Networks()
        settings = settings or {"networks": {"lab": {"config": config or chain(), "allow": ["address", "mac"]}}}
        driver.name, driver.settings = name, entry(**settings, timeoutSeconds=timeout).settings
        driver.host = NodeHost("node-1", HostRoot(tmp_path / "host-1"), "/var/lib/driver")
        devices = tuple(driver.discover())
        allocation = devlet.Allocation(
            id="a", devices=devices, exclusive=(), params=NetworkParams(**parameters), api="dra"
        )
        sandbox = devlet.Sandbox(id="s1", netns="/run/netns/a", pod_namespace="ns", pod_name="web", pod_uid="u;X=1")
        driver.prepare(allocation)
        return SimpleNamespace(
            attach=lambda: driver.attach(allocation, sandbox),
            detach=lambda **changes: driver.detach(allocation, replace(sandbox, **changes)),
            state=sandbox.state,
        )

    return make


def test_each_plugin_gets_what_the_specification_says(prepared, plugins):
    first = {"type": "main", "own": [1], "name": "other", "capabilities": {"mac": False}, "prevResult": {"by": "me"}}
    config = chain(first, {"type": "tuner", "capabilities": {"mac": True}}, cniVersion="0.4.0")
    pod = prepared({**config, "cniVersions": ["9.0.0", "1.1.0", "1.0.0"]}, address="192.0.2.7", mac="02:00:00:00:00:07")

    pod.attach()
    pod.attach()
    pod.detach(netns="")

    calls = plugins.calls
    assert [(call.command, call.plugin, call.config.get("prevResult", {}).get("by")) for call in calls] == [
        ("ADD", "main", None),
        ("ADD", "tuner", "main"),
        ("CHECK", "main", "tuner"),
        ("CHECK", "tuner", "tuner"),
        ("DEL", "tuner", "tuner"),
        ("DEL", "main", "tuner"),
    ]
    common = {"cniVersion": "1.1.0", "name": "lab"}
    assert calls[0].config == {**common, "type": "main", "own": [1], "runtimeConfig": {"ips": ["192.0.2.7"]}}
    assert calls[4].config["runtimeConfig"] == calls[1].config["runtimeConfig"] == {"mac": "02:00:00:00:00:07"}
    assert [call.netns for call in calls] == ["/run/netns/a"] * 4 + [""] * 2
    args = "IgnoreUnknown=1;K8S_POD_NAMESPACE=ns;K8S_POD_NAME=web;K8S_POD_INFRA_CONTAINER_ID=s1"
    assert {(call.name, call.container, call.path, call.args) for call in calls} == {
        ("net1", "s1", "/opt/cni/bin", args)
    }
    assert pod.state == {}


@pytest.mark.parametrize(
    ("config", "present", "again"),
    [
        (chain(), False, ["CHECK", "DEL", "ADD"]),
        (chain(disableCheck=True), True, []),
        ({"cniVersion": "0.3.1", "name": "lab", "type": "main"}, False, ["DEL", "ADD"]),
    ],
)
def test_repeated_attach_adds_again_only_what_is_broken_and_after_a_del(
    prepared, plugins, kernel, config, present, again
):
    pod = prepared(config, interface="data")
    pod.attach()
    plugins.refuse("main", "CHECK", msg="no such link")
    plugins.on("main", "DEL", "")
    if present:
        kernel.in_pods.add("data")

    pod.attach()

    assert [call.command for call in plugins.calls] == ["ADD", *again]
    cached = [("prevResult" in call.config) for call in plugins.calls if call.command == "DEL"]
    assert all(each == (config["cniVersion"] != "0.3.1") for each in cached)


@pytest.mark.parametrize(
    ("script", "error", "text"),
    [
        ("""echo '{"code": 11, "msg": "full", "details": "try later"}'; exit 1""", devlet.NotYet, "full; try later"),
        ("""echo '{"code": 7, "msg": "no such mode"}'; exit 1""", devlet.Rejected, "no such mode"),
        ("echo 'panic: nil' >&2; exit 2", devlet.NotYet, "panic: nil"),
        ("exit 3", devlet.NotYet, "it ended with status 3"),
        ("echo '[]'; exit 0", devlet.NotYet, "its result is not a JSON object: '[]'"),
    ],
)
def test_failed_add_is_undone_and_gives_the_plugins_words(prepared, plugins, script, error, text):
    pod = prepared(chain(*TWO))
    plugins.on("tuner", "ADD", script)

    with pytest.raises(error, match=re.escape(f"the CNI plugin tuner failed in ADD: {text}")):
        pod.attach()

    assert plugins.take() == ["ADD main net1", "ADD tuner net1", "DEL tuner net1", "DEL main net1"]
    assert pod.state == {}


def test_slow_plugin_is_killed_with_its_children_and_its_del_is_owed(prepared, plugins):
    pod = prepared(timeout=1)
    plugins.on("main", "ADD", 'sleep 100 & echo $! >"$0.pid"; wait')
    plugins.refuse("main", "DEL", msg="busy")

    with pytest.raises(devlet.NotYet, match=r"killed after 1 s \(timeoutSeconds\); it is not undone yet.*DEL: busy"):
        pod.attach()
    with pytest.raises(devlet.NotYet, match="busy"):
        pod.attach()
    plugins.on("main", "DEL", "")
    pod.detach()

    assert plugins.take() == ["ADD main net1", *["DEL main net1"] * 3]
    child = Path("/proc", (plugins.folder / "main.pid").read_text().strip(), "cmdline")
    assert not child.exists() or child.read_bytes() == b""


def test_plugin_that_cannot_get_through_a_del_does_not_keep_the_pod_or_the_address(prepared, plugins, kernel):
    kernel.add("eth1")
    pod = prepared(chain({**TWO[0], "master": "eth1"}, TWO[1]))
    for plugin, command in (("main", "ADD"), ("main", "DEL"), ("tuner", "DEL")):
        plugins.refuse(plugin, command, msg="bad config")
    with pytest.raises(devlet.NotYet, match=r"ADD: bad config$"):
        pod.attach()
    assert plugins.take() == ["ADD main net1", "DEL tuner net1", "DEL main net1", "DEL leases net1"]

    plugins.on("main", "ADD", "")
    plugins.on("tuner", "DEL", "")
    pod.attach()
    with pytest.raises(devlet.NotYet, match="DEL: bad config"):
        pod.detach()
    del kernel.on_node["eth1"]
    plugins.take()
    pod.detach()
    assert plugins.take() == ["DEL tuner net1", "DEL main net1", "DEL leases net1"]


def test_address_that_the_plugins_ignore_is_not_passed_off_as_set(prepared, plugins):
    for parameters in ({"address": "192.0.2.8/24"}, {"mac": "02:00:00:00:00:08"}):
        with pytest.raises(devlet.Rejected, match="plugins did not set"):
            prepared(**parameters).attach()
        assert plugins.take() == ["ADD main net1", "DEL main net1"]


def test_del_never_gets_the_name_of_somebody_elses_interface(prepared, plugins, kernel, tmp_path):
    kernel.in_pods.add("net1")
    taken = prepared(interface="net1")
    with pytest.raises(devlet.Rejected, match=r"^interface: .* net1 "):
        taken.attach()
    taken.detach()
    assert plugins.take() == []

    # A crash in ADD, before the interface exists. Another driver is the first to run afterwards.
    crashed, other = prepared(), prepared(name="other.example.com")
    crashed.attach()
    crashed.state["lab"] = {key: value for key, value in crashed.state["lab"].items() if key != "result"}
    other.attach()
    crashed.attach()
    assert plugins.take() == ["ADD main net2", "ADD main net3", "DEL main net2", "ADD main net2"]
    crashed.detach()
    other.detach()
    assert list((tmp_path / "host-1/run/devlet/network").iterdir()) == []


def test_host_interface_comes_back_from_an_add_whose_ipam_is_wrong(prepared, plugins, kernel, monkeypatch):
    kernel.add("spare0")
    pod = prepared(settings={"interfaces": {"spare": {"names": ["spare0"], "ipam": {"type": "leases"}}}})
    moved = [Link(index=2, name="net1")]
    monkeypatch.setattr("devlet.drivers.network.netlink.links_in", lambda _: moved if plugins.calls else [])
    for plugin, command in (("host-device", "ADD"), ("host-device", "DEL"), ("leases", "DEL")):
        plugins.on(plugin, command, 'case $config in *leases*) echo "no ranges"; exit 1; esac')

    with pytest.raises(devlet.NotYet, match=r"ADD: no ranges$"):
        pod.attach()

    assert [(call.command, call.plugin, bool(call.config["ipam"])) for call in plugins.calls] == [
        ("ADD", "host-device", True),
        ("DEL", "host-device", True),
        ("DEL", "host-device", False),
        ("DEL", "leases", True),
    ]
