"""One driver in the agent: taking it over, and starting it again if it fails, whatever the others do."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from devlet.agent.options import driver_dir, holds_dir
from devlet.agent.per_driver.runtime import AgentContext, DriverRuntime
from devlet.agent.reload import HeldUp
from devlet.config.entry import Entry
from devlet.core.hooks import Hooks
from devlet.core.record import Record
from devlet.kube.access import NO_CREDENTIALS
from devlet.kubelet.server import Server
from devlet.model.allocation import DEVICE_PLUGIN, DRA, Api
from devlet.model.errors import Failure, explain
from devlet.platform.files import FileLock
from devlet.platform.signal import Signal
from devlet.platform.tasks import supervised
from devlet.platform.telemetry import about

if TYPE_CHECKING:
    from devlet.plugins.dra.plugin import DraPlugin

log = logging.getLogger(__name__)

_WAITING = "another agent still serves this driver, and this one is waiting to take over"


class DriverSupervisor:
    def __init__(self, entry: Entry, apis: Sequence[Api], around: AgentContext) -> None:
        self.entry = entry
        self.apis = apis
        self._around = around
        self._timing = around.options.timing
        self._dra: DraPlugin | None = None
        self._waiting = False
        self._problem = "it is starting"
        self._retired = False
        self._changed = Signal()
        self.runtime: DriverRuntime | None = None

    def unready(self) -> list[str]:
        """An agent that waits for its forerunner is ready, or a surge update would never end that one."""
        problems = self.runtime.unready() if self.runtime else [] if self._waiting else [self._problem]
        optional = DEVICE_PLUGIN in self.apis and (self._dra is None or self._dra.absent)
        if DRA in self.apis and not optional:
            problem = self._dra.unready(owner=not self._waiting) if self._dra else NO_CREDENTIALS
            problems += [f"DRA: {problem}"] if problem else []
        return [f"{self.entry.name}: {problem}" for problem in problems]

    def servers(self) -> list[Server]:
        """Those that the kubelet calls."""
        device_plugin = self.runtime and self.runtime.device_plugin
        return [
            *(self._dra.registrar.servers if self._dra else ()),
            *(device_plugin.servers() if device_plugin else ()),
        ]

    async def drain(self) -> None:
        """DRA first, as its calls can go to a successor meanwhile. DP is served to the last moment."""
        if self._dra:
            await self._dra.registrar.leave()
        if self.runtime and self.runtime.device_plugin:
            await self.runtime.device_plugin.drain()

    def _holders(self) -> list[Record]:
        return list(self.runtime.core.ledger.records.values()) if self.runtime and self.runtime.core else []

    def check_change(self, new: "DriverSupervisor") -> None:
        """Refuse what would leave a holder with nobody to answer for it."""
        key_by_api = {api: "api" for api in self.apis if api not in new.apis}
        if DEVICE_PLUGIN in self.apis and new.entry.domain != self.entry.domain:
            key_by_api[DEVICE_PLUGIN] = "domain"

        def stranded() -> Record | None:
            return next((record for record in self._holders() if record.api in key_by_api), None)

        if (record := stranded()) and self.runtime and self.runtime.core:
            raise HeldUp(
                f"{new.entry.place}: {key_by_api[record.api]} cannot change while {record.holder} has a device of "
                f"{self.entry.name}; the edit applies once such holders are gone",
                self.runtime.core.usage.changed,
                has_passed=lambda: not stranded(),
            )

    def change_in_place(self, new: "DriverSupervisor") -> bool:
        """Take on the new config with no gap in service, if the driver can."""
        old, entry = self.entry, new.entry
        stateful = old.traits.needs_restart_for_settings
        changed = entry.settings != old.settings
        fixed = (entry.driver, entry.domain, entry.attributes, new.apis)
        if fixed != (old.driver, old.domain, old.attributes, self.apis) or (changed and stateful):
            return False
        self.entry = entry
        if entry.allowed_namespaces != old.allowed_namespaces and self.runtime:
            with about(driver=entry.name):
                log.info("its allowedNamespaces have changed")
                self.runtime.inventory.restrict(entry.allowed_namespaces)
        if changed or self._retired:
            with about(driver=entry.name):
                log.info("its config has changed")
                self._warn()
            self._retired = False
            if self.runtime:
                self.runtime.inventory.reconfigure(entry.settings)
        return True

    def retire(self) -> None:
        """Offer nothing more, and end once the last holder has gone."""
        if not self._retired:
            log.info("%s is no longer in the config; it stops once nothing holds its devices", self.entry.name)
            self._retired = True
            if self.runtime:
                self.runtime.inventory.reconfigure(self.entry.settings, retired=True)
            self._changed.notify()

    async def _until_retired(self) -> None:
        while True:
            await self._changed.until(lambda: self._retired)
            await asyncio.sleep(self._timing.holder_poll)  # also lets the empty lists and slices go out
            if self._retired and not self._holders():
                return

    def _warn(self) -> None:
        for warning in self.entry.warnings:
            log.warning("%s", warning)

    def _dra_front(self) -> "DraPlugin | None":
        if DRA not in self.apis:
            return None
        if not self._around.access.has_credentials:
            log.warning("DRA is not served: %s", NO_CREDENTIALS)
            return None
        from devlet.plugins.dra.plugin import DraPlugin
        from devlet.plugins.dra.registration import Registrar

        registrar = Registrar(self.entry.name, self._around.root, self._around.options.kubelet_dir, self._timing)
        return DraPlugin(self.entry.name, self._around.access, registrar, self._timing)

    async def run(self) -> None:
        first, longest = self._timing.first_retry, self._timing.slowest_retry
        with about(driver=self.entry.name):
            self._warn()
            async with contextlib.AsyncExitStack() as stack:
                if dra := self._dra_front():
                    self._dra = dra
                    serve = partial(dra.run, self._around.folders, lambda: self._waiting)
                    await stack.enter_async_context(supervised("DRA", serve, first, longest))
                await stack.enter_async_context(supervised("the driver", self._own, first, longest))
                await self._until_retired()

    def _hold_calls(self, reason: str) -> None:
        self._problem = reason
        if self._dra:
            self._dra.service.waiting_for = reason

    def _require_mounted(self, folder: Path) -> None:
        """The agent's pod mounts each driver's folder by itself. A folder made in the pod is not the host's."""
        shared = self._around.root.path(holds_dir(self._around.options.kubelet_dir))
        if not folder.exists() and f" {shared} " in Path("/proc/self/mountinfo").read_text(errors="replace"):
            raise Failure(f"{folder} is not mounted; apply the manifests or the chart again, with the new config")

    async def _own(self) -> None:
        folder = self._around.root.path(driver_dir(self._around.options.kubelet_dir, self.entry.name))
        hooks = Hooks()
        try:
            self._require_mounted(folder)
            try:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                folder.chmod(0o700)  # the kubelet makes a hostPath volume's folder readable by all
                lock = FileLock(folder / "owner.lock")
            except OSError as error:
                raise Failure(f"cannot use {folder}: {error.strerror}; run as root, or set --kubelet-dir") from None
            try:
                await self._take(lock)
                self.runtime = DriverRuntime(self.entry, self.apis, self._around, hooks, self._dra)
                await self.runtime.run()
            finally:
                self.runtime = None
                self._around.starting.discard(self.entry.name)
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
