"""Carries out the rounds of the network soak.

A round deletes the pods of the round before, creates its own, injects one fault, and waits until its pods have run.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence

from dev import harness
from dev.soak.network.plan import AGENT, AWAY, BOTH, CONTAINERD, LASTING, Pod, Round
from dev.soak.network.rig import Rig

# This covers the kubelet's backoff for a container, and the agent's sweep, which comes once a minute.
PATIENCE_SECONDS = 150
_AWAY_SECONDS = 30


def missed_faults(expected: Counter[str], seen: Counter[str]) -> list[str]:
    """The soak proves little unless pods really started and stopped while the agent was away. At least half must."""
    return [
        f"only {seen[what]} of {count} pods were {what} while the agent was away"
        for what, count in expected.items()
        if seen[what] < count / 2
    ]


class Traffic:
    def __init__(self, cluster: harness.Cluster, namespace: harness.Namespace, rig: Rig, agent: harness.Agent) -> None:
        self._cluster = cluster
        self._namespace = namespace
        self._rig = rig
        self._agent = agent
        self._previous: Sequence[Pod] = ()
        self.faults: Counter[str] = Counter()
        self.while_away: Counter[str] = Counter()
        self.expected_while_away: Counter[str] = Counter()

    def has_run(self, pod: Pod) -> bool:
        return [name for name, _ in self._rig.starts()].count(pod.name) > pod.has_init

    def _note(self, text: str) -> None:
        with (self._cluster.logs / "faults.log").open("a") as log:
            print(time.strftime("%FT%T", time.gmtime()), text, file=log)

    def _restart_containerd(self) -> None:
        def answers() -> bool:
            with contextlib.suppress(RuntimeError):
                return bool(self._cluster.node.run("ctr", "version"))
            return False

        self._note("restarting containerd")
        self._cluster.node.restart("containerd")
        harness.wait_for("containerd", answers)

    def _kill_agent(self) -> None:
        assert self._agent.running, f"the agent ended by itself\n{self._agent.describe()}"
        self._note("killing the agent")
        self._agent.kill()

    def _delete_previous(self) -> None:
        for pod in self._previous:
            self._cluster.api.delete("Pod", pod.name, self._namespace.name, force=pod.ending == "forced")

    def _count_while_away(self, what: str, pods: Sequence[Pod], seen: Callable[[Pod], bool]) -> None:
        with contextlib.suppress(TimeoutError):  # `missed_faults` judges how many came that far.
            harness.wait_for(what, lambda: all(map(seen, pods)), timeout=_AWAY_SECONDS)
        self.while_away[what] += sum(map(seen, pods))
        self.expected_while_away[what] += len(pods)

    def _observe_without_agent(self, pods: Sequence[Pod]) -> None:
        def has(reason: str) -> Callable[[Pod], bool]:
            return lambda pod: any(each.startswith(f"{reason}:") for each in self._namespace.events(pod.name))

        self._count_while_away("given a sandbox", [pod for pod in pods if pod.claim == LASTING], has("Created"))
        self._count_while_away("stopped", [pod for pod in self._previous if pod.ending != "finishes"], has("Killing"))
        self.while_away["created"] += len(pods)

    def play(self, round: Round) -> None:
        self._note(f"{round.fault}: {round.pods[0].name} to {round.pods[-1].name}")
        if round.fault in (AWAY, BOTH):
            self._kill_agent()
        self._delete_previous()
        self._namespace.apply(*map(self._rig.pod, round.pods))
        if round.fault in (AWAY, BOTH):
            self._observe_without_agent(round.pods)
        time.sleep(round.delay)
        if round.fault == AGENT:
            self._kill_agent()
        if round.fault in (CONTAINERD, BOTH):
            self._restart_containerd()
        if round.fault != CONTAINERD:
            self._agent.start()
        self.faults[round.fault] += 1
        self._previous = round.pods
        try:
            self._namespace.wait_for("the pods to run", lambda: all(map(self.has_run, round.pods)), PATIENCE_SECONDS)
        except TimeoutError as error:  # The report lists these pods as never run.
            self._note(str(error))
