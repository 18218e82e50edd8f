"""From a ResourceClaim to what this driver is asked for. All of it but the results is the pod's author's word."""

from collections.abc import Callable, Iterator

from devlet.core.params import ParamsSchema
from devlet.core.record import Record
from devlet.kube.access import Object
from devlet.model.allocation import DRA, Claim
from devlet.model.errors import Failure
from devlet.model.names import dns_label


def record_id(claim: Claim, request: str) -> str:
    return dns_label(f"{claim.uid}-{request}")


def allocated(claim: Claim, found: Object | None) -> Object:
    """The `devices` part of the claim's allocation."""
    if found is None:
        raise Failure(f"claim {claim} does not exist")
    if (uid := found["metadata"]["uid"]) != claim.uid:
        raise Failure(f"claim {claim} has been replaced: its UID is {uid}, not {claim.uid}")
    allocation = (found.get("status") or {}).get("allocation")
    if not allocation:
        raise Failure(f"claim {claim} is not allocated")
    return allocation.get("devices") or {}


def pod_uids(found: Object) -> tuple[str, ...]:
    users = (found.get("status") or {}).get("reservedFor") or ()
    return tuple(user["uid"] for user in users if user.get("resource") == "pods")


def _parameters(devices: Object, driver: str, source: str, request: str) -> Iterator[object]:
    for config in devices.get("config") or ():
        opaque, requests = config.get("opaque") or {}, config.get("requests")
        applies = not requests or request in requests or request.partition("/")[0] in requests
        if applies and config.get("source") == source and opaque.get("driver") == driver:
            yield opaque.get("parameters")


def _is_admin(found: Object, result: Object) -> bool:
    if "adminAccess" in result:
        return result["adminAccess"] is True
    # In 1.31 only the request says so.
    requests = ((found.get("spec") or {}).get("devices") or {}).get("requests") or ()
    old = found.get("apiVersion", "").endswith("/v1alpha3")
    return old and any(request["name"] == result["request"] and request.get("adminAccess") for request in requests)


def wanted_by(
    claim: Claim, found: Object | None, *, driver: str, node: str, params: ParamsSchema, device_id: Callable[[str], str]
) -> list[Record]:
    """One record for each request that has devices of ours."""
    devices = allocated(claim, found)
    assert found is not None
    records: dict[str, Record] = {}
    for result in devices.get("results") or ():
        if result["driver"] != driver:
            continue
        if result["pool"] != node:
            raise Failure(f"device {result['device']} is in pool {result['pool']}, and this is node {node}")
        # The kubelet knows a prioritized list by its own name, without the chosen entry's.
        request = result["request"].partition("/")[0]
        if request not in records:
            sources = (list(_parameters(devices, driver, s, result["request"])) for s in ("FromClass", "FromClaim"))
            records[request] = Record(
                id=record_id(claim, request),
                api=DRA,
                slots={},
                claim=claim,
                request=request,
                admin=_is_admin(found, result),
                params=params.merge(*sources),
                pod_uids=pod_uids(found),
            )
            users = found["status"].get("reservedFor") or ()
            records[request].pod = next((f"{claim.namespace}/{user['name']}" for user in users), "")
        records[request].slots[result["device"]] = device_id(result["device"])
    return list(records.values())
