"""Signs of whether a pod still runs, none of which needs the API server.

The pod-resources list alone will not do: it leaves out init containers, and force-deleted pods that still run.
"""

import asyncio
import enum
import os
import re
import socket
import struct
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from devlet.kubelet import methods, sockets
from devlet.kubelet.client import Client
from devlet.kubelet.proto import podresources_pb2 as wire
from devlet.kubelet.server import RpcError
from devlet.system.files import names_in
from devlet.system.root import HostRoot
from devlet.system.tasks import in_thread

_CALL_SECONDS = 2
# The service allows bursts of 10 calls, then 100 a second among all its users.
_RATE_LIMIT_PAUSES = (0.02, 0.05, 0.2)
# The systemd cgroup driver writes a UID's dashes as underscores. Paths are relative to the agent's own cgroup, so
# "kubepods" may not be in them.
_POD_IN_CGROUP = re.compile(r"[/-]pod([0-9a-f_-]{32,36})(?![^/.\s])")
_POD_IN_MOUNTS = re.compile(r"/pods/([^/\s]+)/(?:containers/|etc-hosts)")
_FORKED_WITHOUT_EXEC = 0x40
# A container that is going to start does so well within this, and it is no longer than a release may take.
_START_SECONDS = 8


class Folder(enum.Enum):
    """What the kubelet's folder for a pod shows."""

    UNKNOWN = enum.auto()
    ABSENT = enum.auto()
    """The pod has not begun, or has stopped and been deleted."""
    MOUNTED = enum.auto()
    UNMOUNTED = enum.auto()
    """The kubelet takes volumes down only after the containers have stopped."""
    BARE = enum.auto()
    """The pod has no volumes to go by."""


@dataclass(frozen=True)
class ListedPod:
    containers: frozenset[str]
    slots: frozenset[tuple[str, str]]
    """Resource and ID."""


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:  # the process has ended
        return ""


def _is_stillborn(process: str) -> bool:
    """Whether it is runc, long since waiting to become a container's first process.

    If the kubelet dies during a container's start, containerd forgets the container and leaves this behind for good.
    """
    head, _, tail = _read(f"{process}/stat").rpartition(") ")
    if not head.partition("(")[2].startswith("runc:["):
        return False
    fields = tail.split()
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")
    # A container can take any name, but its first process cannot get this flag back.
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC) and age > _START_SECONDS


class Pods:
    def __init__(self, root: HostRoot, kubelet_dir: str) -> None:
        self._root = root
        self.kubelet_folder = root.path(kubelet_dir)
        self.folder = root.path(f"{kubelet_dir}/pods")
        self.socket = root.path(f"{kubelet_dir}/pod-resources/kubelet.sock")
        self._client = Client(self.socket)
        self._shares_pids = False
        self._scanning = asyncio.Lock()
        self._scans_begun = 0
        self._last_scan: tuple[int, set[str]] = 0, set()

    def close(self) -> None:
        self._client.close()

    async def listed(self) -> dict[str, ListedPod] | None:
        """By NAMESPACE/NAME, or None if the kubelet is away."""
        for pause in _RATE_LIMIT_PAUSES:
            try:
                reply = await self._client.call(methods.LIST_PODS, wire.ListPodResourcesRequest(), _CALL_SECONDS)
            except RpcError as error:
                if error.code != "RESOURCE_EXHAUSTED":
                    break
                await asyncio.sleep(pause)
                continue
            return {
                f"{pod.namespace}/{pod.name}": ListedPod(
                    frozenset(container.name for container in pod.containers),
                    frozenset((d.resource_name, id) for c in pod.containers for d in c.devices for id in d.device_ids),
                )
                for pod in reply.pod_resources
            }
        return None

    async def has_finished(self, pod: str) -> bool:
        """Whether the kubelet knows the pod and does not list it. It can tell from 1.34."""
        namespace, _, name = pod.partition("/")
        request = wire.GetPodResourcesRequest(pod_namespace=namespace, pod_name=name)
        try:
            await self._client.call(methods.GET_POD, request, _CALL_SECONDS)
        except RpcError:
            return False
        # In this order, as a kubelet that is just back may have learnt of the pod since any earlier list.
        listing = await self.listed()
        return listing is not None and pod not in listing

    def names(self) -> dict[str, str]:
        """NAMESPACE/NAME by UID, for the pods that have a log folder."""
        parts = (name.split("_") for name in names_in(self._root.path("/var/log/pods")))
        return {part[2]: f"{part[0]}/{part[1]}" for part in parts if len(part) == 3}

    def volume_folders(self, uid: str) -> list[Path]:
        volumes = self.folder / uid / "volumes"
        return [volumes / kind for kind in names_in(volumes)]

    def state(self, uid: str) -> Folder:
        try:
            if not self.folder.is_dir() or "/" in uid:
                return Folder.UNKNOWN
            if not (self.folder / uid).exists():
                return Folder.ABSENT
            kinds = [names_in(kind) for kind in self.volume_folders(uid)]
        except OSError:
            return Folder.UNKNOWN
        if not kinds:
            return Folder.BARE
        return Folder.MOUNTED if all(kinds) else Folder.UNMOUNTED

    def sees_processes(self) -> bool:
        """Whether /proc is the host's. In a container's own, every other pod would seem to have stopped."""
        if self._root.mount != Path("/"):
            return self._root.path("/proc/1").is_dir()
        if not self._shares_pids:
            try:
                with sockets.connect(self.socket) as peer:
                    pid, _, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            except OSError:
                return False
            self._shares_pids = pid != 0
        return self._shares_pids

    def _scan(self) -> set[str]:
        proc = self._root.path("/proc")
        processes = [f"{proc}/{name}" for name in os.listdir(proc) if name.isdecimal()]
        # Without per-pod cgroups, a container is known by the files that the kubelet mounts into each one.
        for file, pattern in [("cgroup", _POD_IN_CGROUP), ("mountinfo", _POD_IN_MOUNTS)]:
            if found := [
                (p, uid.replace("_", "-")) for p in processes for uid in pattern.findall(_read(f"{p}/{file}"))
            ]:
                running: set[str] = set()
                for process, uid in found:
                    if uid not in running and not _is_stillborn(process):
                        running.add(uid)
                return running
        return set()

    async def running(self, uids: Collection[str]) -> set[str] | None:
        """Those of `uids` that have a process, or None if the host's processes cannot be seen."""
        if not self.sees_processes():
            return None
        if not uids:
            return set()
        needed = self._scans_begun + 1
        async with self._scanning:  # callers share a scan, but only one that began after they asked
            if self._last_scan[0] < needed:
                self._scans_begun += 1
                self._last_scan = self._scans_begun, await in_thread(self._scan)
            return self._last_scan[1].intersection(uids)
