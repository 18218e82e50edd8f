"""python -m dev.soak.takeover: measure how long the Device Plugin API is unserved when one agent replaces another.

The kubelet rejects any pod that it admits in that gap. The gap is read from the kubelet's own log.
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


def _gaps(node: harness.Node) -> list[float]:
    """In milliseconds, from each time that the kubelet lost the plugin's stream until it had a list again."""
    gaps, lost = [], None
    pattern = r'^\w\d+ (\S+) .*"(ListAndWatch ended|Processed device updates)'
    for time, what in re.findall(pattern, (node.logs / "kubelet.log").read_text(errors="replace"), re.MULTILINE):
        at = datetime.strptime(time, "%H:%M:%S.%f")
        if what == "ListAndWatch ended":
            lost = lost or at
        elif lost:
            gaps.append((at - lost).total_seconds() % 86400 * 1000)  # the day may have changed
            lost = None
    return gaps


def _hand_over(rig: Rig, agent: harness.Agent, ending: str) -> tuple[harness.Agent, float]:
    node = rig.cluster.node
    successor, earlier = rig.start_agent(), len(_gaps(node))
    getattr(agent, ending)()
    return successor, harness.wait_for("the takeover", lambda: _gaps(node)[earlier:], explain=successor.describe)[0]


def main() -> None:
    with tempfile.TemporaryDirectory() as logs, harness.start_cluster(Path(logs), KUBELET_V="2") as cluster:
        rig, namespace = Rig(cluster, _DRIVER, 8), harness.Namespace(cluster, "takeover")
        namespace.apply(harness.device_class(_DRIVER), rig.template())
        agent = rig.start_agent()
        for api in APIS:
            rig.run(namespace, rig.pod(api, api, hold(FOREVER)))
        for ending, signal in [("terminate", "SIGTERM"), ("kill", "SIGKILL")]:
            gaps = []
            for _ in range(ROUNDS):
                agent, gap = _hand_over(rig, agent, ending)
                gaps.append(gap)
            print(f"{signal}: median {statistics.median(gaps):.0f} ms, longest {max(gaps):.0f} ms, of {ROUNDS}")


if __name__ == "__main__":
    main()
