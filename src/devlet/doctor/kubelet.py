"""Checks of the kubelet: its folders, its release, and its DRA feature gate.

The agent and the kubelet meet through sockets in two folders. DRA's is under the kubelet's --root-dir, which some
distributions move. The Device Plugin API's is a constant that --root-dir does not move
(staging/src/k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1/constants.go). Confusing the two is a common mistake, so the
findings say which flag to change.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from devlet.agent.options import DEVICE_PLUGIN_DIR, KUBELET_DIR, Options, holds_dir
from devlet.kubelet import sockets
from devlet.model.doctor import CannotCheck, Result, finding, not_checked, ok
from devlet.model.names import short_list
from devlet.platform.processes import Process
from devlet.platform.root import HostRoot
from devlet.platform.runtime_config import release_of

_OLDEST_SUPPORTED = (1, 31)
_DRA_BY_DEFAULT = (1, 34)
_GATE = "DynamicResourceAllocation"
TURN_ON_DRA = (
    f"upgrade to Kubernetes 1.34, or set --feature-gates={_GATE}=true on the API server, scheduler, controller manager "
    "and kubelet, and enable resource.k8s.io in the API server's --runtime-config"
)


def write_problem(folder: Path) -> str | None:
    """Why the agent could not create `folder` or write in it. Nothing is written to find out.

    Raises `PermissionError` if the doctor is not root and so cannot tell what the agent, which is, could do.
    """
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


def _socket_problem(socket: Path) -> str | None:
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


def _check_kubelet_dir(options: Options, root: HostRoot, kubelet: Process | None, dra: bool) -> list[Result]:
    check, folder = "kubelet-dir", options.kubelet_dir
    # Only a socket that answers proves that this is the kubelet's folder, since a hostPath mount creates an empty one.
    problem = _socket_problem(root.path(f"{folder}/pod-resources/kubelet.sock"))
    if problem is None:
        # The agent's pod mounts only its own folders below "plugins", so test one of those if it exists.
        own = holds_dir(folder)
        written = [
            own if root.path(own).is_dir() else f"{folder}/plugins",
            *([f"{folder}/plugins_registry"] if dra else []),
        ]
        return _unwritable(check, root, written) or [ok(check, f"the kubelet runs from {folder}")]
    actual = kubelet and (kubelet.flag("--root-dir") or KUBELET_DIR)
    if actual and root.resolve(actual) != root.resolve(folder):
        fix = f"pass --kubelet-dir {actual}, and mount that folder; do not change --device-plugin-dir"
        return [finding(check, f"the kubelet's --root-dir is {actual}, not {folder}", fix)]
    fix = "start the kubelet, or pass its --root-dir as --kubelet-dir; for a pod, pass that to 'devlet manifests'"
    return [finding(check, f"{folder}/pod-resources/kubelet.sock {problem}", fix)]


def _check_device_plugin_dir(options: Options, root: HostRoot) -> list[Result]:
    check, folder = "device-plugin-dir", options.device_plugin_dir
    problem = _socket_problem(root.path(f"{folder}/kubelet.sock"))
    if problem is None:
        return _unwritable(check, root, [folder]) or [ok(check, f"the kubelet accepts device plugins in {folder}")]
    if folder == DEVICE_PLUGIN_DIR:
        fix = "start the kubelet; in a pod, mount this folder under --host-root"
    else:
        fix = f"use --device-plugin-dir {DEVICE_PLUGIN_DIR}: the kubelet's --root-dir does not move that folder"
    return [finding(check, f"{folder}/kubelet.sock {problem}", fix)]


def check_folders(
    options: Options, root: HostRoot, kubelet: Process | None, *, dra: bool, device_plugin: bool
) -> Iterator[Result]:
    try:
        yield from _check_kubelet_dir(options, root, kubelet, dra)
    except OSError as error:
        yield not_checked("kubelet-dir", f"{options.kubelet_dir}: {error.strerror or error}; run as root")
    try:
        yield from _check_device_plugin_dir(options, root) if device_plugin else ()
    except OSError as error:
        yield not_checked("device-plugin-dir", f"{options.device_plugin_dir}: {error.strerror or error}; run as root")


def _read_config(kubelet: Process | None) -> tuple[dict[str, bool], str | None]:
    """The kubelet's feature gates and runtime endpoint. Its drop-ins override its file, and its flags override both."""
    if kubelet is None:
        raise CannotCheck("no process named kubelet is visible in /proc")
    gates: dict[str, bool] = {}
    endpoint = None
    try:
        names = kubelet.flags("--config")
        for folder in kubelet.flags("--config-dir"):
            names += [f"{folder}/{path.name}" for path in sorted(kubelet.path(folder).glob("*.conf"))]
        for name in names:
            file = yaml.safe_load(kubelet.path(name).read_text()) or {}
            gates.update(file.get("featureGates") or {})
            endpoint = file.get("containerRuntimeEndpoint", endpoint)
    except (OSError, ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise CannotCheck(f"the kubelet's config cannot be read: {error}") from None
    for pair in ",".join(kubelet.flags("--feature-gates")).split(","):
        name, _, value = pair.partition("=")
        gates[name.strip()] = value.strip().lower() in ("true", "t", "1")
    return gates, kubelet.flag("--container-runtime-endpoint") or endpoint


def runtime_endpoint(kubelet: Process | None) -> str | None:
    """The socket of the kubelet's container runtime. Its flags are visible even where its config file is not."""
    with contextlib.suppress(CannotCheck):
        return _read_config(kubelet)[1]
    return kubelet.flag("--container-runtime-endpoint") if kubelet else None


def check_version(version: str) -> Result:
    if () < release_of(version) < _OLDEST_SUPPORTED:
        return finding("kubelet-version", f"the kubelet is {version}, older than devlet supports", "upgrade to 1.31+")
    return ok("kubelet-version", f"the kubelet is {version}")


def check_dra(api_version: str | None, dra_only: Sequence[str], version: str, kubelet: Process | None) -> Result:
    """`api_version` is the served version of resource.k8s.io, and `dra_only` the drivers that serve no other API."""
    if api_version is None and dra_only:
        return finding("dra", f"the cluster has no DRA, and {short_list(dra_only)} serves no other API", TURN_ON_DRA)
    if api_version is None:
        return ok("dra", f"the cluster has no DRA, so only the Device Plugin API is served; for DRA, {TURN_ON_DRA}")
    api, release = f"the API server has resource.k8s.io/{api_version}", release_of(version)
    by_default = release >= _DRA_BY_DEFAULT if release else None
    try:
        gates, _ = _read_config(kubelet)
        # The gate is alpha in 1.31 and beta from 1.32, so AllAlpha or AllBeta also turns it on.
        is_on = gates.get(_GATE, by_default or gates.get("AllBeta" if release >= (1, 32) else "AllAlpha", by_default))
        reason = "the kubelet's release is not known"
    except CannotCheck as error:
        is_on, reason = by_default or None, str(error)
    if is_on is None:
        return not_checked("dra", f"{api}; the kubelet's {_GATE} gate is unknown: {reason}")
    if is_on:
        return ok("dra", api)
    fix = f"set {_GATE}: true under featureGates in the kubelet's config, or in its --feature-gates, and restart it"
    return finding("dra", f"{api}, but the kubelet's {_GATE} gate is off", fix)
