"""What the soaks share: a cluster, its logs, and the verdict."""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from dev import harness

# The kubelet tries a failed prepare again at the pod's next sync, which by default comes after 60 to 90 s.
KUBELET_CONFIG = "syncFrequency: 5s"


def counted(counts: Counter[str]) -> str:
    parts = ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
    return f"{counts.total()} ({parts})" if counts else "0"


def on_a_cluster(options: argparse.Namespace, soak: Callable[[argparse.Namespace, harness.Cluster], bool]) -> int:
    """The exit status. `options` has `seed` and `logs`."""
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
