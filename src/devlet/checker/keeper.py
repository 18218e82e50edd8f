"""The program that confines one run of a plugin. It imports nothing of devlet's, so that it starts at once.

A byte on its input sends the plugin SIGTERM. The end of its input, which also comes if the checker is killed, ends the
plugin and all that it started. Why the plugin could not be started is written to the descriptor `errors`.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import sys
from typing import Any, NoReturn

PRIVATE = ("/var/lib", "/var/log", "/run", "/etc/cdi", "/etc/kubernetes")
"""The folders that the plugin gets from the pretend node."""
NO_NAMESPACES = "cannot make a private mount namespace"

_NEW_MOUNTS, _NEW_USERS, _NEW_PIDS = 0x20000, 0x10000000, 0x20000000
_NO_SUID_DEV_EXEC, _BIND, _RECURSIVE, _UNSHARED = 0xE, 0x1000, 0x4000, 0x40000
_SET_CHILD_SUBREAPER = 36
_CGROUPS = "/sys/fs/cgroup"
_BOOT_ID = "/proc/sys/kernel/random/boot_id"


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)


def _mount(source: str, target: str, kind: str, flags: int) -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), None)


def _bind(source: str, target: str) -> None:
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.close(os.open(target, os.O_CREAT))
    _mount(source, target, "", _BIND | _RECURSIVE)


def _unshare() -> None:
    try:
        _call("unshare", _NEW_MOUNTS | _NEW_PIDS)
    except OSError:
        maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
        _call("unshare", _NEW_USERS | _NEW_MOUNTS | _NEW_PIDS)
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("none", "/", "", _RECURSIVE | _UNSHARED)


def _copy_etc(root: str, stage: str) -> None:
    """/etc/cdi may not exist, and must not be made on the machine. So /etc is rebuilt in memory, entry by entry."""
    for entry in os.scandir("/etc"):
        if entry.path in PRIVATE or entry.name == "rancher":
            continue
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path), stage + entry.path)
        else:
            _bind(entry.path, stage + entry.path)
    for path in PRIVATE:
        if path.startswith("/etc/"):
            _bind(root + path, stage + path)


def _furnish(plan: dict[str, Any]) -> None:
    root, stage, here = plan["root"], plan["root"] + "/stage", os.getcwd()
    os.makedirs(stage, exist_ok=True)
    _mount("tmpfs", stage, "tmpfs", 0)
    os.mkdir(stage + "/etc")
    _copy_etc(root, stage)
    for path in ("/var/lib", "/var/log", "/run"):
        _bind(root + path, stage + path)
    for path in plan["kept"]:
        _bind(path, stage + path)
    for path in plan["hidden"]:
        _mount("tmpfs", path, "tmpfs", 0)
    if not os.path.islink("/var/run"):
        _bind(stage + "/run", "/var/run")
    os.chdir(stage)  # its path may be under one of the folders that are now covered
    for path in ("/etc", "/var/lib", "/var/log", "/run"):
        _bind("." + path, path)
    with contextlib.suppress(PermissionError):  # a container with a masked /proc allows no second one
        _mount("proc", "/proc", "proc", _NO_SUID_DEV_EXEC)
    _bind(root + _BOOT_ID, _BOOT_ID)
    if os.path.isdir(_CGROUPS):  # the pretend pods' cgroups are how an agent knows that they run
        _bind(root + _CGROUPS, _CGROUPS)
    os.chdir(here if os.path.isdir(here) else "/")


def _give_up(plan: dict[str, Any], reason: str) -> NoReturn:
    os.write(plan["errors"], os.fsencode(reason))
    os._exit(127)


def _status(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def _keep(plan: dict[str, Any]) -> int:
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    argv = plan["argv"]
    if not (plugin := os.fork()):
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        try:
            os.execvp(argv[0], argv)
        except OSError as error:
            _give_up(plan, f"cannot run {argv[0]}: {error.strerror}; give the path of a program after --")
    os.close(plan["errors"])
    while True:
        if 0 in select.select([0, woken], [], [])[0]:
            if not os.read(0, 1):
                return 128 + signal.SIGKILL
            os.kill(plugin, signal.SIGTERM)
            continue
        os.read(woken, 4096)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == plugin:
                return _status(ended[1])


def _end_descendants() -> None:
    """Without a PID namespace, each orphan becomes this process's child and is ended in its turn."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for pid in filter(str.isdecimal, os.listdir("/proc")):
                with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
                    if file.read().rpartition(b") ")[2].split()[1:2] == [b"%d" % os.getpid()]:
                        os.kill(int(pid), signal.SIGKILL)
            os.wait()


def main(plan: dict[str, Any]) -> int:
    os.set_inheritable(plan["errors"], False)
    if not plan["confined"]:
        _call("prctl", _SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        try:
            return _keep(plan)
        finally:
            _end_descendants()
    try:
        _unshare()
        if first := os.fork():
            os.close(plan["errors"])
            return _status(os.waitpid(first, 0)[1])
        _furnish(plan)
    except OSError as error:
        _give_up(plan, f"{NO_NAMESPACES} ({error.filename}: {error.strerror})")
    return _keep(plan)  # when a PID namespace's first process ends, the kernel kills the rest


if __name__ == "__main__":
    os._exit(main(json.loads(sys.argv[1])))
