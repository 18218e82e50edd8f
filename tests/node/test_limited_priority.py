"""Installing on a cluster that limits the system priority classes, as GKE does."""

import shlex
from pathlib import Path

import pytest

from dev import harness

ADMISSION = Path(__file__).with_name("limited-priority.yaml")
pytestmark = [pytest.mark.slow, pytest.mark.cluster(API_FLAGS=f"--admission-control-config-file={ADMISSION}")]
DOMAINS = {"type": "compute-domain", "name": "domain.example.com"}


def test_cluster_refuses_a_critical_pod_without_a_quota(namespace):
    with pytest.raises(harness.ApiError, match="insufficient quota"):
        namespace.apply(harness.pod("critical", priorityClassName="system-node-critical"))


@pytest.mark.parametrize("tool", ["apply_manifests", "install_chart"])
def test_agent_controller_and_daemon_run_and_serve_the_samples(cluster, image, namespace, config, tool):
    install, file = harness.Install(cluster, tool.replace("_", "-")), config(DOMAINS)
    getattr(install, tool)("--config", file)
    install.wait_ready()
    samples = shlex.join(install.manifests_command("--config", file, "--samples"))
    kubectl = f"{samples} | sed 's|busybox:.*|{harness.objects.IMAGE}|' | kubectl --namespace {namespace.name}"
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace.apply({"kind": "Namespace", "metadata": {"name": namespace.name, "labels": restricted}})

    cluster.node.run("bash", "-o", "pipefail", "-c", f"{kubectl} apply -f -")

    [pod] = namespace.pods()
    namespace.wait_for("the sample", lambda: namespace.get("Pod", pod)["status"]["phase"] == "Running", timeout=150)
    namespace.wait_for("its output", lambda: f"0 {cluster.node.name} " in namespace.logs(pod))
    classes = {each["spec"]["priorityClassName"] for each in cluster.api.find("Pod", install.name)}
    assert classes == {"system-node-critical", "system-cluster-critical"}
    cluster.node.run("bash", "-c", f"{kubectl} delete -f -", timeout=120)
    install.remove()
