"""A simulated node's own programs, as /proc shows them, and the doctor's word on it."""

import contextlib
import itertools

from devlet.doctor.node import examine_node
from devlet.kube.access import Access

CONTAINERD = "/etc/containerd/config.toml"
PIDS = itertools.count(100)


def start(node, *argv, parent=1, contained=False):
    pid = next(PIDS)
    status = f"PPid:\t{parent}\nUid:\t0\t0\t0\t0\nNSpid:\t{pid}" + "\t7" * contained + "\n"
    for name, text in {"comm": argv[0].rpartition("/")[2], "cmdline": "\0".join(argv), "status": status}.items():
        node.machine.write(f"/proc/{pid}/{name}", text)
    (node.path(f"/proc/{pid}") / "root").symlink_to(node.folder)
    return pid


def equip(node, *kubelet_flags, runtime="containerd://2.1.4", argv=("/usr/bin/containerd",), files=()):
    """Sound, unless the arguments say otherwise. Returns the runtime's process ID."""
    node.api.node["status"]["nodeInfo"]["containerRuntimeVersion"] = runtime
    for path, text in dict(files).items():
        node.machine.write(path, text)
    node.machine.write("/proc/sys/fs/inotify/max_user_instances", "128\n")
    node.machine.write("/proc/sys/fs/inotify/max_user_watches", "8192\n")
    start(node, "/usr/bin/kubelet", *kubelet_flags)
    return start(node, *argv)


async def examine(node, *entries, **overrides):
    options = node.options(**overrides)
    async with contextlib.aclosing(Access(options.kubeconfig, options.node_name)) as access:
        return await examine_node(options, entries or None, access)


def having(results, result):
    return [each for each in results if each.result == result]


def findings(results):
    """Each as one line, which starts with its check."""
    assert all(each.fix for each in having(results, "finding"))
    return [f"{each.check}: {each.message} | {each.fix}" for each in having(results, "finding")]


def only(results, check):
    [found] = findings(results)
    assert found.startswith(f"{check}: "), found
    return found
