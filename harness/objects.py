"""The pods, claims and classes that tests ask for devices with."""

from collections.abc import Mapping, Sequence
from typing import Any

from harness.api import Object

IMAGE = "localhost/busybox:1"
# A container's first process ignores SIGTERM unless it traps it, and would sit out its grace period.
IDLE = "trap 'exit 0' TERM; sleep 2147483647 & wait"


def pod(
    name: str, *, limits: Mapping[str, int] | None = None, claims: Sequence[str] = (), script: str = IDLE, **spec: Any
) -> Object:
    """One container that has the `limits` and the named ResourceClaims. `spec` adds or replaces fields of the spec."""
    resources = {"limits": dict(limits or {}), "claims": [{"name": claim} for claim in claims]}
    return {
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "containers": [{"name": "main", "image": IMAGE, "command": ["sh", "-c", script], "resources": resources}],
            "resourceClaims": [{"name": claim, "resourceClaimName": claim} for claim in claims],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "dnsPolicy": "Default",  # There is no cluster DNS, and each pod would get warnings that say so.
            "automountServiceAccountToken": False,
            **spec,
        },
    }


def device_class(driver: str, parameters: Object | None = None) -> Object:
    """A class of all the driver's devices, named after it."""
    spec = {"selectors": _selectors(f"device.driver == '{driver}'"), "config": _config(driver, parameters)}
    return {"kind": "DeviceClass", "metadata": {"name": driver}, "spec": spec}


def claim(
    name: str, driver: str, *, cel: str | None = None, count: int = 1, parameters: Object | None = None
) -> Object:
    """A claim on `device_class(driver)`. `Namespace.apply` converts it for a cluster older than 1.34."""
    request = {"name": "device", "exactly": {"deviceClassName": driver, "count": count, "selectors": _selectors(cel)}}
    return {
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": {"devices": {"requests": [request], "config": _config(driver, parameters)}},
    }


def convert(body: Object, version: str) -> Object:
    """A resource.k8s.io/v1 object in an older `version`. Before v1beta2, a request has no `exactly` level."""

    def flatten(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: flatten(item) for key, item in {**value, **value.get("exactly", {})}.items() if key != "exactly"
            }
        return [flatten(item) for item in value] if isinstance(value, list) else value

    return {**(flatten(body) if version.endswith(("/v1alpha3", "/v1beta1")) else body), "apiVersion": version}


def _selectors(cel: str | None) -> list[Object]:
    return [{"cel": {"expression": cel}}] if cel else []


def _config(driver: str, parameters: Object | None) -> list[Object]:
    return [] if parameters is None else [{"opaque": {"driver": driver, "parameters": parameters}}]
