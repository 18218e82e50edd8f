"""The simulated API server's rules for a ResourceSlice: which fields it keeps, and which values it refuses.

The rules and limits follow pkg/apis/resource/validation/validation.go for each release, and the messages start as
Kubernetes' do, with the field's path. They share no code with the agent's own checks, so that each tests the other.
Each `..._problems` function yields one message for each broken rule. Slices are in the shape of resource.k8s.io/v1.
"""

import re
import time
from collections.abc import Iterator
from typing import Any

from devlet.sim.controlplane.schema import BINDING_FIELDS, amount
from devlet.sim.objects import Json
from devlet.sim.release import BINDING, CAPACITY, CLAIM_STATUS, PARTITIONS, TAINTS, Release

DEVICES_LIMIT = 128
ATTRIBUTES_LIMIT = 32
VALUE_BYTES_LIMIT = 64

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_LABEL_VALUE = r"[A-Za-z0-9]([-\w.]*[A-Za-z0-9])?"
_LABEL_KEY = rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?(?=.{{1,63}}$){_LABEL_VALUE}"
_NUMBER = r"(0|[1-9]\d*)"
_TAG = rf"({_NUMBER}|\d*[A-Za-z-][\dA-Za-z-]*)"
_SEMVER = rf"{_NUMBER}(\.{_NUMBER}){{2}}(-{_TAG}(\.{_TAG})*)?(\+[\dA-Za-z-]+(\.[\dA-Za-z-]+)*)?"


def _matches(pattern: str, text: Any, limit: int) -> bool:
    return isinstance(text, str) and len(text.encode()) <= limit and bool(re.fullmatch(pattern, text, re.ASCII))


def is_driver_name(text: Any) -> bool:
    return isinstance(text, str) and _matches(_SUBDOMAIN, text.lower(), 63)


def is_resource_name(text: str) -> bool:
    """True for a valid extended resource name, which is what a device plugin must register."""
    domain, _, name = text.partition("/")
    reserved = "kubernetes.io/" in text or text.startswith("requests.")
    well_formed = _matches(_SUBDOMAIN, domain, 244) and _matches(_LABEL_VALUE, name, 63)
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


def slice_problems(new: Json, old: Json | None, release: Release) -> Iterator[str]:
    """Why the API server would refuse to store `new`. `old` is the slice that it replaces, if any."""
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
    yield from _too_many("spec.devices", len(devices), DEVICES_LIMIT)
    if len({device.get("name") for device in devices}) < len(devices):
        yield "spec.devices: Duplicate value: names must be unique"
    for index, device in enumerate(devices):
        yield from _device_problems(device, f"spec.devices[{index}]")
    if old and _immutable_fields(old["spec"]) != _immutable_fields(spec):
        yield "spec: driver, nodeName and pool.name: field is immutable"
    yield from _gated_field_problems(spec, release)


def _immutable_fields(spec: Json) -> tuple[object, ...]:
    return spec.get("driver"), spec.get("nodeName"), spec["pool"].get("name")


def _gated_fields(spec: Json) -> Iterator[tuple[str, Json, str]]:
    """Every place in the spec that a feature gate guards: the gate, the object and the name of the field."""
    yield PARTITIONS, spec, "sharedCounters"
    for device in spec.get("devices", []):
        yield PARTITIONS, device, "consumesCounters"
        yield TAINTS, device, "taints"
        yield from ((gate, device, field) for gate in (BINDING, CLAIM_STATUS) for field in BINDING_FIELDS)
        yield CAPACITY, device, "allowMultipleAllocations"
        for capacity in device.get("capacity", {}).values():
            yield CAPACITY, capacity, "requestPolicy"


def prepare_for_storage(spec: Json, old: Json | None, release: Release) -> None:
    """Silently drop the fields whose gate is off, and set `timeAdded` on taints.

    A field stays if the old spec already uses its feature (pkg/registry/resource/resourceslice/strategy.go).
    """
    in_use = {gate for gate, owner, field in _gated_fields(old or {}) if field in owner}
    for gate, owner, field in _gated_fields(spec):
        if field in owner and not release.has(gate) and gate not in in_use:
            del owner[field]
    for device in spec.get("devices", []):
        for taint in device.get("taints", []):
            taint.setdefault("timeAdded", time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))


def _too_many(where: str, count: int, limit: int) -> Iterator[str]:
    if count > limit:
        yield f"{where}: Too many: {count}: must have at most {limit} items"


def _taint_problems(taints: list[Json], where: str, release: Release) -> Iterator[str]:
    yield from _too_many(where, len(taints), 16 if release.minor >= 35 else 4)
    for taint in taints:
        if not re.fullmatch(_LABEL_KEY, taint.get("key", ""), re.ASCII):
            yield f"{where}.key: Invalid value: {taint.get('key')!r}: must be a label key"
        if taint.get("value") and not _matches(_LABEL_VALUE, taint["value"], 63):
            yield f"{where}.value: Invalid value: {taint['value']!r}: must be a label value"
        if taint.get("effect") not in ("NoSchedule", "NoExecute", *(["None"] if release.minor >= 35 else [])):
            yield f"{where}.effect: Unsupported value: {taint.get('effect')!r}"


def _policy_problems(capacity: Json, where: str) -> Iterator[str]:
    """Check the `requestPolicy` of one capacity, which says what amounts a claim may ask for."""
    policy, total = capacity["requestPolicy"], amount(capacity["value"])
    values = [amount(value) for value in policy.get("validValues", [])]
    span = {name: amount(value) for name, value in policy.get("validRange", {}).items()}
    if "default" not in policy:
        if values or span:
            yield f"{where}.default: Required value: with validValues or validRange"
        return
    default = amount(policy["default"])
    if max(default, *values, span.get("min", 0) + span.get("step", 0), span.get("max", 0)) > total:
        yield f"{where}: Invalid value: a value, or one step from min, is larger than the capacity {capacity['value']}"
    if values and (span or len(values) > 10 or values != sorted(set(values)) or default not in values):
        yield f"{where}.validValues: must be at most 10 that ascend, include the default, and come with no validRange"
    if span and not ("min" in span and span["min"] <= default <= span.get("max", default)):
        yield f"{where}.validRange: needs a min, and must include the default"
    elif "step" in span and (
        span["step"] <= 0 or any((end - span["min"]) % span["step"] for end in (default, span.get("max", default)))
    ):
        yield f"{where}.validRange.step: default and max must lie on the steps from min"


def _counter_set_problems(sets: list[Json], key: str, where: str) -> Iterator[str]:
    if len({entry.get(key) for entry in sets}) < len(sets):
        yield f"{where}: Duplicate value: each counter set may appear once"
    for entry in sets:
        if not entry.get("counters"):
            yield f"{where}.counters: Required value"
        yield from _too_many(f"{where}.counters", len(entry.get("counters", ())), 32)
        for name in (entry.get(key, ""), *entry.get("counters", ())):
            if not _matches(_LABEL, name, 63):
                yield f"{where}: Invalid value: {name!r}: must be a lowercase RFC 1123 label"


def _count_counters(sets: list[Json]) -> int:
    return sum(len(entry.get("counters", ())) for entry in sets)


def _counter_problems(spec: Json, release: Release) -> Iterator[str]:
    """Up to 1.34, counter sets must be in the same slice as their devices. From 1.35 they need their own slice."""
    shared = spec.get("sharedCounters", [])
    uses = [device["consumesCounters"] for device in spec.get("devices", []) if "consumesCounters" in device]
    yield from _counter_set_problems(shared, "name", "spec.sharedCounters")
    defined = {(entry.get("name"), name) for entry in shared for name in entry.get("counters", ())}
    for sets in uses:
        where = "spec.devices[].consumesCounters"
        yield from _counter_set_problems(sets, "counterSet", where)
        if release.minor >= 35:
            yield from _too_many(where, len(sets), 2)
            continue
        yield from _too_many(where, _count_counters(sets), 32)
        if {(entry.get("counterSet"), name) for entry in sets for name in entry.get("counters", ())} - defined:
            yield f"{where}: Invalid value: must reference counters defined in this slice's sharedCounters"
    if release.minor <= 34:
        yield from _too_many("spec.sharedCounters[].counters", _count_counters(shared), 32)
        yield from _too_many("spec.devices[].consumesCounters[].counters", sum(map(_count_counters, uses)), 1024)
        return
    yield from _too_many("spec.sharedCounters", len(shared), 8)
    if shared and spec.get("devices"):
        yield "spec: Invalid value: only one of `sharedCounters` or `devices` is allowed"


def _gated_field_problems(spec: Json, release: Release) -> Iterator[str]:
    devices = spec.get("devices", [])
    if release.minor >= 35 and any("taints" in device or "consumesCounters" in device for device in devices):
        yield from _too_many("spec.devices", len(devices), 64)
    yield from _counter_problems(spec, release)
    for index, device in enumerate(devices):
        yield from _taint_problems(device.get("taints", []), f"spec.devices[{index}].taints", release)
        for name, capacity in device.get("capacity", {}).items():
            if "requestPolicy" in capacity:
                where = f"spec.devices[{index}].capacity[{name}].requestPolicy"
                if not device.get("allowMultipleAllocations"):
                    yield f"{where}: Forbidden: allowMultipleAllocations must be true"
                yield from _policy_problems(capacity, where)
