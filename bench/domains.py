"""How long a compute domain takes to form, and how many writes: `python -m bench.domains [MEMBERS ...]`."""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

from devlet.drivers.computedomain.names import MEMBER
from devlet.testing import until
from tests.drivers.computedomain.cluster import Cluster

REQUEST_SECONDS, CONNECT_SECONDS = 0.01, 0.1
# Pods land over this long, as a scheduler binds about 100 in a second.
SECONDS_PER_POD = 0.01
AIM_SECONDS = 30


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
        await until(lambda: cluster.is_ready(domain, size), timeout=10 * AIM_SECONDS)
        seconds = time.monotonic() - began
    finally:
        await cluster.tasks.stop()
    writes = [(verb, kind) for kube in cluster.clients for verb, kind, _ in kube.writes]
    by_members = writes.count(("apply", MEMBER))
    return seconds, by_members, len(writes) - by_members


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.domains", description=__doc__)
    parser.add_argument("members", nargs="*", type=int, default=[16, 64, 256])
    sizes, slowest = parser.parse_args().members, 0.0
    if min(sizes) < 1:
        parser.error("a domain has at least 1 member")
    print("members  seconds  members' writes  controller's writes")
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            seconds, by_members, by_controller = asyncio.run(form(size, Path(folder)))
        print(f"{size:7}  {seconds:7.1f}  {by_members:15}  {by_controller:19}")
        slowest = max(slowest, seconds)
    return int(slowest > AIM_SECONDS)


if __name__ == "__main__":
    raise SystemExit(main())
