"""The health of the devices that claims have, which the kubelet shows in their pods' status."""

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
from devlet.plugins.dra.devices import name_in

_Verdict = tuple["wire.DeviceHealth.HealthStatus", str]


class Health:
    """Only claimed devices are listed: the kubelet shows no others, and rewrites a file with all that it is sent."""

    def __init__(self, node: str, timing: Timing) -> None:
        self._node = node
        self._timing = timing
        self._verdicts_now: Callable[[], dict[str, _Verdict]] | None = None
        self._changed = Signal()

    def routes(self) -> list[Route]:
        return [streaming(method, self._watch) for method in methods.WATCH_RESOURCES.values()]

    @contextlib.contextmanager
    def following(self, usage: DeviceUsage, ledger: Ledger, inventory: Inventory) -> Iterator[None]:
        self._verdicts_now = lambda: self._verdicts(usage, ledger, inventory)
        try:
            with usage.changed.calling(self._changed.notify), inventory.ran.calling(self._changed.notify):
                self._changed.notify()
                yield
        finally:
            self._verdicts_now = None

    def _doubt(self, inventory: Inventory) -> str | None:
        if inventory.running_since and time.monotonic() - inventory.running_since >= self._timing.hung_discover:
            return "the driver's discover has hung"
        if inventory.error:
            return f"the driver's discover has failed: {inventory.error}"
        return None if inventory.known else "the driver has not discovered its devices yet"

    def _verdicts(self, usage: DeviceUsage, ledger: Ledger, inventory: Inventory) -> dict[str, _Verdict]:
        doubt, verdicts = self._doubt(inventory), dict[str, _Verdict]()
        for record in ledger.records.values():
            if not record.dra.claim:
                continue
            faults = {device.id: device.fault for device in usage.current(record)}
            for slot, id in record.slots.items():
                if reason := usage.out_of_service(id) or (not doubt and faults.get(id)):
                    verdicts[name_in(slot)] = wire.DeviceHealth.UNHEALTHY, reason
                else:
                    status = wire.DeviceHealth.UNKNOWN if doubt else wire.DeviceHealth.HEALTHY
                    verdicts[name_in(slot)] = status, doubt or ""
        return verdicts

    def _message(self, verdicts: dict[str, _Verdict]) -> wire.NodeWatchResourcesResponse:
        return wire.NodeWatchResourcesResponse(
            devices=[
                wire.DeviceHealth(
                    device=wire.DeviceIdentifier(pool_name=self._node, device_name=name),
                    health=status,
                    last_updated_time=int(time.time()),
                    message=as_reason(reason),
                )
                for name, (status, reason) in verdicts.items()
            ]
        )

    async def _watch(self, _: wire.NodeWatchResourcesRequest) -> AsyncGenerator[wire.NodeWatchResourcesResponse, None]:
        sent, due = None, 0.0
        while True:
            await self._changed.until(lambda: self._verdicts_now)
            assert self._verdicts_now is not None
            seen, verdicts = self._changed.count, self._verdicts_now()
            if verdicts != sent or (verdicts and time.monotonic() >= due):
                sent, due = verdicts, time.monotonic() + self._timing.health_resend
                yield self._message(verdicts)
            await self._changed.wait(seen, due - time.monotonic() if verdicts else None)
            await self._changed.quiet(self._timing.settle)
