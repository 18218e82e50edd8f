"""The kubelet starts again and finds no container running, which is what a reboot is to its device manager."""

import json
import socket

import pytest

from dev import harness
from dev.harness.objects import replica_set

pytestmark = [pytest.mark.slow, pytest.mark.cluster()]


def power_off(node):
    node.stop("kubelet")
    for task in node.run("ctr", "-n", "k8s.io", "tasks", "ls", "--quiet").split():
        node.run("sh", "-c", 'ctr -n k8s.io tasks kill --signal SIGKILL "$0" || true', task)
    harness.wait_for("the containers to end", lambda: "RUNNING" not in node.run("ctr", "-n", "k8s.io", "tasks", "ls"))


def test_pods_with_limits_outlast_a_reboot_if_the_kubelet_waits_for_the_agent(
    cluster, node, namespace, driver, mock_config
):
    agent = cluster.start_agent("--config", mock_config)
    cluster.wait_allocatable(f"{driver}/card", 2)
    pods = ["a", "b"]
    namespace.run(*(harness.pod(name, limits={f"{driver}/card": 1}, restartPolicy="Always") for name in pods))
    cards = [namespace.env(name)["MOCK_CARD"] for name in pods]
    agent.kill()
    cluster.agents.remove(agent)
    power_off(node)

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(node.path(address := f"/run/{namespace.name}")))
        systemd.settimeout(cluster.timeout)
        agent = cluster.start_agent("--config", mock_config, env={"NOTIFY_SOCKET": address}, wait=False)
        assert systemd.recv(100) == b"READY=1"
    node.start("kubelet")

    def restarted(name):
        status = namespace.get("Pod", name)["status"]
        assert status["phase"] != "Failed", namespace.describe()
        return any(each["restartCount"] and each["ready"] for each in status["containerStatuses"])

    namespace.wait_for("the containers to start again", lambda: all(map(restarted, pods)))
    assert [namespace.env(name)["MOCK_CARD"] for name in pods] == cards


def test_agent_in_a_pod_deletes_a_replica_sets_rejected_pods_and_may_delete_no_other(
    cluster, node, image, namespace, driver, config, request
):
    entry = {"type": "mock", "name": driver, "api": "device-plugin", "resources": {"card": {"count": 4}}}
    install, one = harness.Install(cluster, "rejected"), {f"{driver}/card": 1}
    request.addfinalizer(install.remove)
    install.apply_manifests("--config", config({**entry, "deleteRejectedPods": True}))
    install.wait_ready()
    cluster.wait_allocatable(f"{driver}/card", 4)
    namespace.apply(replica_set(harness.pod("app", limits=one), 2))
    namespace.run(harness.pod("bare", limits=one, restartPolicy="Always"))

    def replicas():
        found = cluster.api.find("Pod", namespace.name, labels="app=app")
        return {pod["metadata"]["name"]: pod["status"]["phase"] for pod in found}

    def two_run_but_none_of(old):
        now = replicas()
        return list(now.values()) == ["Running"] * 2 and now.keys().isdisjoint(old) and now

    first = namespace.wait_for("the replicas", lambda: two_run_but_none_of(()))

    power_off(node)
    node.start("kubelet")

    second = namespace.wait_for("new replicas, and no failed one", lambda: two_run_but_none_of(first), timeout=150)
    bare = namespace.get("Pod", "bare")
    assert (bare["status"]["phase"], bare["status"]["reason"]) == ("Failed", "UnexpectedAdmissionError")

    # Each of these pods differs from the first in one thing. No agent deletes them, as their status has no message.
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "app"}
    owner["uid"] = namespace.get("ReplicaSet", "app")["metadata"]["uid"]
    like = {"allowed": {}, "elsewhere": {"nodeName": "other"}, "foreign": {"limits": {"other.example.com/card": 1}}}
    node.stop("kubelet")  # It would start them, or write their status.
    for name, change in like.items():
        pod = harness.pod(name, **{"limits": one, "nodeName": node.name} | change)
        pod["metadata"]["ownerReferences"] = [owner]
        namespace.apply(pod)
        status = {"phase": "Failed", "reason": "UnexpectedAdmissionError"}
        patch = ["--subresource=status", "--type=merge", "--patch", json.dumps({"status": status})]
        node.run("kubectl", "--namespace", namespace.name, "patch", "pod", name, *patch)
    bound = ["--bound-object-kind=Pod", "--bound-object-name", install.pods()[0]["metadata"]["name"]]
    as_agent = cluster.api.with_token(install.kubectl("create", "token", install.name, *bound).strip())

    def delete(name):
        as_agent.request("DELETE", f"/api/v1/namespaces/{namespace.name}/pods/{name}", dryRun="All")

    try:
        delete("allowed")
        for name in ("elsewhere", "foreign", "bare", *second):
            with pytest.raises(harness.ApiError, match="ValidatingAdmissionPolicy"):
                delete(name)
    finally:
        cluster.api.delete("ReplicaSet", "app", namespace.name)
        cluster.api.delete("Pod", "elsewhere", namespace.name, force=True)
        node.start("kubelet")
