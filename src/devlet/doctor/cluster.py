"""The doctor's read-only view of the cluster: pods, nodes, events and DRA's objects.

Each object or list is fetched only when a check asks for it, and only once, so that a large cluster is not listed
repeatedly and all checks see the same answer. What the credentials may not read raises `CannotCheck`.
"""

import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass

import msgspec

from devlet.fleet.agents import find_agents
from devlet.kube import reports
from devlet.kube.api import ApiError, Object, segment
from devlet.kube.client import Client
from devlet.kube.resource import GROUP, ResourceApi
from devlet.model.doctor import CannotCheck, Result, finding, not_checked, ok
from devlet.model.errors import Failure
from devlet.model.quantity import quantity

APPLY_MANIFESTS = "apply what 'devlet manifests' prints for this config, or upgrade the Helm release with this config"


@dataclass(frozen=True)
class PublishedDevice:
    """A device in a ResourceSlice."""

    driver: str
    pool: str
    node: str | None
    """None if more than one node can reach it."""
    device: Object

    @property
    def key(self) -> tuple[str, str, str]:
        return self.driver, self.pool, self.device["name"]

    @property
    def is_tainted(self) -> bool:
        return any(taint.get("effect") in ("NoSchedule", "NoExecute") for taint in self.device.get("taints") or ())


def namespaced_name(found: Object) -> str:
    return f"{found['metadata']['namespace']}/{found['metadata']['name']}"


def allocated_devices(claim: Object) -> list[Object]:
    allocation = (claim.get("status") or {}).get("allocation") or {}
    return (allocation.get("devices") or {}).get("results") or []


def container_resources(container: Object) -> Counter[str]:
    limits = (container.get("resources") or {}).get("limits") or {}
    # Under kubernetes.io, only the names that refer to a DeviceClass stand for devices.
    extended = [name for name in limits if "/" in name and ("kubernetes.io/" not in name or "deviceclass." in name)]
    return +Counter({name: int(quantity(str(limits[name]))) for name in extended})


def extended_resources(pod: Object) -> Counter[str]:
    """How many of each extended resource the pod needs, as the scheduler counts them.

    An init container's devices pass on to the containers after it, unless it is a sidecar and keeps running.
    """
    running, peak = Counter[str](), Counter[str]()
    for container in pod["spec"].get("initContainers") or ():
        peak |= running + container_resources(container)
        if container.get("restartPolicy") == "Always":
            running += container_resources(container)
    return peak | sum(map(container_resources, pod["spec"]["containers"]), running)


def _as_status(driver: reports.Driver, down: str | None) -> Object:
    """Give a report the keys of `devlet status` that the checks read."""
    if down:
        return {"running": False, "problems": [f"its agent is down: {down}"], "devices": []}
    status: Object = msgspec.to_builtins(driver)
    for device in status["devices"]:
        for holder in device["holders"]:
            holder |= {"podUids": [pod["uid"] for pod in holder["pods"]], "reason": device["reason"]}
    return {**status, "running": driver.serving}


class ClusterReader:
    """Resources go by their plural names, such as `resourceclaims`. `dra` is None if the cluster has no DRA."""

    def __init__(self, client: Client, dra: ResourceApi | None, agent_namespace: str = "") -> None:
        self._client = client
        self._agent_namespace = agent_namespace
        self._reports: dict[str | None, dict[str, dict[str, Object]]] = {}
        self.dra = dra
        self._answers: dict[tuple[str, str], Object | None] = {}
        self._published: list[PublishedDevice] | None = None

    def _path(self, resource: str, namespace: str | None, api_version: str = "") -> str:
        core = resource in ("pods", "nodes", "events")
        base = "/api/v1" if core or self.dra is None else f"/apis/{GROUP}/{self.dra.version}"
        base = f"/apis/{api_version}" if api_version else base
        return base + (f"/namespaces/{segment(namespace)}" if namespace else "") + f"/{resource}"

    async def fetch(self, path: str, fields: str = "") -> Object | None:
        """None if the server answers 404. `fields` is a field selector."""
        if (path, fields) not in self._answers:
            query = {"fieldSelector": fields} if fields else None
            try:
                self._answers[path, fields] = await self._client.request_unless_missing("GET", path, query=query)
            except ApiError as error:
                raise CannotCheck(str(error)) from None
        return self._answers[path, fields]

    async def get(self, resource: str, name: str, namespace: str | None = None) -> Object | None:
        return await self.fetch(f"{self._path(resource, namespace)}/{segment(name)}")

    async def find(
        self, resource: str, namespace: str | None = None, fields: str = "", *, api_version: str = ""
    ) -> list[Object]:
        return (await self.fetch(self._path(resource, namespace, api_version), fields) or {}).get("items") or []

    async def events_of(self, pod: Object) -> list[Object]:
        return await self.find("events", pod["metadata"]["namespace"], f"involvedObject.uid={pod['metadata']['uid']}")

    async def reported_statuses(self, node: str | None) -> dict[str, dict[str, Object]]:
        """By node and driver, the `devlet status` that the cluster view has. Empty if that is off or unreadable."""
        if node not in self._reports:
            found = self._reports[node] = {}
            with contextlib.suppress(Failure):
                agents = (await find_agents(self._client, self._agent_namespace, node)).agents
                # A driver may have moved to another installation, whose report then comes last and counts.
                for agent in sorted(agents, key=lambda each: not each.down):
                    for driver in agent.report.drivers if agent.report else ():
                        found.setdefault(agent.node, {})[driver.name] = _as_status(driver, agent.down)
        return self._reports[node]

    async def log_of(self, pod: Object, container: str, *, previous: bool) -> str:
        """The end of the container's log. For one that is not running, that is the log of its last run."""
        path = f"{self._path('pods', pod['metadata']['namespace'])}/{segment(pod['metadata']['name'])}/log"
        query = {"container": container, "previous": str(previous).lower(), "tailLines": "200", "limitBytes": "262144"}
        try:
            return await self._client.text(path, query)
        except ApiError as error:
            raise CannotCheck(str(error)) from None

    async def candidate_nodes(self, pod: Object) -> list[Object]:
        """The nodes that the pod's nodeName and nodeSelector allow. Affinity and taints are not considered."""
        labels, bound = (pod["spec"].get("nodeSelector") or {}).items(), pod["spec"].get("nodeName")
        nodes = [node for node in await self.find("nodes") if bound in (None, node["metadata"]["name"])]
        return [node for node in nodes if labels <= (node["metadata"].get("labels") or {}).items()]

    async def pods_on(self, node: str) -> list[Object]:
        pods = await self.find("pods", fields=f"spec.nodeName={node}")
        return [pod for pod in pods if pod["status"].get("phase") not in ("Succeeded", "Failed")]

    async def published_devices(self) -> list[PublishedDevice]:
        """The devices of each pool's newest generation. The scheduler ignores older generations too."""
        if self._published is None:
            try:
                specs = [each["spec"] for each in (await self.dra.slices(""))[0]] if self.dra else []
            except ApiError as error:
                raise CannotCheck(str(error)) from None
            newest: dict[tuple[str, str], int] = defaultdict(int)
            for spec in specs:
                pool = spec["driver"], spec["pool"]["name"]
                newest[pool] = max(newest[pool], spec["pool"]["generation"])
            self._published = [
                PublishedDevice(
                    spec["driver"], spec["pool"]["name"], spec.get("nodeName") or device.get("nodeName"), device
                )
                for spec in specs
                if spec["pool"]["generation"] == newest[spec["driver"], spec["pool"]["name"]]
                for device in spec["devices"]
            ]
        return self._published

    async def holders_by_device(self) -> dict[tuple[str, str, str], str]:
        """The claim and pods that hold each allocated device, as text, by the device's driver, pool and name."""
        holders = {}
        for claim in await self.find("resourceclaims") if self.dra else ():
            status = claim.get("status") or {}
            users = ", ".join(
                f"{user['resource'].removesuffix('s')} {user['name']}" for user in status.get("reservedFor") or ()
            )
            for result in allocated_devices(claim):
                if not result.get("adminAccess"):
                    holder = f"claim {namespaced_name(claim)}" + (f" ({users})" if users else "")
                    holders[result["driver"], result["pool"], result["device"]] = holder
        return holders

    async def check_controller(self, name: str) -> Result:
        """Look for the Deployment in every namespace, since a node does not know where devlet is installed."""
        try:
            found = await self.find("deployments", fields=f"metadata.name={name}", api_version="apps/v1")
        except CannotCheck as reason:
            return not_checked("controller", f"the Deployment {name} cannot be read: {reason}")
        if not found:
            return finding("controller", f"there is no Deployment {name}", APPLY_MANIFESTS)
        if any((each.get("status") or {}).get("availableReplicas") for each in found):
            return ok("controller", f"the Deployment {name} has a running pod")
        fix = f"check its pods and their log: kubectl -n {found[0]['metadata']['namespace']} logs deployment/{name}"
        return finding("controller", f"the Deployment {name} has no running pod", fix)
