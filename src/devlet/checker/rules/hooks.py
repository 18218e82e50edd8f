"""What devlet asks of its own drivers."""

from devlet.checker.bench import Bench
from devlet.checker.claiming import prepared
from devlet.checker.inside import Inside
from devlet.checker.rules import deviceplugins, startup
from devlet.checker.verdicts import Failed, NotApplicable, Rule, some
from devlet.sim.objects import PodFailure


def _inside(bench: Bench) -> Inside:
    if bench.inside is None:
        raise NotApplicable("it is for devlet drivers that are given as a class or a config")
    return bench.inside


async def _use(bench: Bench, hook: str, mode: str) -> None:
    """One pod's life for each driver, by claim if it can be. The probe tells of any hook that fails meanwhile."""
    if hook not in _inside(bench).hooks:
        raise NotApplicable(f"it has no {hook} hook")
    drivers = bench.drivers()
    resources = [name for name in bench.resources() if name.split("/")[0] not in drivers]
    used, reason = False, "it has no device"
    bench.set_mode(mode)
    try:
        for name in (*drivers, *resources[:3]):
            try:
                await (prepared(bench, name) if name in drivers else deviceplugins.start_pod(bench, name))
                used = True
            except (NotApplicable, PodFailure) as error:
                reason = f"no pod could have a device: {error}"
            await bench.delete_pods()
    finally:
        bench.set_mode("")
    if not used:
        raise NotApplicable(reason)


async def prepare_hook_repeats(bench: Bench, _: str) -> str:
    await _use(bench, "prepare", "prepare-twice")
    return "prepare ran twice for one allocation"


async def release_hook_repeats(bench: Bench, _: str) -> str:
    await _use(bench, "release", "release-twice")
    return "release ran twice for one allocation"


async def release_hook_without_prepare(bench: Bench, _: str) -> str:
    await _use(bench, "release", "release-alone")
    return "release ran for an allocation that prepare had not touched"


def _ids(bench: Bench) -> set[str]:
    return {id for ids in _inside(bench).ids.values() for id in ids}


async def stable_ids(bench: Bench, _: str) -> str:
    if not (before := _ids(bench)):
        raise NotApplicable("it has no device")
    await bench.kill_plugin()
    await bench.start_plugin()
    await startup.starts(bench, "")
    if (after := _ids(bench)) != before:
        gone, new = some(sorted(before - after)) or "nothing", some(sorted(after - before)) or "nothing"
        raise Failed(f"after a restart, {gone} was gone and {new} was new")
    return f"{len(before)} IDs were the same after a restart"


_OUT = "The device stays out of service"
RULES = [
    Rule("prepare-hook-repeats", "plugin", prepare_hook_repeats, "After a crash or a reboot, the pod cannot start."),
    Rule("release-hook-repeats", "plugin", release_hook_repeats, f"{_OUT} after a crash during its release."),
    Rule("release-hook-without-prepare", "plugin", release_hook_without_prepare, f"{_OUT} after a failed prepare."),
    Rule("stable-ids", "plugin", stable_ids, "After a restart, a held device looks free and is given out twice."),
]
