"""CDI spec files. A runtime rejects a whole file for one unknown field, or a version newer than it knows."""

import os
import posixpath
import stat
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from devlet.model.edits import DeviceNode, Edits, OciHook, is_stand_in, path_inside, refusal_path
from devlet.platform.root import HostRoot


def _assignments(env: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in env.items()]


def _nodes(node: DeviceNode, root: HostRoot) -> Iterator[dict[str, Any]]:
    """CDI neither follows links nor walks folders. Device numbers are left to the runtime, so they are never stale."""
    if is_stand_in(node):  # only the kubelet's replayed answer needs one
        return
    inside = path_inside(node)
    if node.major is not None:
        yield {"path": inside, "type": node.type, "major": node.major, "minor": node.minor}
        return
    target = root.resolve(node.host_path)
    folder = root.path(target)
    if not folder.is_dir():
        yield {"path": inside, "hostPath": target}
        return
    for parent, folders, names in os.walk(folder):
        folders.sort()
        for name in sorted(names):
            path = os.path.join(parent, name)
            try:
                mode = os.lstat(path).st_mode
            except FileNotFoundError:
                continue
            if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
                relative = os.path.relpath(path, folder)
                yield {"path": posixpath.join(inside, relative), "hostPath": posixpath.join(target, relative)}


def _hook(hook: OciHook) -> dict[str, Any]:
    fields = {"env": _assignments(hook.env or {}), "timeout": hook.timeout_seconds}
    return {"hookName": hook.stage, "path": hook.argv[0], "args": hook.argv, **{k: v for k, v in fields.items() if v}}


def container_edits(edits: Edits, root: HostRoot) -> dict[str, Any]:
    """Empty if CDI has nothing to say about `edits`, and a CDI device must not be empty."""
    fields = {
        "env": _assignments(edits.env),
        "deviceNodes": [
            {**entry, "permissions": node.permissions} for node in edits.device_nodes for entry in _nodes(node, root)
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


def spec(kind: str, devices: Mapping[str, dict[str, Any]]) -> bytes:
    # 0.5.0 brought hostPath, and names that start with a digit; 0.7.0 brought groups.
    version = "0.7.0" if any("additionalGids" in edits for edits in devices.values()) else "0.5.0"
    listed = [{"name": name, "containerEdits": edits} for name, edits in devices.items()]
    return msgspec.json.encode({"cdiVersion": version, "kind": kind, "devices": listed})
