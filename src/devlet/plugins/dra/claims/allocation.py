"""Reads a ResourceClaim, and turns its allocation into the records that the agent should prepare.

A record is the agent's stored account of one request of one claim: its devices, its parameters and its pods. The
scheduler writes a claim's allocated devices and `status.reservedFor`. Everything else in a claim, including the
parameters that the allocation copies from it, is written by the pod's author and is untrusted. Nothing here does I/O.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from devlet.core.params import ParamsSchema
from devlet.core.record import DraDetails, Record
from devlet.kube.api import Object
from devlet.model.allocation import DRA, Claim
from devlet.model.errors import Failure
from devlet.model.names import dns_label, is_dns_label
from devlet.model.quantity import QUANTITY
from devlet.plugins.dra.devices import SHARES_CAPACITY, slot_key


def record_id(claim: Claim, request: str) -> str:
    return dns_label(f"{claim.uid}-{request}")


def by_claim(records: Iterable[Record]) -> dict[Claim, list[Record]]:
    """Group records by their claim, leaving out those of the Device Plugin API."""
    claims: dict[Claim, list[Record]] = defaultdict(list)
    for record in records:
        if record.dra.claim:
            claims[record.dra.claim].append(record)
    return claims


def allocation_of(claim: Object) -> Object:
    """The claim's `status.allocation`, which is empty if the claim is not allocated."""
    return (claim.get("status") or {}).get("allocation") or {}


def results_for(driver: str, claim: Object) -> list[Object]:
    """The allocation's results, one for each device, that belong to this driver."""
    results = (allocation_of(claim).get("devices") or {}).get("results") or ()
    return [result for result in results if result["driver"] == driver]


def results_on(node: str, driver: str, claim: Object) -> list[Object]:
    return [result for result in results_for(driver, claim) if result["pool"] == node]


def request_name(result: Object) -> str:
    """The request's name as the kubelet knows it.

    The result of a prioritized list is named `<request>/<subrequest>`. The kubelet matches only `<request>`, and would
    silently give the container no device for the longer name (GetResources in pkg/kubelet/cm/dra/manager.go).
    """
    return str(result["request"]).partition("/")[0]


def reserved_pods(claim: Object) -> list[Object]:
    """The pods in `status.reservedFor`. From Kubernetes 1.36 that list may name a PodGroup instead."""
    consumers = (claim.get("status") or {}).get("reservedFor") or ()
    return [consumer for consumer in consumers if consumer.get("resource") == "pods"]


def _parameters(claim: Object, driver: str, source: str, result: Object) -> Iterator[object]:
    """The opaque parameters from `source` that apply to the result, in the order in which they are merged."""
    for config in allocation_of(claim)["devices"].get("config") or ():
        opaque, requests = config.get("opaque") or {}, config.get("requests")
        applies = not requests or result["request"] in requests or request_name(result) in requests
        if applies and config.get("source") == source and opaque.get("driver") == driver:
            yield opaque.get("parameters")


def _pod_claim_name(claim: Object) -> str:
    """The pod's own name for a claim made from a template. It becomes part of a path, so any odd name is ignored."""
    name = (claim["metadata"].get("annotations") or {}).get("resource.kubernetes.io/pod-claim-name", "")
    return name if is_dns_label(name) else ""


def _consumed_capacity(result: Object) -> dict[str, str]:
    consumed = result.get("consumedCapacity") or {}
    amounts = {name: str(amount) for name, amount in consumed.items() if name != SHARES_CAPACITY}
    for name, amount in amounts.items():
        if not QUANTITY.fullmatch(amount):
            raise Failure(f"device {result['device']} is granted {amount!r:.60} of {name}, which is not a quantity")
    return amounts


def wanted_records(
    claim: Claim, found: Object, *, driver: str, node: str, params: ParamsSchema, device_id: Callable[[str], str]
) -> list[Record]:
    """One new record for each request that has devices of this driver.

    `claim` is what the kubelet asked for, and `found` is the API server's object of that name. `device_id` maps a
    device's name in the ResourceSlices to the driver's id for it.
    """
    if (uid := found["metadata"]["uid"]) != claim.uid:
        raise Failure(f"claim {claim} has been replaced: its UID is {uid}, not {claim.uid}")
    if not allocation_of(found):
        raise Failure(f"claim {claim} is not allocated")
    pods = reserved_pods(found)
    records: dict[str, Record] = {}
    for result in results_for(driver, found):
        if result["pool"] != node:
            raise Failure(f"device {result['device']} is in pool {result['pool']}, and this is node {node}")
        request = request_name(result)
        if request not in records:
            from_class = list(_parameters(found, driver, "FromClass", result))
            from_claim = list(_parameters(found, driver, "FromClaim", result))
            records[request] = Record(
                id=record_id(claim, request),
                api=DRA,
                slots={},
                params=params.merge(from_class, from_claim),
                pod=f"{claim.namespace}/{pods[0]['name']}" if pods else "",
                pod_uids=tuple(pod["uid"] for pod in pods),
                dra=DraDetails(
                    claim=claim,
                    request=request,
                    subrequest=result["request"].partition("/")[2],
                    admin=result.get("adminAccess") is True,
                    pod_claim=_pod_claim_name(found),
                    set_by_claim=params.names_in(from_claim),
                ),
            )
        slot = slot_key(result["device"], result.get("shareID"))
        records[request].slots[slot] = device_id(result["device"])
        if consumed := _consumed_capacity(result):
            records[request].dra.consumed[slot] = consumed
    return list(records.values())
