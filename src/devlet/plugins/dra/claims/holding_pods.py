"""Names the pods behind each allocation, for `devlet status` and the metrics. No decision about a device rests on it.

A record has the name of only one pod, but a claim can have many. It also keeps the UIDs of a claim's earlier pods,
because the kubelet makes no call when one of several ends. This module reads only files on the node.
"""

import functools
from typing import NamedTuple

from devlet.core.record import Record
from devlet.kubelet.checkpoints import Checkpoint, ClaimEntry
from devlet.kubelet.pods import Pods, PodState


class HoldingPod(NamedTuple):
    """The name and the namespace can be unknown until the pod's first container has started."""

    namespace: str | None
    name: str | None
    uid: str


class HoldingPods:
    """It reads the node once, and only if there is a holder. So make a new one for each report."""

    def __init__(self, pods: Pods, checkpoint: Checkpoint[dict[str, ClaimEntry]]) -> None:
        self._pods = pods
        self._checkpoint = checkpoint

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        return self._pods.names()

    @functools.cached_property
    def _claims(self) -> dict[str, ClaimEntry]:
        return self._checkpoint.read() or {}

    def of(self, record: Record) -> list[HoldingPod]:
        claim = record.dra.claim
        entry = self._claims.get(claim.uid) if claim else None
        uids = list(dict.fromkeys([*record.pod_uids, *(entry.pod_uids if entry else ())]))
        if len(uids) > 1:
            uids = [uid for uid, state in self._pods.states(uids).items() if state is not PodState.ABSENT] or uids

        def pod(uid: str) -> HoldingPod:
            recorded = record.pod if record.pod_uids == (uid,) else ""
            known = (claim and self._names.get(uid)) or recorded or self._names.get(uid, "")
            namespace, _, name = known.partition("/")
            return HoldingPod(claim.namespace if claim else namespace or None, name or None, uid)

        return sorted(map(pod, uids), key=lambda each: (each.name or "", each.uid))
