"""The pods, claims and classes that tests ask for devices with."""

from collections.abc import Mapping, Sequence
from typing import Any

from dev.harness.api import Object

IMAGE = "localhost/busybox:1"
# A container's first process ignores SIGTERM unless it traps it, and would sit out its grace period.
IDLE = "trap 'exit 0' TERM; sleep 2147483647 & wait"


def pod(
    name: str,
    *,
    limits: Mapping[str, int] | None = None,
    claims: Sequence[str] = (),
    templates: Sequence[str] = (),
    script: str = IDLE,
    **spec: Any,
) -> Object:
    """One container that has the `limits`, `claims` and claim `templates`. `spec` adds or replaces fields."""
    sources = [{"name": each, "resourceClaimName": each} for each in claims]
    sources += [{"name": each, "resourceClaimTemplateName": each} for each in templates]
    resources = {"limits": dict(limits or {}), "claims": [{"name": each["name"]} for each in sources]}
    return {
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "containers": [{"name": "main", "image": IMAGE, "command": ["sh", "-c", script], "resources": resources}],
            "resourceClaims": sources,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "dnsPolicy": "Default",  # There is no cluster DNS, and each pod would get warnings that say so.
            "automountServiceAccountToken": False,
            **spec,
        },
    }


def replica_set(template: Object, replicas: int = 1) -> Object:
    """A ReplicaSet of such pods, with the pod's name."""
    labels = {"app": template["metadata"]["name"]}
    pods = {"metadata": {"labels": labels}, "spec": {**template["spec"], "restartPolicy": "Always"}}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": pods}
    return {"kind": "ReplicaSet", "metadata": template["metadata"], "spec": spec}


def device_class(driver: str, parameters: Object | None = None, **spec: Any) -> Object:
    """A class of all the driver's devices, named after it. `spec` adds or replaces fields of the spec."""
    usual = {"selectors": _selectors(f"device.driver == '{driver}'"), "config": _config(driver, parameters)}
    return {"kind": "DeviceClass", "metadata": {"name": driver}, "spec": {**usual, **spec}}


def request(name: str, device_class: str, *, cel: str | None = None, **fields: Any) -> Object:
    """`fields` go under `exactly`: count, allocationMode, adminAccess, capacity, tolerations."""
    return {"name": name, "exactly": {"deviceClassName": device_class, "selectors": _selectors(cel), **fields}}


def first_available(name: str, *choices: Object) -> Object:
    """A request for the first of these `request`s that can be met."""
    return {"name": name, "firstAvailable": [{"name": each["name"], **each["exactly"]} for each in choices]}


def claim(
    name: str, driver: str, *, requests: Sequence[Object] = (), parameters: Object | None = None, **one: Any
) -> Object:
    """A claim with the `requests`, or else with the one `request("device", driver, **one)`."""
    assert not (requests and one), f"give {', '.join(one)} to one of the requests"
    devices = {"requests": list(requests) or [request("device", driver, **one)], "config": _config(driver, parameters)}
    return {"kind": "ResourceClaim", "metadata": {"name": name}, "spec": {"devices": devices}}


def claim_template(name: str, driver: str, **options: Any) -> Object:
    """A ResourceClaimTemplate, from the same arguments as `claim`."""
    spec = claim(name, driver, **options)["spec"]
    return {"kind": "ResourceClaimTemplate", "metadata": {"name": name}, "spec": {"spec": spec}}


def _selectors(cel: str | None) -> list[Object]:
    return [{"cel": {"expression": cel}}] if cel else []


def _config(driver: str, parameters: Object | None) -> list[Object]:
    return [] if parameters is None else [{"opaque": {"driver": driver, "parameters": parameters}}]
