"""The files that a host, its kubelet and its containers leave under a pretend root."""

import itertools
import secrets
import shutil
import uuid
from pathlib import Path
from typing import Literal

from devlet.system.root import HostRoot
from devlet.testing.pods import Pod

_ROOT_MOUNT = "25 1 8:1 / / rw,relatime - ext4 /dev/sda1 rw\n"
_TOKEN_VOLUME = "volumes/kubernetes.io~projected/kube-api-access-x7k2p"


def replace_file(path: Path, text: str) -> None:
    """Write and rename, as the kubelet does: a watcher of the folder sees a move, and a reader never half a file."""
    draft = path.with_name(f".{secrets.token_hex(4)}")
    draft.write_text(text)
    draft.replace(path)


class Machine:
    def __init__(self, folder: Path, kubelet_dir: str) -> None:
        self.root = HostRoot(folder)
        self.kubelet_dir = kubelet_dir
        self.cgroups: Literal["cgroupfs", "systemd", "flat"] = "cgroupfs"
        """How containers' cgroups are named. Without per-pod cgroups they are flat, and do not name the pod."""
        self._pids = itertools.count(1000)

    def path(self, host_path: str) -> Path:
        """Where `host_path` is, with every link followed as the host would."""
        return self.root.mount / self.root.resolve(host_path).lstrip("/")

    def folder(self, host_path: str) -> Path:
        path = self.path(host_path)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, host_path: str, text: str = "") -> None:
        """Make a file. An empty one stands in for a device node, which only root could make."""
        path = self.path(host_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def link(self, host_path: str, target: str) -> None:
        parent, _, name = host_path.rpartition("/")
        path = self.folder(parent) / name
        path.unlink(missing_ok=True)
        path.symlink_to(target)

    def boot(self) -> None:
        for volatile in ("/run", "/proc"):
            shutil.rmtree(self.folder(volatile))
            self.folder(volatile)
        self.link("/var/run", "../run")
        for name in ("null", "zero", "full", "random", "urandom"):
            self.write(f"/dev/{name}")
        self.write("/proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
        self._write_process(1, "systemd", "/init.scope", _ROOT_MOUNT)
        self.folder(f"{self.kubelet_dir}/pods")
        self.folder("/var/log/pods")

    def _write_process(self, pid: int, command: str, cgroup: str, mounts: str) -> None:
        for name, text in {"comm": f"{command}\n", "cgroup": f"0::{cgroup}\n", "mountinfo": mounts}.items():
            self.write(f"/proc/.new/{name}", text)
        self.path("/proc/.new").rename(self.path(f"/proc/{pid}"))

    def _pod_dir(self, pod: Pod) -> str:
        return f"{self.kubelet_dir}/pods/{pod.uid}"

    def _log_dir(self, pod: Pod) -> str:
        return f"/var/log/pods/{pod.namespace}_{pod.name}_{pod.uid}"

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
        termination_log = f"containers/{name}/{container_id[:8]}"
        self.write(f"{self._pod_dir(pod)}/etc-hosts", f"# Kubernetes-managed hosts file.\n10.0.0.2\t{pod.name}\n")
        self.write(f"{self._pod_dir(pod)}/{termination_log}")
        self.write(f"{self._log_dir(pod)}/{name}/0.log")
        scope = f"kubepods-besteffort-pod{pod.uid.replace('-', '_')}.slice/cri-containerd-{container_id}.scope"
        cgroup = {
            "cgroupfs": f"/kubepods/besteffort/pod{pod.uid}/{container_id}",
            "systemd": f"/kubepods.slice/kubepods-besteffort.slice/{scope}",
            "flat": f"/k8s.io/{container_id}",
        }[self.cgroups]
        source = self.root.resolve(self._pod_dir(pod))
        mounts = (
            "700 600 0:90 / / rw,relatime - overlay overlay rw\n"
            f"701 700 8:1 {source}/etc-hosts /etc/hosts rw,relatime - ext4 /dev/sda1 rw\n"
            f"702 700 8:1 {source}/{termination_log} /dev/termination-log rw,relatime - ext4 /dev/sda1 rw\n"
        )
        pod.pids[name] = next(self._pids)
        self._write_process(pod.pids[name], "sleep", cgroup, mounts)

    def stop_container(self, pod: Pod, name: str) -> None:
        shutil.rmtree(self.path(f"/proc/{pod.pids.pop(name)}"))

    def remove_pod(self, pod: Pod) -> None:
        """Its log folder stays: a real kubelet removes that only at a later garbage collection."""
        shutil.rmtree(self.path(self._pod_dir(pod)), ignore_errors=True)
