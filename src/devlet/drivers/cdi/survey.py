"""Lists the kinds of the CDI specs on this machine for `devlet devices`, each with the config that would offer it."""

import re
from collections.abc import Sequence

import yaml

import devlet
from devlet.drivers.cdi.units import by_kind, units
from devlet.hardware.cdi import SpecReader
from devlet.model.extensions import SurveyLine
from devlet.model.names import printable

_SHOWN = 4


def survey(host: devlet.Host) -> list[SurveyLine]:
    specs, found = SpecReader(host).read(), list[SurveyLine]()
    for kind, devices in sorted(by_kind(specs.devices.values()).items()):
        if own := units(host, devices):
            names = sorted(unit.aliases[0].name for unit in own)
            more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
            nodes = tuple(sorted({printable(path) for unit in own for path in unit.nodes}))
            resource = "-".join(re.findall("[a-z0-9]+", kind.partition("/")[2].lower()))[:50].rstrip("-")
            if any(each.resource == resource for each in found):
                resource += f"-{len(found) + 1}"
            found.append(
                SurveyLine("cdi", f"{kind}: {', '.join(names[:_SHOWN])}{more}", nodes, resource, {"kind": kind})
            )
    for place, problem in specs.problems.items():
        found.append(SurveyLine("cdi", printable(place), (), "unusable", {}, f"{printable(place)}: {problem}"))
    return found


def example_entry(found: Sequence[SurveyLine]) -> str:
    resources = {each.resource: each.config for each in found if each.config}
    if not resources:
        return "# No CDI spec on this machine can be used."
    entry = {"type": "cdi", "name": "cdi.example.com", "resources": resources}
    return yaml.safe_dump([entry], default_flow_style=None, sort_keys=False, width=2**20).rstrip()
