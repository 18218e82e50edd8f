"""How long a compute domain takes to form, and how many writes. Its cluster is in memory."""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from dev.bench.report import table
from dev.bench.rig import Rig
from devlet.drivers.computedomain.names import MEMBER
from devlet.sim import until
from tests.drivers.computedomain.cluster import Cluster

REQUEST_SECONDS, CONNECT_SECONDS = 0.01, 0.1
# Pods land over this long, as a scheduler binds about 100 in a second.
SECONDS_PER_POD = 0.01
PATIENCE_SECONDS = 300


async def form(size: int, folder: Path) -> tuple[float, int, int]:
    """Seconds until all are ready, and the writes of the members and of the controller."""
    cluster = Cluster(folder, latency=REQUEST_SECONDS, connect_seconds=CONNECT_SECONDS)
    try:
        cluster.start_controller()
        cluster.tasks.start(cluster.run_daemon_sets())
        began, domain = time.monotonic(), cluster.add_domain(nodes=size)
        for number in range(size):
            await asyncio.sleep(began + number * SECONDS_PER_POD - time.monotonic())
            cluster.label(domain, f"node-{number}")
        await until(lambda: cluster.is_ready(domain, size), timeout=PATIENCE_SECONDS)
        seconds = time.monotonic() - began
    finally:
        await cluster.tasks.stop()
    writes = [(verb, kind) for kube in cluster.clients for verb, kind, _ in kube.writes]
    by_members = writes.count(("apply", MEMBER))
    return seconds, by_members, len(writes) - by_members


def measure(_: Rig) -> Iterator[str]:
    rows = []
    for size in (16, 64, 256):
        with tempfile.TemporaryDirectory() as folder:
            seconds, by_members, by_controller = asyncio.run(form(size, Path(folder)))
        rows.append([str(size), f"{seconds:.1f} s", str(by_members), str(by_controller)])
    yield table(["Members of a domain", "Until all are ready", "Members' writes", "Controller's writes"], rows)
