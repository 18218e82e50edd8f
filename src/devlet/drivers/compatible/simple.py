"""Stands in for simple-device-plugin, which offers a fixed number of pretend devices for tests.

This module reads that plugin's config file and serves the same resource name, device IDs, variables and annotations,
so that its pods run unchanged.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec

import devlet
from devlet.drivers.compatible.naming import name_for_one_resource
from devlet.model import names
from devlet.model.extensions import BaseEntry, Document
from devlet.model.schema import Invalid, decode, fields_of, shape_of


class SimpleSettings(msgspec.Struct, frozen=True):
    """simple-device-plugin's keys, with the defaults of its Makefile."""

    resource_name: str = "example.com/simple-device"
    number_devices_on_node: Annotated[int, msgspec.Meta(ge=0, le=10_000)] = 2
    plugin_name: str = ""
    """The name of the plugin's socket. Only the kubelet sees that name, so devlet ignores it."""
    device_id_prefix: str = msgspec.field(default="simple-device", name="deviceIDPrefix")
    env_prefix: str = ""
    annotation_prefix: str = ""
    device_file_prefix: str = ""


class SimpleDevicePlugin(devlet.Driver[None]):
    """Like the original, this driver names a device file for each device but does not create it."""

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


def read(document: Document) -> list[BaseEntry]:
    settings: SimpleSettings = decode(shape_of(SimpleSettings), document.root)
    values = {key: getattr(settings, field.name) for key, field in fields_of(SimpleSettings).items()}
    domain, _, resource = settings.resource_name.partition("/")
    if problem := names.domain_problem(domain) or names.resource_problem(resource):
        fix = problem if resource else "write it like 'example.com/simple-device'"
        raise Invalid(("resourceName",), f"{settings.resource_name!r:.80} cannot be a resource's name; {fix}")
    for key, value in values.items():
        if key.endswith("Prefix") and not re.fullmatch(r"[^\0=]{0,253}", value):
            raise Invalid((key,), f"{key} is {value!r:.80}; use at most 253 characters, without '='")
    place = document.place()
    warnings = tuple(
        f"{place}: {key} is not set, so it is {values[key]!r}"
        for key in ("resourceName", "numberDevicesOnNode", "deviceIDPrefix")
        if key not in document.root
    )
    name = name_for_one_resource(resource, domain)
    return [
        BaseEntry(
            driver=SimpleDevicePlugin, name=name, domain=domain, settings=settings, place=place, warnings=warnings
        )
    ]
