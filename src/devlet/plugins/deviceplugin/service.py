"""Handles the calls that the kubelet makes for a container: GetPreferredAllocation, Allocate and PreStartContainer.

The calls name slots, which are the IDs in our list, one for each share of a device. This module checks them, sets each
call's deadline, and logs refusals. `Allocator` does the work of the last two calls.

The kubelet sets no deadline for the first two, admits no other pod while it waits, and fails the pod for good on any
error (pkg/kubelet/cm/devicemanager/manager.go). So both have time limits of ours, and a driver's failure to give a
preference is never passed on.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

from devlet.core.admission import Admission
from devlet.core.hooks import Hooks
from devlet.core.timing import Timing
from devlet.core.usage import DeviceUsage
from devlet.kubelet import methods
from devlet.kubelet.proto import deviceplugin_pb2 as wire
from devlet.kubelet.server import Route, RpcError, answer_by, unary
from devlet.model.device import Device
from devlet.model.driver import Driver, DriverTraits
from devlet.model.errors import explain
from devlet.platform.root import HostRoot
from devlet.platform.telemetry import about
from devlet.plugins.deviceplugin.allocator import Allocator
from devlet.plugins.deviceplugin.endpoint import Endpoint
from devlet.plugins.deviceplugin.holders import HolderTracker, slots_of
from devlet.plugins.deviceplugin.offers import Slot, choose
from devlet.plugins.deviceplugin.start_checks import check_other_resources

log = logging.getLogger(__name__)

# The kubelet's limit for PreStartContainer, for a caller that sends no deadline.
_PRE_START_SECONDS = 30
# How long the driver's `prefer` hook may take. Its advice is not worth holding up the node's admissions for longer.
_ADVICE_SECONDS = 2


def farthest_from_claims_last(
    slots: dict[str, Slot], available: Collection[str], slices: Iterable[Sequence[str]]
) -> dict[str, Slot]:
    """Order the slots by how many claims could come before the scheduler picks their device.

    `slices` has the device ids of each ResourceSlice's entries. The scheduler takes a slice's first free entry, but it
    tries the slices in random order (GatherPools in k8s.io/dynamic-resource-allocation/structured, sorted only in some
    configurations of 1.36). So the last device is the worst choice if it is alone in its slice.
    """
    free = {slot.device for id, slot in slots.items() if slot.healthy and id in available}
    ahead: dict[str, int] = {}
    for entries in slices:
        # A shared device has an entry for each share, and only runs out at the last of them.
        ahead.update((device, count) for count, device in enumerate(id for id in entries if id in free))
    return dict(sorted(slots.items(), key=lambda item: ahead.get(item[1].device, 0)))


class AllocationService:
    def __init__(
        self,
        driver: Driver[Any],
        hooks: Hooks,
        admission: Admission,
        usage: DeviceUsage,
        traits: DriverTraits,
        holders: HolderTracker,
        allocator: Allocator,
        root: HostRoot,
        timing: Timing,
        published: Callable[[], Iterable[Sequence[str]]],
    ) -> None:
        """`published` gives the device ids in each of the driver's ResourceSlices."""
        self._published = published
        self._driver = driver
        self._hooks = hooks
        self._admission = admission
        self._usage = usage
        self._traits = traits
        self._holders = holders
        self._allocator = allocator
        self._root = root
        self._timing = timing
        self._advising: asyncio.Task[Any] | None = None
        self.allocating: Counter[str] = Counter()  # The Allocate calls in flight, by resource.

    def routes(self, endpoint: Endpoint) -> list[Route]:
        return [
            unary(methods.GET_PREFERRED, partial(self._preferred, endpoint)),
            unary(methods.ALLOCATE, partial(self._allocate, endpoint)),
            unary(methods.PRE_START, partial(self._pre_start, endpoint)),
        ]

    def tasks(self) -> list[asyncio.Task[Any]]:
        """The tasks that may outlive their call, which the owner must cancel."""
        return [self._advising] if self._advising else []

    def _slots(self, endpoint: Endpoint, ids: Sequence[str]) -> dict[str, str]:
        """Map each of the request's slots to its device's id."""
        for id in ids:
            if id not in endpoint.slots:
                raise RpcError("NOT_FOUND", f"{endpoint.resource} has no device {id!r:.100}")
        if not ids:
            raise RpcError("INVALID_ARGUMENT", "the request names no devices")
        return {id: endpoint.slots[id].device for id in sorted(ids)}

    async def _allocate(
        self, endpoint: Endpoint, request: wire.AllocateRequest, seconds: float | None
    ) -> wire.AllocateResponse:
        deadline = min(time.monotonic() + self._timing.allocate_wait, answer_by(seconds or float("inf")))
        self.allocating[endpoint.resource] += 1
        try:
            answers = []
            for slots in [self._slots(endpoint, each.devices_ids) for each in request.container_requests]:
                with about(device=",".join(dict.fromkeys(slots.values()))):
                    answers.append(await self._allocator.allocate(endpoint.resource, slots, deadline))
            return wire.AllocateResponse(container_responses=answers)
        except Exception as error:
            log.warning("refused a pod that asked for %s: %s", endpoint.resource, explain(error))
            raise
        finally:
            self.allocating[endpoint.resource] -= 1

    async def _pre_start(
        self, endpoint: Endpoint, request: wire.PreStartContainerRequest, seconds: float | None
    ) -> wire.PreStartContainerResponse:
        slots = self._slots(endpoint, request.devices_ids)
        with about(device=",".join(dict.fromkeys(slots.values()))):
            try:
                check_other_resources(endpoint.resource, slots, self._holders, self._root)
                await self._allocator.pre_start(endpoint.resource, slots, answer_by(seconds or _PRE_START_SECONDS))
            except Exception as error:
                log.warning("kept a container from starting: %s", explain(error))
                raise
        return wire.PreStartContainerResponse()

    async def _preferred(
        self, endpoint: Endpoint, request: wire.PreferredAllocationRequest, _: float | None
    ) -> wire.PreferredAllocationResponse:
        reply = wire.PreferredAllocationResponse()
        for each in request.container_requests:
            available, required = set(each.available_deviceIDs), list(each.must_include_deviceIDs)
            slots = farthest_from_claims_last(endpoint.slots, available, self._published())
            advice = await self._advice(slots, available, required, each.allocation_size)
            held = {slot for resource, slot in slots_of(self._holders.records()) if resource == endpoint.resource}
            chosen = required
            last_resort = self._slots_likely_to_be_refused(endpoint)
            for candidates in (available - last_resort, available):
                chosen = choose(
                    {
                        id: endpoint.slots[id] for id in slots if id in endpoint.slots
                    },  # They may have changed meanwhile.
                    candidates,
                    chosen,
                    each.allocation_size,
                    held=held,
                    advice=advice,
                    pack=self._driver.share_policy == "pack",
                    fit_together=self._admission.fit_together,
                )
                if len(chosen) >= each.allocation_size:
                    break
            reply.container_responses.add(deviceIDs=chosen)
        return reply

    def _slots_likely_to_be_refused(self, endpoint: Endpoint) -> set[str]:
        """The slots that the kubelet may take for free, though a pod has them or their hardware."""
        in_use = self._holders.slots_perhaps_in_use(endpoint.resource)
        # Another driver may have given the same hardware to the previous pod, too recently for our list to show it.
        blocked = self._admission.blocked_devices()
        return in_use | {id for id, slot in endpoint.slots.items() if slot.device in blocked} if blocked else in_use

    async def _advice(self, slots: dict[str, Slot], available: set[str], required: list[str], count: int) -> list[str]:
        """The ids of the devices that the driver's `prefer` hook picks. Empty if the hook fails or is still busy."""
        if "prefer" not in self._traits.hooks or (self._advising and not self._advising.done()):
            return []

        def devices(ids: Sequence[str]) -> list[Device]:
            found = dict.fromkeys(slots[id].device for id in ids if id in slots)
            return list(filter(None, map(self._usage.device, found)))

        # A driver with no opinion between two devices picks the first, which must be the farthest from claims.
        offered = [id for id in reversed(slots) if id in available and slots[id].healthy]
        call = self._hooks.call(self._driver.prefer, devices([*offered, *required]), devices(required), count)
        self._advising = asyncio.create_task(call)
        try:
            advice = await asyncio.wait_for(asyncio.shield(self._advising), _ADVICE_SECONDS)
            return [item.id if isinstance(item, Device) else str(item) for item in advice or ()]
        except Exception as error:
            log.warning("the prefer hook failed, so the default order is used: %s", explain(error))
            return []
