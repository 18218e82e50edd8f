"""Carries out `evictAfterSeconds`: deletes the pods that hold a device whose fault has lasted, so that they can move.

Where the cluster has device taints, Kubernetes evicts the pods of claims itself, and honours their tolerations. This
module does the same for all other pods. Like Kubernetes' taint eviction, it deletes a pod and does not use the Eviction
API. A disruption budget would keep a pod that cannot work, and an admission policy cannot tell an Eviction's node.
"""

import logging
import time
from collections.abc import Callable

from devlet.agent.per_driver.core_objects import Core
from devlet.agent.per_driver.events import EventReporter, Notice, pod_reference
from devlet.core.eviction_timers import EvictionTimers
from devlet.core.record import Record
from devlet.core.timing import Timing
from devlet.kube.access import Access
from devlet.kube.api import ApiError
from devlet.kube.pods import delete_pod
from devlet.kubelet.pods import PodState
from devlet.model.device import Device
from devlet.model.errors import Failure, explain
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff
from devlet.plugins.deviceplugin.holders import HolderTracker
from devlet.plugins.dra.claims.pods import ClaimPods

log = logging.getLogger(__name__)


class PodEvictor:
    def __init__(
        self,
        seconds: float,
        core: Core,
        holders: HolderTracker,
        claim_pods: ClaimPods,
        access: Access,
        events: EventReporter,
        has_taints: Callable[[], bool | None],
        timing: Timing,
    ) -> None:
        """`has_taints` gives None while it is not known whether the cluster has device taints."""
        self._core, self._holders, self._claim_pods = core, holders, claim_pods
        self._access, self._events, self._has_taints, self._timing = access, events, has_taints, timing
        self._timers = EvictionTimers(seconds, core.usage, core.ledger, core.inventory, timing)
        self._evicted: dict[Record, set[str]] = {}
        self._next_round_at: dict[Record, float] = {}
        self.problems: dict[Record, str] = {}

    def _lasting_fault(self, record: Record) -> Device | None:
        if record.releasing or self._timers.due.isdisjoint(record.shares):
            return None
        return next((device for device in self._timers.faults_of(record) if device.id in self._timers.due), None)

    async def _pods_of(self, record: Record) -> dict[str, str]:
        """NAMESPACE/NAME by UID. A pod in which no container has started has no log link to give its name."""
        pods = self._holders.pods
        if claim := record.dra.claim:
            uids = self._claim_pods.pod_uids(claim, [record])
        else:
            self._holders.identify([record], None if record.pod else await pods.listed())
            uids = set(record.pod_uids)
        names = pods.names()
        # A shared claim's record may still name pods that have finished.
        live = (uid for uid, state in pods.states(sorted(uids)).items() if state is not PodState.ABSENT)
        return {uid: name for uid in live if (name := names.get(uid, record.pod))}

    async def _evict(self, record: Record) -> None:
        evicted = self._evicted.setdefault(record, set())
        for uid, pod in (await self._pods_of(record)).items():
            # This is checked for each pod, because the device may come back during a request.
            device = None if self._core.inventory.error else self._lasting_fault(record)
            if device is None:
                return
            if uid not in evicted and await delete_pod(self._access, pod, uid):
                log.warning("evicted pod %s, because device %s is unusable: %s", pod, device.id, device.fault)
                message = f"has stayed unusable, so pod {pod} is evicted: {device.fault}"
                self._events.report(device.id, Notice("DeviceEviction", message, pod_reference(pod, uid)))
            evicted.add(uid)
        if evicted:
            # A new pod that names the same claim is sent to the same device. Evicting each at once would never end.
            self._next_round_at[record] = time.monotonic() + self._timing.longest_pause

    async def _evict_or_note_problem(self, record: Record) -> None:
        try:
            await self._evict(record)
        except Failure as error:
            problem = f"cannot evict the holder of {', '.join(record.shares)}, {record.holder}: {explain(error)}"
            if isinstance(error, ApiError) and not error.transient:
                problem += "; apply the manifests or the chart again, or allow 'delete' on pods"
            if problem != self.problems.get(record):
                log.error("%s", problem)
            self.problems[record] = problem
        else:
            self.problems.pop(record, None)

    async def run(self) -> None:
        wake, backoff = Signal(), Backoff(self._timing.first_retry, self._timing.slowest_retry)
        with self._timers.running(wake.notify):
            while True:
                seen = wake.count
                due = [record for record in self._core.ledger.records.values() if self._lasting_fault(record)]
                for by_record in (self._evicted, self._next_round_at, self.problems):
                    for record in by_record.keys() - due:
                        del by_record[record]
                for record in due:
                    is_ours = not record.dra.claim or self._has_taints() is False
                    if is_ours and self._next_round_at.get(record, 0) <= time.monotonic():
                        await self._evict_or_note_problem(record)
                if await wake.wait(seen, backoff.next() if due else None):
                    backoff.reset()
