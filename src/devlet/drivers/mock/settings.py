"""What a config can say of pretend hardware."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

DEVICES_LIMIT = 10_000
# Under the Device Plugin API each resource is a socket and a server.
RESOURCES_LIMIT = 256
# The kubelet takes a list of 4 MiB for each resource.
SHARES_LIMIT = 50_000
WHOLE = "whole"
"""The attribute that a partitioned device has in common with its parts."""

Count = Annotated[int, Meta(ge=0, le=DEVICES_LIMIT)]
NumaNode = Annotated[int, Meta(ge=0, le=1023)]
Attributes = Mapping[str, str | int | bool]
Partitions = Annotated[Mapping[str, Annotated[int, Meta(ge=1, le=32)]], Meta(max_length=8)]
Reason = Annotated[str, Meta(min_length=1, max_length=1024)]


def variable(*words: str) -> str:
    return re.sub("[^A-Z0-9]", "_", "_".join(("mock", *words)).upper())


def filled_in(values: Mapping[str, Any], node: str, index: int) -> dict[str, Any]:
    def fill(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: fill(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [fill(item) for item in value]
        return value.replace("{index}", str(index)).replace("{node}", node) if isinstance(value, str) else value

    return dict(fill(values))


@dataclass(frozen=True)
class Conduct:
    """How a hook behaves."""

    seconds: Annotated[float, Meta(ge=0, le=3600)] = 0
    failures: Annotated[int, Meta(ge=0)] = 0
    error: Reason | None = None


@dataclass(frozen=True)
class Report:
    """The arguments of `Allocation.report`."""

    data: Mapping[str, Any] | None = None
    interface_name: str | None = None
    ips: Sequence[str] = ()
    hardware_address: str | None = None


@dataclass(frozen=True)
class MockResource:
    count: Count = 1
    attributes: Attributes = field(default_factory=dict)
    capacity: Mapping[str, str | int] = field(default_factory=dict)
    shares: Annotated[int, Meta(ge=1, le=DEVICES_LIMIT)] = 1
    partitions: Partitions = field(default_factory=dict)
    numa_node: NumaNode | Annotated[tuple[NumaNode, ...], Meta(min_length=1)] | None = None
    prepare: Conduct = Conduct()
    release: Conduct = Conduct()
    report: Report | None = None

    def __post_init__(self) -> None:
        if self.partitions and WHOLE in self.attributes:
            raise ValueError(f"attributes.{WHOLE}: with partitions, the mock sets this one; choose another name")
        if (shares := self.count * max(self.partitions.values(), default=1) * self.shares) > SHARES_LIMIT:
            raise ValueError(f"shares: this makes {shares} shares of one resource; keep to {SHARES_LIMIT}")

    def numa_node_of(self, index: int) -> int | None:
        nodes = self.numa_node
        return nodes[index * len(nodes) // self.count] if isinstance(nodes, tuple) else nodes

    def resources(self, name: str) -> list[str]:
        return [name, *(f"{name}-{kind}" for kind in self.partitions)]

    def parts(self, whole: str) -> Iterator[tuple[str, str]]:
        """The id and kind of each part of a device."""
        for kind, count in self.partitions.items():
            for index in range(count):
                yield f"{whole}-{kind}-{index}", kind


@dataclass(frozen=True)
class MockSettings:
    resources: Annotated[Mapping[str, MockResource], Meta(min_length=1, max_length=RESOURCES_LIMIT)]
    faults: Mapping[str, Reason] = field(default_factory=dict)

    def __post_init__(self) -> None:
        total = 0
        owners: dict[str, str] = {}
        for name, resource in self.resources.items():
            if (total := total + resource.count * (1 + sum(resource.partitions.values()))) > DEVICES_LIMIT:
                raise ValueError(f"resources.{name}: this makes {total} devices; keep to {DEVICES_LIMIT} in all")
            for each in map(variable, resource.resources(name)):
                if each in owners:
                    clash = f"its variable {each} is also that of {owners[each]!r}"
                    raise ValueError(f"resources.{name}: {clash}; rename one")
                owners[each] = name
            if len(owners) > RESOURCES_LIMIT:
                raise ValueError(f"resources.{name}: this makes {len(owners)} resources; keep to {RESOURCES_LIMIT}")
        ids = self.wholes()
        for id in self.faults:
            if id not in ids:
                raise ValueError(f"faults.{id}: there is no such device; ids are like {next(iter(ids), 'gpu-0')!r}")

    def wholes(self) -> dict[str, str]:
        """For each device's id, that of the whole: its own, unless it is a part."""
        found: dict[str, str] = {}
        for name, resource in self.resources.items():
            for whole in (f"{name}-{index}" for index in range(resource.count)):
                for id in (whole, *(id for id, _ in resource.parts(whole))):
                    if id in found:
                        raise ValueError(f"resources.{name}: two devices would have the id {id}; rename a resource")
                    found[id] = whole
        return found
