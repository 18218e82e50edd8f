"""The `network` driver, which gives a pod extra network interfaces through DRA claims.

A device is either a network, on which the host's CNI plugins make a new interface for each claim, or one of the node's
own interfaces, which is moved into the pod. The pod's network namespace does not exist yet in `prepare`, so that hook
only checks the claim and stores what is to be run. `attach` and `detach` run the plugins for the pod's sandbox, and
`release` gives a moved interface its name and settings back. `monitor` also creates SR-IOV functions, and runs STATUS
and GC for CNI 1.1.
"""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import devlet
from devlet.drivers.network import functions, link_settings, moving, netlink, rdma, results
from devlet.drivers.network.attachment import NetworkAttachment
from devlet.drivers.network.chains import Json, chain_of, has_status_and_gc, programs_of
from devlet.drivers.network.cni import Cni, PluginError
from devlet.drivers.network.function_counts import RETRY_SECONDS, FunctionCounts
from devlet.drivers.network.garbage import collect_garbage
from devlet.drivers.network.interface_names import InterfaceNames, lock_of
from devlet.drivers.network.interfaces import MOVED, HostInterfaces, hardware_of, is_interface
from devlet.drivers.network.plans import Allocation, NetworkParams, plans_for
from devlet.drivers.network.rdma_moves import RdmaMoves
from devlet.drivers.network.settings import INLINE, NetworkSettings
from devlet.hardware.rdma import NODE_FOLDER
from devlet.model.extensions import ChecksNode
from devlet.platform.tasks import cancel, in_thread

if TYPE_CHECKING:
    from devlet.model.doctor import Result

log = logging.getLogger(__name__)

_PLANS = "plans"
_SETTLE_SECONDS = 0.1
# A plugin cannot announce a change of its status, so it is asked this often. Each call starts a process.
_STATUS_SECONDS = 60
_FAILED_STATUS_SECONDS = 10
# The first `discover` waits for STATUS, so a plugin that hangs gets no longer than this.
_STATUS_TIMEOUT_SECONDS = 5
_DISCOVERY_SECONDS = 5
_GC_SECONDS = 3600
# GC is tried again this soon if an ADD or a DEL was running.
_BUSY_GC_SECONDS = 10


class Networks(devlet.Driver[NetworkParams], ChecksNode):
    settings: NetworkSettings
    apis = ("dra",)
    watch_paths = (NODE_FOLDER,)
    _found: Sequence[devlet.Device | devlet.Skipped] = ()
    _discovered = threading.Condition()
    _statuses: Mapping[str, str | None] | None = None
    """For each network of CNI 1.1, why its plugins cannot serve an ADD. None until they have been asked."""

    @property
    def fixed_resources(self) -> Sequence[str]:  # type: ignore[override]
        return self.settings.resources

    @cached_property
    def _counts(self) -> FunctionCounts:
        return FunctionCounts(self.host, self.settings)

    def manifests(self) -> devlet.Manifests:
        # A CNI plugin can be any host program, and keeps its state wherever its config says, so it needs the host's
        # whole file system. It finds its own network namespace in the host's /proc by its process ID.
        return devlet.Manifests(mounts=[devlet.Mount("/")], privileged=True, host_network=True, host_pid=True)

    def check_node(self) -> "list[Result]":
        from devlet.drivers.network.rdma_checks import check_rdma

        return check_rdma(self.host, self._scan())

    def start(self) -> None:
        if self.settings.inline and self.settings.inline.from_claims:
            log.warning("inline.fromClaims is on: whoever can make a claim and a pod can act as root on this node")

    def discover(self) -> Sequence[devlet.Device | devlet.Skipped]:
        if self._statuses is None:
            self._statuses = self._ask_statuses()
        self._found = found = list(self._scan())
        with self._discovered:
            self._discovered.notify_all()
        return found

    def _scan(self) -> Iterator[devlet.Device | devlet.Skipped]:
        settings = self.settings
        links = {name: link for link in netlink.links() for name in link.names}
        for name, network in settings.networks.items():
            attributes: dict[str, str | int] = {"plugin": chain_of(network.config)["plugins"][0]["type"][:64]}
            if parent := network.needs:
                attributes["parent"] = parent
            fault = _parent_fault(parent, links.get(parent)) if parent else None
            hardware = hardware_of(self.host, links[parent]) if parent in links else None
            # Any number of networks can be built on one parent, but no other entry may move it into a pod meanwhile.
            device = devlet.Device(
                name,
                name,
                attributes={**attributes, **(hardware.alignment if hardware else {})},
                shares=network.shares,
                fault=fault or (self._statuses or {}).get(name),
                occupies=hardware.names if hardware else (),
                shares_hardware=True,
            )
            yield rdma.for_network(self.host, device, network.rdma, links.get(parent or ""), links.values())
        if settings.inline:
            yield devlet.Device(INLINE, INLINE, shares=settings.inline.shares)
        if settings.interfaces:
            allocations = self.allocations
            offers = HostInterfaces(self.host, settings).offers(allocations)
            yield from rdma.for_interfaces(self.host, settings, offers, allocations)
            yield from self._counts.problems()

    def _chains_with_status_and_gc(self) -> dict[str, Json]:
        chains = {name: chain_of(network.config) for name, network in self.settings.networks.items()}
        return {name: chain for name, chain in chains.items() if has_status_and_gc(chain)}

    def _ask_statuses(self) -> dict[str, str | None]:
        cni = Cni(self.host, self.settings.cni_path, min(self.settings.timeout_seconds, _STATUS_TIMEOUT_SECONDS))
        return {name: _status_fault(cni, chain) for name, chain in self._chains_with_status_and_gc().items()}

    async def monitor(self) -> None:
        chains = self._chains_with_status_and_gc().values()
        loops = [self._follow_links(), *(self._collect_garbage(chain) for chain in chains if not chain["disableGC"])]
        tasks = list(map(asyncio.create_task, [*loops, self._follow_statuses()]))
        try:
            await asyncio.gather(*tasks)
        finally:
            await cancel(tasks)

    async def _follow_statuses(self) -> None:
        while self._chains_with_status_and_gc():
            is_ready = self._statuses is not None and not any(self._statuses.values())
            await asyncio.sleep(_STATUS_SECONDS if is_ready else _FAILED_STATUS_SECONDS)
            if (statuses := await in_thread(self._ask_statuses)) != self._statuses:
                self._statuses = statuses
                self.changed()

    async def _collect_garbage(self, chain: Json) -> None:
        while True:
            is_done = await in_thread(lambda: collect_garbage(self.host, self._cni(), chain))
            await asyncio.sleep(_GC_SECONDS if is_done else _BUSY_GC_SECONDS)

    async def _follow_links(self) -> None:
        loop = asyncio.get_running_loop()
        with netlink.events(with_addresses=bool(self.settings.interfaces)) as events:
            while True:
                held = {device.id for allocation in self.allocations for device in allocation.devices}
                must_retry = await in_thread(partial(self._counts.create, held))
                # Most events are about pods' own links. `changed` retries waiting hooks, so calling it for every
                # event would retry a failing ADD in a loop, as each ADD causes events itself.
                if await asyncio.to_thread(lambda: list(self._scan())) != self._found:
                    self.changed()
                with contextlib.suppress(OSError):  # It is time to retry, or the socket's buffer has overflowed.
                    await asyncio.wait_for(loop.sock_recv(events, 1), RETRY_SECONDS if must_retry else None)
                await asyncio.sleep(_SETTLE_SECONDS)
                with contextlib.suppress(OSError):
                    while events.recv(1):
                        pass

    def _cni(self) -> Cni:
        return Cni(self.host, self.settings.cni_path, self.settings.timeout_seconds)

    def prepare(self, allocation: Allocation) -> None:
        try:
            plans = plans_for(self.name, self.settings, allocation, self.allocations)
        except ValueError as error:
            raise devlet.Rejected(str(error)) from None
        cni = self._cni()
        for id, plan in plans.items():
            for program in programs_of(plan["chain"]):
                if not cni.find(program):
                    raise devlet.Rejected(f"{id} needs a CNI plugin: {cni.missing(program)}")
        allocation.state[_PLANS] = plans
        moves = RdmaMoves(self.host, allocation)
        for device in filter(moves.would_renumber, allocation.devices):
            self._movable_link(allocation, device)  # The node may have begun to use the card.
            moves.renumber(device)
            self._publish_rdma_nodes(allocation)

    def _names(self, allocation: Allocation, sandbox: devlet.Sandbox) -> InterfaceNames:
        return InterfaceNames(self.host, f"{self.name}/{allocation.id}", sandbox)

    def _attachment(self, allocation: Allocation, sandbox: devlet.Sandbox) -> NetworkAttachment:
        return NetworkAttachment(self.host, self._cni(), self._names(allocation, sandbox), sandbox)

    def attach(self, allocation: Allocation, sandbox: devlet.Sandbox) -> None:
        params = allocation.params
        # A host interface, an address or a MAC can be in only one of the pods that share a claim.
        is_for_one_pod = params.address or params.mac or any(map(is_interface, allocation.devices))
        if is_for_one_pod and (pod := results.other_pod(allocation, sandbox)):
            raise devlet.NotYet(f"pod {pod} has the claim's interface or address; give each pod a claim of its own")
        attachment = self._attachment(allocation, sandbox)
        with lock_of(sandbox):
            for device in allocation.devices:
                if attachment.is_intact(device.id):
                    continue
                attachment.remove(device.id)
                plan = allocation.state[_PLANS][device.id]
                link = self._movable_link(allocation, device) if is_interface(device) else None
                if link and RdmaMoves(self.host, allocation).move_in(device, sandbox):
                    link = self._movable_link(allocation, device)
                name = attachment.reserve(params.interface)
                if link:
                    link_settings.record(allocation, device, link)
                    allocation.state[MOVED] = {**allocation.state.get(MOVED, {}), device.id: name}
                    moving.remove_clashing_altnames(allocation, device, link, self._names(allocation, sandbox).needed())
                    functions.configure(self.host, allocation, device, link, plan.get("function", {}))
                    plan = _for_link(plan, link)
                attachment.add(device.id, name, plan)
        self._publish_rdma_nodes(allocation)
        results.report_status(allocation, sandbox, sandbox.state)

    def _publish_rdma_nodes(self, allocation: Allocation) -> None:
        """A container gets the nodes of the last discovery, and the kernel may renumber an RDMA device as it moves."""
        own = {device.id for device in filter(rdma.has_rdma, allocation.devices)}

        def are_published() -> bool:
            devices = (each for each in self._found if isinstance(each, devlet.Device) and each.id in own)
            return all(rdma.is_current(self.host, each) for each in devices)

        if not are_published():
            self.changed()
            with self._discovered:
                if not self._discovered.wait_for(are_published, _DISCOVERY_SECONDS):
                    raise devlet.NotYet("the RDMA device's nodes have changed, and are not discovered yet")

    def _movable_link(self, allocation: Allocation, device: devlet.Device) -> netlink.Link:
        """Find the interface again. The node may have renamed it, or begun to use it, since it was offered."""
        if device.id in allocation.state.get(MOVED, ()):
            # It may have an earlier sandbox's name for it, and host-device would bring it back under that name.
            self._take_back(allocation, device)
        node = HostInterfaces(self.host, self.settings)
        if (link := node.find(device)) is None:
            raise devlet.NotYet(f"the interface {device.data['name']} is not on the node")
        if use := node.use_of(link):
            raise devlet.NotYet(f"the interface {link.name} stays on the node: {use}")
        return link

    def detach(self, allocation: Allocation, sandbox: devlet.Sandbox) -> None:
        with lock_of(sandbox):
            self._attachment(allocation, sandbox).remove_all()
            RdmaMoves(self.host, allocation).move_out(sandbox)
        results.report_status(allocation, sandbox, {})

    def release(self, allocation: Allocation) -> None:
        RdmaMoves(self.host, allocation).take_back()
        moved = allocation.state.get(MOVED, {})
        for device in allocation.devices:
            if device.id in moved:
                self._take_back(allocation, device)
                self.changed()

    def _take_back(self, allocation: Allocation, device: devlet.Device) -> None:
        """Restore a moved interface. If a setting cannot be restored, let the pod end but quarantine the device."""
        if problems := moving.take_back(self.host, self.settings, allocation, device):
            self.quarantine(device.id, f"it is not as it was before a pod had it: {'; '.join(problems)}")


def _for_link(plan: Json, link: netlink.Link) -> Json:
    """The plan with the present name of the interface that the plugin host-device is to move."""
    [plugin] = plan["chain"]["plugins"]
    return {**plan, "chain": {**plan["chain"], "plugins": [{**plugin, "device": link.name}]}}


def _status_fault(cni: Cni, chain: Json) -> str | None:
    """A plugin that is not installed is left to `prepare`, which reports that for every version of CNI."""
    try:
        for index, plugin in enumerate(chain["plugins"]):
            if cni.find(plugin["type"]):
                cni.status(chain, index)
    except PluginError as error:
        return str(error)
    return None


def _parent_fault(name: str, link: netlink.Link | None) -> str | None:
    if link and link.up and link.carrier:
        return None
    return f"its parent interface {name} {'is missing' if not link else 'has no carrier' if link.up else 'is down'}"
