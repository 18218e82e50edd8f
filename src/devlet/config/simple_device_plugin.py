"""A config file of simple-device-plugin, read as it is."""

import re
from dataclasses import replace

from devlet.config.document import Document
from devlet.config.entry import Entry, name_for_one_resource
from devlet.model import names
from devlet.model.schema import Invalid, decode, fields_of, shape_of

_TELLING_KEYS = ("resourceName", "numberDevicesOnNode", "deviceIDPrefix", "pluginName")


def recognises(document: Document) -> bool:
    return "drivers" not in document.root and any(key in document.root for key in _TELLING_KEYS)


def entries(document: Document) -> list[Entry]:
    from devlet.drivers.mock import SimpleDevicePlugin, SimpleSettings

    settings: SimpleSettings = decode(shape_of(SimpleSettings), document.root)
    domain, _, resource = settings.resource_name.partition("/")
    if problem := names.domain_problem(domain) or names.resource_problem(resource):
        fix = problem if resource else "write it like 'example.com/simple-device'"
        raise Invalid(("resourceName",), f"{settings.resource_name!r:.80} cannot be a resource's name; {fix}")
    for key, field in fields_of(SimpleSettings).items():
        if key.endswith("Prefix") and not re.fullmatch(r"[^\0=]{0,253}", prefix := getattr(settings, field.name)):
            raise Invalid((key,), f"{key} is {prefix!r:.80}; use at most 253 characters, without '='")
    entry = Entry(
        driver=SimpleDevicePlugin,
        name=name_for_one_resource(resource, domain),
        domain=domain,
        api="device-plugin",
        settings=settings,
        place=document.place(),
    )
    warnings = tuple(
        f"{entry.place}: {key} is not set, so it is {getattr(settings, fields_of(SimpleSettings)[key].name)!r}"
        for key in _TELLING_KEYS[:3]
        if key not in document.root
    )
    return [replace(entry, warnings=warnings)]
