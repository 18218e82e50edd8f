"""Carries out Allocate and PreStartContainer: it takes the devices, has the driver prepare them, and builds the answer.

The kubelet calls Allocate for each container when it admits a pod, and an error fails the pod for good. It keeps the
answer, and replays it at every start of the container, even after a reboot. Before each start it calls
PreStartContainer, which it retries after an error (pkg/kubelet/cm/devicemanager/manager.go). So PreStartContainer is
where the agent makes the old answer true again, or keeps the container from starting.

Both calls name only slots, the kubelet's IDs for shares of devices. `slots` always maps each to its device's id. All of
one pod's slots of one resource are one record in the ledger, the agent's database of who holds what. A slot's previous
holder is released before the next is prepared.
"""

import asyncio
import contextlib
import errno
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace

from devlet.core.database import written
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import Lifecycle, as_reason
from devlet.core.params import ParamsSchema
from devlet.core.record import Record
from devlet.core.usage import DeviceUsage, unsafe_to_open
from devlet.kubelet.pods import PodState, most_alive
from devlet.kubelet.proto import deviceplugin_pb2 as wire
from devlet.model import kubevirt
from devlet.model.clashes import Clash
from devlet.model.edits import NO_EDITS, Edits, combine
from devlet.model.errors import Failure, explain
from devlet.plugins.deviceplugin.answers import DevicePathLinks, difference, edits_for, moved_by_prepare
from devlet.plugins.deviceplugin.holders import HolderTracker, new_record, not_releasing
from devlet.plugins.deviceplugin.start_checks import check_namespace, check_single_pod

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class _Withheld(Failure):
    """Allocate was called for a device that cannot be granted promptly."""


class Allocator:
    def __init__(
        self,
        lifecycle: Lifecycle,
        usage: DeviceUsage,
        ledger: Ledger,
        inventory: Inventory,
        params: ParamsSchema,
        holders: HolderTracker,
        links: DevicePathLinks,
        driver: type,
    ) -> None:
        self._driver = driver
        self._lifecycle = lifecycle
        self._usage = usage
        self._withholding = usage.withholding
        self._ledger = ledger
        self._inventory = inventory
        self._params = params
        self._holders = holders
        self._links = links
        # For each record that has not started: the pods that the kubelet listed during its Allocate.
        self._pods_at_answer: dict[Record, frozenset[str]] = {}

    async def allocate(self, resource: str, slots: dict[str, str], deadline: float) -> wire.ContainerAllocateResponse:
        try:
            return await self._allocate(resource, slots, deadline)
        except Failure:
            if not self._withholding.devices().keys().isdisjoint(slots.values()):
                await asyncio.sleep(self._withholding.timing.refusal_delay)
            raise

    async def _allocate(self, resource: str, slots: dict[str, str], deadline: float) -> wire.ContainerAllocateResponse:
        await self._inventory.before_use(deadline)
        # A List can upset another plugin's Allocate. None is in flight now, as the kubelet admits one pod at a time.
        listing = await self._holders.pods.listed()
        pods = None if listing is None else frozenset(listing)
        earlier = self._holders.holding(resource, slots)
        own = next((record for record in earlier if self._is_same_pod(record, pods)), None)
        wanted = new_record(resource, slots, self._params.merge([], []))
        if own is not None:
            wanted.id = own.id
        began = time.monotonic()
        with self._holders.answering(wanted.id):
            try:
                superseded = [record for record in earlier if record is not own]
                async with self._unless_withheld(wanted, superseded):
                    await self._holders.release_superseded(superseded, deadline)
                    [record] = await self._lifecycle.prepare([wanted], deadline, wait_if_held=False)
                # The record covers all the pod's containers, and the answer only this one.
                record.device_plugin.answered = edits_for(record, record.devices)
                devices = [device for device in record.devices if device.id in slots.values()]
                # KubeVirt's variables are not in `answered`. A USB device has another number after a replug, and that
                # must not keep a container from restarting.
                listed = Edits(kubevirt.variables(self._driver, resource, devices))
                edits = edits_for(record, devices)
                edits = combine([listed, edits]) if listed.env else edits
                await written(self._ledger.save(record))
                answer = self._links.answer(resource, slots, edits)
            except BaseException as error:
                # The pod has failed for good, and none of its containers has started.
                if taken := self._ledger.records.get(wanted.id):
                    self._note_failure(taken, error, time.monotonic() - began)
                    self._lifecycle.begin_release(taken)
                raise
        self._withholding.note_success(record)
        self._pods_at_answer = {
            other: listed
            for other, listed in self._pods_at_answer.items()
            if not (other.device_plugin.started or other.releasing)
        }
        if pods is not None:
            self._pods_at_answer[record] = pods
        return answer

    @contextlib.asynccontextmanager
    async def _unless_withheld(self, wanted: Record, superseded: Sequence[Record]) -> AsyncIterator[None]:
        """End the block with a `Failure` as soon as one of the devices is withheld. The whole node waits for it."""
        reasons: list[str] = []

        def look() -> None:
            withholding = self._withholding
            found = {id: why.reason for id, why in withholding.devices(but=wanted.id).items()}
            for record in withholding.slow_releases.intersection(superseded):
                found |= dict.fromkeys(record.shares, record.release_error or withholding.slow_release_reason(record))
            if not reasons:
                reasons.extend(f"device {id} is not available: {found[id]}" for id in wanted.shares if id in found)
                if reasons:
                    limit.reschedule(0)

        try:
            async with asyncio.timeout(None) as limit:
                look()
                if not reasons:
                    with self._usage.changed.calling(look):
                        yield
                    return
        except TimeoutError:
            if not reasons:
                raise
        raise _Withheld(reasons[0])

    def _note_failure(self, record: Record, error: BaseException, waited: float) -> None:
        """Withhold what the next pod would fail on too. A clash between two devices is the fault of the request."""
        if isinstance(cause := error.__context__, OSError) and cause.errno in _DISK_ERRORS:  # A link cannot be made.
            self._withholding.note_disk(explain(error))
        blameless = isinstance(error, _Withheld | Clash) or self._withholding.disk_problem
        if isinstance(error, Exception) and not blameless:
            self._withholding.note_failure(record, as_reason(explain(error)), waited)

    def _is_same_pod(self, record: Record, pods: frozenset[str] | None) -> bool:
        """Whether this Allocate is for a later container of the record's own pod.

        The kubelet gives an init container's devices to the pod's later containers again (devicesToReuse in
        pkg/kubelet/cm/devicemanager/manager.go). It admits one pod at a time, and lists each by the time it admits it.
        So if no new pod is listed since the record's Allocate, the same pod is still being admitted.
        """
        if record.releasing or record.device_plugin.started or record.device_plugin.answered is None:
            return False
        self._holders.identify([record])
        if most_alive(self._holders.pods.states(record.pod_uids).values()) in (PodState.RUNNING, PodState.IDLE):
            return False  # A pod gets its cgroup only after its admission.
        return pods is None or pods <= self._pods_at_answer.get(record, pods)

    async def pre_start(self, resource: str, slots: dict[str, str], deadline: float) -> None:
        """Make the kubelet's stored answer true, or raise `Failure`. No container starts with a device without this."""
        await self._inventory.before_use(deadline)
        earlier = self._holders.holding(resource, slots)
        staying = not_releasing(earlier)
        own = next((record for record in staying if slots.keys() <= record.slots.keys()), None)
        if staying and own is None:
            raise Failure(f"some of these devices are held by {staying[0].holder}; delete this pod")
        # A pod has no record if it was so slow to start that the agent took it for ended, and released its devices.
        wanted = replace(own) if own else new_record(resource, slots, self._params.merge([], []))
        with self._holders.answering(wanted.id):
            if own is None:
                await self._lifecycle.release(earlier, deadline)
            [record] = await self._lifecycle.prepare([wanted], deadline, wait_if_held=True)
            await check_namespace(record, self._usage, self._inventory, self._holders)
            await self._wait_until_safe_to_open(record, deadline)
            # There must be no await from here until `started` is set, or these checks could be out of date.
            self._update_links(record, slots)
            check_single_pod(record, slots, self._holders)
            if not record.device_plugin.started:
                record.device_plugin.started = True
                try:
                    await written(self._ledger.save(record, sync=False))
                except Failure:
                    record.device_plugin.started = False
                    raise

    async def _wait_until_safe_to_open(self, record: Record, deadline: float) -> None:
        def problems() -> list[str]:
            devices = self._usage.current(record)
            return [f"device {device.id} is unusable: {device.fault}" for device in devices if unsafe_to_open(device)]

        if not await self._usage.changed.until(lambda: not problems(), deadline - time.monotonic()):
            raise Failure(problems()[0])

    def _update_links(self, record: Record, slots: Mapping[str, str]) -> None:
        """Point the links in the stored answer at the devices' current paths. Fail if anything else has changed."""
        answered, current = record.device_plugin.answered, edits_for(record, self._usage.current(record))
        if answered is None:
            changed = self._changed_variable(record, slots)
        else:
            changed = difference(answered, current) or moved_by_prepare(answered, record.edits or NO_EDITS)
        if changed:
            raise Failure(f"{changed} would differ from what the kubelet keeps for this container; replace the pod")
        self._links.update(record.device_plugin.resource, slots, answered or current, current)

    def _changed_variable(self, record: Record, slots: Mapping[str, str]) -> str | None:
        """For an answer that only the kubelet's checkpoint has: a variable that `prepare` has set to another value."""
        for entry in self._holders.identify([record])[record]:
            if entry.slots == slots.keys() and record.edits:
                replayed = wire.ContainerAllocateResponse.FromString(entry.answer).envs
                for name, value in record.edits.env.items():
                    if replayed.get(name, value) != value:
                        return f"variable {name}"
        return None
