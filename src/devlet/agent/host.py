"""Implements `self.host`, through which a driver reads the node's files and runs the node's programs.

A driver names files by their host paths. An agent in a pod has the host's folders mounted under a host root, and this
module translates, so the same driver works in a pod and directly on the node. A program gets its arguments with no
shell in between, and none of the agent's environment.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from devlet.model.edits import HostPath
from devlet.platform.root import HostRoot

_SEARCH_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The agent's pod may not mount the host's /proc. Its own /proc has the same content, except for the paths about
# processes, mounts and the network.
_SAME_IN_EVERY_PROC = re.compile(r"/proc/(?!(\d+|self|thread-self|mounts|net|sys/net)(/|$)).+")
# subprocess cannot chroot safely in a process with threads, so a second interpreter does it.
_ENTER_ROOT = """
import os, signal, sys, warnings
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
try:
    os.chroot(sys.argv[1])
    os.chdir("/")
    os.execvp(sys.argv[2], sys.argv[2:])
except OSError as error:
    print(f"cannot run it under the host root {sys.argv[1]}: {error.strerror}", file=sys.stderr)
    sys.exit(127)
"""


class ProgramFailed(subprocess.CalledProcessError):
    """The message may reach a pod's events. It quotes the program's output, but no argument, which may be secret."""

    def __str__(self) -> str:
        return f"{self.cmd[0]} exited with status {self.returncode}: {(self.stderr or self.output).strip()[-400:]}"


class NodeHost:
    """`devlet.model.driver.Host` documents these methods."""

    def __init__(self, name: str, root: HostRoot, directory: str) -> None:
        self.name = name
        self._root = root
        self._directory = directory

    @property
    def directory(self) -> str:
        self.path(self._directory).mkdir(0o700, parents=True, exist_ok=True)
        return self._directory

    def path(self, host_path: HostPath) -> Path:
        normalized = os.path.normpath(host_path)
        if _SAME_IN_EVERY_PROC.fullmatch(normalized) and not self._root.path("/proc").is_dir():
            return Path(normalized)
        return self._root.path(host_path)

    def resolve(self, host_path: HostPath) -> str:
        return self._root.resolve(host_path)

    def run(
        self,
        argv: Sequence[HostPath],
        input: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float = 30,
        check: bool = True,
    ) -> subprocess.CompletedProcess[str]:
        if isinstance(argv, str) or not argv:
            raise TypeError("host.run takes a list of arguments, such as ['modprobe', 'vfio-pci']")
        arguments = [os.fspath(argument) for argument in argv]
        chroot = [sys.executable, "-I", "-S", "-c", _ENTER_ROOT, str(self._root.mount)]
        with subprocess.Popen(
            arguments if self._root.mount == Path("/") else chroot + arguments,
            stdin=subprocess.DEVNULL if input is None else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={"PATH": _SEARCH_PATH, **(env or {})},
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                output, errors = process.communicate(input, timeout)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise subprocess.TimeoutExpired(arguments[0], timeout) from None
        if check and process.returncode:
            raise ProgramFailed(process.returncode, arguments, output, errors)
        return subprocess.CompletedProcess(arguments, process.returncode, output, errors)
