"""Allocate and PreStartContainer, in terms of the life cycle."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from devlet.core.database import written
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import Lifecycle
from devlet.core.params import ParamsSchema
from devlet.core.record import Record
from devlet.core.usage import DeviceUsage, unsafe_to_open
from devlet.kubelet.pods import PodState
from devlet.kubelet.proto import deviceplugin_pb2 as wire
from devlet.model.edits import NO_EDITS
from devlet.model.errors import Failure
from devlet.plugins.deviceplugin.answers import DevicePathLinks, difference, edits_for, moved_by_prepare
from devlet.plugins.deviceplugin.holders import HolderTracker, new_record
from devlet.plugins.deviceplugin.start_checks import check_namespace


class Allocator:
    """`slots` maps the IDs that the kubelet sent to their devices' ids."""

    def __init__(
        self,
        lifecycle: Lifecycle,
        usage: DeviceUsage,
        ledger: Ledger,
        inventory: Inventory,
        params: ParamsSchema,
        holders: HolderTracker,
        links: DevicePathLinks,
    ) -> None:
        self._lifecycle = lifecycle
        self._usage = usage
        self._ledger = ledger
        self._inventory = inventory
        self._params = params
        self._holders = holders
        self._links = links
        self._pods_at_answer: dict[Record, frozenset[str]] = {}

    @contextlib.contextmanager
    def _in_call(self, record_id: str) -> Iterator[None]:
        self._holders.in_call[record_id] += 1
        try:
            yield
        finally:
            self._holders.in_call[record_id] -= 1
            if not self._holders.in_call[record_id]:
                del self._holders.in_call[record_id]
            self._holders.answered(record_id)

    def _is_same_pod(self, record: Record, pods: frozenset[str] | None) -> bool:
        """Whether this call is for a later container of `record`'s pod, which gets an init container's devices again.

        Allocate names no pod. But pods are admitted one at a time, and each is listed by the time it is admitted.
        """
        if record.releasing or record.device_plugin.started or record.device_plugin.answered is None:
            return False
        self._holders.identify([record])
        if self._holders.state(record) in (PodState.RUNNING, PodState.IDLE):
            return False
        return pods is None or pods <= self._pods_at_answer.get(record, pods)

    async def allocate(self, resource: str, slots: dict[str, str], deadline: float) -> wire.ContainerAllocateResponse:
        await self._inventory.before_use(deadline)
        # The kubelet admits one pod at a time, so no other plugin's Allocate is in flight for this list to upset.
        listing = await self._holders.pods.listed()
        pods = None if listing is None else frozenset(listing)
        earlier = self._holders.holding(resource, slots)
        own = next((record for record in earlier if self._is_same_pod(record, pods)), None)
        wanted = new_record(resource, slots, self._params.merge([], []))
        if own is not None:
            wanted.id = own.id
        with self._in_call(wanted.id):
            try:
                await self._holders.evict([record for record in earlier if record is not own], deadline)
                [record] = await self._lifecycle.prepare([wanted], deadline, wait_if_held=False)
                record.device_plugin.answered = edits_for(record, record.devices)
                edits = edits_for(record, (device for device in record.devices if device.id in slots.values()))
                await written(self._ledger.save(record))
                answer = self._links.answer(resource, slots, edits)
            except BaseException:
                # The pod has failed for good, and none of its containers has started.
                if taken := self._ledger.records.get(wanted.id):
                    self._lifecycle.begin_release(taken)
                raise
        self._pods_at_answer = {
            r: p for r, p in self._pods_at_answer.items() if not (r.device_plugin.started or r.releasing)
        }
        if pods is not None:
            self._pods_at_answer[record] = pods
        return answer

    async def pre_start(self, resource: str, slots: dict[str, str], deadline: float) -> None:
        """Make true what the kubelet is about to replay. No container starts with a device but through here."""
        await self._inventory.before_use(deadline)
        earlier = self._holders.holding(resource, slots)
        own = next((r for r in earlier if not r.releasing and slots.keys() <= r.slots.keys()), None)
        if own is not None:
            wanted = replace(own)
        elif staying := [record for record in earlier if not record.releasing]:
            raise Failure(f"some of these devices are held by {staying[0].holder}; delete this pod")
        else:  # released while its pod was slow to begin
            wanted = new_record(resource, slots, self._params.merge([], []))
        with self._in_call(wanted.id):
            if own is None:
                await self._lifecycle.release(earlier, deadline)
            [record] = await self._lifecycle.prepare([wanted], deadline, wait_if_held=True)
            await check_namespace(record, self._usage, self._inventory, self._holders)
            await self._wait_until_safe(record, deadline)
            self._refresh(record, slots)
            self._refuse_if_given_twice(record, slots)
            if not record.device_plugin.started:
                record.device_plugin.started = True
                try:
                    await written(self._ledger.save(record, sync=False))
                except Failure:
                    record.device_plugin.started = False
                    raise

    def _refuse_if_given_twice(self, record: Record, slots: Mapping[str, str]) -> None:
        """The call does not say which of the two pods it is for, so neither may start."""
        entries = self._holders.identify([record])[record]
        uids = {entry.pod_uid for entry in entries if not entry.slots.isdisjoint(slots)}
        states = self._holders.pods.states(uids)
        live = sorted(uid for uid, state in states.items() if state is not PodState.ABSENT)
        if len(live) > 1:
            raise Failure(f"the kubelet has given these devices to the pods with UIDs {', '.join(live)}; keep only one")

    async def _wait_until_safe(self, record: Record, deadline: float) -> None:
        def unsafe() -> list[str]:
            devices = self._usage.current(record)
            return [f"device {device.id} is unusable: {device.fault}" for device in devices if unsafe_to_open(device)]

        if not await self._usage.changed.until(lambda: not unsafe(), deadline - time.monotonic()):
            raise Failure(unsafe()[0])

    def _refresh(self, record: Record, slots: Mapping[str, str]) -> None:
        now = edits_for(record, self._usage.current(record))
        if record.device_plugin.answered is None:
            changed = self._unrecorded_difference(record, slots)
        else:
            changed = difference(record.device_plugin.answered, now) or moved_by_prepare(
                record.device_plugin.answered, record.edits or NO_EDITS
            )
        if changed:
            raise Failure(f"{changed} would differ from what the kubelet keeps for this container; replace the pod")
        self._links.point(record.device_plugin.resource, slots, record.device_plugin.answered or now, now)

    def _unrecorded_difference(self, record: Record, slots: Mapping[str, str]) -> str | None:
        """For an answer that only the kubelet remembers: has a variable that `prepare` sets changed?"""
        for entry in self._holders.identify([record])[record]:
            if entry.slots == slots.keys() and record.edits:
                replayed = wire.ContainerAllocateResponse.FromString(entry.answer).envs
                for name, value in record.edits.env.items():
                    if replayed.get(name, value) != value:
                        return f"variable {name}"
        return None
