"""`kubectl devlet` against an agent with the manifests' own rights, as an operator with only the manual's rights."""

import json
import re
import shlex
import sys

import pytest
import yaml

from dev import harness
from dev.harness.image import CHECKOUT
from devlet.kube import reports

pytestmark = pytest.mark.slow

DRIVER = "view.example.com"
LEASES = reports.leases_path("view")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("view")
    resources = {"card": {"count": 1}, "chip": {"count": 1}}
    (folder / "devlet.yaml").write_text(
        yaml.safe_dump({"drivers": [{"type": "mock", "name": DRIVER, "resources": resources}]})
    )
    return folder


@pytest.fixture(scope="module")
def install(cluster, image, folder):
    install = harness.Install(cluster, "view")
    try:
        install.apply_manifests("--config", folder / "devlet.yaml", "--cluster-view")
        install.wait_ready()
        yield install
    finally:
        install.remove()


@pytest.fixture(scope="module")
def plugin(cluster, install, folder):
    """Runs `kubectl devlet`, and returns its exit status and all that it printed."""
    page = (CHECKOUT / "docs/cluster-view.md").read_text().replace("devlet-system", "view")
    roles = list(yaml.safe_load_all(re.search("```yaml\n(.*?)```", page, re.DOTALL)[1]))
    cluster.api.apply({"kind": "ServiceAccount", "metadata": {"name": "operator"}}, "view")
    for role in roles:
        cluster.api.apply(role, "view")
        reference = {"apiGroup": "rbac.authorization.k8s.io", "kind": role["kind"], "name": role["metadata"]["name"]}
        subjects = [{"kind": "ServiceAccount", "name": "operator", "namespace": "view"}]
        binding = {"kind": f"{role['kind']}Binding", "metadata": role["metadata"]}
        cluster.api.apply({**binding, "roleRef": reference, "subjects": subjects}, "view")
    credentials = yaml.safe_load(cluster.node.run("kubectl", "config", "view"))
    credentials["users"][0]["user"] = {"token": install.kubectl("create", "token", "operator").strip()}
    (folder / "kubeconfig").write_text(yaml.safe_dump(credentials))
    # The same lines as pip writes for the entry point, which tests/packaging checks.
    program = folder / "kubectl-devlet"
    program.write_text(f"#!{sys.executable}\nfrom devlet.cli import kubectl_plugin\nkubectl_plugin()\n")
    program.chmod(0o755)

    def run(*arguments):
        command = shlex.join(["kubectl", "devlet", *arguments, "--agent-namespace=view"])
        settings = f"PATH={shlex.quote(str(folder))}:$PATH KUBECONFIG={shlex.quote(str(folder))}/kubeconfig"
        text, _, status = cluster.node.run(
            "bash", "-c", f"{settings} {command} 2>&1; echo -n @$?", timeout=150
        ).rpartition("@")
        print(command, text, sep="\n")
        return int(status), text

    return run


@pytest.fixture
def status(plugin):
    return lambda *flags: json.loads(plugin("status", "-ojson", *flags)[1])


def wait_states(install, status, *expected, driver=DRIVER):
    def reached():
        return tuple(device["state"] for device in status(f"--driver={driver}")["devices"]) == expected

    harness.wait_for(f"the states {expected}", reached, explain=install.describe)


def test_status_cordon_and_drain_through_both_apis(cluster, install, namespace, plugin, status):
    cluster.wait_allocatable(f"{DRIVER}/card", 1)
    guarded = harness.pod("by-claim", claims=["chip"])
    guarded["metadata"]["labels"] = {"app": "guarded"}
    namespace.apply(harness.claim("chip", f"chip.{DRIVER}"))
    namespace.run(harness.pod("by-limit", limits={f"{DRIVER}/card": 1}), guarded)
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}}
    namespace.apply({"kind": "PodDisruptionBudget", "metadata": {"name": "budget"}, "spec": budget})
    wait_states(install, status, "held", "held")
    namespace.wait_for("the pods' names", lambda: plugin("status", "-n", namespace.name)[1].count("/by-") == 2)
    assert status("-n", "default")["devices"] == []

    install.kubectl("exec", "daemonset/view", "--", "devlet", "cordon", DRIVER, "card-0")
    assert plugin("uncordon", DRIVER, "card-0", "--node=node-1")[0] == 0
    assert status("--state=cordoned")["devices"] == []
    assert plugin("cordon", DRIVER, "card-0", "--node=node-1", "--reason=fan swap")[0] == 0
    assert "fan swap" in install.kubectl("exec", "daemonset/view", "--", "devlet", "status")

    assert plugin("drain", DRIVER, "card-0", "--node=node-1")[0] == 0
    namespace.wait_for("the evicted pod to go", lambda: namespace.pods() == ["by-claim"])
    cluster.wait_allocatable(f"{DRIVER}/card", 0)

    code, text = plugin("drain", DRIVER, "chip-0", "--node=node-1", "--timeout=3")
    assert (code, "disruption budget" in text) == (1, True)
    assert "deletionTimestamp" not in namespace.get("Pod", "by-claim")["metadata"]
    cluster.api.delete("PodDisruptionBudget", "budget", namespace.name)
    assert plugin("drain", DRIVER, "chip-0", "--node=node-1")[0] == 0
    assert [device["state"] for device in status("--node=node-1")["devices"]] == ["cordoned", "cordoned"]
    for id in ("card-0", "chip-0"):
        assert plugin("uncordon", DRIVER, id, "--node=node-1")[0] == 0
    assert "ERROR" not in install.log(install.wait_ready())


def test_chart_with_only_the_device_plugin_api_drains_a_deployment_with_no_failed_pod(
    cluster, image, namespace, driver, config
):
    chart = harness.Install(cluster, "view-chart")
    settings = config({"type": "mock", "name": driver, "resources": {"card": {"count": 1}}})
    pod = harness.pod("web", limits={f"{driver}/card": 1}, restartPolicy="Always")
    template = {"metadata": {"labels": {"app": "web"}}, "spec": pod["spec"]}
    spec = {"selector": {"matchLabels": {"app": "web"}}, "template": template}

    def phases():
        return [each["status"]["phase"] for each in cluster.api.find("Pod", namespace.name)]

    def as_admin(*arguments):
        return cluster.node.run(sys.executable, "-m", "devlet", *arguments, "--agent-namespace=view-chart")

    try:
        chart.install_chart("--config", settings, "--api=device-plugin", "--cluster-view")
        agent = chart.wait_ready()
        namespace.apply({"kind": "Deployment", "metadata": {"name": "web"}, "spec": spec})
        namespace.wait_for("the pod to run", lambda: phases() == ["Running"])
        as_admin("drain", driver, "card-0", "--node=node-1")
        namespace.wait_for("only a waiting pod to be left", lambda: phases() == ["Pending"])
        as_admin("uncordon", driver, "card-0", "--node=node-1")
        namespace.wait_for("the next pod to run", lambda: phases() == ["Running"])
        assert not re.search("ERROR|WARNING", chart.log(agent))
    finally:
        cluster.api.delete("Deployment", "web", namespace.name)
        namespace.delete(*namespace.pods())
        chart.remove()


def test_agents_token_writes_only_its_own_nodes_report(cluster, install):
    bound = ["--bound-object-kind=Pod", f"--bound-object-name={install.wait_ready()['metadata']['name']}"]
    agent = cluster.api.with_token(install.kubectl("create", "token", "view", *bound).strip())

    def refusal(name, **metadata):
        metadata = {"name": name, "labels": {reports.INSTALL_LABEL: "view"}, **metadata}
        body = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
        try:
            agent.request("PATCH", f"{LEASES}/{name}", body, dryRun="All", fieldManager="devlet", force="true")
        except harness.ApiError as error:
            return str(error)
        return ""

    harness.wait_for("the policy to apply", lambda: "its own node" in refusal("view.node.node-2"))
    cluster.api.apply({"kind": "Lease", "metadata": {"name": "view.node.node-3"}}, "view")
    assert "its own node" in refusal("view.node.node-3")
    assert refusal("view.node.node-1") == ""
    assert "labels" in refusal("view.node.node-1", labels={reports.INSTALL_LABEL: "other"})
    assert "labels" in refusal("view.node.node-1", labels={reports.INSTALL_LABEL: "view", "other": "1"})
    assert "finalizer" in refusal("view.node.node-1", finalizers=["example.com/stay"])


def test_agent_outside_a_pod(cluster, install, namespace, driver, mock_config, plugin, status):
    agent = cluster.start_agent("--config", mock_config, "--report-to=view/host")
    try:
        wait_states(install, status, *["free"] * 4, driver=driver)
        assert plugin("cordon", driver, "card-0", "--node=node-1")[0] == 0
        agent.terminate()
        wait_states(install, status, *["down"] * 4, driver=driver)
        code, text = plugin("uncordon", driver, "card-0", "--node=node-1")
        assert (code, "is down" in text) == (1, True)
    finally:
        cluster.api.delete("Lease", "host.node.node-1", "view")


def test_agents_that_cannot_start_are_down_and_the_feature_can_be_turned_off(cluster, install, folder, plugin, status):
    def reasons():
        return {agent["node"]: agent["reason"] or "" for agent in status()["agents"]}

    # This node has no kubelet, so its agent never starts.
    labels = {"kubernetes.io/os": "linux"}
    cluster.api.apply({"kind": "Node", "metadata": {"name": "elsewhere", "labels": labels}})
    try:
        harness.wait_for("the other node's agent to be down", lambda: reasons().get("elsewhere"))
    finally:
        cluster.api.delete("Node", "elsewhere")

    install.kubectl("set", "image", "daemonset/view", "devlet=localhost/missing:1")
    install.kubectl("delete", "pod", "--all", "--wait=false")
    harness.wait_for("the image to be the reason", lambda: "Image" in reasons()["node-1"], explain=install.describe)
    assert [device["state"] for device in status()["devices"]] == ["down", "down"]
    assert plugin("status")[0] == 1

    install.apply_manifests("--config", folder / "devlet.yaml")
    code, text = plugin("status")
    assert (code, "--cluster-view" in text) == (1, True)
