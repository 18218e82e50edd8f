"""`onReplug` and `evictAfterSeconds`, with the agent in its pod on two nodes, and with default feature gates."""

import json
import os

import pytest

from dev import harness
from tests.node.test_host_driver import DIALOUT, FULL, ZERO, make_node, minor

pytestmark = [pytest.mark.slow, pytest.mark.cluster(NODES="2")]

REPLUG, MOVE = "replug.example.com", "move.example.com"
STATUS = "devlet status -ojson || true"  # It fails while a device is stale.
# /dev/shm belongs to the pod, and so outlasts the container.
NOTE_SIGTERM = "trap 'touch /dev/shm/terminated; exit 0' TERM; sleep 2147483647 & wait"
STICKS = ("limit", "claim", "never", "job", "other")


@pytest.fixture(scope="module")
def install(cluster, image, tmp_path_factory):
    def resources(folder, names):
        return {name: {"path": f"/dev/{folder}-{name}", "containerPath": "/dev/stick"} for name in names}

    drivers = [
        {"type": "host", "name": REPLUG, "onReplug": "restart", "resources": resources("replug", STICKS)},
        {"type": "host", "name": MOVE, "evictAfterSeconds": 2, "resources": resources("move", ["limit", "claim"])},
    ]
    (config := tmp_path_factory.mktemp("install") / "devlet.yaml").write_text(json.dumps({"drivers": drivers}))
    install = harness.Install(cluster, "recovery")
    try:
        install.apply_manifests("--config", config)
        install.wait_ready()
        install.kubectl("rollout", "status", "daemonset/recovery")
        yield install
    finally:
        install.remove()


def agent_on(install, node):
    return next(pod["metadata"]["name"] for pod in install.pods() if pod["spec"]["nodeName"] == node.name)


def test_replug_restarts_the_container_that_has_the_stick_and_no_other(cluster, node, install, namespace):
    for name in STICKS:
        make_node(node.path(f"/dev/replug-{name}"), ZERO)
    namespace.apply(harness.claim_template("stick", f"claim.{REPLUG}"))
    policies = dict.fromkeys(STICKS, "Always") | {"never": "Never", "job": "OnFailure"}
    pods, user = [], {"runAsUser": 1000, "supplementalGroups": [DIALOUT]}
    for name, policy in policies.items():
        asks = {"templates": ["stick"]} if name == "claim" else {"limits": {f"{REPLUG}/{name}": 1}}
        pods.append(pod := harness.pod(name, **asks, script=NOTE_SIGTERM, restartPolicy=policy, securityContext=user))
        pod["spec"]["containers"].append({**pod["spec"]["containers"][0], "name": "proxy", "resources": {}})
    pods[0]["spec"]["containers"][0]["command"] = ["sleep", "2147483647"]  # It ignores SIGTERM.
    namespace.run(*pods)

    # Each node keeps its path, so the claim's CDI file has the same content as before.
    for name in set(STICKS) - {"other"}:
        make_node(new := node.path("/dev/new"), FULL)
        new.rename(node.path(f"/dev/replug-{name}"))

    restarted = {"limit": "", "claim": "terminated", "job": ""}
    for name, note in restarted.items():
        namespace.wait_for(
            f"the restart in {name}",
            lambda name=name: (now := namespace.container(name))["restartCount"] and "running" in now["state"],
        )
        assert namespace.exec(name, "ls /dev/shm") == note
        assert minor(namespace, name, "/dev/stick") == os.minor(FULL)
        namespace.wait_event(name, "ContainerRestarted")

    def not_held():
        status = json.loads(install.kubectl("exec", agent_on(install, node), "--", "sh", "-c", STATUS))
        devices = (device for driver in status["drivers"] for device in driver["devices"])
        return {device["resource"]: device for device in devices if device["state"] != "held"}

    namespace.wait_for("one stick to be left stale", lambda: not_held().keys() == {"never"})
    left = not_held()["never"]
    assert (left["state"], "Never" in left["reason"]) == ("stale", True)
    assert [each["container"] for each in left["holders"][0]["stale"]] == ["main"]
    for name in STICKS:
        counts = [each["restartCount"] for each in namespace.get("Pod", name)["status"]["containerStatuses"]]
        assert counts == [name in restarted, 0]
    assert not any("proxy" in event for event in namespace.events("claim") if event.startswith("DeviceStale"))


def test_deployments_follow_their_sticks_to_the_other_node(cluster, install, namespace):
    first, second = cluster.nodes
    namespace.apply(harness.claim_template("stick", f"claim.{MOVE}"))
    for name, asks in {"limit": {"limits": {f"{MOVE}/limit": 1}}, "claim": {"templates": ["stick"]}}.items():
        make_node(first.path(f"/dev/move-{name}"))
        labels = {"app": name}
        template = {"metadata": {"labels": labels}, "spec": harness.pod(name, **asks, restartPolicy="Always")["spec"]}
        spec = {"selector": {"matchLabels": labels}, "template": template}
        namespace.apply({"kind": "Deployment", "metadata": {"name": name}, "spec": spec})

    def run_on(node):
        pods = [pod for pod in cluster.api.find("Pod", namespace.name) if pod["status"]["phase"] != "Failed"]
        return [(pod["spec"].get("nodeName"), pod["status"]["phase"]) for pod in pods] == [(node.name, "Running")] * 2

    namespace.wait_for("the pods on the first node", lambda: run_on(first))
    for name in ("limit", "claim"):
        first.path(f"/dev/move-{name}").unlink()
        make_node(second.path(f"/dev/move-{name}"))

    namespace.wait_for("the pods on the second node", lambda: run_on(second))
    assert len(cluster.api.find("Event", namespace.name, fields="reason=DeviceEviction")) == 2
    for name in ("limit", "claim"):
        cluster.api.delete("Deployment", name, namespace.name)
    namespace.wait_for("the pods' end", lambda: not namespace.pods())


def test_agents_token_deletes_only_pods_with_devices_on_its_own_node(cluster, install, namespace):
    own, other = cluster.nodes
    bound = ["--bound-object-kind=Pod", f"--bound-object-name={agent_on(install, own)}"]
    agent = cluster.api.with_token(install.kubectl("create", "token", install.name, *bound).strip())
    limits = {f"{MOVE}/limit": 1}
    namespace.apply(
        harness.pod("limit", limits=limits, nodeName=own.name),
        harness.pod("claim", claims=["absent"], nodeName=own.name),
        harness.pod("plain", nodeName=own.name),
        harness.pod("elsewhere", limits=limits, nodeName=other.name),
        harness.pod("unscheduled", limits=limits, nodeSelector={"no": "such"}),
    )

    def may_delete(name):
        try:
            agent.request("DELETE", f"/api/v1/namespaces/{namespace.name}/pods/{name}", dryRun="All")
        except harness.ApiError as error:
            assert "devlet may delete only" in str(error)
            return False
        return True

    assert set(filter(may_delete, namespace.pods())) == {"limit", "claim"}
