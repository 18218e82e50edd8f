import subprocess
import sys
from pathlib import Path

import pytest

import harness

CHECKOUT = Path(__file__).parents[2]
OWNER = """
import pathlib, sys, harness

with harness.start_cluster(pathlib.Path(sys.argv[1]), NODES="2") as cluster:
    namespace = harness.Namespace(cluster, "other")
    namespace.run(harness.pod("idle", nodeName="node-2"))
    container = namespace.container("idle")["containerID"].rpartition("/")[2]
    print(container, cluster.node.settings["REALNODE"], *(node.path("/").parent for node in cluster.nodes), flush=True)
    sys.stdin.read()
"""


def cgroups_of(container):
    return subprocess.run(["find", "/sys/fs/cgroup", "-name", container], capture_output=True).stdout.splitlines()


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
