"""Whether a running container's user may open its device nodes.

The runtime decides each node's owner, and the image may decide the user, so the pod's spec cannot settle this. On the
pod's node, the doctor compares the nodes in the container's /dev with the credentials of its processes. It opens no
device. From anywhere else it can only say that a container is at risk.
"""

import contextlib
import itertools
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from devlet.doctor.cluster import container_resources
from devlet.kube.api import Object
from devlet.model.doctor import CannotCheck, Result, finding, not_checked, ok
from devlet.model.names import short_list
from devlet.platform.processes import Process, read_or_empty

DENIED_FIX = (
    "give the device's rule 'mode: \"0666\"' and apply the manifests again, or add the node's group to the pod's "
    "securityContext.supplementalGroups; then replace the pod"
)
# What every container has in /dev, and the socket at which programs look for syslog.
_STANDARD = {"null", "zero", "full", "random", "urandom", "tty", "console", "ptmx", "pts", "shm", "mqueue", "core"}
_STANDARD |= {"fd", "stdin", "stdout", "stderr", "termination-log", "log"}
_MOST_FILES = 10_000  # A container can fill its own /dev.
_CAP_DAC_OVERRIDE = 1 << 1


def is_device_path(container: Object, path: str) -> bool:
    """Whether a path below /dev could come from a limit or a claim, and not from the runtime or a volume."""
    volumes = [each["mountPath"] for each in container.get("volumeMounts") or ()]
    volumes += [each["devicePath"] for each in container.get("volumeDevices") or ()]
    return path.split("/")[2] not in _STANDARD and not any(map(PurePosixPath(path).is_relative_to, volumes))


def _device_nodes(container: Object, process: Process) -> Iterator[tuple[str, os.stat_result]]:
    dev = str(process.path("/dev"))

    def files() -> Iterator[str]:
        for parent, folders, names in os.walk(dev):
            inside = "/dev" + parent.removeprefix(dev)
            folders[:] = [name for name in folders if is_device_path(container, f"{inside}/{name}")]
            yield from (f"{inside}/{name}" for name in (*folders, *names))

    for path in itertools.islice(files(), _MOST_FILES):
        with contextlib.suppress(OSError):
            status = os.lstat(dev + path.removeprefix("/dev"))
            if stat.S_IFMT(status.st_mode) in (stat.S_IFCHR, stat.S_IFBLK) and is_device_path(container, path):
                yield path, status


def may_open(credentials: dict[str, list[str]], node: os.stat_result) -> bool:
    """For reading or for writing. `credentials` is /proc/PID/status, whose last UID and GID are those for files."""
    if int(credentials["CapEff"][0], 16) & _CAP_DAC_OVERRIDE:
        return True
    if node.st_uid == int(credentials["Uid"][-1]):
        return bool(node.st_mode & 0o600)
    is_member = str(node.st_gid) in (credentials["Gid"][-1], *credentials["Groups"])
    return bool(node.st_mode & (0o060 if is_member else 0o006))


def _from_processes(container: Object, own: Sequence[Process]) -> list[Result]:
    nodes, name = dict(_device_nodes(container, own[0])), container["name"]
    denied = [path for path, node in nodes.items() if not any(may_open(each.status, node) for each in own)]
    if not denied:
        return [ok("access", f"container {name} may open {short_list(nodes)}")] if nodes else []
    node = nodes[min(denied)]
    problem = (
        f"container {name} runs as user {own[0].status['Uid'][-1]}, and is denied {short_list(denied)}: "
        f"{min(denied)} has owner {node.st_uid}, group {node.st_gid} and mode {stat.S_IMODE(node.st_mode):04o}"
    )
    return [finding("access", problem, DENIED_FIX)]


def check_access(pod: Object, container: Object, status: Object, processes: Sequence[Process]) -> list[Result]:
    """`container` is the spec of a running container, and `processes` are those of the doctor's machine."""
    context = {**(pod["spec"].get("securityContext") or {}), **(container.get("securityContext") or {})}
    id = status.get("containerID", "").partition("://")[2]
    # A privileged container has all of the host's nodes, so its own cannot be told from the rest.
    if id and not context.get("privileged"):
        # CRI-O's monitor, conmon, has a cgroup with the same ID but is outside the container.
        own = [each for each in processes if each.name != "conmon" and id in read_or_empty(each.folder / "cgroup")]
        with contextlib.suppress(CannotCheck):
            if own := [each for each in own if "CapEff" in each.status]:
                return _from_processes(container, own)
    user = (status.get("user") or {}).get("linux", {}).get("uid", context.get("runAsUser"))
    # A claim's nodes belong to the container's user. A limit's keep their owner on the host.
    if not container_resources(container) or not (user or context.get("runAsNonRoot")):
        return []
    risk = f"container {container['name']} is not root, so a limit's device node may be closed to it"
    return [not_checked("access", f"{risk}; to check, run this command as root on {pod['spec']['nodeName']}")]
