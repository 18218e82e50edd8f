"""Streams the health of claimed devices to the kubelet, which shows it in their pods' status.

The kubelet only reports this health. It neither evicts nor affects scheduling, which the ResourceSlices take care of.
Only devices that claims hold are listed, because the kubelet shows no others and writes all that it receives to a file.
It marks a device Unknown 30 s after it last heard of it, so the list is sent again even when nothing has changed
(pkg/kubelet/cm/dra/healthinfo.go).

A device is never reported healthy while the driver's `discover`, which is the source of that knowledge, is failing.
"""

import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator

from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import as_reason
from devlet.core.timing import Timing
from devlet.core.usage import DeviceUsage
from devlet.kubelet import methods
from devlet.kubelet.proto import drahealth_pb2 as wire
from devlet.kubelet.server import Route, streaming
from devlet.platform.signal import Signal
from devlet.plugins.dra.devices import device_name_of

_Health = dict[str, tuple["wire.DeviceHealth.HealthStatus", str]]
"""By a device's name in the ResourceSlices, its status and the reason for it."""


class HealthService:
    def __init__(self, node: str, timing: Timing) -> None:
        self._node = node
        self._timing = timing
        self._read_health: Callable[[], _Health] | None = None
        self._changed = Signal()

    def routes(self) -> list[Route]:
        return [streaming(method, self._watch) for method in methods.WATCH_RESOURCES.values()]

    @contextlib.contextmanager
    def following(self, usage: DeviceUsage, ledger: Ledger, inventory: Inventory) -> Iterator[None]:
        """Report on these devices. Outside this context, the kubelet's streams stay open and get nothing."""
        self._read_health = lambda: self._health(usage, ledger, inventory)
        try:
            with usage.changed.calling(self._changed.notify), inventory.ran.calling(self._changed.notify):
                self._changed.notify()
                yield
        finally:
            self._read_health = None

    def _discovery_problem(self, inventory: Inventory) -> str | None:
        if inventory.running_since and time.monotonic() - inventory.running_since >= self._timing.hung_discover:
            return "the driver's discover has hung"
        if inventory.error:
            return f"the driver's discover has failed: {inventory.error}"
        return None if inventory.known else "the driver has not discovered its devices yet"

    def _health(self, usage: DeviceUsage, ledger: Ledger, inventory: Inventory) -> _Health:
        problem = self._discovery_problem(inventory)
        no_fault = (wire.DeviceHealth.UNKNOWN, problem) if problem else (wire.DeviceHealth.HEALTHY, "")
        health: _Health = {}
        for record in (record for record in ledger.records.values() if record.dra.claim):
            faults = {} if problem else {device.id: device.fault for device in usage.current(record)}
            for slot, id in record.slots.items():
                reason = usage.out_of_service(id) or faults.get(id)
                health[device_name_of(slot)] = (wire.DeviceHealth.UNHEALTHY, reason) if reason else no_fault
        return health

    def _response(self, health: _Health) -> wire.NodeWatchResourcesResponse:
        return wire.NodeWatchResourcesResponse(
            devices=[
                wire.DeviceHealth(
                    device=wire.DeviceIdentifier(pool_name=self._node, device_name=name),
                    health=status,
                    last_updated_time=int(time.time()),
                    message=as_reason(reason),
                )
                for name, (status, reason) in health.items()
            ]
        )

    async def _watch(self, _: wire.NodeWatchResourcesRequest) -> AsyncGenerator[wire.NodeWatchResourcesResponse, None]:
        sent, resend_at = None, 0.0
        while True:
            await self._changed.until(lambda: self._read_health)
            assert self._read_health is not None
            seen, health = self._changed.count, self._read_health()
            if health != sent or (health and time.monotonic() >= resend_at):
                sent, resend_at = health, time.monotonic() + self._timing.health_resend
                yield self._response(health)
            await self._changed.wait(seen, resend_at - time.monotonic() if health else None)
            await self._changed.quiet(self._timing.settle)
