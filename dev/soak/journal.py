"""Reads the journal, and finds the devices in it that had two users or were never released.

The journal is one text file on the node. The driver's hooks and the pods' containers each append a line when they begin
and stop using a device, so its order is the order in which things happened, whatever devlet's own records say.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

DECOY = "decoy"
"""A lock file that is no device. Each soak shares it on purpose, to show that sharing is detected."""


class Line(NamedTuple):
    seconds: float
    what: str
    """From hooks: prepare, prepared, release, released. From pods: start, end. From either: clash.

    A clash means that the writer found the device's lock file locked by somebody else.
    """
    who: str
    """An allocation's id, or a pod's name."""
    device: str


class Reader:
    """Reads each line once, so that a long run does not get slower."""

    def __init__(self, folder: Path) -> None:
        self._file, self._offset = folder / "journal", 0

    def new_lines(self) -> list[Line]:
        with self._file.open("rb") as file:
            file.seek(self._offset)
            *whole, _ = file.read().decode().split("\n")
        self._offset += sum(len(line.encode()) + 1 for line in whole)
        return [Line(float(seconds), what, who, device) for seconds, what, who, device in map(str.split, whole)]


def read(folder: Path) -> list[Line]:
    return Reader(folder).new_lines()


def without_decoy(lines: Iterable[Line]) -> list[Line]:
    return [line for line in lines if line.device != DECOY]


def held_twice(lines: Iterable[Line]) -> list[str]:
    """A clash shows two users at one moment. The order of lines shows a device that got a new user with no release."""
    found = []
    last_hook: dict[str, Line] = {}
    users: dict[str, str] = {}
    for line in lines:
        last, problem = last_hook.get(line.device), None
        if line.what == "clash":
            problem = "found it locked"
        elif line.what == "start":
            if last is None or last.what != "prepared":
                problem = "started while it was not prepared"
            elif (user := users.setdefault(line.device, line.who)) != line.who:
                problem = f"started with no release since {user}"
        elif line.what != "end":
            if last and last.what != "released" and last.who != line.who:
                problem = f"began its {line.what} while {last.who} had it"
            last_hook[line.device] = line
            if line.what == "released":
                users.pop(line.device, None)
        if problem:
            found.append(f"{line.device} at {line.seconds:.2f}: {line.who} {problem}")
    return found


def unreleased(lines: Iterable[Line]) -> list[str]:
    waiting = set()
    for line in lines:
        if line.what == "prepare":
            waiting.add((line.device, line.who))
        elif line.what == "released":
            waiting.discard((line.device, line.who))
    return [f"{device}: {allocation}" for device, allocation in sorted(waiting)]
