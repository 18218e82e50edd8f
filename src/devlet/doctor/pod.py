"""Why a pod has no device: how far it has come, and what stopped it there."""

import contextlib
import re
from collections.abc import Awaitable

from devlet.agent.options import Options
from devlet.doctor.agents import local_agents
from devlet.doctor.attaches import held_containers, late_attaches, waits_in_a_hook
from devlet.doctor.claims import Requests
from devlet.doctor.cluster import Cluster, awaits_its_sandbox, claim_name, container_states, limits_of, results_of
from devlet.doctor.domains import awaited_domains
from devlet.doctor.faults import Faults
from devlet.doctor.gates import TURN_ON_DRA
from devlet.doctor.limits import explain_limit
from devlet.kube.access import Access
from devlet.kube.api import Object, segment
from devlet.kube.resource import ResourceApi
from devlet.model.doctor import CannotCheck, Result, finding, not_checked, ok, some
from devlet.platform.root import HostRoot

_CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/"
_ABOUT_DEVICES = re.compile(r"CDI|device(?<!left on device)|PreStart", re.IGNORECASE)
_START_ERRORS = ("CreateContainerError", "CreateContainerConfigError", "RunContainerError", "StartError")


async def _seen(check: str, work: Awaitable[list[Result]]) -> list[Result]:
    try:
        return await work
    except CannotCheck as unseen:
        return [not_checked(check, unseen)]


def _unused_claims(pod: Object) -> list[Result]:
    containers = [*pod["spec"]["containers"], *(pod["spec"].get("initContainers") or ())]
    used = {claim["name"] for each in containers for claim in (each.get("resources") or {}).get("claims") or ()}
    return [
        finding(
            "claim",
            f"no container lists the pod's claim {claim['name']}, so none gets its device nodes, mounts or variables",
            f"add 'claims: [{{name: {claim['name']}}}]' to a container's resources",
        )
        for claim in pod["spec"].get("resourceClaims") or ()
        if claim["name"] not in used
    ]


async def _claim(cluster: Cluster, requests: Requests, pod: Object, listed: Object) -> list[Result]:
    if cluster.dra is None:
        return [finding("dra", "the pod has a claim, and the cluster has no DRA", TURN_ON_DRA)]
    namespace, template = pod["metadata"]["namespace"], listed.get("resourceClaimTemplateName")
    name = claim_name(pod, listed)
    create = f"create it in the namespace {namespace}, or correct its name in the pod"
    if not name and template and await cluster.get("resourceclaimtemplates", template, namespace) is None:
        return [finding("claim", f"there is no ResourceClaimTemplate {namespace}/{template}", create)]
    if not name:
        fix = "if this lasts, see the pod's events, the namespace's quota, and kube-controller-manager's log"
        return [finding("claim", f"no claim has been made from the template {template} yet", fix)]
    if (claim := await cluster.get("resourceclaims", name, namespace)) is None:
        return [finding("claim", f"there is no ResourceClaim {namespace}/{name}", create)]
    if claim["metadata"].get("deletionTimestamp"):
        return [finding("claim", f"claim {name} is being deleted", "create it again once its last pod has gone")]
    if allocated := results_of(claim):
        return [ok("claim", f"claim {name} has {some(result['device'] for result in allocated)}")]
    if node := pod["spec"].get("nodeName"):
        problem = f"the pod is bound to {node}, so the scheduler does not allocate claim {name}"
        return [finding("claim", problem, "use a nodeSelector in place of nodeName")]
    results = []
    for request in claim["spec"]["devices"].get("requests") or ():
        results += await _seen("selector", requests.explain(f"request {request['name']} of claim {name}", request))
    return results


def _stale_keys(having: list[Object], resource: str) -> list[Result]:
    """1.34 keeps a name from DRA on any node whose status has it, even at 0."""
    releases = {n["metadata"]["name"]: n["status"].get("nodeInfo", {}).get("kubeletVersion", "") for n in having}
    if not (stale := [name for name, release in releases.items() if release.startswith("v1.34.")]):
        return []
    problem = f"a DeviceClass serves {resource}, but not on {some(stale)}, whose status still has it"
    return [finding("resource", problem, "remove the key from the node's status.capacity and status.allocatable")]


async def _limit(
    cluster: Cluster, faults: Faults, requests: Requests, pod: Object, resource: str, count: int
) -> list[Result]:
    """From 1.34 a DeviceClass can stand behind an extended resource."""
    if resource.startswith(_CLASS_RESOURCE):
        request = {"deviceClassName": resource.removeprefix(_CLASS_RESOURCE), "count": count}
        return await requests.explain(f"the limit {resource}", request)
    having = [node for node in await cluster.find("nodes") if resource in (node["status"].get("capacity") or ())]
    if cluster.dra and all(node["status"]["capacity"][resource] == "0" for node in having):
        for each in await cluster.find("deviceclasses"):
            if each["spec"].get("extendedResourceName") == resource:
                request = {"deviceClassName": each["metadata"]["name"], "count": count}
                return [*_stale_keys(having, resource), *await requests.explain(f"the limit {resource}", request)]
    return await explain_limit(cluster, faults, pod, resource, count)


async def _start_failures(cluster: Cluster, pod: Object) -> list[Result]:
    fix = f"act on that reason; 'devlet doctor' and 'devlet status' on {pod['spec']['nodeName']} say more"
    results = [
        finding("prepare", f"container {name} cannot start: {state['message']}", fix)
        for name, _, state in container_states(pod)
        if state.get("reason") in _START_ERRORS and _ABOUT_DEVICES.search(state.get("message", ""))
    ]
    if results or not awaits_its_sandbox(pod):  # an event outlasts its cause
        return results
    events = await cluster.events_of(pod)
    failed = [event for event in events if event.get("reason") == "FailedPrepareDynamicResources"]
    latest = sorted(failed, key=lambda event: event.get("lastTimestamp") or "")[-1:]
    return [finding("prepare", event["message"], f"{fix}. The kubelet tries again within 90 s") for event in latest]


async def _on_its_node(cluster: Cluster, requests: Requests, pod: Object) -> list[Result]:
    status, node = pod["status"], pod["spec"]["nodeName"]
    reason = status.get("reason", "")
    if reason == "UnexpectedAdmissionError" or reason.removeprefix("OutOf") in limits_of(pod):
        fix = f"a refused pod is never tried again: run 'devlet status' on {node}, fix the cause, and replace the pod"
        return [finding("admission", f"{node} refused the pod: {status.get('message', reason)}", fix)]
    if failures := held_containers(pod) or await _start_failures(cluster, pod):
        return failures
    if status["phase"] in ("Succeeded", "Failed"):
        return [ok("pod", f"the pod has ended ({status['phase']}), and holds no device any more")]
    results = []
    for listed in pod["spec"].get("resourceClaims") or ():
        results += await _seen("claim", _claim(cluster, requests, pod, listed))
    with contextlib.suppress(CannotCheck):  # events only add to the above
        results += await late_attaches(cluster, pod) if results else []
        if results and status["phase"] == "Pending" and await waits_in_a_hook(cluster, pod):
            doubt = f"a container is created and not started; if it waits for an attach, see 'devlet status' on {node}"
            results.append(not_checked("attach", doubt))
    if any(each.result == "finding" for each in results):
        return results
    if status["phase"] == "Running":
        return [
            *results,
            ok("pod", f"the pod runs; if a container still lacks a device, run 'devlet doctor' on {node}"),
        ]
    return [*results, not_checked("pod", f"the pod is starting on {node}, and no failure of a device is reported yet")]


def _schedulers_word(pod: Object) -> Result:
    said = [each.get("message") for each in pod["status"].get("conditions") or () if each["type"] == "PodScheduled"]
    if not any(said):
        return not_checked("scheduler", "the scheduler has not reported on the pod yet")
    fix = "look at what is not checked here: constraints, requests that compete, taints, affinity, CPU and memory"
    return finding("scheduler", f"no cause was found among the devices; the scheduler says: {said[0]}", fix)


async def examine_pod(options: Options, namespace: str, name: str, access: Access) -> list[Result]:
    client = await access.client()
    pod = await client.request("GET", f"/api/v1/namespaces/{segment(namespace)}/pods/{segment(name)}")
    limits, claims = limits_of(pod), pod["spec"].get("resourceClaims") or ()
    if not limits and not claims:
        fix = "give a container a limit such as 'example.com/gpu: 1', or a claim; a cluster without DRA drops claims"
        return [finding("pod", "the pod asks for no device", fix)]
    cluster = Cluster(client, await ResourceApi.discover(client))
    agents = await local_agents(HostRoot(options.host_root.resolve()), options.kubelet_dir)
    faults = Faults(cluster, options.node_name, agents)
    requests, results = Requests(cluster, faults, pod), await awaited_domains(cluster, client, pod)
    if pod["spec"].get("nodeName"):
        return _unused_claims(pod) + results + await _seen("prepare", _on_its_node(cluster, requests, pod))
    for resource, count in limits.items():
        results += await _seen("resource", _limit(cluster, faults, requests, pod, resource, count))
    for listed in claims:
        results += await _seen("claim", _claim(cluster, requests, pod, listed))
    if faults.unseen:
        results.append(not_checked("fault", faults.unseen))
    if not any(each.result == "finding" for each in results):
        results.append(_schedulers_word(pod))
    return list(dict.fromkeys(results + _unused_claims(pod)))
