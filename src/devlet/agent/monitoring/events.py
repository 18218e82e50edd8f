"""Events for a device that fails, recovers or cannot be released, and a pod that started before its attach."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.core.usage import DeviceUsage
from devlet.kube.access import Access
from devlet.kube.api import ApiError, Object, segment
from devlet.model.allocation import Claim
from devlet.model.names import printable

if TYPE_CHECKING:
    from devlet.runtime.nri import PodSandbox

log = logging.getLogger(__name__)

# For each driver: this many at once, then one for each interval. A flapping device cannot flood etcd.
BURST = 10
INTERVAL_SECONDS = 30
_MESSAGE_LIMIT = 1000
_QUEUE_LIMIT = 100
_RETRY_SECONDS = 10
_ASK_AGAIN_SECONDS = 600


@dataclass(frozen=True)
class Notice:
    reason: str
    message: str
    about: Object | None = None
    """An object in a namespace. Else the event is on the node."""


def _reference(api_version: str, kind: str, to: "Claim | PodSandbox") -> Object:
    return {"apiVersion": api_version, "kind": kind, "namespace": to.namespace, "name": to.name, "uid": to.uid}


def troubles(usage: DeviceUsage, ledger: Ledger, faults: Mapping[str, str]) -> dict[str, Notice]:
    missing = {device.id: device.fault for device in usage.missing()}
    found = {id: Notice("DeviceFailed", f"is unusable: {why}") for id, why in {**faults, **missing}.items()}
    for id in usage.out_of_service_ids():
        failing = next((holder for holder in ledger.holders(id) if holder.release_error), None)
        message = f"is out of service: {usage.out_of_service(id)}"
        about = (
            _reference("resource.k8s.io/v1", "ResourceClaim", failing.dra.claim)
            if failing and failing.dra.claim
            else None
        )
        found[id] = Notice("ReleaseFailed" if failing else "DeviceQuarantined", message, about)
    return found


def news(
    told: Mapping[str, str], now: Mapping[str, Notice], present: Mapping[str, object]
) -> Iterator[tuple[str, Notice]]:
    """Only the latest state counts, so changes that come while the limit holds collapse into one event or none."""
    for id, notice in now.items():
        if told.get(id) != notice.reason:
            yield id, notice
    for id in told:
        if id not in now and id in present:
            yield id, Notice("DeviceRecovered", "is back in service")


class Events:
    def __init__(self, driver: str, access: Access, usage: DeviceUsage, ledger: Ledger, inventory: Inventory) -> None:
        self._driver = driver
        self._access = access
        self._usage = usage
        self._ledger = ledger
        self._inventory = inventory
        self._told: dict[str, str] = {}
        self._full_at = 0.0
        self._queued: deque[tuple[str, Notice]] = deque(maxlen=_QUEUE_LIMIT)

    def started_unattached(self, pod: "PodSandbox", record: Record) -> None:
        message = f"is attached late: a container of this pod started before claim {record.dra.claim} was attached"
        log.warning("pod %s/%s has a container that started before its attach", pod.namespace, pod.name)
        item = ",".join(record.shares), Notice("AttachedLate", message, _reference("v1", "Pod", pod))
        if item not in self._queued:
            self._queued.append(item)
            self._usage.changed.notify()

    def _event(self, id: str, notice: Notice) -> Object:
        node = self._access.node_name
        # kubectl finds a node's events by its name in the place of its UID, as the kubelet writes them.
        about = notice.about or {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node}
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        return {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": "devlet-", "namespace": about.get("namespace", "default")},
            "involvedObject": about,
            "type": "Normal" if notice.reason == "DeviceRecovered" else "Warning",
            "reason": notice.reason,
            "message": printable(f"device {id} of {self._driver} on {node} {notice.message}")[:_MESSAGE_LIMIT],
            "source": {"component": "devlet", "host": node},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }

    async def _send(self, id: str, notice: Notice) -> bool:
        self._full_at = max(self._full_at, time.monotonic()) + INTERVAL_SECONDS
        event = self._event(id, notice)
        path = f"/api/v1/namespaces/{segment(event['metadata']['namespace'])}/events"
        try:
            await (await self._access.client()).request("POST", path, event)
        except ApiError as error:
            if error.transient:
                await asyncio.sleep(max(_RETRY_SECONDS, error.retry_after))
                return False
            if notice.about:  # its namespace may be gone, or being deleted
                return await self._send(id, Notice(notice.reason, notice.message))
            log.warning("events are not reported; allow 'create' on events: %s", error)
            await asyncio.sleep(_ASK_AGAIN_SECONDS)
            return False
        return True

    async def run(self) -> None:
        inventory, looked_at, faults = self._inventory, None, {}
        while True:
            await asyncio.sleep(self._full_at - (BURST - 1) * INTERVAL_SECONDS - time.monotonic())
            seen, devices = self._usage.changed.count, inventory.snapshot.devices
            if devices is not looked_at:
                looked_at, faults = devices, {id: device.fault for id, device in devices.items() if device.fault}
            now = troubles(self._usage, self._ledger, faults)
            self._told = {id: reason for id, reason in self._told.items() if id in now or id in devices}
            if item := next(news(self._told, now, devices), None):
                id, notice = item
                if await self._send(id, notice):
                    self._told[id] = notice.reason
                    if notice.reason == "DeviceRecovered":
                        del self._told[id]
            elif self._queued:
                if not await self._send(*(item := self._queued.popleft())):
                    self._queued.appendleft(item)
            else:
                await self._usage.changed.wait(seen)
