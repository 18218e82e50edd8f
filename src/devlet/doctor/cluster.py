"""What the API server knows of pods and devices. Each list is fetched once, and only if it is needed."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from devlet.kube.api import ApiError, Object, segment
from devlet.kube.client import Client
from devlet.kube.resource import GROUP, ResourceApi
from devlet.model.doctor import CannotCheck
from devlet.model.quantity import quantity


@dataclass(frozen=True)
class Offered:
    """A device in a slice."""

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


def name_of(found: Object) -> str:
    return f"{found['metadata']['namespace']}/{found['metadata']['name']}"


def claim_name(pod: Object, listed: Object) -> str | None:
    """For an item of its resourceClaims. None until the claim has been made from its template."""
    made = {each["name"]: each.get("resourceClaimName") for each in pod["status"].get("resourceClaimStatuses") or ()}
    return listed.get("resourceClaimName") or made.get(listed["name"])


def container_states(pod: Object) -> list[tuple[str, str, Object]]:
    """Each container's name, the kind of its state, and that state."""
    containers = [*(pod["status"].get("initContainerStatuses") or ()), *(pod["status"].get("containerStatuses") or ())]
    return [(each["name"], kind, state) for each in containers for kind, state in (each.get("state") or {}).items()]


def awaits_its_sandbox(pod: Object) -> bool:
    """That is made only once the pod's claims are prepared."""
    conditions = {each["type"]: each.get("status") for each in pod["status"].get("conditions") or ()}
    return pod["status"]["phase"] == "Pending" and conditions.get("PodReadyToStartContainers") != "True"


def _asked(container: Object) -> Counter[str]:
    limits = (container.get("resources") or {}).get("limits") or {}
    # The one name under kubernetes.io that stands for devices is that of a DeviceClass.
    extended = [name for name in limits if "/" in name and ("kubernetes.io/" not in name or "deviceclass." in name)]
    return +Counter({name: int(quantity(str(limits[name]))) for name in extended})


def limits_of(pod: Object) -> Counter[str]:
    """Its extended resources as the scheduler counts them: an init container's go on to the containers after it."""
    running, peak = Counter[str](), Counter[str]()
    for container in pod["spec"].get("initContainers") or ():
        peak |= running + _asked(container)
        if container.get("restartPolicy") == "Always":
            running += _asked(container)
    return peak | sum(map(_asked, pod["spec"]["containers"]), running)


class Cluster:
    """What these credentials may not read raises CannotCheck."""

    def __init__(self, client: Client, dra: ResourceApi | None) -> None:
        self._client = client
        self.dra = dra
        self._answers: dict[tuple[str, str], Object | None] = {}
        self._offered: list[Offered] | None = None

    def _path(self, resource: str, namespace: str | None, api_version: str = "") -> str:
        core = resource in ("pods", "nodes", "events")
        base = "/api/v1" if core or self.dra is None else f"/apis/{GROUP}/{self.dra.version}"
        base = f"/apis/{api_version}" if api_version else base
        return base + (f"/namespaces/{segment(namespace)}" if namespace else "") + f"/{resource}"

    async def _fetch(self, path: str, fields: str = "") -> Object | None:
        if (path, fields) not in self._answers:
            try:
                found = await self._client.request("GET", path, query={"fieldSelector": fields} if fields else None)
            except ApiError as error:
                if error.status != 404:
                    raise CannotCheck(str(error)) from None
                found = None
            self._answers[path, fields] = found
        return self._answers[path, fields]

    async def get(self, resource: str, name: str, namespace: str | None = None) -> Object | None:
        return await self._fetch(f"{self._path(resource, namespace)}/{segment(name)}")

    async def find(
        self, resource: str, namespace: str | None = None, fields: str = "", *, api_version: str = ""
    ) -> list[Object]:
        return (await self._fetch(self._path(resource, namespace, api_version), fields) or {}).get("items") or []

    async def events_of(self, pod: Object) -> list[Object]:
        return await self.find("events", pod["metadata"]["namespace"], f"involvedObject.uid={pod['metadata']['uid']}")

    async def nodes_for(self, pod: Object) -> list[Object]:
        """Those that its nodeName and nodeSelector allow. Affinity and taints are left to the scheduler."""
        labels, bound = (pod["spec"].get("nodeSelector") or {}).items(), pod["spec"].get("nodeName")
        nodes = [node for node in await self.find("nodes") if bound in (None, node["metadata"]["name"])]
        return [node for node in nodes if labels <= (node["metadata"].get("labels") or {}).items()]

    async def pods_on(self, node: str) -> list[Object]:
        pods = await self.find("pods", fields=f"spec.nodeName={node}")
        return [pod for pod in pods if pod["status"].get("phase") not in ("Succeeded", "Failed")]

    async def offered(self) -> list[Offered]:
        """The devices of each pool's newest generation."""
        if self._offered is None:
            try:
                specs = [each["spec"] for each in (await self.dra.slices(""))[0]] if self.dra else []
            except ApiError as error:
                raise CannotCheck(str(error)) from None
            newest: dict[tuple[str, str], int] = defaultdict(int)
            for spec in specs:
                pool = spec["driver"], spec["pool"]["name"]
                newest[pool] = max(newest[pool], spec["pool"]["generation"])
            self._offered = [
                Offered(spec["driver"], spec["pool"]["name"], spec.get("nodeName") or device.get("nodeName"), device)
                for spec in specs
                if spec["pool"]["generation"] == newest[spec["driver"], spec["pool"]["name"]]
                for device in spec["devices"]
            ]
        return self._offered

    async def claimed(self) -> dict[tuple[str, str, str], str]:
        """Who has each allocated device, by driver, pool and name."""
        holders = {}
        for claim in await self.find("resourceclaims") if self.dra else ():
            status = claim.get("status") or {}
            users = ", ".join(
                f"{user['resource'].removesuffix('s')} {user['name']}" for user in status.get("reservedFor") or ()
            )
            for result in results_of(claim):
                if not result.get("adminAccess"):
                    holder = f"claim {name_of(claim)}" + (f" ({users})" if users else "")
                    holders[result["driver"], result["pool"], result["device"]] = holder
        return holders


def results_of(claim: Object) -> list[Object]:
    allocation = (claim.get("status") or {}).get("allocation") or {}
    return (allocation.get("devices") or {}).get("results") or []
