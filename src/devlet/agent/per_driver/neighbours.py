"""Keeps one driver up to date on which hardware the node's other drivers have given to pods.

Two drivers may offer the same hardware, and only one may give it out at a time. So each driver lists its holds, one for
each pod or claim that has a device, in a folder that all agents on the node share. This module watches that folder, so
that a device is taken off offer while another driver holds its hardware. Safety does not depend on it: every
allocation reads the folder again for itself.

The holds of a stopped driver, which no agent runs any more, stay in force. This module drops them once that is safe.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterator

from devlet.core.holds import Hold, HoldSummaries
from devlet.core.ownership import HardwareOwnership
from devlet.core.timing import Timing
from devlet.kubelet.pods import Pods
from devlet.model.errors import Failure
from devlet.platform.folders import FolderEvents
from devlet.platform.signal import Signal

log = logging.getLogger(__name__)

# The time between two checks of a stopped driver's pods, in `holder_poll` periods. It exceeds a pod's start-up time.
_POLLS_APART = 10


def _ends_with_its_pods(hold: Hold) -> bool:
    """True if the hardware is free once the hold's pods have stopped, with no `release` hook left to run."""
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
        """Wait until none is left, but at most `seconds`, so that a driver that hangs cannot block the others."""
        await self._changed.until(lambda: not self._names, seconds)


class Neighbours:
    def __init__(
        self, ownership: HardwareOwnership, summaries: HoldSummaries, changed: Signal, pods: Pods, timing: Timing
    ) -> None:
        self._ownership = ownership
        self._changed = changed
        self._summaries = summaries
        self._pods = pods
        self._timing = timing
        self._seen_stopped: set[tuple[str, Hold]] = set()

    def problems(self) -> Iterator[str]:
        """For `devlet status`: the devices that a stopped driver's hold keeps off offer, each with the fix."""
        stopped = self._summaries.stopped_drivers()
        for id, blocker in self._ownership.blocking_holds().items():
            if blocker.driver in stopped:
                fix = f"put {blocker.driver} back in the config"
                if blocker.hold.cordon:
                    fix += f" and uncordon that device, or run 'devlet clear' for {id}"
                elif blocker.hold.needs_release:
                    fix += f" so that it can release the device, or clean it yourself and run 'devlet clear' for {id}"
                else:
                    fix += ", or end that pod"
                yield f"device {id} is withheld: {blocker}, which no agent runs; {fix}"

    async def clear(self, id: str) -> bool:
        """For `devlet clear`: drop the holds that stopped drivers have on a device. False if there were none."""
        dropped = False
        while (
            blocker := self._ownership.blocking_holds().get(id)
        ) and blocker.driver in self._summaries.stopped_drivers():
            if await self._pods.running(blocker.hold.pod_uids):
                raise Failure(f"device {id} cannot be cleared: {blocker}; end that pod first")
            self._summaries.forget(str(blocker.driver), blocker.hold.__eq__)
            self._changed.notify()
            dropped = True
        return dropped

    async def _forget_ended_holders(self) -> None:
        """Drop a stopped driver's holds whose pods have ended, since that driver cannot do so itself."""
        stopped = [
            (driver, hold) for driver in self._summaries.stopped_drivers() for hold in self._summaries.others[driver]
        ]
        endable = [(driver, hold) for driver, hold in stopped if _ends_with_its_pods(hold)]
        running = await self._pods.running({uid for _, hold in endable for uid in hold.pod_uids}) if endable else set()
        ended = {(d, hold) for d, hold in endable if running is not None and running.isdisjoint(hold.pod_uids)}
        # A pod that has only just been given its device does not run either, so it must be seen stopped twice.
        for driver, hold in ended & self._seen_stopped:
            log.info("%s has stopped, so device %s of %s is no longer held", hold.holder, hold.device, driver)
            self._summaries.forget(driver, hold.__eq__)
            self._changed.notify()
        self._seen_stopped = ended

    async def run(self, folders: FolderEvents, when_freed: Callable[[], None] | None = None) -> None:
        """`when_freed` is called when the other drivers no longer hold some hardware that they held."""
        held: set[str] = set()

        def read(_: object = None) -> None:
            nonlocal held
            if self._summaries.read():
                self._changed.notify()
            if when_freed:
                holds = itertools.chain(*self._summaries.others.values())
                before, held = held, {name for hold in holds if not hold.waiting for name in hold.occupies}
                if before - held:
                    when_freed()

        def may_end_unnoticed() -> bool:
            return any(map(_ends_with_its_pods, itertools.chain(*self._summaries.others.values())))

        with folders.subscribe([self._summaries.folder], read), self._changed.calling(self._ownership.try_to_publish):
            while True:
                read()
                self._ownership.try_to_publish()
                await self._forget_ended_holders()
                # No event announces that another agent has stopped, so its holds are polled, but only if it has some.
                await self._changed.until(may_end_unnoticed, self._timing.sweep)
                if may_end_unnoticed():
                    await asyncio.sleep(self._timing.holder_poll * _POLLS_APART)
