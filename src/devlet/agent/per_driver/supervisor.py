"""Keeps one driver running: takes its lock, restarts it after a failure, and applies edits of its config.

During a rolling update two agents run on one node. A file lock in the driver's folder lets only one of them serve the
driver, and the other waits to take over. The lock's holder runs a `DriverRuntime`, which has all the parts that read
or change allocations. One driver's failure never affects the agent's other drivers. Between two agents of one
installation, a `Handover` decides when the lock changes hands.

The DRA plugin belongs to the supervisor and not to the runtime. It can therefore register with the kubelet while this
agent still waits for the lock, and keep the kubelet's calls waiting until there is a runtime to answer them. The
Device Plugin API is the other way round: the agent that leaves holds the calls, in `plugins.deviceplugin.bridge`. It
does so only if a successor waits, which that one shows by holding a second lock.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from devlet.agent.options import driver_dir, holds_dir
from devlet.agent.per_driver.handover import Handover
from devlet.agent.per_driver.runtime import AgentContext, DriverRuntime
from devlet.agent.reload import EditDeferred
from devlet.agent.run_notes import RunNotes
from devlet.config.entry import Entry
from devlet.core.hooks import Hooks
from devlet.core.record import Record
from devlet.core.usage import MISSING
from devlet.kube.access import NO_CREDENTIALS
from devlet.kubelet.server import Server
from devlet.model.allocation import DEVICE_PLUGIN, DRA, Api
from devlet.model.errors import Failure, explain
from devlet.model.names import short_list
from devlet.platform.files import FileLock
from devlet.platform.signal import Signal
from devlet.platform.tasks import background, from_any_thread, supervised, unexpected
from devlet.platform.telemetry import about
from devlet.plugins.deviceplugin.bridge import bridging

if TYPE_CHECKING:
    from devlet.plugins.dra.plugin import DraPlugin

log = logging.getLogger(__name__)

_WAITING = "another agent still serves this driver, and this one is waiting to take over"
_SUCCESSOR_LOCK = "successor.lock"
# How long a leaving agent waits for a hook on a thread. Only the agent's exit frees the lock from one that hangs.
_LAST_HOOK_SECONDS = 2


class DriverSupervisor:
    def __init__(self, entry: Entry, apis: Sequence[Api], context: AgentContext) -> None:
        """Nothing starts before `run`, so the agent also makes one of these to compare a new config with the old."""
        self.entry = entry
        self.apis = apis
        self.runtime: DriverRuntime | None = None
        self._context = context
        self._timing = context.options.timing
        self._dra: DraPlugin | None = None
        self._folder = context.root.path(driver_dir(context.options.kubelet_dir, entry.name))
        self._notes = RunNotes(context.root.path(holds_dir(context.options.kubelet_dir)), entry.name)
        self._is_waiting_for_lock = False
        self._unlocked = asyncio.Event()
        self._why_not_serving = "it is starting"
        self._is_retired = False
        self._retirement = Signal()
        self._failed_at = 0.0
        installation = context.options.installation
        self._handover = Handover(self._folder, installation, self._timing, self._report) if installation else None

    def continue_from(self, earlier: "DriverSupervisor") -> None:
        if self._handover and earlier._handover:
            self._handover.continue_from(earlier._handover)

    def _report(self, why: str) -> None:
        self._context.events.report("TakeoverFailed", f"has given a driver back to the previous agent: {why}")

    async def run(self) -> None:
        """Serve until cancelled, or until the driver has been retired and nothing holds its devices."""
        with about(driver=self.entry.name):
            self._log_config_warnings()
            try:
                async with supervised("serving the driver", self._serve):
                    await self._until_retired_and_unused()
            finally:
                self._notes.clear_failure()

    async def _serve(self) -> None:
        retries = self._timing.first_retry, self._timing.slowest_retry

        async def begin() -> None:
            self._dra = self._make_dra_plugin()
            if self._dra:
                serve = partial(self._dra.run, self._context.folders, self._is_about_to_take_over)
                await dra.enter_async_context(supervised("DRA", serve, *retries))
            await driver.enter_async_context(supervised("the driver", self._run_under_lock, *retries))

        async with contextlib.AsyncExitStack() as dra, contextlib.AsyncExitStack() as driver:
            await begin()
            while self._handover:
                has_failed = await self._handover.until_restart(self)
                # An agent that stands by registers for DRA only once it has the lock, so this one must outlast that.
                forwarding = self._dra if has_failed and self._dra and self._dra.can_forward else None
                # The wait for the lock begins inside the block, so that this agent can take the driver back from a
                # failed successor while the bridge still holds the kubelet's calls.
                async with self.leaving(keep_dra=bool(forwarding)):
                    await driver.aclose()
                    if forwarding:
                        await forwarding.forward_and_leave()
                    await dra.aclose()
                    await begin()
            await asyncio.Future()

    def _is_about_to_take_over(self) -> bool:
        return self._is_waiting_for_lock and not (self._handover and self._handover.stands_by)

    async def _until_retired_and_unused(self) -> None:
        while True:
            await self._retirement.until(lambda: self._is_retired)
            # The pause also gives the empty device lists and ResourceSlices time to be published.
            await asyncio.sleep(self._timing.holder_poll)
            if self._is_retired and not self._records():
                return

    def _log_config_warnings(self) -> None:
        for warning in self.entry.warnings:
            log.warning("%s", warning)

    def _make_dra_plugin(self) -> "DraPlugin | None":
        if DRA not in self.apis:
            return None
        if not self._context.access.has_credentials:
            log.warning("DRA is not served: %s", NO_CREDENTIALS)
            return None
        from devlet.plugins.dra.plugin import DraPlugin
        from devlet.plugins.dra.registration import Registrar

        registrar = Registrar(self.entry.name, self._context.root, self._context.options.kubelet_dir, self._timing)
        return DraPlugin(self.entry.name, self._context.access, registrar, self._timing)

    async def _run_under_lock(self) -> None:
        hooks, loop, unlocked = Hooks(), asyncio.get_running_loop(), asyncio.Event()
        self._unlocked = unlocked

        def unlock() -> None:
            lock.close()
            from_any_thread(loop, unlocked.set)

        try:
            lock = self._open_lock_file()
            try:
                await self._acquire(lock)
                handover = self._handover
                async with handover.holding_lock(hooks, self._held_devices) if handover else contextlib.nullcontext():
                    with self._notes.running():
                        await self._run_driver(hooks)
            finally:
                self.runtime = None
                self._context.starting.discard(self.entry.name)
                # A hook that runs in a thread cannot be cancelled. The lock is kept until it returns, so that the
                # next agent does not run another hook on the same device.
                hooks.when_idle(unlock)
        except Exception as error:
            self._set_why_not_serving(f"the driver cannot start: {explain(error)}")
            self._notes.note_failure(self._why_not_serving)
            raise

    async def _run_driver(self, hooks: Hooks) -> None:
        """While the previous agent stands by, the lock is kept between retries, as that agent would take it."""
        while True:
            try:
                self.runtime = DriverRuntime(self.entry, self.apis, self._context, hooks, self._dra)
                await self.runtime.run()
            except Exception as error:
                if not (self._handover and self._handover.must_keep_lock()):
                    raise
                self.runtime, self._failed_at = None, time.monotonic()
                if (reason := f"the driver cannot start: {explain(error)}") != self._why_not_serving:
                    log.error("%s", reason, exc_info=unexpected(error))
                    self._set_why_not_serving(reason)
                self._notes.note_failure(reason)
            await asyncio.sleep(self._timing.holder_poll)

    def has_failed_since(self, moment: float) -> bool:
        """Whether starting the driver has failed since then, or `discover` now fails or misses a held device."""
        return self._failed_at > moment or bool(self.runtime and self.runtime.inventory.error) or bool(self._lost())

    def _held_devices(self) -> dict[str, str]:
        """The resource of each device that a pod holds and that `discover` finds, by the device's id."""
        core = self.runtime and self.runtime.core
        devices = (device for record in self._records() for device in core.usage.as_discovered(record)) if core else ()
        return {device.id: device.resource for device in devices if device.fault != MISSING}

    def _lost(self) -> list[str]:
        """The held devices that the previous agent found, and that this one does not find during its trial.

        A release that finds nothing raises no error. It must not reach every node, where `evictAfterSeconds` would then
        delete the pods. A resource that has left the config is not expected.
        """
        handover, runtime = self._handover, self.runtime
        if not (handover and handover.held_before and runtime and runtime.core and runtime.inventory.known):
            return []
        served, held = runtime.inventory.snapshot.fixed_resources, runtime.core.ledger.held_devices()
        expected = {id for id, resource in handover.held_before.items() if not served or resource in served}
        lost = (expected & set(held)) - self._held_devices().keys()
        return sorted(lost) if lost and handover.must_keep_lock() else []

    def mount_problem(self) -> str | None:
        """The agent's pod mounts the shared folder and each driver's folder separately.

        In such a pod, a folder that the agent made for a newly added driver would not be on the host.
        """
        folder, shared = self._folder, self._context.root.path(holds_dir(self._context.options.kubelet_dir))
        if not folder.exists() and f" {shared} " in Path("/proc/self/mountinfo").read_text(errors="replace"):
            return f"{folder} is not mounted; apply the manifests or the chart again, with the new config"
        return None

    def _open_lock_file(self) -> FileLock:
        folder = self._folder
        if problem := self.mount_problem():
            raise Failure(problem)
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)  # the kubelet makes a hostPath volume's folder readable by all
            return FileLock(folder / "owner.lock")
        except OSError as error:
            raise Failure(f"cannot use {folder}: {error.strerror}; run as root, or set --kubelet-dir") from None

    async def _acquire(self, lock: FileLock) -> None:
        handover = self._handover
        if (handover and handover.has_stepped_down) or not lock.try_acquire():
            log.info("%s", _WAITING)
            self._set_why_not_serving(_WAITING)
            self._is_waiting_for_lock = True
            try:
                async with self._as_successor():
                    # The request waits until DRA has registered, so that the kubelet always has a plugin to call.
                    await (handover.wait_for(lock, lambda: not self._dra_problem()) if handover else lock.acquire())
            finally:
                self._is_waiting_for_lock = False
            log.info("taking over")
        self._set_why_not_serving("the driver is starting")

    @contextlib.asynccontextmanager
    async def _as_successor(self) -> AsyncIterator[None]:
        """Inside this block, the lock's holder can see that this agent will serve the Device Plugin API next."""
        async with contextlib.AsyncExitStack() as stack:
            if DEVICE_PLUGIN in self.apis:
                lock = stack.enter_context(contextlib.closing(FileLock(self._folder / _SUCCESSOR_LOCK)))
                if not lock.try_acquire():
                    await stack.enter_async_context(background(lock.acquire()))
            yield

    def _has_successor(self) -> bool:
        path = self._folder / _SUCCESSOR_LOCK
        with contextlib.suppress(OSError):
            if path.exists():
                with contextlib.closing(FileLock(path)) as lock:
                    return not lock.try_acquire()
        return False

    def _set_why_not_serving(self, reason: str) -> None:
        """The reason shows in the readiness probe, and in the error of a DRA call that has waited for too long."""
        self._why_not_serving = reason
        if self._dra:
            self._dra.service.waiting_for = reason

    def unready(self) -> list[str]:
        """Why the driver is not ready. Empty if it is.

        An agent that waits for the lock counts as ready, unless its `Handover` objects. A DaemonSet with maxSurge stops
        the old pod only once the new one is ready, so otherwise each would wait for the other.
        """
        return [] if self._handover and self._handover.is_taking_back else self.problems()

    def problems(self) -> list[str]:
        if self.runtime:
            problems = self.runtime.unready()
            if lost := self._lost():
                problems.append(f"it does not find held devices that the previous agent found: {short_list(lost)}")
        elif self._is_waiting_for_lock:
            problems = self._handover.problems_while_waiting() if self._handover else []
        else:
            problems = [self._why_not_serving]
        if (self._is_about_to_take_over() or not self._is_waiting_for_lock) and (problem := self._dra_problem()):
            problems.append(f"DRA: {problem}")
        return [f"{self.entry.name}: {problem}" for problem in problems]

    def _dra_problem(self) -> str | None:
        # A driver that is served through both APIs is ready without DRA where DRA cannot be had.
        can_do_without_dra = DEVICE_PLUGIN in self.apis and (self._dra is None or self._dra.absent)
        if DRA not in self.apis or can_do_without_dra:
            return None
        return self._dra.unready(owner=not self._is_waiting_for_lock) if self._dra else NO_CREDENTIALS

    def servers(self) -> list[Server]:
        """The driver's gRPC servers that the kubelet calls."""
        device_plugin = self.runtime and self.runtime.device_plugin
        return [
            *(self._dra.registrar.servers if self._dra else ()),
            *(device_plugin.servers() if device_plugin else ()),
        ]

    @contextlib.asynccontextmanager
    async def leaving(
        self, replacement: "DriverSupervisor | None" = None, *, keep_dra: bool = False
    ) -> AsyncIterator[None]:
        """Stop taking the kubelet's calls. Cancel `run` inside this block, and start any `replacement` there.

        DRA goes first, since the kubelet can send those calls to the next agent. If the Device Plugin API has a
        successor, the end of the block waits until that has got the calls which came in between.
        """
        if self._dra and not keep_dra:
            await self._dra.registrar.leave()
        plugin, context = self.runtime and self.runtime.device_plugin, self._context
        has_successor = (replacement and DEVICE_PLUGIN in replacement.apis) or self._has_successor()
        resources = plugin.registered_resources() if plugin and has_successor else []
        folder = context.root.path(context.options.device_plugin_dir)
        async with bridging(self.entry.name, resources, folder, context.folders, self._timing) as give_up:
            if plugin:
                await plugin.drain()
            yield
            try:
                if resources:
                    await asyncio.wait_for(self._unlocked.wait(), min(_LAST_HOOK_SECONDS, self._timing.drain))
            except TimeoutError:
                give_up()

    def _records(self) -> list[Record]:
        """The driver's allocations: one record for each pod or claim that holds its devices."""
        return list(self.runtime.core.ledger.records.values()) if self.runtime and self.runtime.core else []

    def check_change(self, new: "DriverSupervisor") -> None:
        """Raise `EditDeferred` if the new config drops an API or a domain through which a device is still held."""
        changed_key_by_api = {api: "api" for api in self.apis if api not in new.apis}
        if DEVICE_PLUGIN in self.apis and new.entry.domain != self.entry.domain:
            changed_key_by_api[DEVICE_PLUGIN] = "domain"

        def blocking_record() -> Record | None:
            return next((record for record in self._records() if record.api in changed_key_by_api), None)

        if (record := blocking_record()) and self.runtime and self.runtime.core:
            raise EditDeferred(
                f"{new.entry.place}: {changed_key_by_api[record.api]} cannot change while {record.holder} has a "
                f"device of {self.entry.name}; the edit applies once such holders are gone",
                self.runtime.core.usage.changed,
                can_apply=lambda: not blocking_record(),
            )

    def change_in_place(self, new: "DriverSupervisor") -> bool:
        """Apply the new config with no gap in service. If that needs a restart, change nothing and return False."""
        old, entry = self.entry, new.entry
        # Two dicts are equal in any order, but a device goes to the first resource that matches it.
        has_new_settings = entry.settings != old.settings or repr(entry.settings) != repr(old.settings)
        if (
            (entry.driver, entry.domain, entry.attributes) != (old.driver, old.domain, old.attributes)
            or new.apis != self.apis
            or (entry.on_replug, entry.delete_rejected_pods) != (old.on_replug, old.delete_rejected_pods)
            or (has_new_settings and old.traits.needs_restart_for_settings)
        ):
            return False
        self.entry = entry
        with about(driver=entry.name):
            if entry.allowed_namespaces != old.allowed_namespaces and self.runtime:
                log.info("its allowedNamespaces have changed")
                self.runtime.inventory.restrict(entry.allowed_namespaces)
            if has_new_settings or self._is_retired:
                log.info("its config has changed")
                self._log_config_warnings()
                self._is_retired = False
                if self.runtime:
                    self.runtime.inventory.reconfigure(entry.settings)
        return True

    def retire(self) -> None:
        """For a driver that has left the config: offer no more devices, and stop once none of them is held."""
        if not self._is_retired:
            log.info("%s is no longer in the config; it stops once nothing holds its devices", self.entry.name)
            self._is_retired = True
            if self.runtime:
                self.runtime.inventory.reconfigure(self.entry.settings, retired=True)
            self._retirement.notify()
