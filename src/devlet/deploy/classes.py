"""The DeviceClasses through which claims ask for a driver's devices under DRA.

A driver that lists its `fixed_resources` gets one class for each resource. A driver that learns its resources on the
node gets one class for all its devices, and one for each resource in the config's `extendedResources`. A driver
that replaces another also gets the other's classes.

A config is refused if two classes would share a name, or if DRA and the Device Plugin API would both serve one
extended resource.
"""

import json
from collections.abc import Iterator, Mapping

from devlet.agent.placement import served_twice
from devlet.deploy.install import Install, Object
from devlet.deploy.needs import DriverNeeds
from devlet.model.allocation import DEVICE_PLUGIN, DRA
from devlet.model.errors import ConfigError
from devlet.model.names import dns_label, is_dns_subdomain


def class_name(driver: str, resource: str | None) -> str:
    """Users' claims refer to these names, so they must never change. With no resource, the class is the driver's."""
    if resource is None:
        return driver
    return f"{resource if is_dns_subdomain(resource) else dns_label(resource)}.{driver}"


def _selector(driver: str, attributes: Mapping[str, str]) -> str:
    name = json.dumps(driver)
    tests = (f"device.attributes[{name}].{key} == {json.dumps(value)}" for key, value in attributes.items())
    return " && ".join([f"device.driver == {name}", *tests])


def _classes_of(needs: DriverNeeds) -> list[tuple[str, Mapping[str, str]]]:
    """Each class's name, with the attributes that it selects on."""
    entry, replaced = needs.entry, needs.entry.replaced
    # Claims that were written for the other driver name it in their selectors, so its classes need its name.
    others = replaced.classes if replaced and replaced.name == entry.name else {}
    resources = needs.fixed_resources or entry.extended_resources
    own = [(class_name(entry.name, each), {"resource": each}) for each in resources]
    if not needs.fixed_resources and entry.name not in others:
        own.append((entry.name, {}))
    return [*own, *others.items()]


def _extended_names(install: Install) -> dict[str, str]:
    """The extended resource name, such as example.com/gpu, that the config gives to each class, by class name."""
    found: dict[str, str] = {}
    for needs in install.serving(DRA):
        entry = needs.entry
        for resource, name in entry.extended_resources.items():
            place, device_class = f"{entry.place}: extendedResources", class_name(entry.name, resource)
            if install.resource_api == "v1alpha3":
                raise ConfigError(f"{place} needs Kubernetes 1.34, but --resource-api is v1alpha3; remove the key")
            if needs.fixed_resources and resource not in needs.fixed_resources:
                raise ConfigError(f"{place} names {resource!r}; use one of {', '.join(needs.fixed_resources)}")
            domain, _, short_name = name.partition("/")
            for other in install.serving(DEVICE_PLUGIN):
                if other.entry.domain == domain and short_name in (other.fixed_resources or (short_name,)):
                    raise served_twice(entry, name, other.entry)
            if found.setdefault(device_class, name) != name:
                raise ConfigError(
                    f"{place} gives {name} to the class {device_class}, which has {found[device_class]}; keep one"
                )
            if list(found.values()).count(name) > 1:
                raise ConfigError(f"{place} gives {name} to a second class, but only one can have it; keep one")
    return found


def device_classes(install: Install) -> Iterator[Object]:
    # The driver and the attributes that each class selects, by class name.
    owners: dict[str, tuple[str, Mapping[str, str]]] = {}
    for needs in install.serving(DRA):
        driver = needs.entry.name
        for name, attributes in _classes_of(needs):
            if (other := owners.setdefault(name, (driver, attributes))) != (driver, attributes):
                clash = f"{driver} and {other[0]} would both have a DeviceClass named {name}"
                raise ConfigError(f"{needs.entry.place}: {clash}; rename a driver or a resource")
    extended = _extended_names(install)
    for name, owner in sorted(owners.items()):
        spec: Object = {"selectors": [{"cel": {"expression": _selector(*owner)}}]}
        if name in extended:
            spec["extendedResourceName"] = extended[name]
        yield install.cluster_wide(f"resource.k8s.io/{install.resource_api}", "DeviceClass", name, spec=spec)
