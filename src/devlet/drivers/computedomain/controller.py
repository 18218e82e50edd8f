"""The controller of compute domains, which runs once per cluster as `devlet run --program controller`.

For each ComputeDomain it creates the daemons' DaemonSet, their key, and the claim templates for the daemons and for the
job's pods. It gathers what the daemons register (ComputeDomainMembers) into the domain's status, and removes everything
in order when the domain is deleted.

Each pass works only from what the watches show, so the controller can be killed after any write and start again.
"""

import asyncio
import logging
import os
import socket
import time
from collections import defaultdict
from typing import Any

import devlet
from devlet.drivers.computedomain.desired_objects import RESOURCE_APIS, TEMPLATE, DesiredObjects
from devlet.drivers.computedomain.leader import LeaderElection
from devlet.drivers.computedomain.loops import first_failure, keep_one_task_each, wait_at_most, watch
from devlet.drivers.computedomain.names import DAEMON, DOMAIN, MEMBER, Domain, Names, Object
from devlet.drivers.computedomain.status import compute_status, export_metrics

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5
# The pause between passes. Every daemon receives each new status, so changes are batched for longer with more nodes.
_PAUSE_SECONDS, _PAUSE_PER_NODE_SECONDS = 0.05, 0.003
# How long a teardown waits for the daemons' pods to end. A pod on a node that is down never does.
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
        self._listed: dict[str, list[Object]] = {}
        """The latest list from each watch, by kind."""
        self._workload_pods: dict[str, list[Object]] = {}
        """The pods of each namespace that has a domain."""
        # The rest are by domain UID.
        self._key_made_for: dict[str, str] = {}
        """The UID of the daemons' template for which the key's Secret is known to exist."""
        self._problems: dict[str, tuple[str, float]] = {}
        """Why the domain's objects could not be set up, and when to try again."""
        self._teardown_began: dict[str, float] = {}

    async def _mirror(self, into: dict[str, list[Object]], key: str, *what: Any, labels: str = "") -> None:
        try:
            async for into[key] in watch(self._kube, *what, labels=labels):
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
            tasks.create_task(export_metrics(names.driver, self._listed))
            for kind, (version, namespace, labels) in watched.items():
                tasks.create_task(self._mirror(self._listed, kind, version, kind, namespace, labels=labels))
            needs_retry = False
            while True:
                await wait_at_most(self._wake, _RETRY_SECONDS if needs_retry else None)
                self._wake.clear()
                if self._listed.keys() != watched.keys():  # a pass before every watch has listed would delete too much
                    continue
                namespaces = {domain["metadata"]["namespace"] for domain in self._listed[DOMAIN]}
                keep_one_task_each(
                    namespaces,
                    pod_watches,
                    tasks,
                    lambda each: self._mirror(self._workload_pods, each, "v1", "Pod", each),
                )
                needs_retry = await self._reconcile_all()
                await asyncio.sleep(_PAUSE_SECONDS + _PAUSE_PER_NODE_SECONDS * len(self._listed["Node"]))

    async def _reconcile_all(self) -> bool:
        """Make one pass over all domains. Returns whether another is due even if nothing changes."""
        domains = {domain["metadata"]["uid"]: domain for domain in self._listed[DOMAIN]}
        owned: dict[str, dict[str, list[Object]]] = defaultdict(lambda: defaultdict(list))
        for kind in (TEMPLATE, "DaemonSet", "Pod", MEMBER):
            for found in self._listed[kind]:
                owned[found["metadata"]["labels"][self._names.domain_label]][kind].append(found)
        for remembered in (self._key_made_for, self._problems, self._teardown_began):
            for uid in remembered.keys() - domains.keys():
                del remembered[uid]
        failed = False
        # Orphans go first, because one may have a name that a new domain wants.
        for uid in [*owned.keys() - domains.keys(), *domains]:
            try:
                if uid not in domains:  # somebody removed the finalizer, or a daemon registered at the last moment
                    await self._delete_owned(owned[uid])
                elif domains[uid]["metadata"].get("deletionTimestamp"):
                    await self._tear_down(domains[uid], owned[uid])
                else:
                    await self._reconcile(domains[uid], owned[uid])
            except devlet.KubeError as error:
                failed = True
                if error.status not in (404, 409):  # those mean only that a watch is lagging
                    log.warning("domain %s: %s", Domain.of(domains[uid]) if uid in domains else uid, error)
        return failed or bool(self._problems or self._teardown_began)

    async def _delete(self, *objects: Object) -> None:
        for found in objects:
            if not (metadata := found["metadata"]).get("deletionTimestamp"):
                await self._kube.delete(found["apiVersion"], found["kind"], metadata["name"], metadata["namespace"])

    async def _delete_owned(self, owned: dict[str, list[Object]]) -> None:
        await self._delete(*owned["DaemonSet"], *owned[TEMPLATE], *owned[MEMBER])

    async def _patch(self, domain: Object, subresource: str | None = None, **fields: Any) -> Object:
        """Fails with 409 if the domain has changed, so that even two leaders cannot give one index to two nodes."""
        metadata = {key: domain["metadata"][key] for key in ("name", "namespace", "resourceVersion")}
        patch = {"apiVersion": self._names.api_version, "kind": DOMAIN, **fields}
        return await self._kube.patch(
            {**patch, "metadata": metadata | fields.get("metadata", {})}, subresource=subresource
        )

    async def _reconcile(self, domain: Object, owned: dict[str, list[Object]]) -> None:
        """`owned` are the objects that have this domain's label, by kind."""
        metadata, finalizer = domain["metadata"], self._names.domain_label
        if finalizer not in metadata.get("finalizers", ()):
            domain = await self._patch(domain, metadata={"finalizers": [*metadata.get("finalizers", ()), finalizer]})
        problem, retry_at = self._problems.pop(metadata["uid"], (None, 0))
        if time.monotonic() >= retry_at:
            try:
                problem = await self._set_up(domain, owned)
            except devlet.KubeError as error:
                problem = f"its objects cannot be created: {error}"
            retry_at = time.monotonic() + _RETRY_SECONDS
        if problem:
            self._problems[metadata["uid"]] = problem, retry_at
        label = self._names.node_label(metadata["uid"])
        nodes = [node for node in self._listed["Node"] if label in node["metadata"]["labels"]]
        # All daemons share a service account, so one could register twice, or under another node's member name.
        expected = {(self._names.member(metadata["uid"], name), name) for name in map(_name, nodes)}
        members = {_name(each): each for each in owned[MEMBER] if (_name(each), each["spec"]["nodeName"]) in expected}
        if (pods := self._workload_pods.get(metadata["namespace"])) is not None:
            status = compute_status(
                domain, nodes=nodes, members=list(members.values()), daemons=owned["Pod"], pods=pods, problem=problem
            )
            if status != domain.get("status"):
                await self._patch(domain, "status", status=status)
        await self._delete(*(member for member in owned[MEMBER] if _name(member) not in members))

    async def _get_or_create(self, desired: Object, seen: list[Object]) -> Object:
        """Return the existing object of that name, even if somebody else created it, or else create `desired`."""
        name, namespace = desired["metadata"]["name"], desired["metadata"]["namespace"]
        same = (each for each in seen if (each["metadata"]["name"], each["metadata"]["namespace"]) == (name, namespace))
        found = next(same, None) or await self._kube.get(desired["apiVersion"], desired["kind"], name, namespace)
        return found or await self._kube.create(desired)

    async def _set_up(self, found: Object, owned: dict[str, list[Object]]) -> str | None:
        """Create what the domain lacks, or return why not. The job's template is last, as it lets pods be scheduled."""
        domain, own = Domain.of(found), self._kube.namespace
        desired = DesiredObjects(self._names, own, self._resource_api, domain)
        template = await self._get_or_create(desired.daemon_template(), owned[TEMPLATE])
        if self._key_made_for.get(domain.uid) != template["metadata"]["uid"] or not owned["DaemonSet"]:
            try:  # the controller may not read Secrets, so it creates the key and takes 409 to mean that it exists
                await self._kube.create(desired.key(template))
            except devlet.KubeError as error:
                if error.status != 409:
                    raise
            self._key_made_for[domain.uid] = template["metadata"]["uid"]
        if not owned["DaemonSet"]:
            if not (pod := await self._kube.get("v1", "PodTemplate", self._names.program(DAEMON), own)):
                return f"there is no PodTemplate {own}/{self._names.program(DAEMON)}; apply devlet's manifests"
            await self._get_or_create(desired.daemon_set(pod, self._image), [])
        name = found["spec"]["channel"]["resourceClaimTemplate"]["name"]
        theirs = await self._get_or_create(desired.workload_template(name), owned[TEMPLATE])
        if theirs["metadata"].get("labels", {}).get(self._names.domain_label) != domain.uid:
            return f"the {TEMPLATE} {name} is not this domain's; delete it, or create a domain that names another"
        return None

    async def _tear_down(self, domain: Object, owned: dict[str, list[Object]]) -> None:
        """Delete the job's template and the DaemonSet, wait for the daemons to end, then delete what they used.

        The nodes' labels are not touched here. Each agent removes the label from its own node.
        """
        metadata, finalizer = domain["metadata"], self._names.domain_label
        if finalizer not in metadata.get("finalizers", ()):
            self._teardown_began.pop(metadata["uid"], None)
            await self._delete_owned(owned)  # another controller's finalizer may keep the domain for a long time
            return
        since = self._teardown_began.setdefault(metadata["uid"], time.monotonic())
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
    if not names.is_for_this_pod():
        return
    if kube is None:
        raise devlet.Rejected("the controller needs the API server; pass --kubeconfig, or run it in a pod with a token")
    # With the pod's UID as its identity, a restarted container need not wait for its own lease to expire.
    identity = os.environ.get("POD_UID") or f"{socket.gethostname()}-{os.getpid()}"
    with first_failure():
        await LeaderElection(kube, names.program("controller"), identity).lead(
            lambda: Controller(names, kube, driver.settings.image).run()
        )
