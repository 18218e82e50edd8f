"""The settings of the mock driver: which pretend devices exist, and how their hooks behave.

A real driver's devices are checked against Kubernetes' limits when they are discovered. Mock devices are described
entirely in the file, so they are checked while it loads. A ValueError that starts with a key is reported at that key's
line. A device with `partitions` is offered both whole and in parts, like a GPU that can be split.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from devlet.model import checks
from devlet.model.allocation import checked_report
from devlet.model.names import resource_problem

DEVICES_LIMIT = 10_000
# Under the Device Plugin API each resource needs its own socket and server.
RESOURCES_LIMIT = 256
# The kubelet accepts a device list of at most 4 MiB for each resource, and each share is an item of it.
SHARES_LIMIT = 50_000
# Each device keeps a copy of its report. This limits the copies of one entry together.
REPORT_BYTES_LIMIT = 2 * 2**20
WHOLE = "whole"
"""The attribute that holds the id of the whole device, on that device and on each of its parts."""

Count = Annotated[int, Meta(ge=0, le=DEVICES_LIMIT)]
NumaNode = Annotated[int, Meta(ge=0, le=1023)]
Attributes = Mapping[str, str | int | bool]
Partitions = Annotated[Mapping[str, Annotated[int, Meta(ge=1, le=32)]], Meta(max_length=8)]
Reason = Annotated[str, Meta(min_length=1, max_length=1024)]


def variable_name(*words: str) -> str:
    """Return the name of an environment variable that a container gets, such as MOCK_GPU."""
    return re.sub("[^A-Z0-9]", "_", "_".join(("mock", *words)).upper())


def filled_in(values: Mapping[str, Any], node: str, index: int) -> dict[str, Any]:
    """Replace `{node}` and `{index}` in every text of `values`, however deeply it is nested."""

    def fill(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: fill(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [fill(item) for item in value]
        return value.replace("{index}", str(index)).replace("{node}", node) if isinstance(value, str) else value

    return dict(fill(values))


def _refuse_unpublishable(key: str, problem: str | None) -> None:
    if problem:
        raise ValueError(f"{key}: this cannot be published; {problem}")


@dataclass(frozen=True)
class HookBehaviour:
    """A hook takes `seconds`. It then always fails with `error`, or else asks to be retried `failures` times."""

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
    prepare: HookBehaviour = HookBehaviour()
    release: HookBehaviour = HookBehaviour()
    report: Report | None = None

    def __post_init__(self) -> None:
        if self.partitions and WHOLE in self.attributes:
            raise ValueError(f"attributes.{WHOLE}: with partitions, the mock sets this one; choose another name")
        if (shares := self.count * max(self.partitions.values(), default=1) * self.shares) > SHARES_LIMIT:
            raise ValueError(f"shares: this makes {shares} shares of one resource; keep to {SHARES_LIMIT}")
        if (count := len(self.attributes) + len(self.capacity) + bool(self.partitions)) > checks.ATTRIBUTES_LIMIT:
            raise ValueError(f"it has {count} attributes and capacities; keep at most {checks.ATTRIBUTES_LIMIT}")
        # The node's name is not known yet, so the checks use the shortest name that it could have.
        for key, value in filled_in(self.attributes, node="n", index=self.last_index).items():
            _refuse_unpublishable(f"attributes.{key}", checks.attribute_problem(key, value))
        for key, value in self.capacity.items():
            _refuse_unpublishable(f"capacity.{key}", checks.capacity_problem(key, value))
        for kind in self.partitions:
            _refuse_unpublishable(f"partitions.{kind}", resource_problem(kind))
        if self.report:
            try:
                checked_report(**filled_in(asdict(self.report), node="n", index=self.last_index))
            except ValueError as error:
                _refuse_unpublishable("report", str(error))

    @property
    def devices(self) -> int:
        """How many devices there are, whole ones and parts."""
        return self.count * (1 + sum(self.partitions.values()))

    @property
    def last_index(self) -> int:
        return max(self.count - 1, 0)

    def numa_node_of(self, index: int) -> int | None:
        """With a list of NUMA nodes, the devices are divided evenly among them, in order."""
        nodes = self.numa_node
        return nodes[index * len(nodes) // self.count] if isinstance(nodes, tuple) else nodes

    def resources(self, name: str) -> list[str]:
        """Return the resource of the whole devices, which is `name`, and that of each kind of part."""
        return [name, *(f"{name}-{kind}" for kind in self.partitions)]

    def parts(self, whole: str) -> Iterator[tuple[str, str]]:
        """Yield the id and the kind of each part of the device whose id is `whole`."""
        for kind, count in self.partitions.items():
            for index in range(count):
                yield f"{whole}-{kind}-{index}", kind


@dataclass(frozen=True)
class MockSettings:
    resources: Annotated[Mapping[str, MockResource], Meta(min_length=1, max_length=RESOURCES_LIMIT)]
    faults: Mapping[str, Reason] = field(default_factory=dict)

    def __post_init__(self) -> None:
        total = report_bytes = 0
        owners: dict[str, str] = {}
        for name, resource in self.resources.items():
            for each in resource.resources(name):
                if problem := resource_problem(each):
                    raise ValueError(f"resources.{name}: {each!r:.80} cannot be a resource's name; {problem}")
            if resource.partitions:
                longest_id = f"{name}-{resource.last_index}"
                _refuse_unpublishable(f"resources.{name}", checks.attribute_problem(WHOLE, longest_id))
            if (total := total + resource.devices) > DEVICES_LIMIT:
                raise ValueError(f"resources.{name}: this makes {total} devices; keep to {DEVICES_LIMIT} in all")
            report_bytes += resource.devices * len(json.dumps(asdict(resource.report))) if resource.report else 0
            if report_bytes > REPORT_BYTES_LIMIT:
                raise ValueError(f"resources.{name}: the devices' reports take over 2 MiB in all; report less")
            for each in map(variable_name, resource.resources(name)):
                if each in owners:
                    clash = f"its variable {each} is also that of {owners[each]!r}"
                    raise ValueError(f"resources.{name}: {clash}; rename one")
                owners[each] = name
            if len(owners) > RESOURCES_LIMIT:
                raise ValueError(f"resources.{name}: this makes {len(owners)} resources; keep to {RESOURCES_LIMIT}")
        ids = self.whole_ids()
        for id in self.faults:
            if id not in ids:
                raise ValueError(f"faults.{id}: there is no such device; ids are like {next(iter(ids), 'gpu-0')!r}")

    def whole_ids(self) -> dict[str, str]:
        """Map the id of each device to the id of the whole device. That is its own id, unless it is a part."""
        found: dict[str, str] = {}
        for name, resource in self.resources.items():
            for whole in (f"{name}-{index}" for index in range(resource.count)):
                for id in (whole, *(id for id, _ in resource.parts(whole))):
                    if id in found:
                        raise ValueError(f"resources.{name}: two devices would have the id {id}; rename a resource")
                    found[id] = whole
        return found
