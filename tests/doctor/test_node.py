import errno
import os
import re
import shutil

import pytest

import devlet
from devlet.config import entry_for
from devlet.doctor import inotify
from devlet.kube.rights import rights_for
from devlet.kubelet import methods
from devlet.kubelet.proto import registration_pb2
from devlet.kubelet.server import Server, unary
from tests.boards import APIS, NAME, ONE, RESOURCE, Boards, board
from tests.doctor.hosts import equip, examine, findings, having, only

K0S = "/var/lib/k0s/kubelet"
GATE = "--feature-gates=DynamicResourceAllocation=true"


def files_of(node):
    return {
        os.path.join(parent, name): os.lstat(os.path.join(parent, name)).st_mtime_ns
        for parent, folders, names in os.walk(node.folder)
        for name in folders + names
    }


@pytest.mark.parametrize("version", ["1.31.4", "1.33.2", "1.34.3"])
async def test_sound_node_passes_every_check(make_node, version):
    node, entry = await make_node(version), Boards().entry()
    equip(node, GATE)
    await node.start_agent(entry)
    await node.run_pod(limits=ONE)

    for results in (await examine(node, entry), await examine(node)):
        assert having(results, "ok") == results
        assert [each.check for each in results] == [
            *("kubelet-dir", "device-plugin-dir", "kubelet-version", "dra", "cdi", "cdi-dir", "nri"),
            *("permissions", "rivals", "inotify", "agent"),
        ]
    assert len(node.device_plugins.registrations) == 1


async def test_node_with_no_agent_yet_is_sound_and_stays_untouched(node):
    equip(node)
    before = files_of(node)
    results = await examine(node, Boards().entry())
    assert (findings(results), [each.check for each in having(results, "not-checked")]) == ([], ["agent"])
    assert files_of(node) == before
    assert {call.verb for call in node.api.calls if "accessreviews" not in call.resource} == {"get", "list"}


async def test_what_a_pod_cannot_see_is_not_checked_and_no_finding(node):
    runtime = equip(node, files={"/etc/containerd/config.toml": "[plugins.cri]\nenable_cdi = false"})
    (node.path(f"/proc/{runtime}") / "root").unlink()
    results = await examine(node, Boards().entry())
    unseen = {each.check: each.message for each in having(results, "not-checked")}
    assert findings(results) == []
    assert "containerd" in unseen["cdi"]
    assert unseen["cdi-dir"].startswith("/var/run/cdi ")
    assert unseen["cdi"] in unseen["cdi-dir"]


async def test_node_without_credentials_or_proc_has_no_finding(node):
    shutil.rmtree(node.path("/proc"))
    results = await examine(node, Boards().entry(), kubeconfig=None)
    assert findings(results) == []
    assert {"kubelet-version", "dra", "cdi", "permissions", "inotify"} < {
        e.check for e in having(results, "not-checked")
    }


async def test_root_dir_that_differs_is_named_and_the_device_plugin_folder_stays(make_node):
    node = await make_node(kubelet_dir=K0S)
    equip(node, "--root-dir", K0S)
    node.machine.folder("/var/lib/kubelet/pod-resources")  # as a hostPath mount leaves it

    assert f"--kubelet-dir {K0S}" in only(await examine(node, kubelet_dir="/var/lib/kubelet"), "kubelet-dir")
    moved = await examine(node, device_plugin_dir=f"{K0S}/device-plugins")
    assert "--device-plugin-dir /var/lib/kubelet/device-plugins" in only(moved, "device-plugin-dir")
    assert findings(await examine(node)) == []


async def test_link_to_the_root_dir_is_as_good_as_the_root_dir(make_node):
    node = await make_node(kubelet_dir="/var/snap/kubelet", kubelet_link=True)
    equip(node, "--root-dir=/var/snap/kubelet")
    assert findings(await examine(node, kubelet_dir="/var/lib/kubelet")) == []


async def test_stopped_kubelet_is_found(node):
    equip(node)
    await node.stop_kubelet()
    assert [each.check for each in having(await examine(node), "finding")] == ["kubelet-dir", "device-plugin-dir"]


async def test_old_kubelet_is_found(node):
    equip(node, GATE)
    node.api.node["status"]["nodeInfo"]["kubeletVersion"] = "v1.29.8+k3s1"
    assert "v1.29.8+k3s1" in only(await examine(node), "kubelet-version")


async def test_wrong_node_name_and_unreachable_api_are_found(node):
    equip(node)
    assert "--node-name" in only(await examine(node, node_name="node-9"), "api")
    node.api.go_down()
    assert "--kubeconfig" in only(await examine(node), "api")


async def test_cluster_without_dra_is_a_fault_only_for_a_driver_with_no_other_api(make_node):
    node, entry = await make_node("1.32.1", dra=False), Boards().entry()
    equip(node, runtime="containerd://1.7.27")
    await node.start_agent(entry)
    assert findings(await examine(node, entry)) == []
    assert "DynamicResourceAllocation=true" in only(await examine(node, entry, api="dra"), "dra")


@pytest.mark.parametrize(
    ("version", "flags", "off"),
    [
        ("1.33.2", [], True),
        ("1.33.2", ["--config", "/etc/kubelet.yaml"], False),
        ("1.33.2", ["--config=/etc/kubelet.yaml", "--config-dir=/etc/kubelet.d"], True),
        ("1.33.2", ["--config=/etc/kubelet.yaml", "--feature-gates=A=true,DynamicResourceAllocation=false"], True),
        ("1.33.2", ["--feature-gates=AllBeta=true"], False),
        ("1.34.3", ["--feature-gates=DynamicResourceAllocation=false"], True),
    ],
)
async def test_kubelets_gate_is_read_from_its_files_and_flags(make_node, version, flags, off):
    node, gates = await make_node(version), "featureGates: {DynamicResourceAllocation: %s}"
    equip(node, *flags, files={"/etc/kubelet.yaml": gates % "true", "/etc/kubelet.d/10.conf": gates % "false"})
    assert [each.startswith("dra: ") and "featureGates" in each for each in findings(await examine(node))] == [
        True
    ] * off


@pytest.mark.parametrize(("version", "lacking"), [("1.35.0", False), ("1.36.0", True)])
async def test_rule_for_claim_status_is_asked_for_from_the_release_that_needs_it(make_node, version, lacking):
    equip(node := await make_node(version))
    node.api.forbid("associated-node:patch", "resourceclaims/driver")
    rule = f'"resources": ["resourceclaims/driver"], "resourceNames": ["{NAME}"], "verbs": ["associated-node:patch"]'
    assert [rule in each for each in findings(await examine(node, Boards().entry()))] == [True] * lacking


@pytest.mark.parametrize(
    ("resource", "verb"), [(r.resource, verb) for r in rights_for(APIS) if not r.since for verb in r.verbs]
)
async def test_each_missing_right_is_named_as_a_rule(node, resource, verb):
    equip(node)
    node.api.forbid(verb, resource)
    entry = Boards().entry()
    assert f'"resources": ["{resource}"], "verbs": ["{verb}"]' in only(await examine(node, entry), "permissions")
    assert findings(await examine(node, entry, api="device-plugin")) == []


@pytest.mark.parametrize("keys", [{"evictAfterSeconds": 60}, {"deleteRejectedPods": True}])
async def test_right_to_delete_pods_is_asked_for_only_if_the_entry_deletes_them(node, keys):
    equip(node)
    node.api.forbid("delete", "pods")
    assert findings(await examine(node, Boards().entry())) == []
    assert '"verbs": ["delete"]' in only(await examine(node, Boards().entry(**keys)), "permissions")


async def test_drivers_own_rules_are_checked(node):
    class Needy(devlet.Driver):
        name = NAME

        def discover(self):
            return []

        def manifests(self):
            maps = {"apiGroups": [""], "resources": ["pods", "configmaps"], "verbs": ["get", "list"]}
            return devlet.Manifests(rules=[maps, {"nonResourceURLs": ["/metrics"], "verbs": ["get"]}])

    equip(node)
    node.api.forbid("list", "configmaps")
    node.api.forbid("get", "/metrics")
    maps, url = findings(await examine(node, entry_for(Needy)))
    assert NAME in maps
    assert '"resources": ["configmaps"], "verbs": ["list"]' in maps
    assert '{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}' in url


@pytest.mark.parametrize(
    ("type", "name", "rival"),
    [
        ("DRAPlugin", NAME, True),
        ("DevicePlugin", RESOURCE, True),
        ("DevicePlugin", f"{NAME}/other", False),
        ("CSIPlugin", NAME, False),
        ("DRAPlugin", "other.example.com", False),
    ],
)
async def test_rival_in_the_plugin_registry_is_found(node, type, name, rival):
    async def info(*_):
        return registration_pb2.PluginInfo(type=type, name=name, endpoint="/var/lib/kubelet/plugins/x/dra.sock")

    equip(node)
    await node.watcher.stop()
    async with Server(node.path("/var/lib/kubelet/plugins_registry/x.sock"), [unary(methods.GET_INFO, info)]):
        found = findings(await examine(node, Boards().entry()))
    assert [each.startswith("rivals: ") and name in each and "x.sock" in each for each in found] == [True] * rival


@pytest.mark.parametrize("running", [False, True])
async def test_rival_device_plugin_is_found_and_one_that_only_shares_the_domain_is_not(node, running):
    equip(node)
    ours = Boards([board("b0", slot_ids=["legacy-0"])]).entry()
    if running:
        await node.start_agent(ours)
    theirs = Boards([board("x0", resource="cable")])
    await node.start_agent(theirs.entry(name="rival.example.com", domain=NAME), api="device-plugin")
    assert findings(await examine(node, ours)) == []

    theirs.become(board("x0"))
    await node.until(lambda: node.healthy(RESOURCE) == ["x0"])
    assert re.search(rf"{RESOURCE} .* x0\b", only(await examine(node, ours), "rivals"))


@pytest.mark.parametrize(("kind", "instances", "watches"), [("instances", 120, 1), ("watches", 2, 4000)])
async def test_inotify_that_is_nearly_used_up_is_found(node, kind, instances, watches):
    pid = equip(node)
    for number in range(instances):
        node.machine.link(f"/proc/{pid}/fd/{number}", "anon_inode:inotify")
        node.machine.write(f"/proc/{pid}/fdinfo/{number}", "pos:\t0\n" + "inotify wd:1 ino:2\n" * watches)
    assert f"sysctl -w fs.inotify.max_user_{kind}=" in only(await examine(node), "inotify")


async def test_inotify_that_the_kernel_refuses_is_found_without_counting(node, monkeypatch):
    def refuse():
        raise OSError(errno.EMFILE, "Too many open files")

    equip(node)
    monkeypatch.setattr(inotify, "Inotify", refuse)
    assert re.search("128 .* 128 .*max_user_instances", only(await examine(node), "inotify"))


async def test_running_agents_own_problem_is_shown(node):
    boards = Boards()
    equip(node)
    agent = await node.start_agent(boards.entry())
    boards.devices = None
    boards.driver.changed()
    await node.until(lambda: agent.agent.supervisors[0].runtime.inventory.error)
    assert f"{NAME}: discover" in only(await examine(node), "agent")
