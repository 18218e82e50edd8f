"""Whether the devices that a pod already holds are still usable.

Kubernetes leaves a pod running when its device fails, and shows nothing in the pod's status. The agent's own status is
exact, so it is used where the doctor can get it. Otherwise a claim's device is looked up in the ResourceSlices. For a
limit the API server has only the node's counts, which may not show whose device has failed.
"""

from collections.abc import Iterator, Sequence

from devlet.agent.node_status import Status
from devlet.doctor.cluster import ClusterReader, allocated_devices, extended_resources, namespaced_name
from devlet.doctor.containers import STALE_FIX, containers_of
from devlet.doctor.faults import Fault, FaultFinder
from devlet.doctor.limits import claims_holding, node_count
from devlet.kube.api import Object
from devlet.model.checks import SHARES_LIMIT
from devlet.model.doctor import Result, finding, has_finding, not_checked, ok
from devlet.model.names import dns_label, short_list

_REPAIR = "reconnect or repair the device, and restart the container; or replace the pod, so that it gets another"


def holds_of(pod: Object, claims: Sequence[Object], status: Status) -> Iterator[tuple[Status, Status]]:
    """Each device in a driver's status that the pod holds, with its item of `holders`."""
    names = set(map(namespaced_name, claims))
    for device in status["devices"]:
        for holder in device["holders"]:
            if pod["metadata"]["uid"] in holder["podUids"] or holder["claim"] in names:
                yield device, holder


def _from_agent(pod: Object, driver: str, device: Status, holder: Status) -> Result:
    node = pod["spec"]["nodeName"]
    subject = f"the pod's device {device['id']} of {driver} on {node}"
    if device["state"] == "faulty":
        return finding("device", f"{subject} is unusable: {device['reason']}", _REPAIR)
    if device["state"] == "out-of-service":
        fix = f"check the device, then run 'devlet clear {driver} ID' on {node}"
        return finding("device", f"{subject} is out of service: {device['reason']}", fix)
    if stale := [each for each in holder.get("stale", ()) if each["podUid"] == pod["metadata"]["uid"]]:
        return finding("device", f"{subject} is stale: {stale[0]['reason']}", STALE_FIX)
    if device["state"] == "stale" and "stale" not in holder:  # The cluster view does not say for which holder.
        if sum(len(each["podUids"]) for each in device["holders"]) > 1:
            return not_checked("device", f"{subject} is stale for one of its holders: {device['reason']}")
        return finding("device", f"{subject} is stale: {device['reason']}", STALE_FIX)
    return ok("device", f"{subject} is healthy")


def _from_event(fault: Fault) -> Result:
    problem = f"the pod's device {fault.id} of {fault.driver} on {fault.node} {fault.why}"
    return finding("device", problem, _REPAIR if fault.state == "faulty" else fault.fix)


def _has_name(fault: Fault, name: str) -> bool:
    """A ResourceSlice names a device after its ID, or a share of it after the ID and a number."""
    return name == dns_label(fault.id) or any(name == dns_label(f"{fault.id}::{n}") for n in range(SHARES_LIMIT))


async def _check_allocated(cluster: ClusterReader, faults: FaultFinder, node: str, result: Object) -> Result:
    driver, name = result["driver"], result["device"]
    subject = f"the pod's device {name} of {driver} on {node}"
    published = {each.key: each for each in await cluster.published_devices()}.get((driver, result["pool"], name))
    if published and not published.is_tainted:
        return ok("device", f"{subject} is published as healthy")
    known = [f for f in await faults.find_all(node) if f.driver == driver and _has_name(f, name)]
    if unusable := next((each for each in known if each.affects_holders), None):
        return _from_event(unusable)
    if known:
        return ok("device", f"{subject} {known[0].why}; the pod keeps it")
    # Events expire, and without one a fault looks just like a cordon.
    causes = "it is unplugged, faulty or cordoned, or its agent is away"
    return not_checked("device", f"{subject} is not on offer: {causes}; 'devlet status' there says which")


async def _check_limit(cluster: ClusterReader, faults: FaultFinder, pod: Object, resource: str) -> list[Result]:
    node, count = pod["spec"]["nodeName"], extended_resources(pod)[resource]
    found = await cluster.get("nodes", node)
    if not found or resource not in (found["status"].get("capacity") or ()):
        return []  # A DeviceClass serves this limit, through a claim that the scheduler has made.
    healthy = node_count(found, "allocatable", resource)
    if count <= healthy == node_count(found, "capacity", resource):
        return [ok("device", f"every device of {resource} on {node} is healthy")]
    unusable = [each for each in await faults.find_all(node) if each.affects_holders]
    if own := [each for each in unusable if pod["metadata"]["uid"] in each.pod_uids]:
        return list(map(_from_event, own))
    if healthy < count:  # A holder's own slots stay healthy while its device is only cordoned or withheld.
        problem = f"the pod has {count} of {resource}, and only {healthy} are healthy on {node}"
        causes = short_list(f"device {each.id} {each.why}" for each in unusable if each.may_be_of(resource))
        causes = causes or "a device is unplugged or faulty, or its agent is away"
        return [finding("device", f"{problem}: {causes}", f"run 'devlet status' on {node}; then {_REPAIR}")]
    if healthy + len(await claims_holding(cluster, [node], resource)) == node_count(found, "capacity", resource):
        return [ok("device", f"every device of {resource} on {node} is healthy, or is held by a claim")]
    doubt = f"some devices of {resource} on {node} are not on offer"
    return [not_checked("device", f"{doubt}; 'devlet status' there shows whether the pod's own is healthy")]


async def _stale_by_events(cluster: ClusterReader, pod: Object) -> list[Result]:
    """A replugged device is healthy again, but a container that started before the event still has its old nodes."""
    started = {each.name: state["startedAt"] for each in containers_of(pod) if (state := each.state("running"))}
    return [
        finding("device", event["message"], STALE_FIX)
        for event in await cluster.events_of(pod)
        if event.get("reason") == "DeviceStale"
        and any(
            f"container {name} " in event["message"] and at < event["lastTimestamp"] for name, at in started.items()
        )
    ]


async def check_held(
    cluster: ClusterReader, faults: FaultFinder, pod: Object, claims: Sequence[Object]
) -> list[Result]:
    node, results, answered, is_exact = pod["spec"]["nodeName"], [], set(), True
    for driver, status in (await faults.statuses_on(node)).items():
        for device, holder in holds_of(pod, claims, status):
            results.append(_from_agent(pod, driver, device, holder))
            is_exact &= "stale" in holder
            answered.add((holder["claim"], driver if holder["claim"] else device["resource"]))
    for claim in claims:
        for result in allocated_devices(claim):
            if (namespaced_name(claim), result["driver"]) not in answered:
                results.append(await _check_allocated(cluster, faults, node, result))
    for resource in extended_resources(pod):
        if (None, resource.partition("/")[2]) not in answered:
            results += await _check_limit(cluster, faults, pod, resource)
    if has_finding(results) or (answered and is_exact):
        return results
    return await _stale_by_events(cluster, pod) or results
