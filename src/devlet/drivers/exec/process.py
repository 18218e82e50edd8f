"""Runs a program once, within limits of time and output, and turns its exit status into an exception.

The program's parent is `reaper.py`, which kills it and all of its descendants when this module shuts a socket, or when
the agent dies. So the agent sends no signal itself. The program gets no variable or descriptor that is not passed here.

Everything here blocks, and runs on a hook's own thread.
"""

import contextlib
import errno
import logging
import os
import select
import selectors
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from devlet.model.errors import Failure, NotYet, Rejected
from devlet.model.names import printable

log = logging.getLogger(__name__)

OUTPUT_BYTES_LIMIT = 4 * 2**20
_MESSAGES_KEPT_BYTES = 4096
_REASON_LIMIT = 400
# A process that is inside a call to a device's kernel driver may not die for a long time.
_KILL_SECONDS = 2
# EX_TEMPFAIL and EX_DATAERR in sysexits.h.
_STATUS_ERRORS = {75: NotYet, 65: Rejected}
_REAPER = Path(__file__).with_name("reaper.py")
_PREFIX = "PROGRAM_"
_START_FIXES = {
    errno.ENOENT: "correct 'command' or the script's #! line, and check that the agent's image has the program",
    errno.EACCES: "make it executable, or put its interpreter first in 'command'",
    errno.ENOEXEC: "start a script with a #! line, or build the program for this machine",
}


def interpreter_env() -> dict[str, str]:
    """The variables of the agent without which its Python may not start, or not find its packages."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONPATH", "HOME") if name in os.environ}


class Run:
    """One run of a program. Call `finish` once."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], folder: Path, lock: int | None = None) -> None:
        """Every process of the run inherits the descriptor `lock`."""
        self.label = printable(f"'{' '.join(argv[:-1]):.100} {argv[-1]}'")
        self._report = b""
        self._messages = b""
        self._guard = threading.Lock()
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                self._reaper = subprocess.Popen(
                    [sys.executable, "-I", "-S", _REAPER, str(theirs.fileno()), *argv],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    bufsize=0,
                    cwd=folder,
                    env=interpreter_env() | {_PREFIX + name: value for name, value in env.items()},
                    pass_fds=[theirs.fileno(), *([] if lock is None else [lock])],
                    start_new_session=True,
                )
            except OSError as error:
                self._socket.close()
                raise Failure(f"cannot start {self.label}: {error}") from None

    @property
    def is_over(self) -> bool:
        """True if all of the run's processes are known to be gone."""
        return bool(self._report)

    @property
    def has_exited(self) -> bool:
        """True if the program ended by itself."""
        return self._report.startswith(b"exited")

    def kill(self) -> None:
        """Any thread may call this, at any time."""
        with self._guard, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def finish(
        self, input: bytes = b"", seconds: float | None = None, on_output: Callable[[bytes], None] | None = None
    ) -> bytes:
        """Return what the program printed, unless `on_output` takes it. Raises NotYet, Rejected or Failure."""
        try:
            output = self._exchange(input, seconds, on_output)
        finally:
            self._clean_up()
        self._check()
        return output

    def log_messages(self, level: int) -> None:
        for line in self._messages.decode(errors="replace").splitlines():
            log.log(level, "%s: %s", self.label, printable(line))

    def _exchange(self, input: bytes, seconds: float | None, on_output: Callable[[bytes], None] | None) -> bytes:
        stdin, stdout, stderr = self._reaper.stdin, self._reaper.stdout, self._reaper.stderr
        assert stdin and stdout and stderr
        deadline = None if seconds is None else time.monotonic() + seconds
        output, unsent = bytearray(), memoryview(input)
        message_bytes, counted_since = 0, time.monotonic()
        with selectors.PollSelector() as selector:
            selector.register(stdin, selectors.EVENT_WRITE)
            for source in (stdout, stderr, self._socket):
                selector.register(source, selectors.EVENT_READ)
            while True:
                left = None if deadline is None else deadline - time.monotonic()
                if left is not None and left <= 0:
                    raise self._failure(f"did not end in {seconds:g} s, and was killed; fix it or raise timeoutSeconds")
                # Once the reaper has gone, only what is in the pipes already is read. Another process may hold them.
                if not (ready := selector.select(left if self._socket in selector.get_map() else 0)):
                    if self._socket not in selector.get_map():
                        return bytes(output)
                    continue
                for key, _ in ready:
                    if key.fileobj is stdin:
                        try:
                            unsent = unsent[os.write(key.fd, unsent[: select.PIPE_BUF]) :]
                        except BrokenPipeError:
                            unsent = unsent[:0]
                        if not unsent:
                            selector.unregister(stdin)
                            stdin.close()
                    elif not (data := os.read(key.fd, 2**16)):
                        selector.unregister(key.fileobj)
                    elif key.fileobj is self._socket:
                        self._report += data
                    elif key.fileobj is stdout:
                        (on_output or output.extend)(data)
                    else:
                        if time.monotonic() - counted_since > 60:
                            message_bytes, counted_since = 0, time.monotonic()
                        message_bytes += len(data)
                        self._messages = (self._messages + data)[-_MESSAGES_KEPT_BYTES:]
                if max(len(output), message_bytes) > OUTPUT_BYTES_LIMIT:
                    stream = "output" if len(output) > OUTPUT_BYTES_LIMIT else "error in a minute"
                    limit = f"{OUTPUT_BYTES_LIMIT >> 20} MiB"
                    raise Failure(f"{self.label} wrote over {limit} to standard {stream}, and was killed; print less")

    def _clean_up(self) -> None:
        self.kill()
        # The socket becomes readable when the reaper is about to exit. `Popen.wait` with a timeout would poll.
        self._socket.settimeout(_KILL_SECONDS)
        try:
            while data := self._socket.recv(4096):
                self._report += data
            self._reaper.wait()
        except OSError:
            threading.Thread(target=self._reaper.wait, daemon=True).start()
        with self._guard:
            for file in (self._socket, self._reaper.stdin, self._reaper.stdout, self._reaper.stderr):
                assert file
                file.close()

    def _reason(self) -> str:
        return printable(" ".join(self._messages.decode(errors="replace").split())[-_REASON_LIMIT:])

    def _failure(self, text: str) -> Failure:
        return Failure(f"{self.label} {text}" + (f" (it said: {self._reason()})" if self._reason() else ""))

    def _check(self) -> None:
        match self._report.decode().split():
            case ["exited", "0"]:
                return
            case ["error", number, *_]:
                fix = _START_FIXES.get(int(number), "check 'command', and the agent's limits of processes and memory")
                raise Failure(f"cannot run {self.label}: {os.strerror(int(number))}; {fix}")
            case ["exited", "0", "leftovers"]:
                raise self._failure("left processes running, which were killed; wait for them before it exits")
            case ["exited", status, *_] if kind := _STATUS_ERRORS.get(int(status)):
                raise kind(self._reason() or f"{self.label} exited with status {status}, and gave no reason")
            case ["exited", status, *_] if int(status) > 0:
                raise self._failure(f"exited with status {status}")
            case ["exited", status, *_]:
                raise self._failure(f"was killed by signal {-int(status)}")
        raise self._failure("was killed")
