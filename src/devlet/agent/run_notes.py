"""Files that say why a driver is not running, for `devlet status` and `devlet doctor`.

A driver that cannot start has no control socket between its retries, and an agent that crashes cannot say so. So the
agent leaves two notes for each driver, in the folder that all agents on the node share. One has the error of the last
start. The other has the time of each start since the last orderly stop, so every time but the first follows a crash.

An orderly stop removes both. Readers ignore old notes, since a crashed agent may never be started again. The notes
only inform: no decision of the agent depends on them, and a failure to write one is ignored.
"""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from devlet.platform import files

_FAILURE, _STARTS = ".failure", ".starts"
# The kubelet waits up to 5 minutes before it restarts a crashed container, so a crash loop has 3 restarts in any 15.
_LOOP_RESTARTS, _LOOP_MINUTES = 3, 15
# A driver is retried at least once a minute, and each failure renews the note. The rest allows for a slow `start` hook.
_FAILURE_SECONDS = 5 * 60


def noted_drivers(folder: Path) -> set[str]:
    return {name.rpartition(".")[0] for name in files.names_in(folder) if name.endswith((_FAILURE, _STARTS))}


class RunNotes:
    def __init__(self, folder: Path, driver: str) -> None:
        self._failure = folder / f"{driver}{_FAILURE}"
        self._starts = folder / f"{driver}{_STARTS}"

    @staticmethod
    def _write(path: Path, text: str) -> None:
        with contextlib.suppress(OSError):
            path.parent.mkdir(0o700, exist_ok=True)
            files.replace_with(path, lambda temporary: temporary.write_text(text, "utf-8", "replace"))

    @staticmethod
    def _remove(path: Path) -> None:
        with contextlib.suppress(OSError):
            path.unlink()

    def _start_times(self) -> list[int]:
        try:
            return list(map(int, self._starts.read_bytes().split()))
        except (OSError, ValueError):
            return []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Only the holder of the driver's lock may enter this. A process that dies inside it counts as crashed."""
        self._write(self._starts, " ".join(map(str, [*self._start_times()[-_LOOP_RESTARTS:], int(time.time())])))
        try:
            yield
        finally:
            self._remove(self._starts)

    def note_failure(self, reason: str) -> None:
        self._write(self._failure, reason)

    def clear_failure(self) -> None:
        self._remove(self._failure)

    def failure(self) -> str | None:
        """Why the driver could not start, if that was lately."""
        with contextlib.suppress(OSError):
            if time.time() - self._failure.stat().st_mtime < _FAILURE_SECONDS:
                return self._failure.read_text("utf-8", "replace")
        return None

    def crash_loop(self) -> str | None:
        """A sentence that says so, if the driver's agent keeps crashing."""
        restarts = [at for at in self._start_times()[1:] if time.time() - at < _LOOP_MINUTES * 60]
        if len(restarts) < _LOOP_RESTARTS:
            return None
        return f"its agent has crashed or been killed at least {_LOOP_RESTARTS} times in {_LOOP_MINUTES} minutes"
