"""One domain's files on one node. The daemon writes them, workloads read some, and the agent reads the rest."""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from devlet.drivers.computedomain.names import Object

# Where the daemon has the whole folder, and a workload the public part.
INSIDE = "/var/run/compute-domain"
PUBLIC = "public"


def replace_text(path: Path, text: str) -> bool:
    """Whether it differed. A reader sees the old or the new."""
    with contextlib.suppress(OSError):
        if path.read_text() == text:
            return False
    temporary = path.with_name(f".{path.name}.tmp")
    temporary.write_text(text)
    temporary.chmod(0o644)
    temporary.replace(path)
    return True


def _untrusting(path: str, flags: int) -> int:
    """What a daemon leaves must not lead the agent to a host's file, or block it."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.public = path / PUBLIC

    def make(self) -> None:
        self.public.mkdir(parents=True, exist_ok=True)
        self.public.chmod(0o755)

    @contextlib.contextmanager
    def occupied(self) -> Iterator[None]:
        """The lock goes with its process, so what a daemon said before a kill or a reboot is not believed."""
        self.say("the daemon is starting")
        with (self.path / "alive").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def say(self, waiting_for: str | None) -> None:
        replace_text(self.path / "waiting", waiting_for or "")

    def waiting_for(self) -> str | None:
        with contextlib.suppress(OSError), open(self.path / "alive", "rb", opener=_untrusting) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                with open(self.path / "waiting", "rb", opener=_untrusting) as said:
                    return os.read(said.fileno(), 500).decode(errors="replace") or None
        return "its daemon on this node has not started"

    def write_lists(self, nodes: Sequence[Object]) -> bool:
        """Whether the list of nodes has changed."""
        peers = (f"{n['index']} {pod['name']} {pod['ipAddress']}\n" for n in nodes for pod in n.get("pods", ()))
        replace_text(self.public / "peers", "".join(peers))
        present = (node for node in nodes if node.get("ipAddress"))
        lines = (f"{node['index']} {node['name']} {node['ipAddress']} {node.get('cliqueID', '')}" for node in present)
        return replace_text(self.public / "nodes", "".join(f"{line.rstrip()}\n" for line in lines))
