"""The health of the devices that claims have, which the kubelet shows in their pods' status."""

import contextlib
import time
from collections.abc import AsyncGenerator, Iterator

from devlet.core.lifecycle import Lifecycle, as_reason
from devlet.core.timing import Timing
from devlet.kubelet import methods
from devlet.kubelet.proto import drahealth_pb2 as wire
from devlet.kubelet.server import Route, streaming
from devlet.platform.signal import Signal
from devlet.plugins.dra.slots import name_in

_Verdict = tuple["wire.DeviceHealth.HealthStatus", str]


class Health:
    """Only claimed devices are listed: the kubelet shows no others, and rewrites a file with all that it is sent."""

    def __init__(self, node: str, timing: Timing) -> None:
        self._node = node
        self._timing = timing
        self._lifecycle: Lifecycle | None = None
        self._changed = Signal()

    def routes(self) -> list[Route]:
        return [streaming(method, self._watch) for method in methods.WATCH_RESOURCES.values()]

    @contextlib.contextmanager
    def following(self, lifecycle: Lifecycle) -> Iterator[None]:
        self._lifecycle = lifecycle
        try:
            with lifecycle.changed.calling(self._changed.notify), lifecycle.inventory.ran.calling(self._changed.notify):
                self._changed.notify()
                yield
        finally:
            self._lifecycle = None

    def _doubt(self, lifecycle: Lifecycle) -> str | None:
        inventory = lifecycle.inventory
        if inventory.running_since and time.monotonic() - inventory.running_since >= self._timing.hung_discover:
            return "the driver's discover has hung"
        if inventory.error:
            return f"the driver's discover has failed: {inventory.error}"
        return None if inventory.known else "the driver has not discovered its devices yet"

    def _verdicts(self, lifecycle: Lifecycle) -> dict[str, _Verdict]:
        doubt, verdicts = self._doubt(lifecycle), dict[str, _Verdict]()
        for record in lifecycle.ledger.records.values():
            if not record.claim:
                continue
            faults = {device.id: device.fault for device in lifecycle.holdings.current(record)}
            for slot, id in record.slots.items():
                if reason := lifecycle.holdings.out_of_service(id) or (not doubt and faults.get(id)):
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
            await self._changed.until(lambda: self._lifecycle)
            assert self._lifecycle is not None
            seen, verdicts = self._changed.count, self._verdicts(self._lifecycle)
            if verdicts != sent or (verdicts and time.monotonic() >= due):
                sent, due = verdicts, time.monotonic() + self._timing.health_resend
                yield self._message(verdicts)
            await self._changed.wait(seen, due - time.monotonic() if verdicts else None)
            await self._changed.quiet(self._timing.settle)
