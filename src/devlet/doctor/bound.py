"""The checks of a pod that is bound to a node.

They follow the pod's life there: the kubelet's admission, the prepare of each claim, a driver's `attach` hook, the
devices that the pod holds, and its containers. A running pod is called ok only if every one of these checks has passed.
"""

import contextlib
import re

from devlet.doctor.agents import explain_outage
from devlet.doctor.claims import RequestChecker
from devlet.doctor.cluster import ClusterReader, allocated_devices, extended_resources
from devlet.doctor.containers import check_containers, containers_of
from devlet.doctor.device_access import check_access
from devlet.doctor.faults import FaultFinder
from devlet.doctor.held import check_held
from devlet.doctor.pod_claims import check_claims, claims_of
from devlet.kube.api import Object
from devlet.model.doctor import (
    CannotCheck,
    Result,
    finding,
    has_finding,
    not_checked,
    ok,
    or_not_checked,
)
from devlet.platform.processes import all_processes
from devlet.platform.root import HostRoot

_START_ERRORS = (
    "CreateContainerError",
    "CreateContainerConfigError",
    "RunContainerError",
    "StartError",
    "PreStartHookError",
)
_ABOUT_DEVICES = re.compile(r"\bCDI|[Dd]evice(?<!left on device)|PreStart|for a registered resource")
# The name of a secret, a program or a volume may have the word "device" in it too. Errors put such names in quotes.
_QUOTED = re.compile(r'"[^"]*"')
_SET_UP_FAILURES = ("FailedMount", "FailedAttachVolume", "FailedMapVolume", "FailedCreatePodSandBox", "NetworkNotReady")
# The errors of the agent's NRI plugin and of its OCI hook, which the runtime quotes inside its own message.
_NOT_ATTACHED = re.compile(r"claim \S+ is not attached (yet|to this pod)\b.*")


def _container_states(pod: Object) -> list[tuple[str, str, Object]]:
    """Each container's name, its state (waiting, running or terminated), and that state's details."""
    containers = [*(pod["status"].get("initContainerStatuses") or ()), *(pod["status"].get("containerStatuses") or ())]
    return [(each["name"], kind, state) for each in containers for kind, state in (each.get("state") or {}).items()]


def has_no_sandbox_yet(pod: Object) -> bool:
    """The kubelet creates a pod's sandbox only after all of its claims are prepared."""
    conditions = {each["type"]: each.get("status") for each in pod["status"].get("conditions") or ()}
    return pod["status"]["phase"] == "Pending" and conditions.get("PodReadyToStartContainers") != "True"


async def check_node(cluster: ClusterReader, pod: Object) -> list[Result]:
    """While a node is not ready, its pods' states are only the last that it reported."""
    with contextlib.suppress(CannotCheck):
        node = await cluster.get("nodes", name) if (name := pod["spec"].get("nodeName")) else None
        for each in (node["status"].get("conditions") or ()) if node else ():
            if each["type"] == "Ready" and each["status"] != "True":
                fix = "this is not about a device; check the node and its kubelet"
                return [finding("node", f"the pod's node {name} is not ready: {each.get('message', '')}", fix)]
    return []


async def _outages(cluster: ClusterReader, faults: FaultFinder, pod: Object, claims: list[Object]) -> list[Result]:
    """A limit does not name its driver, so this takes the default: a driver's resources are under its own name."""
    node, drivers = pod["spec"]["nodeName"], {resource.partition("/")[0] for resource in extended_resources(pod)}
    drivers |= {result["driver"] for claim in claims for result in allocated_devices(claim)}
    statuses = await faults.statuses_on(node)
    return [each for name in sorted(drivers) for each in await explain_outage(cluster, node, name, statuses.get(name))]


async def check_bound(
    cluster: ClusterReader,
    faults: FaultFinder,
    requests: RequestChecker,
    pod: Object,
    root: HostRoot,
    earlier: list[Result],
) -> list[Result]:
    """The checks of a pod that has a node. The report starts with the `earlier` results."""
    status, node, results = pod["status"], pod["spec"]["nodeName"], list(earlier)
    reason, claims = status.get("reason", ""), await claims_of(cluster, pod)
    if reason == "UnexpectedAdmissionError" or reason.removeprefix("OutOf") in extended_resources(pod):
        fix = f"run 'devlet status' on {node}, fix the cause, and replace the pod; the kubelet never retries it"
        results.append(finding("admission", f"{node} refused the pod: {status.get('message', reason)}", fix))
        return results + await _outages(cluster, faults, pod, claims)
    if status["phase"] == "Succeeded":
        return [*results, ok("pod", "the pod has succeeded, and holds no device any more")]
    if failures := _blocked_by_attach(pod) or await or_not_checked("prepare", _start_failures(cluster, pod)):
        results += failures
        if has_finding(failures):
            return results + await _outages(cluster, faults, pod, claims)
    if status["phase"] == "Failed":
        # A pod that the node has evicted or refused has a reason of its own, and its containers are not the cause.
        results += [] if reason else await check_containers(cluster, pod)
        problem = f"the pod has failed: {status.get('message') or reason or 'no reason is given'}"
        return results if has_finding(results) else [*results, finding("pod", problem, _see_events(pod))]
    if unready := await check_node(cluster, pod):
        return results + unready
    if found := await check_claims(cluster, requests, pod):
        results += found
        with contextlib.suppress(CannotCheck):  # events only add detail
            results += _attach_events(pod, await cluster.events_of(pod))
    return results + await _check_started(cluster, faults, pod, claims, root, results)


async def _check_started(
    cluster: ClusterReader,
    faults: FaultFinder,
    pod: Object,
    claims: list[Object],
    root: HostRoot,
    earlier: list[Result],
) -> list[Result]:
    """The checks of a pod that its node has accepted, with the verdict on it."""
    node = pod["spec"]["nodeName"]
    # A driver that is down withdraws its devices, which says nothing about the devices themselves.
    outages = await _outages(cluster, faults, pod, claims)
    held = [] if outages else await or_not_checked("device", check_held(cluster, faults, pod, claims))
    running = [each for each in containers_of(pod) if each.has_devices and each.state("running") is not None]
    processes = all_processes(root) if running else []
    access = [result for each in running for result in check_access(pod, each.spec, each.status, processes)]
    results = outages + held + await check_containers(cluster, pod, held)
    if not any(each.check == "access" for each in results) or has_finding(access):
        results += access
    if has_finding(earlier + results):
        return results
    if pod["status"]["phase"] != "Running":
        return results + await or_not_checked("pod", _explain_slow_start(cluster, pod))
    if any(each.result == "not-checked" for each in earlier + results):
        return [*results, not_checked("pod", "the pod is running, but not everything could be checked from here")]
    return [*results, ok("pod", f"the pod is running on {node}, and no problem was found")]


def _see_events(pod: Object) -> str:
    meta = pod["metadata"]
    return f"nothing points to a device; see 'kubectl describe pod -n {meta['namespace']} {meta['name']}'"


async def _explain_slow_start(cluster: ClusterReader, pod: Object) -> list[Result]:
    """A volume or a network that fails shows only in events."""
    events = await cluster.events_of(pod) if has_no_sandbox_yet(pod) else []
    failed = [each for each in events if each.get("reason") in _SET_UP_FAILURES]
    if latest := max(failed, key=lambda event: event.get("lastTimestamp") or "", default=None):
        return [finding("pod", f"the pod cannot start ({latest['reason']}): {latest['message']}", _see_events(pod))]
    return [not_checked("pod", f"the pod is starting on {pod['spec']['nodeName']}, and no failure is reported yet")]


async def _start_failures(cluster: ClusterReader, pod: Object) -> list[Result]:
    fix = (
        f"fix the cause in that message; for more, run 'devlet doctor' and 'devlet status' on {pod['spec']['nodeName']}"
    )
    results = [
        finding("prepare", f"container {name} cannot start: {state['message']}", fix)
        for name, _, state in _container_states(pod)
        if state.get("reason") in _START_ERRORS and _ABOUT_DEVICES.search(_QUOTED.sub("", state.get("message", "")))
    ]
    if results or not has_no_sandbox_yet(pod):  # once there is a sandbox, an event about a failed prepare is history
        return results
    failed = [event for event in await cluster.events_of(pod) if event.get("reason") == "FailedPrepareDynamicResources"]
    latest = sorted(failed, key=lambda event: event.get("lastTimestamp") or "")[-1:]
    return [finding("prepare", event["message"], f"{fix}. The kubelet tries again within 90 s") for event in latest]


def _blocked_by_attach(pod: Object) -> list[Result]:
    """The agent keeps a container from starting until the driver's `attach` hook has succeeded for its pod."""
    results = []
    for name, kind, state in _container_states(pod):
        if error := _NOT_ATTACHED.search(state.get("message", "")):
            is_final = kind == "terminated" and pod["spec"].get("restartPolicy") == "Never"
            then = "then replace the pod" if is_final else "the kubelet tries again by itself"
            fix = f"fix what 'devlet status' on {pod['spec']['nodeName']} reports, or start the agent there; {then}"
            results.append(finding("attach", f"container {name} cannot start: {error[0]}", fix))
    return results


def _attach_events(pod: Object, events: list[Object]) -> list[Result]:
    """Report a container that started before its claim was attached, or that may be waiting for the attach."""
    fix = "restart the container if it reads its interfaces only once; list the claim in each container that needs it"
    late = {event["message"] for event in events if event.get("reason") == "AttachedLate"}
    results = [finding("attach", message, fix) for message in sorted(late)]
    # While the agent's OCI hook waits for an attach, the only sign is a container that is created but not started.
    steps = [(event.get("reason"), event["involvedObject"].get("fieldPath")) for event in events]
    is_stalled = any(reason == "Created" and ("Started", container) not in steps for reason, container in steps)
    if is_stalled and pod["status"]["phase"] == "Pending":
        advice = f"run 'devlet status' on {pod['spec']['nodeName']} to see if it waits for an attach"
        results.append(not_checked("attach", f"a container is created but not started; {advice}"))
    return results
