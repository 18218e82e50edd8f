"""The host's own programs, through its /proc: their flags, and the files that they read."""

import os
import posixpath
from dataclasses import dataclass
from pathlib import Path

from devlet.model.doctor import CannotCheck
from devlet.platform.root import HostRoot

# A start time is known to the second at best, and a config is often written just before.
_CLOCK_SLACK_SECONDS = 2


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:  # the process has ended, or is not ours to see
        return ""


@dataclass(frozen=True)
class Process:
    folder: Path
    name: str
    status: dict[str, list[str]]

    def flags(self, *names: str) -> list[str]:
        """Every value given for one of `names`, as NAME=VALUE or NAME VALUE."""
        words = read(self.folder / "cmdline").split("\0")
        split = [(*word.partition("="), following) for word, following in zip(words, [*words[1:], ""], strict=True)]
        return [value if equals else following for name, equals, value, following in split if name in names]

    def flag(self, *names: str) -> str | None:
        return next(reversed(self.flags(*names)), None)

    def parent_name(self) -> str:
        return read(self.folder.with_name(self.status.get("PPid", ["0"])[0]) / "comm").strip()

    def files(self) -> HostRoot:
        """The file system as it sees it."""
        try:
            os.listdir(self.folder / "root")
        except OSError as error:
            raise CannotCheck(
                f"{self.name}'s files cannot be read ({error.strerror}); run as root on the node"
            ) from None
        return HostRoot(self.folder / "root")

    def path(self, name: str) -> Path:
        files = self.files()
        if not name.startswith("/"):
            name = posixpath.join(os.readlink(self.folder / "cwd"), name)
        return files.mount / files.resolve(name).lstrip("/")

    def started_before_change_of(self, name: str) -> bool:
        try:
            ticks = int(read(self.folder / "stat").rpartition(") ")[2].split()[19])
            boot = int(read(self.folder.with_name("stat")).partition("\nbtime ")[2].split()[0])
            return self.path(name).stat().st_mtime > boot + ticks / os.sysconf("SC_CLK_TCK") + _CLOCK_SLACK_SECONDS
        except (OSError, IndexError, ValueError):
            return False


def all_processes(root: HostRoot) -> list[Process]:
    found = []
    for folder in sorted(root.path("/proc").glob("[0-9]*")):
        lines = (line.partition(":") for line in read(folder / "status").splitlines())
        found.append(Process(folder, read(folder / "comm").strip(), {key: value.split() for key, _, value in lines}))
    return found


def named(processes: list[Process], *names: str) -> list[Process]:
    """Less those in containers: a pod can run a kubelet or a containerd of its own, or just take the name."""
    return [process for process in processes if process.name in names and len(process.status.get("NSpid", ())) < 2]
