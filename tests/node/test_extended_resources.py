"""The steps of docs/migrating.md that take a limit from the Device Plugin API to DRA."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from dev import harness

PAGE = Path(__file__).parents[2] / "docs/migrating.md"


@pytest.mark.gates
def test_same_pod_is_served_by_dra_once_the_stale_key_is_gone(cluster, node, namespace, driver, config):
    if not cluster.has_gate("DRAExtendedResource"):
        pytest.skip("the gate DRAExtendedResource is off")
    resource = f"{driver}/gpu"
    entry = {"type": "mock", "name": driver, "resources": {"gpu": {"count": 2}}}
    agent = cluster.start_agent("--config", config({**entry, "api": "device-plugin"}))
    cluster.wait_allocatable(resource, 2)
    namespace.run(harness.pod("before", limits={resource: 1}))
    namespace.delete("before")
    namespace.wait_for("its release", lambda: "released" in agent.log)

    file = config({**entry, "api": "dra", "extendedResources": {"gpu": resource}})
    printed = subprocess.check_output([sys.executable, "-m", "devlet", "manifests", "--image=i", f"--config={file}"])
    namespace.apply(*(each for each in yaml.safe_load_all(printed) if each["kind"] == "DeviceClass"))
    namespace.wait_for("the slices", lambda: cluster.devices(driver))
    cluster.wait_allocatable(resource, 0)
    namespace.apply(harness.pod("blocked", limits={resource: 1}))
    assert f"Insufficient {resource}" in namespace.wait_event("blocked", "FailedScheduling")
    namespace.delete("blocked")

    def status():
        return cluster.api.get("Node", node.name)["status"]

    # In place of the five minutes that the kubelet waits for a plugin to come back.
    node.stop("kubelet")
    node.path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint").unlink()
    node.start("kubelet")
    [command] = re.findall(r"kubectl patch node NODE.*?\n```", PAGE.read_text(), re.DOTALL)
    node.run("sh", "-c", command.rstrip("`").replace("NODE", node.name).replace("gpu.example.com/gpu", resource))

    namespace.run(harness.pod("after", limits={resource: 2}))
    assert namespace.env("after")["MOCK_GPU"] == "gpu-0,gpu-1"
    claim = namespace.get("Pod", "after")["status"]["extendedResourceClaimStatus"]["resourceClaimName"]
    assert [result["driver"] for result in namespace.allocated(claim)] == [driver] * 2
    assert resource not in {**status()["capacity"], **status()["allocatable"]}
