"""The kubelet starts again and finds no container running, which is what a reboot is to its device manager."""

import socket

import pytest

from dev import harness

pytestmark = [pytest.mark.slow, pytest.mark.cluster()]


def power_off(node):
    node.stop("kubelet")
    for task in node.run("ctr", "-n", "k8s.io", "tasks", "ls", "--quiet").split():
        node.run("sh", "-c", 'ctr -n k8s.io tasks kill --signal SIGKILL "$0" || true', task)
    harness.wait_for("the containers to end", lambda: "RUNNING" not in node.run("ctr", "-n", "k8s.io", "tasks", "ls"))


@pytest.mark.parametrize("round", range(4))
def test_pods_with_limits_outlast_a_reboot_if_the_kubelet_waits_for_the_agent(
    cluster, node, namespace, driver, mock_config, round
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
