"""Kills one program at a time and starts it again, while the pods go on."""

import contextlib
import http.client
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor

import harness

# How a call fails while the API server is away or starting.
OUTAGE = (OSError, http.client.HTTPException, harness.ApiError)
_RECOVERY_SECONDS = 120


class Faults:
    def __init__(self, cluster: harness.Cluster, agent: harness.Agent) -> None:
        self._cluster = cluster
        self._agent = agent
        self._thread = ThreadPoolExecutor(1, "faults")
        self._last: Future[None] | None = None
        self.done: Counter[str] = Counter()

    def close(self) -> None:
        self._thread.shutdown()

    def busy(self) -> bool:
        """Raises if the last program did not come back."""
        if self._last and self._last.done():
            self._last.result()
        return self._last is not None and not self._last.done()

    def begin(self, program: str, delay: float) -> None:
        self._last = self._thread.submit(self._restart, program, delay)

    def _restart(self, program: str, delay: float) -> None:
        time.sleep(delay)
        assert self._agent.running, f"the agent ended by itself\n{self._agent.describe()}"
        with (self._cluster.logs / "faults.log").open("a") as log:
            print(
                time.strftime("%FT%T", time.gmtime()),
                f"{time.clock_gettime(time.CLOCK_BOOTTIME):.2f}",
                program,
                file=log,
            )
        if program == "agent":
            self._agent.kill()
            self._agent.start(wait=False)
        else:
            self._cluster.node.restart(program)
        self.done[program] += 1
        harness.wait_for(
            f"recovery from {program}", self._is_up, timeout=_RECOVERY_SECONDS, explain=self._agent.describe
        )

    def _is_up(self) -> bool:
        with contextlib.suppress(*OUTAGE, RuntimeError):
            self._cluster.api.request("GET", "/readyz")
            return self._agent.readiness()[0] and bool(self._cluster.node.run("ctr", "version"))
        return False
