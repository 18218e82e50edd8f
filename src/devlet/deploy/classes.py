"""DeviceClasses: one for each resource, or one for a whole driver whose resources come and go."""

import json
from collections.abc import Iterator

from devlet.deploy.install import Install, Object
from devlet.model.allocation import DRA
from devlet.model.errors import ConfigError
from devlet.model.names import dns_label, is_dns_subdomain

DRA_VERSION = "resource.k8s.io/v1"


def class_name(driver: str, resource: str | None) -> str:
    """Claims store these: never change it."""
    if resource is None:
        return driver
    return f"{resource if is_dns_subdomain(resource) else dns_label(resource)}.{driver}"


def _selector(driver: str, resource: str | None) -> str:
    ours = f"device.driver == {json.dumps(driver)}"
    if resource is None:
        return ours
    return f"{ours} && device.attributes[{json.dumps(driver)}].resource == {json.dumps(resource)}"


def device_classes(install: Install) -> Iterator[Object]:
    wanted: dict[str, tuple[str, str | None]] = {}
    for needs in install.serving(DRA):
        driver = needs.entry.name
        for resource in needs.resources or (None,):
            name = class_name(driver, resource)
            if (other := wanted.setdefault(name, (driver, resource))) != (driver, resource):
                clash = f"{driver} and {other[0]} would both have a DeviceClass named {name}"
                raise ConfigError(f"{needs.entry.place}: {clash}; rename a driver or a resource")
    for name, owner in sorted(wanted.items()):
        spec = {"selectors": [{"cel": {"expression": _selector(*owner)}}]}
        yield install.cluster_wide(DRA_VERSION, "DeviceClass", name, spec=spec)
