"""The agent's part: a channel for each workload, and what each domain's daemon needs on this node.

A channel's prepare labels the node, which brings the daemon's pod, whose own claim is prepared here meanwhile.
"""

import asyncio
import contextlib
import dataclasses
import re
import shutil
from collections.abc import Iterator

import devlet
from devlet.drivers.computedomain import imex
from devlet.drivers.computedomain.controller import run_controller
from devlet.drivers.computedomain.daemon import run_daemon
from devlet.drivers.computedomain.failure import first_failure
from devlet.drivers.computedomain.folder import INSIDE, PUBLIC, Folder
from devlet.drivers.computedomain.manifests import manifests
from devlet.drivers.computedomain.names import CHANNEL, DAEMON, Domain, Names, Object, absentees, nodes_of
from devlet.drivers.computedomain.presence import Presence
from devlet.drivers.computedomain.settings import Params, Settings
from devlet.model.extensions import ChecksEntry
from devlet.model.schema import Invalid

_NAME = re.compile(r"[a-z0-9][-.a-z0-9]{0,252}")
# A release that waits for the API server keeps its pod from ending.
_UNLABEL_SECONDS = 2


class ComputeDomains(devlet.Driver[Params], ChecksEntry):
    apis = ("dra",)
    fixed_resources = (CHANNEL, DAEMON)
    programs = {"controller": run_controller, "daemon": run_daemon}  # noqa: RUF012
    settings: Settings

    @classmethod
    def check_entry(cls, name: str, settings: Settings) -> None:
        """The driver's name is the API group of its CustomResourceDefinitions, so it must be valid as one."""
        if "." not in name or f".{name}".endswith((".k8s.io", ".kubernetes.io")):
            fix = "use a name with a dot in it, outside k8s.io and kubernetes.io, such as 'domain.example.com'"
            raise Invalid(("name",), f"{name!r} cannot be the API group of this driver's ComputeDomains; {fix}")

    def manifests(self) -> devlet.Manifests:
        return manifests(Names(self.name))

    @property
    def _is_imex(self) -> bool:
        return self.settings.fabric == "nvidia-imex"

    def discover(self) -> Iterator[devlet.Device]:
        """Neither has edits of its own, so admin access to one gives nothing."""
        shares = 1 if self._is_imex else self.settings.pods_per_node
        for resource in self.fixed_resources:
            yield devlet.Device(f"{resource}-0", resource, shares=shares, attributes={"fabric": self.settings.fabric})

    async def start(self) -> None:
        if self.kube is None:
            raise devlet.Rejected(
                "compute domains need the API server, which only 'devlet run' has, with --kubeconfig or a pod's token"
            )
        self._kube = self.kube
        self._presence = Presence(
            Names(self.name), self.kube, self.host.name, lambda: self._held(CHANNEL), self.changed
        )
        self._remove_unused_folders()

    async def monitor(self) -> None:
        with first_failure():
            await self._presence.run()

    def _held(self, *resources: str) -> set[Domain]:
        """From the state and never from the parameters: only a domain that has been checked is in the state."""
        own = (each for each in self.allocations if any(device.resource in resources for device in each.devices))
        return {Domain(**each.state["domain"]) for each in own if "domain" in each.state}

    async def _checked(self, allocation: devlet.Allocation[Params], resource: str) -> Object:
        assert allocation.claim is not None
        params, namespace = allocation.params, allocation.claim.namespace
        if resource == DAEMON and namespace != self._kube.namespace:
            raise devlet.Rejected("only the domain's own daemon may have this device; claim a channel instead")
        # A kubeconfig that names no namespace means this one, and all who can make pods there would be trusted.
        if resource == DAEMON and namespace == "default":
            raise devlet.Rejected(
                "daemons may not run in the namespace default; install devlet in a namespace of its own, "
                "and name that in the context of the agent's kubeconfig if it has one"
            )
        if not (_NAME.fullmatch(params.domain_name) and _NAME.fullmatch(params.domain_namespace or namespace)):
            raise devlet.Rejected("the claim names no ComputeDomain; make it from the template that the domain names")
        domain = Domain(params.domain_namespace or namespace, params.domain_name, params.domain_uid)
        if resource == CHANNEL and domain.namespace != namespace:
            raise devlet.Rejected(f"ComputeDomain {domain} is in another namespace; use one of {namespace}")
        if (found := await self._presence.find(domain)) is None:
            raise devlet.Rejected(
                f"ComputeDomain {domain} with the UID {domain.uid!r:.40} does not exist, or is being deleted"
            )
        return found

    async def prepare(self, allocation: devlet.Allocation[Params]) -> devlet.Edits:
        if len(allocation.devices) != 1:
            raise devlet.Rejected("a request takes one channel or one daemon; ask for one")
        resource = allocation.devices[0].resource
        found = await self._checked(allocation, resource)
        domain = Domain.of(found)
        if "domain" not in allocation.state:
            allocation.state["domain"] = dataclasses.asdict(domain)
        path = f"{self.host.directory}/domains/{domain.uid}"
        folder = Folder(self.host.path(path))
        folder.make()
        env = {"NAME": domain.name, "NAMESPACE": domain.namespace, "UID": domain.uid}
        if resource == CHANNEL:
            await self._presence.label()
            env |= {
                "RANK": str(self._rank_once_ready(found, folder)),
                "PEERS": f"{INSIDE}/peers",
                "NODES": f"{INSIDE}/nodes",
            }
        nodes: list[devlet.DeviceNode] = []
        if self._is_imex and (clique := await imex.clique(self._kube, self.host.name)):
            env["CLIQUE"], every = clique, found["spec"]["channel"].get("allocationMode") == "All"
            nodes = imex.channels(self.host, every) if resource == CHANNEL else [imex.management(self.host)]
        public = f"{path}/{PUBLIC}"
        if resource == CHANNEL:
            mounts = [devlet.Mount(public, INSIDE, read_only=True)]
        else:  # a mount point cannot be swapped for a link, which a workload's mount would follow on the host
            mounts = [devlet.Mount(path, INSIDE), devlet.Mount(public, f"{INSIDE}/{PUBLIC}")]
        variables = {f"COMPUTE_DOMAIN_{name}": value for name, value in env.items()}
        return devlet.Edits(env=variables, device_nodes=nodes, mounts=mounts)

    def _rank_once_ready(self, found: Object, folder: Folder) -> int:
        nodes = nodes_of(found)
        own = next((node for node in nodes if node["name"] == self.host.name), None)
        if own is None:
            reason: str | None = "its controller has not listed this node"
        else:
            wanted = found["spec"].get("numNodes", 0)
            enough = own["status"] == "Ready" and sum(node["status"] == "Ready" for node in nodes) >= wanted
            reason = folder.waiting_for() or (None if enough else f"it is waiting for {absentees(found, nodes)}")
        if own is None or reason:
            raise devlet.NotYet(f"ComputeDomain {Domain.of(found)} is not ready: {reason}")
        return int(own["index"])

    async def release(self, allocation: devlet.Allocation[Params]) -> None:
        self._remove_unused_folders()
        with contextlib.suppress(devlet.KubeError, TimeoutError):
            await asyncio.wait_for(self._presence.label(), _UNLABEL_SECONDS)

    def _remove_unused_folders(self) -> None:
        used = {domain.uid for domain in self._held(CHANNEL, DAEMON)}
        for folder in self.host.path(f"{self.host.directory}/domains").glob("*"):
            if folder.name not in used:
                shutil.rmtree(folder)
