"""What a driver can ask of the cluster.

`Kube` is the interface of `self.kube`, through which a running driver reads and writes Kubernetes objects. `Manifests`
is what its `manifests()` hook returns: the mounts, rights and privileges that the agent's pod needs for that driver.
"""

import builtins
import itertools
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from devlet.model.edits import Mount
from devlet.model.errors import ConfigError

# Below each of these are the kubelet's, a runtime's or a process's files, and so pods' secrets or logs.
_FOLDERS_WITH_SECRETS = ("/", "/etc", "/proc", "/run", "/var", "/var/lib", "/var/log", "/var/run", "/var/snap")

# Paths and globs that may name a disk, or a node that passes commands to one.
_DISK_PATH = re.compile(
    r"/dev/([*?\[]|(disk|block|mapper|bsg|zvol|md)(/|$)|(sd|hd|vd|xvd|dasd)[a-z*?\[]|"
    r"(nvme|ng|sg|sr|mmcblk|loop|nbd|rbd|md|dm-|zd|pmem)([0-9*?\[]|$)|cdrom)"
)


class Kube(Protocol):
    """The API server, on plain dicts. A request that fails raises `KubeError`. `labels` and `fields` are selectors."""

    @property
    def namespace(self) -> str:
        """The namespace of the agent's pod, or of the kubeconfig's context."""

    async def get(self, api_version: str, kind: str, name: str, namespace: str | None = None) -> dict[str, Any] | None:
        """None if there is no such object."""

    async def list(
        self, api_version: str, kind: str, namespace: str | None = None, labels: str = "", fields: str = ""
    ) -> builtins.list[dict[str, Any]]:
        """With no namespace, it lists the objects of all namespaces."""

    def watch(
        self, api_version: str, kind: str, namespace: str | None = None, labels: str = "", fields: str = ""
    ) -> AsyncIterator[builtins.list[dict[str, Any]]]:
        """Yield the whole list, at once and after each change. It waits out an outage, and raises if it is refused."""

    async def apply(self, object: Mapping[str, Any], subresource: str | None = None) -> dict[str, Any]:
        """Server-side apply, as the driver: a field that it set before and now leaves out is removed."""

    async def create(self, object: Mapping[str, Any]) -> dict[str, Any]:
        """If an object of that name exists, the error's status is 409."""

    async def patch(self, object: Mapping[str, Any], subresource: str | None = None) -> dict[str, Any]:
        """Merge this into the object that it names. With a `resourceVersion`, only if that is still the latest."""

    async def delete(self, api_version: str, kind: str, name: str, namespace: str | None = None) -> None:
        """It is not an error if the object is already gone."""


@dataclass(frozen=True, kw_only=True)
class Manifests:
    """What a driver needs in a cluster, beyond what the agent needs for itself. `Driver.manifests()` returns this.

    All drivers of a config share one pod, which gets everything that any of them asks for.
    """

    mounts: Sequence[Mount] = ()
    """Host folders to mount. One with no `container_path` is mounted where `self.host.path` finds it."""
    rules: Sequence[Mapping[str, Any]] = ()
    """RBAC rules for the agent's ClusterRole."""
    objects: Sequence[Mapping[str, Any]] = ()
    """More Kubernetes objects to deploy, such as a CustomResourceDefinition or a controller's Deployment."""
    samples: Sequence[Mapping[str, Any]] = ()
    """What `devlet manifests --samples` prints for this driver, if a pod that only asks for a device cannot run."""
    capabilities: Sequence[str] = ()
    """Linux capabilities for the agent's container, such as "NET_ADMIN". By default it has none."""
    privileged: bool = False
    host_network: bool = False
    host_pid: bool = False
    """Needed to run a program of the host that looks itself up in /proc by its process ID, as CNI plugins do."""
    labels_node: bool = False
    """Lets the agent set labels that are prefixed with the driver's name on its own Node, and change nothing else."""
    disks: bool = False
    """Set this if a device may be a disk. Without it the agent cannot check that a disk is unused, and offers none."""
    cdi: bool = False
    """Set this if the driver's edits may have `cdi_devices`. The agent then needs its CDI folder under either API."""

    @classmethod
    def to_see(cls, *paths: str) -> "Manifests":
        """Asks for the read-only mounts with which the agent sees these host paths or globs appear and disappear.

        The folder above each path is mounted, because the runtime would create a path that is missing. But a folder
        that leads to pods' secrets, such as /var/lib or /run, is never mounted: a path directly below one is mounted
        itself. A path that is named like a disk, such as /dev/sd*, also sets `disks`.
        """
        mounts = [Mount(folder, read_only=True) for folder in dict.fromkeys(map(_mount_that_shows, paths))]
        return cls(mounts=mounts, disks=any(map(_DISK_PATH.match, paths)))


def restricted_context() -> dict[str, Any]:
    """A container's `securityContext` that passes the restricted Pod Security level, for a sample pod."""
    return {
        "runAsNonRoot": True,
        "runAsUser": 65534,
        "runAsGroup": 65534,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def _mount_that_shows(path: str) -> str:
    parts = [part for part in path.split("/") if part not in ("", ".")]
    fixed = list(itertools.takewhile(lambda part: not re.search(r"[*?[\\]", part), parts))
    folder = "/" + "/".join(fixed[:-1] if fixed == parts else fixed)
    if folder not in _FOLDERS_WITH_SECRETS:
        return folder
    itself = "/" + "/".join(parts)
    # A socket such as /run/pcscd.sock is missing after each boot, and the runtime would make a folder in its place.
    is_volatile_file = folder in ("/run", "/var/run") and "." in parts[-1]
    if fixed != parts or is_volatile_file or itself in _FOLDERS_WITH_SECRETS:
        raise ConfigError(
            f"to see {path!r:.200}, the agent's pod would mount a folder that leads to other pods' secrets; "
            "name each path without a glob, move it into a folder of its own, or run the agent on the host"
        )
    return itself
