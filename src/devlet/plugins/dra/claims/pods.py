"""Learns from the API server which pods use this node's claims, where the kubelet's checkpoint cannot be read.

The kubelet prepares a claim for its first pod on the node, and makes no call for later ones. Its checkpoint names them,
but that file is in the kubelet's root folder, which the agent's pod does not mount. A claim's `status.reservedFor`
names them too, so claims are read again when a new pod appears in their namespace.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.kube.api import ApiError, Object
from devlet.kube.resource import ResourceApi
from devlet.kubelet.checkpoints import ClaimEntry
from devlet.kubelet.pods import Pods, PodState
from devlet.model.allocation import Claim
from devlet.plugins.dra.claims.cdi_files import by_claim

_CALL_SECONDS = 5


def _reserved_uids(claim: Object) -> list[str]:
    users = (claim.get("status") or {}).get("reservedFor") or ()
    return [user["uid"] for user in users if user.get("resource") == "pods"]


class Reservations:
    """Each call to the API server raises `ApiError` or `TimeoutError` if it fails."""

    def __init__(self, ledger: Ledger, pods: Pods, node: str, api: Callable[[], Awaitable[ResourceApi | None]]) -> None:
        self._ledger = ledger
        self._pods = pods
        self._node = node
        self._api = api
        self._looked_up: set[str] = set()
        self._generated: set[str] = set()
        """The UIDs of the claims that were made from a template, for one pod."""

    def candidates(self, namespace: str, pod_uid: str) -> list[Claim]:
        """The prepared claims that the pod may use without the agent's knowing."""
        if pod_uid in self._looked_up:
            return []
        claims = by_claim(r for r in self._ledger.records.values() if not r.releasing)
        near = {claim: records for claim, records in claims.items() if claim.namespace == namespace}
        others = [claim for claim, records in near.items() if pod_uid not in records[0].pod_uids]
        # Otherwise each pod of a job would cost a request for the claim of every other one.
        has_own_claim = len(others) < len(near)
        return [claim for claim in others if not (has_own_claim and claim.uid in self._generated)]

    async def look_up(self, namespace: str, pod_uids: Iterable[str]) -> None:
        """Add these pods to the records of the claims that are reserved for them."""
        uids = set(pod_uids)
        for claim in {claim for uid in uids for claim in self.candidates(namespace, uid)}:
            async with asyncio.timeout(_CALL_SECONDS):
                api = await self._api()
                found = await api.claim(claim.namespace, claim.name) if api else None
            if found and found["metadata"]["uid"] == claim.uid:
                if any(owner.get("kind") == "Pod" for owner in found["metadata"].get("ownerReferences") or ()):
                    self._generated.add(claim.uid)
                for record in self._ledger.of_claim(claim.uid):
                    add_pods(self._ledger, self._pods, record, _reserved_uids(found))
        self._looked_up |= uids

    async def look_up_started_pods(self) -> None:
        claims = by_claim(self._ledger.records.values())
        names = self._pods.names() if claims else {}
        self._looked_up &= names.keys()
        self._generated &= {claim.uid for claim in claims}
        for namespace in {claim.namespace for claim in claims}:
            try:
                await self.look_up(namespace, [uid for uid, name in names.items() if name.startswith(f"{namespace}/")])
            except (ApiError, TimeoutError):
                return  # the next round tries again

    async def allocated_here(self, driver: str) -> dict[str, ClaimEntry]:
        """By UID, the claims with this node's devices, from the namespaces that have a pod here."""
        entries = {}
        for namespace in sorted({name.partition("/")[0] for name in self._pods.names().values()}):
            async with asyncio.timeout(_CALL_SECONDS):
                api = await self._api()
            if api is None:
                break
            async for claim in api.claims(namespace, _CALL_SECONDS):
                allocation = (claim.get("status") or {}).get("allocation") or {}
                devices = [
                    (result["request"].partition("/")[0], result["device"])
                    for result in (allocation.get("devices") or {}).get("results") or ()
                    if (result["driver"], result["pool"]) == (driver, self._node)
                ]
                if devices and (uids := tuple(_reserved_uids(claim))):
                    metadata = claim["metadata"]
                    entries[metadata["uid"]] = ClaimEntry(namespace, metadata["name"], uids, {driver: devices})
        return entries


def add_pods(ledger: Ledger, pods: Pods, record: Record, reserved: Iterable[str]) -> None:
    """Note the pods that a claim is reserved for. A force-deleted pod is no longer one of them, and may still run."""
    uids = tuple(reserved)
    states = pods.states(uid for uid in record.pod_uids if uid not in uids)
    uids += tuple(uid for uid, state in states.items() if state in (PodState.RUNNING, PodState.UNKNOWN))
    if uids and uids != record.pod_uids:
        record.pod_uids = uids
        ledger.save(record, sync=False)  # the claim says the same if this is lost
