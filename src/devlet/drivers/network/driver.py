"""The `network` driver, which gives a pod extra network interfaces through DRA claims.

A device is either a network, on which the host's CNI plugins make a new interface for each claim, or one of the node's
own interfaces, which is moved into the pod. The pod's network namespace does not exist yet in `prepare`, so that hook
only checks the claim and stores what is to be run. `attach` and `detach` run the plugins for the pod's sandbox, and
`release` gives a moved interface its name and settings back.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Sequence

import devlet
from devlet.drivers.network import link_settings, moving, netlink, results
from devlet.drivers.network.attachment import NetworkAttachment
from devlet.drivers.network.chains import Json, chain_of, programs_of
from devlet.drivers.network.cni import Cni
from devlet.drivers.network.interface_names import InterfaceNames, lock_of
from devlet.drivers.network.interfaces import MOVED, HostInterfaces, hardware_of, is_interface
from devlet.drivers.network.plans import Allocation, NetworkParams, plans_for
from devlet.drivers.network.settings import INLINE, NetworkSettings

log = logging.getLogger(__name__)

_PLANS = "plans"
_SETTLE_SECONDS = 0.1


class Networks(devlet.Driver[NetworkParams]):
    settings: NetworkSettings
    apis = ("dra",)
    _found: Sequence[devlet.Device | devlet.Skipped] = ()

    @property
    def fixed_resources(self) -> Sequence[str]:  # type: ignore[override]
        return self.settings.resources

    def manifests(self) -> devlet.Manifests:
        # A CNI plugin can be any host program, and keeps its state wherever its config says, so it needs the host's
        # whole file system. It finds its own network namespace in the host's /proc by its process ID.
        return devlet.Manifests(mounts=[devlet.Mount("/")], privileged=True, host_network=True, host_pid=True)

    def start(self) -> None:
        if self.settings.inline and self.settings.inline.from_claims:
            log.warning("inline.fromClaims is on: whoever can make a claim and a pod can act as root on this node")

    def discover(self) -> Sequence[devlet.Device | devlet.Skipped]:
        self._found = found = list(self._scan())
        return found

    def _scan(self) -> Iterator[devlet.Device | devlet.Skipped]:
        settings = self.settings
        links = {name: link for link in netlink.links() for name in link.names}
        for name, network in settings.networks.items():
            attributes = {"plugin": chain_of(network.config)["plugins"][0]["type"][:64]}
            if parent := network.needs:
                attributes["parent"] = parent
            fault = _parent_fault(parent, links.get(parent)) if parent else None
            # Any number of networks can be built on one parent, but no other entry may move it into a pod meanwhile.
            yield devlet.Device(
                name,
                name,
                attributes=attributes,
                shares=network.shares,
                fault=fault,
                occupies=hardware_of(self.host, links[parent]).names if parent in links else (),
                shares_hardware=True,
            )
        if settings.inline:
            yield devlet.Device(INLINE, INLINE, shares=settings.inline.shares)
        if settings.interfaces:
            yield from HostInterfaces(self.host, settings).offers(self.allocations)

    async def monitor(self) -> None:
        loop = asyncio.get_running_loop()
        with netlink.events(with_addresses=bool(self.settings.interfaces)) as events:
            while True:
                # Most events are about pods' own links. `changed` retries waiting hooks, so calling it for every
                # event would retry a failing ADD in a loop, as each ADD causes events itself.
                if await asyncio.to_thread(lambda: list(self._scan())) != self._found:
                    self.changed()
                with contextlib.suppress(OSError):  # The socket's buffer has overflowed, so there were events.
                    await loop.sock_recv(events, 1)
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

    def _names(self, allocation: Allocation, sandbox: devlet.Sandbox) -> InterfaceNames:
        return InterfaceNames(self.host, f"{self.name}/{allocation.id}", sandbox)

    def _attachment(self, allocation: Allocation, sandbox: devlet.Sandbox) -> NetworkAttachment:
        return NetworkAttachment(self._cni(), self._names(allocation, sandbox), sandbox)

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
                name = attachment.reserve(params.interface)
                if link:
                    link_settings.record(allocation, device, link)
                    allocation.state[MOVED] = {**allocation.state.get(MOVED, {}), device.id: name}
                    moving.remove_clashing_altnames(allocation, device, link, self._names(allocation, sandbox).needed())
                    plan = _for_link(plan, link)
                attachment.add(device.id, name, plan)
        results.report_status(allocation, sandbox, sandbox.state)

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
        results.report_status(allocation, sandbox, {})

    def release(self, allocation: Allocation) -> None:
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


def _parent_fault(name: str, link: netlink.Link | None) -> str | None:
    if link and link.up and link.carrier:
        return None
    return f"its parent interface {name} {'is missing' if not link else 'has no carrier' if link.up else 'is down'}"
