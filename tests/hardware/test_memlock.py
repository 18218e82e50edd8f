import pytest

from devlet.hardware.memlock import check_memory_lock
from devlet.platform.root import HostRoot


def run(root, pid, name, limit, in_pod=False):
    (folder := root / f"proc/{pid}").mkdir(parents=True)
    (folder / "comm").write_text(f"{name}\n")
    (folder / "status").write_text(f"Name:\t{name}\nNSpid:\t{pid}" + "\t1" * in_pod + "\nNSpgid:\t1\n")
    (folder / "limits").write_text(
        f"Max open files  1024  4096  files\nMax locked memory   {limit}  unlimited  bytes\n"
    )


@pytest.mark.parametrize("runtime", ["containerd", "crio"])
def test_runtimes_limit_is_a_finding_with_both_fixes(tmp_path, runtime):
    run(tmp_path, 7, runtime, 8 << 20)
    result = check_memory_lock(HostRoot(tmp_path), "VFIO")
    assert result.result == "finding" and "8192 KiB" in result.message
    assert all(word in result.fix for word in (runtime, "LimitMEMLOCK", "IPC_LOCK"))


def test_only_the_nodes_own_runtime_counts(tmp_path):
    run(tmp_path, 5, "sshd", 65536)
    run(tmp_path, 6, "containerd", 65536, in_pod=True)
    assert check_memory_lock(HostRoot(tmp_path), "VFIO").result == "not-checked"
    run(tmp_path, 7, "containerd", "unlimited")
    assert check_memory_lock(HostRoot(tmp_path), "VFIO").result == "ok"
