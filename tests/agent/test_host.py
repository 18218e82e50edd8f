import subprocess
from pathlib import Path

import pytest

from devlet.agent.host import NodeHost
from devlet.platform.root import HostRoot

HOST = NodeHost("node-1", HostRoot(Path("/")), "/unused")


def test_arguments_stay_text_and_the_agents_variables_stay_out(monkeypatch):
    monkeypatch.setenv("SECRET", "x")
    assert HOST.run(["echo", "$SECRET; true"]).stdout == "$SECRET; true\n"
    assert HOST.run(["sh", "-c", "echo $SECRET$GIVEN; cat"], env={"GIVEN": "y"}, input="z").stdout == "y\nz"


def test_failure_carries_the_programs_own_words():
    with pytest.raises(subprocess.CalledProcessError, match=r"^sh .*\b3\b.*no such board") as failure:
        HOST.run(["sh", "-c", "echo no such board >&2; exit 3", "a-secret"])
    assert (failure.value.returncode, "a-secret" in str(failure.value)) == (3, False)
    assert HOST.run(["false"], check=False).returncode == 1


def test_program_is_stopped_at_its_time_limit_though_a_child_holds_its_output():
    with pytest.raises(subprocess.TimeoutExpired):
        HOST.run(["sh", "-c", "sleep 1000 & wait"], timeout=0.1)


def test_program_is_looked_for_under_the_host_root(tmp_path):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        NodeHost("node-1", HostRoot(tmp_path), "/unused").run(["true"])
    assert (failure.value.returncode, str(tmp_path) in str(failure.value)) == (127, True)


def test_directory_is_a_host_path_that_exists(tmp_path):
    host = NodeHost("node-1", HostRoot(tmp_path), "/plugins/a/data")
    assert host.path(host.directory) == tmp_path / "plugins/a/data"
    assert host.path(host.directory).is_dir()


def test_kernels_own_files_are_read_without_the_hosts_proc_and_its_processes_are_not(tmp_path):
    host = NodeHost("node-1", HostRoot(tmp_path), "/data")
    assert "Character devices:" in host.path("/proc/devices").read_text()
    assert not any(host.path(path).exists() for path in ("/proc", "/proc/1", "/proc/mounts", "/proc/net/dev"))
