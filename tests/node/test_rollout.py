"""A bad image, bad driver code or a bad config stops at one of two nodes, and can be undone."""

import re
import shlex
from pathlib import Path

import pytest

from dev import harness

pytestmark = [pytest.mark.slow, pytest.mark.cluster(NODES="2")]

DRIVER = """
import dataclasses
import devlet

@dataclasses.dataclass
class Settings:
    count: int = 2

class Cards(devlet.Driver):
    settings: Settings
    fixed_resources = ("card", "chip")

    def start(self):
        assert self.settings.count, "there are no cards"

    def discover(self):
        return [devlet.Device(f"{r}-{n}", r) for r in self.fixed_resources for n in range(self.settings.count)]
"""


@pytest.fixture
def cards(config, driver, tmp_path):
    def write(code=DRIVER, **settings):
        (tmp_path / "cards.py").write_text(code)
        return config({"type": "cards.py:Cards", "name": driver, **settings})

    return write


@pytest.fixture
def assert_served(cluster, namespace, driver):
    """Runs a pod through each API on every node."""

    def check(count=2):
        pods = []
        for node in cluster.nodes:
            cluster.wait_allocatable(f"{driver}/card", count, node)
            name, there = f"{node.name}-{len(claims)}", {"nodeSelector": {"kubernetes.io/hostname": node.name}}
            claims.append(name)
            namespace.apply(harness.claim(name, f"chip.{driver}"))
            pods += [
                harness.pod(f"limit-{name}", limits={f"{driver}/card": 1}, **there),
                harness.pod(f"claim-{name}", claims=[name], **there),
            ]
        namespace.run(*pods)
        namespace.delete(*namespace.pods())

    claims = []
    return check


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


def assert_stopped_at_one_node(install, old, assert_served):
    bad = install.wait_rollout_stopped(old)
    assert_served()
    with pytest.raises(RuntimeError, match="timed out"):
        install.kubectl("rollout", "status", f"daemonset/{install.name}", "--timeout=8s")
    assert uids(install.pods()) == uids([*old, bad])


def undo(install, tool):
    if tool == "helm":
        install.helm_rollback()
    else:
        install.kubectl("rollout", "undo", f"daemonset/{install.name}")


def test_bad_image_stops_at_one_node_and_a_good_one_then_reaches_both(cluster, image, install, cards, assert_served):
    harness.load_bad_image(cluster.nodes, image)
    install.apply_manifests("--config", cards())
    old = install.wait_rolled_out()

    install.apply_manifests("--config", cards(), "--image", harness.BAD_IMAGE)

    assert_stopped_at_one_node(install, old, assert_served)
    assert sum("this release is broken" in each for each in install.node_events("TakeoverFailed")) == 1
    undo(install, "kubectl")
    assert uids(install.wait_rolled_out()) == uids(old)
    install.kubectl("rollout", "restart", f"daemonset/{install.name}")
    assert uids(install.wait_rolled_out()).isdisjoint(uids(old))
    assert_served()


@pytest.mark.parametrize("tool", ["kubectl", "helm"])
def test_bad_code_stops_at_one_node_and_is_undone_for_later_pods_too(install, cards, assert_served, tool):
    apply = install.install_chart if tool == "helm" else install.apply_manifests
    apply("--config", cards())
    old = install.wait_rolled_out()

    apply("--config", cards(DRIVER.replace("assert self", "assert not self")))

    assert_stopped_at_one_node(install, old, assert_served)
    undo(install, tool)
    assert uids(install.wait_rolled_out()) == uids(old)
    install.kubectl("delete", "pod", "--all")
    assert uids(install.wait_rolled_out()).isdisjoint(uids(old))
    assert_served()


def test_agent_that_crashes_after_it_took_over_stops_at_one_node(cluster, install, cards, driver):
    install.apply_manifests("--config", cards())
    old = install.wait_rolled_out()

    install.apply_manifests("--config", cards(DRIVER.replace("assert self", "import os; os._exit(3); self")))

    def crashed_twice():
        return [
            p for p in install.pods() for each in p["status"].get("containerStatuses", ()) if each["restartCount"] > 1
        ]

    [bad] = harness.wait_for("the crashes", crashed_twice, timeout=100, explain=install.describe)
    assert uids(install.pods()) == uids([*old, bad])
    undo(install, "kubectl")
    assert uids(install.wait_rolled_out()) == uids(old)
    for node in cluster.nodes:
        cluster.wait_allocatable(f"{driver}/card", 2, node)


def test_rolling_config_stops_at_one_node_until_it_is_mended(install, cards, assert_served):
    install.apply_manifests("--rolling-config", "--config", cards())
    old = install.wait_rolled_out()

    install.apply_manifests("--rolling-config", "--config", cards(count=0))

    assert_stopped_at_one_node(install, old, assert_served)
    install.apply_manifests("--rolling-config", "--config", cards(count=3))
    install.wait_rolled_out()
    assert_served(3)


def test_typo_in_the_configmap_is_survived_by_new_pods(install, cards, assert_served):
    file = cards()
    install.apply_manifests("--config", file)
    install.wait_rolled_out()

    install.edit_config_map(file.read_text().replace("name:", "nmae:"))

    harness.wait_for("the events", lambda: sum("nmae" in each for each in install.node_events("ConfigRejected")) == 2)
    install.kubectl("delete", "pod", "--all")
    assert all("last good config" in install.log(pod) for pod in install.wait_rolled_out())
    assert_served()


def test_entry_follows_the_nodes_labels(cluster, install, cards, driver):
    install.apply_manifests("--api=device-plugin", "--config", cards(when={"labels": {driver: "yes"}}))
    install.wait_rolled_out()

    for change, count in [(f"{driver}=yes", 2), (f"{driver}-", 0)]:
        install.kubectl("label", "node", cluster.nodes[1].name, change)
        cluster.wait_allocatable(f"{driver}/card", count, cluster.nodes[1])
        assert cluster.allocatable(f"{driver}/card") == 0


@pytest.fixture
def kubectl_with(cluster, node, config):
    """Pipes the manifests of a mock driver into kubectl. No pod runs, as nothing here needs one."""

    def run(command, name, place, *resources, more=()):
        entry = {"type": "mock", "name": f"{name}.{place}.io", "resources": {each: {} for each in resources}}
        flags = ["--config", config(entry), "--image=localhost/absent:1", "--name", name, "--namespace", place]
        printing = shlex.join(harness.Install(cluster, name).manifests_command(*flags, *more))
        return node.run("bash", "-o", "pipefail", "-c", f"{printing} | {command}", timeout=120)

    return run


@pytest.mark.parametrize("names", [("devlet", "second"), ("second", "devlet")], ids="-".join)
def test_shared_namespace_goes_only_with_its_last_installation(cluster, node, namespace, kubectl_with, names):
    place = f"{namespace.name}-shared"
    for name in names:
        kubectl_with("kubectl apply -f -", name, place, "card")
    dry_run = f"kubectl delete namespace {place} --dry-run=server 2>&1 || true"
    harness.wait_for("the policy", lambda: "denied" in node.run("sh", "-c", dry_run))

    with pytest.raises(RuntimeError, match="more than one installation"):
        kubectl_with("kubectl delete -f -", names[0], place, "card")

    assert [each["metadata"]["name"] for each in cluster.api.find("DaemonSet", place)] == [names[1]]
    assert cluster.api.get("Namespace", place)["status"]["phase"] == "Active"
    harness.wait_for("the policy to allow it", lambda: "denied" not in node.run("sh", "-c", dry_run))
    kubectl_with("kubectl delete --ignore-not-found -f -", names[1], place, "card")
    assert cluster.api.get("Namespace", place) is None


def test_manuals_prune_command_deletes_only_what_the_config_no_longer_needs(cluster, kubectl_with):
    manual = (Path(__file__).parents[2] / "docs/install.md").read_text().replace("\\\n", "")
    prune = re.search(r"kubectl apply .*--prune.*", manual)[0].replace("devlet-install.yaml", "-")
    for place in ("devlet-system", "elsewhere"):
        kubectl_with("kubectl apply -f -", "devlet", place, "card", "chip", more=["--cluster-view"])

    kubectl_with("kubectl apply -f -", "devlet", "devlet-system", "card")
    pruned = [line for line in kubectl_with(prune, "devlet", "devlet-system", "card").splitlines() if "pruned" in line]

    assert sorted(line.removesuffix(" pruned") for line in pruned) == [
        "deviceclass.resource.k8s.io/chip.devlet.devlet-system.io",
        "role.rbac.authorization.k8s.io/devlet-reports",
        "rolebinding.rbac.authorization.k8s.io/devlet-reports",
        "validatingadmissionpolicy.admissionregistration.k8s.io/devlet.devlet-system.reports",
        "validatingadmissionpolicybinding.admissionregistration.k8s.io/devlet.devlet-system.reports",
    ]
    assert cluster.api.get("DeviceClass", "chip.devlet.elsewhere.io")
