"""The simulated host's file system: a folder that stands for `/`, with the files that a node would have in it.

The agent learns whether a pod still runs from the host's cgroups and container log links, and it reads /proc to see
who uses a disk. `Machine` creates and removes those files at the same steps as a real kubelet and runtime do. Every
path argument is a host path, which is resolved inside the folder. Only root can make a device node, so an empty file
or a FIFO stands in for one.
"""

import itertools
import os
import secrets
import shutil
import signal
import stat
import uuid
from pathlib import Path
from typing import Literal

from devlet.core.device_nodes import is_device_node
from devlet.kubelet.cgroups import CGROUP_DIR, CONTAINER_LINKS_DIR
from devlet.platform.root import HostRoot
from devlet.sim.objects import Pod

_ROOT_MOUNT = "25 1 8:1 / / rw,relatime - ext4 /dev/sda1 rw\n"
_CONTAINER_MOUNT = "700 600 0:90 / / rw,relatime - overlay overlay rw\n"
_TOKEN_VOLUME = "volumes/kubernetes.io~projected/kube-api-access-x7k2p"


def replace_file(path: Path, text: str) -> None:
    """Write a file and rename it into place, as the kubelet does. A watcher sees a move, and no reader sees half."""
    draft = path.with_name(f".{secrets.token_hex(4)}")
    draft.write_text(text)
    draft.replace(path)


class Machine:
    def __init__(self, folder: Path, kubelet_dir: str) -> None:
        self.root = HostRoot(folder)
        self.kubelet_dir = kubelet_dir
        self.cgroups: Literal["cgroupfs", "flat"] = "cgroupfs"
        """The layout of the cgroups. "flat" is a kubelet with `cgroupsPerQOS: false`, where a pod has no cgroup."""
        self._pids = itertools.count(1000)
        self._stand_ins: set[Path] = set()
        self._container_cgroups: dict[int, str] = {}
        self._running: dict[int, tuple[Pod, str]] = {}

    def path(self, host_path: str) -> Path:
        """Where the test can open `host_path`. Links are followed as the host would follow them."""
        return self.root.mount / self.root.resolve(host_path).lstrip("/")

    def folder(self, host_path: str) -> Path:
        """Make a folder with its parents, and return where the test can open it."""
        path = self.path(host_path)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, host_path: str, text: str = "") -> None:
        """Make a file with its folders. An empty file stands in for a device node."""
        path = self.path(host_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.is_fifo():  # a FIFO stands in for a device node already, and opening it would block
            path.write_text(text)

    def is_device_node(self, path: Path, status: os.stat_result) -> bool:
        """The agent's test for a device node here. A file once seen empty still counts after a driver writes to it."""
        if stat.S_ISREG(status.st_mode) and not status.st_size:
            self._stand_ins.add(path)
        return path in self._stand_ins or is_device_node(path, status)

    def make_fifos(self) -> None:
        """Turn the empty files in /dev into FIFOs, which an agent in another process accepts as device nodes."""
        for path in list(self.path("/dev").rglob("*")):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) and not status.st_size:
                path.unlink()
                os.mkfifo(path, stat.S_IMODE(status.st_mode))

    def link(self, host_path: str, target: str) -> None:
        parent, _, name = host_path.rpartition("/")
        path = self.folder(parent) / name
        path.unlink(missing_ok=True)
        path.symlink_to(target)

    def boot(self) -> None:
        """Empty the file systems that do not survive a reboot, and make the files that a fresh host has."""
        for volatile in ("/run", "/proc", CGROUP_DIR):
            shutil.rmtree(self.folder(volatile))
        self.folder("/run")
        self.link("/var/run", "../run")
        for name in ("null", "zero", "full", "random", "urandom"):
            self.write(f"/dev/{name}")
        self.write("/proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
        self._write_process(1, "systemd", "/init.scope", _ROOT_MOUNT)
        self.folder(f"{self.kubelet_dir}/pods")
        self.folder("/var/log/pods")
        self.folder(CONTAINER_LINKS_DIR)
        self.write(f"{CGROUP_DIR}/cgroup.controllers", "cpu memory pids\n")

    def _write_process(self, pid: int, command: str, cgroup: str, mounts: str) -> None:
        """The folder is renamed into place, so that a reader of /proc never sees a process with files missing."""
        for name, text in {"comm": f"{command}\n", "cgroup": f"0::{cgroup}\n", "mountinfo": mounts}.items():
            self.write(f"/proc/.new/{name}", text)
        self.path("/proc/.new").rename(self.path(f"/proc/{pid}"))

    def _pod_dir(self, pod: Pod) -> str:
        return f"{self.kubelet_dir}/pods/{pod.uid}"

    def _log_dir(self, pod: Pod) -> str:
        return f"/var/log/pods/{pod.namespace}_{pod.name}_{pod.uid}"

    def _pod_cgroup(self, pod: Pod) -> str | None:
        return f"/kubepods/besteffort/pod{pod.uid}" if self.cgroups == "cgroupfs" else None

    def _write_cgroup(self, cgroup: str | None, *, populated: bool) -> None:
        if cgroup:
            replace_file(self.folder(CGROUP_DIR + cgroup) / "cgroup.events", f"populated {populated:d}\nfrozen 0\n")

    def create_pod_cgroup(self, pod: Pod) -> None:
        """A simulated sandbox has no process, as under CRI-O, so the cgroup is empty while no container runs."""
        self._write_cgroup(self._pod_cgroup(pod), populated=bool(pod.pids))

    def remove_pod_cgroup(self, pod: Pod) -> None:
        if cgroup := self._pod_cgroup(pod):
            shutil.rmtree(self.path(CGROUP_DIR + cgroup), ignore_errors=True)

    def mount_volumes(self, pod: Pod) -> None:
        for name in ("plugins", "volumes"):
            self.folder(f"{self._pod_dir(pod)}/{name}")
        if pod.token_volume:
            self.write(f"{self._pod_dir(pod)}/{_TOKEN_VOLUME}/token", "simulated")

    def unmount_volumes(self, pod: Pod) -> None:
        shutil.rmtree(self.path(f"{self._pod_dir(pod)}/{_TOKEN_VOLUME}"), ignore_errors=True)

    def create_sandbox(self, pod: Pod) -> None:
        self.folder(self._log_dir(pod))

    def start_container(self, pod: Pod, name: str) -> None:
        container_id = secrets.token_hex(32)
        cgroup = f"{self._pod_cgroup(pod) or '/k8s.io'}/{container_id}"
        self.write(f"{self._log_dir(pod)}/{name}/0.log")
        pod.pids[name] = next(self._pids)
        self._write_process(pod.pids[name], "sleep", cgroup, _CONTAINER_MOUNT)
        self._container_cgroups[pod.pids[name]] = cgroup
        self._running[pod.pids[name]] = pod, name
        for each in (self._pod_cgroup(pod), cgroup):
            self._write_cgroup(each, populated=True)
        # The kubelet cuts the name to fit the limit of 255 bytes, which can take part of the container's ID.
        link = f"{pod.name}_{pod.namespace}_{name}-{container_id}"[:251]
        self.link(f"{CONTAINER_LINKS_DIR}/{link}.log", f"{self._log_dir(pod)}/{name}/0.log")

    def stop_container(self, pod: Pod, name: str) -> None:
        pid = pod.pids.pop(name)
        del self._running[pid]
        shutil.rmtree(self.path(f"/proc/{pid}"))
        shutil.rmtree(self.path(CGROUP_DIR + self._container_cgroups.pop(pid)))
        self._write_cgroup(self._pod_cgroup(pod), populated=bool(pod.pids))

    def signal_container(self, id: str, number: int) -> bool:
        """Stands in for the agent's function of this name. A container that the signal ends stays so until a sync."""
        for pid, (pod, name) in self._running.items():
            if self._container_cgroups[pid].endswith(f"/{id}"):
                pod.signals.append((name, number))
                if number == signal.SIGKILL or not pod.ignores_sigterm:
                    self.stop_container(pod, name)
                return True
        return False

    def remove_pod(self, pod: Pod) -> None:
        """Remove a deleted pod's files. Its log folder stays, as a kubelet leaves that to garbage collection."""
        shutil.rmtree(self.path(self._pod_dir(pod)), ignore_errors=True)
        self.remove_pod_cgroup(pod)
        for link in self.folder(CONTAINER_LINKS_DIR).iterdir():
            if link.readlink().is_relative_to(self._log_dir(pod)):
                link.unlink()
