"""python -m dev.soak: run the plan, print the counts, and exit with 1 if a guarantee was broken."""

import argparse
import contextlib
import secrets
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

from dev import harness
from dev.soak import audit, journal
from dev.soak.faults import Faults
from dev.soak.plan import plan
from dev.soak.rig import APIS, Rig
from dev.soak.running import counted, on_a_cluster
from dev.soak.traffic import Traffic, generalised

DRIVER = "soak.example.com"
DEVICES = 8


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m dev.soak", formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="decides the pods and faults")
    parser.add_argument("--pods", type=int, default=500, help="how many pods to make")
    parser.add_argument("--faults", type=int, default=100, help="how many faults, at most one for two pods")
    parser.add_argument("--api", choices=[*APIS, "both"], default="both", help="how the pods ask for devices")
    parser.add_argument("--entries", type=int, choices=[1, 2], default=2, help="how many entries offer the devices")
    parser.add_argument("--at-once", type=int, default=6, help="how many pods are under way together")
    parser.add_argument(
        "--least-run", type=int, metavar="PERCENT", help="90, or 100 with no faults, one API and one entry"
    )
    parser.add_argument("--logs", type=Path, help="where to keep the logs; otherwise they are kept only on failure")
    options = parser.parse_args()
    if options.pods < 1 or options.at_once < 1 or not 0 <= options.faults <= options.pods / 2:
        parser.error("--pods and --at-once must be positive, and --faults from 0 to half of --pods")
    if options.least_run is None:
        options.least_run = 90 if options.faults or options.api == "both" or options.entries > 1 else 100
    return options


def _soak(options: argparse.Namespace, cluster: harness.Cluster) -> bool:
    apis = APIS if options.api == "both" else (options.api,)
    rig, namespace = Rig(cluster, DRIVER, DEVICES, entries=options.entries), harness.Namespace(cluster, "soak")
    files_before = audit.plugin_files(rig)
    for entry, driver in enumerate(rig.drivers):
        namespace.apply(harness.device_class(driver), rig.template(1, entry), rig.template(2, entry))
    agent = rig.start_agent(wait=False)
    audit.prove_detector(rig, namespace)
    print("the detector saw a lock that was shared on purpose, from a pod and from a hook", flush=True)
    agent.wait_ready()
    cluster.wait_allocatable(rig.resource, DEVICES)

    began = time.monotonic()
    try:
        with contextlib.closing(Faults(cluster, agent)) as faults:
            traffic = Traffic(rig, namespace, faults, options.at_once)
            traffic.run(plan(options.seed, options.pods, options.faults, apis, options.entries))
        seconds = time.monotonic() - began
        serving = audit.in_service(rig, namespace, apis)
    finally:
        shutil.copy(rig.shared / "journal", cluster.logs)
    lines = audit.lines(rig)
    broken = {
        "devices held twice": journal.held_twice(lines),
        "prepares without a release": journal.unreleased(lines),
        "leftover files": audit.leftovers(rig, agent, files_before),
    }

    print(f"\nseed {options.seed}: {options.pods} pods on {DEVICES} devices in {seconds:.0f} s")
    print(f"faults: {counted(faults.done)}")
    print(f"prepares: {sum(line.what == 'prepare' for line in lines)}")
    for title, found in broken.items():
        print(f"{title}: {len(found)}", *found[:20], sep="\n  ")
    print(f"devices back in service: {len(serving)} of {DEVICES}")
    share = 100 * len(traffic.ran) / options.pods
    print(f"pods run: {counted(Counter(s.api for s in traffic.ran))}, {share:.1f}%; {options.least_run}% must")
    print(f"pods run, by entry: {counted(Counter(rig.drivers[step.entry] for step in traffic.ran))}")
    for reason, count in Counter(map(generalised, traffic.not_run.values())).most_common():
        print(f"{count:5} not run: {reason}")
    (cluster.logs / "not-run.log").write_text("".join(f"{pod} {why}\n" for pod, why in traffic.not_run.items()))
    return not any(broken.values()) and len(serving) == DEVICES and share >= options.least_run


if __name__ == "__main__":
    sys.exit(on_a_cluster(_options(), _soak))
