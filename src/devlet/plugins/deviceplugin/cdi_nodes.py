"""Writes the CDI spec files of containers that have a limit: for device nodes, and as a guard that CDI is on.

Nodes go through CDI with --device-plugin-cdi. CRI-O refuses a privileged container if a device's container path exists
on the host and differs from the device's host path (specAddContainerConfigDevices in
internal/factory/container/device_linux.go). The host paths in devlet's answers are links, so they always differ. CRI-O
makes no such check of a CDI device. The answer then names one CDI device in place of the nodes, and PreStartContainer
rewrites that device's file from the links before each start.

containerd ignores an answer's CDI devices, with no error, if CDI is off, as it is by default in 1.7 (WithCDI is added
only with enable_cdi, in pkg/cri/server/container_create_linux.go). So an answer that names a vendor's CDI device also
has two mounts that cannot both be made, as one is below the other, a file. The guard is a CDI device that replaces
both. A runtime that skips it fails to start the container, and its error quotes the path that says why.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from devlet.model.edits import PLACEHOLDER, DeviceNode, Edits
from devlet.model.errors import Failure
from devlet.platform import files
from devlet.platform.root import HostRoot
from devlet.runtime import cdi

GUARD_FOLDER = "/dev/.devlet-cdi"
GUARD_PATHS = (GUARD_FOLDER, f"{GUARD_FOLDER}/needs enable_cdi = true in containerd, or --device-plugin-cdi on CRI-O")


class NodeSpecFiles:
    """Each file has one CDI device, for one container."""

    def __init__(self, driver: str, root: HostRoot, cdi_dir: str) -> None:
        self._kind = f"k8s.{driver}/limit"
        self._prefix = f"k8s.{driver}-limit_"
        self._root = root
        self._cdi_dir = cdi_dir
        self._folder = root.path(cdi_dir)

    def write(self, name: str, nodes: Sequence[DeviceNode]) -> str:
        """Returns the device's CDI ID. The nodes' links are followed now."""
        edits = cdi.container_edits(Edits(device_nodes=nodes), self._root)
        return self._write(name, edits or cdi.container_edits(PLACEHOLDER, self._root))

    def write_guard(self, name: str) -> str:
        """Returns the guard's CDI ID."""
        empty = {"hostPath": "tmpfs", "type": "tmpfs", "options": ["nosuid", "nodev", "noexec", "mode=755", "size=4k"]}
        return self._write(f"{name}.guard", {"mounts": [{**empty, "containerPath": path} for path in GUARD_PATHS]})

    def _write(self, name: str, edits: dict[str, Any]) -> str:
        content = cdi.spec(self._kind, {name: edits})
        try:
            files.ensure_content(self._folder / f"{self._prefix}{name}.json", content)
        except OSError as error:
            raise Failure(f"cannot write a CDI file in {self._cdi_dir}: {error.strerror}; check --cdi-dir") from None
        return f"{self._kind}={name}"

    def remove(self, is_unwanted: Callable[[str], bool]) -> None:
        """`is_unwanted` gets each device's name."""
        with contextlib.suppress(OSError):  # A file that is left over gives no container anything.
            for path in self._folder.glob(f"{self._prefix}*.json"):
                if is_unwanted(path.stem.removeprefix(self._prefix)):
                    path.unlink()
