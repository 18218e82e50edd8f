"""Carries out `onReplug: restart`: ends each container whose device nodes are stale, so that the kubelet restarts it.

Kubernetes has no call that restarts one container. So the agent signals its main process, as a failed liveness probe
would have the runtime do. The pod, its address and its other containers stay.

- A container is ended only if the pod's spec shows that it has the device, and that the kubelet will start it again.
- It is ended only once all its devices of the allocation are back and have stayed so for a moment.
- Each further restart of the same container waits twice as long, so that a flapping cable causes few.
"""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from devlet.agent.per_driver.core_objects import Core
from devlet.agent.per_driver.events import EventReporter, Notice, pod_reference
from devlet.agent.per_driver.recovery.stale_nodes import StaleContainer, StaleNodes
from devlet.core.record import Record
from devlet.core.timing import Timing
from devlet.kube.access import Access
from devlet.kube.api import ApiError, Object
from devlet.kube.pods import get_pod
from devlet.model.errors import Failure, explain
from devlet.platform.tasks import Backoff
from devlet.plugins.deviceplugin.answers import difference, edits_for

log = logging.getLogger(__name__)

_APPLY_AGAIN = "apply the manifests or the chart again, with the new config"


def restart_policy(pod: Object, name: str) -> str:
    """When the kubelet starts this container again: "Always", "OnFailure" or "Never"."""
    spec = pod["spec"]
    policy: str = spec.get("restartPolicy", "Always")
    if policy == "Always" and any(each["name"] == name for each in spec.get("initContainers") or ()):
        policy = "OnFailure"  # An init container that exits with 0 counts as done.
    # A sidecar has a policy of its own, and with the gate ContainerRestartRules any container may.
    return _container(pod, name).get("restartPolicy") or policy


def _container(pod: Object, name: str) -> Object:
    containers = [*pod["spec"]["containers"], *(pod["spec"].get("initContainers") or ())]
    return next((each for each in containers if each["name"] == name), {})


def uses_request(pod: Object, name: str, claim: str, request: str) -> bool:
    """Whether this container gets the devices of that request of the ResourceClaim."""
    status = pod.get("status") or {}
    sources = [*(pod["spec"].get("resourceClaims") or ()), *(status.get("resourceClaimStatuses") or ())]
    own_names = {each["name"] for each in sources if each.get("resourceClaimName") == claim}
    uses = (_container(pod, name).get("resources") or {}).get("claims") or ()
    if any(use["name"] in own_names and use.get("request", "").partition("/")[0] in ("", request) for use in uses):
        return True
    # The scheduler makes a claim for the limits that DRA serves.
    for_limits = status.get("extendedResourceClaimStatus") or {}
    mappings = for_limits["requestMappings"] if for_limits.get("resourceClaimName") == claim else ()
    return any((each["containerName"], each["requestName"]) == (name, request) for each in mappings)


class _Pause(NamedTuple):
    began: float
    seconds: float


class ContainerRestarter:
    def __init__(
        self,
        core: Core,
        stale: StaleNodes,
        access: Access,
        events: EventReporter,
        signal_container: Callable[[str, int], bool],
        timing: Timing,
    ) -> None:
        self._core, self._stale, self._access, self._events, self._timing = core, stale, access, events, timing
        self._signal_container = signal_container
        self._pauses: dict[tuple[str, str], _Pause] = {}
        """By pod UID and container name, the pause that began with its last restart."""
        self._signalled: set[str] = set()

    async def run(self) -> None:
        """Each stale container has a task, for as long as it is stale."""
        tasks: dict[tuple[str, str], asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                seen = self._stale.changed.count
                stale = {(each.record.id, each.container.id): each for each in self._stale.containers}
                for key in tasks.keys() - stale.keys():
                    tasks.pop(key).cancel()
                for key in stale.keys() - tasks.keys():
                    tasks[key] = group.create_task(self._restart_with_retries(stale[key]))
                self._signalled &= {id for _, id in stale}
                await self._stale.changed.wait(seen)

    async def _restart_with_retries(self, each: StaleContainer) -> None:
        backoff, reported = Backoff(self._timing.first_retry, self._timing.slowest_retry), None
        while True:
            try:
                return await self._restart(each)
            except (Failure, OSError) as error:
                refused = isinstance(error, PermissionError) or (isinstance(error, ApiError) and error.status == 403)
                problem = f"devlet cannot restart it: {explain(error)}" + (f"; {_APPLY_AGAIN}" if refused else "")
            if problem != reported:
                log.error("%s: %s", each.container, reported := problem)
            self._stale.advise(each.container, problem)
            await asyncio.sleep(backoff.next())

    def _seconds_to_wait(self, each: StaleContainer) -> float:
        record, container = each.record.id, each.container
        if self._core.inventory.error or not each.devices.isdisjoint(self._stale.absent.get(record, ())):
            return self._timing.slowest_retry
        settled_at = self._stale.changed_at.get(record, 0) + self._timing.replug_settle
        return max(settled_at, sum(self._pauses.get((container.pod_uid, container.name), ()))) - time.monotonic()

    async def _pod_when_due(self, each: StaleContainer) -> Object | None:
        while True:
            if (seconds := self._seconds_to_wait(each)) > 0:
                await self._stale.changed.wait(self._stale.changed.count, seconds)
                continue
            pod = await get_pod(self._access, each.container.pod, each.container.pod_uid)
            if self._seconds_to_wait(each) <= 0:  # The device may have gone again during the request.
                return pod

    def _check_it_can_start(self, record: Record) -> None:
        """Under the Device Plugin API, PreStartContainer refuses a container for which more than a path has changed."""
        answered = record.device_plugin.answered
        if answered and (changed := difference(answered, edits_for(record, self._core.usage.current(record)))):
            raise Failure(f"{changed} would differ from what the kubelet keeps for it; replace the pod")

    async def _restart(self, each: StaleContainer) -> None:
        container, record = each.container, each.record
        pod = await self._pod_when_due(each)
        if pod is None or pod["metadata"].get("deletionTimestamp"):
            return self._stale.advise(container, "its pod is being deleted")
        if record.dra.claim and not uses_request(pod, container.name, record.dra.claim.name, record.dra.request):
            return self._stale.dismiss(each)
        if (policy := restart_policy(pod, container.name)) not in ("Always", "OnFailure"):
            return self._stale.advise(
                container, f"its restartPolicy is {policy}, so it is left running; replace the pod"
            )
        self._check_it_can_start(record)
        if container.id in self._signalled:  # It has devices of two allocations, and both are stale.
            return None
        # Under OnFailure, a program that exits with 0 on SIGTERM would not be restarted, and its Job would succeed.
        if not self._signal_container(container.id, signal.SIGTERM if policy == "Always" else signal.SIGKILL):
            raise Failure(f"the agent sees none of its processes; {_APPLY_AGAIN}")
        self._note_restart(each)
        await asyncio.sleep(pod["spec"].get("terminationGracePeriodSeconds", 30))
        self._signal_container(container.id, signal.SIGKILL)
        return None

    def _note_restart(self, each: StaleContainer) -> None:
        container, now, timing = each.container, time.monotonic(), self._timing
        self._signalled.add(container.id)
        self._pauses = {key: it for key, it in self._pauses.items() if now - it.began < 2 * timing.longest_pause}
        last = self._pauses.get(key := (container.pod_uid, container.name))
        self._pauses[key] = _Pause(now, min(2 * last.seconds, timing.longest_pause) if last else timing.first_pause)
        self._stale.advise(container, "devlet has told it to stop")
        devices, about = ",".join(sorted(each.stale)), pod_reference(container.pod, container.pod_uid)
        log.info("restarting %s, because device %s was replugged", container, devices)
        self._events.report(devices, Notice("ContainerRestarted", f"was replugged, so {container} is restarted", about))
