"""Creates, watches and deletes the pods of a plan, a few at a time, and begins the fault that comes with each.

It polls the API server, and writes what it sees into each pod's history. It judges nothing. Every step can safely be
repeated, so a poll that an outage of the API server cuts short is simply made again.
"""

import contextlib
import functools
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dev import harness
from dev.harness.api import Object
from dev.soak import journal
from dev.soak.faults import API_ERRORS, Faults
from dev.soak.observations import PodHistory, now
from dev.soak.plan import FORCED, Step
from dev.soak.rig import FOREVER, Rig, hold, pods_with_processes

_POLL_SECONDS = 0.25
# A pod that takes longer than this is waiting out a backoff of Kubernetes, and the next pod need not wait for it.
_SLOW_POD_SECONDS = 20
_GIVE_UP_SECONDS = 150
# Each pod with a limit that comes while the agent or the kubelet is away is lost. The judge's limit on such losses is
# set for this many pods at once, so a higher --at-once applies only at other times.
_AT_ONCE_WITHOUT_PLUGIN = 6
# A kubelet that restarts may kill a pod and leave its phase at Running. Such a pod is deleted this long after its time.
_OVERDUE_SECONDS = 15
# A forced deletion leaves a pod 2 s, or what is left of the grace period of an earlier, ordinary one.
_LONG_GRACE_SECONDS = 6


@dataclass
class _ActivePod:
    step: Step
    history: PodHistory
    uid: str = ""


class Traffic:
    def __init__(self, rig: Rig, namespace: harness.Namespace, faults: Faults, at_once: int) -> None:
        self._rig = rig
        self._api = rig.cluster.api
        self._namespace = namespace
        self._faults = faults
        self._at_once = at_once
        self._active: dict[str, _ActivePod] = {}
        # A pod that never started cannot be force-deleted while it holds a device, so a later pod takes its place.
        self._forced_owed = 0
        self._troubles_asked: set[str] = set()
        self._journal = journal.Reader(rig.shared)
        self._starts: Counter[str] = Counter()
        self.histories: list[PodHistory] = []
        self.stuck: list[str] = []
        """The pods that were deleted and did not end. The run goes on without them, and then fails."""

    def run(self, steps: Sequence[Step]) -> None:
        waiting = deque(steps)
        while self._faults.busy() or waiting or self._active:
            with contextlib.suppress(*API_ERRORS):
                self._poll()
                while waiting and self._may_create(waiting[0]) and self._trouble_has_begun(waiting[0]):
                    self._create(waiting[0])
                    waiting.popleft()
                    if len(self.histories) % 50 == 0:
                        print(f"{len(self.histories)} pods created, {self._faults.done.total()} faults", flush=True)
            time.sleep(_POLL_SECONDS)

    def _trouble_has_begun(self, step: Step) -> bool:
        """Begin the step's trouble, if it has one. The pod must come after that."""
        if step.trouble and step.name not in self._troubles_asked:
            if self._faults.busy():
                return False
            self._troubles_asked.add(step.name)
            self._faults.begin_trouble(step.trouble)
        return self._faults.troubles_begun == len(self._troubles_asked)

    def _may_create(self, step: Step) -> bool:
        if step.fault not in (None, FORCED) and self._faults.busy():
            return False
        ages = [now() - pod.history.created for pod in self._active.values() if pod.history.finished is None]
        # The kubelet rejects a pod at once. If each were replaced at once, a restart would cost more pods on a slower
        # machine. So the pods that are lost during a fault count as under way until it is over. During a trouble they
        # are replaced at once, as a controller would do, because then it is for devlet to stop the losses.
        lost = sum(self._faults.began < (pod.failed or 0) for pod in self.histories) if self._faults.busy() else 0
        is_away = self._faults.busy() and self._faults.program in ("agent", "kubelet")
        at_once = min(self._at_once, _AT_ONCE_WITHOUT_PLUGIN) if is_away else self._at_once
        # If it is the whole cluster that has stalled, more pods would only pile up.
        return lost + sum(age < _SLOW_POD_SECONDS for age in ages) < at_once and len(ages) < self._at_once * 1.5

    def _create(self, planned: Step) -> None:
        step, at = planned, now()
        if step.fault == FORCED or (self._forced_owed and not step.fault):
            step = replace(step, fault=FORCED, finishes=False, ignores_sigterm=True)
        self._namespace.apply(self._body(step))
        history = PodHistory(
            name=step.name, api=step.api, entry=step.entry, devices=step.devices, created=at, last_unscheduled=at
        )
        self.histories.append(history)
        self._active[step.name] = _ActivePod(step, history)
        self._forced_owed -= step.fault != planned.fault
        if step.fault and step.fault != FORCED:
            self._faults.begin(step.fault, step.fault_delay)

    def _body(self, step: Step) -> Object:
        devices = self._rig.pools[step.entry].in_container
        script = hold(step.seconds if step.finishes else FOREVER, ignores_sigterm=step.ignores_sigterm, devices=devices)
        return self._rig.pod(
            step.name,
            step.api,
            "true" if step.holder == "init" else script,
            count=step.devices,
            entry=step.entry,
            init={"main": None, "init": script, "both": hold(0.1, devices=devices)}[step.holder],
            automountServiceAccountToken=step.token,
            terminationGracePeriodSeconds=_LONG_GRACE_SECONDS if step.fault == FORCED else 1,
        )

    def _poll(self) -> None:
        asked = now()
        listed = {pod["metadata"]["name"]: pod for pod in self._api.find("Pod", self._namespace.name)}
        # These are read after the pods, so that a pod that has finished has also written its lines.
        self._starts.update(line.who for line in self._journal.new_lines() if line.what == "start")
        running = functools.cache(pods_with_processes)  # It reads all of /proc, and most polls do not need it.
        for name, active in list(self._active.items()):
            step, history, pod = active.step, active.history, listed.get(name)
            expected_starts = step.devices * (2 if step.holder == "both" else 1)
            if not (history.started or history.failed) and self._starts[name] >= expected_starts:
                history.started = now()
            if not pod or pod["status"]["phase"] in ("Succeeded", "Failed"):
                history.finished = history.finished or now()
            if history.finished and not history.ended and active.uid not in running():
                history.ended = now()
            if history.deleted and now() - history.deleted > _GIVE_UP_SECONDS:
                self.stuck.append(
                    f"{name} ({step.api}), deleted at {history.deleted}: {self._namespace.events(name)[-1:]}"
                )
                print(f"{name} was deleted, and does not end", flush=True)
                del self._active[name]
                continue
            if pod:
                active.uid = pod["metadata"]["uid"]
                if not pod["spec"].get("nodeName"):
                    history.last_unscheduled = asked
                self._delete_when_due(step, history, pod)
            elif history.ended:
                del self._active[name]
                if step.fault == FORCED and history.started:
                    self._faults.done[FORCED] += 1
                elif step.fault == FORCED:
                    self._forced_owed += 1

    def _delete_when_due(self, step: Step, history: PodHistory, pod: Object) -> None:
        if history.deleted:
            if step.fault == FORCED and now() - history.deleted > 1:
                self._api.delete("Pod", step.name, self._namespace.name, force=True)
            return
        if not history.started:
            due = history.finished or history.created + _GIVE_UP_SECONDS
        elif history.finished:
            due = history.finished + step.stays
        else:
            due = history.started + step.seconds + (_OVERDUE_SECONDS if step.finishes else 0)
        if now() < due:
            return
        if not (history.started or history.failed):
            history.reason, history.failed = self._reason(pod), now()
        # Half of the forced deletions follow an ordinary one, whose longer grace period then still applies.
        self._api.delete("Pod", step.name, self._namespace.name, force=step.fault == FORCED and step.fault_delay < 0.75)
        history.deleted = now()

    def _reason(self, pod: Object) -> str:
        """Why the pod did not start, in the words of Kubernetes."""
        status = pod["status"]
        if status.get("reason"):
            return f"{status['reason']}: {status.get('message', '')}"
        containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
        for ended in filter(None, (container["state"].get("terminated") for container in containers)):
            if ended["exitCode"]:
                return f"{ended.get('reason')} with status {ended['exitCode']}: {ended.get('message', '')}"
        events = self._namespace.events(pod["metadata"]["name"])
        return f"still {status['phase']}: {events[-1] if events else 'no event'}"
