"""Times DRA's prepare calls, the repair of ResourceSlices, and pod starts.

devlet is compared with the floor, which is the smallest possible DRA plugin, and with the peer. Except in the burst,
the plugins take turns, so that a change in load affects all alike.
"""

import contextlib
import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from dev import harness
from dev.bench.claims import Caller, Claims, calling
from dev.bench.plugin import Plugin
from dev.bench.report import Row
from dev.bench.rig import DEVLET, DRA_PEER, FLOOR, KUBELET, Rig
from dev.harness.objects import IDLE
from devlet.kubelet.proto import dra_pb2 as wire

DEVICES = 100
_WARM_UP = 5
# The kubelet's calls do not come back to back. This also keeps one plugin's aftermath out of the next one's time.
_PAUSE_SECONDS = 0.02
_BEFORE_A_WIPE_SECONDS = 1


def _publish(rig: Rig, driver: str) -> None:
    node = rig.cluster.node.name
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": [{"name": f"d{n}"} for n in range(DEVICES)]}
    rig.cluster.api.apply({"kind": "ResourceSlice", "metadata": {"name": driver}, "spec": spec})


@contextlib.contextmanager
def serving(rig: Rig) -> Iterator[dict[Plugin, Caller]]:
    """devlet on both APIs, the floor, and the peer, in that order, with their devices published."""
    with contextlib.ExitStack() as stack:
        own, floor = rig.mock("both", count=DEVICES), rig.floor()
        running = [stack.enter_context(plugin) for plugin in (own, floor, *rig.dra_peers(DEVICES))]
        callers = {plugin: stack.enter_context(calling(rig.cluster.node, plugin)) for plugin in running}
        own.wait_ready()
        _publish(rig, floor.name)
        for plugin in running:
            _devices(rig, plugin)
        yield callers


def _devices(rig: Rig, plugin: Plugin) -> list[str]:
    return harness.wait_for("slices", lambda: list(rig.cluster.devices(plugin.name)), explain=plugin.describe)


def prepare(rig: Rig) -> Iterator[Row]:
    claims, rounds = Claims(rig), _WARM_UP + rig.rounds(150)
    samples, syncs = defaultdict(list), []
    with serving(rig) as callers, rig.cluster.node.path(f"{KUBELET}/plugins/sync").open("wb", buffering=0) as file:
        made = {plugin: claims.make(plugin.name, _devices(rig, plugin)[:1] * rounds) for plugin in callers}
        for number in range(rounds):
            for plugin, caller in callers.items():
                time.sleep(_PAUSE_SECONDS)
                samples[plugin.label].append(caller.prepare([made[plugin][number]]))
                time.sleep(_PAUSE_SECONDS)
                caller.unprepare([made[plugin][number]])
            time.sleep(_PAUSE_SECONDS)
            began = time.perf_counter()
            file.write(bytes(4096))
            os.fdatasync(file.fileno())
            syncs.append(1000 * (time.perf_counter() - began))
    warm = {label: each[_WARM_UP:] for label, each in {**samples, "one sync": syncs}.items()}
    yield Row("First prepare of a claim, durable record included", "ms", warm, basis=DRA_PEER, of_peer=1)


def _start_pod(rig: Rig, namespace: harness.Namespace, name: str, **needs: object) -> float:
    """Milliseconds from its creation until the runtime logs its container's first line."""
    began, logs = time.time(), rig.cluster.node.path("/var/log/pods")
    namespace.apply(harness.pod(name, script=f"echo up; {IDLE}", **needs))  # type: ignore[arg-type]
    line = namespace.wait_for(
        f"pod {name} to start",
        lambda: "".join(log.read_text() for log in logs.glob(f"{namespace.name}_{name}_*/main/0.log")),
    )
    return 1000 * (datetime.fromisoformat(line.split()[0]).timestamp() - began)


def pods(rig: Rig) -> Iterator[Row]:
    """Times pod starts. It also times a repeated prepare, since that needs the claim of a running pod."""
    namespace = harness.Namespace(rig.cluster, rig.fresh_name())
    starts, repeats, held = defaultdict(list), defaultdict(list), {}
    with serving(rig) as callers:
        resource = f"{next(iter(callers)).name}/card"
        namespace.apply(*(harness.device_class(plugin.name) for plugin in callers))
        rig.cluster.wait_allocatable(resource, DEVICES)
        kinds: list[Plugin | str] = ["no device", "limit", *callers]
        for number in range(1 + rig.rounds(30)):
            namespace.delete(*namespace.pods())  # a node with more pods starts them more slowly
            # Each start is slowed by the aftermath of the one before, so each round has another order.
            for kind in random.Random(number).sample(kinds, len(kinds)):
                name = rig.fresh_name()
                needs: dict[str, object] = {"limits": {resource: 1}} if kind == "limit" else {}
                if isinstance(kind, Plugin):
                    uid = rig.cluster.api.apply(harness.claim(name, kind.name), namespace.name)["metadata"]["uid"]
                    held[kind], needs = wire.Claim(namespace=namespace.name, name=name, uid=uid), {"claims": [name]}
                starts[kind].append(_start_pod(rig, namespace, name, **needs))
        for _ in range(rig.rounds(150)):
            for plugin, caller in callers.items():
                time.sleep(_PAUSE_SECONDS)
                repeats[plugin.label].append(caller.prepare([held[plugin]]))
        namespace.delete(*namespace.pods())
    yield Row("Repeated prepare", "ms", repeats, 0.5 * statistics.median(repeats[FLOOR]), "0.5 x floor")
    for api, samples in [("DP", {DEVLET: starts["limit"]}), ("DRA", {each.label: starts[each] for each in callers})]:
        warm = {label: each[1:] for label, each in {**samples, "no device": starts["no device"]}.items()}
        limit = 1.1 * statistics.median(warm["no device"])
        yield Row(f"Pod start with a device, {api}", "ms", warm, limit, "1.1 x no device")


def burst(rig: Rig) -> Iterator[Row]:
    claims, samples = Claims(rig), defaultdict(list)
    own = rig.mock("both", claims.reusable(), count=DEVICES, prepare={"seconds": 0.05})
    # One plugin runs at a time. The peer reads the whole CDI folder at each change, which would take CPU from devlet.
    for plugin in (own, *rig.dra_peers(DEVICES)):
        with plugin, calling(rig.cluster.node, plugin) as caller:
            if plugin.port:
                plugin.wait_ready()
            made = claims.make(plugin.name, _devices(rig, plugin))
            for _ in range(rig.rounds(7)):
                samples[plugin.label].append(caller.prepare(*([claim] for claim in made)))
                caller.unprepare(made)
    yield Row("100 claims at once, with a 50 ms hook in devlet only", "ms", samples, basis=DRA_PEER, of_peer=1)


def wipe(rig: Rig) -> Iterator[Row]:
    cluster, samples = rig.cluster, defaultdict(list)
    # A new process each time: devlet treats repeated wipes as a conflict with another writer, and backs off.
    # The peer waits on a timer for up to a minute, so it has one round.
    for plugin in [rig.mock("both", count=DEVICES)] * rig.rounds(5) + rig.dra_peers(DEVICES):
        with plugin:
            if plugin.port:
                plugin.wait_ready()
            _devices(rig, plugin)
            time.sleep(_BEFORE_A_WIPE_SECONDS)
            count, began = len(cluster.devices(plugin.name)), time.perf_counter()
            selector = f"spec.driver={plugin.name}"
            cluster.api.request("DELETE", "/apis/resource.k8s.io/v1/resourceslices", fieldSelector=selector)
            while len(cluster.devices(plugin.name)) < count:
                plugin.check()
                if time.perf_counter() - began > 120:
                    raise TimeoutError(f"{plugin.label} has not restored its slices\n{plugin.describe()}")
                time.sleep(0.01)
            samples[plugin.label].append(1000 * (time.perf_counter() - began))
    yield Row("Slices wiped, until restored", "ms", samples, 1000)
