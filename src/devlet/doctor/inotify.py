"""Checks that root is not running out of inotify instances or watches.

The kernel limits both for each user (inotify(7)), and the kubelet, the runtime and the agent all run as root. At the
limit, the kubelet does not notice new plugins and the runtime does not notice new CDI specs. The kernel reports no
usage, so the check counts it in /proc, and also tries to create one watch.
"""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from asyncinotify import Inotify, Mask

from devlet.model.doctor import Result, finding, not_checked, ok
from devlet.platform.processes import Process, read_or_empty
from devlet.platform.root import HostRoot

# Each new pod's shim uses more, so a node that has reached this share of a limit will soon run out.
_NEARLY_FULL = 0.9
_LIMITS = "/proc/sys/fs/inotify"
_ADVISED = {"instances": 1024, "watches": 524288}


def _usage_by_root(processes: list[Process]) -> tuple[dict[str, int], bool]:
    """The instances and watches of root's processes, and whether every process could be inspected."""
    used, complete = {"instances": 0, "watches": 0}, bool(processes)
    for process in (process for process in processes if process.status.get("Uid", [])[1:2] == ["0"]):
        try:
            for number in os.listdir(process.folder / "fd"):
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(f"{process.folder}/fd/{number}") == "anon_inode:inotify":
                        used["instances"] += 1
                        used["watches"] += read_or_empty(process.folder / "fdinfo" / number).count("inotify wd:")
        except PermissionError:
            complete = False
        except OSError:  # the process has ended
            continue
    return used, complete


def _exhausted_limit(root: HostRoot) -> str | None:
    """Which limit keeps a new watch from being made, if any. This also covers processes that are not visible."""
    try:
        with Inotify() as inotify:
            inotify.add_watch(root.mount, Mask.DELETE_SELF)
    except OSError as error:
        return {errno.EMFILE: "instances", errno.ENOSPC: "watches"}.get(error.errno or 0)
    return None


def check_inotify(root: HostRoot, processes: list[Process]) -> Iterator[Result]:
    # The agent's pod does not mount the host's /proc, but its own /proc shows the same limits.
    folder = root.path(_LIMITS) if processes else Path(_LIMITS)
    texts = {kind: read_or_empty(folder / f"max_user_{kind}").strip() for kind in _ADVISED}
    if not all(text.isdecimal() for text in texts.values()):
        yield not_checked("inotify", f"{_LIMITS} is not under --host-root")
        return
    limits = {kind: int(text) for kind, text in texts.items()}
    used, complete = _usage_by_root(processes)
    if exhausted := _exhausted_limit(root):
        used[exhausted] = limits[exhausted]
    nearly_full = [kind for kind, limit in limits.items() if used[kind] >= _NEARLY_FULL * limit]
    for kind in nearly_full:
        setting = f"fs.inotify.max_user_{kind}={max(_ADVISED[kind], 2 * limits[kind])}"
        fix = f"run 'sysctl -w {setting}' on the node, and add that setting to /etc/sysctl.d"
        yield finding("inotify", f"root uses {used[kind]} of its {limits[kind]} inotify {kind}", fix)
    if not nearly_full and complete:
        yield ok("inotify", "root uses " + " and ".join(f"{used[kind]} of {limits[kind]} {kind}" for kind in limits))
    elif not nearly_full:
        yield not_checked("inotify", "a new watch works, but the usage cannot be counted; run as root on the node")
