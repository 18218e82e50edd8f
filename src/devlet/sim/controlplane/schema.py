"""Conversion of ResourceSlices and ResourceClaims between the versions of resource.k8s.io, and of quantities.

The simulator stores every object in the v1 shape, and converts it on the way in and out. In v1alpha3 and v1beta1 a
device's fields are nested under `basic` and a request has no `exactly`. In v1alpha3 a capacity is also a bare quantity.

Like a real API server, the simulator stores quantities in canonical form, so 1024Mi is read back as 1Gi. None of this
code is shared with the agent, so that each side checks the other.
"""

import copy
import math
import re
from collections.abc import Collection
from fractions import Fraction
from typing import Any

from devlet.sim.controlplane.http import ApiError
from devlet.sim.objects import Json

_BINARY = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
_DECIMAL = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]
_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+))(?:([KMGTPE]i)|[eE]([-+]?\d{1,3})|([numkMGTPE]?))")
_NANO = 10**9

GROUP = "resource.k8s.io"
_VERSIONS_WITH_BASIC = ("v1alpha3", "v1beta1")
_SPEC_FIELDS = ("driver", "pool", "nodeName", "devices", "sharedCounters")
BINDING_FIELDS = ("bindingConditions", "bindingFailureConditions")
_DEVICE_FIELDS = ("attributes", "capacity", "taints", "consumesCounters", "allowMultipleAllocations", *BINDING_FIELDS)


def _split_quantity(quantity: object) -> tuple[str, ...]:
    """The number, binary suffix, exponent and decimal suffix. Each is empty if the quantity lacks it."""
    match = _QUANTITY.fullmatch(str(quantity))
    if not match:
        raise ValueError(f"{quantity!r} is not a quantity")
    return match.groups("")


def amount(quantity: object) -> Fraction:
    """The exact value of a quantity. Raises ValueError for anything else."""
    number, binary, exponent, decimal = _split_quantity(quantity)
    if binary:
        return Fraction(number) * Fraction(1024) ** _BINARY.index(binary)
    return Fraction(number) * Fraction(10) ** (int(exponent) if exponent else 3 * _DECIMAL.index(decimal) - 9)


def canonical(quantity: object) -> str:
    """The quantity with the largest suffix of its own kind that leaves a whole number."""
    _, binary, exponent, _ = _split_quantity(quantity)
    value = amount(quantity)
    if binary and value >= 1024 and value.denominator == 1:
        power = max(power for power in range(len(_BINARY)) if value % 1024**power == 0)
        return f"{value // 1024**power}{_BINARY[power]}"
    nanos = math.ceil(value * _NANO)
    if not nanos:
        return "0"
    power = max(power for power in range(len(_DECIMAL)) if nanos % 1000**power == 0)
    suffix = f"e{3 * power - 9}" if exponent and _DECIMAL[power] else _DECIMAL[power]
    return f"{nanos // 1000**power}{suffix}"


def _fields(value: Any, allowed: Collection[str], where: str) -> Json:
    """Return `value` without its empty fields, and refuse any field that is not `allowed`.

    A real API server only warns of an unknown field. Doing so here would hide an object in the wrong version's shape.
    """
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be an object")
    if unknown := value.keys() - allowed:
        raise ValueError(f'unknown field "{where}.{min(unknown)}"')
    return {name: item for name, item in value.items() if item not in (None, {}, [])}


def _stored_counters(sent: Any, key: str, where: str) -> Json:
    entry = _fields(sent, (key, "counters"), where)
    for name, counter in entry.get("counters", {}).items():
        entry["counters"][name] = {"value": canonical(_fields(counter, ("value",), f"{where}.{name}").get("value"))}
    return entry


def _stored_capacity(sent: Any, where: str) -> Json:
    capacity = _fields(sent, ("value", "requestPolicy"), where)
    capacity["value"] = canonical(capacity.get("value"))
    if "requestPolicy" in capacity:
        policy = _fields(capacity["requestPolicy"], ("default", "validValues", "validRange"), f"{where}.requestPolicy")
        if "default" in policy:
            policy["default"] = canonical(policy["default"])
        if "validValues" in policy:
            policy["validValues"] = [canonical(value) for value in policy["validValues"]]
        if "validRange" in policy:
            span = _fields(policy["validRange"], ("min", "max", "step"), f"{where}.requestPolicy.validRange")
            policy["validRange"] = {name: canonical(value) for name, value in span.items()}
        capacity["requestPolicy"] = policy
    return capacity


def _stored_device(sent: Any, version: str) -> Json:
    if version in _VERSIONS_WITH_BASIC:
        outer = _fields(sent, ("name", "basic"), "spec.devices[]")
        inner = _fields(outer.pop("basic", {}), _DEVICE_FIELDS, "spec.devices[].basic")
        device = outer | inner
    else:
        device = _fields(sent, ("name", *_DEVICE_FIELDS), "spec.devices[]")
    for name, entry in device.get("capacity", {}).items():
        device["capacity"][name] = _stored_capacity({"value": entry} if version == "v1alpha3" else entry, name)
    for index, entry in enumerate(device.get("consumesCounters", [])):
        device["consumesCounters"][index] = _stored_counters(entry, "counterSet", "consumesCounters[]")
    for index, taint in enumerate(device.get("taints", [])):
        fields = _fields(taint, ("key", "value", "effect", "timeAdded"), "taints[]")
        device["taints"][index] = {name: value for name, value in fields.items() if value != ""}
    return device


def stored_slice(sent: Json, version: str) -> Json:
    """Convert a slice that a client sent in `version` to the stored form. Raises ApiError if it cannot be read."""
    try:
        if (sent.get("apiVersion"), sent.get("kind")) != (f"{GROUP}/{version}", "ResourceSlice"):
            raise ValueError(f"it is a {sent.get('kind')} of {sent.get('apiVersion')}")
        spec = _fields(copy.deepcopy(sent.get("spec")), _SPEC_FIELDS, "spec")
        spec["pool"] = _fields(spec.get("pool"), ("name", "generation", "resourceSliceCount"), "spec.pool")
        spec["pool"].setdefault("generation", 0)
        if "devices" in spec:
            spec["devices"] = [_stored_device(device, version) for device in spec["devices"]]
        for index, entry in enumerate(spec.get("sharedCounters", [])):
            spec["sharedCounters"][index] = _stored_counters(entry, "name", "spec.sharedCounters[]")
    except ValueError as error:
        message = f'ResourceSlice in version "{version}" cannot be handled as a ResourceSlice: {error}'
        raise ApiError(400, "BadRequest", message) from None
    return {"metadata": dict(sent.get("metadata", {})), "spec": spec}


def served_slice(stored: Json, version: str) -> Json:
    served = {"apiVersion": f"{GROUP}/{version}", "kind": "ResourceSlice", **copy.deepcopy(stored)}
    for device in served["spec"].get("devices", []):
        if version == "v1alpha3" and "capacity" in device:
            device["capacity"] = {name: entry["value"] for name, entry in device["capacity"].items()}
        if version in _VERSIONS_WITH_BASIC:
            device["basic"] = {field: device.pop(field) for field in list(device) if field != "name"}
    return served


def served_claim(stored: Json, version: str) -> Json:
    served = {"apiVersion": f"{GROUP}/{version}", "kind": "ResourceClaim", **copy.deepcopy(stored)}
    if version in _VERSIONS_WITH_BASIC:
        for request in served["spec"]["devices"]["requests"]:
            request.update(request.pop("exactly", {}))
    return served
