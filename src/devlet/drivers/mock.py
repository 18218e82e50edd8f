"""Pretend hardware, for testing schedulers, quotas and charts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import msgspec
from msgspec import Meta

import devlet

DEVICES_LIMIT = 10_000
# Under the Device Plugin API each resource is a socket and a server.
RESOURCES_LIMIT = 256

Count = Annotated[int, Meta(ge=0, le=DEVICES_LIMIT)]
Attributes = Mapping[str, str | int | bool]


@dataclass(frozen=True)
class MockResource:
    count: Count = 1
    attributes: Attributes = field(default_factory=dict)
    capacity: Mapping[str, str | int] = field(default_factory=dict)
    numa_node: Annotated[int, Meta(ge=0, le=1023)] | None = None


@dataclass(frozen=True)
class MockSettings:
    resources: Annotated[Mapping[str, MockResource], Meta(min_length=1, max_length=RESOURCES_LIMIT)]

    def __post_init__(self) -> None:
        total = 0
        owners: dict[str, str] = {}
        for name, resource in self.resources.items():
            if (total := total + resource.count) > DEVICES_LIMIT:
                raise ValueError(f"resources.{name}: this makes {total} devices; keep to {DEVICES_LIMIT} in all")
            if (owner := owners.setdefault(variable := _variable(name), name)) != name:
                raise ValueError(f"resources.{name}: its variable {variable} is also that of {owner!r}; rename one")


def _variable(resource: str) -> str:
    return "MOCK_" + re.sub("[^A-Z0-9]", "_", resource.upper())


def filled_in(attributes: Attributes, node: str, index: int) -> Attributes:
    return {
        name: value.replace("{index}", str(index)).replace("{node}", node) if isinstance(value, str) else value
        for name, value in attributes.items()
    }


class Mock(devlet.Driver[None]):
    settings: MockSettings

    @property
    def fixed_resources(self) -> Sequence[str]:  # type: ignore[override]
        return tuple(self.settings.resources)

    def manifests(self) -> devlet.Manifests:
        return devlet.Manifests(mounts=[devlet.Mount("/dev", read_only=True)])

    def discover(self) -> Iterator[devlet.Device]:
        for name, resource in self.settings.resources.items():
            for index in range(resource.count):
                yield devlet.Device(
                    id=f"{name}-{index}",
                    resource=name,
                    attributes=filled_in(resource.attributes, self.host.name, index),
                    capacity=resource.capacity,
                    numa_node=resource.numa_node,
                    edits=devlet.Edits(device_nodes=[devlet.DeviceNode("/dev/null", f"/dev/mock/{name}-{index}")]),
                )

    async def prepare(self, allocation: devlet.Allocation[None]) -> devlet.Edits:
        ids: dict[str, list[str]] = {}
        for device in allocation.devices:
            ids.setdefault(_variable(device.resource), []).append(device.id)
        return devlet.Edits(env={variable: ",".join(sorted(held)) for variable, held in ids.items()})


class SimpleSettings(msgspec.Struct, frozen=True):
    """simple-device-plugin's keys, with the defaults of its Makefile."""

    resource_name: str = "example.com/simple-device"
    number_devices_on_node: Count = 2
    plugin_name: str = ""
    """Its socket's name, which nothing but the kubelet sees: unused."""
    device_id_prefix: str = msgspec.field(default="simple-device", name="deviceIDPrefix")
    env_prefix: str = ""
    annotation_prefix: str = ""
    device_file_prefix: str = ""


class SimpleDevicePlugin(devlet.Driver[None]):
    """The devices of simple-device-plugin. As there, device files are named but not created."""

    settings: SimpleSettings

    @property
    def fixed_resources(self) -> Sequence[str]:  # type: ignore[override]
        return [self.settings.resource_name.partition("/")[2]]

    def manifests(self) -> devlet.Manifests:
        return devlet.Manifests(mounts=[devlet.Mount("/dev", read_only=True)])

    def discover(self) -> Iterator[devlet.Device]:
        settings = self.settings
        for index in range(settings.number_devices_on_node):
            name = f"{settings.device_id_prefix}-{self.host.name}-{index}"
            edits = devlet.Edits(
                env={f"{settings.env_prefix}_{name}": f"/dev/{name}"} if settings.env_prefix else {},
                annotations={f"{settings.annotation_prefix}-{name}": ""} if settings.annotation_prefix else {},
                device_nodes=[f"/dev/{settings.device_file_prefix}-{name}"] if settings.device_file_prefix else [],
            )
            yield devlet.Device(id=name, resource=settings.resource_name.partition("/")[2], edits=edits)
