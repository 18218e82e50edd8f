"""A recording of a real kernel's /sys, /dev and udev database, which a test unpacks as its host root without root.

A recording is a JSON object of folders. Each folder maps a name to one of these entries:

    "file 0x8086\\n"                 the content, with one character for each byte
    "link ../../ttyUSB0"            a symbolic link
    "char 188:0 0660 20 dialout"    a device node, "char" or "block", with its numbers, mode and group

`harness.record` makes it. A test that needs something else changes the unpacked files, never the recording.
"""

import functools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

LAB = Path(__file__).parents[2] / "tests/recordings/lab.json"


@dataclass(frozen=True)
class DeviceNode:
    kind: str
    """Either "char" or "block"."""
    number: str
    """The major and the minor, as in "188:0"."""
    mode: int
    gid: int
    group: str


def _empty_file(path: Path, node: DeviceNode) -> None:
    path.touch()
    path.chmod(node.mode)


class Recording:
    """Each attribute has one kind of entry, by its path on the recorded machine."""

    def __init__(self, text: str) -> None:
        folders: dict[str, dict[str, str]] = json.loads(text)
        self.folders = list(folders)
        self.files: dict[str, bytes] = {}
        self.links: dict[str, str] = {}
        self.nodes: dict[str, DeviceNode] = {}
        for folder, entries in folders.items():
            for name, entry in entries.items():
                path = f"{folder}/{name}"
                kind, _, rest = entry.partition(" ")
                if kind == "file":
                    self.files[path] = rest.encode("latin-1")
                elif kind == "link":
                    self.links[path] = rest
                else:
                    number, mode, gid, group = rest.split()
                    self.nodes[path] = DeviceNode(kind, number, int(mode, 8), int(gid), group)

    def unpack(self, root: Path, make_node: Callable[[Path, DeviceNode], None] = _empty_file) -> None:
        """Write it under `root`. Only root can make device nodes, so by default an empty file stands for each."""
        for folder in self.folders:
            os.makedirs(f"{root}{folder}", exist_ok=True)
        for path, content in self.files.items():
            with open(f"{root}{path}", "wb", buffering=0) as file:
                file.write(content)
        for path, target in self.links.items():
            os.symlink(target, f"{root}{path}")
        for path, node in self.nodes.items():
            make_node(Path(f"{root}{path}"), node)


@functools.cache
def lab_recording() -> Recording:
    return Recording(LAB.read_text())
