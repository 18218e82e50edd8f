"""Finds out which pods use each prepared claim.

The kubelet prepares a claim for its first pod on the node, and makes no call for later pods (PrepareResources in
pkg/kubelet/cm/dra/manager.go). So the claim's records, which the agent stores in its ledger, may lack some pods. The
agent needs them all, to attach their sandboxes and to keep the devices until every one has stopped.

The kubelet's checkpoint names those pods. But that file is in the kubelet's root folder, which an agent that runs as a
pod does not mount. A claim's `status.reservedFor` names them too, so such an agent reads its claims again whenever a
new pod appears in their namespace.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence

from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.core.timing import Timing
from devlet.kube.api import ApiError
from devlet.kube.resource import ResourceApi
from devlet.kubelet.checkpoints import Checkpoint, ClaimEntry
from devlet.kubelet.pods import Pods, PodState
from devlet.model.allocation import Claim
from devlet.model.errors import Failure
from devlet.plugins.dra.claims.allocation import by_claim, request_name, reserved_pods, results_on

_API_CALL_SECONDS = 5
_POLL_SECONDS = 0.1


def update_pod_uids(ledger: Ledger, pods: Pods, record: Record, reserved: Iterable[str]) -> None:
    """Set the record's pods to those that its claim is reserved for, plus its earlier pods that may still run.

    A force-deleted pod leaves `status.reservedFor` at once, while its containers run on.
    """
    uids = tuple(reserved)
    states = pods.states(uid for uid in record.pod_uids if uid not in uids)
    uids += tuple(uid for uid, state in states.items() if state in (PodState.RUNNING, PodState.UNKNOWN))
    if uids and uids != record.pod_uids:
        record.pod_uids = uids
        ledger.save(record, sync=False)  # If this write is lost, the claim still has the same list.


class ClaimReservations:
    """Reads claims from the API server, for an agent that cannot read the kubelet's checkpoint."""

    def __init__(self, ledger: Ledger, pods: Pods, node: str, api: Callable[[], Awaitable[ResourceApi | None]]) -> None:
        self._ledger = ledger
        self._pods = pods
        self._node = node
        self._api = api
        self._looked_up_pods: set[str] = set()
        self._template_claims: set[str] = set()
        """The UIDs of the claims that were made from a template, for one pod."""

    def candidates(self, namespace: str, pod_uid: str) -> list[Claim]:
        """The prepared claims that the pod may be using although their records do not name it."""
        if pod_uid in self._looked_up_pods:
            return []
        # A record with neither pods nor edits is being prepared before binding, and its pod may yet go elsewhere.
        usable = (record for record in self._ledger.records.values() if record.pod_uids or record.edits is not None)
        claims = by_claim(record for record in usable if not record.releasing)
        in_namespace = {claim: records for claim, records in claims.items() if claim.namespace == namespace}
        others = [claim for claim, records in in_namespace.items() if pod_uid not in records[0].pod_uids]
        # A pod with a claim of its own is assumed not to use another pod's template claim. Otherwise each pod of a job
        # would cost one API request for the claim of every other pod.
        has_own_claim = len(others) < len(in_namespace)
        return [claim for claim in others if not (has_own_claim and claim.uid in self._template_claims)]

    async def look_up(self, namespace: str, pod_uids: Iterable[str]) -> None:
        """Add these pods to the records of the claims reserved for them. Raises `ApiError` or `TimeoutError`."""
        uids = set(pod_uids)
        for claim in {claim for uid in uids for claim in self.candidates(namespace, uid)}:
            async with asyncio.timeout(_API_CALL_SECONDS):
                api = await self._api()
                found = await api.claim(claim.namespace, claim.name) if api else None
            if found and found["metadata"]["uid"] == claim.uid:
                if any(owner.get("kind") == "Pod" for owner in found["metadata"].get("ownerReferences") or ()):
                    self._template_claims.add(claim.uid)
                for record in self._ledger.of_claim(claim.uid):
                    update_pod_uids(self._ledger, self._pods, record, (pod["uid"] for pod in reserved_pods(found)))
        self._looked_up_pods |= uids

    async def reserved_for(self, claim: Claim) -> set[str]:
        """The UIDs of the pods that the claim is reserved for. Empty if the API server does not say."""
        try:
            async with asyncio.timeout(_API_CALL_SECONDS):
                api = await self._api()
                found = await api.claim(claim.namespace, claim.name) if api else None
        except (ApiError, TimeoutError):
            return set()
        return {pod["uid"] for pod in reserved_pods(found)} if found else set()

    async def look_up_started_pods(self) -> None:
        claims = by_claim(self._ledger.records.values())
        names = self._pods.names() if claims else {}
        self._looked_up_pods &= names.keys()
        self._template_claims &= {claim.uid for claim in claims}
        for namespace in {claim.namespace for claim in claims}:
            try:
                await self.look_up(namespace, [uid for uid, name in names.items() if name.startswith(f"{namespace}/")])
            except (ApiError, TimeoutError):
                return  # The next round tries again.

    async def allocated_here(self, driver: str) -> dict[str, ClaimEntry]:
        """By UID, the reserved claims that have devices of this node, in the form of the kubelet's checkpoint.

        Only the namespaces that have a pod on this node are listed. Raises `ApiError` or `TimeoutError`.
        """
        entries = {}
        for namespace in sorted({name.partition("/")[0] for name in self._pods.names().values()}):
            async with asyncio.timeout(_API_CALL_SECONDS):
                api = await self._api()
            if api is None:
                break
            async for claim in api.claims(namespace, _API_CALL_SECONDS):
                results = results_on(self._node, driver, claim)
                devices = [(request_name(result), result["device"]) for result in results]
                if devices and (uids := tuple(pod["uid"] for pod in reserved_pods(claim))):
                    metadata = claim["metadata"]
                    entries[metadata["uid"]] = ClaimEntry(namespace, metadata["name"], uids, {driver: devices})
        return entries


class ClaimPods:
    """Answers from the ledger's records and the kubelet's checkpoint together."""

    def __init__(
        self, ledger: Ledger, pods: Pods, checkpoint: Checkpoint[dict[str, ClaimEntry]], timing: Timing
    ) -> None:
        self._ledger = ledger
        self._timing = timing
        self.pods = pods
        self.checkpoint = checkpoint
        self.reservations: ClaimReservations | None = None
        """None unless the agent serves DRA."""

    def checkpoint_fallback(self) -> ClaimReservations | None:
        """What to ask in place of the kubelet's checkpoint, or None if the checkpoint can be read."""
        return self.reservations if self.checkpoint.read() is None else None

    def records_of_pod(self, pod_uid: str) -> list[Record]:
        claims = [(record, record.dra.claim.uid) for record in self._ledger.records.values() if record.dra.claim]
        entries = (self.checkpoint.read() or {}) if claims else {}
        return [
            record
            for record, claim_uid in claims
            if pod_uid in record.pod_uids or (claim_uid in entries and pod_uid in entries[claim_uid].pod_uids)
        ]

    def pod_uids(self, claim: Claim, records: Sequence[Record]) -> set[str]:
        entry = (self.checkpoint.read() or {}).get(claim.uid)
        return {*(entry.pod_uids if entry else ()), *(uid for record in records for uid in record.pod_uids)}

    async def wait_until_stopped(self, claim: Claim, records: Sequence[Record], deadline: float) -> None:
        """Wait until no pod of the claim runs, or raise `Failure` at the deadline.

        The kubelet may unprepare a force-deleted pod's claim while the pod's containers still run.
        """
        given = [record for record in records if record.begun_boot == self._ledger.boot and not record.releasing]
        uids = self.pod_uids(claim, given) if given else set()
        # This must not wait for the deadline. A call never reaches that if the kubelet or the agent keeps restarting.
        look_at = time.monotonic() + self._timing.start_grace
        while uids and (running := await self.pods.running(uids)):
            if time.monotonic() >= min(look_at, deadline):
                if await self._have_only_leaked_processes(claim, running):
                    return
                look_at = time.monotonic() + self._timing.start_grace
            if time.monotonic() >= deadline:
                raise Failure(f"claim {claim} is in use by pod {min(running)}, which has not stopped")
            await asyncio.sleep(min(_POLL_SECONDS, deadline - time.monotonic()))

    async def _have_only_leaked_processes(self, claim: Claim, uids: set[str]) -> bool:
        """True if these pods' processes belong to containers that never started.

        If the kubelet dies during StartContainer, containerd can leave `runc init` behind. The kubelet kills that with
        the pod's cgroup, but only after the unprepare (SyncTerminatingPod, then SyncTerminatedPod). A pod that still
        has its reservation was not force-deleted, so the runtime has told the kubelet that its containers have stopped.
        """
        if self.reservations is None or self.pods.may_run_started_container(uids):
            return False
        return uids <= await self.reservations.reserved_for(claim)
