"""Creates Kubernetes Events about one driver's devices.

An event is sent when a device fails, is quarantined, withheld or cordoned, cannot be released or recovers, and when a
pod's container started before the driver's `attach` hook had run, has stale device nodes, or is restarted or evicted.
The reasons, such as DeviceFailed, are public.

Events are rate-limited, so that a flapping device cannot flood etcd. The reporter compares each device's present state
with the last one that it reported. Changes during a wait therefore collapse into one event, or none.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import msgspec

from devlet.agent.node_events import event_about
from devlet.core.cordons import Cordon
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.core.usage import DeviceUsage
from devlet.core.withholding import FAILED_PREPARE, SLOW_RELEASE
from devlet.kube.access import Access
from devlet.kube.api import ApiError, Object, segment
from devlet.model.allocation import Claim

if TYPE_CHECKING:
    from devlet.runtime.nri import PodSandbox

log = logging.getLogger(__name__)

# A driver may send this many events at once, and then one in each interval.
BURST = 10
INTERVAL_SECONDS = 30
# On an event about a device, the UIDs of the first pods that hold it. The API server does not know which pod a limit's
# device has gone to, so `devlet doctor` reads this.
HOLDERS_ANNOTATION = "devlet/holder-uids"
_HOLDERS_LIMIT = 100
_QUEUE_LIMIT = 100
_RETRY_SECONDS = 10
_REFUSED_RETRY_SECONDS = 600


class Notice(msgspec.Struct, frozen=True):
    """What an event says. The message continues a sentence that starts with the device's name."""

    reason: str
    message: str
    about: Object | None = None
    """A reference to the pod or claim that the event is about. None for the node."""


_RECOVERED = Notice("DeviceRecovered", "is back in service")
_CORDONED, _UNCORDONED = "DeviceCordoned", "DeviceUncordoned"
_NORMAL_REASONS = {_RECOVERED.reason, _CORDONED, _UNCORDONED}
_REASON_BY_CAUSE = {SLOW_RELEASE: "ReleaseSlow", FAILED_PREPARE: "PrepareFailed"}
# Stands in for a device's id in the one event about all of a driver's devices. No device has an empty id.
_EVERY_DEVICE = ""


def _reference(api_version: str, kind: str, to: "Claim | PodSandbox") -> Object:
    return {"apiVersion": api_version, "kind": kind, "namespace": to.namespace, "name": to.name, "uid": to.uid}


def pod_reference(pod: str, uid: str) -> Object:
    """`pod` is NAMESPACE/NAME."""
    namespace, _, name = pod.partition("/")
    return {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid}


def _device_problems(usage: DeviceUsage, ledger: Ledger, faults: Mapping[str, str]) -> dict[str, Notice]:
    """A notice for each device that cannot be used at present, by device ID."""
    missing = {device.id: device.fault for device in usage.missing()}
    found = {id: Notice("DeviceFailed", f"is unusable: {why}") for id, why in {**faults, **missing}.items()}
    if problem := usage.withholding.disk_problem:
        found[_EVERY_DEVICE] = Notice("LedgerUnwritable", f"is withheld: {problem}")
    for id, why in usage.withholding.devices().items():
        if reason := _REASON_BY_CAUSE.get(why.cause):
            found.setdefault(id, Notice(reason, f"is withheld: {why.reason}"))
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


def _unreported(
    reported: Mapping[str, str], problems: Mapping[str, Notice], present: Mapping[str, object]
) -> Iterator[tuple[str, Notice]]:
    """The devices whose state differs from `reported`, which has the reason of each one's last event."""
    yield from ((id, notice) for id, notice in problems.items() if reported.get(id) != notice.reason)
    yield from ((id, _RECOVERED) for id in reported if id not in problems and (id in present or id == _EVERY_DEVICE))


def _unreported_cordons(reported: Mapping[str, Cordon], cordons: Mapping[str, Cordon]) -> Iterator[tuple[str, Notice]]:
    """Cordons are followed apart from problems, because a device can have both."""
    for id, cordon in cordons.items():
        if id not in reported or (reported[id].since, reported[id].reason) != (cordon.since, cordon.reason):
            yield id, Notice(_CORDONED, f"is cordoned: {cordon.reason}" if cordon.reason else "is cordoned")
    yield from ((id, Notice(_UNCORDONED, "is uncordoned")) for id in reported if id not in cordons)


class EventReporter:
    def __init__(self, driver: str, access: Access, usage: DeviceUsage, ledger: Ledger, inventory: Inventory) -> None:
        self._driver = driver
        self._access = access
        self._usage = usage
        self._ledger = ledger
        self._inventory = inventory
        self._reported: dict[str, str] = {}
        self._reported_cordons: dict[str, Cordon] = {}
        self._burst_restored_at = 0.0
        self._queued: deque[tuple[str, Notice]] = deque(maxlen=_QUEUE_LIMIT)

    def report_late_attach(self, pod: "PodSandbox", record: Record) -> None:
        message = f"is attached late: a container of this pod started before claim {record.dra.claim} was attached"
        log.warning("pod %s/%s has a container that started before its attach", pod.namespace, pod.name)
        self.report(",".join(record.shares), Notice("AttachedLate", message, _reference("v1", "Pod", pod)))

    def report(self, device: str, notice: Notice) -> None:
        """Queue an event about something that has happened once, and is not a state of the device."""
        if (item := (device, notice)) not in self._queued:
            self._queued.append(item)
            self._usage.changed.notify()

    def _event(self, id: str, notice: Notice) -> Object:
        node = self._access.node_name
        subject = "every free device" if id == _EVERY_DEVICE else f"device {id}"
        message = f"{subject} of {self._driver} on {node} {notice.message}"
        event = event_about(node, notice.reason, message, notice.about, is_warning=notice.reason not in _NORMAL_REASONS)
        if uids := [uid for holder in self._ledger.holders(id) for uid in holder.pod_uids][:_HOLDERS_LIMIT]:
            event["metadata"]["annotations"] = {HOLDERS_ANNOTATION: " ".join(uids)}
        return event

    async def _send(self, id: str, notice: Notice) -> bool:
        """Create the event. After a failure, wait until it is worth another try and return False."""
        self._burst_restored_at = max(self._burst_restored_at, time.monotonic()) + INTERVAL_SECONDS
        event = self._event(id, notice)
        path = f"/api/v1/namespaces/{segment(event['metadata']['namespace'])}/events"
        try:
            await (await self._access.client()).request("POST", path, event)
        except ApiError as error:
            if error.transient:
                await asyncio.sleep(max(_RETRY_SECONDS, error.retry_after))
                return False
            if notice.about:  # the object's namespace may be gone or terminating, so report it on the node
                return await self._send(id, Notice(notice.reason, notice.message))
            log.warning("events are not reported; allow 'create' on events: %s", error)
            await asyncio.sleep(_REFUSED_RETRY_SECONDS)
            return False
        return True

    async def run(self) -> None:
        inventory, scanned_devices, faults = self._inventory, None, {}
        while True:
            await asyncio.sleep(self._burst_restored_at - (BURST - 1) * INTERVAL_SECONDS - time.monotonic())
            seen, devices = self._usage.changed.count, inventory.snapshot.devices
            if devices is not scanned_devices:  # a driver may have thousands, so scan them only when they change
                scanned_devices, faults = devices, {id: device.fault for id, device in devices.items() if device.fault}
            problems = _device_problems(self._usage, self._ledger, faults)
            self._reported = {
                id: reason
                for id, reason in self._reported.items()
                if id in problems or id in devices or id == _EVERY_DEVICE
            }
            if item := next(_unreported(self._reported, problems, devices), None):
                id, notice = item
                if await self._send(id, notice):
                    self._reported[id] = notice.reason
                    if notice is _RECOVERED:
                        del self._reported[id]
            elif item := next(_unreported_cordons(self._reported_cordons, cordons := self._ledger.cordons), None):
                id, notice = item
                if await self._send(id, notice):
                    self._reported_cordons.pop(id, None)
                    self._reported_cordons |= {id: cordons[id]} if id in cordons else {}
            elif self._queued:
                if not await self._send(*(item := self._queued.popleft())):
                    self._queued.appendleft(item)
            else:
                await self._usage.changed.wait(seen)
