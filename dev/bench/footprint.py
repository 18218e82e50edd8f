"""Memory and CPU at rest."""

import time
from collections.abc import Iterable, Iterator

from dev.bench import deviceplugin, dra
from dev.bench.claims import Claims
from dev.bench.plugin import Plugin
from dev.bench.report import Row
from dev.bench.rig import DEVLET, Rig
from devlet.core.timing import Timing

# Long enough to take in one of each of the agent's periodic sweeps.
SECONDS = 60


def cpu_use(plugins: Iterable[Plugin], seconds: float) -> dict[Plugin, float]:
    before = {plugin: plugin.cpu_seconds() for plugin in plugins}
    time.sleep(seconds)
    return {plugin: 1000 * (plugin.cpu_seconds() - before[plugin]) / seconds for plugin in before}


def idle(rig: Rig) -> Iterator[Row]:
    name, claims = rig.driver_name(), Claims(rig)
    entry = {"type": "host", "name": name, "resources": {"tun": {"path": "/dev/null", "shares": 1000}}}
    with deviceplugin.serving(rig) as alone, dra.serving(rig) as both, rig.devlet(name, [entry], "both") as slots:
        slots.wait_ready()
        slots.scrape()
        for plugin, caller in both.items():  # so that each has loaded all that it needs
            made = claims.make(plugin.name, list(rig.cluster.devices(plugin.name))[:1])
            caller.prepare(made)
            caller.unprepare(made)
        time.sleep(1)
        wary_until = time.monotonic() + Timing().wipe_window
        early = cpu_use(both, rig.rounds(SECONDS))
        time.sleep(max(0, wary_until - time.monotonic()))
        settled = cpu_use([*alone, *both], rig.rounds(SECONDS))
        yield Row("Memory (RSS), DP only", "MiB", {plugin.label: [plugin.mebibytes()] for plugin in alone}, 35)
        yield Row("Memory (RSS), both APIs", "MiB", {plugin.label: [plugin.mebibytes()] for plugin in both}, 50)
        yield Row("Peak memory, 1,000 slots, scraped", "MiB", {DEVLET: [slots.mebibytes(peak=True)]}, 64)
        for name, used, plugins in [
            ("DP only", settled, list(alone)),
            ("both APIs", settled, list(both)),
            ("both APIs, just after registering", early, list(both)),
        ]:
            yield Row(f"Idle CPU, {name}", "ms/s", {plugin.label: [used[plugin]] for plugin in plugins}, 0.3)
