"""Turns devlet's `Edits` into the JSON of a Container Device Interface (CDI) spec file.

A spec file tells the container runtime which device nodes, mounts, variables, hooks and groups a named device adds to
a container. The runtime rejects the whole file if it has one unknown field, one device with no edits, or a `cdiVersion`
newer than the runtime knows (pkg/cdi in cncf-tags/container-device-interface). So empty fields are left out, and a file
declares the lowest version that it needs.
"""

import contextlib
import os
import posixpath
import re
import shutil
import stat
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from devlet.model.edits import DeviceNode, Edits, OciHook, is_stand_in, path_inside, refusal_path
from devlet.platform import files, yaml_json
from devlet.platform.root import HostRoot

# Python gives a lone surrogate for each byte of a file's name that is not UTF-8. A spec file cannot name such a file.
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


def _env_list(env: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in env.items()]


def device_nodes(node: DeviceNode, root: HostRoot) -> Iterator[dict[str, Any]]:
    """The CDI entries for a device node, or for every node in a folder. CDI itself resolves neither links nor folders.

    Unless the driver gave device numbers, the runtime reads them as it creates a container. See `reload_specs`.
    """
    if is_stand_in(node):  # Only the Device Plugin API needs a placeholder, as the kubelet replays its answer.
        return
    inside = path_inside(node)
    if node.major is not None:
        yield {"path": inside, "type": node.type, "major": node.major, "minor": node.minor}
        return
    target = root.resolve(node.host_path)
    if _NOT_UTF8.search(target):
        yield {"path": inside, "hostPath": refusal_path(f"{node.host_path} leads to a path that is not UTF-8")}
        return
    folder = root.path(target)
    if not folder.is_dir():
        yield {"path": inside, "hostPath": target}
        return
    for relative, _ in nodes_below(folder):
        yield {"path": posixpath.join(inside, relative), "hostPath": posixpath.join(target, relative)}


def nodes_below(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """The relative path and the status of each node that a container gets for a folder. Links are left out."""
    for parent, folders, names in os.walk(folder):
        folders.sort()
        for name in sorted(names):
            path = os.path.join(parent, name)
            try:
                status = os.lstat(path)
            except FileNotFoundError:
                continue
            relative = os.path.relpath(path, folder)
            if stat.S_IFMT(status.st_mode) in (stat.S_IFCHR, stat.S_IFBLK) and not _NOT_UTF8.search(relative):
                yield relative, status


def _hook(hook: OciHook) -> dict[str, Any]:
    fields = {"env": _env_list(hook.env or {}), "timeout": hook.timeout_seconds}
    return {"hookName": hook.stage, "path": hook.argv[0], "args": hook.argv, **{k: v for k, v in fields.items() if v}}


def container_edits(edits: Edits, root: HostRoot) -> dict[str, Any]:
    """A CDI device's `containerEdits`. If the result is empty, the caller must leave the device out of the file."""
    fields = {
        "env": _env_list(edits.env),
        "deviceNodes": [
            {**entry, "permissions": node.permissions, **({} if node.mode is None else {"fileMode": node.mode})}
            for node in edits.device_nodes
            for entry in device_nodes(node, root)
        ],
        "mounts": [
            {
                "hostPath": mount.host_path,
                "containerPath": path_inside(mount),
                "options": ["rbind", "rprivate", "ro" if mount.read_only else "rw"],
            }
            for mount in edits.mounts
        ],
        "hooks": [_hook(hook) for hook in edits.oci_hooks],
        "additionalGids": list(edits.groups),
    }
    return {name: value for name, value in fields.items() if value}


def refusal(reason: str) -> dict[str, Any]:
    """Edits that no container can be created with, and that put `reason` in the pod's status.

    CDI has no field for an error. But the runtime stats each device node as it creates a container, and its error
    quotes the path, so the reason is written as a path. The kubelet retries that failure under any restartPolicy. A
    failing hook would need a program on the host, and would end a pod that has `restartPolicy: Never`.
    """
    return {"deviceNodes": [{"path": "/dev/devlet-unusable", "hostPath": refusal_path(reason)}]}


def reload_specs(folder: Path, driver: str) -> None:
    """Write one of the driver's spec files again. Call this when a node has kept its path and got other numbers.

    The runtime stores a node's numbers in its cached copy of the spec when it first reads them (fillMissingInfo in
    pkg/cdi). Until a file changes, every later container gets those numbers, which may be another device's by then.
    """
    for path in (path for kind in ("claim", "limit") for path in folder.glob(f"k8s.{driver}-{kind}_*.json")):
        with contextlib.suppress(OSError):  # One file is enough, as the runtime then reads them all.
            files.replace_with(path, partial(shutil.copy, path))
            return


def spec(kind: str, devices: Mapping[str, dict[str, Any]]) -> bytes:
    # `hostPath` and names that start with a digit need 0.5.0. `additionalGids` needs 0.7.0.
    version = "0.7.0" if any("additionalGids" in edits for edits in devices.values()) else "0.5.0"
    listed = [{"name": name, "containerEdits": edits} for name, edits in devices.items()]
    return yaml_json.encode({"cdiVersion": version, "kind": kind, "devices": listed})
