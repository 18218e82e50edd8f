"""The real agent, run as a task on the test's own event loop.

The agent is devlet's node process, which serves drivers to the kubelet. Running it in the test's process lets a test
inspect it and start it in milliseconds. An error that ends the agent is raised once, from `ready`, `stop` or `kill`.
"""

import asyncio
from collections.abc import Sequence

from devlet.agent.agent import Agent
from devlet.agent.options import Options
from devlet.config.entry import Entry
from devlet.config.source import Source
from devlet.core.timing import Timing
from devlet.sim.waiting import until

# The agent's delays, shortened for tests on the real clock. The interval of its periodic sweep for ended pods keeps
# its real length, because a frequent sweep would hide an event that the agent missed.
SHORT_TIMING = Timing(
    allocate_wait=3,
    prompt=1,
    first_pause=0.2,
    longest_pause=0.8,
    refusal_delay=0.02,
    disk_check=0.05,
    first_retry=0.01,
    slowest_prepare_retry=0.05,
    slowest_retry=0.2,
    registration_wait=0.5,
    kubelet_settle=0.4,
    start_grace=0.5,
    holder_poll=0.05,
    reservation=3,
    config_settle=0.01,
    departure=0.02,
    wipe_window=5,
    wipe_check=0.3,
    report_pause=0.02,
    drain=1,
    evict_after_start=0.3,
    replug_settle=0.05,
    health_resend=0.1,
)


class RunningAgent:
    def __init__(self, entries: Sequence[Entry], options: Options, source: Source | None = None) -> None:
        self.agent = Agent(entries, options, source)
        self.options = options
        self._stopping = asyncio.Event()
        self._task = asyncio.create_task(self.agent.run(self._stopping))
        self._error_raised = False

    @property
    def running(self) -> bool:
        return not self._task.done()

    async def ready(self) -> None:
        """Wait until every driver has discovered, registered and published. Re-raises the agent's error."""
        await asyncio.sleep(0)  # lets the agent's task start, so that it has drivers to report on
        try:
            await until(lambda: not self.running or not self.agent.unready())
        except TimeoutError:
            raise TimeoutError(f"the agent did not become ready: {'; '.join(self.agent.unready())}") from None
        if not self.running:
            await self._wait_for_exit()
            raise RuntimeError("the agent stopped before it was ready")

    async def stop(self) -> None:
        """Stop the agent in order, as SIGTERM does."""
        self._stopping.set()
        await self._wait_for_exit()

    async def kill(self) -> None:
        """Cancel the agent with no orderly stop. Unlike SIGKILL, this still runs `finally` blocks."""
        self._task.cancel()
        await self._wait_for_exit()

    async def _wait_for_exit(self) -> None:
        await asyncio.wait([self._task])
        if not self._error_raised and not self._task.cancelled():
            self._error_raised = True
            self._task.result()
