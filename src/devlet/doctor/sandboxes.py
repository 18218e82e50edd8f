"""What sandbox hooks need of a node: NRI, and the programs that hold a container until its attach."""

import contextlib
from collections.abc import Iterator, Sequence

from devlet.core.start_gate import SEARCH_PATH, SHELL
from devlet.doctor.injection import NO_RELEASE
from devlet.doctor.runtimes import Runtime
from devlet.model.doctor import CannotCheck, Result, finding, not_checked, ok, some
from devlet.platform.root import HostRoot


def _lacks_socket(root: HostRoot, socket: str) -> bool:
    try:
        return not root.path(socket).is_socket()
    except OSError:  # its folder is root's own
        return False


def check_nri(
    runtime: Runtime | CannotCheck, root: HostRoot, socket: str, needed_by: Sequence[str]
) -> Iterator[Result]:
    """It does not connect: the runtime admits one plugin at a time, and logs each that fails to register."""
    if needed_by and isinstance(runtime, Runtime) and runtime.nri is False:
        problem = f"NRI is off in {runtime.process.name}, and {some(needed_by)} needs it"
        yield finding("nri", problem, f"{runtime.nri_fix}, and restart the runtime")
    elif needed_by and _lacks_socket(root, socket):
        fix = "turn NRI on in the runtime, or pass its socket as --nri-socket; in a pod, mount the socket's folder"
        yield finding("nri", f"there is no socket at {socket}, and {some(needed_by)} needs NRI", fix)
    elif isinstance(runtime, CannotCheck) or runtime.nri is None:
        reason = runtime if isinstance(runtime, CannotCheck) else NO_RELEASE
        yield not_checked("nri", reason) if needed_by else ok("nri", "no driver needs NRI")
    elif runtime.nri:
        yield ok("nri", f"NRI is on in {runtime.process.name}")
    else:
        yield ok("nri", f"NRI is off in {runtime.process.name}, and no driver needs it")


def check_shell(runtime: Runtime | CannotCheck, root: HostRoot, needed_by: Sequence[str]) -> Iterator[Result]:
    """The runtime runs the hook, so its own view of the files is the one that counts."""
    if not needed_by:
        return
    files = root if root.path("/usr").is_dir() else None
    with contextlib.suppress(CannotCheck):
        files = runtime.process.files() if isinstance(runtime, Runtime) else files
    if files is None:
        yield not_checked("shell", "the host's programs do not show from here; run as root on the node")
        return
    places = {name: [f"{folder}/{name}" for folder in SEARCH_PATH.split(":")] for name in ("cat", "sleep")}
    missing = [
        name for name, paths in {SHELL: [SHELL], **places}.items() if not any(files.path(p).is_file() for p in paths)
    ]
    if missing:
        problem = f"the host has no {some(missing)}, so no container that lists a claim of {some(needed_by)} can start"
        yield finding("shell", problem, "install them on the host, or keep the driver off this node with 'when'")
    else:
        yield ok("shell", f"the host has {SHELL}, cat and sleep, to hold a container until its attach")
