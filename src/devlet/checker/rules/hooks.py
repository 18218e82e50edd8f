"""The rules that apply only to a driver that is written with devlet.

After a crash, devlet may call a driver's prepare or release hook again, or call release when prepare did nothing. It
also recognizes a held device by its ID alone. These rules test that the driver is ready for both. They set a mode in
which the agent repeats or skips a hook. If the hook then raises, the agent reports it, and that fails the rule.
"""

from devlet.checker.agent_runner import AgentStatus, HookMode
from devlet.checker.node import SimulatedNode
from devlet.checker.rules import deviceplugins, startup
from devlet.checker.rules.claims import new_prepared_claim
from devlet.checker.rules.rule import Rule
from devlet.checker.verdicts import Failed, NotApplicable, short_list
from devlet.sim.objects import PodFailure


def _agent_status(node: SimulatedNode) -> AgentStatus:
    if node.agent_status is None:
        raise NotApplicable("it is for devlet drivers that are given as a class or a config")
    return node.agent_status


async def _run_pods(node: SimulatedNode, hook: str, mode: HookMode) -> None:
    """Start and delete one pod for each driver, with a claim if the driver serves DRA and with a limit otherwise."""
    if hook not in _agent_status(node).hooks:
        raise NotApplicable(f"it has no {hook} hook")
    drivers = node.drivers()
    resources = [name for name in node.resources() if name.split("/")[0] not in drivers]
    used, reason = False, "it has no device"
    node.set_hook_mode(mode)
    try:
        for name in (*drivers, *resources[:3]):
            try:
                await (new_prepared_claim(node, name) if name in drivers else deviceplugins.start_pod(node, name))
                used = True
            except (NotApplicable, PodFailure) as error:
                reason = f"no pod could have a device: {error}"
            await node.delete_pods()
    finally:
        node.set_hook_mode("")
    if not used:
        raise NotApplicable(reason)


async def prepare_hook_repeats(node: SimulatedNode, _: str) -> str:
    await _run_pods(node, "prepare", "prepare-twice")
    return "prepare ran twice for one allocation"


async def release_hook_repeats(node: SimulatedNode, _: str) -> str:
    await _run_pods(node, "release", "release-twice")
    return "release ran twice for one allocation"


async def release_hook_without_prepare(node: SimulatedNode, _: str) -> str:
    await _run_pods(node, "release", "release-alone")
    return "release ran for an allocation that prepare had not touched"


def _ids(node: SimulatedNode) -> set[str]:
    return {id for ids in _agent_status(node).ids.values() for id in ids}


async def stable_ids(node: SimulatedNode, _: str) -> str:
    if not (before := _ids(node)):
        raise NotApplicable("it has no device")
    await node.kill_plugin()
    await node.start_plugin()
    await startup.starts(node, "")
    if (after := _ids(node)) != before:
        gone, new = short_list(sorted(before - after)) or "nothing", short_list(sorted(after - before)) or "nothing"
        raise Failed(f"after a restart, {gone} was gone and {new} was new")
    return f"{len(before)} IDs were the same after a restart"


_OUT = "The device stays out of service"
RULES = [
    Rule("prepare-hook-repeats", "plugin", prepare_hook_repeats, "After a crash or a reboot, the pod cannot start."),
    Rule("release-hook-repeats", "plugin", release_hook_repeats, f"{_OUT} after a crash during its release."),
    Rule("release-hook-without-prepare", "plugin", release_hook_without_prepare, f"{_OUT} after a failed prepare."),
    Rule("stable-ids", "plugin", stable_ids, "After a restart, a held device looks free and is given out twice."),
]
