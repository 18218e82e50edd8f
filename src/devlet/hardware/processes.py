"""Reads how the node's processes use devices: the mounts of every mount namespace, swap, and open device files.

The agent needs this to withhold the disks that are in use. Only the host's /proc has it, and that also leads to every
pod's secrets. So an agent in a pod does not read it. A second container runs `serve`, which takes no input and gives
this one answer to whoever connects to its Unix socket. An agent that runs on the host calls `read_processes` itself.
"""

import contextlib
import os
import re
import signal
import socket
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from devlet.hardware.sysfs import HostFiles, device_number, read, replaced
from devlet.model.errors import Failure
from devlet.platform.root import HostRoot

COMMAND = "disk-users"
SOCKET = Path("/run/devlet-disk-users/socket")
HOST_PROC = Path("/host/proc")
_ANSWER_SECONDS = 15
_SHELL = "/bin/sh"
# These programs open each disk for a moment to read its labels, which does not count as use.
_PROBERS = re.compile(r"\(udev-worker\)|(systemd-)?udevd|blkid|(scsi|ata|cdrom)_id")
# A stat of a file on these file systems waits for a server, which may never answer.
_REMOTE = re.compile(r"nfs.*|fuse.*|cifs|smb3|ceph|9p|lustre|virtiofs")
# The kubelet names a CSI volume's mount points after its PersistentVolume, or after the SHA-256 of its handle.
_CSI_MOUNT = re.compile(
    r"/kubernetes\.io(?:~csi/([^/]+)/mount$|/csi/[^/]+/([^/]+)/globalmount$|/csi/volumeDevices/publish/([^/]+)/)"
)


class ProcessUses(msgspec.Struct):
    """How processes use devices. This is also the JSON that the second container sends.

    Each use is the end of a sentence, such as "is mounted at /data". Of several uses of a device, the first is kept.
    """

    by_number: dict[str, str] = {}
    """Mounts, by the device number that they name."""
    by_path: dict[str, str] = {}
    """Swap, and the mounts that name their disk by a path alone."""
    opened: dict[str, str] = {}
    """Open device files, by "b" or "c" and the device's number, such as "b254:16"."""
    csi_volumes: set[str] = set()
    """The names in the mount points of the CSI volumes that the kubelet has mounted."""
    has_shell: bool = False
    """Whether the host has a shell that an OCI hook could use."""
    problem: str | None = None
    """Why /proc could not be read. If this is set, the other fields mean nothing."""


def _unescaped(field: str) -> str:
    """The kernel writes a space, tab, newline or backslash in these fields as an octal escape."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _mounts(process: Path) -> Iterator[tuple[str, ...]]:
    """Each mount's ID, device number, root, mount point, type and source."""
    for line in read(process / "mountinfo").strip().split("\n"):
        mount, dash, filesystem = line.partition(" - ")
        if dash:
            id, _, number, root, point, *_ = mount.split(" ")
            kind, source, *_ = filesystem.split(" ")
            yield id, number, *(replaced(_unescaped(field)) for field in (root, point, kind, source))
        elif line or process.name == "1":  # a process in a chroot may see no mount at all
            raise ValueError(f"/proc/{process.name}/mountinfo has the line {line!r:.80}")


def _program(process: Path) -> str:
    try:
        return replaced(read(process / "comm").strip())
    except FileNotFoundError:
        return ""


class _ProcReader:
    def __init__(self, proc: Path) -> None:
        self.uses = ProcessUses()
        self._proc = proc
        self._seen_views: set[tuple[str, str]] = set()
        self._remote_mounts: set[str] = set()

    def read_all(self) -> None:
        first = self._proc / "1"
        if _program(first) == "pause" or any(mount[3] == "/dev/termination-log" for mount in _mounts(first)):
            raise ValueError("/proc is a pod's own")
        for pid in sorted(map(int, filter(str.isdigit, os.listdir(self._proc)))):
            process = self._proc / str(pid)
            try:
                self._read_mounts(process)
                self._read_open_files(process)
            except (FileNotFoundError, ProcessLookupError):
                continue
            except OSError:
                if not self._has_exited(process):
                    raise
        self._read_swaps()
        root = HostRoot(first / "root")
        shell = root.resolve(_SHELL)
        # Bottlerocket's /bin/sh is a restricted brush, which runs no scripts of ours.
        self.uses.has_shell = os.path.isfile(f"{root.mount}{shell}") and not shell.endswith("/brush")

    def _has_exited(self, process: Path) -> bool:
        """A process that is exiting answers with several different errors. It has no command line any more."""
        try:
            return not (process / "cmdline").read_bytes()
        except (FileNotFoundError, ProcessLookupError):
            return True

    def _read_mounts(self, process: Path) -> None:
        """Processes with the same mount namespace and root see the same mounts, so only the first is read."""
        view = None
        with contextlib.suppress(FileNotFoundError):
            view = os.readlink(process / "ns/mnt"), os.readlink(process / "root")
        if view in self._seen_views:
            return
        is_host = process.name == "1"
        where = "" if is_host else f" in the mount namespace of process {process.name} ({_program(process)})"
        for id, number, root, point, kind, source in _mounts(process):
            use = f"is mounted at {point}{where}"
            if not number.startswith("0:"):
                self.uses.by_number.setdefault(number, use)
            elif source.startswith("/dev/"):  # btrfs reports a made-up number in place of the disk's.
                self.uses.by_path.setdefault(source, use)
            if kind == "devtmpfs" and root != "/":  # This is how a CSI driver gives a pod a raw disk.
                self.uses.by_path.setdefault(f"/dev{root}", use)
            if _REMOTE.fullmatch(kind):
                self._remote_mounts.add(id)
            if is_host and (volume := _CSI_MOUNT.search(point)):
                self.uses.csi_volumes.update(filter(None, volume.groups()))
        if view:
            self._seen_views.add(view)

    def _read_open_files(self, process: Path) -> None:
        program = _program(process)
        for descriptor in () if _PROBERS.fullmatch(program) else os.listdir(process / "fd"):
            link, target = f"{process}/fd/{descriptor}", ""
            try:
                target = os.readlink(link)
                if not target.startswith("/") or self._is_remote(process, descriptor):
                    continue
                status = os.stat(link)
            except PermissionError:
                if target and not target.startswith("/dev/"):  # another user's FUSE file refuses even root
                    continue
                raise
            except OSError:  # it has been closed, or its file system has failed
                continue
            # The agent watches NVIDIA's GPUs through their nodes, and closes them when it sees an unbind begin.
            if program == "devlet" and target.rpartition("/")[2].startswith("nvidia"):
                continue
            if kind := {stat.S_IFBLK: "b", stat.S_IFCHR: "c"}.get(stat.S_IFMT(status.st_mode)):
                number = kind + device_number(status.st_rdev)
                self.uses.opened.setdefault(number, f"is open in process {process.name} ({program})")

    def _is_remote(self, process: Path, descriptor: str) -> bool:
        if not self._remote_mounts:
            return False
        with open(f"{process}/fdinfo/{descriptor}", "rb") as file:
            mount = re.search(rb"mnt_id:\s*(\d+)", file.read(256))
        return bool(mount and mount[1].decode() in self._remote_mounts)

    def _read_swaps(self) -> None:
        try:
            lines = read(self._proc / "swaps").strip().split("\n")[1:]
        except FileNotFoundError:  # a kernel built without swap
            return
        for path, kind, *_ in map(str.split, lines):
            if kind != "file":  # The disk of a swap file is mounted, so it counts as used already.
                self.uses.by_path.setdefault(replaced(_unescaped(path)).removesuffix(" (deleted)"), "is swap")


def read_processes(proc: Path) -> ProcessUses:
    reader = _ProcReader(proc)
    try:
        reader.read_all()
    except (OSError, ValueError) as error:
        return ProcessUses(problem=replaced(str(error)))
    return reader.uses


def process_uses(host: HostFiles) -> ProcessUses:
    """Ask the second container if this pod has one, and otherwise read the host's /proc."""
    if not SOCKET.parent.is_dir():
        uses = read_processes(host.path("/proc"))
        if uses.problem:
            uses.problem += "; on the host run as root, and for a pod add --disks to 'devlet manifests'"
        return uses
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_ANSWER_SECONDS)
            connection.connect(str(SOCKET))
            with connection.makefile("rb") as answer:
                return msgspec.json.decode(answer.read(), type=ProcessUses)
    except (OSError, msgspec.DecodeError) as error:
        return ProcessUses(problem=f"the container {COMMAND} does not answer ({error}); see its log")


def serve() -> None:
    """The whole program of the second container. It runs until SIGTERM."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # the first process of a container has no default action
    if not (SOCKET.parent.is_dir() and HOST_PROC.is_dir()):
        raise Failure(f"{COMMAND} needs {SOCKET.parent} and {HOST_PROC}; run it as 'devlet manifests --disks' does")
    SOCKET.unlink(missing_ok=True)
    with socket.create_server(str(SOCKET), family=socket.AF_UNIX) as listener:
        while True:
            with listener.accept()[0] as connection, contextlib.suppress(OSError):  # the agent may have given up
                connection.settimeout(_ANSWER_SECONDS)
                connection.sendall(msgspec.json.encode(read_processes(HOST_PROC)))
