"""Finds where NVIDIA's driver has installed its libraries on a node, and which version is there.

The driver root is the folder below which those files lie: "/" for a distribution's packages, and another folder when a
container has installed the driver. An absolute link in it is followed as if that folder were the root.
Nothing is cached here, because a driver can be installed or upgraded while the agent runs.
"""

import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from devlet.drivers.gpu.nvidia.elf import soname_of
from devlet.model.driver import Host
from devlet.model.edits import Mount
from devlet.model.errors import Failure
from devlet.model.kube import Manifests
from devlet.platform.root import HostRoot

# NVML opens /dev/nvidia*, which only a privileged container may do without being given each node, and it needs
# SYS_ADMIN for MIG. Narrower mounts would not do: the runtime creates a host path that is missing, the GPU Operator
# mounts its driver root after the pod has started, and Debian reaches the driver's files through /etc/alternatives.
MANIFESTS = Manifests(mounts=[Mount("/", read_only=True)], privileged=True, cdi=True)

# A distribution's packages, the GPU Operator's driver container, and GKE's installer.
KNOWN_ROOTS = ("/", "/run/nvidia/driver", "/home/kubernetes/bin/nvidia")

_MULTIARCH = f"lib/{os.uname().machine}-linux-gnu"
_LIBRARY_FOLDERS = [f"usr/{_MULTIARCH}", f"usr/{_MULTIARCH}/nvidia/current", "usr/lib64", "usr/lib"]
_LIBRARY_FOLDERS += [_MULTIARCH, "lib64", "lib", ""]
_VERSION = r"[0-9]{3,6}\.[0-9]{1,6}(?:\.[0-9]{1,6})?"
_NVML = re.compile(rf"libnvidia-ml\.so\.(?:1|({_VERSION}))")


class DriverNotFound(Failure):
    """The node has no NVIDIA libraries where devlet looks. The message says where that is."""


@dataclass(frozen=True)
class DriverRoot:
    host: Host
    path: str
    nvml: str = ""
    """The host path of the file that is `libnvidia-ml.so.1`. An upgrade changes it."""
    version: str | None = None
    """The libraries' version, such as "535.104.05". None if no file's name has it."""

    def resolve(self, relative: str) -> str:
        """The host path that a path below the root leads to."""
        return self.path.rstrip("/") + HostRoot(self.host.path(self.path)).resolve(relative)

    def files(self, folders: Iterable[str], name: re.Pattern[str]) -> Iterator[tuple[str, str]]:
        """The name and the host path of each match in the folders. A link that leads nowhere is left out."""
        for folder in folders:
            try:
                names = os.listdir(self.host.path(self.resolve(folder)))
            except OSError:
                continue
            for each in sorted(filter(name.fullmatch, names)):
                try:
                    path = self.resolve(posixpath.join(folder, each))
                except OSError:  # A loop of links.
                    continue
                if os.path.exists(here := self.host.path(path)) and not os.path.isdir(here):
                    yield each, path

    def libraries(self, name: re.Pattern[str]) -> Iterator[tuple[str, str]]:
        """The SONAME and the host path of each 64-bit library whose file name matches."""
        # Debian keeps each flavour of the driver in a folder of its own, to which only the SONAMEs' links lead.
        tops = (*_LIBRARY_FOLDERS, posixpath.relpath(posixpath.dirname(self.nvml), self.path))
        folders = (posixpath.join(folder, below) for below in ("", "vdpau") for folder in dict.fromkeys(tops))
        for _, path in self.files(folders, name):
            if soname := soname_of(self.host.path(path)):
                yield soname, path


def read_proc(host: Host, name: str) -> str:
    """The text of a file in the host's /proc. It is empty if the file is missing, as it is until the module loads."""
    try:
        return host.path(f"/proc/{name}").read_text(errors="replace")
    except OSError:
        return ""


def module_version(host: Host) -> str | None:
    """The version of the kernel module that is loaded."""
    found = re.match(rf"NVRM version:.*?\s({_VERSION})\s", read_proc(host, "driver/nvidia/version"))
    return found[1] if found else None


def _installations(host: Host, path: str) -> list[DriverRoot]:
    """One for each version of the libraries below `path`, the newest first."""
    root, found = DriverRoot(host, host.resolve(path)), []
    for _, nvml in root.files(_LIBRARY_FOLDERS, _NVML):
        if not _is_32_bit(host, nvml):
            named = _NVML.fullmatch(posixpath.basename(nvml))
            found.append(replace(root, nvml=nvml, version=named[1] if named else None))
    return sorted(found, key=lambda each: [*map(int, (each.version or "0").split("."))], reverse=True)


def _is_32_bit(host: Host, path: str) -> bool:
    with host.path(path).open("rb") as file:
        return file.read(5) == b"\x7fELF\x01"


def _is_roots_alone(found: DriverRoot) -> bool:
    """The agent runs the library's code as root, and a user named kubernetes could fill one of the known places."""
    path = PurePosixPath(found.nvml)
    states = [found.host.path(each).stat() for each in (path, *path.parents[:-1])]
    # In a sticky folder, as /run is on some nodes, nobody can replace what root owns.
    closed = (each for each in states if not (stat.S_ISDIR(each.st_mode) and each.st_mode & stat.S_ISVTX))
    is_owner = all(each.st_uid in (0, os.geteuid()) for each in states)
    return is_owner and not any(each.st_mode & stat.S_IWOTH for each in closed)


def find_driver_root(host: Host, setting: str | None) -> DriverRoot:
    """Look below `setting`, or else in the known places. Raises `DriverNotFound`.

    Libraries work only with the kernel module of their own version, so that version wins where there are several.
    """
    places = KNOWN_ROOTS if setting is None else (setting,)
    try:
        found = [each for place in places for each in _installations(host, place)]
        unsafe = [each for each in found if setting is None and not _is_roots_alone(each)]
    except OSError as error:
        raise DriverNotFound(f"cannot read NVIDIA's libraries: {error}; check nvidia.driverRoot") from None
    if unsafe and unsafe == found:
        raise DriverNotFound(
            f"a user other than root can replace {unsafe[0].nvml}, so the agent does not load it; make root the owner "
            "of that file and its folders, or set nvidia.driverRoot to trust it"
        )
    if not (found := [each for each in found if each not in unsafe]):
        raise DriverNotFound(
            f"there is no libnvidia-ml.so.1 in the library folders below {' or '.join(places)}; "
            "install NVIDIA's driver, or set nvidia.driverRoot to the folder that it is installed in"
        )
    loaded = module_version(host)
    return next((each for each in found if loaded and each.version == loaded), found[0])
