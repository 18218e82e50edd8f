"""All that runs for a driver while this agent holds its lock, in start order. It stops in reverse."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from devlet.agent.control import SOCKET_NAME, serve_control
from devlet.agent.disk_guard import DiskGuard, make_guard
from devlet.agent.earlier_use import has_signs_of_use
from devlet.agent.host import NodeHost, boot_id
from devlet.agent.monitoring.events import Events
from devlet.agent.neighbours import Neighbours, StartingDrivers
from devlet.agent.options import Options, data_dir, driver_dir, holds_dir
from devlet.agent.per_driver.commands import devices_status
from devlet.agent.per_driver.instance import Link, make_driver
from devlet.agent.triggers import follow_hardware
from devlet.config.entry import Entry
from devlet.core.admission import Admission
from devlet.core.attaching import AttachRunner
from devlet.core.device_nodes import with_hardware_names
from devlet.core.holds import HoldSummaries
from devlet.core.hooks import Hooks
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import Lifecycle
from devlet.core.ownership import HardwareOwnership
from devlet.core.params import ParamsSchema
from devlet.core.preparing import PrepareRunner
from devlet.core.start_gate import ContainerStartGate
from devlet.core.usage import DeviceUsage
from devlet.kube.access import Access
from devlet.kubelet import checkpoints
from devlet.kubelet.pods import Pods
from devlet.model.allocation import DEVICE_PLUGIN, DRA, Api
from devlet.model.errors import Failure, explain
from devlet.platform.folders import FolderEvents
from devlet.platform.root import HostRoot
from devlet.platform.tasks import in_thread, supervised, unexpected
from devlet.plugins.deviceplugin.adoption import PodAdopter
from devlet.plugins.deviceplugin.allocator import Allocator
from devlet.plugins.deviceplugin.answers import DevicePathLinks
from devlet.plugins.deviceplugin.holders import HolderTracker
from devlet.plugins.deviceplugin.plugin import AllocatableUpdater, DevicePlugin
from devlet.plugins.deviceplugin.service import AllocationService
from devlet.plugins.dra.claims.cdi_files import CdiSpecFiles
from devlet.plugins.dra.claims.clashes import CrossDriverClashes
from devlet.plugins.dra.claims.garbage_collector import ClaimGarbageCollector
from devlet.plugins.dra.claims.metadata import MetadataFiles

if TYPE_CHECKING:
    from devlet.plugins.dra.plugin import DraPlugin
    from devlet.plugins.dra.sandboxes.nri_connection import NriConnection

log = logging.getLogger(__name__)

_UNCHECKED = (
    "the ledger was lost, so each device is quarantined when it first appears; "
    "once you have checked all that may have been held, run 'devlet clear {driver} --after-loss'"
)


@dataclass(frozen=True)
class AgentContext:
    """What the drivers of one agent share."""

    options: Options
    root: HostRoot
    access: Access
    folders: FolderEvents
    pods: Pods
    config_problem: Callable[[], str | None]
    starting: StartingDrivers = field(default_factory=StartingDrivers)


class Core(NamedTuple):
    """The objects of `devlet.core` for one driver. Only the wiring here sees them all: each part gets what it uses."""

    inventory: Inventory
    ledger: Ledger
    usage: DeviceUsage
    admission: Admission
    runner: PrepareRunner
    lifecycle: Lifecycle


def _withhold_closed_devices(core: Core) -> None:
    if core.admission.is_open:
        core.inventory.withhold_closed(is_held=core.ledger.holders)


class DriverRuntime:
    def __init__(
        self, entry: Entry, apis: Sequence[Api], around: AgentContext, hooks: Hooks, dra: "DraPlugin | None"
    ) -> None:
        self._entry = entry
        self._apis = apis
        self._around = around
        self._options = around.options
        self._timing = around.options.timing
        self._hooks = hooks
        self._dra = dra
        self._directory = driver_dir(self._options.kubelet_dir, entry.name)
        host = NodeHost(self._options.node_name, around.root, data_dir(self._options.kubelet_dir, entry.name))
        self.driver = make_driver(entry, host, around.access)
        self.inventory = Inventory(self.driver, hooks, self._timing, self._options.is_device_node)
        self.inventory.restrict(entry.allowed_namespaces)
        self._runtime: NriConnection | None = None
        self._params = ParamsSchema(entry.driver)
        self._attach_errors: dict[str, str] = {}
        self.core: Core | None = None
        self.device_plugin: DevicePlugin | None = None

    def _supervised(self, name: str, work: Callable[[], Any]) -> contextlib.AbstractAsyncContextManager[None]:
        return supervised(name, work, self._timing.first_retry, self._timing.slowest_retry)

    @contextlib.asynccontextmanager
    async def _started(self) -> AsyncIterator[None]:
        if "start" in self._entry.traits.hooks:
            await self._hooks.call(self.driver.start)
        try:
            yield
        finally:
            try:
                if "stop" in self._entry.traits.hooks:
                    await asyncio.wait_for(self._hooks.call(self.driver.stop), self._timing.drain)
            except Exception as error:
                log.error("stop failed: %s", explain(error), exc_info=unexpected(error))

    def _open_ledger(self, node: HoldSummaries) -> Ledger:
        root, name = self._around.root, self._entry.name
        existed = node.ran_before or has_signs_of_use(name, root, self._options)
        has_release_hook = "release" in self._entry.traits.hooks
        ledger = Ledger(root.path(self._directory), boot_id(root), has_release_hook=has_release_hook, existed=existed)
        # The other drivers need these holders' hardware named even if this one's `discover` never succeeds.
        for record in ledger.records.values():
            record.devices = tuple(with_hardware_names(record.devices, self.driver.host))
        return ledger

    async def run(self) -> None:
        driver, root, folder = self.driver, self._around.root, self._around.root.path(self._directory)
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            node = HoldSummaries(root.path(holds_dir(self._options.kubelet_dir)), self._entry.name)
            ledger: Ledger | None = None
            stack.callback(lambda: node.close(leave_summary=ledger is None or not ledger.is_empty))
            ledger = await in_thread(partial(self._open_ledger, node))
            stack.callback(ledger.close)
            inventory = self.inventory
            inventory.allocations = ledger.records.keys()
            ownership = HardwareOwnership(inventory, ledger, node)
            usage = DeviceUsage(inventory, ledger, ownership)
            admission = Admission(inventory, ledger, usage, ownership, self._timing)
            runner = PrepareRunner(driver, self._entry.traits, self._params, self._hooks, ledger, usage)
            lifecycle = Lifecycle(
                admission, runner, ledger, self._timing, changed=usage.changed, rediscover=inventory.stale
            )
            core = self.core = Core(inventory, ledger, usage, admission, runner, lifecycle)
            stack.enter_context(inventory.changed.calling(admission.on_inventory_change))
            neighbours = Neighbours(ownership, node, usage.changed, self._around.pods, self._timing)
            await enter(self._supervised("following other drivers", partial(neighbours.run, self._around.folders)))
            ownership.try_to_publish()
            stack.callback(ownership.try_to_publish)
            if ledger.complete:
                self._around.starting.discard(self._entry.name)
            driver._devlet_link = Link(lifecycle, usage, ledger, inventory, runner)
            await enter(serve_control(folder / SOCKET_NAME, partial(self._command, core, neighbours)))
            await enter(self._started())
            stack.push_async_callback(lifecycle.close)

            disks = make_guard(ledger, inventory, runner, root, self._around.access, self._directory)
            stack.push_async_callback(disks.close)
            follow = partial(follow_hardware, driver, inventory, root, self._around.folders)
            await enter(self._supervised("watching for hardware", follow))
            await enter(self._supervised("discovery", inventory.run))
            if "monitor" in self._entry.traits.hooks:
                await enter(self._supervised("monitor", partial(self._hooks.call, driver.monitor)))
            await self._serve(stack, core, disks)
            await asyncio.Future()

    async def _serve(self, stack: contextlib.AsyncExitStack, core: Core, disks: DiskGuard) -> None:
        """Holders of both APIs are followed whichever is served now, as the config may have changed under them."""
        name, root, pods, folders = self._entry.name, self._around.root, self._around.pods, self._around.folders
        inventory, ledger, usage, admission, runner, lifecycle = core
        enter, traits = stack.enter_async_context, self._entry.traits
        devices = root.path(self._options.device_plugin_dir) / checkpoints.DEVICE_CHECKPOINT
        claims = pods.kubelet_folder / checkpoints.CLAIM_CHECKPOINT
        holders = HolderTracker(
            lifecycle,
            admission,
            usage,
            ledger,
            pods,
            checkpoints.Checkpoint(devices, checkpoints.parse_devices),
            self._timing,
        )
        users = ClaimGarbageCollector(
            name,
            lifecycle,
            admission,
            usage,
            ledger,
            inventory,
            pods,
            checkpoints.Checkpoint(claims, checkpoints.parse_claims),
            self._timing,
        )
        metadata = MetadataFiles(name, self._options.node_name, root, self._directory)
        gate = ContainerStartGate(root, self._directory)
        links = DevicePathLinks(root, self._directory)
        others = CrossDriverClashes(name, root, holds_dir(self._options.kubelet_dir), holders.checkpoint)
        specs = CdiSpecFiles(name, root, self._options.cdi_dir, usage, ledger, traits, metadata, gate, others)
        events = Events(name, self._around.access, usage, ledger, inventory)
        attaching = AttachRunner(self.driver, traits, self._hooks, ledger, runner, root, gate)
        runner.detach_all = attaching.detach_all
        runner.revoke.update({DEVICE_PLUGIN: links.remove, DRA: specs.remove})

        # Releases need no inventory: pods must be able to end while discover fails.
        lifecycle.recover()
        await enter(self._supervised("following pods", partial(holders.run, folders)))
        await enter(self._supervised("sweeping claims", users.run))
        if self._dra and traits.attaches:
            from devlet.plugins.dra.sandboxes import nri_connection
            from devlet.plugins.dra.sandboxes.attacher import SandboxAttacher

            attaching.restore_gates()
            sandboxes = SandboxAttacher(
                ledger,
                lifecycle.retried,
                self._attach_errors,
                attaching,
                users,
                self._timing,
                events.started_unattached,
            )
            self._runtime = nri_connection.NriConnection(name, root, self._options.nri_socket, sandboxes, self._timing)
            await enter(sandboxes.working())
            await enter(self._supervised("NRI", partial(self._runtime.run, folders)))
        if self._dra:
            from devlet.plugins.dra.plugin import OwnedDriver

            parts = lifecycle, admission, usage, ledger, inventory
            self._dra.own(OwnedDriver(self.driver, self._params, *parts, specs, users, self._runtime))
            stack.callback(self._dra.disown)

        await usage.changed.until(lambda: inventory.known)
        adopter = PodAdopter(admission, usage, ledger, inventory, self.driver.host, holders, self._entry.domain)
        await adopter.adopt()
        adopter.follow_changed_ids()
        stack.enter_context(inventory.changed.calling(adopter.follow_changed_ids))
        await users.adopt()
        await disks.start(inventory)
        links.remove_strays(holders.records())
        specs.refresh()
        stack.enter_context(inventory.changed.calling(specs.refresh))
        stack.enter_context(usage.changed.calling(partial(_withhold_closed_devices, core)))
        self._around.starting.discard(name)
        if inventory.snapshot.names_hardware:
            await self._around.starting.wait(self._timing.neighbour_start)
        await admission.open()
        if self._around.access.has_credentials:
            await enter(self._supervised("reporting events", events.run))

        if DEVICE_PLUGIN in self._apis:
            allocatable = AllocatableUpdater(self._around.access)
            if self._dra:
                await enter(self._supervised("correcting the node's status", allocatable.run))
            allocator = Allocator(lifecycle, usage, ledger, inventory, self._params, holders, links)
            self.device_plugin = DevicePlugin(
                name=name,
                domain=self._entry.domain,
                folder=devices.parent,
                usage=usage,
                inventory=inventory,
                holders=holders,
                service=AllocationService(
                    self.driver, self._hooks, admission, usage, traits, holders, allocator, root, self._timing
                ),
                timing=self._timing,
                on_healthy_count=allocatable.set,
            )
            await enter(self._supervised("the device plugin", partial(self.device_plugin.run, folders)))

    def unready(self) -> list[str]:
        if self.core is None or not self.core.admission.is_open:
            error = self.inventory.error
            return [f"discover has failed: {error}" if error else "it has not discovered its devices yet"]
        problems = [self._runtime.problem] if self._runtime and self._runtime.problem else []
        if DEVICE_PLUGIN in self._apis:
            problems += self.device_plugin.unready() if self.device_plugin else ["the device plugin has not started"]
        return problems

    def devices_status(self) -> list[dict[str, Any]]:
        core = self.core
        return devices_status(core.lifecycle, core.usage, core.ledger, self._attach_errors) if core else []

    async def _command(self, core: Core, neighbours: Neighbours, request: dict[str, Any]) -> object:
        inventory, ledger, usage, admission, _, lifecycle = core
        match request:
            case {"command": "status"}:
                skipped = [{"name": each.name, "reason": each.reason} for each in inventory.snapshot.skipped]
                others = [self._dra and self._dra.unready(owner=True), self._around.config_problem()]
                problems = [*self.unready(), *filter(None, others)]
                if admission.is_open and inventory.error:
                    problems.append(f"discover has failed: {inventory.error}")
                problems += neighbours.problems()
                if ledger.unchecked:
                    problems.append(_UNCHECKED.format(driver=self._entry.name))
                devices = self.devices_status()
                return {"name": self._entry.name, "problems": problems, "devices": devices, "skipped": skipped}
            case {"command": "clear", "device": str(id)}:
                if usage.device(id) is None and id not in ledger.quarantined:
                    raise Failure(f"{self._entry.name} has no device {id!r:.100}; 'devlet status' lists them")
                return await neighbours.clear(id) | await lifecycle.clear(id)
            case {"command": "clear-doubts"}:
                return await lifecycle.clear_doubts()
            case {"command": str(command), **arguments}:
                from devlet.agent import driver_commands

                driver_commands.handle(self.driver, command, arguments)
                await driver_commands.until_published(inventory, self.device_plugin, self._dra)
                return None
        raise Failure("this agent does not know that command; it may be of an older release")
