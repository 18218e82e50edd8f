"""Entries that offer the same hardware, by the same path or by another, on a real kubelet."""

import json
import shutil
import sys

import pytest

from dev import harness
from dev.soak.rig import FOREVER, Rig, hold

# The kernel keeps major 60 for local use, so these nodes open nothing.
NODES = "mkdir -p /dev/twins; cd /dev/twins; rm -f ./*; mknod first c 60 1; mknod second c 60 1"


def test_one_device_under_two_paths_has_one_holder_also_once_its_entry_has_left_the_config(
    cluster, node, namespace, driver, config
):
    node.run("sh", "-ec", NODES)
    other = f"other-{driver}"
    first, second = (
        {"type": "host", "name": name, "resources": {"stick": {"path": path}}}
        for name, path in [(driver, "/dev/twins/first"), (other, "/dev/twins/*")]
    )
    agent = cluster.start_agent("--config", config(first, second))
    cluster.wait_allocatable(f"{other}/stick", 1)
    cluster.wait_allocatable(f"{driver}/stick", 1)

    namespace.run(harness.pod("holder", limits={f"{driver}/stick": 1}))
    cluster.wait_allocatable(f"{other}/stick", 0)
    namespace.wait_for("the other entry's slice to empty", lambda: not cluster.devices(other))

    agent.kill()
    agent = cluster.start_agent("--config", config(second))
    namespace.apply(harness.device_class(other), harness.claim("stick", other), harness.pod("next", claims=["stick"]))
    namespace.wait_event("next", "FailedScheduling")
    status = json.loads(node.run("sh", "-c", '"$0" -m devlet status -o json || true', sys.executable))
    [[device]] = (each["devices"] for each in status["drivers"] if each["name"] == other)
    assert (device["state"], driver in device["reason"]) == ("held", True)

    namespace.delete("holder")
    namespace.wait_phase("next", "Running")
    cluster.agents.pop(0)  # It was killed on purpose, and the clean-up would force the pods out for that.


@pytest.mark.slow
def test_device_whose_holder_ended_after_the_ledger_was_deleted_is_not_given_out_unreleased(
    cluster, node, namespace, driver
):
    rig = Rig(cluster, driver, 1)
    agent = rig.start_agent()
    cluster.wait_allocatable(rig.resource, 1)
    rig.run(namespace, rig.pod("holder", "device-plugin", hold(FOREVER)))
    agent.kill()
    namespace.delete("holder")
    for file in rig.plugin_folder.glob("ledger.db*"):
        file.unlink()
    shutil.rmtree(rig.plugin_folder / "links")
    rig.config.write_text(rig.config.read_text().replace('"count": 1', '"count": 0'))
    agent.start()
    agent.terminate()

    rig.config.write_text(rig.config.read_text().replace('"count": 0', '"count": 1'))
    agent.start()

    assert (rig.status()["lock-0"]["state"], rig.published(), rig.noted("release")) == ("out-of-service", set(), [])
    node.run(sys.executable, "-m", "devlet", "clear", driver, "--after-loss")
    namespace.wait_for("the device to be offered", rig.published)
