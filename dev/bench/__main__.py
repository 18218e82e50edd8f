"""Measures devlet on a real node, and prints the tables of docs/performance.md."""

import argparse
import math
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dev import harness
from dev.bench import commands, deviceplugin, domains, dra, footprint, gpus, growth, report
from dev.bench.rig import Rig

# The measures that leave the node busy come last, so that they do not slow the others.
MEASURES: dict[str, Callable[[Rig], Iterator[report.Row | str]]] = {
    "domains": domains.measure,
    "plug": deviceplugin.plug,
    "start": deviceplugin.start,
    "idle": footprint.idle,
    "gpus": gpus.measure,
    "wipe": dra.wipe,
    "prepare": dra.prepare,
    "burst": dra.burst,
    "pods": dra.pods,
    "kubelet": deviceplugin.kubelet,
    "tables": commands.tables,
    "cycles": growth.cycles,
    "claims": growth.claims,
    "devices": growth.devices,
    "resources": growth.resources,
}


def _peer(text: str) -> tuple[str, list[str]]:
    name, _, command = text.partition("=")
    if not name or not shlex.split(command):
        raise argparse.ArgumentTypeError("give its name, then =, then its command")
    return name, shlex.split(command)


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m dev.bench", description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"of {', '.join(MEASURES)}; default: all")
    for flag, form, meaning in [
        ("--dp-peer", "RESOURCE=COMMAND", f"a device plugin that offers each of {deviceplugin.FOLDER}/*"),
        ("--dra-peer", "DRIVER=COMMAND", f"a DRA plugin that publishes {dra.DEVICES} devices"),
    ]:
        parser.add_argument(flag, type=_peer, action="append", default=[], metavar=form, help=f"compare {meaning}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rounds")
    parser.add_argument("--logs", type=Path, help="keep the logs in this folder")
    arguments = parser.parse_args(argv)
    for name in set(arguments.measures) - MEASURES.keys():
        parser.error(f"there is no measure {name!r}; choose from {', '.join(MEASURES)}")
    if not 0 < arguments.scale < math.inf:
        parser.error("--scale must be a number above 0")
    return arguments


def run(rig: Rig, names: Sequence[str]) -> int:
    """Returns 1 if a measure raised. The others still run, and a missed target does not count as a failure."""
    heading, failed = f"{report.hardware(rig.cluster)} Load at the start: {os.getloadavg()[0]:.1f}.", False
    found: list[report.Row | str] = []
    for name in names:
        began = time.monotonic()
        try:
            found += MEASURES[name](rig)
        except Exception as error:
            failed = True
            print(f"{name} failed: {type(error).__name__}: {error}", file=sys.stderr)
        print(f"{name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
    rows, tables = [each for each in found if not isinstance(each, str)], [t for t in found if isinstance(t, str)]
    print(heading, *([report.results(rows)] if rows else []), *tables, sep="\n\n")
    return int(failed)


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
            rig = Rig(cluster, arguments.dp_peer, arguments.dra_peer, arguments.scale)
            return run(rig, arguments.measures or list(MEASURES))
    except harness.Unavailable as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    raise SystemExit(main())
