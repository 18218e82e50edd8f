"""From a ResourceClaim to what this driver is asked for. All of it but the results is the pod's author's word."""

from collections.abc import Callable, Iterator

from devlet.core.params import ParamsSchema
from devlet.core.record import DraDetails, Record
from devlet.kube.api import Object
from devlet.model.allocation import DRA, Claim
from devlet.model.errors import Failure
from devlet.model.names import dns_label, is_dns_label
from devlet.model.quantity import QUANTITY
from devlet.plugins.dra.devices import SHARES, slot_key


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


def _pods(found: Object) -> list[Object]:
    """From 1.36 a claim may be reserved for a PodGroup instead."""
    return [user for user in found["status"].get("reservedFor") or () if user.get("resource") == "pods"]


def _parameters(devices: Object, driver: str, source: str, request: str) -> Iterator[object]:
    for config in devices.get("config") or ():
        opaque, requests = config.get("opaque") or {}, config.get("requests")
        applies = not requests or request in requests or request.partition("/")[0] in requests
        if applies and config.get("source") == source and opaque.get("driver") == driver:
            yield opaque.get("parameters")


def _pod_claim(found: Object) -> str:
    name = (found["metadata"].get("annotations") or {}).get("resource.kubernetes.io/pod-claim-name", "")
    return name if is_dns_label(name) else ""


def _granted(result: Object) -> dict[str, str]:
    amounts = {name: str(amount) for name, amount in (result.get("consumedCapacity") or {}).items() if name != SHARES}
    for name, amount in amounts.items():
        if not QUANTITY.fullmatch(amount):
            raise Failure(f"device {result['device']} is granted {amount!r:.60} of {name}, which is not a quantity")
    return amounts


def wanted_by(
    claim: Claim, found: Object | None, *, driver: str, node: str, params: ParamsSchema, device_id: Callable[[str], str]
) -> list[Record]:
    """One record for each request that has devices of ours."""
    devices = allocated(claim, found)
    assert found is not None
    pods = _pods(found)
    records: dict[str, Record] = {}
    for result in devices.get("results") or ():
        if result["driver"] != driver:
            continue
        if result["pool"] != node:
            raise Failure(f"device {result['device']} is in pool {result['pool']}, and this is node {node}")
        # The kubelet knows a prioritized list by its own name, without the chosen entry's.
        request = result["request"].partition("/")[0]
        if request not in records:
            from_class, from_claim = (
                list(_parameters(devices, driver, s, result["request"])) for s in ("FromClass", "FromClaim")
            )
            records[request] = Record(
                id=record_id(claim, request),
                api=DRA,
                slots={},
                dra=DraDetails(
                    claim=claim,
                    request=request,
                    admin=result.get("adminAccess") is True,
                    pod_claim=_pod_claim(found),
                ),
                params=params.merge(from_class, from_claim),
                pod=f"{claim.namespace}/{pods[0]['name']}" if pods else "",
                pod_uids=tuple(pod["uid"] for pod in pods),
            )
            records[request].dra.set_by_claim = params.names_in(from_claim)
        slot = slot_key(result["device"], result.get("shareID"))
        records[request].slots[slot] = device_id(result["device"])
        if granted := _granted(result):
            records[request].dra.consumed[slot] = granted
    return list(records.values())
