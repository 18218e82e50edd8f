"""The API server's rules for a slice. They share no code with the agent's checks, so that each tests the other."""

import re
from collections.abc import Iterator
from typing import Any

from devlet.sim.web import Json

DEVICES_LIMIT = 128
ATTRIBUTES_LIMIT = 32
VALUE_BYTES_LIMIT = 64

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_NUMBER = r"(0|[1-9]\d*)"
_TAG = rf"({_NUMBER}|\d*[A-Za-z-][\dA-Za-z-]*)"
_SEMVER = rf"{_NUMBER}(\.{_NUMBER}){{2}}(-{_TAG}(\.{_TAG})*)?(\+[\dA-Za-z-]+(\.[\dA-Za-z-]+)*)?"


def _matches(pattern: str, text: Any, limit: int) -> bool:
    return isinstance(text, str) and len(text.encode()) <= limit and bool(re.fullmatch(pattern, text, re.ASCII))


def is_driver_name(text: Any) -> bool:
    return isinstance(text, str) and _matches(_SUBDOMAIN, text.lower(), 63)


def is_resource_name(text: str) -> bool:
    """Whether a device plugin may offer it."""
    domain, _, name = text.partition("/")
    reserved = "kubernetes.io/" in text or text.startswith("requests.")
    well_formed = _matches(_SUBDOMAIN, domain, 244) and _matches(r"[A-Za-z0-9]([-\w.]*[A-Za-z0-9])?", name, 63)
    return well_formed and not reserved


def _is_attribute_value(value: Any) -> bool:
    match list(value.items()) if isinstance(value, dict) else None:
        case [("bool", bool())]:
            return True
        case [("int", int(number))]:
            return not isinstance(number, bool) and -(2**63) <= number < 2**63
        case [("string", str(text))]:
            return len(text.encode()) <= VALUE_BYTES_LIMIT
        case [("version", text)]:
            return _matches(_SEMVER, text, VALUE_BYTES_LIMIT)
    return False


def _device_problems(device: Json, where: str) -> Iterator[str]:
    if not _matches(_LABEL, device.get("name"), 63):
        yield f"{where}.name: Invalid value: {device.get('name')!r}: must be a lowercase RFC 1123 label"
    attributes, capacity = device.get("attributes", {}), device.get("capacity", {})
    if len(attributes) + len(capacity) > ATTRIBUTES_LIMIT:
        yield f"{where}: the total number of attributes and capacities must not exceed {ATTRIBUTES_LIMIT}"
    for name in [*attributes, *capacity]:
        domain, slash, identifier = name.rpartition("/")
        if not _matches(r"[A-Za-z_]\w*", identifier, 32) or (slash and not is_driver_name(domain)):
            yield f"{where}: Invalid value: {name!r}: must be a C identifier of at most 32, after an optional domain"
    for name, value in attributes.items():
        if not _is_attribute_value(value):
            yield f"{where}.attributes[{name}]: Invalid value: {value!r}: must be one valid value of at most 64 bytes"


def slice_problems(new: Json, old: Json | None) -> Iterator[str]:
    metadata, spec = new["metadata"], new["spec"]
    pool, devices = spec["pool"], spec.get("devices", [])
    if not _matches(_SUBDOMAIN, metadata.get("name"), 253):
        yield f"metadata.name: Invalid value: {metadata.get('name')!r}: must be a lowercase RFC 1123 subdomain"
    if "generateName" in metadata and not _matches(_SUBDOMAIN, re.sub(r".-$", "a", metadata["generateName"]), 253):
        yield f"metadata.generateName: Invalid value: {metadata['generateName']!r}: must be a lowercase subdomain"
    for owner in metadata.get("ownerReferences", []):
        if not all(owner.get(field) for field in ("apiVersion", "kind", "name", "uid")):
            yield "metadata.ownerReferences: apiVersion, kind, name and uid must not be empty"
    if not is_driver_name(spec.get("driver")):
        yield f"spec.driver: Invalid value: {spec.get('driver')!r}: must be a subdomain of at most 63"
    if not _matches(_SUBDOMAIN, spec.get("nodeName"), 253):
        yield f"spec.nodeName: Invalid value: {spec.get('nodeName')!r}: must be a lowercase RFC 1123 subdomain"
    if not _matches(rf"{_SUBDOMAIN}(/{_SUBDOMAIN})*", pool.get("name"), 253):
        yield f"spec.pool.name: Invalid value: {pool.get('name')!r}: must be subdomains joined by '/'"
    if pool["generation"] < 0 or pool.get("resourceSliceCount", 0) < 1:
        yield "spec.pool: generation must not be negative, and resourceSliceCount must be greater than zero"
    if len(devices) > DEVICES_LIMIT:
        yield f"spec.devices: Too many: {len(devices)}: must have at most {DEVICES_LIMIT} items"
    if len({device.get("name") for device in devices}) < len(devices):
        yield "spec.devices: Duplicate value: names must be unique"
    for index, device in enumerate(devices):
        yield from _device_problems(device, f"spec.devices[{index}]")
    if old and _identity(old["spec"]) != _identity(spec):
        yield "spec: driver, nodeName and pool.name: field is immutable"


def _identity(spec: Json) -> tuple[object, ...]:
    return spec.get("driver"), spec.get("nodeName"), spec["pool"].get("name")
