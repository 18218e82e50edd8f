"""Makes root folders that have the C library and a CUDA program, and nothing of NVIDIA's.

Such a root has no loader cache, so a program in it finds only the libraries that devlet has bound in.
"""

import os
import re
import shlex
import shutil
import stat
import subprocess
from collections.abc import Sequence
from pathlib import Path

from devlet.model.edits import Edits, path_inside

CUDA_PROGRAM = "/bin/cuda-program"
# NVIDIA's libraries need these parts of the C library, which a recent compiler does not link a program to.
C_LIBRARIES = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1")


def _inside(root: Path, path: str | Path) -> Path:
    place = root / Path(path).relative_to("/")
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def write_root(root: Path) -> None:
    """Fill `root` with this machine's loader and C library, and with `CUDA_PROGRAM`."""
    program = _inside(root, CUDA_PROGRAM)
    source = Path(__file__).with_name("cuda_program.c")
    subprocess.run(["cc", "-Wall", "-Werror", "-o", program, source, "-ldl"], check=True)
    needed = {*map(Path, re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", program], text=True)))}
    [libc] = (path for path in needed if path.name == "libc.so.6")
    for path in needed | {libc.with_name(name) for name in C_LIBRARIES}:
        shutil.copy(path, _inside(root, path))


def run_in_root(root: Path, edits: Edits, argv: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Run a program in a new `root` with `edits`, as a runtime would apply them, but with no device cgroup.

    The mounts are made in a namespace that ends with the program. This needs root.
    """
    write_root(root)
    for folder in ("dev", "proc", "sys", "tmp"):
        (root / folder).mkdir()
    # The folder for temporary files may be mounted with nodev.
    commands = [["mount", "-t", "tmpfs", "none", f"{root}/dev"]]
    commands += [["mount", "--rbind", f"/{folder}", f"{root}/{folder}"] for folder in ("proc", "sys")]
    for node in Edits(device_nodes=["/dev/null", "/dev/urandom", *edits.device_nodes]).device_nodes:
        major, minor = node.major, node.minor
        if major is None:
            status = os.stat(node.host_path)
            assert stat.S_ISCHR(status.st_mode), f"{node.host_path} is not a character device"
            major, minor = os.major(status.st_rdev), os.minor(status.st_rdev)
        place = f"{root}{path_inside(node)}"
        commands += [["mkdir", "-p", os.path.dirname(place)], ["mknod", place, "c", str(major), str(minor)]]
    for mount in edits.mounts:
        _inside(root, path_inside(mount)).touch()
        commands.append(["mount", "--bind", "-o", "ro", mount.host_path, f"{root}{path_inside(mount)}"])
    # NVIDIA's libraries make the nodes that they miss, if they may. A runtime's device cgroup would stop their use.
    commands.append(["mount", "-o", "remount,ro", f"{root}/dev"])
    variables = [f"{name}={value}" for name, value in edits.env.items()]
    commands.append(["exec", "env", "-i", *variables, shutil.which("chroot") or "chroot", str(root), *argv])
    script = "\n".join(map(shlex.join, commands))
    return subprocess.run(["unshare", "--mount", "sh", "-ec", script], capture_output=True, text=True, timeout=100)
