"""A reboot empties the CDI folder and keeps the ledger, and the runtime starts no container without the file."""

import pytest

from dev import harness

DRIVER = """
import devlet

class Widget(devlet.Driver):
    name = "{name}"

    def discover(self):
        yield devlet.Device("widget", "widget", edits=devlet.Edits(device_nodes=["/dev/widget"]))
"""


def plug(node, minor):
    node.run("sh", "-ec", f"rm -f /dev/widget; mknod /dev/widget c 1 {minor}")


def numbers(namespace, pod):
    return namespace.exec(pod, "head -c 1 /dev/widget >/dev/null; stat -c %t:%T /dev/widget")


@pytest.fixture
def agent(cluster, node, namespace, driver, tmp_path):
    """Has prepared the claim `widget` for the running pod `first`."""
    plug(node, minor=5)
    (tmp_path / "widget.py").write_text(DRIVER.format(name=driver))
    agent = cluster.start_agent(f"{tmp_path / 'widget.py'}:Widget", "--api", "dra")
    namespace.apply(harness.claim("widget", driver))
    namespace.run(harness.pod("first", claims=["widget"], restartPolicy="Always"))
    assert numbers(namespace, "first") == "1:5"
    return agent


@pytest.mark.slow
def test_container_starts_again_with_current_device_numbers(node, namespace, agent, cdi_files):
    agent.kill()
    [lost] = cdi_files("widget")
    lost.unlink()
    plug(node, minor=9)
    agent.start()
    assert cdi_files("widget")

    # The kubelet does not prepare again for a container's restart.
    namespace.restart_containers("first")
    assert namespace.container("first")["restartCount"] == 1
    assert numbers(namespace, "first") == "1:9"


def test_repeated_prepare_writes_the_file_again_before_it_answers(node, namespace, agent, cdi_files):
    [lost] = cdi_files("widget")
    lost.unlink()
    plug(node, minor=9)

    # A new kubelet has forgotten that the claim is prepared, and asks again for its next pod.
    registrations = agent.log.count("registered for DRA")
    node.restart("kubelet")
    namespace.wait_for("the kubelet to find the driver", lambda: agent.log.count("registered for DRA") > registrations)
    namespace.run(harness.pod("second", claims=["widget"]))

    assert numbers(namespace, "second") == "1:9"
