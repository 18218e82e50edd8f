"""The config file and flags of generic-device-plugin, read as they are."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from devlet.config.document import Document, parse_document
from devlet.config.entry import Entry, name_for_one_resource
from devlet.config.lenient import decode_leniently, known_keys
from devlet.drivers.compatible.generic import GenericDevicePlugin
from devlet.drivers.compatible.generic_settings import GenericSettings, Resource
from devlet.model import names
from devlet.model.errors import ConfigError
from devlet.model.schema import Invalid, KeyPath, Written, decode, shape_of

DEFAULT_DOMAIN = "devic.es"
RESOURCES_LIMIT = 256
# They set up the process, which a file that is read again while it runs cannot.
_FLAG_KEYS = ["plugin-directory", "listen", "log-level"]
_WHOLE_BUS = re.compile(r"/dev(/bus(/usb(/[^/]+)?)?)?")


@dataclass
class _Part:
    """The file, or one --device."""

    document: Document
    is_file: bool
    warnings: list[str] = field(default_factory=list)

    def warn(self, path: KeyPath, text: str) -> None:
        self.warnings.append(names.printable(f"{self.document.place(path)}: {text}"))


def entries(document: Document | None, devices: Sequence[str] = (), domain: str | None = None) -> list[Entry]:
    """One entry for each resource. Flags replace what the file says, and are never merged with it."""
    file = _Part(document, is_file=True) if document else None
    listed: list[tuple[_Part, KeyPath]]
    listed = [(_Part(_flag(number, text), is_file=False), ()) for number, text in enumerate(devices, 1)]
    keys = known_keys(["devices", "device", "domain", *_FLAG_KEYS], file.document.root, (), file.warn) if file else {}
    if file:
        for key in (keys[name] for name in _FLAG_KEYS if name in keys):
            file.warn((key,), f"{key} has no effect in the file; pass it as --{key.lower()}")
        key = keys.get("devices") or keys.get("device") or "devices"
        if not listed:
            listed = [(file, path) for path in _device_paths(file.document.root.get(key), key)]
        elif key in file.document.root:
            file.warn((key,), "these devices are not served, as --device replaces them")
    if len(listed) > RESOURCES_LIMIT:
        raise ConfigError(f"{len(listed)} devices are listed; keep at most {RESOURCES_LIMIT}")
    domain, warnings = _domain(domain, document, keys.get("domain"))
    found: dict[str, tuple[Resource, str]] = {}
    for part, path in listed:
        resource = _resource(part, path)
        if resource.name in found:
            part.warn(path, f"{resource.name!r} is also at {found[resource.name][1]}, and only this one is served")
        found[resource.name] = resource, part.document.place(path)
    warnings += file.warnings if file else []
    warnings += [warning for part, _ in listed if not part.is_file for warning in part.warnings]
    resources = [resource for resource, _ in found.values()]
    return [
        Entry(
            driver=GenericDevicePlugin,
            name=name_for_one_resource(resource.name, domain),
            domain=domain,
            api="device-plugin",
            settings=GenericSettings(resource, None if index else tuple(resources[1:])),
            place=place,
            warnings=() if index else tuple(warnings),
        )
        for index, (resource, place) in enumerate(found.values())
    ]


def _flag(number: int, text: str) -> Document:
    label, example = f"--device #{number}", "write it like '{name: fuse, groups: [{paths: [{path: /dev/fuse}]}]}'"
    document = parse_document(Path(label), os.fsencode(text if text.strip() else "~"))
    if not isinstance(document.root, dict):
        raise document.error(Invalid((), f"this is not one device; {example}"))
    return document


def _device_paths(devices: Any, key: str) -> list[KeyPath]:
    if isinstance(devices, dict) or (isinstance(devices, Written) and devices.value is not None):
        raise Invalid((key,), f"{key} is not a list; start each device with '- name: ...'")
    if not isinstance(devices, list) or not devices:
        raise Invalid((key,), f"no devices are listed (are all commented out?); add '- name: ...' under '{key}:'")
    return [(key, index) for index in range(len(devices))]


def _domain(flag: str | None, document: Document | None, key: str | None) -> tuple[str, list[str]]:
    given = [("--domain", flag), ("$DOMAIN", os.environ.get("DOMAIN"))]
    if document and key:
        given.append((document.place((key,)), decode(shape_of(str | None), document.root[key], (key,))))
    for place, domain in given:
        if domain and (problem := names.domain_problem(domain)):
            raise ConfigError(names.printable(f"{place}: {domain!r:.80} cannot be a domain; {problem}"))
        if domain:
            return domain, []
    older = "generic-device-plugin used squat.ai before 0.2.0, so pass --domain squat.ai if pods ask for that"
    return DEFAULT_DOMAIN, [f"no domain is set, so resources are {DEFAULT_DOMAIN}/<name>; {older}"]


def _resource(part: _Part, path: KeyPath) -> Resource:
    data = part.document.root
    for step in path:
        data = data[step]
    try:
        resource: Resource = decode_leniently(Resource, data, path, part.warn)
    except Invalid as error:
        raise part.document.error(error) from None
    for where, text in _traps(resource):
        part.warn((*path, *where), text)
    if part.is_file:
        for where, value in _usb_ids(data, path):
            # Up to 9, decimal and hex agree.
            misread = re.fullmatch("(?i)[0-9]+(e[0-9]+)?", value.text) and int(value.text, 16) > 9
            if misread and not value.quoted:
                effect = f"generic-device-plugin misread it, so {resource.name} may now offer more; put it in quotes"
                part.warn(where, f"the unquoted {where[-1]} {value.text} is read as hex; {effect}")
    return resource


def _traps(resource: Resource) -> Iterator[tuple[KeyPath, str]]:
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
