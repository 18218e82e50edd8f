"""The node agent: several drivers in one process."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Sequence

from devlet.agent import placement
from devlet.agent.options import Options
from devlet.agent.owner import Surroundings
from devlet.agent.runner import Runner
from devlet.config.entry import Entry
from devlet.kube.access import NO_CREDENTIALS, Access
from devlet.kubelet.pods import Pods
from devlet.model.allocation import DRA
from devlet.model.errors import ConfigError
from devlet.system.folders import folder_events
from devlet.system.root import HostRoot
from devlet.system.tasks import cancel

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, entries: Sequence[Entry], options: Options) -> None:
        self._entries = entries
        self._options = options
        self.runners: list[Runner] | None = None

    def unready(self) -> list[str]:
        """What is missing before every driver has discovered, registered and published."""
        if self.runners is None:
            return ["the agent is starting"]
        return [problem for runner in self.runners for problem in runner.unready()]

    async def run(self, stopping: asyncio.Event) -> None:
        """Serve until `stopping` is set. Stopping releases nothing: running pods keep their devices."""
        options, root = self._options, HostRoot(self._options.host_root.resolve())
        async with contextlib.AsyncExitStack() as stack:
            access = Access(options.kubeconfig, options.node_name)
            stack.push_async_callback(access.close)
            pods = stack.enter_context(contextlib.closing(Pods(root, options.kubelet_dir)))
            folders = await stack.enter_async_context(folder_events())
            if options.listen:
                from devlet.agent.probes import serve_probes

                await stack.enter_async_context(serve_probes(options.listen, self))
            serving = asyncio.create_task(self._serve(Surroundings(options, root, access, folders, pods)))
            stopped = asyncio.create_task(stopping.wait())
            stack.push_async_callback(cancel, [serving, stopped])
            await asyncio.wait([serving, stopped], return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
            log.info("stopping; running pods keep their devices")
            await asyncio.gather(*(runner.drain() for runner in self.runners or ()))

    async def _serve(self, around: Surroundings) -> None:
        access, options = around.access, self._options
        labels = await placement.node_labels(access) if placement.needs_labels(self._entries, access) else {}
        entries = placement.choose(self._entries, options.node_name, labels)
        apis = [placement.apis_for(entry, options.api) for entry in entries]
        if entries and all(served == (DRA,) for served in apis) and not access.has_credentials:
            raise ConfigError(f"only DRA is asked for, and {NO_CREDENTIALS}")
        if access.has_credentials and any(DRA in served for served in apis):
            await access.client()  # credentials that cannot be loaded are a config error, and not an outage
        if not entries:
            log.warning("no driver's 'when' fits node %s, so there is nothing to serve", options.node_name)
        elif not around.pods.folder.is_dir() or (around.pods.socket.exists() and not around.pods.sees_processes()):
            log.warning(
                "cannot see the host's /proc or %s/pods, so the end of some pods is noticed late; mount both",
                options.kubelet_dir,
            )
        self.runners = [Runner(entry, served, around) for entry, served in zip(entries, apis, strict=True)]
        async with asyncio.TaskGroup() as group:
            for runner in self.runners:
                group.create_task(runner.run())
            await asyncio.Future()


async def run_until_signalled(agent: Agent) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    await agent.run(stopping)
