"""Whether root has inotify to spare. Without it the kubelet misses new plugins, and the runtime new CDI files."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from asyncinotify import Inotify, Mask

from devlet.doctor.processes import Process, read
from devlet.model.doctor import Result, finding, not_checked, ok
from devlet.platform.root import HostRoot

# Each pod's shim takes some more, so a node this close will run out.
_NEARLY = 0.9
_LIMITS = "/proc/sys/fs/inotify"
_ADVISED = {"instances": 1024, "watches": 524288}


def _in_use(processes: list[Process]) -> tuple[dict[str, int], bool]:
    """What root's processes have, and whether all of them could be seen."""
    used, complete = {"instances": 0, "watches": 0}, bool(processes)
    for process in (process for process in processes if process.status.get("Uid", [])[1:2] == ["0"]):
        try:
            for number in os.listdir(process.folder / "fd"):
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(f"{process.folder}/fd/{number}") == "anon_inode:inotify":
                        used["instances"] += 1
                        used["watches"] += read(process.folder / "fdinfo" / number).count("inotify wd:")
        except PermissionError:
            complete = False
        except OSError:  # it has ended
            continue
    return used, complete


def _exhausted(root: HostRoot) -> str | None:
    """The kernel's own answer, which also counts the processes that cannot be seen."""
    try:
        with Inotify() as inotify:
            inotify.add_watch(root.mount, Mask.DELETE_SELF)
    except OSError as error:
        return {errno.EMFILE: "instances", errno.ENOSPC: "watches"}.get(error.errno or 0)
    return None


def check_inotify(root: HostRoot, processes: list[Process]) -> Iterator[Result]:
    # The agent's pod does not have the host's /proc, and its own shows the same limits.
    folder = root.path(_LIMITS) if processes else Path(_LIMITS)
    texts = {kind: read(folder / f"max_user_{kind}").strip() for kind in _ADVISED}
    if not all(text.isdecimal() for text in texts.values()):
        yield not_checked("inotify", f"{_LIMITS} is not under --host-root")
        return
    limits = {kind: int(text) for kind, text in texts.items()}
    used, complete = _in_use(processes)
    if exhausted := _exhausted(root):
        used[exhausted] = limits[exhausted]
    short = [kind for kind, limit in limits.items() if used[kind] >= _NEARLY * limit]
    for kind in short:
        setting = f"fs.inotify.max_user_{kind}={max(_ADVISED[kind], 2 * limits[kind])}"
        fix = f"run 'sysctl -w {setting}' on the node, and keep that in /etc/sysctl.d"
        yield finding("inotify", f"root uses {used[kind]} of its {limits[kind]} inotify {kind}", fix)
    if not short and complete:
        yield ok("inotify", "root uses " + " and ".join(f"{used[kind]} of {limits[kind]} {kind}" for kind in limits))
    elif not short:
        yield not_checked("inotify", "a new watch works, but how many are left cannot be counted from here")
