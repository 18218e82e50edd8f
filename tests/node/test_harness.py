import os
import subprocess
import sys
from pathlib import Path

import pytest

from dev import harness
from dev.harness.setups import SETUPS

CHECKOUT = Path(__file__).parents[2]
OWNER = """
import pathlib, sys
from dev import harness

with harness.start_cluster(pathlib.Path(sys.argv[1]), NODES="2") as cluster:
    namespace = harness.Namespace(cluster, "other")
    namespace.run(harness.pod("idle", nodeName="node-2"))
    container = namespace.container("idle")["containerID"].rpartition("/")[2]
    print(container, cluster.node.settings["REALNODE"], *(node.path("/").parent for node in cluster.nodes), flush=True)
    sys.stdin.read()
"""


def cgroups_of(container):
    return subprocess.run(["find", "/sys/fs/cgroup", "-name", container], capture_output=True).stdout.splitlines()


@pytest.mark.matrix
@pytest.mark.gates
def test_cluster_is_the_one_that_was_asked_for_and_speaks_v1(cluster, namespace, driver):
    asked = {"K8S": "1.34.3", "SUITE": "forky", "GATES": "", **os.environ, **SETUPS.get(os.environ.get("SETUP"), {})}
    assert cluster.minor == int(asked["K8S"].split(".")[1])
    assert (cluster.containerd == "1.7") == (asked["SUITE"] == "trixie")
    assert cluster.node.path("/var/run/nri/nri.sock").is_socket()
    assert cluster.has_gate("DynamicResourceAllocation")
    assert cluster.has_gate("DRADeviceTaints") == ("DRADeviceTaints=true" in asked["GATES"])

    device = {"name": "a", "attributes": {"n": {"int": 1}}, "capacity": {"memory": {"value": "1Gi"}}}
    pool = {"name": "p", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "allNodes": True, "pool": pool, "devices": [device]}
    namespace.apply({"kind": "ResourceSlice", "metadata": {"name": driver}, "spec": spec})
    assert [each["spec"] for each in cluster.slices(driver)] == [spec]
    cluster.api.delete("ResourceSlice", driver)
    namespace.apply(harness.claim("all", driver, allocationMode="All"))
    [request] = namespace.get("ResourceClaim", "all")["spec"]["devices"]["requests"]
    assert request == {"name": "device", "exactly": {"deviceClassName": driver, "allocationMode": "All"}}


@pytest.mark.matrix
def test_requests_of_each_shape_come_back_as_they_were_written(cluster, namespace, driver):
    def exact(name, **fields):
        return harness.request(name, driver, cel="true", allocationMode="ExactCount", count=2, **fields)

    requests = [exact("plain")]
    if cluster.has_gate("DRAAdminAccess"):
        namespace.allow_admin_access()
        requests.append(exact("admin", adminAccess=True))
    if cluster.has_gate("DRAPrioritizedList"):
        requests.append(harness.first_available("either", exact("big"), exact("small")))
    if cluster.has_gate("DRADeviceTaints"):
        requests.append(exact("tolerant", tolerations=[{"operator": "Exists"}]))
    if cluster.has_gate("DRAConsumableCapacity"):
        requests.append(exact("part", capacity={"requests": {"memory": "1Gi"}}))

    namespace.apply(*(make("many", driver, requests=requests) for make in (harness.claim, harness.claim_template)))

    assert namespace.get("ResourceClaim", "many")["spec"]["devices"]["requests"] == requests
    assert namespace.get("ResourceClaimTemplate", "many")["spec"]["spec"]["devices"]["requests"] == requests


@pytest.mark.slow
def test_cluster_goes_down_when_its_owner_is_killed_and_spares_its_neighbour(namespace, tmp_path):
    namespace.run(harness.pod("before"))
    command = [sys.executable, "-c", OWNER, tmp_path]
    with subprocess.Popen(command, cwd=CHECKOUT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        container, *traces = owner.stdout.readline().split()
        assert all(Path(trace).exists() for trace in traces)
        assert cgroups_of(container)
        owner.kill()

    namespace.run(harness.pod("during"))

    harness.wait_for("its state and processes to go", lambda: not any(Path(trace).exists() for trace in traces))
    assert cgroups_of(container) == []
    assert namespace.exec("before", "echo alive") == "alive"


@pytest.mark.usefixtures("cluster")
def test_machine_that_cannot_run_it_is_told_all_that_it_lacks(tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name not in ("micromamba", "apt-get", "openssl"):
            (programs / program.name).symlink_to(program)
    bare = {"PATH": str(programs), "REALNODE_CACHE": str(tmp_path / "empty")}

    with pytest.raises(harness.Unavailable) as lack, harness.start_cluster(tmp_path, **bare):
        pass

    for missing in ("micromamba", "apt-get", "openssl"):
        assert f"the program {missing}" in str(lack.value)
