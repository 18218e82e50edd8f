"""Why no node can satisfy a pod's limit for a Device Plugin API resource, such as `example.com/gpu: 1`.

A Node's status has only two counts for a resource: its capacity, and how many of those are healthy (allocatable). The
check compares these with the limits of the node's pods. Where devices are unhealthy, it looks for the faults and the
DRA claims that made them so.
"""

import asyncio
import difflib

from devlet.doctor.cluster import ClusterReader, extended_resources, namespaced_name
from devlet.doctor.faults import FaultFinder, fault_findings
from devlet.kube.api import Object
from devlet.model.doctor import Result, finding, ok
from devlet.model.names import short_list
from devlet.model.quantity import quantity

FREE_A_DEVICE = "wait for one of those pods to end, delete one, or add devices"
CHECK_THE_NODE = "run 'devlet doctor' and 'devlet status' on a node that has the hardware"


def node_count(node: Object, field: str, resource: str) -> int:
    return int(quantity((node["status"].get(field) or {}).get(resource, "0")))


def _explain_absence(resource: str, all_nodes: list[Object]) -> Result:
    """No node that the pod may use has the resource. `all_nodes` are all the nodes of the cluster."""
    if excluded := [node["metadata"]["name"] for node in all_nodes if node_count(node, "capacity", resource)]:
        problem = f"{resource} is only on {short_list(excluded)}, which the pod's nodeSelector rules out"
        return finding("resource", problem, "change the nodeSelector, or the nodes' labels")
    known = {name for node in all_nodes for name in node["status"].get("capacity") or () if "/" in name}
    if resource in known:
        return finding(
            "resource", f"every node has 0 of {resource}: its plugin is not running, or finds no device", CHECK_THE_NODE
        )
    close = difflib.get_close_matches(resource, known, 1, 0.8)
    fix = f"did you mean {close[0]}? If not, {CHECK_THE_NODE}" if close else f"correct the name, or {CHECK_THE_NODE}"
    return finding("resource", f"no node has the resource {resource}", fix)


async def claims_holding(cluster: ClusterReader, nodes: list[str], resource: str) -> list[str]:
    """One holder for each share of the resource that a claim has on those nodes."""
    claimed = await cluster.holders_by_device()
    return [
        claimed[each.key]
        for each in await cluster.published_devices()
        if each.key in claimed and each.node in nodes
        if f"{each.driver}/{(each.device.get('attributes') or {}).get('resource', {}).get('string')}" == resource
    ]


async def explain_limit(
    cluster: ClusterReader, faults: FaultFinder, pod: Object, resource: str, count: int
) -> list[Result]:
    nodes = {
        n["metadata"]["name"]: n for n in await cluster.candidate_nodes(pod) if node_count(n, "capacity", resource)
    }
    if not nodes:
        return [_explain_absence(resource, await cluster.find("nodes"))]
    if (most := max(node_count(node, "capacity", resource) for node in nodes.values())) < count:
        problem = f"the pod asks for {count} of {resource}, and no node has more than {most}"
        return [finding("resource", problem, "ask for fewer: all of a pod's devices come from one node")]
    nodes = {name: node for name, node in nodes.items() if node_count(node, "capacity", resource) >= count}
    holders: list[str] = []
    for name, pods in zip(nodes, await asyncio.gather(*map(cluster.pods_on, nodes)), strict=True):
        held = {namespaced_name(other): n for other in pods if (n := extended_resources(other)[resource])}
        if node_count(nodes[name], "allocatable", resource) - sum(held.values()) >= count:
            return [ok("resource", f"{name} has {count} of {resource} free")]
        holders += [f"pod {holder}" for holder in held]

    # An agent that serves both APIs reports a device as unhealthy while a claim holds it, just as when it is faulty.
    with_unhealthy = [
        n
        for n, node in nodes.items()
        if node_count(node, "allocatable", resource) < node_count(node, "capacity", resource)
    ]
    results = []
    if with_unhealthy:
        found = [fault for fault in await faults.find_all() if fault.node in with_unhealthy]
        results = fault_findings(fault for fault in found if fault.may_be_of(resource))
        holders += await claims_holding(cluster, with_unhealthy, resource)
    if holders:
        results.insert(
            0, finding("held", f"no node has {count} of {resource} free: held by {short_list(holders)}", FREE_A_DEVICE)
        )
    unhealthy = f"{resource} is unhealthy on {short_list(with_unhealthy)}, or its plugin is not running"
    return results or [finding("fault", unhealthy, CHECK_THE_NODE)]
