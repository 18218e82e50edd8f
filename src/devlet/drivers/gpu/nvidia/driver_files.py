"""Lists the files of NVIDIA's driver that a container needs, as read-only mounts.

The Device Plugin API has no hooks, so nothing can make links or run ldconfig in the container. Each library is
therefore bound under its SONAME, in folders that the loader searches when its cache has no entry.
Every path in the container depends only on the installation, so that two allocations never clash in one container.
"""

import posixpath
import re
from collections.abc import Iterator

from devlet.drivers.gpu.nvidia.driver_root import DriverRoot
from devlet.model.edits import Mount

# The loader of Debian, Ubuntu and Arch searches the first, and that of Red Hat and SUSE only the second.
# `ld.so --help` lists an image's folders.
LOADER_FOLDERS = ("/usr/lib", "/usr/lib64")
# These come with the driver, but have version numbers of their own.
_OWN_VERSION = r"libnvidia-(?:nvvm70|egl-[a-z0-9]+)\.so\.[0-9.]+"
# Programs and NVIDIA's own libraries also open these two by a name that is not their SONAME.
_OTHER_NAMES = {"libcuda.so.1": "libcuda.so", "libnvidia-opticalflow.so.1": "libnvidia-opticalflow.so"}

_PROGRAM_FOLDERS = ("usr/bin", "usr/sbin", "bin", "usr/local/bin", "usr/lib/nvidia/current", "")
_PROGRAMS = re.compile(r"nvidia-(smi|debugdump)")
_CONFIG_FOLDERS = ("etc", "usr/share", "usr/local/share", "share", "")
# By the folder in the container. On the host, the part after /etc or /usr/share may be in any of the folders above.
_CONFIG_FILES = {
    ("/usr/share", "glvnd/egl_vendor.d"): r"10_nvidia\.json",
    ("/usr/share", "egl/egl_external_platform.d"): r"[0-9]+_nvidia_\w+\.json",
    ("/usr/share", "nvidia"): r"nvoptix\.bin",
    ("/etc", "vulkan/icd.d"): r"nvidia_icd(\.\w+)?\.json",
    ("/etc", "vulkan/implicit_layer.d"): r"nvidia_layers\.json",
    ("/etc", "OpenCL/vendors"): r"nvidia\.icd",
}
_SOCKET_FOLDERS = ("run/nvidia-persistenced", "run/nvidia-fabricmanager")


def _libraries(root: DriverRoot) -> Iterator[tuple[str, str]]:
    """A driver's libraries differ between releases, but nearly all have its version at the end of their names."""
    ending = rf"lib.+\.so\.{re.escape(root.version)}" if root.version else r"lib(cuda|nvidia-ml)\.so\.1"
    for soname, path in root.libraries(re.compile(f"{ending}|{_OWN_VERSION}")):
        for name in filter(None, (soname, _OTHER_NAMES.get(soname))):
            yield from ((f"{folder}/{name}", path) for folder in LOADER_FOLDERS)


def _other_files(root: DriverRoot) -> Iterator[tuple[str, str]]:
    searches: list[tuple[str, tuple[str, ...], re.Pattern[str]]] = [("/usr/bin", _PROGRAM_FOLDERS, _PROGRAMS)]
    for (top, folder), name in _CONFIG_FILES.items():
        places = tuple(posixpath.join(each, folder) for each in _CONFIG_FOLDERS)
        searches.append((f"{top}/{folder}", places, re.compile(name)))
    if root.version:
        folder = f"firmware/nvidia/{root.version}"
        searches.append((f"/lib/{folder}", (f"lib/{folder}", folder), re.compile(r"gsp\w*\.bin")))
    searches += [(f"/{folder}", (folder, f"var/{folder}"), re.compile("socket")) for folder in _SOCKET_FOLDERS]
    for inside, places, pattern in searches:
        yield from ((f"{inside}/{name}", path) for name, path in root.files(places, pattern))


def driver_mounts(root: DriverRoot) -> list[Mount]:
    sources: dict[str, str] = {}
    for inside, path in (*_libraries(root), *_other_files(root)):
        sources.setdefault(inside, path)
    return [Mount(path, inside, read_only=True) for inside, path in sorted(sources.items())]
