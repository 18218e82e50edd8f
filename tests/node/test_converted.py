"""A converted config takes the place of generic-device-plugin under a running pod, though its device IDs differ."""

import subprocess
import sys

import pytest

from dev import harness
from tests.node.test_drop_in import CONFIG, stand_in


@pytest.mark.slow
def test_running_pod_keeps_its_share_from_claims_and_can_restart(cluster, node, namespace, driver, tmp_path):
    resource = f"{driver}/source"
    with stand_in(node, resource):
        cluster.wait_allocatable(resource, 2)
        namespace.run(harness.pod("old", limits={resource: 1}, restartPolicy="Always"))
    cluster.wait_allocatable(resource, 0)
    (tmp_path / "old.yaml").write_text(CONFIG)
    convert = [sys.executable, "-m", "devlet", "convert", "--config", tmp_path / "old.yaml", f"--domain={driver}"]
    (tmp_path / "new.yaml").write_bytes(subprocess.check_output(convert))

    agent = cluster.start_agent("--config", tmp_path / "new.yaml", "--api=both")
    namespace.wait_for("one of the two shares to be published", lambda: len(cluster.devices(driver)) == 1)
    cluster.wait_allocatable(resource, 2)

    namespace.restart_containers("old")
    assert namespace.container("old")["restartCount"] == 1
    assert len(cluster.devices(driver)) == 1

    namespace.delete("old")
    namespace.wait_for("its share to be published", lambda: len(cluster.devices(driver)) == 2)
    assert "Traceback" not in agent.log
