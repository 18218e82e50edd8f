"""Formats the benchmark's figures as Markdown tables."""

import math
import os
import platform
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dev import harness
from dev.bench.rig import DEVLET, DP_PEER, DRA_PEER

TOGETHER = "both peers together"

Samples = Mapping[str, Sequence[float]]
"""The measured values, by the label of the plugin."""


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _ratio(value: float) -> str:
    return f"1/{1 / value:,.0f}" if 0 < value < 0.1 else number(value)


def p99(samples: Sequence[float]) -> float:
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


@dataclass(frozen=True)
class Row:
    measure: str
    unit: str
    samples: Samples
    limit: float | None = None
    """The target for devlet's median."""
    basis: str = ""
    of_peer: float | None = None
    """In place of `limit`, the target as a multiple of the peer's median."""

    def _peer(self) -> float | None:
        """The median to compare with: the peers' sum if the row has one, or else that of the better peer."""
        labels = [TOGETHER] if TOGETHER in self.samples else self.samples.keys() & {DP_PEER, DRA_PEER}
        return min((statistics.median(self.samples[label]) for label in labels), default=None)

    def cells(self) -> list[str]:
        def shown(value: float) -> str:
            return f"{number(value)} {self.unit}"

        own = self.samples[DEVLET]
        median = statistics.median(own)
        others = (
            f"{label}: {shown(statistics.median(each))}" + (f" (p99 {number(p99(each))})" if len(each) > 1 else "")
            for label, each in self.samples.items()
            if label != DEVLET
        )
        figures = [self.measure, shown(median), shown(p99(own)) if len(own) > 1 else "", str(len(own))]
        peer, limit = self._peer(), self.limit
        figures += ["; ".join(others), _ratio(median / peer) if peer else ""]
        if self.of_peer is not None:
            if peer is None:
                return [*figures, self.basis, "no peer"]
            limit = self.of_peer * peer
        if limit is None:
            return [*figures, "", ""]
        target = f"{self.basis} = {shown(limit)}" if self.basis else f"{limit:,g} {self.unit}"
        return [*figures, target, "met" if median <= limit else "**missed**"]


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])


def results(rows: Iterable[Row]) -> str:
    head = ["Measure", "Median", "p99", "Samples", "In the same run", "Ratio to the peer", "Target", "Result"]
    return table(head, map(Row.cells, rows))


def hardware(cluster: harness.Cluster) -> str:
    models = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    disk = cluster.node.run("findmnt", "--noheadings", "--output=FSTYPE", "--target=/var/lib").split()[-1]
    warning = ", which is no disk: set TMPDIR to a folder on one" if disk in ("tmpfs", "ramfs") else ""
    return (
        f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else platform.machine()}, {gibibytes:.0f} GiB, "
        f"Python {platform.python_version()}, Kubernetes 1.{cluster.minor}, containerd {cluster.containerd}. "
        f"The ledger is on {disk}{warning}."
    )
