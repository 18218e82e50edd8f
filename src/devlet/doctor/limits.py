"""Why no node can meet a pod's limit for a Device Plugin resource."""

import asyncio
import difflib

from devlet.doctor.cluster import Cluster, limits_of, name_of
from devlet.doctor.faults import Faults, fault_findings
from devlet.kube.api import Object
from devlet.model.doctor import Result, finding, ok, some
from devlet.model.quantity import quantity

FREE_ONE = "wait for a holder to end, delete one, or add devices"
SEE_AGENT = "run 'devlet doctor' and 'devlet status' on a node that has the hardware"


def _count(node: Object, field: str, resource: str) -> int:
    return int(quantity((node["status"].get(field) or {}).get(resource, "0")))


def _absent(resource: str, everywhere: list[Object]) -> Result:
    if having := [node["metadata"]["name"] for node in everywhere if _count(node, "capacity", resource)]:
        problem = f"{resource} is only on {some(having)}, which the pod's nodeSelector rules out"
        return finding("resource", problem, "change the nodeSelector, or the nodes' labels")
    known = {name for node in everywhere for name in node["status"].get("capacity") or () if "/" in name}
    if resource in known:
        return finding("resource", f"no node has any {resource} now: its plugin is away or finds none", SEE_AGENT)
    close = difflib.get_close_matches(resource, known, 1, 0.8)
    fix = f"ask for {close[0]}, if that was meant; else {SEE_AGENT}" if close else f"correct the name, or {SEE_AGENT}"
    return finding("resource", f"no node has the resource {resource}", fix)


async def explain_limit(cluster: Cluster, faults: Faults, pod: Object, resource: str, count: int) -> list[Result]:
    nodes = {n["metadata"]["name"]: n for n in await cluster.nodes_for(pod) if _count(n, "capacity", resource)}
    if not nodes:
        return [_absent(resource, await cluster.find("nodes"))]
    if (most := max(_count(node, "capacity", resource) for node in nodes.values())) < count:
        problem = f"the pod asks for {count} of {resource}, and no node has more than {most}"
        return [finding("resource", problem, "ask for fewer: all of a pod's devices come from one node")]
    nodes = {name: node for name, node in nodes.items() if _count(node, "capacity", resource) >= count}
    holders: list[str] = []
    for name, pods in zip(nodes, await asyncio.gather(*map(cluster.pods_on, nodes)), strict=True):
        held = {name_of(other): n for other in pods if (n := limits_of(other)[resource])}
        if _count(nodes[name], "allocatable", resource) - sum(held.values()) >= count:
            return [ok("resource", f"{name} has {count} of {resource} free")]
        holders += [f"pod {holder}" for holder in held]

    # With both APIs, a device that a claim holds counts as unhealthy here, just as a faulty one does.
    lacking = [
        n for n, node in nodes.items() if _count(node, "allocatable", resource) < _count(node, "capacity", resource)
    ]
    domain, _, bare = resource.partition("/")
    results = []
    if lacking:
        found = [fault for fault in await faults.all() if fault.node in lacking]
        results = fault_findings(f for f in found if (f.resource == bare if f.resource else f.driver == domain))
        claimed = await cluster.claimed()
        for each in await cluster.offered():
            kind = (each.device.get("attributes") or {}).get("resource", {}).get("string")
            if each.key in claimed and each.node in lacking and (each.driver, kind) == (domain, bare):
                holders.append(claimed[each.key])
    if holders:
        results.insert(0, finding("held", f"no node has {count} of {resource} free: held by {some(holders)}", FREE_ONE))
    unhealthy = f"{resource} is unhealthy on {some(lacking)}, or its plugin is away"
    return results or [finding("fault", unhealthy, SEE_AGENT)]
