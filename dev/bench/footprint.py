"""Memory and CPU at rest.

All the plugins rest at the same time. CPU is measured twice: just after they have registered, and once devlet has
stopped expecting a wipe of its slices. Other measures can use the minutes in between.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial

from dev import harness
from dev.bench import deviceplugin, dra, four_drivers, gpus
from dev.bench.claims import Claims, calling
from dev.bench.plugin import Plugin
from dev.bench.report import TOGETHER, Row
from dev.bench.rig import DEVLET, DP_PEER, DRA_PEER, Rig
from devlet.core.timing import Timing

# Long enough to take in one of each of the agent's periodic sweeps.
SECONDS = 60


def cpu_use(plugins: Iterable[Plugin], seconds: float) -> dict[Plugin, float]:
    before = {plugin: plugin.cpu_seconds() for plugin in plugins}
    time.sleep(seconds)
    return {plugin: 1000 * (plugin.cpu_seconds() - before[plugin]) / seconds for plugin in before}


def _use_once(rig: Rig, claims: Claims, plugin: Plugin, driver: str) -> None:
    """Prepare and unprepare a claim, so that the plugin has loaded all that it needs."""
    devices = harness.wait_for(f"slices of {driver}", partial(rig.cluster.devices, driver), explain=plugin.describe)
    made = claims.make(driver, list(devices)[-1:])
    with calling(rig.cluster.node, plugin, driver) as caller:
        caller.prepare(made)
        caller.unprepare(made)


def _memory(plugins: Collection[Plugin]) -> dict[str, list[float]]:
    """No plugin has been scraped yet. devlet loads a library for that, so it is measured again afterwards."""
    memory = {plugin.label: [plugin.mebibytes()] for plugin in plugins}
    [own] = (plugin for plugin in plugins if plugin.label == DEVLET)
    own.scrape()
    return memory | {"devlet after a scrape": [own.mebibytes()]}


def idle(rig: Rig, meanwhile: Callable[[], None] = lambda: None) -> Iterator[Row]:
    """`meanwhile` runs between the two measurements of CPU. It must give the resting plugins no work."""
    name = rig.driver_name()
    entry = {"type": "host", "name": name, "resources": {"tun": {"path": "/dev/null", "shares": 1000}}}
    with (
        gpus.serving(rig) as pair,
        four_drivers.serving(rig) as (four, drivers),
        rig.devlet(name, [entry], "both") as slots,
        deviceplugin.serving(rig, deviceplugin.new_folder(rig)) as alone,
        dra.serving(rig) as both,
    ):
        slots.wait_ready()
        wary_until = time.monotonic() + Timing().wipe_window
        slots.scrape()
        claims = Claims(rig, drivers)
        for driver in drivers:
            _use_once(rig, claims, four, driver)
        for plugin in both:
            _use_once(rig, claims, plugin, plugin.name)
        time.sleep(1)
        early = cpu_use([*alone, *both, pair.gpus, pair.baseline], rig.rounds(SECONDS))
        of_gpus = list(pair.rows(early))
        meanwhile()
        time.sleep(max(1, wary_until - time.monotonic()))
        settled = cpu_use([*alone, *both], rig.rounds(SECONDS))

        peers = [plugin for plugin in (*alone, *both) if plugin.label in (DP_PEER, DRA_PEER)]
        yield Row("Memory (RSS), DP only", "MiB", _memory(alone), 35)
        yield Row("Memory (RSS), both APIs", "MiB", _memory(both), basis=DRA_PEER, of_peer=1)
        memory = _memory([four, *peers]) | ({TOGETHER: [sum(peer.mebibytes() for peer in peers)]} if peers else {})
        measure = "Memory with `host`, `gpu`, `vfio` and `network` in one agent"
        yield Row(measure, "MiB", memory, basis=TOGETHER, of_peer=1)
        yield Row("Peak memory, 1,000 slots, scraped", "MiB", {DEVLET: [slots.mebibytes(peak=True)]}, 64)
        for case, used, plugins in [
            ("DP only", settled, alone),
            ("both APIs", settled, list(both)),
            ("both APIs, just after registering", early, list(both)),
        ]:
            samples = {plugin.label: [used[plugin]] for plugin in (*plugins, *peers)}
            yield Row(f"Idle CPU, {case}", "ms/s", samples, basis="the lower peer", of_peer=1)
        yield from of_gpus
