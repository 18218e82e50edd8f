"""Runs one driver's device plugin: one endpoint for each resource, each with an up-to-date list of slots.

A slot is an ID in the list that the kubelet gets, and stands for one share of a device. An endpoint is a socket that is
registered with the kubelet. Whenever the driver's devices or their holders change, `DevicePlugin` works out the slots
again, opens endpoints for new resources, and closes those of resources that have no slots left.

A slot is never dropped from a list abruptly: it is listed as unhealthy first. `AllocatableUpdater` passes a changed
number of healthy slots on to the Node, sooner than the kubelet would.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path

from devlet.core.inventory import Inventory
from devlet.core.timing import Timing
from devlet.core.usage import DeviceUsage
from devlet.kube.access import Access
from devlet.kube.api import ApiError
from devlet.kubelet import sockets
from devlet.kubelet.server import Server
from devlet.platform.folders import FolderEvents
from devlet.platform.signal import Signal
from devlet.platform.tasks import cancel, keep_running
from devlet.plugins.deviceplugin.bridge import replacing_bridges
from devlet.plugins.deviceplugin.endpoint import KUBELET_SOCKET, Endpoint, socket_prefix
from devlet.plugins.deviceplugin.holders import HolderTracker
from devlet.plugins.deviceplugin.offers import OfferPlanner, Slot
from devlet.plugins.deviceplugin.service import AllocationService

log = logging.getLogger(__name__)


_RETRY_AFTER_FORBIDDEN_SECONDS = 600


class DevicePlugin:
    def __init__(
        self,
        *,
        name: str,
        domain: str,
        folder: Path,
        usage: DeviceUsage,
        inventory: Inventory,
        holders: HolderTracker,
        service: AllocationService,
        timing: Timing,
        on_healthy_count: Callable[[str, int], None],
    ) -> None:
        self._name = name
        self._folder = folder
        self._usage = usage
        self._inventory = inventory
        self._planned, self._planned_for = Signal(), -1
        """Notified when the endpoints have new lists, with the count of `usage.changed` that those were made for."""
        self._planner = OfferPlanner(domain, usage, inventory, holders)
        self._service = service
        self._timing = timing
        self._on_healthy_count = on_healthy_count
        self._endpoints: dict[str, tuple[Endpoint, asyncio.Task[None]]] = {}
        # By (resource, slot): since when a slot that is still listed has been gone.
        self._gone_since: dict[tuple[str, str], float] = {}
        self._started = False

    def unready(self) -> list[str]:
        """The reasons why the kubelet cannot use the plugin, if any."""
        if not self._started:
            return ["the device plugin has not started"]
        problems = ((resource, endpoint.unready()) for resource, (endpoint, _) in self._endpoints.items())
        return [f"{resource}: {problem}" for resource, problem in problems if problem]

    def registered_resources(self) -> list[str]:
        return [resource for resource, (endpoint, _) in self._endpoints.items() if not endpoint.unready()]

    def servers(self) -> list[Server]:
        return [endpoint.server for endpoint, _ in self._endpoints.values() if endpoint.server]

    async def drain(self) -> None:
        """Give the calls in flight a little time to finish, before a shutdown."""
        await asyncio.gather(*(server.drain(self._timing.drain) for server in self.servers()))

    async def caught_up(self) -> None:
        """Wait until the kubelet has been sent the lists as they are now."""
        seen = self._usage.changed.count
        await self._planned.until(lambda: self._planned_for >= seen)
        await asyncio.gather(*(endpoint.flush() for endpoint, _ in self._endpoints.values()))

    async def run(self, folders: FolderEvents) -> None:
        sockets.remove_dead(self._folder, f"{socket_prefix(self._name)}*.sock")

        def wake_endpoints(changed_file: str | None) -> None:
            for endpoint, _ in self._endpoints.values():
                if changed_file in (None, KUBELET_SOCKET, endpoint.server and endpoint.server.path.name):
                    endpoint.wake.notify()

        try:
            with folders.subscribe([self._folder], wake_endpoints):
                await self._update_endpoints()
                endpoints = {resource: endpoint for resource, (endpoint, _) in self._endpoints.items()}
                async with replacing_bridges(self._name, self._folder, endpoints):
                    await self._follow_changes()
        finally:
            # No empty list is sent, as another agent is likely to take over. Without a bridge, the kubelet marks the
            # devices of a closed stream unhealthy (markResourceUnhealthy in pkg/kubelet/cm/devicemanager/manager.go).
            await cancel([*(task for _, task in self._endpoints.values()), *self._service.tasks()])
            self._endpoints.clear()
            self._started = False

    async def _follow_changes(self) -> None:
        while True:
            usage_seen, inventory_seen = self._usage.changed.count, self._inventory.changed.count
            await self._update_endpoints()
            self._planned_for = usage_seen
            self._planned.notify()
            await self._usage.changed.wait(usage_seen, self._timing.departure if self._gone_since else None)
            # If only the holders have changed, let the call that changed them be answered first.
            await self._inventory.changed.wait(inventory_seen, self._timing.answer_first)

    async def _update_endpoints(self) -> None:
        offers, now = self._planner.plan(), time.monotonic()
        self._started = True
        self._gone_since = {key: at for key, at in self._gone_since.items() if key[1] not in offers.get(key[0], ())}
        for resource in offers.keys() - self._endpoints.keys():
            endpoint = Endpoint(self._name, resource, self._folder, self._service.routes, self._timing)
            serving = keep_running(f"serving {resource}", endpoint.run, self._timing.first_retry, self._timing.sweep)
            self._endpoints[resource] = endpoint, asyncio.create_task(serving)
        # There must be no await before this loop has ended, or a new endpoint could send an empty list.
        for resource, (endpoint, _) in self._endpoints.items():
            if (before := endpoint.slots) is not (slots := offers.get(resource, {})):
                endpoint.offer(self._with_departing_slots(endpoint, slots, now))
                if before and _count_healthy(before) != (healthy := _count_healthy(endpoint.slots)):
                    self._on_healthy_count(resource, healthy)
        for resource, (endpoint, task) in list(self._endpoints.items()):
            if not endpoint.slots and resource not in offers:
                await endpoint.flush()  # Without the empty list, the kubelet keeps the capacity for 5 minutes.
                await cancel([task])
                del self._endpoints[resource]
                log.info("%s has no devices left, and is no longer served", resource)

    def _with_departing_slots(self, endpoint: Endpoint, slots: dict[str, Slot], now: float) -> dict[str, Slot]:
        """Keep the slots that have gone, as unhealthy, for a moment and for as long as an Allocate is in flight.

        Going by their source, kubelets 1.34 to 1.36 dereference nil if a device leaves the list during its Allocate
        (pkg/kubelet/cm/devicemanager/manager.go).
        """
        departing = {}
        for id in endpoint.slots.keys() - slots.keys():
            since = self._gone_since.setdefault((endpoint.resource, id), now)
            if now - since < self._timing.departure or self._service.allocating[endpoint.resource]:
                departing[id] = endpoint.slots[id]._replace(healthy=False)
            else:
                del self._gone_since[endpoint.resource, id]
        return slots | departing if departing else slots


def _count_healthy(slots: dict[str, Slot]) -> int:
    return sum(slot.healthy for slot in slots.values())


class AllocatableUpdater:
    """Writes a resource's number of healthy slots to the Node's `status.allocatable` at once.

    The kubelet updates the Node only every 10 s. When a ResourceClaim has just taken a device, the scheduler would keep
    sending pods for it until then. The kubelet rejects each, and one Deployment can leave dozens of failed pods.
    """

    def __init__(self, access: Access) -> None:
        self._access = access
        self._pending: dict[str, str] = {}
        self._changed = Signal()

    def set(self, resource: str, healthy: int) -> None:
        self._pending[resource] = str(healthy)
        self._changed.notify()

    async def run(self) -> None:
        """A failed write is not repeated, because the kubelet soon makes the same one."""
        headers = {"Content-Type": "application/merge-patch+json"}
        while True:
            await self._changed.until(lambda: self._pending)
            client = await self._access.client()
            patch, self._pending = {"status": {"allocatable": self._pending}}, {}
            try:
                await client.request("PATCH", f"{self._access.node_path}/status", patch, headers=headers)
            except ApiError as error:
                if error.status != 403:
                    log.debug("cannot correct the node's allocatable: %s", error)
                    continue
                log.info(
                    "the node's allocatable will lag by up to 10 s; to prevent that, allow 'patch' on nodes/status"
                )
                await asyncio.sleep(_RETRY_AFTER_FORBIDDEN_SECONDS)
                self._pending.clear()
