"""Finds the agents of one namespace, reads their reports, and decides which of them are down.

A dead agent cannot say that it is down. So its report is compared with the status of its pod and of its node, and
with the time of its last renewal. Pods and nodes are listed as tables, as `kubectl get` lists them, because a row is a
small fraction of the object. The number of requests depends on the number of pages, and not of nodes.

Only one namespace is read. Whoever can make a Lease can forge a report, and anyone may be able to in another namespace.
"""

import datetime
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field

from devlet.kube import reports
from devlet.kube.api import Object, segment
from devlet.kube.client import Client
from devlet.kube.reports import Destination, Report
from devlet.model.errors import Failure

_PAGE_SIZE = 500
_AS_TABLE = {"Accept": "application/json;as=Table;v=v1;g=meta.k8s.io"}
_NAME_LABEL, _INSTANCE_LABEL = "app.kubernetes.io/name", "app.kubernetes.io/instance"
TURN_ON = "add --cluster-view to 'devlet manifests', and apply the objects or the Helm values again"


@dataclass(frozen=True)
class Agent:
    """The agent of one installation on one node."""

    node: str
    install: str
    report: Report | None
    """Its last report, which is out of date if the agent is down."""
    down: str | None
    """Why it counts as down."""


@dataclass
class Fleet:
    agents: list[Agent] = field(default_factory=list)
    nodes_without_agent: list[str] = field(default_factory=list)
    """The nodes that have no report, and for which no DaemonSet lacks a pod."""
    silent_installs: list[str] = field(default_factory=list)
    """The installations whose cluster view is off."""


async def pages(
    client: Client, path: str, query: Mapping[str, str], headers: Mapping[str, str] | None = None
) -> AsyncIterator[Object]:
    query = {key: value for key, value in query.items() if value} | {"limit": str(_PAGE_SIZE)}
    while True:
        yield (page := await client.request("GET", path, query=query, headers=headers, slow=True))
        if not (token := page["metadata"].get("continue")):
            return
        query["continue"] = token


async def items(client: Client, path: str, **query: str) -> list[Object]:
    return [item async for page in pages(client, path, query) for item in page.get("items") or ()]


async def _rows(client: Client, path: str, **query: str) -> list[dict[str, str]]:
    """Each row by the names of its columns, which are those of `kubectl get -o wide`."""
    rows = []
    async for page in pages(client, path, {**query, "includeObject": "None"}, _AS_TABLE):
        columns = [column["name"] for column in page.get("columnDefinitions") or ()]
        rows += [dict(zip(columns, row["cells"], strict=True)) for row in page.get("rows") or ()]
    return rows


def _selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


def _has_expired(lease: Object, now: datetime.datetime) -> bool:
    spec = lease.get("spec") or {}
    try:
        age = now - datetime.datetime.fromisoformat(spec["renewTime"])
        return bool(age.total_seconds() > spec["leaseDurationSeconds"])
    except (KeyError, ValueError):
        return True


def judge(
    node: str,
    install: str,
    node_status: str,
    pods: Mapping[str, str],
    lease: Object | None,
    now: datetime.datetime,
) -> Agent:
    """`pods` has the status of each of the installation's pods on the node, by name. A rolling update makes two."""
    report, problem = None, "it has not reported"
    try:
        report = reports.unpack(lease) if lease else None
    except Failure as error:
        problem = str(error)

    def why_down() -> str | None:
        if "Ready" not in node_status.split(","):
            return "its node is not ready"
        if report is None or report.pod:
            if not pods and (report or not lease):
                return "its DaemonSet has no pod on the node"
            if pods and "Running" not in pods.values():
                return ", and ".join(f"its pod {name} is in the state {status}" for name, status in pods.items())
        if report is None or lease is None:
            return f"{problem}; see its log"
        if report.pod and pods.get(report.pod) != "Running":
            return "its new pod has not reported; see its log"
        if report.stopped:
            return "it has been stopped"
        if _has_expired(lease, now):
            return f"it has not reported since {(lease.get('spec') or {}).get('renewTime')}"
        return None

    return Agent(node, install, report, why_down())


def _has_cluster_view(daemon_set: Object) -> bool:
    containers = daemon_set["spec"]["template"]["spec"]["containers"]
    return any(each["name"] == "DEVLET_REPORT_TO" for container in containers for each in container.get("env") or ())


async def _pods_by_node(client: Client, daemon_set: Object, node: str | None) -> dict[str, dict[str, str]]:
    """For each node that should have a pod of the DaemonSet, the status of its pods by name."""
    path = f"/api/v1/namespaces/{segment(daemon_set['metadata']['namespace'])}/pods"
    labels = _selector(daemon_set["spec"]["selector"]["matchLabels"])
    rows = await _rows(client, path, labelSelector=labels, fieldSelector=f"spec.nodeName={node}") if node else []
    is_complete = not rows
    found: dict[str, dict[str, str]] = {}
    for row in rows or await _rows(client, path, labelSelector=labels):
        if row["Node"] != "<none>":
            found.setdefault(row["Node"], {})[row["Name"]] = row["Status"]
    # A pod is refused or cannot be scheduled. The DaemonSet does not say for which node, so this takes each node that
    # it selects. That includes any that only an affinity or a taint keeps it from.
    if is_complete and len(found) < daemon_set["status"].get("desiredNumberScheduled", 0):
        selected = _selector(daemon_set["spec"]["template"]["spec"].get("nodeSelector") or {})
        found = {row["Name"]: {} for row in await _rows(client, "/api/v1/nodes", labelSelector=selected)} | found
    return found


async def _leases(client: Client, namespace: str, node: str | None) -> dict[tuple[str, str], Object]:
    """By node and installation."""
    labels = reports.INSTALL_LABEL + (f",{reports.NODE_LABEL}={reports.node_label(node)}" if node else "")
    found = {}
    for lease in await items(client, reports.leases_path(namespace), labelSelector=labels):
        install, name = lease["metadata"]["labels"][reports.INSTALL_LABEL], lease["metadata"]["name"]
        if name.startswith(prefix := Destination(namespace, install).lease_name("")):
            found[name.removeprefix(prefix), install] = lease
    return found


async def find_agents(client: Client, namespace: str, node: str | None = None) -> Fleet:
    """The agents on `node`, or on every node. Raises `Failure` if no installation has the cluster view."""
    path = f"/apis/apps/v1/namespaces/{segment(namespace)}/daemonsets"
    daemon_sets: Sequence[Object] = [
        each
        for each in await items(client, path, labelSelector=f"{_NAME_LABEL}=devlet")
        if each["metadata"]["labels"].get(_INSTANCE_LABEL) == each["metadata"]["name"]
    ]
    reporting = {each["metadata"]["name"]: each for each in daemon_sets if _has_cluster_view(each)}
    fleet = Fleet(silent_installs=[each["metadata"]["name"] for each in daemon_sets if not _has_cluster_view(each)])
    rows = await _rows(client, "/api/v1/nodes", fieldSelector=f"metadata.name={node}" if node else "")
    nodes = {row["Name"]: row["Status"] for row in rows}
    if node and not nodes:
        raise Failure(f"the cluster has no node {node}; 'kubectl get nodes' lists them")
    pods = {
        (where, install): found
        for install, daemon_set in reporting.items()
        for where, found in (await _pods_by_node(client, daemon_set, node)).items()
    }
    leases, now = await _leases(client, namespace, node), datetime.datetime.now(datetime.UTC)
    for key in sorted(key for key in pods.keys() | leases.keys() if key[0] in nodes):
        agent = judge(key[0], key[1], nodes[key[0]], pods.get(key, {}), leases.get(key), now)
        # A pod's Lease outlasts an uninstall, or a change of the nodes that the DaemonSet selects.
        if key in pods or not (agent.report and agent.report.pod):
            fleet.agents.append(agent)
    if not reporting and not fleet.agents:
        if fleet.silent_installs:
            raise Failure(f"the cluster view is off for {', '.join(fleet.silent_installs)} in {namespace}; {TURN_ON}")
        raise Failure(
            f"no agent{f' on {node}' if node else ''} reports to the namespace {namespace}; give the right one with "
            f"--agent-namespace, or {TURN_ON}, or give an agent outside a pod --report-to"
        )
    fleet.nodes_without_agent = sorted(nodes.keys() - {agent.node for agent in fleet.agents})
    return fleet
