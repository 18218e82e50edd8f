"""Makes the file behind one host path of an answer to Allocate: a link, or else a device node of the agent's own.

An answer can carry neither device numbers nor a mode. The runtime takes both from the file that the answer names
(DeviceFromPath in containerd's pkg/oci/utils_unix.go). So a `DeviceNode` that states either needs a node that has them.
The host's own node is never changed. The caller keeps these files in a folder that only the agent's user can enter.
"""

import os
import shutil
import stat
from pathlib import Path

from devlet.core.device_nodes import is_device_node
from devlet.model.edits import DeviceNode, Mount, is_stand_in, path_inside
from devlet.model.errors import Failure
from devlet.platform import files
from devlet.platform.root import HostRoot
from devlet.runtime.cdi import nodes_below

# The number of a stand-in, which takes the place of a device node that has gone. No driver can have major 0, which asks
# the kernel to pick one, so opening it fails with ENXIO. It is also the number of an overlay's whiteout, which Linux
# 5.8 and later let a process make without CAP_MKNOD (vfs_mknod in fs/namei.c).
_NO_DEVICE = os.makedev(0, 0)


def make_link(path: Path, item: DeviceNode | Mount) -> None:
    """Make `path` lead to the item's host file, or be a node if the item has no such file."""
    if not path.is_symlink() and path.is_dir():
        shutil.rmtree(path)  # It is the copy of a folder, from an earlier start.
    if isinstance(item, DeviceNode) and is_stand_in(item):
        try:
            _make_node(path, stat.S_IFCHR, _NO_DEVICE)
        except PermissionError:
            raise Failure(
                f"the node behind {path_inside(item)} has gone, and the agent may not make a stand-in for it; "
                "replace the pod, or before Linux 5.8 give the agent the capability MKNOD"
            ) from None
    elif isinstance(item, Mount) or item.major is None or item.minor is None:
        files.ensure_link(path, item.host_path)
    else:
        _make_node(path, stat.S_IFBLK if item.type == "b" else stat.S_IFCHR, os.makedev(item.major, item.minor))


def copy_with_mode(path: Path, node: DeviceNode, mode: int, root: HostRoot) -> None:
    """Replace what `make_link` has made for `node` with a copy that has `mode`. A folder's nodes are all copied."""
    try:
        if not path.is_symlink():
            path.chmod(mode)
            return
        source = root.path(root.resolve(node.host_path))
        status = source.stat()
        if stat.S_ISDIR(status.st_mode):
            path.unlink()
            path.mkdir()
            for relative, each in nodes_below(source):
                _make_node(path / relative, stat.S_IFMT(each.st_mode), each.st_rdev, mode)
        elif is_device_node(source, status):  # For any other file the link stays, and the runtime has the last word.
            _make_node(path, stat.S_IFMT(status.st_mode), status.st_rdev, mode)
    except OSError as error:
        fix = "check that the node exists, that the agent has its folder mounted, and that the disk is not full"
        if isinstance(error, PermissionError):
            fix = "the agent needs the capability MKNOD, so apply its manifests again"
        raise Failure(
            f"cannot give {node.host_path} the mode {mode:04o} in the container: {error.strerror}; {fix}"
        ) from None


def _make_node(path: Path, kind: int, number: int, mode: int = 0o666) -> None:
    def make(node: Path) -> None:
        os.mknod(node, kind, number)
        node.chmod(mode)

    files.replace_with(path, make)
