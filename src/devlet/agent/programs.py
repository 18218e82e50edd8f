"""Runs a driver's other programs, such as a cluster-wide controller, for `devlet run --program NAME`.

A driver lists such functions in its `programs`. They run in their own pods with the same config as the agent, and never
talk to a kubelet. If one fails, the process ends, and Kubernetes restarts it.
"""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from devlet.agent.host import NodeHost
from devlet.agent.monitoring.probes import serve_program_probes
from devlet.agent.options import Options, data_dir
from devlet.agent.per_driver.instance import make_driver
from devlet.config.entry import Entry
from devlet.core.hooks import Hooks
from devlet.kube.access import Access
from devlet.model.errors import ConfigError, Failure, explain
from devlet.model.schema import suggestion
from devlet.platform.root import HostRoot
from devlet.platform.tasks import cancel, unexpected
from devlet.platform.telemetry import about

log = logging.getLogger(__name__)


class Programs:
    """Runs the named program once for each driver that has it.

    An entry's `when` selects nodes for the agent, and means nothing here. Of entries with one name, the first is used.
    """

    def __init__(self, name: str, entries: Sequence[Entry], options: Options) -> None:
        self._name = name
        self._options = options
        self._entries = {entry.name: entry for entry in reversed(entries) if name in entry.driver.programs}
        if not self._entries:
            known = [program for entry in entries for program in entry.driver.programs]
            fix = suggestion(name, known) if known else "leave out --program"
            raise ConfigError(f"no driver has the program {name!r:.80}; {fix}")

    async def _run_one(self, entry: Entry, access: Access) -> None:
        options = self._options
        directory = data_dir(options.kubelet_dir, entry.name)
        with about(driver=entry.name):
            try:
                driver = make_driver(entry, NodeHost(options.node_name, HostRoot(options.host_root), directory), access)
                await Hooks().call(entry.driver.programs[self._name], driver)
            except Exception as error:
                log.error("%s failed: %s", self._name, explain(error), exc_info=unexpected(error))
                raise Failure(f"the program {self._name} of {entry.name} failed: {explain(error)}") from None

    async def run(self, stopping: asyncio.Event) -> None:
        """Run until `stopping` is set, every program has returned, or one of them fails."""
        options = self._options
        async with (
            serve_program_probes(options),
            contextlib.aclosing(Access(options.kubeconfig, options.node_name)) as access,
        ):
            tasks = [asyncio.create_task(self._run_one(entry, access)) for entry in self._entries.values()]
            ended = asyncio.create_task(asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION))
            stopped = asyncio.create_task(stopping.wait())
            try:
                await asyncio.wait([ended, stopped], return_when=asyncio.FIRST_COMPLETED)
                for task in filter(asyncio.Task.done, tasks):
                    task.result()
            finally:
                await cancel([*tasks, ended, stopped])
