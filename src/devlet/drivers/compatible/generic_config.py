"""Reads the config file and the flags of generic-device-plugin, unchanged, into devlet's entries.

That plugin calls each resource a "device". Each becomes one entry, which is one driver with its own name and state. A
config that the plugin accepts loads here too. Where it probably does not do what its author meant, it gets a warning.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from devlet.drivers.compatible.generic import GenericDevicePlugin
from devlet.drivers.compatible.generic_settings import GenericSettings, Resource
from devlet.drivers.compatible.naming import name_for_one_resource
from devlet.model import names
from devlet.model.errors import ConfigError
from devlet.model.extensions import BaseEntry, Document, Parse
from devlet.model.foreign import Given, LenientReader
from devlet.model.schema import Invalid, KeyPath, Written, decode, shape_of

DEFAULT_DOMAIN = "devic.es"
RESOURCES_LIMIT = 256
# These keys configure the process. devlet reloads the file while it runs, so it takes them only as flags.
_FLAG_KEYS = ["plugin-directory", "listen", "log-level"]
_OPTION_VARIABLES = {f"--{key}": key.upper().replace("-", "_") for key in _FLAG_KEYS}
DOMAIN_VARIABLES = ("DEVLET_DOMAIN", "DOMAIN")
_WHOLE_BUS = re.compile(r"/dev(/bus(/usb(/[^/]+)?)?)?")


def read(
    document: Document | None, devices: Sequence[Given], given_domain: Given | None, parse: Parse
) -> list[BaseEntry]:
    """`devices` and `given_domain` are the values of --device and --domain. They replace what the file says."""
    readers = [LenientReader(_parse_flag(device, parse)) for device in devices]
    listed: list[tuple[LenientReader, KeyPath]] = [(reader, ()) for reader in readers]
    keys: dict[str, str] = {}
    if document:
        readers.insert(0, file := LenientReader(document))
        keys = file.spellings(["devices", "device", "domain", *_FLAG_KEYS], document.root, ())
        for key in (keys[name] for name in _FLAG_KEYS if name in keys):
            file.warn((key,), f"{key} has no effect in the file; pass it as --{key.lower()}")
        key = keys.get("devices") or keys.get("device") or "devices"
        if not listed:
            listed = [(file, path) for path in _device_paths(document.root.get(key), key)]
        elif key in document.root:
            file.warn((key,), "these devices are not served, as --device replaces them")
    if len(listed) > RESOURCES_LIMIT:
        raise ConfigError(f"{len(listed)} devices are listed; keep at most {RESOURCES_LIMIT}")
    domain, warnings = _domain(given_domain, document, keys.get("domain"))
    found: dict[str, tuple[Resource, str]] = {}
    for reader, path in listed:
        resource = _resource(reader, path)
        if resource.name in found:
            reader.warn(path, f"{resource.name!r} is also at {found[resource.name][1]}, and only this one is served")
        found[resource.name] = resource, reader.document.place(path)
    warnings += [warning for reader in readers for warning in reader.warnings]
    resources = [resource for resource, _ in found.values()]
    # The first entry speaks for the whole config: it carries the warnings, and looks for overlap between resources.
    return [
        BaseEntry(
            driver=GenericDevicePlugin,
            name=name_for_one_resource(resource.name, domain),
            domain=domain,
            settings=GenericSettings(resource, None if index else tuple(resources[1:])),
            place=place,
            warnings=() if index else tuple(warnings),
            option_variables=_OPTION_VARIABLES,
        )
        for index, (resource, place) in enumerate(found.values())
    ]


def _parse_flag(device: Given, parse: Parse) -> Document:
    document = parse(Path(device.place), os.fsencode(device.text))
    if not isinstance(document.root, dict):
        example = "{name: fuse, groups: [{paths: [{path: /dev/fuse}]}]}"
        raise document.error(Invalid((), f"this is not one device; write it like '{example}'"))
    return document


def _device_paths(devices: Any, key: str) -> list[KeyPath]:
    items = devices if isinstance(devices, list) else [devices]
    if any(isinstance(item, dict) and "type" in item and "groups" not in map(str.lower, item) for item in items):
        raise Invalid(
            (key,), f"an entry with a 'type' is in devlet's own format; write 'drivers:' in place of '{key}:'"
        )
    if isinstance(devices, dict) or (isinstance(devices, Written) and devices.value is not None):
        raise Invalid((key,), f"{key} is not a list; start each device with '- name: ...'")
    if not isinstance(devices, list) or not devices:
        raise Invalid((key,), f"no devices are listed (are all commented out?); add '- name: ...' under '{key}:'")
    return [(key, index) for index in range(len(devices))]


def _domain(flag: Given | None, document: Document | None, key: str | None) -> tuple[str, list[str]]:
    """Return the first domain that is set anywhere. If none is, return the default with a warning."""
    given: list[tuple[str, str | None]] = [flag] if flag else []
    given += [(f"${name}", os.environ.get(name)) for name in DOMAIN_VARIABLES]
    if document and key:
        given.append((document.place((key,)), decode(shape_of(str | None), document.root[key], (key,))))
    for place, domain in given:
        if domain and (problem := names.domain_problem(domain)):
            raise ConfigError(names.printable(f"{place}: {domain!r:.80} cannot be a domain; {problem}"))
        if domain:
            return domain, []
    older = "generic-device-plugin used squat.ai before 0.2.0, so pass --domain squat.ai if pods ask for that"
    return DEFAULT_DOMAIN, [f"no domain is set, so resources are {DEFAULT_DOMAIN}/<name>; {older}"]


def _resource(reader: LenientReader, path: KeyPath) -> Resource:
    data = reader.document.root
    for step in path:
        data = data[step]
    try:
        resource: Resource = reader.decode(Resource, data, path)
    except Invalid as error:
        raise reader.document.error(error) from None
    for where, text in _likely_mistakes(resource):
        reader.warn((*path, *where), text)
    # The plugin misreads an unquoted USB ID only in its file. A --device flag is a whole document, with no path.
    if path:
        for where, value in _usb_ids(data, path):
            # An ID up to 9 is the same in decimal and in hex.
            misread = re.fullmatch("(?i)[0-9]+(e[0-9]+)?", value.text) and int(value.text, 16) > 9
            if misread and not value.quoted:
                effect = f"generic-device-plugin misread it, so {resource.name} may now offer more; put it in quotes"
                reader.warn(where, f"the unquoted {where[-1]} {value.text} is read as hex; {effect}")
    return resource


def _likely_mistakes(resource: Resource) -> Iterator[tuple[KeyPath, str]]:
    """Yield the path and a warning for each rule that loads but is unlikely to do what its author meant."""
    for number, group in enumerate(resource.groups):
        for index, rule in enumerate(group.paths):
            where = ("groups", number, "paths", index)
            if rule.type_problem:
                yield (*where, "type"), f"this group is not offered: {rule.type_problem}"
            elif _WHOLE_BUS.fullmatch(rule.path):
                what = "every device of the node" if rule.path == "/dev" else "a whole USB bus, with all that is on it"
                yield where, f"{resource.name} gives a pod {what}; name the device that it needs"
        for index, usb in enumerate(group.usb):
            if "0000" in (usb.vendor, usb.product):
                yield ("groups", number, "usb", index), f"this matches only {usb}; give both vendor and product"


def _usb_ids(data: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Written]]:
    if isinstance(data, Written):
        if str(path[-1]).lower() in ("vendor", "product") and str(path[-3]).lower() == "usb":
            yield path, data
        return
    for step, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield from _usb_ids(value, (*path, step))
