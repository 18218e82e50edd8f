"""Finds a pod's running containers, and signals them, without the container runtime's socket.

That socket would give the agent full control of every container, and its path differs between distributions. The
kubelet's log links name each container's ID instead, and every runtime names the container's cgroup after that ID.
A container that runs in a virtual machine has no such cgroup on the host, and is not found.
"""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path

import msgspec

from devlet.kubelet.cgroups import container_of, find_cgroups, has_process, hierarchy, log_links

# The kubelet cuts a link's name to 255 bytes, which can take the end of the ID. A shorter rest could be another's.
_SHORTEST_ID = 12
_PROC = Path("/proc")


class RunningContainer(msgspec.Struct, frozen=True):
    id: str
    name: str
    pod: str
    """NAMESPACE/NAME."""
    pod_uid: str
    cgroup: Path

    def __str__(self) -> str:
        return f"container {self.name} of pod {self.pod}"


def running_containers(links_folder: Path, cgroup_mount: Path, pod_uids: Collection[str]) -> list[RunningContainer]:
    links = [link for link in log_links(links_folder) or () if link.pod_uid in pod_uids]
    tree = hierarchy(cgroup_mount)
    try:
        cgroups = find_cgroups(tree, inside_pods=True).containers if links and tree else {}
    except OSError:
        return []
    return [
        RunningContainer(id, link.container, link.pod, link.pod_uid, cgroup)
        for link in links
        if len(link.id_prefix) >= _SHORTEST_ID
        for id, cgroup in cgroups.items()
        if id.startswith(link.id_prefix) and has_process(cgroup)
    ]


def signal_container(id: str, signal: int, proc: Path = _PROC) -> bool:
    """Signal the container's main process, and any of `kubectl exec`. False if this process can see none of them.

    They are the ones whose parent is outside the container. The caller needs the host's process IDs, and CAP_KILL.
    """

    def is_inside(pid: int | str) -> bool:
        return id in map(container_of, re.split("[/\n]", os.fsdecode((proc / str(pid) / "cgroup").read_bytes())))

    parents = {}
    for pid in filter(str.isdigit, os.listdir(proc)):
        with contextlib.suppress(OSError):  # The process has ended.
            if is_inside(pid):
                # The program's name is in brackets, and may have any character. The state and the parent follow it.
                parents[int(pid)] = int((proc / pid / "stat").read_bytes().rpartition(b")")[2].split()[1])
    for each in sorted(parents):
        if parents[each] not in parents:
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                if is_inside(each):  # The search may have taken long enough for another process to get this ID.
                    os.kill(each, signal)
    return bool(parents)
