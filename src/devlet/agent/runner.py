"""One driver in the agent: taking it over, and starting it again if it fails, whatever the others do."""

import contextlib
import logging
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from devlet.agent.owner import Owner, Surroundings
from devlet.config.entry import Entry
from devlet.core.hooks import Hooks
from devlet.kube.access import NO_CREDENTIALS
from devlet.model.allocation import DEVICE_PLUGIN, DRA, Api
from devlet.model.errors import Failure, explain
from devlet.system.lock import FileLock
from devlet.system.logcontext import about
from devlet.system.tasks import keep_running, supervised

if TYPE_CHECKING:
    from devlet.dra.front import DraFront

log = logging.getLogger(__name__)

_WAITING = "another agent still serves this driver, and this one is waiting to take over"


class Runner:
    def __init__(self, entry: Entry, apis: Sequence[Api], around: Surroundings) -> None:
        self.entry = entry
        self._apis = apis
        self._around = around
        self._timing = around.options.timing
        self._dra: DraFront | None = None
        self._waiting = False
        self._problem = "it is starting"
        self.owner: Owner | None = None

    def unready(self) -> list[str]:
        """An agent that waits for its forerunner is ready, or a surge update would never end that one."""
        problems = self.owner.unready() if self.owner else [] if self._waiting else [self._problem]
        optional = DEVICE_PLUGIN in self._apis and (self._dra is None or self._dra.absent)
        if DRA in self._apis and not optional:
            problem = self._dra.unready(owner=not self._waiting) if self._dra else NO_CREDENTIALS
            problems += [f"DRA: {problem}"] if problem else []
        return [f"{self.entry.name}: {problem}" for problem in problems]

    async def drain(self) -> None:
        """DRA first, as its calls can go to a successor meanwhile. DP is served to the last moment."""
        if self._dra:
            await self._dra.registrar.leave()
        if self.owner and self.owner.device_plugin:
            await self.owner.device_plugin.drain()

    def _dra_front(self) -> "DraFront | None":
        if DRA not in self._apis:
            return None
        if not self._around.access.has_credentials:
            log.warning("DRA is not served: %s", NO_CREDENTIALS)
            return None
        from devlet.dra.front import DraFront
        from devlet.dra.registrar import Registrar

        try:
            registrar = Registrar(self.entry.name, self._around.root, self._around.options.kubelet_dir, self._timing)
        except Failure as error:
            log.error("DRA is not served: %s", error)
            return None
        return DraFront(self.entry.name, self._around.access, registrar, self._timing)

    async def run(self) -> None:
        first, longest = self._timing.first_retry, self._timing.slowest_retry
        with about(driver=self.entry.name):
            for warning in self.entry.warnings:
                log.warning("%s", warning)
            async with contextlib.AsyncExitStack() as stack:
                if dra := self._dra_front():
                    self._dra = dra
                    serve = partial(dra.run, self._around.folders, lambda: self._waiting)
                    await stack.enter_async_context(supervised("DRA", serve, first, longest))
                await keep_running("the driver", self._own, first, longest)

    def _hold_calls(self, reason: str) -> None:
        self._problem = reason
        if self._dra:
            self._dra.service.waiting_for = reason

    async def _own(self) -> None:
        folder = self._around.root.path(f"{self._around.options.kubelet_dir}/plugins/{self.entry.name}")
        hooks = Hooks()
        try:
            try:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                lock = FileLock(folder / "owner.lock")
            except OSError as error:
                raise Failure(f"cannot use {folder}: {error.strerror}; run as root, or set --kubelet-dir") from None
            try:
                await self._take(lock)
                self.owner = Owner(self.entry, self._apis, self._around, hooks, self._dra)
                await self.owner.run()
            finally:
                self.owner = None
                # A plain hook cannot be stopped, and a successor must not run another on the same device.
                hooks.when_idle(lock.close)
        except Exception as error:
            self._hold_calls(f"the driver cannot start: {explain(error)}")
            raise

    async def _take(self, lock: FileLock) -> None:
        if not lock.try_acquire():
            log.info("%s", _WAITING)
            self._hold_calls(_WAITING)
            self._waiting = True
            try:
                await lock.acquire()
            finally:
                self._waiting = False
            log.info("taking over")
        self._hold_calls("the driver is starting")
