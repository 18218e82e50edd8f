"""Runs the fabric's own program: starts it again when it ends, tells it of new peers, and asks whether it is ready."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from devlet.drivers.computedomain.names import Object
from devlet.drivers.computedomain.settings import Program

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _SLOWEST_RETRY_SECONDS = 0.2, 10
_PROBE_SECONDS = 5
_PAUSE_WHILE_UNREADY_SECONDS, _PAUSE_WHILE_READY_SECONDS = 0.5, 5
_STOP_SECONDS = 5
# By when a program is taken to handle its reload signal, if no probe has shown it.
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
        """`write_files` makes what the program reads, and says whether it needs a restart to see that."""
        self._program = program
        self._changed = changed
        self._write_files = write_files
        self._problem: str | None = "has not started"
        self._wake = asyncio.Event()
        self._needs_reload = self._needs_restart = False

    def follow(self, nodes: Sequence[Object], expected: int, changed: bool) -> None:
        if changed:
            self._needs_restart |= self._write_files(nodes, expected) or not self._program.reload_signal
            self._needs_reload = True
            self._wake.set()

    def waiting_for(self) -> str | None:
        return self._problem and f"{self._program.command[0]} {self._problem}"

    def _say(self, problem: str | None) -> None:
        if problem != self._problem:
            self._problem = problem
            log.info("%s %s", self._program.command[0], problem or "is ready")
            self._changed()

    async def _probe(self) -> str | None:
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

    async def _attend(self, process: asyncio.subprocess.Process) -> None:
        ended = asyncio.ensure_future(process.wait())
        ended.add_done_callback(lambda _: self._wake.set())
        listens_at = time.monotonic() + _STARTED_SECONDS
        try:
            while not (ended.done() or self._needs_restart):
                self._wake.clear()
                self._say(await self._probe())
                if self._program.probe and not self._problem:
                    listens_at = 0
                # A signal that it has no handler for yet would end it. But it may need the new peers to be ready.
                if self._needs_reload and self._program.reload_signal and time.monotonic() >= listens_at:
                    self._needs_reload = False
                    with contextlib.suppress(ProcessLookupError):
                        process.send_signal(signal.Signals[self._program.reload_signal])
                is_settled = not (self._problem or self._needs_reload)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(
                        _PAUSE_WHILE_READY_SECONDS if is_settled else _PAUSE_WHILE_UNREADY_SECONDS
                    ):
                        await self._wake.wait()
        finally:
            ended.cancel()

    async def run(self) -> None:
        await self._wake.wait()  # for its files
        pause = _FIRST_RETRY_SECONDS
        while True:
            began, self._needs_reload, self._needs_restart = time.monotonic(), False, False
            try:
                async with _running(self._program.command) as process:
                    await self._attend(process)
                    self._say("is restarting" if self._needs_restart else f"has ended with status {process.returncode}")
            except OSError as error:
                self._say(f"cannot be run: {error.strerror}")
            if self._needs_restart or time.monotonic() - began > _SLOWEST_RETRY_SECONDS:
                pause = _FIRST_RETRY_SECONDS
            await asyncio.sleep(pause)
            pause = min(pause * 2, _SLOWEST_RETRY_SECONDS)
