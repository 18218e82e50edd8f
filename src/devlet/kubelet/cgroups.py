"""Finds pods and containers in the host's cgroup tree, and says whether they have a process.

The kubelet makes a pod's cgroup before it sets the pod up, and removes it after the last container has stopped
(SyncPod and SyncTerminatedPod in pkg/kubelet/kubelet.go). The tree holds counters and no data of any pod.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

CGROUP_DIR = "/sys/fs/cgroup"
# "pod<UID>" under the cgroupfs driver, and "kubepods-burstable-pod<UID>.slice" under systemd, which writes the UID's
# dashes as underscores. A static pod's UID is 32 digits with no dashes.
_POD = re.compile(r"(?:.*-)?pod([0-9a-f_-]{32,36})(?:\.slice)?")
# "<ID>", "cri-containerd-<ID>.scope", "crio-<ID>.scope" or "system.slice:cri-containerd:<ID>".
_CONTAINER = re.compile(r"(?!crio-conmon-)(?:.*[-:])?([0-9a-f]{64})(?:\.scope)?")


@dataclass(frozen=True)
class Cgroups:
    pods: dict[str, Path] = field(default_factory=dict)
    """By pod UID."""
    containers: dict[str, Path] = field(default_factory=dict)
    """By container ID."""


def hierarchy(mount: Path) -> Path | None:
    """The tree to read: the only one under cgroup v2, and that of the pids controller under v1."""
    if (mount / "cgroup.controllers").exists():
        return mount
    return mount / "pids" if (mount / "pids").is_dir() else None


def find_cgroups(tree: Path, *, inside_pods: bool) -> Cgroups:
    """Search the whole tree, because the kubelet's cgroupRoot can be anywhere. Raises OSError if it cannot be read."""
    found, pending = Cgroups(), [str(tree)]
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                children = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
        except FileNotFoundError:
            continue
        for child in children:
            if pod := _POD.fullmatch(child.name):
                found.pods[pod[1].replace("_", "-")] = Path(child.path)
            elif container := _CONTAINER.fullmatch(child.name):
                found.containers[container[1]] = Path(child.path)
            if inside_pods or not pod:
                pending.append(child.path)
    return found


def has_process(cgroup: Path) -> bool | None:
    """Whether the cgroup or one below it has a process. None if it has gone, and True if it cannot be read.

    cgroup.procs will not do: under v1 it leaves out the processes of other PID namespaces.
    """
    for name, when_empty in (("cgroup.events", "populated 0"), ("pids.current", "0")):
        try:
            return when_empty not in (cgroup / name).read_text().splitlines()
        except OSError:
            continue
    return True if cgroup.exists() else None
