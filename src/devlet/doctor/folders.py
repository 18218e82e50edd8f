"""The folders that the agent shares with the kubelet."""

import os
from collections.abc import Iterator
from pathlib import Path

from devlet.agent.options import DEVICE_PLUGIN_DIR, KUBELET_DIR, Options, holds_dir
from devlet.doctor.processes import Process
from devlet.kubelet import sockets
from devlet.model.doctor import Result, finding, not_checked, ok
from devlet.platform.root import HostRoot


def write_problem(folder: Path) -> str | None:
    """Why the agent could not make `folder` or write in it, found without trying."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        return f"{nearest.name} is not a folder"
    if os.access(nearest, os.W_OK | os.X_OK):
        return None
    if os.statvfs(nearest).f_flag & os.ST_RDONLY:
        return "it is on a read-only file system"
    if os.geteuid():
        raise PermissionError("only root may write there")
    return "permission is denied"


def _silence(socket: Path) -> str | None:
    try:
        sockets.connect(socket).close()
    except (FileNotFoundError, NotADirectoryError):
        return "is missing"
    except ConnectionRefusedError:
        return "does not answer"
    return None


def _unwritable(check: str, root: HostRoot, folders: list[str]) -> list[Result]:
    return [
        finding(check, f"{folder} cannot be written: {problem}", "mount it writable, and run the agent as root")
        for folder in folders
        if (problem := write_problem(root.path(folder)))
    ]


def _kubelet_dir(options: Options, root: HostRoot, kubelet: Process | None, dra: bool) -> list[Result]:
    check, folder = "kubelet-dir", options.kubelet_dir
    # A live socket settles it, whatever links lead there. A folder alone does not: a hostPath mount creates one.
    silence = _silence(root.path(f"{folder}/pod-resources/kubelet.sock"))
    if silence is None:
        # The agent's pod has its own folders below "plugins" mounted, and not that folder itself.
        own = holds_dir(folder)
        written = [
            own if root.path(own).is_dir() else f"{folder}/plugins",
            *([f"{folder}/plugins_registry"] if dra else []),
        ]
        return _unwritable(check, root, written) or [ok(check, f"the kubelet runs from {folder}")]
    actual = kubelet and (kubelet.flag("--root-dir") or KUBELET_DIR)
    if actual and root.resolve(actual) != root.resolve(folder):
        fix = f"pass --kubelet-dir {actual} and mount that; leave --device-plugin-dir, which does not move with it"
        return [finding(check, f"the kubelet's --root-dir is {actual}, not {folder}", fix)]
    fix = "start the kubelet, or pass its --root-dir as --kubelet-dir; for a pod, give it to 'devlet manifests'"
    return [finding(check, f"{folder}/pod-resources/kubelet.sock {silence}", fix)]


def _device_plugin_dir(options: Options, root: HostRoot) -> list[Result]:
    check, folder = "device-plugin-dir", options.device_plugin_dir
    silence = _silence(root.path(f"{folder}/kubelet.sock"))
    if silence is None:
        return _unwritable(check, root, [folder]) or [ok(check, f"the kubelet takes device plugins in {folder}")]
    if folder == DEVICE_PLUGIN_DIR:
        fix = "start the kubelet; in a pod, mount this folder under --host-root"
    else:
        fix = f"use --device-plugin-dir {DEVICE_PLUGIN_DIR}: the kubelet's --root-dir does not move that folder"
    return [finding(check, f"{folder}/kubelet.sock {silence}", fix)]


def check_folders(
    options: Options, root: HostRoot, kubelet: Process | None, *, dra: bool, device_plugin: bool
) -> Iterator[Result]:
    try:
        yield from _kubelet_dir(options, root, kubelet, dra)
    except OSError as error:
        yield not_checked("kubelet-dir", f"{options.kubelet_dir}: {error.strerror or error}; run as root")
    try:
        yield from _device_plugin_dir(options, root) if device_plugin else ()
    except OSError as error:
        yield not_checked("device-plugin-dir", f"{options.device_plugin_dir}: {error.strerror or error}; run as root")
