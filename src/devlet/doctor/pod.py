"""`devlet doctor --pod`: why a pod has no device, or cannot use the one that it has.

The checks depend on how far the pod has come. For an unscheduled pod, this module looks for a limit or a claim that no
node can satisfy. `bound.py` checks a pod that has a node, and `terminating.py` one that has been deleted.

The API server is enough, so this works from a workstation. On the pod's own node, the agent and the containers'
processes give more exact answers. Built-in drivers add checks of their own through `DriverChecks`.
"""

import contextlib
from typing import cast

from devlet.agent.options import Options
from devlet.doctor.agents import local_agents
from devlet.doctor.bound import check_bound, check_node, has_no_sandbox_yet
from devlet.doctor.claims import RequestChecker
from devlet.doctor.cluster import ClusterReader, extended_resources
from devlet.doctor.faults import FaultFinder
from devlet.doctor.limits import explain_limit
from devlet.doctor.pod_claims import check_claims, claim_name, claims_of, pod_claims, unused_claims
from devlet.doctor.terminating import explain_termination
from devlet.drivers import optional_modules
from devlet.kube.access import Access
from devlet.kube.api import Object, segment
from devlet.kube.resource import ResourceApi
from devlet.model.doctor import CannotCheck, DriverChecks, Result, finding, has_finding, not_checked, or_not_checked
from devlet.model.names import short_list
from devlet.platform.root import HostRoot

# A limit with this prefix asks for devices of the DeviceClass that the rest of its name gives.
_CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/"


async def examine_pod(
    options: Options, namespace: str, name: str, access: Access, agent_namespace: str = "devlet-system"
) -> list[Result]:
    client = await access.client()
    pod = await client.request("GET", f"/api/v1/namespaces/{segment(namespace)}/pods/{segment(name)}")
    if not extended_resources(pod) and not pod_claims(pod):
        fix = "give a container a limit such as 'example.com/gpu: 1', or a claim (a cluster without DRA drops claims)"
        return [finding("pod", "the pod asks for no device", fix)]
    cluster = ClusterReader(client, await ResourceApi.discover(client), agent_namespace)
    results = await _ask_drivers(cluster, pod)
    root = HostRoot(options.host_root.resolve())
    faults = FaultFinder(cluster, options.node_name, await local_agents(root, options.kubelet_dir) or {})
    requests = RequestChecker(cluster, faults, pod)
    if pod["metadata"].get("deletionTimestamp"):
        ending = explain_termination(cluster, faults, pod, await claims_of(cluster, pod))
        return await check_node(cluster, pod) or await or_not_checked("terminating", ending)
    if pod["spec"].get("nodeName"):
        bound = check_bound(cluster, faults, requests, pod, root, unused_claims(pod) + results)
        return list(dict.fromkeys(await bound))
    for resource, count in extended_resources(pod).items():
        results += await or_not_checked("resource", _check_limit(cluster, faults, requests, pod, resource, count))
    results += await check_claims(cluster, requests, pod)
    if faults.read_error:
        results.append(not_checked("fault", faults.read_error))
    if not has_finding(results):
        results.append(_quote_scheduler(pod))
    return list(dict.fromkeys(results + unused_claims(pod)))


async def _ask_drivers(cluster: ClusterReader, pod: Object) -> list[Result]:
    if not (cluster.dra and has_no_sandbox_yet(pod)):
        return []
    drivers = [cast(DriverChecks, module) for module in optional_modules("doctor")]
    namespace, results = pod["metadata"]["namespace"], []
    for pod_claim in pod_claims(pod):
        name, template = claim_name(pod, pod_claim), pod_claim.get("resourceClaimTemplateName")
        with contextlib.suppress(CannotCheck):  # the check of the claim itself reports what cannot be read
            if name and (claim := await cluster.get("resourceclaims", name, namespace)):
                for driver in drivers:
                    results += await driver.explain_claim(cluster, pod, claim)
            elif not name and template and not await cluster.get("resourceclaimtemplates", template, namespace):
                for driver in drivers:
                    results += await driver.explain_missing_template(cluster, pod, template)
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
