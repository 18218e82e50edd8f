"""Events for a device that fails, recovers or cannot be released."""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from devlet.core.lifecycle import Lifecycle
from devlet.kube.access import Access, ApiError, Object, segment
from devlet.model.allocation import Claim
from devlet.model.names import printable

log = logging.getLogger(__name__)

# For each driver: this many at once, then one for each interval. A flapping device cannot flood etcd.
BURST = 10
INTERVAL_SECONDS = 30
_MESSAGE_LIMIT = 1000
_RETRY_SECONDS = 10
_ASK_AGAIN_SECONDS = 600


@dataclass(frozen=True)
class Notice:
    reason: str
    message: str
    claim: Claim | None = None


def troubles(lifecycle: Lifecycle, faults: Mapping[str, str]) -> dict[str, Notice]:
    holdings = lifecycle.holdings
    missing = {device.id: device.fault for device in holdings.missing()}
    found = {id: Notice("DeviceFailed", f"is unusable: {why}") for id, why in {**faults, **missing}.items()}
    for id in holdings.unserviceable():
        failing = next((holder for holder in lifecycle.ledger.holders(id) if holder.release_error), None)
        message = f"is out of service: {holdings.out_of_service(id)}"
        found[id] = Notice("ReleaseFailed", message, failing.claim) if failing else Notice("DeviceQuarantined", message)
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
    def __init__(self, driver: str, access: Access, lifecycle: Lifecycle) -> None:
        self._driver = driver
        self._access = access
        self._lifecycle = lifecycle
        self._told: dict[str, str] = {}
        self._full_at = 0.0

    def _event(self, id: str, notice: Notice) -> Object:
        node, claim = self._access.node_name, notice.claim
        # kubectl finds a node's events by its name in the place of its UID, as the kubelet writes them.
        about: Object = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node}
        if claim:
            about = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "namespace": claim.namespace}
            about |= {"name": claim.name, "uid": claim.uid}
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        return {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": "devlet-", "namespace": claim.namespace if claim else "default"},
            "involvedObject": about,
            "type": "Normal" if notice.reason == "DeviceRecovered" else "Warning",
            "reason": notice.reason,
            "message": printable(f"device {id} of {self._driver} on {node} {notice.message}")[:_MESSAGE_LIMIT],
            "source": {"component": "devlet", "host": node},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }

    async def _send(self, id: str, notice: Notice) -> None:
        self._full_at = max(self._full_at, time.monotonic()) + INTERVAL_SECONDS
        event = self._event(id, notice)
        path = f"/api/v1/namespaces/{segment(event['metadata']['namespace'])}/events"
        try:
            await (await self._access.client()).request("POST", path, event)
        except ApiError as error:
            if error.transient:
                await asyncio.sleep(max(_RETRY_SECONDS, error.retry_after))
                return
            if notice.claim:  # its namespace may be gone, or being deleted
                await self._send(id, Notice(notice.reason, notice.message))
                return
            log.warning("events are not reported; allow 'create' on events: %s", error)
            await asyncio.sleep(_ASK_AGAIN_SECONDS)
            return
        self._told[id] = notice.reason
        if notice.reason == "DeviceRecovered":
            del self._told[id]

    async def run(self) -> None:
        inventory, looked_at, faults = self._lifecycle.inventory, None, {}
        while True:
            await asyncio.sleep(self._full_at - (BURST - 1) * INTERVAL_SECONDS - time.monotonic())
            seen, devices = self._lifecycle.changed.count, inventory.snapshot.devices
            if devices is not looked_at:
                looked_at, faults = devices, {id: device.fault for id, device in devices.items() if device.fault}
            now = troubles(self._lifecycle, faults)
            self._told = {id: reason for id, reason in self._told.items() if id in now or id in devices}
            if item := next(news(self._told, now, devices), None):
                await self._send(*item)
            else:
                await self._lifecycle.changed.wait(seen)
