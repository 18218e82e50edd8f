"""What the two soaks share: their common options, the cluster that they run on, and the form of their report."""

import argparse
import secrets
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from dev import harness

# The kubelet tries a failed prepare again at the pod's next sync, which by default comes after 60 to 90 s.
KUBELET_CONFIG = "syncFrequency: 5s"


def new_parser(module: str, pods: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {module}", formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="decides the pods and faults")
    parser.add_argument("--pods", type=int, default=pods, help="how many pods to create")
    parser.add_argument("--logs", type=Path, help="where to keep the logs; otherwise they are kept only on failure")
    return parser


def counted(counts: Counter[str]) -> str:
    """Such as "3 (2 agent, 1 kubelet)"."""
    parts = ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
    return f"{counts.total()} ({parts})" if counts else "0"


def report(findings: Mapping[str, Sequence[str]]) -> bool:
    """Print what each check found, and return True if none found anything."""
    for title, found in findings.items():
        print(f"{title}: {len(found)}", *found[:20], sep="\n  ")
    return not any(findings.values())


def on_a_cluster(options: argparse.Namespace, soak: Callable[[argparse.Namespace, harness.Cluster], bool]) -> int:
    """Run `soak` on a new cluster, and return the exit status."""
    logs = options.logs or Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"seed {options.seed}; logs in {logs}", flush=True)
    try:
        with harness.start_cluster(logs.resolve(), KUBELET_CONFIG=KUBELET_CONFIG) as cluster:
            passed = soak(options, cluster)
    except harness.Unavailable as lack:
        print(lack, file=sys.stderr)
        return 2
    print("passed" if passed else f"FAILED; see {logs}")
    if passed and not options.logs:
        shutil.rmtree(logs)
    return 0 if passed else 1
