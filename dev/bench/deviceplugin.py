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
from dev.bench.rig import DP_PEER, KUBELET, Rig

_REGISTERED, _LISTED = "Got registration request", "Processed device updates"
# generic-device-plugin looks for devices every 5 s. These plugs fall evenly over two such periods, so that its median
# is that of a plug at a random time. Waiting for its list before the next plug would always give its worst time.
PLUGS, _REST_SECONDS = 25, 0.4
_HUNDREDTH = f"1/100 of {DP_PEER}"


class _Log:
    """The lines that the kubelet logs after this object is made."""

    def __init__(self, node: harness.Node) -> None:
        self._path = node.logs / "kubelet.log"
        self._offset = self._path.stat().st_size

    def lines(self, plugin: Plugin, message: str) -> list[tuple[float, str]]:
        """The time and the text of each line that has the message and the plugin's resource."""
        with self._path.open("rb") as log:
            log.seek(self._offset)
            text = log.read().decode(errors="replace")
        found = re.findall(rf'^\w\d+ (\S+) (.*"{message}.*"{re.escape(plugin.name)}".*)\n', text, re.MULTILINE)
        return [(_timestamp(clock), line) for clock, line in found]

    def time_of(self, plugin: Plugin, message: str, ending: str = "") -> float:
        def found() -> list[float]:
            plugin.check()
            return [at for at, line in self.lines(plugin, message) if line.endswith(ending)]

        return harness.wait_for(f"the kubelet to log {message!r} of {plugin.name}", found, explain=plugin.describe)[0]


def _timestamp(clock: str) -> float:
    at = datetime.combine(datetime.now(), datetime.strptime(clock, "%H:%M:%S.%f").time()).timestamp()
    return at if at <= time.time() else at - 86400


def add_node(node: harness.Node, path: str) -> None:
    os.mknod(node.path(path), stat.S_IFCHR | 0o600, os.makedev(1, 3))


def new_folder(rig: Rig) -> str:
    """A folder with one device node. Each measure has its own, so that its plugs wake no other measure's plugins."""
    folder = f"/dev/{rig.fresh_name()}"
    rig.cluster.node.path(folder).mkdir()
    add_node(rig.cluster.node, f"{folder}/first")
    return folder


def plugins(rig: Rig, folder: str) -> list[Plugin]:
    """devlet's host driver and the peer, each offering the device nodes in the folder."""
    name = rig.driver_name()
    entry = {"type": "host", "name": name, "resources": {"card": {"path": f"{folder}/*"}}}
    return [rig.devlet(f"{name}/card", [entry], "device-plugin"), *rig.dp_peers(f"{folder}/*")]


@contextlib.contextmanager
def serving(rig: Rig, folder: str) -> Iterator[list[Plugin]]:
    with contextlib.ExitStack() as stack:
        log, running = _Log(rig.cluster.node), [stack.enter_context(plugin) for plugin in plugins(rig, folder)]
        for plugin in running:
            log.time_of(plugin, _LISTED, "healthyCount=1")
        yield running


def plug(rig: Rig) -> Iterator[Row]:
    node, folder, plugged, samples = rig.cluster.node, new_folder(rig), {}, {}
    with serving(rig, folder) as running:
        log = _Log(node)
        for count in range(2, 2 + PLUGS):
            time.sleep(_REST_SECONDS)
            plugged[count] = time.time()
            add_node(node, f"{folder}/card{count}")
        time.sleep(_REST_SECONDS)
        for plugin in running:
            log.time_of(plugin, _LISTED, f"healthyCount={max(plugged)}")
            lists = [(at, int(line.rpartition("healthyCount=")[2])) for at, line in log.lines(plugin, _LISTED)]
            told = {count: next(at for at, listed in lists if listed >= count) for count in plugged}
            samples[plugin.label] = [1000 * (told[count] - began) for count, began in plugged.items()]
    yield Row("Device plugged in, until the kubelet is told", "ms", samples, basis=_HUNDREDTH, of_peer=0.01)


def kubelet(rig: Rig) -> Iterator[Row]:
    node, samples, rounds = rig.cluster.node, defaultdict(list), rig.rounds(5)
    with serving(rig, new_folder(rig)) as running:
        for number in range(rounds):
            time.sleep(number / rounds)  # The peer checks its socket once a second. This spreads the restarts over it.
            node.stop("kubelet")
            log = _Log(node)
            node.start("kubelet")
            for plugin in running:
                listed = log.time_of(plugin, _LISTED, "healthyCount=1")
                back = node.path(f"{KUBELET}/device-plugins/kubelet.sock").stat().st_mtime
                samples[plugin.label].append(1000 * (listed - back))
    yield Row("Kubelet's socket back, until devices are listed", "ms", samples, basis=_HUNDREDTH, of_peer=0.01)


def start(rig: Rig) -> Iterator[Row]:
    samples, all = defaultdict(list), plugins(rig, new_folder(rig))
    for _ in range(1 + rig.rounds(10)):
        for plugin in all:
            log = _Log(rig.cluster.node)
            with plugin:
                samples[plugin.label].append(1000 * (log.time_of(plugin, _REGISTERED) - plugin.began))
    # The first start compiles the bytecode.
    yield Row("Process start, until registered under DP", "ms", {k: v[1:] for k, v in samples.items()}, 250)
