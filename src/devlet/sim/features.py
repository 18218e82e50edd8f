"""The gated fields of a slice: which of them the API server keeps, and its rules for those."""

import re
import time
from collections.abc import Iterator

from devlet.sim.quantity import amount
from devlet.sim.release import CAPACITY, PARTITIONS, TAINTS, Release
from devlet.sim.web import Json

_LABEL = r"(?=.{1,63}$)[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_LABEL_VALUE = r"(?=.{1,63}$)[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?"
_LABEL_KEY = rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{_LABEL_VALUE}"


def _gated(spec: Json) -> Iterator[tuple[str, Json, str]]:
    """Each gate, with an object and the field of it that the gate guards."""
    yield PARTITIONS, spec, "sharedCounters"
    for device in spec.get("devices", []):
        yield PARTITIONS, device, "consumesCounters"
        yield TAINTS, device, "taints"
        yield CAPACITY, device, "allowMultipleAllocations"
        for capacity in device.get("capacity", {}).values():
            yield CAPACITY, capacity, "requestPolicy"


def admit(spec: Json, old: Json | None, release: Release) -> None:
    """Drop in silence what is gated off, unless the slice uses the feature already, and date the taints."""
    in_use = {gate for gate, owner, field in _gated(old or {}) if field in owner}
    for gate, owner, field in _gated(spec):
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
        if not re.fullmatch(_LABEL_KEY, taint.get("key", "")):
            yield f"{where}.key: Invalid value: {taint.get('key')!r}: must be a label key"
        if taint.get("value") and not re.fullmatch(_LABEL_VALUE, taint["value"]):
            yield f"{where}.value: Invalid value: {taint['value']!r}: must be a label value"
        if taint.get("effect") not in ("NoSchedule", "NoExecute", *(["None"] if release.minor >= 35 else [])):
            yield f"{where}.effect: Unsupported value: {taint.get('effect')!r}"


def _policy_problems(capacity: Json, where: str) -> Iterator[str]:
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


def _set_problems(sets: list[Json], key: str, where: str) -> Iterator[str]:
    if len({entry.get(key) for entry in sets}) < len(sets):
        yield f"{where}: Duplicate value: each counter set may appear once"
    for entry in sets:
        if not entry.get("counters"):
            yield f"{where}.counters: Required value"
        yield from _too_many(f"{where}.counters", len(entry.get("counters", ())), 32)
        for name in (entry.get(key, ""), *entry.get("counters", ())):
            if not re.fullmatch(_LABEL, name):
                yield f"{where}: Invalid value: {name!r}: must be a lowercase RFC 1123 label"


def _count(sets: list[Json]) -> int:
    return sum(len(entry.get("counters", ())) for entry in sets)


def _counter_problems(spec: Json, release: Release) -> Iterator[str]:
    shared = spec.get("sharedCounters", [])
    uses = [device["consumesCounters"] for device in spec.get("devices", []) if "consumesCounters" in device]
    yield from _set_problems(shared, "name", "spec.sharedCounters")
    defined = {(entry.get("name"), name) for entry in shared for name in entry.get("counters", ())}
    for sets in uses:
        where = "spec.devices[].consumesCounters"
        yield from _set_problems(sets, "counterSet", where)
        if release.minor >= 35:
            yield from _too_many(where, len(sets), 2)
            continue
        yield from _too_many(where, _count(sets), 32)
        if {(entry.get("counterSet"), name) for entry in sets for name in entry.get("counters", ())} - defined:
            yield f"{where}: Invalid value: must reference counters defined in this slice's sharedCounters"
    if release.minor <= 34:
        yield from _too_many("spec.sharedCounters[].counters", _count(shared), 32)
        yield from _too_many("spec.devices[].consumesCounters[].counters", sum(map(_count, uses)), 1024)
        return
    yield from _too_many("spec.sharedCounters", len(shared), 8)
    if shared and spec.get("devices"):
        yield "spec: Invalid value: only one of `sharedCounters` or `devices` is allowed"


def feature_problems(spec: Json, release: Release) -> Iterator[str]:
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
