"""The host's processes, read from its /proc: their flags, and the files as each of them sees them.

devlet reads the kubelet's and the runtime's settings from the running programs, because distributions keep the
config files in different places. A process may end at any moment, or be hidden from a user who is not root, so an
unreadable file under /proc counts as empty.
"""

import os
import posixpath
from dataclasses import dataclass
from pathlib import Path

from devlet.model.doctor import CannotCheck
from devlet.model.driver import Host
from devlet.platform.root import HostRoot

# A process's start time is only known to about a second, and its config is often written just before it starts.
_CLOCK_SLACK_SECONDS = 2


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:  # the process has ended, or only root may read this
        return ""


@dataclass(frozen=True)
class Process:
    folder: Path
    name: str
    status: dict[str, list[str]]
    """The fields of /proc/PID/status, each split into words."""

    def flags(self, *names: str) -> list[str]:
        """Every value given for one of `names`, as NAME=VALUE or NAME VALUE."""
        words = read_or_empty(self.folder / "cmdline").split("\0")
        split = [(*word.partition("="), following) for word, following in zip(words, [*words[1:], ""], strict=True)]
        return [value if equals else following for name, equals, value, following in split if name in names]

    def flag(self, *names: str) -> str | None:
        """The last value given, which is the one that counts."""
        return next(reversed(self.flags(*names)), None)

    def parent_name(self) -> str:
        return read_or_empty(self.folder.with_name(self.status.get("PPid", ["0"])[0]) / "comm").strip()

    def root(self) -> HostRoot:
        """The file system as this process sees it."""
        try:
            os.listdir(self.folder / "root")
        except OSError as error:
            raise CannotCheck(f"cannot read {self.name}'s files ({error.strerror}); run as root on the node") from None
        return HostRoot(self.folder / "root")

    def path(self, name: str) -> Path:
        """A path by which devlet can open the file that this process knows as `name`."""
        files = self.root()
        if not name.startswith("/"):
            name = posixpath.join(os.readlink(self.folder / "cwd"), name)
        return files.mount / files.resolve(name).lstrip("/")

    def file_changed_since_start(self, name: str) -> bool:
        """False if that cannot be told. Field 22 of /proc/PID/stat is the start time in ticks since boot (proc(5))."""
        try:
            ticks = int(read_or_empty(self.folder / "stat").rpartition(") ")[2].split()[19])
            boot = int(read_or_empty(self.folder.with_name("stat")).partition("\nbtime ")[2].split()[0])
            return self.path(name).stat().st_mtime > boot + ticks / os.sysconf("SC_CLK_TCK") + _CLOCK_SLACK_SECONDS
        except (OSError, IndexError, ValueError):
            return False


def all_processes(root: HostRoot | Host, *names: str) -> list[Process]:
    """With `names`, only the processes that have one of them."""
    found = []
    for folder in sorted(root.path("/proc").glob("[0-9]*")):
        if (name := read_or_empty(folder / "comm").strip()) in names or not names:
            lines = (line.partition(":") for line in read_or_empty(folder / "status").splitlines())
            found.append(Process(folder, name, {key: value.split() for key, _, value in lines}))
    return found


def host_processes(processes: list[Process], *names: str) -> list[Process]:
    """The processes with one of these names, outside containers. A pod can run its own kubelet or containerd."""
    return [process for process in processes if process.name in names and len(process.status.get("NSpid", ())) < 2]
