"""How time and memory grow with the work. Each measure gives a table of its own."""

import statistics
import time
from collections.abc import Iterator, Sequence

from dev.bench.claims import Claims, calling
from dev.bench.report import number, p99, table
from dev.bench.rig import Entry, Rig

_RESOURCES_IN_A_MOCK = 250
_AT_ONCE = 100
_CYCLES = 10_000


def _started(rig: Rig, size: int, entries: Sequence[Entry]) -> list[str]:
    with rig.devlet(entries[0]["name"], entries, "both") as plugin:
        plugin.wait_ready()
        seconds, cpu = time.time() - plugin.began, plugin.cpu_seconds()
        cells = [f"{size:,}", f"{seconds:.1f} s", f"{cpu:.1f} s", f"{number(plugin.mebibytes())} MiB"]
    for entry in entries:  # the scheduler would have to read them for every later claim
        selector = f"spec.driver={entry['name']}"
        rig.cluster.api.request("DELETE", "/apis/resource.k8s.io/v1/resourceslices", fieldSelector=selector)
    return cells


def _mock(rig: Rig, resources: int, count: int) -> Entry:
    cards = {f"card{index}": {"count": count} for index in range(resources)}
    return {"type": "mock", "name": rig.driver_name(), "resources": cards}


def _unwatched_cdi(rig: Rig) -> str:
    """containerd reads every file in its CDI folder again at each change, which would hide devlet's own growth."""
    return f"--cdi-dir=/run/{rig.fresh_name()}"


def devices(rig: Rig) -> Iterator[str]:
    rows = [_started(rig, size, [_mock(rig, 1, size)]) for size in (100, 1000, 10_000)]
    yield table(["Devices", "Start, until listed and published", "CPU", "RSS"], rows)


def resources(rig: Rig) -> Iterator[str]:
    def mocks(size: int) -> list[Entry]:
        return [_mock(rig, min(left, _RESOURCES_IN_A_MOCK), 1) for left in range(size, 0, -_RESOURCES_IN_A_MOCK)]

    rows = [_started(rig, size, mocks(size)) for size in (10, 100, 500)]
    yield table(["Resources", "Start, until listed and published", "CPU", "RSS"], rows)


def claims(rig: Rig) -> Iterator[str]:
    source, rounds, rows = Claims(rig), rig.rounds(50), []
    with (
        rig.mock("both", source.reusable(), _unwatched_cdi(rig), count=1001) as plugin,
        calling(rig.cluster.node, plugin) as caller,
    ):
        plugin.wait_ready()
        extra, *live = source.make(plugin.name, list(rig.cluster.devices(plugin.name)))
        for held, size in [(0, 10), (10, 100), (100, 1000)]:
            for first in range(held, size, _AT_ONCE):
                caller.prepare(live[first : min(size, first + _AT_ONCE)])
            samples, before = [], plugin.cpu_seconds()
            for _ in range(rounds):
                time.sleep(0.03)
                samples.append(caller.prepare([extra]))
                time.sleep(0.03)
                caller.unprepare([extra])
            cpu = 1000 * (plugin.cpu_seconds() - before) / rounds
            times = (f"{number(each)} ms" for each in (statistics.median(samples), p99(samples), cpu))
            rows.append([f"{size:,}", *times, f"{number(plugin.mebibytes())} MiB"])
    yield table(["Live claims", "One more prepare", "p99", "CPU for it and its unprepare", "RSS"], rows)


def cycles(rig: Rig) -> Iterator[str]:
    source, batches, rows = Claims(rig), rig.rounds(_CYCLES // _AT_ONCE), []
    shown = {batches // 10, batches // 2, batches}
    with (
        rig.mock("both", source.reusable(), _unwatched_cdi(rig), count=1000) as plugin,
        calling(rig.cluster.node, plugin) as caller,
    ):
        plugin.wait_ready()
        made = source.make(plugin.name, list(rig.cluster.devices(plugin.name))[:_AT_ONCE])
        for batch in range(1, batches + 1):
            caller.prepare(made)
            plugin.scrape()
            caller.unprepare(made)
            if batch in shown:
                counts = plugin.threads(), plugin.descriptors()
                rows.append([f"{batch * _AT_ONCE:,}", f"{number(plugin.mebibytes())} MiB", *map(str, counts)])
    yield table(["Cycles", "RSS", "Threads", "Descriptors"], rows)
