"""Starts every part that serves one driver, in order, and stops them in reverse.

A `DriverRuntime` exists only while this agent holds the driver's lock. `run` lists the steps. Two terms recur: the
ledger is the database on the node that records allocations, and a holder is a pod or a claim that has a device.

The order keeps three promises:

- A pod can end and release its device even while the driver's `discover` hook fails.
- No device is offered or granted until every holder from before this start is in the ledger.
- Stopping releases nothing. Running pods keep their devices, and the next agent finds them in the ledger.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from devlet.agent.control import SOCKET_NAME, serve_control
from devlet.agent.host import NodeHost
from devlet.agent.node_events import NodeEvents
from devlet.agent.options import Options, data_dir, driver_dir, holds_dir
from devlet.agent.per_driver import commands
from devlet.agent.per_driver.core_objects import Core, open_core
from devlet.agent.per_driver.disk_guard import DiskGuard, make_guard
from devlet.agent.per_driver.events import EventReporter
from devlet.agent.per_driver.instance import AgentLink, make_driver, watch_hardware
from devlet.agent.per_driver.neighbours import Neighbours, StartingDrivers
from devlet.agent.per_driver.recovery.stale_nodes import StaleNodes
from devlet.config.entry import Entry
from devlet.core.attaching import AttachRunner
from devlet.core.hooks import Hooks
from devlet.core.inventory import Inventory
from devlet.core.reservations import ReservationFile
from devlet.core.start_gate import ContainerStartGate
from devlet.kube.access import Access
from devlet.kubelet import checkpoints
from devlet.kubelet.pods import Pods
from devlet.model.allocation import DEVICE_PLUGIN, DRA, Api
from devlet.model.errors import Failure, explain
from devlet.model.extensions import SeesOtherHolders
from devlet.platform.folders import FolderEvents
from devlet.platform.root import HostRoot
from devlet.platform.tasks import supervised, unexpected
from devlet.plugins.deviceplugin.adoption import PodAdopter
from devlet.plugins.deviceplugin.allocator import Allocator
from devlet.plugins.deviceplugin.answers import DevicePathLinks
from devlet.plugins.deviceplugin.cdi_nodes import NodeSpecFiles
from devlet.plugins.deviceplugin.holders import HolderTracker
from devlet.plugins.deviceplugin.plugin import AllocatableUpdater, DevicePlugin
from devlet.plugins.deviceplugin.service import AllocationService
from devlet.plugins.dra.claims.cdi_files import CdiSpecFiles
from devlet.plugins.dra.claims.clashes import CrossDriverClashes
from devlet.plugins.dra.claims.garbage_collector import ClaimGarbageCollector
from devlet.plugins.dra.claims.holding_pods import HoldingPods
from devlet.plugins.dra.claims.metadata import MetadataFiles
from devlet.runtime import cdi

if TYPE_CHECKING:
    from devlet.agent.per_driver.recovery.evictions import PodEvictor
    from devlet.plugins.dra.plugin import DraPlugin
    from devlet.plugins.dra.sandboxes.nri_connection import NriConnection

log = logging.getLogger(__name__)


class AgentContext(msgspec.Struct, frozen=True):
    """What all drivers of one agent share."""

    options: Options
    root: HostRoot
    access: Access
    folders: FolderEvents
    pods: Pods
    config_problem: Callable[[], str | None]
    events: NodeEvents
    starting: StartingDrivers = msgspec.field(default_factory=StartingDrivers)


class _HolderParts(NamedTuple):
    """For each API, the part that notices a holder's end, and the part that keeps the holders' files on the node."""

    pods: HolderTracker
    links: DevicePathLinks
    claims: ClaimGarbageCollector
    cdi_files: CdiSpecFiles
    attaching: AttachRunner
    gate: ContainerStartGate


class DriverRuntime:
    def __init__(
        self, entry: Entry, apis: Sequence[Api], context: AgentContext, hooks: Hooks, dra: "DraPlugin | None"
    ) -> None:
        """`dra` is None if DRA is not served. It outlives this object, and holds the kubelet's calls in between."""
        self._entry, self._apis, self._context, self._hooks, self._dra = entry, apis, context, hooks, dra
        self._options, self._root, self._timing = context.options, context.root, context.options.timing
        self._directory = driver_dir(self._options.kubelet_dir, entry.name)
        host = NodeHost(self._options.node_name, self._root, data_dir(self._options.kubelet_dir, entry.name))
        self.driver = make_driver(entry, host, context.access)
        self.inventory = Inventory(self.driver, hooks, self._timing, self._options.is_device_node)
        self.inventory.restrict(entry.allowed_namespaces)
        self.core: Core | None = None
        self.device_plugin: DevicePlugin | None = None
        self._nri: NriConnection | None = None
        self._attach_errors: dict[str, str] = {}
        self._claim_checkpoint = checkpoints.Checkpoint(
            context.pods.kubelet_folder / checkpoints.CLAIM_CHECKPOINT, checkpoints.parse_claims
        )
        self._stale: StaleNodes | None = None
        self._evictor: PodEvictor | None = None
        self._stack = contextlib.AsyncExitStack()

    async def run(self) -> None:
        """Serve the driver until cancelled. Each step pushes its own cleanup on the stack."""
        async with self._stack as stack:
            core = self.core = await stack.enter_async_context(
                open_core(self._entry, self.driver, self._hooks, self.inventory, self._root, self._options)
            )
            if self._dra:
                core.admission.keep_reservations_in(ReservationFile(self._root.path(self._directory)))
            events = EventReporter(self._entry.name, self._context.access, core.usage, core.ledger, core.inventory)
            neighbours = await self._follow_other_drivers(core)
            await self._start_driver(core, neighbours)
            disk_guard = await self._start_discovery(core)
            holders = await self._follow_holders(core)
            if self._dra:
                await self._connect_dra(self._dra, core, holders, events)

            # The steps above work while `discover` fails. Those below need the list of devices.
            await core.usage.changed.until(lambda: core.inventory.known)
            await self._adopt_holders(core, holders)
            await disk_guard.start(core.inventory)
            await self._start_recovery(core, holders, events)
            self._repair_holders_files(core, holders)
            await self._open_admission(core)
            if self._context.access.has_credentials:
                await self._start_task("reporting events", events.run)
            if DEVICE_PLUGIN in self._apis:
                await self._serve_device_plugin(core, holders)
            await asyncio.Future()

    async def _start_task(self, name: str, work: Callable[[], Awaitable[object]]) -> None:
        """Run `work` in the background until the driver stops. If it fails, it is logged under `name` and retried."""
        retries = self._timing.first_retry, self._timing.slowest_retry
        await self._stack.enter_async_context(supervised(name, work, *retries))

    async def _follow_other_drivers(self, core: Core) -> Neighbours:
        """Tell the node's other drivers which hardware this driver's pods hold, and follow what theirs hold."""
        neighbours = Neighbours(core.ownership, core.summaries, core.usage.changed, self._context.pods, self._timing)
        rescan = core.inventory.stale.notify if isinstance(self.driver, SeesOtherHolders) else None
        await self._start_task("following other drivers", partial(neighbours.run, self._context.folders, rescan))
        core.ownership.try_to_publish()
        self._stack.callback(core.ownership.try_to_publish)
        if core.ledger.complete:  # there are no holders to adopt, so the others need not wait for this driver
            self._context.starting.discard(self._entry.name)
        return neighbours

    async def _start_driver(self, core: Core, neighbours: Neighbours) -> None:
        """The control socket opens first, so that `devlet status` answers while the `start` hook hangs."""
        self.driver._devlet_link = AgentLink(core)
        socket = self._root.path(self._directory) / SOCKET_NAME
        await self._stack.enter_async_context(serve_control(socket, partial(self._answer_command, core, neighbours)))
        if "start" in self._entry.traits.hooks:
            await self._hooks.call(self.driver.start)
        if "stop" in self._entry.traits.hooks:
            self._stack.push_async_callback(self._call_stop_hook)
        self._stack.push_async_callback(core.lifecycle.close)

    async def _call_stop_hook(self) -> None:
        try:
            await asyncio.wait_for(self._hooks.call(self.driver.stop), self._timing.drain)
        except Exception as error:
            log.error("stop failed: %s", explain(error), exc_info=unexpected(error))

    async def _start_discovery(self, core: Core) -> DiskGuard:
        disk_guard = make_guard(core, self._root, self._context.access, self._directory)
        self._stack.push_async_callback(disk_guard.close)
        watch = partial(watch_hardware, self.driver, core.inventory, self._root, self._context.folders)
        await self._start_task("watching for hardware", watch)
        await self._start_task("discovery", core.inventory.run)
        if "monitor" in self._entry.traits.hooks:
            await self._start_task("monitor", partial(self._hooks.call, self.driver.monitor))
        return disk_guard

    async def _follow_holders(self, core: Core) -> _HolderParts:
        """Release the devices of holders that end.

        This covers both APIs, whichever is served. A holder may have got its device under an earlier config.
        """
        name, traits = self._entry.name, self._entry.traits
        root, options, pods = self._root, self._options, self._context.pods
        device_checkpoint = checkpoints.Checkpoint(
            root.path(options.device_plugin_dir) / checkpoints.DEVICE_CHECKPOINT, checkpoints.parse_devices
        )
        tracker = HolderTracker(
            core.lifecycle, core.admission, core.usage, core.ledger, pods, device_checkpoint, self._timing
        )
        node_specs = NodeSpecFiles(name, root, options.cdi_dir)
        links = DevicePathLinks(root, self._directory, node_specs, through_cdi=options.device_plugin_cdi)

        claim_checkpoint = self._claim_checkpoint
        claims = ClaimGarbageCollector(
            name, core.lifecycle, core.admission, core.ledger, core.inventory, pods, claim_checkpoint, self._timing
        )
        metadata = MetadataFiles(name, options.node_name, root, self._directory)
        gate = ContainerStartGate(root, self._directory, has_shell=not options.no_host_shell)
        clashes = CrossDriverClashes(name, root, holds_dir(options.kubelet_dir), device_checkpoint)
        cdi_files = CdiSpecFiles(name, root, options.cdi_dir, core.usage, core.ledger, traits, metadata, gate, clashes)
        attaching = AttachRunner(self.driver, traits, self._hooks, core.ledger, core.runner, root, gate)
        self._stack.callback(attaching.close)

        core.runner.detach_all = attaching.detach_all
        core.runner.revoke.update({DEVICE_PLUGIN: links.remove, DRA: cdi_files.remove})
        core.lifecycle.recover()
        await self._start_task("following pods", partial(tracker.run, self._context.folders))
        await self._start_task("collecting ended claims", partial(claims.run, core.usage.changed))
        return _HolderParts(tracker, links, claims, cdi_files, attaching, gate)

    async def _connect_dra(self, dra: "DraPlugin", core: Core, holders: _HolderParts, events: EventReporter) -> None:
        """Let the DRA plugin act for this driver. A driver with an `attach` hook also needs NRI, to hear of pods."""
        from devlet.plugins.dra.plugin import OwnedDriver

        if self._entry.traits.attaches:
            from devlet.plugins.dra.sandboxes import attacher, nri_connection, waiting_pods

            holders.attaching.restore()
            sandboxes = attacher.SandboxAttacher(
                core.ledger,
                core.lifecycle.retried,
                self._attach_errors,
                holders.attaching,
                holders.claims.claim_pods,
                self._timing,
                events.report_late_attach,
            )
            waiting = waiting_pods.WaitingPods(holders.gate, holders.attaching)
            self._nri = nri_connection.NriConnection(
                self._entry.name, self._root, self._options.nri_socket, sandboxes, waiting, self._timing
            )
            await self._stack.enter_async_context(sandboxes.working())
            await self._start_task("NRI", partial(self._nri.run, self._context.folders))
        parts = core.params, core.lifecycle, core.admission, core.usage, core.ledger, core.inventory
        dra.own(OwnedDriver(self.driver, *parts, holders.cdi_files, holders.claims, self._nri))
        self._stack.callback(dra.disown)

    async def _adopt_holders(self, core: Core, holders: _HolderParts) -> None:
        """Record the holders that only the kubelet knows of, such as those of a plugin that devlet replaces."""
        adopter = PodAdopter(
            core.admission, core.usage, core.ledger, core.inventory, self.driver.host, holders.pods, self._entry.domain
        )
        await adopter.adopt()
        for follow in (adopter.adopt_late_devices, adopter.follow_changed_ids, holders.claims.adopt_late_devices):
            follow()
            self._stack.enter_context(core.inventory.changed.calling(follow))
        await holders.claims.adopt()

    async def _start_recovery(self, core: Core, holders: _HolderParts, events: EventReporter) -> None:
        """Follow which containers have stale device nodes. If the config asks for it, restart those, and evict pods."""
        access, timing, pods = self._context.access, self._timing, (holders.pods, holders.claims.claim_pods)
        advice = "devlet is about to restart it" if self._entry.restarts else "restart it, or set 'onReplug: restart'"
        stale = self._stale = StaleNodes(core, self._root, self._directory, *pods, events, timing, advice)
        reload_specs = partial(cdi.reload_specs, self._root.path(self._options.cdi_dir), self._entry.name)
        self._stack.enter_context(stale.renumbered.calling(reload_specs))
        self._stack.enter_context(stale.comparing())
        await self._start_task("looking for stale device nodes", partial(stale.run, self._context.folders))
        if self._entry.restarts:
            from devlet.agent.per_driver.recovery.restarts import ContainerRestarter

            restarter = ContainerRestarter(core, stale, access, events, self._options.signal_container, timing)
            await self._start_task("restarting containers", restarter.run)
        if (seconds := self.driver.evict_after_seconds) is not None:
            from devlet.agent.per_driver.recovery.evictions import PodEvictor

            has_taints = self._dra.has_taints if self._dra else lambda: False
            self._evictor = PodEvictor(seconds, core, *pods, access, events, has_taints, timing)
            await self._start_task("evicting pods", self._evictor.run)
        if self._entry.delete_rejected_pods and DEVICE_PLUGIN in self._apis:
            from devlet.agent.per_driver.recovery.rejected_pods import delete_rejected_pods

            deleting = partial(delete_rejected_pods, access, self._entry, core.inventory)
            await self._start_task("deleting rejected pods", deleting)

    def _repair_holders_files(self, core: Core, holders: _HolderParts) -> None:
        """Bring the links and CDI files in line with the ledger. A crash or a reboot may have left them out of step."""
        holders.links.remove_strays(holders.pods.records())
        holders.cdi_files.refresh()
        self._stack.enter_context(core.inventory.changed.calling(holders.cdi_files.refresh))

    async def _open_admission(self, core: Core) -> None:
        """Allow new allocations, once the agent's other drivers have said which hardware their pods hold."""

        def withhold_devices_closed_to_all_namespaces() -> None:
            if core.admission.is_open:
                core.inventory.withhold_closed(is_held=core.ledger.holders)

        self._stack.enter_context(core.usage.changed.calling(withhold_devices_closed_to_all_namespaces))
        self._context.starting.discard(self._entry.name)
        if core.inventory.snapshot.names_hardware:
            await self._context.starting.wait(self._timing.neighbour_start)
        await core.admission.open()

    async def _serve_device_plugin(self, core: Core, holders: _HolderParts) -> None:
        entry, usage, pods = self._entry, core.usage, holders.pods
        allocatable = AllocatableUpdater(self._context.access)
        if self._context.access.has_credentials:
            await self._start_task("correcting the node's status", allocatable.run)
        allocator = Allocator(
            core.lifecycle, usage, core.ledger, core.inventory, core.params, pods, holders.links, entry.driver
        )

        def published() -> list[list[str]]:
            slices = self._dra.published_names() if self._dra else []
            return [[device.id for device in map(holders.claims.device_named, names) if device] for names in slices]

        self.device_plugin = DevicePlugin(
            name=entry.name,
            domain=entry.domain,
            folder=self._root.path(self._options.device_plugin_dir),
            usage=usage,
            inventory=core.inventory,
            holders=pods,
            service=AllocationService(
                self.driver,
                self._hooks,
                core.admission,
                usage,
                entry.traits,
                pods,
                allocator,
                self._root,
                self._timing,
                published,
            ),
            timing=self._timing,
            on_healthy_count=allocatable.set,
        )
        await self._start_task("the device plugin", partial(self.device_plugin.run, self._context.folders))

    def unready(self) -> list[str]:
        """Why the driver is not ready, leaving out the DRA plugin's own reasons. Empty if it is ready."""
        if self.core is None or not self.core.admission.is_open:
            error = self.inventory.error
            return [f"discover has failed: {error}" if error else "it has not discovered its devices yet"]
        problems = [self._nri.problem] if self._nri and self._nri.problem else []
        problems += filter(None, [self.core.usage.withholding.disk_problem])
        if DEVICE_PLUGIN in self._apis:
            problems += self.device_plugin.unready() if self.device_plugin else ["the device plugin has not started"]
        return problems

    def devices_status(self) -> list[dict[str, Any]]:
        holding = HoldingPods(self._context.pods, self._claim_checkpoint)
        devices = commands.devices_status(self.core, self._attach_errors, holding) if self.core else []
        return commands.mark_stale(devices, self._stale)

    def _status(self, core: Core, neighbours: Neighbours) -> dict[str, Any]:
        others = [self._dra and self._dra.unready(owner=True), self._context.config_problem()]
        problems = [*self.unready(), *filter(None, others)]
        if core.admission.is_open and core.inventory.error:
            problems.append(f"discover has failed: {core.inventory.error}")
        problems += neighbours.problems()
        problems += self._evictor.problems.values() if self._evictor else ()
        if self._dra and self._dra.absent and DEVICE_PLUGIN not in self._apis:
            problems.append("it serves only DRA, so no pod can get its devices")
        if core.ledger.unchecked:
            problems.append(
                "the ledger was lost, so each device is quarantined when it first appears; once you have checked "
                f"all that may have been held, run 'devlet clear {self._entry.name} --after-loss'"
            )
        skipped = [{"name": each.name, "reason": each.reason} for each in core.inventory.snapshot.skipped]
        return {
            "name": self._entry.name,
            "serving": core.admission.is_open,
            "problems": problems,
            "devices": self.devices_status(),
            "skipped": skipped,
        }

    async def _answer_cordon(self, id: str, changed: bool) -> dict[str, Any]:
        warning = await commands.publish_cordons(self.device_plugin, self._dra)
        device = next((device for device in self.devices_status() if device["id"] == id), None)
        return {"changed": changed, "warning": warning, "device": device}

    async def _answer_command(self, core: Core, neighbours: Neighbours, request: dict[str, Any]) -> object:
        match request:
            case {"command": "status"}:
                return self._status(core, neighbours)
            case {"command": "clear", "device": str(id)}:
                commands.check_device_is_known(core, id)
                return await neighbours.clear(id) | await core.lifecycle.clear(id)  # not `or`: both must run
            case {"command": "cordon", "device": str(id)}:
                reason, draining = request.get("reason"), request.get("draining") is True
                return await self._answer_cordon(id, await commands.cordon(core, id, reason, draining=draining))
            case {"command": "uncordon", "device": str(id)}:
                return await self._answer_cordon(id, await commands.uncordon(core, id))
            case {"command": "clear-doubts"}:  # devlet clear --after-loss
                return await core.lifecycle.clear_doubts()
            case {"command": str(command), **arguments}:
                commands.run_driver_command(self.driver, command, arguments)
                await commands.rediscover_and_publish(core.inventory, self.device_plugin, self._dra)
                return None
        raise Failure("this agent does not know that command; it may be of an older release")
