"""The pretend hardware of simple-device-plugin."""

from collections.abc import Iterator, Sequence

import msgspec

import devlet
from devlet.drivers.mock.settings import Count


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
