"""Idling, restarts and the end."""

import asyncio

from devlet.checker.bench import Bench
from devlet.checker.verdicts import Failed, Rule, some

_GRACE_SECONDS = 30
_WINDOW_SECONDS, _WINDOWS, _CALM = 0.3, 6, 10


async def idles_quietly(bench: Bench, _: str) -> str:
    first = bench.messages()
    for _window in range(_WINDOWS):
        before = bench.messages()
        await asyncio.sleep(_WINDOW_SECONDS)
        if bench.messages() - before <= _CALM:
            return "with nothing changing, it did not keep sending lists or requests"
    rate = (bench.messages() - first) / (_WINDOWS * _WINDOW_SECONDS)
    raise Failed(f"with nothing changing, it sent {rate:.0f} lists and requests a second")


async def registers_over_stale_socket(bench: Bench, _: str) -> str:
    await bench.crash()
    return "killed and started again, it registered"


async def registers_after_kubelet_restart(bench: Bench, _: str) -> str:
    before = bench.resources() + bench.drivers()
    bench.should_run = False  # it may exit and count on its pod's restart, as many do
    restart = asyncio.ensure_future(bench.restart_kubelet())
    try:
        await bench.soon(lambda: restart.done() or (bench.process and bench.process.status is not None))
        if not restart.done() and bench.process and bench.process.status is not None:
            await bench.kill_plugin()
            await bench.start_plugin()
        bench.should_run = True
        await restart
    finally:
        restart.cancel()
    return f"{some(before)} registered again"


async def stops_on_sigterm(bench: Bench, _: str) -> str:
    process, seconds = bench.process, min(bench.limit, _GRACE_SECONDS)
    assert process is not None
    bench.should_run = False
    process.terminate()
    if not await bench.ends_within(seconds):
        raise Failed(f"it was still running {seconds:g} s after SIGTERM")
    return f"it exited with status {process.status}"


async def cleans_up_on_sigterm(bench: Bench, driver: str) -> str:
    await stops_on_sigterm(bench, driver)
    if left := [path.name for path in bench.watcher.folder.rglob("[!.]*") if path.is_socket()]:
        raise Failed(f"it left {some(left)} in plugins_registry")
    return "it left no socket in plugins_registry"


RULES = [
    Rule("idles-quietly", "plugin", idles_quietly, "Each list is a write to disk, and each node loads the API server."),
    Rule(
        "registers-over-stale-socket",
        "plugin",
        registers_over_stale_socket,
        "After one crash, the plugin cannot serve again until somebody removes its socket.",
    ),
    Rule(
        "registers-after-kubelet-restart",
        "plugin",
        registers_after_kubelet_restart,
        "After a kubelet restart, the node has no devices until the plugin's pod is deleted.",
    ),
    Rule(
        "stops-on-sigterm", "plugin", stops_on_sigterm, "Each update stalls for 30 s on each node, and ends in a kill."
    ),
    Rule(
        "cleans-up-on-sigterm",
        "plugin",
        cleans_up_on_sigterm,
        "The kubelet takes the removed plugin for registered, and pods go on being sent to it.",
        "stops-on-sigterm",
    ),
]
