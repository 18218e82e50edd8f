"""The fewest host folders that the agent and its drivers need.

None of the agent's own leads to a pod's secrets, tokens or logs. Where a folder that a driver asks for contains the
kubelet's folder or the host's shared memory, an empty volume is mounted over that part.
"""

import posixpath
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from devlet.agent.options import NRI_SOCKET, driver_dir, holds_dir
from devlet.deploy.install import Install
from devlet.kubelet.cgroups import CGROUP_DIR
from devlet.kubelet.containers import CONTAINER_LINKS_DIR
from devlet.model.allocation import DRA
from devlet.model.errors import ConfigError
from devlet.model.names import dns_label, printable

HOST_ROOT = "/host"
_NETNS_DIR = "/var/run/netns"


@dataclass(frozen=True)
class HostMount:
    host_path: str
    inside: str
    writable: bool
    type: str | None = None
    follows: bool = False
    """Whether what the host mounts and unmounts below it later must show in the pod."""
    hides: bool = False
    """Whether it is an empty volume that keeps `host_path` out of sight."""

    @property
    def name(self) -> str:
        return dns_label(self.inside)


def _clean(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


def _under_root(path: str) -> str:
    return _clean(HOST_ROOT + path)


def _within(path: str, folder: str) -> bool:
    return PurePosixPath(path).is_relative_to(folder)


def _asked(install: Install) -> Iterator[HostMount]:
    for driver in install.drivers:
        for mount in driver.asked.mounts:
            path = _clean(mount.host_path)
            inside = _clean(mount.container_path) if mount.container_path else _under_root(path)
            yield HostMount(path, inside, not mount.read_only)


def _mountable(install: Install, path: str) -> str:
    """With the host's /var, the pod has its link from /var/run to /run, and nothing can be mounted through that."""
    has_link = any(mount.inside in (HOST_ROOT, f"{HOST_ROOT}/var") for mount in _asked(install))
    return path.removeprefix("/var") if has_link and path.startswith("/var/run/") else path


def cdi_dir(install: Install) -> str:
    return _mountable(install, install.preset.cdi_dir)


def _for_sandboxes(install: Install, *paths: str) -> list[str]:
    return [_mountable(install, path) for path in paths if any(driver.attaches for driver in install.drivers)]


def _own(install: Install) -> Iterator[HostMount]:
    # Without "Directory", a wrong path would be created, and the agent would wait there for a kubelet for ever.
    # Holders of the Device Plugin API are followed under DRA too, as they may be left from an earlier config.
    kubelet = install.preset.kubelet_dir
    for path, writable in [
        (install.preset.device_plugin_dir, True),
        (f"{kubelet}/plugins_registry", bool(install.serving(DRA))),
        (f"{kubelet}/pod-resources", False),
    ]:
        yield HostMount(path, _under_root(path), writable, "Directory")
    # Not the whole of "plugins", where CSI drivers keep their sockets and mount their volumes.
    for path in (holds_dir(kubelet), *(driver_dir(kubelet, driver.entry.name) for driver in install.drivers)):
        yield HostMount(path, _under_root(path), True, "DirectoryOrCreate")
    if install.serving(DRA):
        yield HostMount(cdi_dir(install), _under_root(cdi_dir(install)), True, "DirectoryOrCreate")
    # The socket's folder and not the socket, which the runtime makes anew at each start.
    for path in _for_sandboxes(install, posixpath.dirname(NRI_SOCKET), _NETNS_DIR):
        yield HostMount(path, _under_root(path), False, "DirectoryOrCreate")
    for path in (CGROUP_DIR, CONTAINER_LINKS_DIR):
        yield HostMount(path, _under_root(path), False)


def _contains(outer: HostMount, inner: HostMount) -> bool:
    return (
        outer.inside != inner.inside
        and all(mount.inside == _under_root(mount.host_path) for mount in (outer, inner))
        and _within(inner.host_path, outer.host_path)
    )


def _masks(install: Install, mounts: Mapping[str, HostMount]) -> Iterator[HostMount]:
    """A driver that asks for the host's root runs the host's programs, and nothing could be kept from it."""
    if HOST_ROOT not in mounts:
        for path in ("/dev/shm", install.preset.kubelet_dir):
            mask = HostMount(path, _under_root(path), True, hides=True)
            if mask.inside not in mounts and any(_contains(outer, mask) for outer in mounts.values()):
                yield mask


def _is_covered(inner: HostMount, mounts: Collection[HostMount]) -> bool:
    """Whether another mount already shows it, with no mask between the two."""
    around = [outer for outer in mounts if _contains(outer, inner)]
    return not inner.hides and any(
        not outer.hides
        and outer.writable >= inner.writable
        and not any(mask.hides and _contains(outer, mask) for mask in around)
        for outer in around
    )


def host_mounts(install: Install) -> list[HostMount]:
    """Sorted, so that a folder comes before what is mounted inside it."""
    merged: dict[str, HostMount] = {}
    for mount in (*_own(install), *_asked(install)):
        first = merged.setdefault(mount.inside, mount)
        if first.host_path != mount.host_path:
            both = f"{first.host_path} and {mount.host_path}"
            raise ConfigError(
                printable(f"{both} would both be mounted at {mount.inside}; change a driver's manifests()")
            )
        merged[mount.inside] = replace(first, writable=first.writable or mount.writable)
    merged |= {mask.inside: mask for mask in _masks(install, merged)}
    # A private copy of a folder around the kubelet's would keep every pod's volumes mounted after the pod has gone.
    changing = ("/dev", "/sys", install.preset.kubelet_dir, *_for_sandboxes(install, _NETNS_DIR))

    def follows(mount: HostMount) -> bool:
        return not mount.hides and any(_within(mount.host_path, p) or _within(p, mount.host_path) for p in changing)

    shown = (mount for _, mount in sorted(merged.items()) if not _is_covered(mount, merged.values()))
    return [replace(mount, follows=follows(mount)) for mount in shown]
