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


# MERGED: The names of the node's pods and the IDs of their containers, read from the links in /var/log/containers.
# MERGED:
# MERGED: The kubelet makes a link when it has started a container, and removes it with the container
# MERGED: (pkg/kubelet/kuberuntime/legacy.go). Only the text of each link is read. The logs that the links lead to are in
# MERGED: /var/log/pods, which the agent's pod does not have.

CONTAINER_LINKS_DIR = "/var/log/containers"
_LINK = re.compile(r".*-([0-9a-f]{64})\.log")
_TARGET = re.compile(r".*/([^/_]+)_([^/_]+)_([^/_]+)/[^/]+/[^/]+")


@dataclass(frozen=True)
class StartedPod:
    """A pod in which the kubelet has started a container, which may have ended since."""

    name: str
    """NAMESPACE/NAME."""
    container_ids: set[str | None] = field(default_factory=set)
    """None stands for a container whose ID the kubelet has cut off, to fit a long name into a file's name."""


def started_pods(folder: Path) -> dict[str, StartedPod] | None:
    """By pod UID, or None if the folder cannot be read."""
    try:
        names = os.listdir(folder)
    except OSError:
        return None
    pods: dict[str, StartedPod] = {}
    for name in names:
        try:
            target = _TARGET.fullmatch(os.readlink(f"{folder}/{name}"))
        except OSError:  # it has gone, or is no link
            continue
        if target:
            pod = pods.setdefault(target[3], StartedPod(f"{target[1]}/{target[2]}"))
            link = _LINK.fullmatch(name)
            pod.container_ids.add(link[1] if link else None)
    return pods
