"""The mock driver: pretend devices, made entirely from its settings.

A container gets /dev/null under the name /dev/mock/<id>, and variables that list its devices and show its claim's
parameters, which can be anything and have no other effect. The settings can make the hooks slow or make them fail, and
`devlet mock` can fail or unplug a device while the agent runs. A partitioned device and its parts draw on one counter,
so a pod cannot get a part while another pod has the whole.
"""

import asyncio
import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import devlet
from devlet.drivers.mock.manual_changes import ManualChanges
from devlet.drivers.mock.settings import WHOLE, HookBehaviour, MockResource, MockSettings, filled_in, variable_name
from devlet.model.extensions import DeclaresSize, HandlesCommands, Size

log = logging.getLogger(__name__)

_UNITS = {1024: ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"), 1000: ("n", "u", "m", "", "k", "M", "G", "T", "P", "E")}
# Linux starts no program that has a variable of over 128 KiB (MAX_ARG_STRLEN in execve(2)).
_PARAMS_BYTES_LIMIT = 64 * 1024

Params = dict[str, Any]


class Mock(devlet.Driver[Params], HandlesCommands, DeclaresSize):
    settings: MockSettings

    @classmethod
    def size_of(cls, settings: MockSettings) -> Size:
        resources = settings.resources.values()
        return Size(
            resources=sum(1 + len(each.partitions) for each in resources),
            devices=sum(each.devices for each in resources),
            shares=sum(each.devices * each.shares for each in resources),
        )

    @property
    def fixed_resources(self) -> Sequence[str]:  # type: ignore[override]
        return tuple(each for name, resource in self.settings.resources.items() for each in resource.resources(name))

    @property
    def _changes_file(self) -> Path:
        return self.host.path(f"{self.host.directory}/mishaps.json")

    def manifests(self) -> devlet.Manifests:
        return devlet.Manifests(mounts=[devlet.Mount("/dev", read_only=True)])

    def discover(self) -> Iterator[devlet.Device]:
        settings, changes = self.settings, ManualChanges.read(self._changes_file)
        for name, resource in settings.resources.items():
            for index in range(resource.count):
                whole = f"{name}-{index}"
                for device in _whole_and_parts(name, resource, self.host.name, index):
                    if changes.unplugged.isdisjoint((whole, device.id)):
                        fault = changes.fault(settings, device.id) or changes.fault(settings, whole)
                        yield replace(device, fault=fault) if fault else device

    def handle_command(self, command: str, arguments: Mapping[str, Any]) -> None:
        match command, arguments:
            case "mock", {"action": str(action), "device": str(id), "reason": str(reason)}:
                changes = ManualChanges.read(self._changes_file)
                changes.apply(self.settings, action, id, reason)
                changes.write(self._changes_file)
                self.changed()
                log.info("devlet mock: %s %s", action, id)
            case _:
                raise ValueError(f"this agent does not know the command {command!r:.40}; it may be of an older release")

    async def prepare(self, allocation: devlet.Allocation[Params]) -> devlet.Edits:
        await self._act_as_configured("prepare", allocation)
        ids: dict[str, list[str]] = defaultdict(list)
        granted: dict[str, float] = defaultdict(int)
        for device in allocation.devices:
            ids[variable_name(device.resource)].append(device.id)
            for name, amount in allocation.consumed.get(device.id, {}).items():
                granted[variable_name(device.resource, "capacity", name)] += amount
            if device.data:
                allocation.report(device, **device.data["report"])
        amounts = {name: str(round(amount, 9)).removesuffix(".0") for name, amount in granted.items()}
        return devlet.Edits(
            env=_params_variables(allocation) | amounts | {name: ",".join(sorted(held)) for name, held in ids.items()}
        )

    async def release(self, allocation: devlet.Allocation[Params]) -> None:
        await self._act_as_configured("release", allocation)

    async def _act_as_configured(self, hook: str, allocation: devlet.Allocation[Params]) -> None:
        held = {device.resource for device in allocation.devices}
        for name, resource in self.settings.resources.items():
            if held.isdisjoint(resource.resources(name)):
                continue
            behaviour: HookBehaviour = getattr(resource, hook)
            if behaviour.seconds:
                await asyncio.sleep(behaviour.seconds)
            if behaviour.error:
                raise devlet.Rejected(behaviour.error)
            if (failed := allocation.state.get(key := f"{name}/{hook}", 0)) < behaviour.failures:
                await allocation.update_state({key: failed + 1})
                raise devlet.NotYet(f"this is mock failure {failed + 1} of {behaviour.failures}")


def _params_variables(allocation: devlet.Allocation[Params]) -> dict[str, str]:
    """A pod's author writes the parameters, so they become one value in JSON, and never a variable's name."""
    if not allocation.params:
        return {}
    text = json.dumps(allocation.params, sort_keys=True, separators=(",", ":"))
    if len(text) > _PARAMS_BYTES_LIMIT:
        raise devlet.Rejected(f"the parameters take {len(text)} bytes in all; keep them within {_PARAMS_BYTES_LIMIT}")
    return {variable_name(device.resource, "params"): text for device in allocation.devices}


def part_of(amount: str | int, parts: int) -> str:
    """Divide a Kubernetes quantity. If it does not divide evenly, round it down in the next smaller unit."""
    number, unit = re.split("(?<=[0-9.])(?=[A-Za-z]*$)", str(amount))
    part, step = Fraction(number) / parts, 1024 if unit.endswith("i") else 1000
    if part.denominator > 1 and (place := _UNITS[step].index(unit)):
        part, unit = part * step, _UNITS[step][place - 1]
    return f"{math.floor(part)}{unit}"


def _edits(id: str) -> devlet.Edits:
    return devlet.Edits(device_nodes=[devlet.DeviceNode("/dev/null", f"/dev/mock/{id}")])


def _whole_and_parts(name: str, resource: MockResource, node: str, index: int) -> Iterator[devlet.Device]:
    """Yield device number `index` of the resource `name`, and then each of its parts."""
    id = f"{name}-{index}"
    whole = devlet.Device(
        id=id,
        resource=name,
        attributes=filled_in(resource.attributes, node, index),
        capacity=resource.capacity,
        shares=resource.shares,
        numa_node=resource.numa_node_of(index),
        edits=_edits(id),
        occupies=(),  # every mock device is /dev/null, which must not count as shared hardware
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
