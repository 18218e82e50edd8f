"""Reads what the host's files show of pods: their cgroups, and the links to their containers' logs.

The agent must know whether a pod still has a process before it releases the pod's devices, and no kubelet API says so
reliably. Two places on the host do, and neither holds any data of a pod:

- The kubelet makes a pod's cgroup before it sets the pod up, and removes it after the last container has stopped
  (SyncPod and SyncTerminatedPod in pkg/kubelet/kubelet.go).
- It makes a link in /var/log/containers when it has started a container, and removes it with the container
  (pkg/kubelet/kuberuntime/legacy.go). The link gives the pod's name and UID, and the container's ID. Only its text is
  read: the logs themselves are in /var/log/pods, which the agent's pod does not mount.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

import msgspec

CGROUP_DIR = "/sys/fs/cgroup"
CONTAINER_LINKS_DIR = "/var/log/containers"

# "pod<UID>" under the cgroupfs driver, and "kubepods-burstable-pod<UID>.slice" under systemd, which writes the UID's
# dashes as underscores. A static pod's UID is 32 digits with no dashes.
_POD = re.compile(r"(?:.*-)?pod([0-9a-f_-]{32,36})(?:\.slice)?")
# "<ID>", "cri-containerd-<ID>.scope", "crio-<ID>.scope" or "system.slice:cri-containerd:<ID>".
_CONTAINER = re.compile(r"(?!crio-conmon-)(?:.*[-:])?([0-9a-f]{64})(?:\.scope)?")
# A link is named "<POD>_<NAMESPACE>_<CONTAINER>-<ID>.log". It leads to ".../<NAMESPACE>_<POD>_<UID>/<CONTAINER>/0.log".
_TARGET = re.compile(r".*/([^/_]+)_([^/_]+)_([^/_]+)/([^/]+)/[^/]+")


class Cgroups(msgspec.Struct, frozen=True):
    """The folders of the cgroups that were found, by pod UID and by container ID."""

    pods: dict[str, Path] = msgspec.field(default_factory=dict)
    containers: dict[str, Path] = msgspec.field(default_factory=dict)


def hierarchy(mount: Path) -> Path | None:
    """The tree to read: the only one under cgroup v2, and that of the pids controller under v1."""
    if (mount / "cgroup.controllers").exists():
        return mount
    return mount / "pids" if (mount / "pids").is_dir() else None


def container_of(name: str) -> str | None:
    """The ID of the container that has a cgroup of this name."""
    return found[1] if (found := _CONTAINER.fullmatch(name)) else None


def find_cgroups(tree: Path, *, inside_pods: bool) -> Cgroups:
    """Search the whole tree, because the kubelet's cgroupRoot can be anywhere. Raises OSError if it cannot be read."""
    found, pending = Cgroups(), [str(tree)]
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                children = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
        except FileNotFoundError:  # The cgroup was removed during the search.
            continue
        for child in children:
            if pod := _POD.fullmatch(child.name):
                found.pods[pod[1].replace("_", "-")] = Path(child.path)
            elif container := container_of(child.name):
                found.containers[container] = Path(child.path)
            if inside_pods or not pod:
                pending.append(child.path)
    return found


def has_process(cgroup: Path) -> bool | None:
    """Whether the cgroup or one below it has a process. None if it has gone, and True if it cannot be read.

    This does not read cgroup.procs, because under v1 that leaves out the processes of other PID namespaces.
    """
    for name, when_empty in (("cgroup.events", "populated 0"), ("pids.current", "0")):
        try:
            return when_empty not in (cgroup / name).read_text().splitlines()
        except OSError:
            continue
    return True if cgroup.exists() else None


class StartedPod(msgspec.Struct, frozen=True):
    """A pod in which the kubelet has started a container, which may have ended since."""

    name: str
    """NAMESPACE/NAME."""
    container_ids: set[str | None] = msgspec.field(default_factory=set)
    """None stands for a container whose ID the kubelet has cut off, to fit a long name into a file's name."""


class LogLink(NamedTuple):
    pod: str
    """NAMESPACE/NAME."""
    pod_uid: str
    container: str
    id_prefix: str
    """As much of the container's ID as fits in the link's name."""


def log_links(folder: Path) -> list[LogLink] | None:
    """One for each container that the kubelet has started and not yet removed. None if the folder cannot be read."""
    try:
        names = os.listdir(folder)
    except OSError:
        return None
    links = []
    for name in names:
        try:
            target = _TARGET.fullmatch(os.readlink(f"{folder}/{name}"))
        except OSError:  # The file has gone, or is not a link.
            continue
        if target:
            namespace, pod, uid, container = target.groups()
            id_prefix = name.removesuffix(".log")[len(f"{pod}_{namespace}_{container}-") :]
            links.append(LogLink(f"{namespace}/{pod}", uid, container, id_prefix))
    return links


def started_pods(folder: Path) -> dict[str, StartedPod] | None:
    """The pods that have a log link in `folder`, by UID. None if the folder cannot be read."""
    if (links := log_links(folder)) is None:
        return None
    pods: dict[str, StartedPod] = {}
    for link in links:
        pods.setdefault(link.pod_uid, StartedPod(link.pod)).container_ids.add(container_of(link.id_prefix))
    return pods
