"""DeviceClasses: one for each resource, or one for a whole driver whose resources come and go."""

import json
from collections.abc import Iterator, Sequence

from devlet.agent.placement import served_twice
from devlet.deploy.install import Install, Object
from devlet.model.allocation import DEVICE_PLUGIN, DRA
from devlet.model.errors import ConfigError
from devlet.model.names import dns_label, is_dns_subdomain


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


def _extended_names(install: Install) -> dict[str, str]:
    """By class."""
    found: dict[str, str] = {}
    for needs in install.serving(DRA):
        entry = needs.entry
        for resource, name in entry.extended_resources.items():
            place, of = f"{entry.place}: extendedResources", class_name(entry.name, resource)
            if install.resource_api == "v1alpha3":
                raise ConfigError(f"{place} needs Kubernetes 1.34, which has no classes in v1alpha3; remove the key")
            if needs.resources and resource not in needs.resources:
                raise ConfigError(f"{place} names {resource!r}; use one of {', '.join(needs.resources)}")
            domain, _, bare = name.partition("/")
            for other in install.serving(DEVICE_PLUGIN):
                if other.entry.domain == domain and bare in (other.resources or (bare,)):
                    raise served_twice(entry, name, other.entry)
            if found.setdefault(of, name) != name:
                raise ConfigError(f"{place} calls the class {of} {name}, but it is {found[of]} already; keep one")
            if list(found.values()).count(name) > 1:
                raise ConfigError(f"{place} gives {name} to a second class, and only one would have it; keep one")
    return found


def device_classes(install: Install) -> Iterator[Object]:
    wanted: dict[str, tuple[str, str | None]] = {}
    for needs in install.serving(DRA):
        driver = needs.entry.name
        resources: Sequence[str | None] = needs.resources or [None, *needs.entry.extended_resources]
        for resource in resources:
            name = class_name(driver, resource)
            if (other := wanted.setdefault(name, (driver, resource))) != (driver, resource):
                clash = f"{driver} and {other[0]} would both have a DeviceClass named {name}"
                raise ConfigError(f"{needs.entry.place}: {clash}; rename a driver or a resource")
    extended = _extended_names(install)
    for name, owner in sorted(wanted.items()):
        spec: Object = {"selectors": [{"cel": {"expression": _selector(*owner)}}]}
        if name in extended:
            spec["extendedResourceName"] = extended[name]
        yield install.cluster_wide(f"resource.k8s.io/{install.resource_api}", "DeviceClass", name, spec=spec)
