"""Decides whether the pods that a soak lost, and the time that releases and pods with no device took, are acceptable.

Kubernetes itself loses some pods when its programs are killed, so a soak cannot demand that all of them run. A plain
percentage would hide a real fault among those losses. Instead, every lost pod must match a known cause, the evidence
for that cause must date from the time of the loss, and each API has a limit on its losses.

The functions here are pure. `python -m dev.soak.judge LOGS` applies them to the logs of an earlier run.
"""

import math
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dev.soak import growth, journal, observations
from dev.soak.journal import Line
from dev.soak.observations import FAILING_PREPARE, FULL_DISK, SLOW_RELEASE, TROUBLES, Observations, PodHistory, Trouble
from dev.soak.rig import APIS, Api
from dev.soak.running import report

# For the Device Plugin API, this is guarantee 4. A claim is released when the kubelet unprepares it. The kubelet
# repeats a failed call within 15 s, or else when its reconciler runs, once a minute (pkg/kubelet/cm/dra/manager.go).
RELEASE_SECONDS: dict[Api, float] = {"device-plugin": 10, "dra": 75}
# The agent calls itself ready when it has sent its device list, and the kubelet may read that a little later.
_SLACK_SECONDS = 2
# A pod with no device may be admitted behind one that waits 6 s for a force-deleted pod, and then 3 s for its release.
PLAIN_START_SECONDS = 15
# A failed prepare withholds the devices of its pod, which has up to two, for this long after a second failure.
_PAUSE_SECONDS = 60

PLUGIN_AWAY = "the kubelet admitted it while the plugin was not registered"
START_CUT_OFF = "a restart cut off the start of its container"
KILLED_AFTER_INIT = "a kubelet restart killed it after its init container had a device"
LOST_RACE = "another pod took its device first"

# The kubelet's words when it has too few healthy devices (pkg/kubelet/cm/devicemanager/manager.go), or when the node's
# allocatable count is too low.
_NO_DEVICE = (
    r"^OutOf\S+/\S+:|^UnexpectedAdmissionError: .*(no healthy devices present|cannot allocate unregistered device"
    r"|previously allocated devices are no longer healthy|requested number of devices unavailable)"
)
_NO_CONNECTION = r"^UnexpectedAdmissionError: .*(code = (Unavailable|Canceled)|unknown Device Plugin)"
_NEVER_RAN = r"^(StartError|ContainerStatusUnknown|Unknown) with status"
# The agent's words when a trouble makes it refuse a pod.
_REFUSALS = {
    FAILING_PREPARE: "is made to fail",
    SLOW_RELEASE: "its release from .* has taken",
    FULL_DISK: "disk is full|No space left",
}
_KILLED = r"^\w+ with status 137|^still (Pending|Running)"


def is_refusal_without_plugin(reason: str) -> bool:
    """Whether the kubelet rejects a pod with this "Reason: message" when its device plugin is not registered."""
    return bool(re.search(f"{_NO_DEVICE}|{_NO_CONNECTION}", reason))


def _devices_in_use(lines: Sequence[Line], since: float, until: float) -> set[str]:
    """The devices that were between a prepare and the end of a release at any moment of that period."""
    hooks = [line for line in lines if line.what in ("prepare", "released") and line.seconds <= until]
    last = {line.device: line for line in hooks}
    return {device for device, line in last.items() if line.what == "prepare" or line.seconds >= since}


def _trouble_behind(pod: PodHistory, run: Observations) -> Trouble | None:
    """The trouble for which the agent refused the pod, or had withheld its devices since the pod was scheduled."""
    for trouble in run.troubles if pod.api == "device-plugin" and pod.failed is not None else ():
        assert pod.failed is not None
        at_that_time = trouble.began <= pod.failed and trouble.ended >= pod.last_unscheduled - _SLACK_SECONDS
        if at_that_time and re.search(
            f"{_NO_DEVICE}|^UnexpectedAdmissionError: .*({_REFUSALS[trouble.kind]})", pod.reason
        ):
            return trouble
    return None


def cause_of_loss(pod: PodHistory, run: Observations, lines: Sequence[Line]) -> str | None:
    """The known cause that explains why the pod did not start, if there is one."""
    assert pod.failed is not None
    since, until = pod.last_unscheduled - _SLACK_SECONDS, pod.failed
    down = {outage.program for outage in run.outages if outage.began <= until and outage.ended >= since}
    # The failure of a start is final under `restartPolicy: Never`.
    if re.search(_NEVER_RAN, pod.reason) and down & {"kubelet", "containerd"}:
        return START_CUT_OFF
    if pod.api == "dra":
        return None  # The kubelet retries a failed prepare for ever, so a pod with a claim only waits.
    if is_refusal_without_plugin(pod.reason) and down & {"agent", "kubelet"}:
        return PLUGIN_AWAY
    if re.search(_KILLED, pod.reason) and "kubelet" in down and any(line.who == pod.name for line in lines):
        return KILLED_AFTER_INIT
    if trouble := _trouble_behind(pod, run):
        return trouble.kind
    # The scheduler and the kubelet count the devices of each API and entry separately, so both can pick the same one.
    pool = run.pools[pod.entry] if run.pools else None
    if len({(each.api, each.entry) for each in run.pods if not pool or run.pools[each.entry] == pool}) > 1:
        in_use = {device for device in _devices_in_use(lines, since, until) if not pool or device in pool}
        paused = any(t.kind == FAILING_PREPARE and t.began <= until <= t.ended + _PAUSE_SECONDS for t in run.troubles)
        if re.search(_NO_DEVICE, pod.reason) and len(in_use) + 2 * paused + pod.devices > run.devices:
            return LOST_RACE
        if pod.reason.startswith("UnexpectedAdmissionError") and in_use & set(re.findall(r"[\w-]+", pod.reason)):
            return LOST_RACE
    return None


def allowed_losses(api: Api, run: Observations) -> int:
    """How many pods of one API may be lost to restarts.

    One unlucky restart can hit every pod that is under way. Over many restarts the average is far lower. The rates
    for each restart are set for six pods at once, so a long run with more can exceed them.
    """
    restarts = Counter(outage.program for outage in run.outages)
    if api == "device-plugin":
        allowed = run.at_once + 0.75 * (restarts["agent"] + restarts["kubelet"])
    else:
        allowed = run.at_once / 2 + 0.1 * (restarts["containerd"] + restarts["kubelet"])
    # In a short run, that could be all of them.
    return math.ceil(min(allowed, sum(pod.api == api for pod in run.pods) * 0.6))


def lost_to(trouble: Trouble, run: Observations, lines: Sequence[Line]) -> int:
    pods = (pod for pod in run.pods if _trouble_behind(pod, run) is trouble)
    return sum(cause_of_loss(pod, run, lines) == trouble.kind for pod in pods)


def excess_losses(run: Observations, lines: Sequence[Line]) -> Iterator[str]:
    # A trouble may cost the pods that are under way when the agent notices it, but not their replacements.
    for trouble in run.troubles:
        if (lost := lost_to(trouble, run, lines)) > run.at_once:
            yield f"the {trouble.kind} at {trouble.began} cost {lost} pods, and the limit is {run.at_once}"
    for api in APIS:
        pods = [pod for pod in run.pods if pod.api == api]
        causes = Counter(cause_of_loss(pod, run, lines) for pod in pods if pod.failed is not None)
        races, allowed_races = causes.pop(LOST_RACE, 0), 2 + len(pods) // 50
        for other in (None, *TROUBLES):
            causes.pop(other, 0)
        if causes.total() > (allowed := allowed_losses(api, run)):
            yield f"{api}: restarts cost {causes.total()} of {len(pods)} pods, and the limit is {allowed}"
        if races > allowed_races:
            yield f"{api}: {races} of {len(pods)} pods lost a race for a device, and the limit is {allowed_races}"


class Release(NamedTuple):
    pod: PodHistory
    device: str
    seconds: float
    """From the pod's end until the release hook had finished, less downtime. Infinite if it never finished."""


def _downtime(run: Observations, since: float, until: float) -> float:
    """For how much of that period no release could end. Outages and troubles never overlap each other."""
    periods = [(each.began, each.ended) for each in run.outages if each.program in ("agent", "kubelet")]
    periods += [(each.began, each.ended) for each in run.troubles if each.kind != FAILING_PREPARE]
    return sum(max(0, min(until, ended) - max(since, began)) for began, ended in periods)


def releases(run: Observations, lines: Sequence[Line]) -> Iterator[Release]:
    """One for each device that a pod's container started with."""
    ends = {pod.name: (pod, pod.ended) for pod in run.pods if pod.ended is not None}
    starts = {(line.who, line.device): index for index, line in enumerate(lines) if line.what == "start"}
    for (name, device), index in starts.items():
        if name in ends:
            pod, ended = ends[name]
            later = (line.seconds for line in lines[index:] if (line.what, line.device) == ("released", device))
            released = next(later, math.inf)
            yield Release(pod, device, max(0, released - ended - _downtime(run, ended, released)))


def findings(run: Observations, lines: Sequence[Line]) -> dict[str, list[str]]:
    """What is wrong with a run, under a title for each check. Every list is empty for a good run."""
    lost = [pod for pod in run.pods if pod.started is None]
    return {
        "devices held twice": journal.held_twice(lines),
        "prepares without a release": journal.unreleased(lines),
        "late releases": [
            f"{device} of {pod.name} ({pod.api}): {seconds:.1f} s after the pod's end at {pod.ended}, downtime aside"
            for pod, device, seconds in releases(run, lines)
            if seconds > RELEASE_SECONDS[pod.api]
        ],
        "pods lost for no known cause": [
            f"{pod.name} ({pod.api}), from {pod.last_unscheduled} to {pod.failed}: {pod.reason}"
            for pod in lost
            if pod.failed is None or not cause_of_loss(pod, run, lines)
        ],
        "limits on lost pods exceeded": list(excess_losses(run, lines)),
        "late starts of pods with no device": [
            f"{seconds:.1f} s, during the {trouble.kind} at {trouble.began}"
            for trouble in run.troubles
            for seconds in trouble.plain_starts
            if seconds > PLAIN_START_SECONDS
        ],
        "growth of the agent": growth.findings(run.usage),
    }


def figures(run: Observations, lines: Sequence[Line]) -> Iterator[str]:
    """The lines of the report that show how close a run came to the limits."""
    timed = list(releases(run, lines))
    for api in sorted({pod.api for pod in run.pods}):
        pods = [pod for pod in run.pods if pod.api == api]
        ran = sum(pod.started is not None for pod in pods)
        yield f"{api}: {ran} of {len(pods)} pods ran; restarts may cost {allowed_losses(api, run)}"
        causes = Counter(cause_of_loss(pod, run, lines) for pod in pods if pod.failed is not None)
        yield from (f"  {count} lost: {cause or 'no known cause'}" for cause, count in causes.most_common())
        delays = [release.seconds for release in timed if release.pod.api == api]
        yield f"  the slowest of {len(delays)} releases took {max(delays, default=0):.1f} s of {RELEASE_SECONDS[api]} s"
    for kind in TROUBLES:
        if troubles := [trouble for trouble in run.troubles if trouble.kind == kind]:
            lost = [lost_to(trouble, run, lines) for trouble in troubles]
            starts = [seconds for trouble in troubles for seconds in trouble.plain_starts]
            yield f"{kind}: {len(troubles)} cost {sum(lost)} pods, and the worst {max(lost)} of {run.at_once} allowed"
            slowest = f"{max(starts, default=0):.1f} s of {PLAIN_START_SECONDS} s"
            yield f"  the slowest of {len(starts)} pods with no device started in {slowest}"
    yield from growth.figures(run.usage)


if __name__ == "__main__":
    kept = observations.load(Path(sys.argv[1])), journal.without_decoy(journal.read(Path(sys.argv[1])))
    print(*figures(*kept), sep="\n")
    sys.exit(not report(findings(*kept)))
