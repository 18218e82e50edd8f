"""The agent process: runs every driver that the config gives this node, and follows the config and the labels.

Each driver gets a `DriverSupervisor` in a task of its own, so one that fails does not stop the others. The drivers
share one connection to the API server, one inotify instance and one view of the node's pods.

A config is applied as a whole or not at all: every check comes before the first change.
"""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from devlet.agent import placement
from devlet.agent.last_good import LastGoodConfig
from devlet.agent.node_events import NodeEvents
from devlet.agent.options import Options
from devlet.agent.per_driver.runtime import AgentContext, DriverRuntime
from devlet.agent.per_driver.supervisor import DriverSupervisor
from devlet.agent.reload import ConfigReloader
from devlet.config.entry import Entry
from devlet.config.source import Source
from devlet.kube.access import NO_CREDENTIALS, Access
from devlet.kubelet.pods import Pods
from devlet.model.allocation import DRA
from devlet.model.errors import ConfigError
from devlet.platform.folders import folder_events
from devlet.platform.memory import collect_garbage
from devlet.platform.root import HostRoot
from devlet.platform.signal import Signal
from devlet.platform.tasks import background, cancel, keep_running, supervised

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, entries: Sequence[Entry], options: Options, source: Source | None = None) -> None:
        """`entries` are the config's drivers. If they come from a file, `source` lets the agent follow its edits."""
        self._entries = entries
        self._options = options
        self._source = source = source or Source()
        self._last_good = LastGoodConfig(options.host_root, options.kubelet_dir, options.installation, options.revision)
        self._reloader = source.config and ConfigReloader(source.config, source.load, self._last_good, options.timing)
        self._chosen: list[Entry] = []
        """Those of the entries that fit this node."""
        self._applying = asyncio.Lock()
        self._applied = Signal()
        self._running: dict[str, tuple[DriverSupervisor, asyncio.Task[None]]] = {}
        self._started = False

    @property
    def supervisors(self) -> list[DriverSupervisor]:
        return [supervisor for supervisor, task in self._running.values() if not task.done()]

    @property
    def runtimes(self) -> list[DriverRuntime]:
        """The drivers that this agent serves at this moment, leaving out those that wait for their lock or a retry."""
        return [supervisor.runtime for supervisor in self.supervisors if supervisor.runtime]

    def unready(self) -> list[str]:
        """Why the agent is not ready. Empty once every driver has discovered, registered and published its devices."""
        if not self._started:
            return ["the agent is starting"]
        return [problem for supervisor in self.supervisors for problem in supervisor.unready()]

    def config_problem(self) -> str | None:
        """Why the latest edit of the config file has not been applied."""
        return self._reloader.problem if self._reloader else None

    async def run(self, stopping: asyncio.Event) -> None:
        """Serve until `stopping` is set. Stopping releases nothing: running pods keep their devices."""
        options, root = self._options, HostRoot(self._options.host_root.resolve())
        async with contextlib.AsyncExitStack() as stack:
            access = await stack.enter_async_context(contextlib.aclosing(Access(options.kubeconfig, options.node_name)))
            pods = stack.enter_context(contextlib.closing(Pods(root, options.kubelet_dir)))
            folders = await stack.enter_async_context(folder_events())
            if options.listen or options.listen_grpc:
                from devlet.agent.monitoring.probes import serve_probes

                probes = serve_probes(options, lambda: self.supervisors, self.unready, self.config_problem)
                await stack.enter_async_context(probes)
            if options.notify_socket:
                from devlet.agent.boot_order import notify_systemd

                notifying = notify_systemd(
                    options.notify_socket, lambda: self.supervisors if self._started else None, options.timing.boot_wait
                )
                await stack.enter_async_context(background(notifying))
            stack.push_async_callback(lambda: cancel(task for _, task in self._running.values()))
            events = NodeEvents(access, options.timing)
            await stack.enter_async_context(supervised("reporting events", events.run))
            context = AgentContext(options, root, access, folders, pods, self.config_problem, events)
            reporting = await stack.enter_async_context(contextlib.AsyncExitStack())
            if options.report_to:
                from devlet.agent.reporter import Reporter

                await reporting.enter_async_context(Reporter(context, lambda: self.supervisors).running())
            serving, stopped = asyncio.create_task(self._serve(context)), asyncio.create_task(stopping.wait())
            try:
                await asyncio.wait([serving, stopped], return_when=asyncio.FIRST_COMPLETED)
                if serving.done():
                    serving.result()
            finally:
                await cancel([serving, stopped])
            log.info("stopping; running pods keep their devices")
            await reporting.aclose()  # before the next agent can take over, and write its own report
            await asyncio.gather(*(self._stop_driver(supervisor) for supervisor in self.supervisors))

    async def _stop_driver(self, supervisor: DriverSupervisor) -> None:
        async with supervisor.leaving():
            await cancel([self._running[supervisor.entry.name][1]])

    async def _serve(self, context: AgentContext) -> None:
        try:
            await self._apply_config(context, self._entries)
        except ConfigError as error:
            await self._apply_config(context, self._last_good.in_place_of(self._source, error))
        self._started = True
        if not self._running:
            log.warning("no driver's 'when' fits node %s, so there is nothing to serve", self._options.node_name)
        elif not context.pods.has_evidence():
            log.warning(
                "cannot see the host's /sys/fs/cgroup or /var/log/containers, so a force-deleted pod may lose its "
                "devices before it has stopped; mount both, as 'devlet manifests' does"
            )
        retries = 1, self._options.timing.slowest_retry
        async with supervised("following the node's labels", partial(self._follow_labels, context), *retries):
            if self._reloader:
                apply = partial(self._apply_config, context)
                follow = partial(self._reloader.run, context.folders, context.events, apply, self._is_serving)
                await keep_running("following the config", follow, *retries)
            await asyncio.Future()

    def _is_serving(self) -> bool:
        """Unlike readiness, this is false while another agent has one of the drivers, or a `discover` hook fails."""
        return all(
            each.runtime and not each.runtime.inventory.error and not each.problems() for each in self.supervisors
        )

    async def _follow_labels(self, context: AgentContext) -> None:
        node = self._options.node_name
        await self._applied.until(lambda: placement.first_to_need_labels(self._entries, node))
        async for labels in placement.watch_labels(context.access):
            async with self._applying:
                if not placement.first_to_need_labels(self._entries, node):
                    return
                if (chosen := placement.choose(self._entries, node, labels)) != self._chosen:
                    log.info("the node's labels have changed")
                    await self._run_only(context, chosen)

    async def _apply_config(self, context: AgentContext, entries: Sequence[Entry]) -> None:
        async with self._applying:
            await self._run_only(context, await placement.entries_for_node(entries, context.access))
            self._entries = entries
        self._applied.notify()

    async def _run_only(self, context: AgentContext, chosen: list[Entry]) -> None:
        """Start, change and retire drivers to match `chosen`. If this raises, nothing has changed."""
        access = context.access
        wanted = {
            entry.name: DriverSupervisor(entry, placement.apis_for(entry, self._options.api), context)
            for entry in chosen
        }
        if wanted and all(new.apis == (DRA,) for new in wanted.values()) and not access.has_credentials:
            raise ConfigError(f"only DRA is asked for, and {NO_CREDENTIALS}")
        if access.has_credentials and any(DRA in new.apis for new in wanted.values()):
            await access.client()  # credentials that cannot be loaded must fail here, and not be retried as an outage
        current = {supervisor.entry.name: supervisor for supervisor in self.supervisors}
        for name in wanted.keys() & current.keys():
            current[name].check_change(wanted[name])
        for name in wanted.keys() - current.keys():
            # A driver that cannot start would make every old agent unready at once. The DaemonSet controller replaces
            # such pods without waiting for each new one (rollingUpdate in pkg/controller/daemon/update.go).
            if self._started and (problem := wanted[name].mount_problem()):
                raise ConfigError(f"{wanted[name].entry.place}: {problem}")

        self._chosen = chosen
        for name in current.keys() - wanted.keys():
            current[name].retire()
        for name, new in wanted.items():
            if name not in current:
                self._start_driver(context, new)
            elif not current[name].change_in_place(new):
                log.info("starting %s again, as its config has changed", name)
                new.continue_from(current[name])
                async with current[name].leaving(new):
                    await cancel([self._running[name][1]])
                    self._start_driver(context, new)

    def _start_driver(self, context: AgentContext, supervisor: DriverSupervisor) -> None:
        context.starting.add(supervisor.entry.name)
        self._running[supervisor.entry.name] = supervisor, asyncio.create_task(supervisor.run())


async def run_until_signalled(run: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Call `run` with an event that SIGTERM or SIGINT sets."""
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with background(collect_garbage()):
        await run(stopping)
