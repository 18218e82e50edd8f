"""Takes each pod of the plan through its life, a few at a time."""

import contextlib
import re
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dev import harness
from dev.harness.api import Object
from dev.soak.faults import OUTAGE, Faults
from dev.soak.plan import FORCED, Step
from dev.soak.rig import FOREVER, Rig, hold

_TICK_SECONDS = 0.25
# A pod that takes longer is sitting out some backoff of Kubernetes', and the next one need not wait for it.
_SEAT_SECONDS = 20
_GIVE_UP_SECONDS = 150
# A kubelet that restarts may kill a pod, and leave its phase at Running.
_OVERDUE_SECONDS = 15
# A forced deletion leaves a pod 2 s, or what is left of the grace period of an earlier, ordinary one.
_LONG_GRACE_SECONDS = 6


@dataclass
class _Life:
    step: Step
    created: float
    started: float | None = None
    ended: float | None = None
    deleted: float | None = None


class Traffic:
    def __init__(self, rig: Rig, namespace: harness.Namespace, faults: Faults, at_once: int) -> None:
        self._rig = rig
        self._api = rig.cluster.api
        self._namespace = namespace
        self._faults = faults
        self._at_once = at_once
        self._lives: dict[str, _Life] = {}
        self._forced_owed = 0
        self.ran: list[Step] = []
        self.not_run: dict[str, str] = {}
        """The reason, by pod."""

    def run(self, steps: Sequence[Step]) -> None:
        waiting = deque(steps)
        while self._faults.busy() or waiting or self._lives:
            # Every move can be made twice, so a tick that an outage cuts short is simply taken again.
            with contextlib.suppress(*OUTAGE):
                self._advance_all()
                while waiting and self._has_room(waiting[0]):
                    self._create(waiting[0])
                    waiting.popleft()
                    if (made := len(steps) - len(waiting)) % 50 == 0:
                        print(f"{made} pods made, {len(self.ran)} run, {self._faults.done.total()} faults", flush=True)
            time.sleep(_TICK_SECONDS)

    def _has_room(self, step: Step) -> bool:
        if step.fault not in (None, FORCED) and self._faults.busy():
            return False
        ages = [time.monotonic() - life.created for life in self._lives.values() if life.ended is None]
        # If it is the whole cluster that has stalled, more pods would only pile up.
        return sum(age < _SEAT_SECONDS for age in ages) < self._at_once and len(ages) < self._at_once * 1.5

    def _create(self, planned: Step) -> None:
        step = planned
        if step.fault == FORCED or (self._forced_owed and not step.fault):
            step = replace(step, fault=FORCED, finishes=False, ignores_sigterm=True)
        self._namespace.apply(self._body(step))
        self._lives[step.name] = _Life(step, time.monotonic())
        self._forced_owed -= step.fault != planned.fault
        if step.fault and step.fault != FORCED:
            self._faults.begin(step.fault, step.fault_delay)

    def _body(self, step: Step) -> Object:
        script = hold(step.seconds if step.finishes else FOREVER, ignores_sigterm=step.ignores_sigterm)
        return self._rig.pod(
            step.name,
            step.api,
            "true" if step.holder == "init" else script,
            count=step.devices,
            entry=step.entry,
            init={"main": None, "init": script, "both": hold(0.1)}[step.holder],
            automountServiceAccountToken=step.token,
            terminationGracePeriodSeconds=_LONG_GRACE_SECONDS if step.fault == FORCED else 1,
        )

    def _advance_all(self) -> None:
        pods = {pod["metadata"]["name"]: pod for pod in self._api.find("Pod", self._namespace.name)}
        # Read second, so that a pod that has ended has written its lines.
        starts = [line.who for line in self._rig.journal() if line.what == "start" and line.who in self._lives]
        for name, life in list(self._lives.items()):
            containers = 2 if life.step.holder == "both" else 1
            if life.started is None and life.deleted is None and starts.count(name) >= containers * life.step.devices:
                life.started = time.monotonic()
                self.ran.append(life.step)
            if name in pods:
                self._advance(life, pods[name])
                continue
            del self._lives[name]
            if life.started is None:
                self.not_run.setdefault(name, "it vanished")
            if life.step.fault == FORCED and life.started is None:
                self._forced_owed += 1
            elif life.step.fault == FORCED:
                self._faults.done[FORCED] += 1

    def _advance(self, life: _Life, pod: Object) -> None:
        step, now = life.step, time.monotonic()
        if life.ended is None and pod["status"]["phase"] in ("Succeeded", "Failed"):
            life.ended = now
        if life.deleted is not None:
            if now - life.deleted > _GIVE_UP_SECONDS:
                raise RuntimeError(f"{step.name} does not go away\n{self._namespace.describe()}")
            if step.fault == FORCED and now - life.deleted > 1:
                self._api.delete("Pod", step.name, self._namespace.name, force=True)
            return
        if life.started is None:
            if not (due := life.ended is not None or now - life.created > _GIVE_UP_SECONDS):
                return
            self.not_run[step.name] = f"{step.api}: {self._reason(pod)}"
        elif life.ended is not None:
            due = now - life.ended >= step.stays
        else:
            due = now - life.started >= step.seconds + (_OVERDUE_SECONDS if step.finishes else 0)
        if due:
            at_once = step.fault == FORCED and step.fault_delay < 0.75
            self._api.delete("Pod", step.name, self._namespace.name, force=at_once)
            life.deleted = now

    def _reason(self, pod: Object) -> str:
        status = pod["status"]
        if status.get("reason"):
            return f"{status['reason']}: {status.get('message', '')}"
        containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
        for ended in filter(None, (container["state"].get("terminated") for container in containers)):
            if ended["exitCode"]:
                return f"{ended.get('reason')}: {ended.get('message', '')}"
        events = self._namespace.events(pod["metadata"]["name"])
        return f"still {status['phase']}: {events[-1] if events else 'no event'}"


def generalised(reason: str) -> str:
    """Without the names and numbers that set one pod's reason apart from the next."""
    for pattern, stand_in in [
        (r"Pod was rejected: |rpc error: code = \w+ desc = |, which is unexpected", ""),
        (r"soak/[\w-]+", "NAME"),
        (r"\b[0-9a-f-]{8,}\b|\b\d+\b", "N"),
    ]:
        reason = re.sub(pattern, stand_in, reason)
    return reason
