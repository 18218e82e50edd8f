"""Measures devlet on a real node, and prints the tables of docs/performance.md."""

import argparse
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dev import harness
from dev.bench import commands, deviceplugin, domains, dra, footprint, growth, profile, report
from dev.bench.rig import PROGRAMS, Rig

Measure = Callable[[Rig], Iterator[report.Row | str]]
# In the order of the output.
MEASURES: dict[str, Measure] = {
    "plug": deviceplugin.plug,
    "kubelet": deviceplugin.kubelet,
    "prepare": dra.prepare,
    "burst": dra.burst,
    "start": deviceplugin.start,
    "idle": footprint.idle,
    "wipe": dra.wipe,
    "pods": dra.pods,
    "imports": profile.imports,
    "profile": profile.cpu,
    "tables": commands.tables,
    "domains": domains.measure,
    "cycles": growth.cycles,
    "claims": growth.claims,
    "devices": growth.devices,
    "resources": growth.resources,
}
# These would give work to the plugins that `idle` watches: they start pods, write CDI files or restart the kubelet. The
# others run during its long wait, and those that leave the node busy come last.
_BEFORE_IDLE = ("prepare", "pods", "burst", "kubelet")


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m dev.bench", description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"of {', '.join(MEASURES)}; default: all")
    programs = " and ".join(PROGRAMS.values())
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help=f"compare with {programs} in this folder")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rounds")
    parser.add_argument("--logs", type=Path, help="keep the logs in this folder")
    arguments = parser.parse_args(argv)
    for name in set(arguments.measures) - MEASURES.keys():
        parser.error(f"there is no measure {name!r}; choose from {', '.join(MEASURES)}")
    if not 0 < arguments.scale < math.inf:
        parser.error("--scale must be a number above 0")
    for program in PROGRAMS.values():
        if arguments.peers and not os.access(arguments.peers / program, os.X_OK):
            parser.error(f"--peers: {arguments.peers} has no program {program}; see docs/performance.md to build it")
    return arguments


def run(rig: Rig, names: Sequence[str]) -> int:
    """Returns 1 if a measure raised. The others still run, and a missed target does not count as a failure."""
    heading = f"{report.hardware(rig.cluster)} Load at the start: {os.getloadavg()[0]:.1f}."
    if rig.scale != 1:
        heading += f" Scale: {rig.scale:g}."
    results: dict[str, list[report.Row | str]] = {}
    failed = []

    def take(name: str, measure: Measure) -> None:
        if name not in names or name in results:
            return
        began, results[name] = time.monotonic(), []
        try:
            results[name] += measure(rig)
        except Exception as error:
            failed.append(name)
            print(f"{name} failed: {type(error).__name__}: {error}", file=sys.stderr)
        print(f"{name}: {time.monotonic() - began:.0f} s", file=sys.stderr)

    def take_the_rest() -> None:
        for name, measure in MEASURES.items():
            take(name, measure)

    for name in _BEFORE_IDLE:
        take(name, MEASURES[name])
    take("idle", lambda rig: footprint.idle(rig, take_the_rest))
    take_the_rest()
    found = [each for name in MEASURES for each in results.get(name, ())]
    rows, tables = [each for each in found if not isinstance(each, str)], [t for t in found if isinstance(t, str)]
    print(heading, *([report.results(rows)] if rows else []), *tables, sep="\n\n")
    return int(bool(failed))


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _arguments(argv)
    settings = {"KUBELET_V": "2", "KUBELET_CONFIG": "nodeStatusUpdateFrequency: 2s"}
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            harness.start_cluster((arguments.logs or Path(folder)).resolve(), **settings) as cluster,
        ):
            if cluster.minor < 34:
                raise harness.Unavailable("the benchmark needs Kubernetes 1.34 or later; unset K8S and SETUP")
            rig = Rig(cluster, arguments.peers and arguments.peers.resolve(), arguments.scale)
            return run(rig, arguments.measures or list(MEASURES))
    except harness.Unavailable as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    raise SystemExit(main())
