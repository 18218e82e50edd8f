"""Moves a driver from the old agent to the new one during a rolling update, and back if the new one cannot serve it.

The DaemonSet controller deletes the old pod once the new one is available, and then goes on to the next node whatever
becomes of the new pod (rollingUpdate in pkg/controller/daemon/update.go). So the new agent must show that it works
while the old one is still there. Two agents cannot run a driver at once, so the new one asks the old one for the
driver's lock, and is ready only once it serves. The old one stands by until its pod is deleted. It gets the lock back
if the new one crashes, or fails its trial: it does not become ready in time.

An agent that stands by after it has served counts as ready, because the controller deletes an old pod that is not. So
does a new agent whose request nobody can grant, as the lock's holder is of another installation or an earlier release.
Otherwise each would wait for the other.

A second lock, the queue, is held by the agent that is next. It keeps an agent from taking back what it has just given.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Protocol

from devlet.agent.control import ask, serve_control
from devlet.core.hooks import Hooks
from devlet.core.timing import Timing
from devlet.model.errors import Failure
from devlet.model.names import digest
from devlet.platform.files import FileLock
from devlet.platform.signal import Signal
from devlet.platform.tasks import background, from_any_thread, in_thread

log = logging.getLogger(__name__)

# Each trial restarts the old agent's driver, so a new agent stops asking after this many.
TRIALS = 3
_ASKING = "it is taking over from the agent that serves this driver"


class Supervisor(Protocol):
    def problems(self) -> list[str]: ...

    def has_failed_since(self, moment: float) -> bool: ...


class Handover:
    """One agent's side of this, for one driver."""

    def __init__(self, folder: Path, installation: str, timing: Timing, report: Callable[[str], None]) -> None:
        """`report` is told why a trial has failed."""
        self._socket = folder / f"handover-{digest(installation)}.sock"
        self._queue = self._socket.with_suffix(".lock")
        self._id = os.urandom(8).hex()
        self._timing = timing
        self._longest_trial = timing.trial * (1 << (TRIALS - 1))
        self._report = report
        self._changed = Signal()
        self._is_asked = False
        self._failures = 0
        self._why_failed: str | None = None
        self._asks_in_vain = False
        self._locked_at: float | None = None
        self._excused_until = self._handed_over_at = 0.0
        self.has_served = False
        self.is_on_trial = False
        """True from getting the lock until the driver is ready."""
        self.has_stepped_down = False
        """True from giving up the lock until getting it back, or asking for it again."""
        self.held_before: Mapping[str, str] = {}
        """The resource of each device that pods held, and that the previous agent found when it was asked."""

    def continue_from(self, earlier: "Handover") -> None:
        """For a restart after an edit of the config, which must not change this agent's part in a rolling update."""
        self.has_served, self.has_stepped_down = earlier.has_served, earlier.has_stepped_down

    @property
    def stands_by(self) -> bool:
        """True if this agent waits for the lock without asking for it. The kubelet's calls must not come to it then."""
        return self.has_served or self.has_stepped_down or self._failures >= TRIALS

    @property
    def is_taking_back(self) -> bool:
        """True while the old agent starts the driver again. It must stay ready, or its pod would be deleted."""
        return self.is_on_trial and time.monotonic() < self._excused_until

    def problems_while_waiting(self) -> list[str]:
        if self._why_failed:
            return [f"it has given the driver back to the previous agent: {self._why_failed}"]
        return [] if self.has_served or self._asks_in_vain else [_ASKING]

    def must_keep_lock(self) -> bool:
        """After a failure of the driver. The agent that has handed over may need a moment to join the queue."""
        return self.is_on_trial and (
            self._has_next_agent() or time.monotonic() < self._handed_over_at + self._timing.drain
        )

    def _has_next_agent(self) -> bool:
        with contextlib.suppress(OSError), contextlib.closing(FileLock(self._queue)) as queue:
            return not queue.try_acquire()
        return False

    async def wait_for(self, lock: FileLock, may_ask: Callable[[], bool]) -> None:
        """Get the lock from another agent."""
        async with contextlib.AsyncExitStack() as stack:
            queue = stack.enter_context(contextlib.closing(FileLock(self._queue)))
            await queue.acquire()
            if not self.stands_by:
                await stack.enter_async_context(background(self._keep_asking(may_ask)))
            elif self._why_failed:
                await stack.aclose()  # An agent that has failed must not keep the next release out of the queue.
            await lock.acquire()
        self._handed_over_at = time.monotonic()

    async def _keep_asking(self, may_ask: Callable[[], bool]) -> None:
        """The request is repeated because the lock may pass to a third agent, which has not heard it."""
        while not may_ask():
            await asyncio.sleep(self._timing.first_retry)
        began, was_heard = time.monotonic(), False
        while True:
            with contextlib.suppress(OSError, Failure):
                self.held_before = await in_thread(partial(ask, self._socket, command="hand-over", sender=self._id))
                was_heard = True
            # A hook that hangs keeps the lock until its agent exits, which happens only once this agent is ready.
            self._asks_in_vain = not was_heard or time.monotonic() - began > self._timing.trial
            await asyncio.sleep(self._timing.holder_poll)

    @contextlib.asynccontextmanager
    async def holding_lock(self, hooks: Hooks, held_devices: Callable[[], Mapping[str, str]]) -> AsyncIterator[None]:
        """Run the driver inside this block, where another agent can ask for it."""
        loop = asyncio.get_running_loop()

        def note_request() -> None:
            self._is_asked = self._locked_at is not None
            self._changed.notify()

        async def answer(request: Mapping[str, object]) -> Mapping[str, str]:
            # This agent's last request is sent from a thread, and can arrive here after the lock has passed to it.
            if request.get("sender") != self._id:
                # A hook on a thread would keep the lock after the driver has stopped, and neither agent would serve.
                hooks.when_idle(lambda: from_any_thread(loop, note_request))
            return held_devices()

        self._locked_at, self.is_on_trial = time.monotonic(), True
        self._excused_until = self._locked_at + self._longest_trial if self.has_served and self.has_stepped_down else 0
        self.has_stepped_down = self._asks_in_vain = False
        self._changed.notify()
        try:
            async with serve_control(self._socket, answer):
                yield
        finally:
            self._locked_at, self.is_on_trial, self._is_asked = None, False, False

    async def until_restart(self, supervisor: Supervisor) -> bool:
        """Wait until the supervisor must stop and begin again: to give up the lock, or to ask for it once more.

        Returns True if that is because its trial has failed.
        """
        while True:
            seen, pause = self._changed.count, None
            if self._locked_at is not None:
                problems = supervisor.problems() if self.is_on_trial else []
                if not problems:
                    self.is_on_trial, self.has_served, self._why_failed, self._failures = False, True, None, 0
                    self.held_before = {}
                is_failing = problems and self._trial_is_over(supervisor, self._locked_at)
                must_yield = self._is_asked and not self.is_taking_back
                if (must_yield or is_failing) and self._has_next_agent():
                    self._step_down(problems)
                    return bool(problems)
                self._is_asked = False
                pause = self._timing.holder_poll if problems else None
            elif self.has_stepped_down and 0 < self._failures < TRIALS:
                if await self._changed.wait(seen, self._timing.first_pause * self._failures):
                    continue
                self.has_stepped_down = False
                return False
            await self._changed.wait(seen, pause)

    def _trial_is_over(self, supervisor: Supervisor, began: float) -> bool:
        """Errors count only after a moment, in which the old agent's bridge holds the kubelet's calls.

        A driver that is merely slow gets twice as long at each trial.
        """
        now, errors_count_at = time.monotonic(), began + self._timing.drain
        limit = min(self._timing.trial * (1 << self._failures), self._longest_trial)
        is_late = now > max(began + limit, self._excused_until)
        return is_late or (now > errors_count_at and supervisor.has_failed_since(errors_count_at))

    def _step_down(self, problems: list[str]) -> None:
        self.has_stepped_down = True
        if not problems:
            log.info("handing the driver over to a new agent, and standing by")
            return
        self.has_served, self._why_failed = False, "; ".join(problems)
        self._failures += 1
        log.error("giving the driver back to the previous agent: %s", self._why_failed)
        if self._failures == 1:
            self._report(self._why_failed)
