"""Cordons, and the metric that names each holder's pods, on a real kubelet."""

import json
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dev import harness
from devlet.agent.control import SOCKET_NAME, ask

pytestmark = pytest.mark.slow


def devlet(node, *arguments):
    return json.loads(node.run(sys.executable, "-m", "devlet", *arguments, "-o", "json"))


def series(node, agent, name):
    families = text_string_to_metric_families(node.http_get(agent.port, "/metrics")[1])
    return [sample.labels for family in families for sample in family.samples if sample.name == name]


def test_cordoned_device_stays_with_its_holders_and_goes_to_nobody_new(cluster, node, namespace, driver, config):
    node.run("sh", "-ec", "mkdir -p /dev/cordoned; cd /dev/cordoned; rm -f ./*; mknod stick c 60 7")
    other, limits = f"other-{driver}", {f"{driver}/stick": 1}
    resources = {"stick": {"path": "/dev/cordoned/stick", "shares": 4}}
    entries = [{"type": "host", "name": name, "resources": resources} for name in (driver, other)]
    agent = cluster.start_agent("--config", config({**entries[0], "podMetrics": True}, entries[1]))
    cluster.wait_allocatable(f"{driver}/stick", 4)
    namespace.apply(harness.device_class(driver), harness.claim("shared", driver), harness.claim("late", driver))
    again = {"restartPolicy": "Always"}
    namespace.run(harness.pod("limit", limits=limits, **again), harness.pod("claim", claims=["shared"], **again))
    namespace.run(harness.pod("second", claims=["shared"]))

    def users():
        return {(each["pod_namespace"], each["pod_name"]) for each in series(node, agent, "devlet_device_holder")}

    namespace.wait_for("the metric", lambda: users() == {(namespace.name, pod) for pod in ("limit", "claim", "second")})
    [id] = {each["device"] for each in series(node, agent, "devlet_device_holder")}

    reply = devlet(node, "cordon", driver, id, "--reason", "new firmware")
    assert (reply["device"]["state"], reply["warning"], cluster.devices(driver)) == ("held", None, {})
    agent.terminate()
    agent.start()
    cluster.wait_allocatable(f"{driver}/stick", 1)  # Only the holder's own slot is left.
    cluster.wait_allocatable(f"{other}/stick", 0)
    assert (cluster.devices(driver), cluster.devices(other)) == ({}, {})
    assert {each["reason"] for each in series(node, agent, "devlet_device_cordoned")} == {"new firmware"}

    def reported():
        events = cluster.api.find("Event", "default", fields="reason=DeviceCordoned")
        return any(driver in event["message"] and "new firmware" in event["message"] for event in events)

    namespace.wait_for("the cordon's event", reported)

    waiting = {
        "late-limit": {"limits": limits},
        "late-other": {"limits": {f"{other}/stick": 1}},
        "late-claim": {"claims": ["late"]},
    }
    namespace.apply(*(harness.pod(name, **needs) for name, needs in waiting.items()))
    namespace.restart_containers("limit", "claim")
    for pod in waiting:
        namespace.wait_event(pod, "FailedScheduling")
    for pod in ("limit", "claim"):
        assert namespace.container(pod)["restartCount"] == 1
        namespace.exec(pod, "test -c /dev/cordoned/stick")

    # This is what a drain asks for. Without it, the scheduler would give the ended holder's slot to a waiting pod.
    ask(node.path(f"/var/lib/kubelet/plugins/{driver}/{SOCKET_NAME}"), command="cordon", device=id, draining=True)
    cluster.wait_allocatable(f"{driver}/stick", 0)
    namespace.delete("limit", "claim")
    namespace.wait_for("the ended pods to leave the metric", lambda: users() == {(namespace.name, "second")})
    assert {namespace.get("Pod", pod)["status"]["phase"] for pod in waiting} == {"Pending"}

    devlet(node, "uncordon", driver, id)
    for pod in waiting:
        namespace.wait_phase(pod, "Running")
