"""Turns a claim's parameters into a plan for each of its devices: the CNI config to run, and its arguments.

The pod's author writes the parameters and is not trusted, while CNI plugins run as root. So every parameter is checked
strictly, and a claim may set an address, a VLAN or the like only where the driver's config allows that. A plan is
plain JSON, because it is stored with the allocation and must outlast an edit of the driver's config.
"""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import devlet
from devlet.drivers.network.chains import Json, chain_of, with_capability
from devlet.drivers.network.function_settings import FunctionSettings, check_claim, merged
from devlet.drivers.network.interfaces import is_interface
from devlet.drivers.network.settings import INLINE, Interfaces, NetworkSettings, Profile

HOST_DEVICE = "host-device"
# Every pod has the first two. The kernel uses the other two as folders in /proc/sys/net/ipv4/conf.
_RESERVED = ("eth0", "lo", "all", "default")


@dataclass(frozen=True)
class NetworkParams(FunctionSettings):
    interface: str | None = None
    address: str | None = None
    mac: str | None = None
    config: dict[str, Any] | None = None
    profile: str | None = None


Allocation = devlet.Allocation[NetworkParams]


def _check_interface(name: str, allocation: Allocation, others: Sequence[Allocation]) -> None:
    if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9_-]{0,14}", name):
        rule = "1 to 15 letters, digits, '-' and '_', with a letter or digit first"
        raise ValueError(f"interface: {name!r:.80} cannot be an interface's name; use {rule}")
    if name in _RESERVED:
        raise ValueError(f"interface: the name {name} is taken in every pod; choose another, such as net1")
    for other in others:
        if other.claim == allocation.claim and other.id != allocation.id and other.params.interface == name:
            raise ValueError(f"interface: two requests ask for {name}; give each config its own 'requests'")


def _checked_address(text: str) -> str:
    try:
        parsed = ipaddress.ip_interface(text if re.fullmatch("[0-9A-Fa-f:.]+(/[0-9]+)?", text) else "")
    except ValueError:
        raise ValueError(f"address: {text!r:.80} is not an IP address; write it like 192.0.2.7/24") from None
    if parsed.ip.is_multicast or parsed.ip.is_loopback or parsed.ip.is_unspecified:
        raise ValueError(f"address: no interface can have {parsed.ip}; give a unicast address")
    return parsed.with_prefixlen if "/" in text else str(parsed.ip)


def _checked_mac(text: str) -> str:
    if not re.fullmatch("[0-9A-Fa-f]{2}(:[0-9A-Fa-f]{2}){5}", text):
        raise ValueError(f"mac: {text!r:.80} is not a MAC address; write it like 02:00:00:00:00:07")
    if int(text[:2], 16) & 1 or not text.strip("0:"):
        raise ValueError(f"mac: no interface can have {text}; give a unicast address, such as 02:00:00:00:00:07")
    return text.lower()


def _profile_of(group: Interfaces, allocation: Allocation) -> Profile:
    name = allocation.params.profile or group.profile
    if "profile" in allocation.set_by_claim and "profile" not in group.allow:
        raise ValueError("profile: the resource does not allow it; remove it, or have it added to 'allow'")
    if name is None:
        return Profile()
    if name not in group.profiles:
        fix = f"choose one of {', '.join(group.profiles):.400}" if group.profiles else "remove it"
        raise ValueError(f"profile: there is no {name!r:.80}; {fix}")
    return group.profiles[name]


def _function_values(settings: NetworkSettings, allocation: Allocation, device: devlet.Device) -> Json:
    """What is to be set on the device's physical function."""
    params = allocation.params
    group = settings.interfaces.get(device.resource) if is_interface(device) else None
    if group is None:
        if keys := [*merged(params), *(["profile"] if params.profile is not None else [])]:
            raise ValueError(f"{keys[0]}: {device.resource} is not one of the node's interfaces; remove it")
        return {}
    profile = _profile_of(group, allocation)
    ceiling = group.max_tx_rate if profile.max_tx_rate is None else profile.max_tx_rate
    check_claim(params, allocation.set_by_claim, allow=group.allow, vlans=group.allowed_vlans, ceiling=ceiling)
    if "mac" in allocation.set_by_claim and "mac" not in group.allow:
        raise ValueError(f"mac: {device.resource} does not allow it; remove it, or have it added to 'allow'")
    values = merged(group, profile, params) | ({} if params.mac is None else {"mac": _checked_mac(params.mac)})
    if values and "functionIndex" not in device.attributes:
        cause = f"{device.data['name']} is not an SR-IOV function of a card on this node"
        raise ValueError(f"{next(iter(values))}: {cause}; remove it, or offer only functions as {device.resource}")
    return values


def _config_for(
    driver: str, settings: NetworkSettings, allocation: Allocation, device: devlet.Device
) -> tuple[Json, Sequence[str], str | None]:
    """The device's CNI config, the parameters that a claim may set on it, and its parent interface."""
    config, resource = allocation.params.config, device.resource
    if resource == INLINE and settings.inline:
        if "config" in allocation.set_by_claim and not settings.inline.from_claims:
            raise ValueError("config: only a DeviceClass may give a CNI config; remove it from the claim")
        if config is None:
            raise ValueError("config: the resource inline needs a CNI config; use a DeviceClass that has one")
        return chain_of(config), settings.inline.allow, None
    if config is not None:
        raise ValueError(f"config: {resource} has the operator's CNI config, and takes no other; remove it")
    if not is_interface(device) and (network := settings.networks.get(resource)):
        return chain_of(network.config), network.allow, network.needs
    if is_interface(device) and (group := settings.interfaces.get(resource)):
        # An IPAM plugin keeps its leases under the network's name.
        name, ipam = f"{driver}_{resource}", group.ipam
        if (own := _profile_of(group, allocation).ipam) is not None:
            name, ipam = f"{name}_{allocation.params.profile or group.profile}", own
        plugin = {"type": HOST_DEVICE, **({"ipam": ipam} if ipam else {})}
        return chain_of({"cniVersion": "1.0.0", "name": name, **plugin}), group.allow, None
    raise ValueError(f"{resource} is no longer in the driver's config; make the claim again")


def plans_for(
    driver: str, settings: NetworkSettings, allocation: Allocation, others: Sequence[Allocation]
) -> dict[str, Json]:
    """The plans by device ID. Raises ValueError with a message that starts with the parameter that is wrong."""
    params = allocation.params
    for key in ("interface", "address", "mac"):
        if getattr(params, key) is not None and (count := len(allocation.devices)) > 1:
            raise ValueError(f"{key}: one value cannot serve {count} devices; make a request for each")
    for id, count in allocation.shares.items():
        if count > 1:
            raise ValueError(f"count: a request gets one interface on {id}, not {count}; make a request for each")
    if params.interface is not None:
        _check_interface(params.interface, allocation, others)
    plans = {}
    for device in allocation.devices:
        chain, allowed, parent = _config_for(driver, settings, allocation, device)
        function = _function_values(settings, allocation, device)
        for key in ("address", "mac"):
            if getattr(params, key) is not None and key not in (*allowed, *function):
                raise ValueError(f"{key}: {device.resource} does not allow it; remove it, or have it added to 'allow'")
        capabilities: Json = {}
        if params.address is not None:
            capabilities["ips"] = [_checked_address(params.address)]
        if params.mac is not None and "mac" not in function:
            capabilities["mac"] = _checked_mac(params.mac)
        for capability in capabilities:
            chain = with_capability(chain, capability)
        plans[device.id] = {"chain": chain, "capabilities": capabilities, "parent": parent, "function": function}
    return plans
