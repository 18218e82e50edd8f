"""What a CNI result says of the pod's interface, and what the claim's status shows of it."""

import contextlib
import ipaddress
import json
from collections.abc import Mapping
from typing import Any

import devlet
from devlet.drivers.network.chains import Json

_PODS = "pods"
# Kubernetes' limits on a device's status, and half of what an allocation's state can hold.
_IPS_LIMIT, _DATA_LIMIT, _STATE_LIMIT = 16, 10 * 1024, 128 * 1024


def _objects(result: Json, key: str) -> list[Json]:
    items = result.get(key)
    return [item if isinstance(item, dict) else {} for item in items] if isinstance(items, list) else []


def facts_of(result: Json, name: str) -> Json:
    """The arguments of `Allocation.report`. A result also lists the host's ends, which have no sandbox."""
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


def ignored(result: Json, name: str, capabilities: Mapping[str, Any]) -> str | None:
    """What the claim asked for and the plugins did not set."""
    facts = facts_of(result, name)
    for address in capabilities.get("ips", ()):
        if all(ipaddress.ip_interface(address).ip != ipaddress.ip_interface(ip).ip for ip in facts["ips"]):
            return f"address: the network's plugins did not set {address}; use an IPAM plugin that takes 'ips'"
    if (mac := capabilities.get("mac")) and mac != (facts["hardware_address"] or "").lower():
        return f"mac: the network's plugins did not set {mac}; add the plugin tuning, with the capability 'mac'"
    return None


def other_pod(allocation: devlet.Allocation[Any], sandbox: devlet.Sandbox) -> str | None:
    """One that shares the claim and is attached."""
    return next((pod["name"] for pod in allocation.state.get(_PODS, ()) if pod["sandbox"] != sandbox.id), None)


def show(allocation: devlet.Allocation[Any], sandbox: devlet.Sandbox, steps: Mapping[str, Json]) -> None:
    """The status has room for one pod, so it shows the longest attached. With no `steps`, this one has left."""
    before = list(allocation.state.get(_PODS, ()))
    pods = [pod for pod in before if pod["sandbox"] != sandbox.id]
    if steps:
        devices = {id: facts_of(step["result"], step["name"]) for id, step in steps.items()}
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
