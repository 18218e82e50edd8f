"""python -m dev.soak.network: run the network soak, print its figures, and exit with 1 if a check found anything."""

import argparse
import contextlib
import shutil
import sys
import time
from collections import Counter

from dev import harness
from dev.soak.network.plan import LASTING, PASSING, TEMPLATE, Pod, plan
from dev.soak.network.rig import DRIVER, Rig
from dev.soak.network.traffic import PATIENCE_SECONDS, Traffic, missed_faults
from dev.soak.running import counted, new_parser, on_a_cluster, report

# This pod runs throughout, so that its claim stays prepared.
_LONG_LIVED = Pod("long-lived", LASTING, "deleted", has_init=False)
# This pod has no claim, so it must be seen to lack the interface.
_DECOY = Pod("decoy", "", "finishes", has_init=False)


def _options() -> argparse.Namespace:
    parser = new_parser("dev.soak.network", pods=100)
    options = parser.parse_args()
    if options.pods < 1:
        parser.error("--pods must be positive")
    return options


def _prove_detectors(rig: Rig, namespace: harness.Namespace) -> None:
    """To find nothing wrong at the end means something only if the checks can see what they look for."""
    namespace.apply(rig.pod(_LONG_LIVED), rig.pod(_DECOY))
    namespace.wait_for("the first two pods", lambda: len(rig.starts()) == 2)
    assert dict(rig.starts()) == {_LONG_LIVED.name: True, _DECOY.name: False}, rig.journal.read_text()
    unseen = [kind for kind, found in rig.traces().items() if not found and kind != "other files"]
    assert not unseen, f"a running pod shows no {', '.join(unseen)}"
    print("the checks saw a pod without the interface, and each trace of a pod with it", flush=True)


def _soak(options: argparse.Namespace, cluster: harness.Cluster) -> bool:
    rig, namespace = Rig(cluster), harness.Namespace(cluster, "soak")
    claims = [harness.claim_template(TEMPLATE, DRIVER), harness.claim(LASTING, DRIVER), harness.claim(PASSING, DRIVER)]
    namespace.apply(harness.device_class(DRIVER), *claims)
    agent = cluster.start_agent("--config", rig.config)
    _prove_detectors(rig, namespace)

    rounds, traffic, began = plan(options.seed, options.pods), Traffic(cluster, namespace, rig, agent), time.monotonic()
    for number, round in enumerate(rounds, 1):
        traffic.play(round)
        print(f"round {number} of {len(rounds)}, {round.fault}: {time.monotonic() - began:.0f} s", flush=True)
    for name in namespace.pods():
        cluster.api.delete("Pod", name, namespace.name)
    with contextlib.suppress(TimeoutError):  # The report names what is left.
        harness.wait_for(
            "the end", lambda: not namespace.pods() and not any(rig.traces().values()), timeout=PATIENCE_SECONDS
        )
    status = agent.terminate()
    shutil.copy(rig.journal, cluster.logs)

    pods = [pod for round in rounds for pod in round.pods]
    starts = [(name, found) for name, found in rig.starts() if name != _DECOY.name]
    findings = {
        "containers that began without their interface": [name for name, found in starts if not found],
        "pods that never ran": [pod.name for pod in pods if not traffic.has_run(pod)],
        "pods that never ended": namespace.pods(),
        **{f"{kind} left": found for kind, found in rig.traces().items()},
        "faults that missed their pods": missed_faults(traffic.expected_while_away, traffic.while_away),
        "failed exits of the agent": [f"status {status} after SIGTERM"] if status else [],
    }
    print(f"\nseed {options.seed}, containerd {cluster.containerd}, {time.monotonic() - began:.0f} s")
    print(f"pods, by claim: {counted(Counter(pod.claim for pod in pods))}")
    print(f"faults: {counted(traffic.faults)}")
    print("pods while the agent was away:", ", ".join(f"{n} {what}" for what, n in sorted(traffic.while_away.items())))
    print(f"containers started: {len(starts)}")
    return report(findings)


if __name__ == "__main__":
    sys.exit(on_a_cluster(_options(), _soak))
