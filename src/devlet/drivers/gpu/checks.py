"""Turns what the `gpu` driver has found into lines of `devlet doctor`.

A maker words each problem as "cause; fix". A GPU that is left out on purpose is not a problem.
"""

from collections.abc import Sequence

from devlet.drivers.gpu.maker import LeftOut
from devlet.model.device import Device, Skipped
from devlet.model.doctor import Result, finding, ok
from devlet.model.names import short_list

_CHECK = "gpus"


def check_gpus(driver: str, found: Sequence[Device | Skipped]) -> list[Result]:
    problems: dict[str, list[str]] = {}
    for each in found:
        if isinstance(each, Device) and each.fault:
            problems.setdefault(each.fault, []).append(each.id)
        elif isinstance(each, Skipped) and not isinstance(each, LeftOut):
            problems.setdefault(each.reason, []).append(each.name)
    healthy = sum(isinstance(each, Device) and not each.fault for each in found)
    results = [ok(_CHECK, f"{driver}: usable devices: {healthy}")] if healthy or not problems else []
    for problem, names in problems.items():
        cause, _, fix = problem.rpartition("; ") if "; " in problem else (problem, "", "look for its errors in dmesg")
        results.append(finding(_CHECK, f"{driver}: {short_list(names)}: {cause}", fix))
    return results
