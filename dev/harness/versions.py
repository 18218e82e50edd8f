"""Tests write and read resource.k8s.io/v1. Before v1beta2, requests, devices and capacities had other shapes."""

import copy
from typing import Any

Object = dict[str, Any]

_OLDEST = "resource.k8s.io/v1alpha3"
_RESHAPED = (_OLDEST, "resource.k8s.io/v1beta1")


def from_v1(body: Object, version: str) -> Object:
    body = {**copy.deepcopy(body), "apiVersion": version}
    if version in _RESHAPED:
        for request in _requests(body):
            request.update(request.pop("exactly", {}))
        for device in _devices(body):
            if version == _OLDEST and "capacity" in device:
                device["capacity"] = {name: entry["value"] for name, entry in device["capacity"].items()}
            device["basic"] = _take_all_but_name(device)
    return body


def to_v1(body: Object, version: str) -> Object:
    """Convert to v1's shape. A converted object loses its `apiVersion`, so that `Api.apply` accepts it again."""
    if version not in _RESHAPED:
        return body
    body = copy.deepcopy(body)
    body.pop("apiVersion", None)
    for request in _requests(body):
        if "firstAvailable" not in request:
            request["exactly"] = _take_all_but_name(request)
    for device in _devices(body):
        device.update(device.pop("basic", {}))
        if version == _OLDEST and "capacity" in device:
            device["capacity"] = {name: {"value": value} for name, value in device["capacity"].items()}
    return body


def _take_all_but_name(entry: Object) -> Object:
    return {key: entry.pop(key) for key in list(entry) if key != "name"}


def _requests(body: Object) -> list[Object]:
    """The device requests of a ResourceClaim or a ResourceClaimTemplate."""
    spec = body.get("spec", {})
    devices = spec.get("spec", spec).get("devices")
    return devices.get("requests") or [] if isinstance(devices, dict) else []


def _devices(body: Object) -> list[Object]:
    """The devices of a ResourceSlice."""
    devices = body.get("spec", {}).get("devices")
    return devices if isinstance(devices, list) else []
