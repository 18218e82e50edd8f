"""`devlet run --program controller`. Each pass works only from what it sees, so it can die at any point."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections import defaultdict
from typing import Any

import devlet
from devlet.drivers.computedomain.failure import first_failure
from devlet.drivers.computedomain.leader import Election
from devlet.drivers.computedomain.names import DAEMON, DOMAIN, MEMBER, Domain, Names, Object
from devlet.drivers.computedomain.status import export_metrics, status_of
from devlet.drivers.computedomain.wanted import RESOURCE_APIS, TEMPLATE, Wanted

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5
# Between passes. Every member reads each status, so a large domain's changes are gathered for longer.
_PAUSE_SECONDS, _PAUSE_PER_NODE_SECONDS = 0.05, 0.003
# A pod on a node that is down never ends.
_TEARDOWN_SECONDS = 60


def _name(found: Object) -> str:
    return str(found["metadata"]["name"])


class Controller:
    def __init__(self, names: Names, kube: devlet.Kube, image: str | None) -> None:
        self._names = names
        self._kube = kube
        self._image = image
        self._resource_api = RESOURCE_APIS[0]
        self._wake = asyncio.Event()
        self._seen: dict[str, list[Object]] = {}
        self._workloads: dict[str, list[Object]] = {}
        """The pods of each namespace that has a domain."""
        self._keyed: dict[str, str] = {}
        self._problems: dict[str, tuple[str, float]] = {}
        self._ending_since: dict[str, float] = {}

    async def _follow(self, into: dict[str, list[Object]], key: str, *what: Any, labels: str = "") -> None:
        try:
            async for into[key] in self._kube.watch(*what, labels=labels):
                self._wake.set()
        finally:
            into.pop(key, None)

    async def _served_resource_api(self) -> str:
        for version in RESOURCE_APIS:
            try:
                await self._kube.list(version, TEMPLATE, self._kube.namespace, labels=self._names.domain_label)
                return version
            except devlet.KubeError as error:
                if error.status != 404:
                    raise
        raise devlet.Rejected("the cluster has no DRA; it needs Kubernetes 1.34, or the DynamicResourceAllocation gate")

    async def run(self) -> None:
        names, own = self._names, self._kube.namespace
        self._resource_api = await self._served_resource_api()
        watched = {
            DOMAIN: (names.api_version, None, ""),
            "Node": ("v1", None, names.member_label),
            TEMPLATE: (self._resource_api, None, names.domain_label),
            "DaemonSet": ("apps/v1", own, names.domain_label),
            "Pod": ("v1", own, names.domain_label),
            MEMBER: (names.api_version, own, names.domain_label),
        }
        pod_watches: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(export_metrics(names.driver, self._seen))
            for kind, (version, namespace, labels) in watched.items():
                tasks.create_task(self._follow(self._seen, kind, version, kind, namespace, labels=labels))
            again = False
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RETRY_SECONDS if again else None):
                        await self._wake.wait()
                self._wake.clear()
                if self._seen.keys() != watched.keys():
                    continue
                namespaces = {domain["metadata"]["namespace"] for domain in self._seen[DOMAIN]}
                for namespace in pod_watches.keys() - namespaces:
                    pod_watches.pop(namespace).cancel()
                for namespace in namespaces - pod_watches.keys():
                    pod_watches[namespace] = tasks.create_task(
                        self._follow(self._workloads, namespace, "v1", "Pod", namespace)
                    )
                again = await self._pass()
                await asyncio.sleep(_PAUSE_SECONDS + _PAUSE_PER_NODE_SECONDS * len(self._seen["Node"]))

    async def _pass(self) -> bool:
        """Whether another is due even if nothing changes."""
        domains = {domain["metadata"]["uid"]: domain for domain in self._seen[DOMAIN]}
        owned: dict[str, dict[str, list[Object]]] = defaultdict(lambda: defaultdict(list))
        for kind in (TEMPLATE, "DaemonSet", "Pod", MEMBER):
            for found in self._seen[kind]:
                owned[found["metadata"]["labels"][self._names.domain_label]][kind].append(found)
        for remembered in (self._keyed, self._problems, self._ending_since):
            for uid in remembered.keys() - domains.keys():
                del remembered[uid]
        failed = False
        for uid in [*owned.keys() - domains.keys(), *domains]:  # an orphan may have a name that a new domain wants
            try:
                if uid not in domains:  # its finalizer was taken off, or a daemon registered at the last moment
                    await self._sweep(owned[uid])
                elif domains[uid]["metadata"].get("deletionTimestamp"):
                    await self._tear_down(domains[uid], owned[uid])
                else:
                    await self._keep(domains[uid], owned[uid])
            except devlet.KubeError as error:
                failed = True
                if error.status not in (404, 409):  # what was seen is out of date, and an event is on its way
                    log.warning("domain %s: %s", Domain.of(domains[uid]) if uid in domains else uid, error)
        return failed or bool(self._problems or self._ending_since)

    async def _delete(self, *objects: Object) -> None:
        for found in objects:
            if not (metadata := found["metadata"]).get("deletionTimestamp"):
                await self._kube.delete(found["apiVersion"], found["kind"], metadata["name"], metadata["namespace"])

    async def _sweep(self, owned: dict[str, list[Object]]) -> None:
        await self._delete(*owned["DaemonSet"], *owned[TEMPLATE], *owned[MEMBER])

    async def _patch(self, domain: Object, subresource: str | None = None, **fields: Any) -> Object:
        """Only if it is still as it was seen, so that not even two leaders can give out an index twice."""
        metadata = {key: domain["metadata"][key] for key in ("name", "namespace", "resourceVersion")}
        patch = {"apiVersion": self._names.api_version, "kind": DOMAIN, **fields}
        return await self._kube.patch(
            {**patch, "metadata": metadata | fields.get("metadata", {})}, subresource=subresource
        )

    async def _keep(self, domain: Object, owned: dict[str, list[Object]]) -> None:
        metadata, finalizer = domain["metadata"], self._names.domain_label
        if finalizer not in metadata.get("finalizers", ()):
            domain = await self._patch(domain, metadata={"finalizers": [*metadata.get("finalizers", ()), finalizer]})
        problem, retry_at = self._problems.pop(metadata["uid"], (None, 0))
        if time.monotonic() >= retry_at:
            try:
                problem = await self._set_up(domain, owned)
            except devlet.KubeError as error:
                problem = f"its objects cannot be made: {error}"
            retry_at = time.monotonic() + _RETRY_SECONDS
        if problem:
            self._problems[metadata["uid"]] = problem, retry_at
        label = self._names.node_label(metadata["uid"])
        nodes = [node for node in self._seen["Node"] if label in node["metadata"]["labels"]]
        # All daemons share an account, so one could register twice, or under the name that another node needs.
        rightful = {(self._names.member(metadata["uid"], name), name) for name in map(_name, nodes)}
        members = {_name(each): each for each in owned[MEMBER] if (_name(each), each["spec"]["nodeName"]) in rightful}
        if (pods := self._workloads.get(metadata["namespace"])) is not None:
            status = status_of(
                domain, nodes=nodes, members=list(members.values()), daemons=owned["Pod"], pods=pods, problem=problem
            )
            if status != domain.get("status"):
                await self._patch(domain, "status", status=status)
        await self._delete(*(member for member in owned[MEMBER] if _name(member) not in members))

    async def _made(self, wanted: Object, seen: list[Object]) -> Object:
        """The object of that name, whoever made it."""
        name, namespace = wanted["metadata"]["name"], wanted["metadata"]["namespace"]
        same = (each for each in seen if (each["metadata"]["name"], each["metadata"]["namespace"]) == (name, namespace))
        found = next(same, None) or await self._kube.get(wanted["apiVersion"], wanted["kind"], name, namespace)
        return found or await self._kube.create(wanted)

    async def _set_up(self, found: Object, owned: dict[str, list[Object]]) -> str | None:
        """The workload's template comes last, as pods wait for it."""
        domain, own = Domain.of(found), self._kube.namespace
        wanted = Wanted(self._names, own, self._resource_api, domain)
        template = await self._made(wanted.daemon_template(), owned[TEMPLATE])
        if self._keyed.get(domain.uid) != template["metadata"]["uid"] or not owned["DaemonSet"]:
            try:
                await self._kube.create(wanted.key(template))
            except devlet.KubeError as error:
                if error.status != 409:
                    raise
            self._keyed[domain.uid] = template["metadata"]["uid"]
        if not owned["DaemonSet"]:
            if not (pod := await self._kube.get("v1", "PodTemplate", self._names.program(DAEMON), own)):
                return f"there is no PodTemplate {own}/{self._names.program(DAEMON)}; apply devlet's manifests"
            await self._made(wanted.daemon_set(pod, self._image), [])
        name = found["spec"]["channel"]["resourceClaimTemplate"]["name"]
        theirs = await self._made(wanted.workload_template(name), owned[TEMPLATE])
        if theirs["metadata"].get("labels", {}).get(self._names.domain_label) != domain.uid:
            return f"the {TEMPLATE} {name} is not this domain's; delete it, or name another in a new domain"
        return None

    async def _tear_down(self, domain: Object, owned: dict[str, list[Object]]) -> None:
        """No new pods, then no daemons, then what those used. Each agent takes the label off its own node."""
        metadata, finalizer = domain["metadata"], self._names.domain_label
        if finalizer not in metadata.get("finalizers", ()):
            self._ending_since.pop(metadata["uid"], None)
            await self._sweep(owned)  # another's finalizer may keep it for long
            return
        since = self._ending_since.setdefault(metadata["uid"], time.monotonic())
        daemons = [each for each in owned[TEMPLATE] if each["metadata"]["name"] == self._names.daemon(metadata["uid"])]
        await self._delete(*(each for each in owned[TEMPLATE] if each not in daemons), *owned["DaemonSet"])
        if owned["Pod"] and time.monotonic() < since + _TEARDOWN_SECONDS:
            return
        await self._delete(*daemons, *owned[MEMBER])
        await self._patch(
            domain, metadata={"finalizers": [each for each in metadata["finalizers"] if each != finalizer]}
        )


async def run_controller(driver: devlet.Driver[Any]) -> None:
    names, kube = Names(driver.name), driver.kube
    if not names.is_meant():
        return
    if kube is None:
        raise devlet.Rejected("the controller needs the API server; pass --kubeconfig, or run it in a pod with a token")
    # A container that is started again in the same pod need not wait for its own lease to run out.
    identity = os.environ.get("POD_UID") or f"{socket.gethostname()}-{os.getpid()}"
    with first_failure():
        await Election(kube, names.program("controller"), identity).lead(
            lambda: Controller(names, kube, driver.settings.image).run()
        )
