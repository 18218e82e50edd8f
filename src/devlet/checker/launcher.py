"""The program that starts the plugin for `devlet check`, confines it, and ends it.

It gives the plugin mount and PID namespaces of its own, in which folders such as /var/lib and /run are the simulated
node's. An unmodified binary then finds the simulated kubelet at the usual path, and cannot reach a real one by
accident. No process of the plugin outlives this program. It imports nothing from devlet, so that it starts quickly.

Its one argument is a JSON object, which `PluginProcess` writes. A byte on its standard input sends the plugin SIGTERM.
The end of that input, which also comes if the checker is killed, ends the plugin and all that it started. If the plugin
cannot be started, the reason is written to the file descriptor `errors`.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import sys
from typing import Any, NoReturn

SIMULATED_FOLDERS = ("/var/lib", "/var/log", "/run", "/etc/cdi", "/etc/kubernetes")
"""The folders that the plugin gets from the simulated node."""
NO_NAMESPACES = "cannot make a private mount namespace"

# From <sched.h>, <sys/mount.h> and <sys/prctl.h>. Python 3.11 has none of these calls.
_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWPID = 0x20000, 0x10000000, 0x20000000
_MS_NOSUID_NODEV_NOEXEC, _MS_BIND, _MS_REC, _MS_PRIVATE = 0xE, 0x1000, 0x4000, 0x40000
_PR_SET_CHILD_SUBREAPER = 36
_CGROUPS = "/sys/fs/cgroup"
_BOOT_ID = "/proc/sys/kernel/random/boot_id"


def _libc(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)


def _mount(source: str, target: str, kind: str, flags: int) -> None:
    _libc("mount", os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), None)


def _bind(source: str, target: str) -> None:
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.close(os.open(target, os.O_CREAT))
    _mount(source, target, "", _MS_BIND | _MS_REC)


def _unshare() -> None:
    try:
        _libc("unshare", _CLONE_NEWNS | _CLONE_NEWPID)
    except OSError:  # Without root, a user namespace gives the right to make the other two.
        maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
        _libc("unshare", _CLONE_NEWUSER | _CLONE_NEWNS | _CLONE_NEWPID)
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("none", "/", "", _MS_REC | _MS_PRIVATE)


def _copy_etc(root: str, stage: str) -> None:
    """Rebuild /etc in memory, entry by entry, because the mount point /etc/cdi must not be made on the real machine.

    /etc/rancher is left out, because k3s keeps an administrator's kubeconfig there.
    """
    for entry in os.scandir("/etc"):
        if entry.path in SIMULATED_FOLDERS or entry.name == "rancher":
            continue
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path), stage + entry.path)
        else:
            _bind(entry.path, stage + entry.path)
    for path in SIMULATED_FOLDERS:
        if path.startswith("/etc/"):
            _bind(root + path, stage + path)


def _mount_simulated_node(plan: dict[str, Any]) -> None:
    """Assemble the plugin's folders in a staging folder, and then mount them over the real ones."""
    root, stage, here = plan["root"], plan["root"] + "/stage", os.getcwd()
    os.makedirs(stage, exist_ok=True)
    _mount("tmpfs", stage, "tmpfs", 0)
    os.mkdir(stage + "/etc")
    _copy_etc(root, stage)
    for path in ("/var/lib", "/var/log", "/run"):
        _bind(root + path, stage + path)
    for path in plan["visible"]:
        _bind(path, stage + path)
    for path in plan["hidden"]:
        _mount("tmpfs", path, "tmpfs", 0)
    if not os.path.islink("/var/run"):
        _bind(stage + "/run", "/var/run")
    os.chdir(stage)  # The next mounts may cover the staging folder's own path.
    for path in ("/etc", "/var/lib", "/var/log", "/run"):
        _bind("." + path, path)
    with contextlib.suppress(PermissionError):  # A container with a masked /proc may not mount another.
        _mount("proc", "/proc", "proc", _MS_NOSUID_NODEV_NOEXEC)
    _bind(root + _BOOT_ID, _BOOT_ID)
    if os.path.isdir(_CGROUPS):  # An agent learns from these cgroups which pods run.
        _bind(root + _CGROUPS, _CGROUPS)
    os.chdir(here if os.path.isdir(here) else "/")


def _give_up(plan: dict[str, Any], reason: str) -> NoReturn:
    os.write(plan["errors"], os.fsencode(reason))
    os._exit(127)


def _exit_status(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def _supervise(plan: dict[str, Any]) -> int:
    """Run the plugin until it exits or the standard input ends, and return its exit status."""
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
                return _exit_status(ended[1])


def _end_descendants() -> None:
    """Kill what the plugin started, if it had no PID namespace. This process is a subreaper, so it inherits orphans."""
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
        _libc("prctl", _PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        try:
            return _supervise(plan)
        finally:
            _end_descendants()
    try:
        _unshare()
        if first := os.fork():
            os.close(plan["errors"])
            return _exit_status(os.waitpid(first, 0)[1])
        _mount_simulated_node(plan)
    except OSError as error:
        _give_up(plan, f"{NO_NAMESPACES} ({error.filename}: {error.strerror})")
    return _supervise(plan)  # When the first process of a PID namespace ends, the kernel kills the others.


if __name__ == "__main__":
    os._exit(main(json.loads(sys.argv[1])))
