"""The devices of one resource, whole and in parts."""

import math
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from fractions import Fraction

import devlet
from devlet.drivers.mock.settings import WHOLE, MockResource, filled_in

_UNITS = {1024: ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"), 1000: ("n", "u", "m", "", "k", "M", "G", "T", "P", "E")}


def part_of(amount: str | int, parts: int) -> str:
    """A quantity divided. What does not divide evenly is rounded down in the next smaller unit."""
    number, unit = re.split("(?<=[0-9.])(?=[A-Za-z]*$)", str(amount))
    part, step = Fraction(number) / parts, 1024 if unit.endswith("i") else 1000
    if part.denominator > 1 and (place := _UNITS[step].index(unit)):
        part, unit = part * step, _UNITS[step][place - 1]
    return f"{math.floor(part)}{unit}"


def _edits(id: str) -> devlet.Edits:
    return devlet.Edits(device_nodes=[devlet.DeviceNode("/dev/null", f"/dev/mock/{id}")])


def family(name: str, resource: MockResource, node: str, index: int) -> Iterator[devlet.Device]:
    """One device, then its parts."""
    id = f"{name}-{index}"
    whole = devlet.Device(
        id=id,
        resource=name,
        attributes=filled_in(resource.attributes, node, index),
        capacity=resource.capacity,
        shares=resource.shares,
        numa_node=resource.numa_node_of(index),
        edits=_edits(id),
        occupies=(),
        data=resource.report and {"report": filled_in(asdict(resource.report), node, index)},
    )
    if not resource.partitions:
        yield whole
        return
    total = math.lcm(*resource.partitions.values())
    counter = devlet.Counter(id, "parts", total)
    yield (whole := replace(whole, attributes={**whole.attributes, WHOLE: id}, consumes={counter: total}))
    for part, kind in resource.parts(id):
        count = resource.partitions[kind]
        yield replace(
            whole,
            id=part,
            resource=f"{name}-{kind}",
            capacity={key: part_of(amount, count) for key, amount in resource.capacity.items()},
            edits=_edits(part),
            consumes={counter: total // count},
        )
