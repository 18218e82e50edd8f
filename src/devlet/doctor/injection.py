"""Whether the runtime will put a claim's devices into its containers: CDI, and its folder."""

import contextlib
from collections.abc import Iterator

from devlet.doctor.folders import write_problem
from devlet.doctor.runtimes import Runtime, plain, release_of
from devlet.model.doctor import CannotCheck, Result, finding, not_checked, ok, some
from devlet.platform.root import HostRoot

# The first to read CDI IDs from the CRI field, which is the only place where the kubelet puts them.
_FIRST_CONTAINERD = (1, 7, 2)
NO_RELEASE = "containerd's default depends on its release, which is read from the Node object"


def check_cdi(runtime: Runtime | CannotCheck, reported: str) -> Iterator[Result]:
    if reported.startswith("containerd://") and () < release_of(reported) < _FIRST_CONTAINERD:
        yield finding("cdi", f"{reported} ignores the kubelet's CDI devices", "upgrade containerd to 1.7.2 or later")
    elif isinstance(runtime, CannotCheck) or runtime.cdi is None:
        yield not_checked("cdi", runtime if isinstance(runtime, CannotCheck) else NO_RELEASE)
    elif not runtime.cdi:
        problem = "CDI is off in containerd, so a container with a claim starts without its devices, and no error shows"
        yield finding("cdi", problem, f"set enable_cdi = true {runtime.cdi_place}, and restart containerd")
    elif edited := [name for name in runtime.files if runtime.process.started_before_change_of(name)]:
        yield not_checked("cdi", f"CDI is on in the config, but {some(edited)} changed after the runtime started")
    else:
        yield ok("cdi", f"CDI is on in {runtime.process.name}")


def _not_read(runtime: Runtime, root: HostRoot, cdi_dir: str) -> Result | None:
    files, name = runtime.process.files(), runtime.process.name
    if plain(files.resolve(cdi_dir)) not in {plain(files.resolve(folder)) for folder in runtime.cdi_dirs}:
        fix = f"pass one that it reads as --cdi-dir, or add this to cdi_spec_dirs {runtime.cdi_place} and restart it"
        return finding("cdi-dir", f"{name} does not read {cdi_dir}, only {some(runtime.cdi_dirs) or 'nothing'}", fix)
    with contextlib.suppress(FileNotFoundError):  # the agent makes the folder when it first needs it
        if not root.path(cdi_dir).samefile(runtime.process.path(cdi_dir)):
            fix = f"mount the host's {cdi_dir} under --host-root, and restart the agent's pod"
            return finding("cdi-dir", f"{cdi_dir} here is not the folder that {name} sees by that name", fix)
    return None


def check_cdi_dir(runtime: Runtime | CannotCheck, root: HostRoot, cdi_dir: str) -> Iterator[Result]:
    try:
        if problem := write_problem(root.path(cdi_dir)):
            fix = "mount it writable, or pass a writable folder that is in the runtime's cdi_spec_dirs as --cdi-dir"
            yield finding("cdi-dir", f"{cdi_dir} cannot be written: {problem}", fix)
        elif isinstance(runtime, CannotCheck):
            yield not_checked("cdi-dir", f"{cdi_dir} is writable; whether the runtime reads it is unknown: {runtime}")
        else:
            sound = ok("cdi-dir", f"{cdi_dir} is writable, and {runtime.process.name} reads it")
            yield _not_read(runtime, root, cdi_dir) or sound
    except (OSError, CannotCheck) as error:
        yield not_checked("cdi-dir", f"{cdi_dir}: {error}")
