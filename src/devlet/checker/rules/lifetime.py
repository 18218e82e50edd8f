"""The rules for any plugin's process: it stays quiet when idle, comes back after restarts, and stops on SIGTERM.

A kubelet that starts deletes the sockets of all device plugins, so each must notice that and register again. The
kubelet forgets a plugin in plugins_registry only when its socket is removed, so each must remove its socket when it
stops.
"""

import asyncio

from devlet.checker.node import SimulatedNode
from devlet.checker.rules.rule import Rule
from devlet.checker.verdicts import Failed, short_list

# The default terminationGracePeriodSeconds of a pod.
_GRACE_SECONDS = 30
# A plugin is quiet if it sends few enough messages in any one of these windows. It may be busy starting in the first.
_WINDOW_SECONDS, _WINDOWS, _QUIET_MESSAGES = 0.3, 6, 10


async def idles_quietly(node: SimulatedNode, _: str) -> str:
    first = node.message_count()
    for _window in range(_WINDOWS):
        before = node.message_count()
        await asyncio.sleep(_WINDOW_SECONDS)
        if node.message_count() - before <= _QUIET_MESSAGES:
            return "with nothing changing, it did not keep sending lists or requests"
    rate = (node.message_count() - first) / (_WINDOWS * _WINDOW_SECONDS)
    raise Failed(f"with nothing changing, it sent {rate:.0f} lists and requests a second")


async def registers_over_stale_socket(node: SimulatedNode, _: str) -> str:
    await node.crash_plugin()
    return "it registered after it was killed and started again"


async def registers_after_kubelet_restart(node: SimulatedNode, _: str) -> str:
    before = node.resources() + node.drivers()
    node.should_run = False  # Many plugins exit here, and rely on the restart of their container.
    restart = asyncio.ensure_future(node.restart_kubelet())
    try:
        await node.wait_until(lambda: restart.done() or (node.process and node.process.status is not None))
        if not restart.done() and node.process and node.process.status is not None:
            await node.kill_plugin()
            await node.start_plugin()
        node.should_run = True
        await restart
    finally:
        restart.cancel()
    return f"{short_list(before)} registered again"


async def stops_on_sigterm(node: SimulatedNode, _: str) -> str:
    process, seconds = node.process, min(node.timeout, _GRACE_SECONDS)
    assert process is not None
    node.should_run = False
    process.terminate()
    if not await node.exits_within(seconds):
        raise Failed(f"it was still running {seconds:g} s after SIGTERM")
    return f"it exited with status {process.status}"


async def cleans_up_on_sigterm(node: SimulatedNode, driver: str) -> str:
    await stops_on_sigterm(node, driver)
    if left := [path.name for path in node.watcher.folder.rglob("[!.]*") if path.is_socket()]:
        raise Failed(f"it left {short_list(left)} in plugins_registry")
    return "it left no socket in plugins_registry"


RULES = [
    Rule(
        "idles-quietly",
        "plugin",
        idles_quietly,
        "The kubelet writes to disk for each list, and every node adds load to the API server.",
    ),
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
        "The kubelet treats the removed plugin as registered, and pods are still scheduled to its devices.",
        "stops-on-sigterm",
    ),
]
