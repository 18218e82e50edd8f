"""The folder that one ComputeDomain has on one node, which its daemon, the job's pods and the agent share.

- `public/nodes` and `public/peers` list the domain's nodes and the job's pods. The job's pods mount `public`.
- `waiting` says what the daemon is waiting for, and is empty when it is ready. The agent reads it.
- `alive` is locked for as long as the daemon runs, so that the agent never believes a dead daemon's `waiting`.

The daemon writes all of these. The agent runs as root on the host, so it does not trust what it finds here.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from devlet.drivers.computedomain.names import Object

# The daemon's container has the whole folder at this path. A job's container has only the public part there.
CONTAINER_PATH = "/var/run/compute-domain"
PUBLIC = "public"


def replace_text(path: Path, text: str) -> bool:
    """Replace the file atomically, unless it has this text already. Returns whether it changed."""
    with contextlib.suppress(OSError):
        if path.read_text() == text:
            return False
    temporary = path.with_name(f".{path.name}.tmp")
    temporary.write_text(text)
    temporary.chmod(0o644)
    temporary.replace(path)
    return True


def _open_untrusted(path: str, flags: int) -> int:
    """A daemon could leave a symbolic link to a file of the host, or a FIFO that would block the agent."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


class DomainFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.public = path / PUBLIC

    def make(self) -> None:
        self.public.mkdir(parents=True, exist_ok=True)
        self.public.chmod(0o755)

    @contextlib.contextmanager
    def daemon_running(self) -> Iterator[None]:
        """Hold the lock that shows that the daemon is alive. The kernel drops it if the process is killed."""
        self.set_waiting_for("the daemon is starting")
        with (self.path / "alive").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def set_waiting_for(self, waiting_for: str | None) -> None:
        replace_text(self.path / "waiting", waiting_for or "")

    def waiting_for(self) -> str | None:
        """For the agent: why the daemon is not ready, or None if it is."""
        with contextlib.suppress(OSError), open(self.path / "alive", "rb", opener=_open_untrusted) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:  # the daemon has the lock, so it is alive
                with open(self.path / "waiting", "rb", opener=_open_untrusted) as reason:
                    return os.read(reason.fileno(), 500).decode(errors="replace") or None
        return "its daemon on this node has not started"

    def write_lists(self, nodes: Sequence[Object]) -> bool:
        """Write `peers` and `nodes` from the domain's status. Returns whether `nodes` has changed."""
        peers = (f"{n['index']} {pod['name']} {pod['ipAddress']}\n" for n in nodes for pod in n.get("pods", ()))
        replace_text(self.public / "peers", "".join(peers))
        present = (node for node in nodes if node.get("ipAddress"))
        lines = (f"{node['index']} {node['name']} {node['ipAddress']} {node.get('cliqueID', '')}" for node in present)
        return replace_text(self.public / "nodes", "".join(f"{line.rstrip()}\n" for line in lines))
