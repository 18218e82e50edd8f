"""How soon the real kubelet learns of devices. Times are those in its own log."""

import contextlib
import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from dev import harness
from dev.bench.plugin import Plugin
from dev.bench.report import Row
from dev.bench.rig import KUBELET, Rig

FOLDER = "/dev/bench"
_REGISTERED, _LISTED = "Got registration request", "Processed device updates"
# This is longer than devlet keeps listing an unplugged device, so that each round starts with an idle agent.
_REST_SECONDS = 0.3


class _Log:
    """The lines that the kubelet logs after this object is made."""

    def __init__(self, node: harness.Node) -> None:
        self._path = node.logs / "kubelet.log"
        self._offset = self._path.stat().st_size

    def time_of(self, plugin: Plugin, message: str, ending: str = "") -> float:
        pattern = rf'^\w\d+ (\S+) .*"{message}.*"{re.escape(plugin.name)}".*{ending}$'

        def found() -> list[str]:
            plugin.check()
            with self._path.open("rb") as log:
                log.seek(self._offset)
                return re.findall(pattern, log.read().decode(errors="replace"), re.MULTILINE)

        clock = harness.wait_for(f"the kubelet to log {message!r} of {plugin.name}", found, explain=plugin.describe)[0]
        at = datetime.combine(datetime.now(), datetime.strptime(clock, "%H:%M:%S.%f").time()).timestamp()
        return at if at <= time.time() else at - 86400


def _plug(node: harness.Node, name: str) -> None:
    os.mknod(node.path(f"{FOLDER}/{name}"), stat.S_IFCHR | 0o600, os.makedev(1, 3))


def plugins(rig: Rig) -> list[Plugin]:
    """devlet's host driver and the peers, each offering the device nodes in FOLDER. It starts with one node."""
    node, name = rig.cluster.node, rig.driver_name()
    if not node.path(FOLDER).exists():
        node.path(FOLDER).mkdir()
        _plug(node, "first")
    entry = {"type": "host", "name": name, "resources": {"card": {"path": f"{FOLDER}/*"}}}
    return [rig.devlet(f"{name}/card", [entry], "device-plugin"), *rig.peers(rig.dp_peers)]


@contextlib.contextmanager
def serving(rig: Rig) -> Iterator[list[Plugin]]:
    with contextlib.ExitStack() as stack:
        log, running = _Log(rig.cluster.node), [stack.enter_context(plugin) for plugin in plugins(rig)]
        for plugin in running:
            log.time_of(plugin, _LISTED, "healthyCount=1")
        yield running


def plug(rig: Rig) -> Iterator[Row]:
    node, samples = rig.cluster.node, defaultdict(list)
    with serving(rig) as running:
        for number in range(rig.rounds(25)):
            time.sleep(_REST_SECONDS)
            log, began = _Log(node), time.time()
            _plug(node, f"card{number}")
            for plugin in running:
                samples[plugin.label].append(1000 * (log.time_of(plugin, _LISTED, "healthyCount=2") - began))
            log = _Log(node)
            node.path(f"{FOLDER}/card{number}").unlink()
            for plugin in running:
                log.time_of(plugin, _LISTED, "healthyCount=1")
    yield Row("Device plugged in, until the kubelet is told", "ms", samples, 50)


def kubelet(rig: Rig) -> Iterator[Row]:
    node, samples = rig.cluster.node, defaultdict(list)
    with serving(rig) as running:
        for _ in range(rig.rounds(7)):
            node.stop("kubelet")
            log = _Log(node)
            node.start("kubelet")
            for plugin in running:
                listed = log.time_of(plugin, _LISTED, "healthyCount=1")
                back = node.path(f"{KUBELET}/device-plugins/kubelet.sock").stat().st_mtime
                samples[plugin.label].append(1000 * (listed - back))
    yield Row("Kubelet's socket back, until devices are listed", "ms", samples, 250)


def start(rig: Rig) -> Iterator[Row]:
    samples, all = defaultdict(list), plugins(rig)
    for _ in range(1 + rig.rounds(10)):
        for plugin in all:
            log = _Log(rig.cluster.node)
            with plugin:
                samples[plugin.label].append(1000 * (log.time_of(plugin, _REGISTERED) - plugin.began))
    # The first start compiles the bytecode.
    yield Row("Process start, until registered under DP", "ms", {k: v[1:] for k, v in samples.items()}, 600)
