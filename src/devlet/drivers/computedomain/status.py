"""A domain's status, as a function of what its nodes, members and pods show. It is also the record of the indices."""

import asyncio
import contextlib
import ipaddress
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from prometheus_client import Gauge

from devlet.drivers.computedomain.names import DOMAIN, Object, absentees, nodes_of

# Between two API servers.
_CLOCKS_DIFFER = timedelta(seconds=5)


def _is_up(node: Object) -> bool:
    conditions = (node.get("status") or {}).get("conditions") or ()
    return not any(each["type"] == "Ready" and each["status"] != "True" for each in conditions)


def _address(pod: Object) -> str | None:
    """None once another pod may be given it."""
    status = pod.get("status") or {}
    ended = pod["metadata"].get("deletionTimestamp") or status.get("phase") in ("Succeeded", "Failed")
    return None if ended else status.get("podIP")


def _indices(before: Sequence[Object], names: Iterable[str]) -> dict[str, int]:
    """A node keeps its index for as long as it is in the domain. A newcomer gets the lowest that is free."""
    present = set(names)
    kept = {node["name"]: node["index"] for node in before if node["name"] in present}
    free = itertools.filterfalse(set(kept.values()).__contains__, itertools.count())
    return kept | dict(zip(sorted(present - kept.keys()), free, strict=False))


def _is_truthful(spec: Object, pod: Object) -> bool:
    """A pod's status lags, so one with no address yet is taken at its daemon's word."""
    try:
        ipaddress.ip_address(spec["ipAddress"])
    except ValueError:  # every other daemon would look it up as a name
        return False
    address = _address({**pod, "status": {"podIP": spec["ipAddress"], **pod.get("status", {})}})
    return bool(address == spec["ipAddress"] and pod["spec"].get("nodeName") == spec["nodeName"])


def _daemon(member: Object | None, pods: Mapping[str, Object]) -> Object:
    spec = member["spec"] if member else {}
    pod = pods.get(spec.get("podUID", ""))
    if not (pod and _is_truthful(spec, pod)):
        return {"status": "NotReady"}
    clique = {"cliqueID": spec["cliqueID"]} if spec.get("cliqueID") else {}
    return {"ipAddress": spec["ipAddress"], **clique, "status": "Ready" if spec.get("ready") else "NotReady"}


def _predates(pod: Object, domain: Object) -> bool:
    """No pod is scheduled before its template exists, so such a one has an earlier domain's, of the same name."""
    made = datetime.fromisoformat(domain["metadata"]["creationTimestamp"])
    conditions = (pod.get("status") or {}).get("conditions") or ()
    times = (each.get("lastTransitionTime") for each in conditions if each["type"] == "PodScheduled")
    return any(datetime.fromisoformat(each) < made - _CLOCKS_DIFFER for each in times if each)


def _workloads(domain: Object, pods: Iterable[Object]) -> dict[str, list[Object]]:
    template = domain["spec"]["channel"]["resourceClaimTemplate"]["name"]
    by_node: dict[str, list[Object]] = {}
    for pod in pods:
        claims = pod["spec"].get("resourceClaims") or ()
        has_channel = any(claim.get("resourceClaimTemplateName") == template for claim in claims)
        if has_channel and (address := _address(pod)) and not _predates(pod, domain):
            entry = {"name": pod["metadata"]["name"], "ipAddress": address}
            by_node.setdefault(pod["spec"].get("nodeName", ""), []).append(entry)
    return by_node


def status_of(
    domain: Object,
    *,
    nodes: Sequence[Object],
    members: Sequence[Object],
    daemons: Sequence[Object],
    pods: Iterable[Object],
    problem: str | None,
) -> Object:
    """`nodes` are those with the domain's label, `daemons` its DaemonSet's pods, and `pods` all in its namespace."""
    by_node = {member["spec"]["nodeName"]: member for member in members}
    by_uid, workloads = {pod["metadata"]["uid"]: pod for pod in daemons}, _workloads(domain, pods)
    up = {node["metadata"]["name"]: _is_up(node) for node in nodes}
    entries = [
        {"name": name, "index": index, **_daemon(by_node.get(name) if up[name] else None, by_uid)}
        | ({"pods": workloads[name]} if up[name] and name in workloads else {})
        for name, index in sorted(_indices(nodes_of(domain), up).items(), key=lambda pair: pair[1])
    ]
    waiting = absentees(domain, entries)
    value = "False" if problem or waiting else "True"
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


# MERGED: The leading controller's gauges. No label takes its value from a domain.

_LABELS = ("driver", "status")
_DOMAINS = Gauge("devlet_compute_domains", "Compute domains by status.", _LABELS)
_MEMBERS = Gauge("devlet_compute_domain_members", "The nodes of all compute domains, by status.", _LABELS)


def _domain_status(domain: Object) -> str:
    if domain["metadata"].get("deletionTimestamp"):
        return "Terminating"
    return str((domain.get("status") or {}).get("status", "NotReady"))


async def export_metrics(driver: str, seen: Mapping[str, Sequence[Object]]) -> None:
    """Until it is cancelled, so that a sum over all controllers counts each domain once."""

    def domains() -> list[str]:
        return [_domain_status(domain) for domain in seen.get(DOMAIN, ())]

    def members() -> list[str]:
        return [node["status"] for domain in seen.get(DOMAIN, ()) for node in nodes_of(domain)]

    with contextlib.ExitStack() as stack:

        def count(gauge: Gauge, statuses: Callable[[], list[str]], status: str) -> None:
            gauge.labels(driver, status).set_function(lambda: statuses().count(status))
            stack.callback(gauge.remove, driver, status)

        for status in ("Ready", "NotReady"):
            count(_DOMAINS, domains, status)
            count(_MEMBERS, members, status)
        count(_DOMAINS, domains, "Terminating")
        await asyncio.Event().wait()
