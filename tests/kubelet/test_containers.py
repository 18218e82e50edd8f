import os
from signal import SIGTERM

from devlet.kubelet.containers import signal_container

ID, OTHER = "a" * 64, "b" * 64


def test_only_the_containers_processes_whose_parent_is_outside_it_are_signalled(tmp_path, monkeypatch):
    processes = {
        10: (1, f"0::/kubepods.slice/crio-conmon-{ID}.scope\n"),
        11: (10, f"0::/kubepods.slice/crio-{ID}.scope/container\n"),
        12: (11, f"0::/kubepods.slice/crio-{ID}.scope/container/\xff\n"),
        13: (10, f"5:pids:/../../pod1/{ID}\n0::/\n"),
        14: (1, f"0::/kubepods/pod1/{OTHER}\n"),
    }
    for pid, (parent, cgroup) in processes.items():
        (folder := tmp_path / str(pid)).mkdir()
        (folder / "cgroup").write_text(cgroup, "latin-1")
        (folder / "stat").write_text(f"{pid} (a) S 1 (b) S {parent} 0 0\n")
    (tmp_path / "15").mkdir()  # It has ended since /proc was listed.
    killed = []
    monkeypatch.setattr(os, "kill", lambda *call: killed.append(call))

    assert not signal_container("c" * 64, SIGTERM, tmp_path)
    assert signal_container(ID, SIGTERM, tmp_path)
    assert killed == [(11, SIGTERM), (13, SIGTERM)]
