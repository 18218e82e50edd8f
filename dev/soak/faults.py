"""Kills one program at a time and starts it again, or makes one trouble, in a thread, while the pods go on.

A fault is over when the program answers and the agent is ready. The next one never begins before that, so the outages
and troubles that are recorded here do not overlap.
"""

import contextlib
import http.client
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from dev import harness
from dev.soak.observations import Outage, Trouble, now
from dev.soak.rig import Rig
from dev.soak.troubles import time_plain_pod, trouble

# How a call fails while the API server is away or starting.
API_ERRORS = (OSError, http.client.HTTPException, harness.ApiError)
_RECOVERY_SECONDS = 120
_PLAIN_PAUSE_SECONDS = 1
# These are restarted with the API server, as they would be on losing their lease. If they ran through one outage after
# another, their watches would back off until nothing was scheduled for minutes.
_CONTROLLERS = ("kube-scheduler", "kube-controller-manager")


class Faults:
    def __init__(self, rig: Rig, agent: harness.Agent, trouble_seconds: float) -> None:
        self._rig = rig
        self._cluster = rig.cluster
        self._trouble_seconds = trouble_seconds
        self._plain = harness.Namespace(rig.cluster, "plain")
        self._plain_names = (f"plain-{number}" for number in itertools.count())
        self._agent = agent
        self._thread = ThreadPoolExecutor(1, "faults")
        self._last: Future[None] | None = None
        self.done: Counter[str] = Counter()
        self.outages: list[Outage] = []
        self.troubles: list[Trouble] = []
        self.troubles_begun = 0
        self.program: str | None = None
        """The program that the latest fault killed."""
        self.began = math.inf
        """When the latest fault was asked for. Infinite if that was a trouble."""

    def close(self) -> None:
        self._thread.shutdown()

    def busy(self) -> bool:
        """Whether a fault is under way. Raises if the last program that was killed did not come back."""
        if self._last and self._last.done():
            self._last.result()
        return self._last is not None and not self._last.done()

    def begin(self, program: str, delay: float) -> None:
        self.program, self.began = program, now()
        self._last = self._thread.submit(self._restart, program, delay)

    def begin_trouble(self, kind: str) -> None:
        self.program, self.began = None, math.inf
        self._last = self._thread.submit(self._make_trouble, kind)

    def _make_trouble(self, kind: str) -> None:
        def time_one() -> float:
            return time_plain_pod(self._rig, self._plain, next(self._plain_names))

        if self.outages:
            time_one()  # The kubelet may still be recovering, which must not count against the trouble.
        began, starts = now(), []
        with ThreadPoolExecutor(1, "plain pods") as plain_pods, trouble(self._rig, kind):
            self.troubles_begun += 1
            # The trouble must end on time even if a pod is waiting for just that.
            while (left := began + self._trouble_seconds - now()) > 0:
                starts.append(plain_pods.submit(time_one))
                wait(starts[-1:], timeout=left)
                time.sleep(_PLAIN_PAUSE_SECONDS)
        self._wait(kind, lambda: self._agent.readiness()[0])
        self.troubles.append(Trouble(kind, began, now(), [start.result() for start in starts]))

    def _restart(self, program: str, delay: float) -> None:
        time.sleep(delay)
        assert self._agent.running, f"the agent ended by itself\n{self._agent.describe()}"
        killed = now()
        with (self._cluster.logs / "faults.log").open("a") as log:
            # The agent's log uses the first of these clocks, and the journal the second.
            print(time.strftime("%FT%T", time.gmtime()), killed, program, file=log)
        node = self._cluster.node
        if program == "agent":
            self._agent.kill()
            self._agent.start(wait=False)
        elif program == "kube-apiserver":
            for each in (program, *_CONTROLLERS):
                node.stop(each)
            node.start(program)
            self._wait(program, lambda: self._cluster.api.request("GET", "/readyz"))
            for each in _CONTROLLERS:
                node.start(each)
        else:
            node.restart(program)
        self.done[program] += 1
        self._wait(program, lambda: self._agent.readiness()[0] and node.run("ctr", "version"))
        self.outages.append(Outage(program, killed, now()))

    def _wait(self, program: str, probe: Callable[[], object]) -> None:
        def is_up() -> bool:
            with contextlib.suppress(*API_ERRORS, RuntimeError):
                return bool(probe())
            return False

        harness.wait_for(f"recovery from {program}", is_up, timeout=_RECOVERY_SECONDS, explain=self._agent.describe)
