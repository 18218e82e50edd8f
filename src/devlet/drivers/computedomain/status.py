"""Computes a ComputeDomain's status from its nodes, members and pods, and exports the statuses as metrics.

The status lists the domain's nodes, each with an index (its rank in the job), its daemon's address and the job's pods
there. It is the only record of the indices, and a node keeps its index for as long as it is in the domain. A member is
what a daemon has registered about itself, and it is believed only as far as the daemon's pod agrees with it.
"""

import asyncio
import contextlib
import functools
import ipaddress
import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from prometheus_client import Gauge

from devlet.drivers.computedomain.names import DOMAIN, Object, missing_nodes, nodes_of

# Two timestamps may come from different API servers, whose clocks can differ by this much.
_CLOCK_SKEW = timedelta(seconds=5)
_STATES = ("Ready", "NotReady")
# No label takes its value from a domain, so users cannot add time series.
_LABELS = ("driver", "status")
_DOMAINS = Gauge("devlet_compute_domains", "Compute domains by status.", _LABELS)
_MEMBERS = Gauge("devlet_compute_domain_members", "The nodes of all compute domains, by status.", _LABELS)


def _is_up(node: Object) -> bool:
    conditions = (node.get("status") or {}).get("conditions") or ()
    return not any(each["type"] == "Ready" and each["status"] != "True" for each in conditions)


def _live_address(pod: Object) -> str | None:
    """None if the pod is ending, since another pod may then be given its address."""
    status = pod.get("status") or {}
    ended = pod["metadata"].get("deletionTimestamp") or status.get("phase") in ("Succeeded", "Failed")
    return None if ended else status.get("podIP")


def _assign_indices(before: Sequence[Object], names: Iterable[str]) -> dict[str, int]:
    """A node keeps its index for as long as it is in the domain. A newcomer gets the lowest that is free."""
    present = set(names)
    kept = {node["name"]: node["index"] for node in before if node["name"] in present}
    free = itertools.filterfalse(set(kept.values()).__contains__, itertools.count())
    return kept | dict(zip(sorted(present - kept.keys()), free, strict=False))


def _matches_pod(spec: Object, pod: Object) -> bool:
    """Whether a member's node and address are its pod's. A pod's status lags, so one with no address yet agrees."""
    try:
        ipaddress.ip_address(spec["ipAddress"])
    except ValueError:  # the other daemons would resolve it as a host name
        return False
    address = _live_address({**pod, "status": {"podIP": spec["ipAddress"], **pod.get("status", {})}})
    return bool(address == spec["ipAddress"] and pod["spec"].get("nodeName") == spec["nodeName"])


def _daemon_fields(member: Object | None, pods: Mapping[str, Object]) -> Object:
    spec = member["spec"] if member else {}
    pod = pods.get(spec.get("podUID", ""))
    if not (pod and _matches_pod(spec, pod)):
        return {"status": "NotReady"}
    clique = {"cliqueID": spec["cliqueID"]} if spec.get("cliqueID") else {}
    return {"ipAddress": spec["ipAddress"], **clique, "status": "Ready" if spec.get("ready") else "NotReady"}


def _predates(pod: Object, domain: Object) -> bool:
    """A pod that was scheduled before the domain existed belongs to an earlier domain with the same template name."""
    made = datetime.fromisoformat(domain["metadata"]["creationTimestamp"])
    conditions = (pod.get("status") or {}).get("conditions") or ()
    times = (each.get("lastTransitionTime") for each in conditions if each["type"] == "PodScheduled")
    return any(datetime.fromisoformat(each) < made - _CLOCK_SKEW for each in times if each)


def _job_pods_by_node(domain: Object, pods: Iterable[Object]) -> dict[str, list[Object]]:
    template = domain["spec"]["channel"]["resourceClaimTemplate"]["name"]
    by_node: dict[str, list[Object]] = {}
    for pod in pods:
        claims = pod["spec"].get("resourceClaims") or ()
        has_channel = any(claim.get("resourceClaimTemplateName") == template for claim in claims)
        if has_channel and (address := _live_address(pod)) and not _predates(pod, domain):
            entry = {"name": pod["metadata"]["name"], "ipAddress": address}
            by_node.setdefault(pod["spec"].get("nodeName", ""), []).append(entry)
    return by_node


def compute_status(
    domain: Object,
    *,
    nodes: Sequence[Object],
    members: Sequence[Object],
    daemons: Sequence[Object],
    pods: Iterable[Object],
    problem: str | None,
) -> Object:
    """`nodes` have the domain's label, `daemons` are its DaemonSet's pods, and `pods` are all in its namespace.

    `problem` is why the controller could not create the domain's objects, if it could not.
    """
    by_node = {member["spec"]["nodeName"]: member for member in members}
    by_uid, workloads = {pod["metadata"]["uid"]: pod for pod in daemons}, _job_pods_by_node(domain, pods)
    up = {node["metadata"]["name"]: _is_up(node) for node in nodes}
    entries = [
        {"name": name, "index": index, **_daemon_fields(by_node.get(name) if up[name] else None, by_uid)}
        | ({"pods": workloads[name]} if up[name] and name in workloads else {})
        for name, index in sorted(_assign_indices(nodes_of(domain), up).items(), key=lambda pair: pair[1])
    ]
    waiting = missing_nodes(domain, entries)
    value = "False" if problem or waiting else "True"
    # The condition keeps its lastTransitionTime while its value stays the same.
    before: Object = next(
        (each for each in (domain.get("status") or {}).get("conditions", ()) if each["status"] == value), {}
    )
    condition = {
        "type": "Ready",
        "status": value,
        "reason": "NotSetUp" if problem else "WaitingForNodes" if waiting else "AllJoined",
        "message": problem or (f"waiting for {waiting}" if waiting else ""),
        "lastTransitionTime": before.get("lastTransitionTime") or time.strftime("%FT%TZ", time.gmtime()),
    }
    return {
        "status": "Ready" if value == "True" else "NotReady",
        "readyNodes": sum(entry["status"] == "Ready" for entry in entries),
        "nodes": entries,
        "conditions": [condition],
    }


def _domain_status(domain: Object) -> str:
    if domain["metadata"].get("deletionTimestamp"):
        return "Terminating"
    return str((domain.get("status") or {}).get("status", "NotReady"))


async def export_metrics(driver: str, listed: Mapping[str, Sequence[Object]]) -> None:
    """Export the gauges until cancelled. Only the leader does, so a sum over all controllers counts a domain once."""

    def domains(status: str) -> int:
        return sum(_domain_status(domain) == status for domain in listed.get(DOMAIN, ()))

    def members(status: str) -> int:
        return sum(node["status"] == status for domain in listed.get(DOMAIN, ()) for node in nodes_of(domain))

    with contextlib.ExitStack() as stack:
        for gauge, count, statuses in ((_DOMAINS, domains, (*_STATES, "Terminating")), (_MEMBERS, members, _STATES)):
            for status in statuses:
                gauge.labels(driver, status).set_function(functools.partial(count, status))
                stack.callback(gauge.remove, driver, status)
        await asyncio.Event().wait()
