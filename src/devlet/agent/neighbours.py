"""Keeps one driver in step with the node's other drivers, about who holds which hardware.

Grants do not depend on this module, as each reads the shared folder for itself. It keeps the offers current, and it
frees the hardware of a driver that no agent runs any more, once that is safe.
"""

import asyncio
import itertools
import logging
from collections.abc import Iterator

from devlet.core.holds import Hold, HoldSummaries
from devlet.core.ownership import HardwareOwnership
from devlet.core.timing import Timing
from devlet.kubelet.pods import Pods
from devlet.model.errors import Failure
from devlet.platform.folders import FolderEvents
from devlet.platform.signal import Signal

log = logging.getLogger(__name__)

# Two looks at a stopped driver's pods are this many holder polls apart, which is longer than a pod takes to start.
_POLLS_APART = 10


def _ends_with_its_pods(hold: Hold) -> bool:
    return bool(hold.pod_uids) and not hold.needs_release


class StartingDrivers:
    """The drivers of one agent that have not yet told the others what they hold."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._changed = Signal()

    def add(self, name: str) -> None:
        self._names.add(name)

    def discard(self, name: str) -> None:
        self._names.discard(name)
        self._changed.notify()

    async def wait(self, seconds: float) -> None:
        """The wait has a limit, so that one driver that hangs does not keep the others from serving."""
        await self._changed.until(lambda: not self._names, seconds)


class Neighbours:
    def __init__(
        self, ownership: HardwareOwnership, node: HoldSummaries, changed: Signal, pods: Pods, timing: Timing
    ) -> None:
        self._ownership = ownership
        self._changed = changed
        self._node = node
        self._pods = pods
        self._timing = timing
        self._seen_stopped: set[tuple[str, Hold]] = set()

    def problems(self) -> Iterator[str]:
        stopped = self._node.stopped_drivers()
        for id, rival in self._ownership.blocking_holds().items():
            if rival.driver in stopped:
                fix = f"put {rival.driver} back in the config"
                if rival.hold.needs_release:
                    fix += f" so that it can release the device, or clean it yourself and run 'devlet clear' for {id}"
                else:
                    fix += ", or end that pod"
                yield f"device {id} is withheld: {rival}, which no agent runs; {fix}"

    async def clear(self, id: str) -> bool:
        """On an operator's word, drop the holds that stopped drivers have on a device. False if there were none."""
        dropped = False
        while (rival := self._ownership.blocking_holds().get(id)) and rival.driver in self._node.stopped_drivers():
            if await self._pods.running(rival.hold.pod_uids):
                raise Failure(f"device {id} cannot be cleared: {rival}; end that pod first")
            self._node.forget(str(rival.driver), rival.hold.__eq__)
            self._changed.notify()
            dropped = True
        return dropped

    async def _forget_ended_holders(self) -> None:
        """A stopped driver cannot notice that its pods end. Without a `release` hook, nothing else is owed."""
        stopped = [(driver, hold) for driver in self._node.stopped_drivers() for hold in self._node.others[driver]]
        unowed = [(driver, hold) for driver, hold in stopped if _ends_with_its_pods(hold)]
        running = await self._pods.running({uid for _, hold in unowed for uid in hold.pod_uids}) if unowed else set()
        ended = {(d, hold) for d, hold in unowed if running is not None and running.isdisjoint(hold.pod_uids)}
        # A pod that has only just been given its device does not run either, so it must be seen stopped twice.
        for driver, hold in ended & self._seen_stopped:
            log.info("%s has stopped, so device %s of %s is no longer held", hold.holder, hold.device, driver)
            self._node.forget(driver, hold.__eq__)
            self._changed.notify()
        self._seen_stopped = ended

    async def run(self, folders: FolderEvents) -> None:
        def read(_: object = None) -> None:
            if self._node.read():
                self._changed.notify()

        def may_end_unnoticed() -> bool:
            return any(map(_ends_with_its_pods, itertools.chain(*self._node.others.values())))

        with folders.subscribe([self._node.folder], read), self._changed.calling(self._ownership.try_to_publish):
            while True:
                read()
                self._ownership.try_to_publish()
                await self._forget_ended_holders()
                # No event announces that another agent has stopped, so its holds are polled, but only if it has some.
                await self._changed.until(may_end_unnoticed, self._timing.sweep)
                if may_end_unnoticed():
                    await asyncio.sleep(self._timing.holder_poll * _POLLS_APART)
