"""python -m dev.soak.takeover: measure how long the Device Plugin API is unserved when one agent replaces another.

The kubelet rejects any pod that it admits in that gap. The gap is read from the kubelet's own log, and is 0 if the
kubelet never marked the devices unhealthy.
"""

import re
import statistics
import tempfile
from datetime import datetime
from pathlib import Path

from dev import harness
from dev.soak.rig import APIS, FOREVER, Rig, hold

ROUNDS = 20
_DRIVER = "takeover.example.com"
_UNHEALTHY, _LISTED = "Mark all resources Unhealthy", "Processed device updates"


def _events(node: harness.Node) -> list[tuple[str, str]]:
    log = (node.logs / "kubelet.log").read_text(errors="replace")
    return re.findall(rf'^\w\d+ (\S+) .*"({_UNHEALTHY}|{_LISTED})', log, re.MULTILINE)


def gaps(node: harness.Node) -> list[float]:
    """In milliseconds, from each time that the kubelet marked all devices unhealthy until it had a list again."""
    found, lost = [], None
    for time, what in _events(node):
        at = datetime.strptime(time, "%H:%M:%S.%f")
        if what == _UNHEALTHY:
            lost = lost or at
        elif lost:
            found.append((at - lost).total_seconds() % 86400 * 1000)  # the day may have changed
            lost = None
    return found


def _hand_over(rig: Rig, agent: harness.Agent, ending: str) -> tuple[harness.Agent, float]:
    node = rig.cluster.node
    successor, earlier = rig.start_agent(), len(gaps(node))
    getattr(agent, ending)()
    harness.wait_for("the takeover", lambda: f"registered {rig.resource}" in successor.log, explain=successor.describe)
    successor.wait_ready()
    harness.wait_for("the kubelet to have the list", lambda: _events(node)[-1][1] == _LISTED)
    return successor, sum(gaps(node)[earlier:])


def main() -> None:
    with tempfile.TemporaryDirectory() as logs, harness.start_cluster(Path(logs), KUBELET_V="2") as cluster:
        rig, namespace = Rig(cluster, _DRIVER, 8), harness.Namespace(cluster, "takeover")
        namespace.apply(harness.device_class(_DRIVER), rig.template())
        agent = rig.start_agent()
        for api in APIS:
            rig.run(namespace, rig.pod(api, api, hold(FOREVER)))
        for ending, signal in [("terminate", "SIGTERM"), ("kill", "SIGKILL")]:
            times = []
            for _ in range(ROUNDS):
                agent, gap = _hand_over(rig, agent, ending)
                times.append(gap)
            print(f"{signal}: median {statistics.median(times):.0f} ms, longest {max(times):.0f} ms, of {ROUNDS}")


if __name__ == "__main__":
    main()
