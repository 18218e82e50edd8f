"""Where the agent's start, memory and CPU time go. These tables explain the figures of the other measures."""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from dev import harness
from dev.bench import deviceplugin, dra, footprint
from dev.bench.claims import Claims, calling
from dev.bench.plugin import Plugin
from dev.bench.report import number, table
from dev.bench.rig import Rig

# Each group costs what it adds to those before it.
_IMPORTS = {
    "Python itself": "",
    "The standard library, with asyncio, OpenSSL and SQLite": (
        "asyncio, ctypes, dataclasses, fractions, hashlib, json, logging, pathlib, random, sqlite3, ssl, typing, uuid"
    ),
    "`importlib.metadata`, which hyperframe imports": "importlib.metadata",
    "grpclib and protobuf": "grpclib.client, grpclib.server, google.protobuf.descriptor_pb2",
    "Click, PyYAML, msgspec and asyncinotify": "asyncinotify, click, msgspec, yaml",
    "devlet, with the `host` driver": (
        "devlet.cli.app, devlet.cli.run, devlet.agent.agent, devlet.agent.monitoring.probes, devlet.drivers.host.driver"
    ),
    "devlet's DRA plugin and API client": "devlet.plugins.dra.plugin, devlet.kube.client",
    "prometheus-client, at the first scrape": "devlet.agent.monitoring.metrics",
}
_IMPORTER = """
import gc, sys, time
gc.disable()
for modules in sys.argv[1:]:
    exec(modules and f"import {modules}")
    with open("/proc/self/statm") as pages:
        print(time.process_time(), pages.read().split()[1])
"""
_PAUSE_SECONDS = 0.05
# A part that has less than this share in every column is counted with the others.
_LEAST_SHARE = 0.07


def imports(rig: Rig) -> Iterator[str]:
    def one_run() -> list[tuple[float, float]]:
        env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        lines = subprocess.check_output([sys.executable, "-c", _IMPORTER, *_IMPORTS.values()], env=env).splitlines()
        page = os.sysconf("SC_PAGE_SIZE") / 2**20
        totals = [(1000 * float(seconds), page * int(pages)) for seconds, pages in map(bytes.split, lines)]
        return [(cpu - old[0], rss - old[1]) for old, (cpu, rss) in zip([(0.0, 0.0), *totals], totals, strict=False)]

    runs, rows = [one_run() for _ in range(rig.rounds(11))], []
    for label, samples in zip(_IMPORTS, zip(*runs, strict=True), strict=True):
        cpu, rss = map(statistics.median, zip(*samples, strict=True))
        rows.append([label, f"{cpu:.0f} ms", f"{rss:.1f} MiB"])
    yield table(["Loaded in this order", "CPU", "RSS"], rows)


def _profiled(rig: Rig, plugin: Plugin) -> tuple[Plugin, Path]:
    file = rig.cluster.logs / f"{plugin.port}.profile"
    place = plugin.command.index("devlet")
    plugin.command[place : place + 1] = ["dev.bench.profiled", str(file)]
    return plugin, file


def _milliseconds(plugin: Plugin, file: Path, divisor: float = 1) -> dict[str, float]:
    """Each part's CPU time since the last call."""
    file.unlink(missing_ok=True)
    os.kill(plugin.pid, signal.SIGUSR1)
    harness.wait_for("the profile", file.exists, explain=plugin.describe)
    return {part: 1000 * seconds / divisor for part, seconds in json.loads(file.read_text()).items()}


def cpu(rig: Rig) -> Iterator[str]:
    folder, columns = deviceplugin.new_folder(rig), {}
    alone = _profiled(rig, deviceplugin.plugins(rig, folder)[0])
    # The claims' files are hidden from the agents whose rest `idle` is measuring.
    private = Claims(rig)
    both = _profiled(rig, rig.mock("both", private.reusable(), f"--cdi-dir=/run/{rig.fresh_name()}", count=dra.DEVICES))
    with alone[0], both[0] as agent, calling(rig.cluster.node, agent) as caller:
        for each in (alone, both):
            each[0].wait_ready()
        time.sleep(1)
        for each in (alone, both):
            _milliseconds(*each)
        time.sleep(seconds := rig.rounds(footprint.SECONDS))
        columns["Idle, DP only (ms a minute)"] = _milliseconds(*alone, seconds / 60)
        columns["Idle, both APIs, just registered (ms a minute)"] = _milliseconds(*both, seconds / 60)

        for index in range(plugs := rig.rounds(deviceplugin.PLUGS)):
            deviceplugin.add_node(rig.cluster.node, f"{folder}/card{index}")
            time.sleep(2 * _PAUSE_SECONDS)
        columns["One plug (ms)"] = _milliseconds(*alone, plugs)

        first, *claims = private.make(agent.name, list(rig.cluster.devices(agent.name))[: rig.rounds(dra.DEVICES)])
        caller.prepare([first])  # This one also loads code.
        _milliseconds(*both)
        for claim in claims:
            caller.prepare([claim])
            time.sleep(_PAUSE_SECONDS)
        columns["One first prepare (ms)"] = _milliseconds(*both, len(claims))
    yield _by_part(columns)


def _by_part(columns: dict[str, dict[str, float]]) -> str:
    shown = sorted({p for each in columns.values() for p in each if each[p] >= _LEAST_SHARE * sum(each.values())})
    rows = {part: [each.get(part, 0) for each in columns.values()] for part in shown}
    rows["All other tasks"] = [sum(each[part] for part in each.keys() - shown) for each in columns.values()]
    rows["In all"] = [sum(each.values()) for each in columns.values()]
    return table(
        ["CPU time of", *columns], ([part, *(number(v) if v else "" for v in row)] for part, row in rows.items())
    )
