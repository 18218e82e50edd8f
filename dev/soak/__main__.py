"""python -m dev.soak: run the soak on a new cluster, print its figures, and exit with 1 if a check found anything.

The journal and the raw observations are kept with the logs, also when the run ends with an exception.
"""

import argparse
import contextlib
import math
import shutil
import sys
import time
from collections import Counter

from dev import harness
from dev.soak import audit, entry_types, journal, judge
from dev.soak.faults import Faults
from dev.soak.observations import TROUBLES, Observations
from dev.soak.plan import plan
from dev.soak.rig import APIS, Rig
from dev.soak.running import counted, new_parser, on_a_cluster, report
from dev.soak.sampling import sampling
from dev.soak.traffic import Traffic
from dev.soak.troubles import mount_small_disk

DRIVER = "soak.example.com"
DEVICES = 8
# A trouble stalls the pods for half a minute, so a long run would otherwise spend most of its time in them.
_MOST_TROUBLE_ROUNDS = 5


def _options() -> argparse.Namespace:
    parser = new_parser("dev.soak", pods=500)
    parser.add_argument("--faults", type=int, default=100, help="how many faults, at most one for two pods")
    parser.add_argument("--troubles", type=int, help="how many troubles; if None, 3 for each 100 pods, up to 15")
    parser.add_argument("--trouble-seconds", type=float, help="how long each lasts; if None, 6 to 30, by --pods")
    parser.add_argument("--api", choices=[*APIS, "both"], default="both", help="how the pods ask for devices")
    parser.add_argument("--entries", type=int, choices=[1, 2], default=2, help="how many entries offer the devices")
    parser.add_argument("--also", nargs="+", choices=entry_types.ADDERS, default=[], help="further entries, by type")
    parser.add_argument("--at-once", type=int, default=6, help="how many pods are under way together")
    parser.add_argument("--spare-agent", action="store_true", help="never kill the agent, to look for a leak sooner")
    options = parser.parse_args()
    if options.pods < 1 or options.at_once < 1 or not 0 <= options.faults <= options.pods / 2:
        parser.error("--pods and --at-once must be positive, and --faults from 0 to half of --pods")
    if options.troubles is None:
        rounds = min(math.ceil(options.pods / 100), _MOST_TROUBLE_ROUNDS)
        options.troubles = min(len(TROUBLES) * rounds, options.pods // 2)
    if options.trouble_seconds is None:
        options.trouble_seconds = min(max(options.pods / 4, 6), 30)
    if not (0 <= options.troubles <= options.pods / 2 and 0 < options.trouble_seconds <= 60):
        parser.error("--troubles must be from 0 to half of --pods, and --trouble-seconds positive and at most 60")
    return options


def _soak(options: argparse.Namespace, cluster: harness.Cluster) -> bool:
    apis = APIS if options.api == "both" else (options.api,)
    mount_small_disk(cluster.node, "/var/lib/kubelet/plugins", DRIVER)
    rig, namespace = Rig(cluster, DRIVER, DEVICES, entries=options.entries), harness.Namespace(cluster, "soak")
    for kind in dict.fromkeys(options.also):
        entry_types.ADDERS[kind](rig)
    files_before = audit.plugin_files(rig)
    for entry, driver in enumerate(rig.drivers):
        namespace.apply(harness.device_class(driver), rig.template(1, entry), rig.template(2, entry))
    agent = rig.start_agent(wait=False)
    audit.prove_detector(rig, namespace)
    print("the detector saw a lock that was shared on purpose, from a pod and from a hook", flush=True)
    agent.wait_ready()
    for driver in rig.drivers:
        cluster.wait_allocatable(f"{driver}/lock", DEVICES)

    began, faults = time.monotonic(), Faults(rig, agent, options.trouble_seconds)
    traffic = Traffic(rig, namespace, faults, options.at_once)
    run = Observations(
        devices=DEVICES,
        at_once=options.at_once,
        pods=traffic.histories,
        outages=faults.outages,
        troubles=faults.troubles,
        pools=[list(pool.ids) for pool in rig.pools],
    )

    def save() -> None:
        shutil.copy(rig.shared / "journal", cluster.logs)
        run.save(cluster.logs)

    sizes = options.pods, options.faults, apis, len(rig.drivers), options.troubles
    try:
        with contextlib.closing(faults), sampling(agent, run, save):
            traffic.run(plan(options.seed, *sizes, spare_agent=options.spare_agent))
        seconds = time.monotonic() - began
        missing = audit.out_of_service(rig, namespace, apis)
    finally:
        save()
    lines, status = journal.without_decoy(rig.journal()), agent.terminate()

    devices = {id for pool in run.pools for id in pool}
    print(f"\nseed {options.seed}: {options.pods} pods on {len(devices)} devices in {seconds:.0f} s")
    print(f"faults: {counted(faults.done)}")
    print(f"prepares: {sum(line.what == 'prepare' for line in lines)}")
    print(f"pods run, by entry: {counted(Counter(rig.drivers[pod.entry] for pod in run.pods if pod.started))}")
    print(*judge.figures(run, lines), sep="\n")
    return report(
        {
            **judge.findings(run, lines),
            "deleted pods that did not end": traffic.stuck,
            "devices not back in service": missing,
            # An agent that stops removes its own sockets, so they do not count.
            "leftover files": sorted(audit.plugin_files(rig) - files_before),
            "failed exits of the agent": [f"status {status} after SIGTERM"] if status else [],
        }
    )


if __name__ == "__main__":
    sys.exit(on_a_cluster(_options(), _soak))
