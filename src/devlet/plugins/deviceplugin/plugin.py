"""Keeps one endpoint for each resource, in step with the inventory and the ledger."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from devlet.core.inventory import Inventory
from devlet.core.record import Record
from devlet.core.timing import Timing
from devlet.core.usage import DeviceUsage
from devlet.kube.access import Access
from devlet.kube.api import ApiError
from devlet.kubelet import sockets
from devlet.kubelet.server import Server
from devlet.model.device import Device, slot_ids
from devlet.platform.folders import FolderEvents
from devlet.platform.signal import Signal
from devlet.platform.tasks import cancel, keep_running
from devlet.plugins.deviceplugin.endpoint import KUBELET_SOCKET, Endpoint, socket_prefix
from devlet.plugins.deviceplugin.holders import HolderTracker
from devlet.plugins.deviceplugin.offers import Slot, offer
from devlet.plugins.deviceplugin.service import AllocationService

log = logging.getLogger(__name__)


class _Plan(NamedTuple):
    inputs: object
    withheld: dict[str, int]
    slots: dict[str, dict[str, Slot]]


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
        self._domain = domain
        self._folder = folder
        self._usage = usage
        self._inventory = inventory
        self._holders = holders
        self._service = service
        self._timing = timing
        self._on_healthy_count = on_healthy_count
        self._endpoints: dict[str, tuple[Endpoint, asyncio.Task[None]]] = {}
        self._departed: dict[tuple[str, str], float] = {}
        self._planned: _Plan | None = None

    def unready(self) -> list[str]:
        if self._planned is None:
            return ["the device plugin has not started"]
        problems = ((resource, endpoint.unready()) for resource, (endpoint, _) in self._endpoints.items())
        return [f"{resource}: {problem}" for resource, problem in problems if problem]

    def servers(self) -> list[Server]:
        return [endpoint.server for endpoint, _ in self._endpoints.values() if endpoint.server]

    async def drain(self) -> None:
        await asyncio.gather(*(server.drain(self._timing.drain) for server in self.servers()))

    async def caught_up(self) -> None:
        """Wait until the kubelet has been sent the lists as they are now."""
        await asyncio.gather(*(endpoint.flush() for endpoint, _ in self._endpoints.values()))

    def _plan(self) -> dict[str, dict[str, Slot]]:
        """The slots of each resource. With many devices this is costly, so it is redone only if its inputs differ."""
        usage = self._usage
        withheld, unusable, missing = usage.withheld(), usage.out_of_service_ids(), usage.missing()
        records = self._holders.records()
        outdated = self._outdated(records)
        withheld = dict(Counter(outdated.values()) + Counter(withheld))
        held = {
            (record.device_plugin.resource, slot)
            for record in records
            for slot, id in record.slots.items()
            if id in withheld
        }
        lingering = {
            (r.device_plugin.resource, slot) for r in self._holders.lingering if not r.releasing for slot in r.slots
        }
        inputs = (self._inventory.changed.count, unusable, missing, held, lingering, outdated)
        # If only claims have come or gone, the other devices' slots stay as they are.
        earlier = self._planned if self._planned and self._planned.inputs == inputs else None
        if earlier and earlier.withheld == withheld:
            return earlier.slots
        plan: dict[str, dict[str, Slot]]
        if earlier:
            changed = {id for id, _ in earlier.withheld.items() ^ withheld.items()}
            plan, devices = dict(earlier.slots), list(filter(None, map(usage.device, changed)))
        else:
            fixed = self._inventory.snapshot.fixed_resources
            plan, devices = {f"{self._domain}/{resource}": {} for resource in fixed}, usage.devices()
        by_resource: dict[str, list[Device]] = defaultdict(list)
        for device in devices:
            by_resource[f"{self._domain}/{device.resource}"].append(device)
        for resource, own in by_resource.items():
            offered = offer(own, {slot for name, slot in held if name == resource}, withheld, unusable)
            plan[resource] = plan.get(resource, {}) | offered
        for (resource, slot), id in outdated.items():
            plan.setdefault(resource, {}).setdefault(slot, Slot(id, False, None))
        for resource, slot in lingering:
            if slot in plan.get(resource, ()):
                plan[resource][slot] = plan[resource][slot]._replace(healthy=False)
        self._planned = _Plan(inputs, withheld, plan)
        return plan

    def _outdated(self, records: Sequence[Record]) -> dict[tuple[str, str], str]:
        """Held slots that their device no longer has, as its shares or resource have changed. They still take a
        share, and stay listed so that their containers can start again."""
        outdated = {}
        for record in records:
            for old in record.devices:
                new = self._usage.device(old.id) or old
                changed = (old.resource, old.shares, old.slot_ids) != (new.resource, new.shares, new.slot_ids)
                if changed or record.device_plugin.answered is None:  # an adopted pod may have another plugin's IDs
                    kept = (
                        set(slot_ids(new))
                        if f"{self._domain}/{new.resource}" == record.device_plugin.resource
                        else set()
                    )
                    gone = (slot for slot, id in record.slots.items() if id == old.id and slot not in kept)
                    outdated.update({(record.device_plugin.resource, slot): old.id for slot in gone})
        return outdated

    def _with_departed(self, endpoint: Endpoint, slots: dict[str, Slot], now: float) -> dict[str, Slot]:
        """Slots that have gone stay a while, unhealthy, and for as long as an Allocate might be about them."""
        leaving = {}
        for id in endpoint.slots.keys() - slots.keys():
            since = self._departed.setdefault((endpoint.resource, id), now)
            if now - since < self._timing.departure or self._service.allocating[endpoint.resource]:
                leaving[id] = endpoint.slots[id]._replace(healthy=False)
            else:
                del self._departed[endpoint.resource, id]
        return {**slots, **leaving} if leaving else slots

    async def _sync(self) -> None:
        plan, now = self._plan(), time.monotonic()
        self._departed = {key: at for key, at in self._departed.items() if key[1] not in plan.get(key[0], ())}
        for resource in plan.keys() - self._endpoints.keys():
            endpoint = Endpoint(self._name, resource, self._folder, self._service.routes, self._timing)
            serving = keep_running(f"serving {resource}", endpoint.run, self._timing.first_retry, self._timing.sweep)
            self._endpoints[resource] = endpoint, asyncio.create_task(serving)
        for resource, (endpoint, _) in self._endpoints.items():
            if endpoint.slots is not (slots := plan.get(resource, {})):
                before = endpoint.slots
                endpoint.offer(self._with_departed(endpoint, slots, now))
                if before and _healthy(before) != (healthy := _healthy(endpoint.slots)):
                    self._on_healthy_count(resource, healthy)
        for resource, (endpoint, task) in list(self._endpoints.items()):
            if not endpoint.slots and resource not in plan:
                await endpoint.flush()
                await cancel([task])
                del self._endpoints[resource]
                log.info("%s has no devices left, and is no longer served", resource)

    async def run(self, folders: FolderEvents) -> None:
        sockets.remove_dead(self._folder, f"{socket_prefix(self._name)}*.sock")

        def wake_endpoints(name: str | None) -> None:
            for endpoint, _ in self._endpoints.values():
                if name in (None, KUBELET_SOCKET) or (endpoint.server and name == endpoint.server.path.name):
                    endpoint.wake.notify()

        try:
            with folders.subscribe([self._folder], wake_endpoints):
                while True:
                    seen, found = self._usage.changed.count, self._inventory.changed.count
                    await self._sync()
                    await self._usage.changed.wait(seen, self._timing.departure if self._departed else None)
                    await self._inventory.changed.wait(found, self._timing.answer_first)
        finally:
            # No empty list here: a successor is likely to take over, and the closed stream says enough.
            await cancel([*(task for _, task in self._endpoints.values()), *self._service.tasks()])
            self._endpoints.clear()
            self._planned = None


def _healthy(slots: dict[str, Slot]) -> int:
    return sum(slot.healthy for slot in slots.values())


# MERGED: Correcting the Node's allocatable count at once.
# MERGED:
# MERGED: The kubelet takes up to 10 s to report that a slot has gone to DRA. Meanwhile the scheduler keeps sending pods that
# MERGED: the kubelet must reject, and a Deployment can burn dozens.

log = logging.getLogger(__name__)

_ASK_AGAIN_SECONDS = 600


class AllocatableUpdater:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._pending: dict[str, str] = {}
        self._changed = Signal()

    def set(self, resource: str, healthy: int) -> None:
        self._pending[resource] = str(healthy)
        self._changed.notify()

    async def run(self) -> None:
        """A failed write is not repeated: by then the kubelet has made it."""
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
                await asyncio.sleep(_ASK_AGAIN_SECONDS)
                self._pending.clear()
