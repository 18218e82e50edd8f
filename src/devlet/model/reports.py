"""What a hook says about a device for its claim's status, checked against Kubernetes' limits."""

import ipaddress
import json
from collections.abc import Iterable, Mapping
from typing import Any

DATA_BYTES_LIMIT = 10 * 1024
IPS_LIMIT = 16
_TEXT_BYTES_LIMITS = {"interfaceName": 256, "hardwareAddress": 128}


def checked_report(
    data: Mapping[str, Any] | None, interface_name: str | None, ips: Iterable[str], hardware_address: str | None
) -> dict[str, Any]:
    """The fields as the status has them. Raises ValueError for what the API server would refuse."""
    report: dict[str, Any] = {}
    if data is not None:
        try:
            text = json.dumps({**data}, allow_nan=False, separators=(",", ":"))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"a report's data must be a JSON object: {error}") from None
        if len(text) > DATA_BYTES_LIMIT:
            raise ValueError(f"a report's data is over {DATA_BYTES_LIMIT} bytes; report less")
        report["data"] = json.loads(text)
    network: dict[str, Any] = {"interfaceName": interface_name, "hardwareAddress": hardware_address}
    for name, limit in _TEXT_BYTES_LIMITS.items():
        if network[name] and not (isinstance(network[name], str) and len(network[name].encode()) <= limit):
            raise ValueError(f"a report's {name} must be text of at most {limit} bytes")
    addresses = [ips] if isinstance(ips, str) else ips
    network["ips"] = list(dict.fromkeys(ipaddress.ip_interface(ip).with_prefixlen for ip in addresses))
    if len(network["ips"]) > IPS_LIMIT:
        raise ValueError(f"a report can have {IPS_LIMIT} ips; report fewer")
    if given := {name: value for name, value in network.items() if value}:
        report["networkData"] = given
    return report
