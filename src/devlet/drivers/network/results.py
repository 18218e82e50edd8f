"""Reads the result of a CNI ADD, and reports it in the status of the pod's claim.

A result is whatever JSON a plugin printed, so nothing in it is assumed to have the right type. Several pods may share a
claim, but its status has room for only one interface on each device. So `allocation.state` lists all attached pods, and
the status shows the one that has been attached the longest.
"""

import contextlib
import ipaddress
import json
from collections.abc import Mapping
from typing import Any

import devlet
from devlet.drivers.network.chains import Json

_PODS = "pods"
# The first two are Kubernetes' limits on a device's status. The third is half of what `allocation.state` can hold.
_IPS_LIMIT, _DATA_LIMIT, _STATE_LIMIT = 16, 10 * 1024, 128 * 1024


def _objects(result: Json, key: str) -> list[Json]:
    items = result.get(key)
    return [item if isinstance(item, dict) else {} for item in items] if isinstance(items, list) else []


def _status_of(result: Json, name: str) -> Json:
    """The arguments for `Allocation.report`. A result also lists interfaces on the host, which have no sandbox."""
    interfaces = _objects(result, "interfaces")
    own = [index for index, each in enumerate(interfaces) if each.get("name") == name and each.get("sandbox")]
    ips = []
    for each in _objects(result, "ips"):
        with contextlib.suppress(ValueError):
            if each.get("interface") in (*own, None, -1):
                ips.append(ipaddress.ip_interface(str(each.get("address"))).with_prefixlen)
    mac = interfaces[own[0]].get("mac") if own else None
    return {
        "interface_name": name,
        "ips": ips[:_IPS_LIMIT],
        "hardware_address": mac if isinstance(mac, str) and len(mac.encode()) <= 128 else None,
    }


def unmet_request(result: Json, name: str, capabilities: Mapping[str, Any]) -> str | None:
    """Describe an address or a MAC that the claim asked for and the plugins did not set."""
    status = _status_of(result, name)
    for address in capabilities.get("ips", ()):
        if all(ipaddress.ip_interface(address).ip != ipaddress.ip_interface(ip).ip for ip in status["ips"]):
            return f"address: the network's plugins did not set {address}; use an IPAM plugin that takes 'ips'"
    if (mac := capabilities.get("mac")) and mac != (status["hardware_address"] or "").lower():
        return f"mac: the network's plugins did not set {mac}; add the plugin tuning, with the capability 'mac'"
    return None


def other_pod(allocation: devlet.Allocation[Any], sandbox: devlet.Sandbox) -> str | None:
    """The name of another pod that shares the claim and is attached."""
    return next((pod["name"] for pod in allocation.state.get(_PODS, ()) if pod["sandbox"] != sandbox.id), None)


def report_status(allocation: devlet.Allocation[Any], sandbox: devlet.Sandbox, steps: Mapping[str, Json]) -> None:
    """Record a sandbox's interfaces, and update the status. `steps` is its state, or empty if it is detached."""
    before = list(allocation.state.get(_PODS, ()))
    pods = [pod for pod in before if pod["sandbox"] != sandbox.id]
    if steps:
        devices = {id: _status_of(step["result"], step["name"]) for id, step in steps.items()}
        room = _STATE_LIMIT - len(json.dumps(pods))
        for id, step in steps.items():
            if (size := len(json.dumps(step["result"]))) <= min(_DATA_LIMIT, room):
                devices[id]["data"], room = step["result"], room - size
        place = next((index for index, pod in enumerate(before) if pod["sandbox"] == sandbox.id), len(pods))
        pods.insert(place, {"sandbox": sandbox.id, "name": sandbox.pod_name, "devices": devices})
    if pods != before:
        allocation.state[_PODS] = pods
    for device in allocation.devices:
        allocation.report(device, **(pods[0]["devices"].get(device.id, {}) if pods else {}))
