"""The agent process: runs every driver that the config gives this node, and follows edits of the config.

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
from devlet.platform.root import HostRoot
from devlet.platform.tasks import cancel, keep_running

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, entries: Sequence[Entry], options: Options, source: Source | None = None) -> None:
        """`entries` are the config's drivers. If they come from a file, `source` lets the agent follow its edits."""
        self._entries = entries
        self._options = options
        self._reloader = (
            ConfigReloader(source.config, source.load, options.timing) if source and source.config else None
        )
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
            stack.push_async_callback(lambda: cancel(task for _, task in self._running.values()))
            context = AgentContext(options, root, access, folders, pods, self.config_problem)
            serving, stopped = asyncio.create_task(self._serve(context)), asyncio.create_task(stopping.wait())
            try:
                await asyncio.wait([serving, stopped], return_when=asyncio.FIRST_COMPLETED)
                if serving.done():
                    serving.result()
            finally:
                await cancel([serving, stopped])
            log.info("stopping; running pods keep their devices")
            await asyncio.gather(*(self._stop_driver(supervisor) for supervisor in self.supervisors))

    async def _stop_driver(self, supervisor: DriverSupervisor) -> None:
        async with supervisor.leaving():
            await cancel([self._running[supervisor.entry.name][1]])

    async def _serve(self, context: AgentContext) -> None:
        await self._apply_config(context, self._entries)
        self._started = True
        if not self._running:
            log.warning("no driver's 'when' fits node %s, so there is nothing to serve", self._options.node_name)
        elif not context.pods.has_evidence():
            log.warning(
                "cannot see the host's /sys/fs/cgroup or /var/log/containers, so a force-deleted pod may lose its "
                "devices before it has stopped; mount both, as 'devlet manifests' does"
            )
        if self._reloader:
            follow = partial(self._reloader.run, context.folders, partial(self._apply_config, context))
            await keep_running("following the config", follow, 1, self._options.timing.slowest_retry)
        await asyncio.Future()

    async def _apply_config(self, context: AgentContext, entries: Sequence[Entry]) -> None:
        """Start, change and retire drivers to match `entries`. If this raises, nothing has changed."""
        access = context.access
        wanted = {
            entry.name: DriverSupervisor(entry, placement.apis_for(entry, self._options.api), context)
            for entry in await placement.entries_for_node(entries, access)
        }
        if wanted and all(new.apis == (DRA,) for new in wanted.values()) and not access.has_credentials:
            raise ConfigError(f"only DRA is asked for, and {NO_CREDENTIALS}")
        if access.has_credentials and any(DRA in new.apis for new in wanted.values()):
            await access.client()  # credentials that cannot be loaded must fail here, and not be retried as an outage
        current = {supervisor.entry.name: supervisor for supervisor in self.supervisors}
        for name in wanted.keys() & current.keys():
            current[name].check_change(wanted[name])

        for name in current.keys() - wanted.keys():
            current[name].retire()
        for name, new in wanted.items():
            if name not in current:
                self._start_driver(context, new)
            elif not current[name].change_in_place(new):
                log.info("starting %s again, as its config has changed", name)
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
    await run(stopping)
