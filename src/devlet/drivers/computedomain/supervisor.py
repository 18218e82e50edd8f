"""Runs a fabric's own program, such as nvidia-imex, inside a ComputeDomain's daemon.

The program starts once the daemon has its first list of nodes, and is restarted with backoff whenever it ends. When the
list changes, the program gets its reload signal, or a restart if it has none. An optional probe command says whether it
is ready. The program and the probe each get a process group, which is killed when they stop, so no child is left over.
"""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from devlet.drivers.computedomain.loops import wait_at_most
from devlet.drivers.computedomain.names import Object
from devlet.drivers.computedomain.settings import Program
from devlet.platform.tasks import Backoff

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _SLOWEST_RETRY_SECONDS = 0.2, 10
_PROBE_SECONDS = 5
_PAUSE_WHILE_UNREADY_SECONDS, _PAUSE_WHILE_READY_SECONDS = 0.5, 5
_STOP_SECONDS = 5
# After this long a program is assumed to have installed its signal handler, even if no probe has succeeded.
_STARTED_SECONDS = 2


@contextlib.asynccontextmanager
async def _running(argv: Sequence[str], **options: Any) -> AsyncIterator[asyncio.subprocess.Process]:
    process = await asyncio.create_subprocess_exec(*argv, stdin=asyncio.subprocess.DEVNULL, process_group=0, **options)
    try:
        yield process
    finally:
        try:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                process.terminate()
                await asyncio.wait_for(process.wait(), _STOP_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


class Supervisor:
    def __init__(
        self,
        program: Program,
        changed: Callable[[], None],
        write_files: Callable[[Sequence[Object], int], bool] = lambda nodes, expected: False,
    ) -> None:
        """`write_files` writes the program's config for a list of nodes, and returns whether that needs a restart."""
        self._program = program
        self._changed = changed
        self._write_files = write_files
        self._problem: str | None = "has not started"
        self._wake = asyncio.Event()
        self._needs_reload = self._needs_restart = False

    def update_nodes(self, nodes: Sequence[Object], expected: int, changed: bool) -> None:
        if changed:
            self._needs_restart |= self._write_files(nodes, expected) or not self._program.reload_signal
            self._needs_reload = True
            self._wake.set()

    def waiting_for(self) -> str | None:
        return self._problem and f"{self._program.command[0]} {self._problem}"

    def _set_problem(self, problem: str | None) -> None:
        if problem != self._problem:
            self._problem = problem
            log.info("%s %s", self._program.command[0], problem or "is ready")
            self._changed()

    async def _probe(self) -> str | None:
        """Why the program is not ready, or None if it is."""
        if not self._program.probe:
            return None
        try:
            async with (
                asyncio.timeout(_PROBE_SECONDS),
                _running(self._program.probe, stdout=asyncio.subprocess.PIPE) as probe,
            ):
                output = (await probe.communicate())[0].decode(errors="replace").strip()
        except OSError as error:
            return f"cannot be probed: {error.strerror or 'the probe took too long'}"
        if probe.returncode == 0 and self._program.probe_output in (None, output):
            return None
        return f"is not ready: its probe ended with status {probe.returncode} and said {output!r:.100}"

    async def _monitor(self, process: asyncio.subprocess.Process) -> None:
        """Probe and signal the process until it ends or needs a restart."""
        ended = asyncio.ensure_future(process.wait())
        ended.add_done_callback(lambda _: self._wake.set())
        can_signal_at = time.monotonic() + _STARTED_SECONDS
        try:
            while not (ended.done() or self._needs_restart):
                self._wake.clear()
                self._set_problem(await self._probe())
                if self._program.probe and not self._problem:
                    can_signal_at = 0
                # A signal would kill a program that has no handler yet. But waiting for readiness could take for ever,
                # because the program may need the new peers to become ready.
                if self._needs_reload and self._program.reload_signal and time.monotonic() >= can_signal_at:
                    self._needs_reload = False
                    with contextlib.suppress(ProcessLookupError):
                        process.send_signal(signal.Signals[self._program.reload_signal])
                is_settled = not (self._problem or self._needs_reload)
                await wait_at_most(
                    self._wake, _PAUSE_WHILE_READY_SECONDS if is_settled else _PAUSE_WHILE_UNREADY_SECONDS
                )
        finally:
            ended.cancel()

    async def run(self) -> None:
        await self._wake.wait()  # the program needs the first list of nodes
        backoff = Backoff(_FIRST_RETRY_SECONDS, _SLOWEST_RETRY_SECONDS)
        while True:
            began, self._needs_reload, self._needs_restart = time.monotonic(), False, False
            try:
                async with _running(self._program.command) as process:
                    await self._monitor(process)
                    self._set_problem(
                        "is restarting" if self._needs_restart else f"has ended with status {process.returncode}"
                    )
            except OSError as error:
                self._set_problem(f"cannot be run: {error.strerror}")
            if self._needs_restart or time.monotonic() - began > _SLOWEST_RETRY_SECONDS:
                backoff.reset()
            await asyncio.sleep(backoff.next())
