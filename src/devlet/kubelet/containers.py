"""The names of the node's pods and the IDs of their containers, read from the links in /var/log/containers.

The kubelet makes a link when it has started a container, and removes it with the container
(pkg/kubelet/kuberuntime/legacy.go). Only the text of each link is read. The logs that the links lead to are in
/var/log/pods, which the agent's pod does not have.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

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
