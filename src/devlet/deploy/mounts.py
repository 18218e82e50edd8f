"""Chooses the host folders that the agent's pod mounts: the fewest that the agent and its drivers need.

A folder is mounted at its host path under /host, unless a driver asks for another place. No folder that the agent needs
for itself leads to other pods' secrets, tokens or logs. If a folder that a driver asks for contains the kubelet's
folder or the host's shared memory, an empty volume (a mask) is mounted over that part.
"""

import posixpath
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from devlet.agent.options import NRI_SOCKET, driver_dir, holds_dir
from devlet.deploy.install import Install
from devlet.kubelet.cgroups import CGROUP_DIR, CONTAINER_LINKS_DIR
from devlet.model.allocation import DRA
from devlet.model.errors import ConfigError
from devlet.model.names import dns_label, printable

HOST_ROOT = "/host"
_NETNS_DIR = "/var/run/netns"


@dataclass(frozen=True)
class HostMount:
    host_path: str
    container_path: str
    writable: bool
    type: str | None = None
    """The hostPath volume's type."""
    propagates: bool = False
    """Whether the pod sees what the host later mounts and unmounts below this folder."""
    is_mask: bool = False
    """Whether this is an empty volume that hides `host_path` from the pod."""

    @property
    def name(self) -> str:
        return dns_label(self.container_path)


def _clean(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


def _under_root(path: str) -> str:
    return _clean(HOST_ROOT + path)


def _within(path: str, folder: str) -> bool:
    return PurePosixPath(path).is_relative_to(folder)


def _driver_mounts(install: Install) -> Iterator[HostMount]:
    for driver in install.drivers:
        for mount in driver.manifests.mounts:
            path = _clean(mount.host_path)
            container_path = _clean(mount.container_path) if mount.container_path else _under_root(path)
            yield HostMount(path, container_path, not mount.read_only)


def _avoid_var_run_link(install: Install, path: str) -> str:
    """Spells /var/run/X as /run/X if the host's /var is mounted.

    The pod then has the host's link from /var/run to /run, and the runtime cannot mount a folder through that link.
    """
    has_link = any(mount.container_path in (HOST_ROOT, f"{HOST_ROOT}/var") for mount in _driver_mounts(install))
    return path.removeprefix("/var") if has_link and path.startswith("/var/run/") else path


def cdi_dir(install: Install) -> str:
    return _avoid_var_run_link(install, install.preset.cdi_dir)


def _if_a_driver_attaches(install: Install, *paths: str) -> list[str]:
    """`paths` if a driver has an `attach` or `detach` hook for pod sandboxes, and otherwise nothing."""
    return [_avoid_var_run_link(install, path) for path in paths if any(driver.attaches for driver in install.drivers)]


def _agent_mounts(install: Install) -> Iterator[HostMount]:
    # With the type "Directory", a wrong path fails the pod. Otherwise it would be created, and the agent would wait
    # there for a kubelet for ever. The agent needs these folders under DRA too, because pods may still hold devices
    # that they got through the Device Plugin API under an earlier config.
    kubelet = install.preset.kubelet_dir
    for path, writable in [
        (install.preset.device_plugin_dir, True),
        (f"{kubelet}/plugins_registry", bool(install.serving(DRA))),
        (f"{kubelet}/pod-resources", False),
    ]:
        yield HostMount(path, _under_root(path), writable, "Directory")
    # The rest of "plugins" is left out, because that is where CSI drivers keep their sockets and mount their volumes.
    for path in (holds_dir(kubelet), *(driver_dir(kubelet, driver.entry.name) for driver in install.drivers)):
        yield HostMount(path, _under_root(path), True, "DirectoryOrCreate")
    names_cdi_devices = any(driver.manifests.cdi for driver in install.drivers)
    if install.serving(DRA) or install.preset.device_plugin_cdi or names_cdi_devices:
        yield HostMount(cdi_dir(install), _under_root(cdi_dir(install)), True, "DirectoryOrCreate")
    # The NRI socket's folder is mounted, because the runtime creates a new socket each time it starts.
    for path in _if_a_driver_attaches(install, posixpath.dirname(NRI_SOCKET), _NETNS_DIR):
        yield HostMount(path, _under_root(path), False, "DirectoryOrCreate")
    # The agent looks in these two to learn whether a pod's containers still run.
    for path in (CGROUP_DIR, CONTAINER_LINKS_DIR):
        yield HostMount(path, _under_root(path), False)


def _contains(outer: HostMount, inner: HostMount) -> bool:
    return (
        outer.container_path != inner.container_path
        and all(mount.container_path == _under_root(mount.host_path) for mount in (outer, inner))
        and _within(inner.host_path, outer.host_path)
    )


def _masks(install: Install, mounts: Mapping[str, HostMount]) -> Iterator[HostMount]:
    """There are none if a driver mounts the host's root: it runs the host's programs, so nothing can be hidden."""
    if HOST_ROOT not in mounts:
        for path in ("/dev/shm", install.preset.kubelet_dir):
            mask = HostMount(path, _under_root(path), True, is_mask=True)
            if mask.container_path not in mounts and any(_contains(outer, mask) for outer in mounts.values()):
                yield mask


def _is_covered(inner: HostMount, mounts: Collection[HostMount]) -> bool:
    """Whether `inner` is redundant: a mount around it gives the same access, and no mask lies between the two."""
    around = [outer for outer in mounts if _contains(outer, inner)]
    return not inner.is_mask and any(
        not outer.is_mask
        and outer.writable >= inner.writable
        and not any(mask.is_mask and _contains(outer, mask) for mask in around)
        for outer in around
    )


def host_mounts(install: Install) -> list[HostMount]:
    """The result is sorted, so that a folder comes before what is mounted inside it."""
    merged: dict[str, HostMount] = {}
    for mount in (*_agent_mounts(install), *_driver_mounts(install)):
        first = merged.setdefault(mount.container_path, mount)
        if first.host_path != mount.host_path:
            clash = f"{first.host_path} and {mount.host_path} would both be mounted at {mount.container_path}"
            raise ConfigError(printable(f"{clash}; change a driver's manifests()"))
        merged[mount.container_path] = replace(first, writable=first.writable or mount.writable)
    merged |= {mask.container_path: mask for mask in _masks(install, merged)}
    # The host mounts and unmounts things below these folders. Without propagation, a mount that contains the kubelet's
    # folder would also keep every pod's volumes mounted after that pod has gone.
    changing = ("/dev", "/sys", install.preset.kubelet_dir, *_if_a_driver_attaches(install, _NETNS_DIR))

    def propagates(mount: HostMount) -> bool:
        return not mount.is_mask and any(_within(mount.host_path, p) or _within(p, mount.host_path) for p in changing)

    shown = (mount for _, mount in sorted(merged.items()) if not _is_covered(mount, merged.values()))
    return [replace(mount, propagates=propagates(mount)) for mount in shown]
