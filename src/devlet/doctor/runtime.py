"""Checks that the container runtime can do its part for DRA.

A claim's devices reach a container as CDI specs, so the runtime must have CDI on and must read the folder that the
agent writes to. A driver with an `attach` hook also needs NRI, and a shell on the host for the OCI hook that delays a
container until the attach is done. Each check takes the runtime's config, or the `CannotCheck` that says why the config
could not be read, and checks as much as it can either way.
"""

import contextlib
from collections.abc import Sequence

from devlet.core.start_gate import SEARCH_PATH, SHELL
from devlet.doctor.kubelet import write_problem
from devlet.model.doctor import CannotCheck, Result, finding, not_checked, ok
from devlet.model.names import short_list
from devlet.platform.root import HostRoot
from devlet.platform.runtime_config import RuntimeConfig, normalize_run_path, release_of

# From 1.31 the kubelet passes CDI IDs only in the CRI's own field, and this is the first containerd that reads it.
_FIRST_CONTAINERD = (1, 7, 2)
_NO_RELEASE = "containerd's default depends on its release, which could not be read from the Node object"


def check_cdi(runtime: RuntimeConfig | CannotCheck, version: str) -> Result:
    """`version` is the Node's containerRuntimeVersion, or empty."""
    if version.startswith("containerd://") and () < release_of(version) < _FIRST_CONTAINERD:
        return finding("cdi", f"{version} ignores the kubelet's CDI devices", "upgrade containerd to 1.7.2 or later")
    if isinstance(runtime, CannotCheck) or runtime.cdi_enabled is None:
        return not_checked("cdi", runtime if isinstance(runtime, CannotCheck) else _NO_RELEASE)
    if not runtime.cdi_enabled:
        problem = "CDI is off in containerd, so a container with a claim starts without its devices and with no error"
        return finding("cdi", problem, f"set enable_cdi = true {runtime.cdi_section}, and restart containerd")
    if edited := [name for name in runtime.files if runtime.process.file_changed_since_start(name)]:
        reason = f"CDI is on in the config, but {short_list(edited)} changed after the runtime started"
        return not_checked("cdi", reason)
    return ok("cdi", f"CDI is on in {runtime.process.name}")


def _check_runtime_reads(runtime: RuntimeConfig, root: HostRoot, cdi_dir: str) -> Result:
    files, name = runtime.process.root(), runtime.process.name
    folders_read = {normalize_run_path(files.resolve(folder)) for folder in runtime.cdi_dirs}
    if normalize_run_path(files.resolve(cdi_dir)) not in folders_read:
        problem = f"{name} does not read CDI specs from {cdi_dir}; it reads {short_list(runtime.cdi_dirs) or 'none'}"
        fix = f"pass a folder that it reads as --cdi-dir, or add {cdi_dir} to cdi_spec_dirs {runtime.cdi_section}"
        return finding("cdi-dir", problem, f"{fix} and restart {name}")
    with contextlib.suppress(FileNotFoundError):  # the agent creates the folder when it first needs it
        if not root.path(cdi_dir).samefile(runtime.process.path(cdi_dir)):
            fix = f"mount the host's {cdi_dir} under --host-root, and restart the agent's pod"
            return finding("cdi-dir", f"{cdi_dir} here is not the same folder as the {cdi_dir} that {name} reads", fix)
    return ok("cdi-dir", f"{cdi_dir} is writable, and {name} reads it")


def check_cdi_dir(runtime: RuntimeConfig | CannotCheck, root: HostRoot, cdi_dir: str) -> Result:
    try:
        if problem := write_problem(root.path(cdi_dir)):
            fix = "mount it writable, or pass a writable folder that is in the runtime's cdi_spec_dirs as --cdi-dir"
            return finding("cdi-dir", f"{cdi_dir} cannot be written: {problem}", fix)
        if isinstance(runtime, CannotCheck):
            return not_checked("cdi-dir", f"{cdi_dir} is writable; whether the runtime reads it is unknown: {runtime}")
        return _check_runtime_reads(runtime, root, cdi_dir)
    except (OSError, CannotCheck) as error:
        return not_checked("cdi-dir", f"{cdi_dir}: {error}")


def check_nri(runtime: RuntimeConfig | CannotCheck, root: HostRoot, socket: str, needed_by: Sequence[str]) -> Result:
    """`needed_by` are the drivers with sandbox hooks.

    This does not connect to the socket. The runtime admits one plugin at a time, and logs each that fails to register.
    """
    if needed_by and isinstance(runtime, RuntimeConfig) and runtime.nri_enabled is False:
        problem = f"NRI is off in {runtime.process.name}, and {short_list(needed_by)} needs it"
        return finding("nri", problem, f"{runtime.nri_fix}, and restart the runtime")
    with contextlib.suppress(OSError):  # only root may look into the socket's folder
        if needed_by and not root.path(socket).is_socket():
            fix = "turn NRI on in the runtime, or pass its socket as --nri-socket; in a pod, mount the socket's folder"
            return finding("nri", f"there is no socket at {socket}, and {short_list(needed_by)} needs NRI", fix)
    if isinstance(runtime, CannotCheck) or runtime.nri_enabled is None:
        reason = runtime if isinstance(runtime, CannotCheck) else _NO_RELEASE
        return not_checked("nri", reason) if needed_by else ok("nri", "no driver needs NRI")
    name = runtime.process.name
    return ok("nri", f"NRI is on in {name}" if runtime.nri_enabled else f"NRI is off in {name}, and no driver needs it")


def check_shell(runtime: RuntimeConfig | CannotCheck, root: HostRoot, needed_by: Sequence[str]) -> Result:
    """The runtime runs the OCI hook, so the programs are looked up in the runtime's root where that is visible."""
    files = root if root.path("/usr").is_dir() else None
    with contextlib.suppress(CannotCheck):
        files = runtime.process.root() if isinstance(runtime, RuntimeConfig) else files
    if files is None:
        return not_checked("shell", "the host's programs are not visible from here; run as root on the node")
    places = {name: [f"{folder}/{name}" for folder in SEARCH_PATH.split(":")] for name in ("cat", "sleep")}
    missing = [
        name for name, paths in {SHELL: [SHELL], **places}.items() if not any(files.path(p).is_file() for p in paths)
    ]
    if missing:
        effect = f"no container that lists a claim of {short_list(needed_by)} can start"
        fix = "install what is missing on the host, or pass --no-host-shell, as the preset talos does"
        return finding("shell", f"the host has no {short_list(missing)}, so {effect}", fix)
    return ok("shell", f"the host has {SHELL}, cat and sleep, which delay a container until its claim is attached")
