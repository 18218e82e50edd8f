"""`devlet doctor --pod`: why a pod has no device.

The checks depend on how far the pod has come. For an unscheduled pod they look for a limit or a claim that no node can
satisfy. For a pod that is bound to a node, they look for the step that failed there: the kubelet's admission, the
prepare of a claim, or a driver's `attach` hook. Everything is read from the API server, so this works from a
workstation. Built-in drivers add checks of their own through `DriverChecks`.
"""

import contextlib
import re
from collections.abc import Awaitable
from typing import cast

from devlet.agent.options import Options
from devlet.doctor.claims import RequestChecker
from devlet.doctor.cluster import ClusterReader, allocated_devices, extended_resources
from devlet.doctor.faults import FaultFinder
from devlet.doctor.kubelet import TURN_ON_DRA
from devlet.doctor.limits import explain_limit
from devlet.doctor.plugins import local_agents
from devlet.drivers import optional_modules
from devlet.kube.access import Access
from devlet.kube.api import Object, segment
from devlet.kube.resource import ResourceApi
from devlet.model.doctor import CannotCheck, DriverChecks, Result, finding, not_checked, ok, short_list
from devlet.platform.root import HostRoot

# A limit with this prefix asks for devices of the DeviceClass that the rest of its name gives.
_CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/"
_START_ERRORS = ("CreateContainerError", "CreateContainerConfigError", "RunContainerError", "StartError")
_ABOUT_DEVICES = re.compile(r"CDI|device(?<!left on device)|PreStart", re.IGNORECASE)
# The errors of the agent's NRI plugin and of its OCI hook, which the runtime quotes inside its own message.
_NOT_ATTACHED = re.compile(r"claim \S+ is not attached (yet|to this pod)\b.*")


async def examine_pod(options: Options, namespace: str, name: str, access: Access) -> list[Result]:
    client = await access.client()
    pod = await client.request("GET", f"/api/v1/namespaces/{segment(namespace)}/pods/{segment(name)}")
    if not extended_resources(pod) and not _pod_claims(pod):
        fix = "give a container a limit such as 'example.com/gpu: 1', or a claim (a cluster without DRA drops claims)"
        return [finding("pod", "the pod asks for no device", fix)]
    cluster = ClusterReader(client, await ResourceApi.discover(client))
    results = await _ask_drivers(cluster, pod)
    agents = await local_agents(HostRoot(options.host_root.resolve()), options.kubelet_dir)
    faults = FaultFinder(cluster, options.node_name, agents)
    requests = RequestChecker(cluster, faults, pod)
    if pod["spec"].get("nodeName"):
        return _unused_claims(pod) + results + await _or_not_checked("prepare", _check_bound(cluster, requests, pod))
    for resource, count in extended_resources(pod).items():
        results += await _or_not_checked("resource", _check_limit(cluster, faults, requests, pod, resource, count))
    results += await _check_claims(cluster, requests, pod)
    if faults.read_error:
        results.append(not_checked("fault", faults.read_error))
    if not any(each.result == "finding" for each in results):
        results.append(_quote_scheduler(pod))
    return list(dict.fromkeys(results + _unused_claims(pod)))


async def _or_not_checked(check: str, work: Awaitable[list[Result]]) -> list[Result]:
    try:
        return await work
    except CannotCheck as reason:
        return [not_checked(check, reason)]


def _pod_claims(pod: Object) -> list[Object]:
    """The items of spec.resourceClaims. Each names either a ResourceClaim or a template to make one from."""
    return pod["spec"].get("resourceClaims") or []


def _claim_name(pod: Object, pod_claim: Object) -> str | None:
    """None until the ResourceClaim has been made from its template."""
    made = {each["name"]: each.get("resourceClaimName") for each in pod["status"].get("resourceClaimStatuses") or ()}
    return pod_claim.get("resourceClaimName") or made.get(pod_claim["name"])


def _container_states(pod: Object) -> list[tuple[str, str, Object]]:
    """Each container's name, its state (waiting, running or terminated), and that state's details."""
    containers = [*(pod["status"].get("initContainerStatuses") or ()), *(pod["status"].get("containerStatuses") or ())]
    return [(each["name"], kind, state) for each in containers for kind, state in (each.get("state") or {}).items()]


def _has_no_sandbox_yet(pod: Object) -> bool:
    """The kubelet creates a pod's sandbox only after all of its claims are prepared."""
    conditions = {each["type"]: each.get("status") for each in pod["status"].get("conditions") or ()}
    return pod["status"]["phase"] == "Pending" and conditions.get("PodReadyToStartContainers") != "True"


async def _ask_drivers(cluster: ClusterReader, pod: Object) -> list[Result]:
    if not (cluster.dra and _has_no_sandbox_yet(pod)):
        return []
    drivers = [cast(DriverChecks, module) for module in optional_modules("doctor")]
    namespace, results = pod["metadata"]["namespace"], []
    for pod_claim in _pod_claims(pod):
        name, template = _claim_name(pod, pod_claim), pod_claim.get("resourceClaimTemplateName")
        with contextlib.suppress(CannotCheck):  # the check of the claim itself reports what cannot be read
            if name and (claim := await cluster.get("resourceclaims", name, namespace)):
                for driver in drivers:
                    results += await driver.explain_claim(cluster, pod, claim)
            elif not name and template and not await cluster.get("resourceclaimtemplates", template, namespace):
                for driver in drivers:
                    results += await driver.explain_missing_template(cluster, pod, template)
    return results


def _unused_claims(pod: Object) -> list[Result]:
    containers = [*pod["spec"]["containers"], *(pod["spec"].get("initContainers") or ())]
    used = {claim["name"] for each in containers for claim in (each.get("resources") or {}).get("claims") or ()}
    return [
        finding(
            "claim",
            f"no container lists the pod's claim {claim['name']}, so none gets its device nodes, mounts or variables",
            f"add 'claims: [{{name: {claim['name']}}}]' to a container's resources",
        )
        for claim in _pod_claims(pod)
        if claim["name"] not in used
    ]


async def _check_claims(cluster: ClusterReader, requests: RequestChecker, pod: Object) -> list[Result]:
    checks = (_or_not_checked("claim", _check_claim(cluster, requests, pod, each)) for each in _pod_claims(pod))
    return [result for check in checks for result in await check]


async def _check_claim(
    cluster: ClusterReader, requests: RequestChecker, pod: Object, pod_claim: Object
) -> list[Result]:
    if cluster.dra is None:
        return [finding("dra", "the pod has a claim, but the cluster has no DRA", TURN_ON_DRA)]
    namespace, template = pod["metadata"]["namespace"], pod_claim.get("resourceClaimTemplateName")
    name = _claim_name(pod, pod_claim)
    create = f"create it in the namespace {namespace}, or correct its name in the pod"
    if not name and template and await cluster.get("resourceclaimtemplates", template, namespace) is None:
        return [finding("claim", f"there is no ResourceClaimTemplate {namespace}/{template}", create)]
    if not name:
        fix = "if this lasts, check the pod's events, the namespace's quota, and kube-controller-manager's log"
        return [finding("claim", f"no claim has been made from the template {template} yet", fix)]
    if (claim := await cluster.get("resourceclaims", name, namespace)) is None:
        return [finding("claim", f"there is no ResourceClaim {namespace}/{name}", create)]
    if claim["metadata"].get("deletionTimestamp"):
        return [finding("claim", f"claim {name} is being deleted", "create it again once its last pod has gone")]
    if allocated := allocated_devices(claim):
        return [ok("claim", f"claim {name} is allocated {short_list(result['device'] for result in allocated)}")]
    if node := pod["spec"].get("nodeName"):
        problem = f"the pod's nodeName ({node}) bypasses the scheduler, so nothing allocates claim {name}"
        return [finding("claim", problem, "use a nodeSelector in place of nodeName")]
    results = []
    for request in claim["spec"]["devices"].get("requests") or ():
        subject = f"request {request['name']} of claim {name}"
        results += await _or_not_checked("selector", requests.explain(subject, request))
    return results


async def _check_limit(
    cluster: ClusterReader, faults: FaultFinder, requests: RequestChecker, pod: Object, resource: str, count: int
) -> list[Result]:
    """An extended resource comes from a device plugin or, from Kubernetes 1.34, from a DeviceClass."""
    subject = f"the limit {resource}"
    if resource.startswith(_CLASS_RESOURCE):
        request = {"deviceClassName": resource.removeprefix(_CLASS_RESOURCE), "count": count}
        return await requests.explain(subject, request)
    nodes = [node for node in await cluster.find("nodes") if resource in (node["status"].get("capacity") or ())]
    if cluster.dra and all(node["status"]["capacity"][resource] == "0" for node in nodes):
        for each in await cluster.find("deviceclasses"):
            if each["spec"].get("extendedResourceName") == resource:
                request = {"deviceClassName": each["metadata"]["name"], "count": count}
                return [*_leftover_capacity(nodes, resource), *await requests.explain(subject, request)]
    return await explain_limit(cluster, faults, pod, resource, count)


def _leftover_capacity(nodes: list[Object], resource: str) -> list[Result]:
    """Kubernetes 1.34 does not serve a resource through DRA on a node whose status lists it, even with a count of 0."""
    releases = {n["metadata"]["name"]: n["status"].get("nodeInfo", {}).get("kubeletVersion", "") for n in nodes}
    stale = [name for name, release in releases.items() if release.startswith("v1.34.")]
    problem = f"a DeviceClass serves {resource}, but not on {short_list(stale)}, whose status still lists that resource"
    fix = f"remove {resource} from the node's status.capacity and status.allocatable"
    return [finding("resource", problem, fix)] if stale else []


def _quote_scheduler(pod: Object) -> Result:
    said = [each.get("message") for each in pod["status"].get("conditions") or () if each["type"] == "PodScheduled"]
    if not any(said):
        return not_checked("scheduler", "the scheduler has not reported on the pod yet")
    fix = "check what the doctor does not: claim constraints, competing requests, node taints, affinity, CPU and memory"
    return finding("scheduler", f"no cause was found among the devices; the scheduler says: {said[0]}", fix)


async def _check_bound(cluster: ClusterReader, requests: RequestChecker, pod: Object) -> list[Result]:
    """The checks of a pod that has a node."""
    status, node = pod["status"], pod["spec"]["nodeName"]
    reason = status.get("reason", "")
    if reason == "UnexpectedAdmissionError" or reason.removeprefix("OutOf") in extended_resources(pod):
        fix = f"run 'devlet status' on {node}, fix the cause, and replace the pod; the kubelet never retries it"
        return [finding("admission", f"{node} refused the pod: {status.get('message', reason)}", fix)]
    if failures := _blocked_by_attach(pod) or await _start_failures(cluster, pod):
        return failures
    if status["phase"] in ("Succeeded", "Failed"):
        return [ok("pod", f"the pod has ended ({status['phase']}), and holds no device any more")]
    if results := await _check_claims(cluster, requests, pod):
        with contextlib.suppress(CannotCheck):  # events only add detail
            results += _attach_events(pod, await cluster.events_of(pod))
    if any(each.result == "finding" for each in results):
        return results
    if status["phase"] == "Running":
        running = f"the pod is running; if a container still lacks a device, run 'devlet doctor' on {node}"
        return [*results, ok("pod", running)]
    return [*results, not_checked("pod", f"the pod is starting on {node}, and no device failure is reported yet")]


async def _start_failures(cluster: ClusterReader, pod: Object) -> list[Result]:
    fix = (
        f"fix the cause in that message; for more, run 'devlet doctor' and 'devlet status' on {pod['spec']['nodeName']}"
    )
    results = [
        finding("prepare", f"container {name} cannot start: {state['message']}", fix)
        for name, _, state in _container_states(pod)
        if state.get("reason") in _START_ERRORS and _ABOUT_DEVICES.search(state.get("message", ""))
    ]
    if results or not _has_no_sandbox_yet(pod):  # once there is a sandbox, an event about a failed prepare is history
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
