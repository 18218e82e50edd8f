"""The part of the compute-domain driver that runs in the agent, on every node.

It offers two devices. A job's pod claims the `channel`. Preparing that labels the node for the pod's ComputeDomain, and
answers NotYet until the domain is ready. The label makes the domain's DaemonSet start a pod here, which claims the
`daemon` device. The two pods share a folder on the node, through which the daemon publishes the list of peers.

A claim's parameters name its domain, and a pod's author can forge them. A channel is therefore given only for a domain
in the claim's own namespace, and the daemon device only to a claim in devlet's namespace.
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
from devlet.drivers.computedomain.folder import CONTAINER_PATH, PUBLIC, DomainFolder
from devlet.drivers.computedomain.loops import first_failure
from devlet.drivers.computedomain.manifests import manifests
from devlet.drivers.computedomain.names import CHANNEL, DAEMON, Domain, Names, Object, missing_nodes, nodes_of
from devlet.drivers.computedomain.node_labeler import NodeLabeler
from devlet.drivers.computedomain.settings import Params, Settings
from devlet.model.extensions import ChecksEntry
from devlet.model.schema import Invalid

_NAME = re.compile(r"[a-z0-9][-.a-z0-9]{0,252}")
# A pod cannot end until its release returns, so the release waits only this long for the API server.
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
        """Everything that a container gets comes from `prepare`, so admin access to these devices gives nothing."""
        shares = 1 if self._is_imex else self.settings.pods_per_node
        for resource in self.fixed_resources:
            yield devlet.Device(f"{resource}-0", resource, shares=shares, attributes={"fabric": self.settings.fabric})

    async def start(self) -> None:
        # The agent cannot serve DRA without the API server, so this is a dry run, such as `devlet devices`. That knows
        # no allocations, and would take the folders of running domains for unused.
        if self.kube is None:
            return
        self._kube = self.kube
        self._labeler = NodeLabeler(
            Names(self.name), self.kube, self.host.name, lambda: self._domains_in_use(CHANNEL), self.changed
        )
        self._remove_unused_folders()

    async def monitor(self) -> None:
        with first_failure():
            await self._labeler.run()

    def _domains_in_use(self, *resources: str) -> set[Domain]:
        """The domains of this node's claims. They come from `state`, which has only domains that passed the checks."""
        own = (each for each in self.allocations if any(device.resource in resources for device in each.devices))
        return {Domain(**each.state["domain"]) for each in own if "domain" in each.state}

    async def _authorized_domain(self, allocation: devlet.Allocation[Params], resource: str) -> Object:
        """The ComputeDomain that the claim names. Raises `Rejected` unless the claim may use it."""
        assert allocation.claim is not None
        params, namespace = allocation.params, allocation.claim.namespace
        if resource == DAEMON and namespace != self._kube.namespace:
            raise devlet.Rejected("only the domain's own daemon may have this device; claim a channel instead")
        # A kubeconfig with no namespace means `default`. Everyone who can create a pod there could pose as a daemon.
        if resource == DAEMON and namespace == "default":
            raise devlet.Rejected(
                "daemons may not run in the namespace default; install devlet in a namespace of its own, "
                "and name that in the context of the agent's kubeconfig if it has one"
            )
        if not (_NAME.fullmatch(params.domain_name) and _NAME.fullmatch(params.domain_namespace or namespace)):
            raise devlet.Rejected("the claim names no ComputeDomain; make it from the template that the domain names")
        domain = Domain(params.domain_namespace or namespace, params.domain_name, params.domain_uid)
        if resource == CHANNEL and domain.namespace != namespace:
            raise devlet.Rejected(f"ComputeDomain {domain} is in another namespace; use one in {namespace}")
        if (found := await self._labeler.find(domain)) is None:
            raise devlet.Rejected(
                f"ComputeDomain {domain} with the UID {domain.uid!r:.40} does not exist, or is being deleted"
            )
        return found

    async def prepare(self, allocation: devlet.Allocation[Params]) -> devlet.Edits:
        if len(allocation.devices) != 1:
            raise devlet.Rejected("a request takes one channel or one daemon; ask for one")
        resource = allocation.devices[0].resource
        found = await self._authorized_domain(allocation, resource)
        domain = Domain.of(found)
        if "domain" not in allocation.state:
            await allocation.update_state({"domain": dataclasses.asdict(domain)})
        path = f"{self.host.directory}/domains/{domain.uid}"
        folder = DomainFolder(self.host.path(path))
        folder.make()
        env = {"NAME": domain.name, "NAMESPACE": domain.namespace, "UID": domain.uid}
        if resource == CHANNEL:
            await self._labeler.label()
            env |= {
                "RANK": str(self._rank_once_ready(found, folder)),
                "PEERS": f"{CONTAINER_PATH}/peers",
                "NODES": f"{CONTAINER_PATH}/nodes",
            }
        nodes: list[devlet.DeviceNode] = []
        if self._is_imex and (clique := await imex.clique(self._kube, self.host.name)):
            env["CLIQUE"], all_channels = clique, found["spec"]["channel"].get("allocationMode") == "All"
            nodes = imex.channels(self.host, all_channels) if resource == CHANNEL else [imex.management(self.host)]
        public = f"{path}/{PUBLIC}"
        if resource == CHANNEL:
            mounts = [devlet.Mount(public, CONTAINER_PATH, read_only=True)]
        else:
            # The public folder is a mount point of its own, so that the daemon cannot replace it with a symbolic link.
            # The runtime would follow such a link on the host when it mounts the folder into a job's pod.
            mounts = [devlet.Mount(path, CONTAINER_PATH), devlet.Mount(public, f"{CONTAINER_PATH}/{PUBLIC}")]
        variables = {f"COMPUTE_DOMAIN_{name}": value for name, value in env.items()}
        return devlet.Edits(env=variables, device_nodes=nodes, mounts=mounts)

    def _rank_once_ready(self, found: Object, folder: DomainFolder) -> int:
        """This node's index in the domain. Raises `NotYet` until the daemon here and enough nodes are ready."""
        nodes = nodes_of(found)
        own = next((node for node in nodes if node["name"] == self.host.name), None)
        if own is None:
            reason: str | None = "its controller has not listed this node"
        else:
            wanted = found["spec"].get("numNodes", 0)
            enough = own["status"] == "Ready" and sum(node["status"] == "Ready" for node in nodes) >= wanted
            reason = folder.waiting_for() or (None if enough else f"it is waiting for {missing_nodes(found, nodes)}")
        if own is None or reason:
            raise devlet.NotYet(f"ComputeDomain {Domain.of(found)} is not ready: {reason}")
        return int(own["index"])

    async def release(self, allocation: devlet.Allocation[Params]) -> None:
        self._remove_unused_folders()
        with contextlib.suppress(devlet.KubeError, TimeoutError):  # the labeler keeps trying in the background
            await asyncio.wait_for(self._labeler.label(), _UNLABEL_SECONDS)

    def _remove_unused_folders(self) -> None:
        used = {domain.uid for domain in self._domains_in_use(CHANNEL, DAEMON)}
        for folder in self.host.path(f"{self.host.directory}/domains").glob("*"):
            if folder.name not in used:
                shutil.rmtree(folder)
