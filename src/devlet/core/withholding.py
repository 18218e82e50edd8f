"""Keeps a device off offer while a new holder could not get it promptly.

Under the Device Plugin API the kubelet admits no other pod while Allocate waits, and a refused pod fails for good, so
its controller makes another at once (pkg/kubelet/cm/devicemanager/manager.go). One device that stays on offer and
cannot be granted therefore stalls every pod on the node, or leaves hundreds of failed ones.

Withholding only steers Kubernetes, and no guarantee depends on it. It takes nothing from a holder, it ends by itself,
and it is kept in memory only.
"""

import asyncio
import contextlib
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from devlet.core.failed_bindings import FailedBindings
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.record import Record
from devlet.core.timing import Timing
from devlet.model.allocation import DRA
from devlet.platform.signal import Signal

log = logging.getLogger(__name__)

# These are public, as the values of a metric's label.
SLOW_RELEASE, SLOW_HOOK, FAILED_PREPARE, DISK = CAUSES = ("slow-release", "slow-hook", "failed-prepare", "disk")

# Once this many devices of a resource have failed in a row, the cause is probably not in the devices.
_DEVICES_IN_A_ROW = 3
# A pause is at least this many times as long as the failed call kept the kubelet from admitting other pods.
_PAUSE_PER_SECOND_WAITED = 10


class Withheld(NamedTuple):
    cause: str
    reason: str


class _Pause(NamedTuple):
    reason: str
    seconds: float
    timer: asyncio.TimerHandle


class _Pauses:
    """Pauses by name. Each is twice as long as the last of that name, until `forget`."""

    def __init__(self, timing: Timing, changed: Signal) -> None:
        self._timing = timing
        self._changed = changed
        self.latest: dict[str, _Pause] = {}
        self.running: dict[str, _Pause] = {}

    def begin(self, name: str, reason: str, at_least: float) -> None:
        if name in self.running:
            return
        doubled = 2 * self.latest[name].seconds if name in self.latest else self._timing.first_pause
        seconds = min(max(doubled, at_least), self._timing.longest_pause)
        timer = asyncio.get_running_loop().call_later(seconds, self._end, name)
        self.latest[name] = self.running[name] = _Pause(f"{reason}; it is withheld for {seconds:.0f} s", seconds, timer)
        self._changed.notify()

    def _end(self, name: str) -> None:
        if pause := self.running.pop(name, None):
            pause.timer.cancel()
        self._changed.notify()

    def forget(self, name: str) -> None:
        if self.latest.pop(name, None):
            self._end(name)


class Withholding:
    def __init__(self, inventory: Inventory, ledger: Ledger, timing: Timing, changed: Signal) -> None:
        self._inventory = inventory
        self._ledger = ledger
        self.timing = timing
        self._changed = changed
        self.disk_problem: str | None = None
        """Why no grant can be recorded. `follow_disk` resets it."""
        self.disk_failed = Signal()
        self.slow_releases: set[Record] = set()
        self._slow_hooks: set[Record] = set()
        self._release_timers: dict[Record, asyncio.TimerHandle] = {}
        self._device_pauses, self._resource_pauses = _Pauses(timing, changed), _Pauses(timing, changed)
        self.failed_bindings = FailedBindings(ledger, timing, changed)
        self._failed_in_a_row: dict[str, set[str]] = defaultdict(set)
        """By resource, the devices that have failed since any of its devices was prepared."""
        self._working: set[str] = set()
        """The devices whose last prepare succeeded."""
        self._failed_claims: dict[Record, str] = {}
        self._failed_together: set[str] = set()
        """The devices whose last failure was that of a limit for several, so that any of them may be good."""

    def devices(self, *, but: str = "") -> dict[str, Withheld]:
        """The withheld devices by id, leaving out what the allocation with the id `but` holds or causes."""
        found: dict[str, Withheld] = {}
        present = self._inventory.snapshot.devices
        for resource, pause in self._resource_pauses.running.items():
            untried = (id for id, each in present.items() if each.resource == resource and id not in self._working)
            found |= dict.fromkeys(untried, Withheld(FAILED_PREPARE, pause.reason))
        for record in self._slow_hooks:
            # During a pod's own Allocate no other pod is admitted. The next would find the device still withheld.
            if record.id != but and record.api == DRA:
                found |= dict.fromkeys(record.shares, Withheld(SLOW_HOOK, f"a hook for {record.holder} is slow"))
        for record in self.slow_releases:
            for id in record.shares:
                # Hooks on one device run one at a time. Between two attempts, the device's other shares can be granted.
                if record in self._slow_hooks or self._free_shares(id, self._ledger.holders(id), but) <= 0:
                    found[id] = Withheld(SLOW_RELEASE, self.slow_release_reason(record))
        found |= {id: Withheld(FAILED_PREPARE, pause.reason) for id, pause in self._device_pauses.running.items()}
        if self.disk_problem:
            found |= dict.fromkeys(present, Withheld(DISK, self.disk_problem))
        return {id: why for id, why in found.items() if self._could_be_offered(id, but)}

    def _free_shares(self, id: str, holders: Collection[Record], but: str) -> int:
        device = self._inventory.snapshot.devices.get(id)
        return device.shares - sum(record.shares[id] for record in holders if record.id != but) if device else 0

    def _could_be_offered(self, id: str, but: str) -> bool:
        return self._free_shares(id, [record for record in self._ledger.holders(id) if not record.releasing], but) > 0

    def slow_release_reason(self, record: Record) -> str:
        return f"its release from {record.holder} has taken over {self.timing.prompt:g} s"

    def from_claims(self) -> set[str]:
        """The ids that leave the ResourceSlices.

        A claim can wait its turn behind another's hook at no cost. A failed claim is not replaced at once either, so a
        failed prepare keeps a device from claims only if that device is surely the cause and has no other shares.
        """

        def may_work(id: str) -> bool:
            return id in self._failed_together or self._inventory.snapshot.devices[id].shares > 1

        withheld = ((id, why.cause) for id, why in self.devices().items())
        ids = {id for id, cause in withheld if not (cause == SLOW_HOOK or (cause == FAILED_PREPARE and may_work(id)))}
        return ids | self.failed_bindings.hidden().keys()

    def from_either_api(self) -> dict[str, Withheld]:
        """What an operator is shown: `devices`, and those that a limit can still get."""
        hidden = self.failed_bindings.hidden()
        return {id: Withheld(FAILED_PREPARE, reason) for id, reason in hidden.items()} | self.devices()

    def counts(self) -> Counter[str]:
        """How many devices are withheld for each cause."""
        return Counter(why.cause for why in self.from_either_api().values())

    def suspects(self) -> set[str]:
        """The devices whose last prepare failed. Once they are on offer again, they are the last choice."""
        return set(self._device_pauses.latest)

    def pauses_end_at(self) -> float:
        """On the event loop's clock. 0 if no failed prepare withholds anything."""
        pauses = *self._device_pauses.running.values(), *self._resource_pauses.running.values()
        return max([self.failed_bindings.end_at(), *(pause.timer.when() for pause in pauses)])

    def _slow_soon(self, slow: set[Record], record: Record) -> asyncio.TimerHandle:
        def mark() -> None:
            slow.add(record)
            self._changed.notify()

        return asyncio.get_running_loop().call_later(self.timing.prompt, mark)

    @contextlib.contextmanager
    def timing_hook(self, record: Record) -> Iterator[None]:
        """Wrap the time in which a hook keeps other hooks from the record's devices."""
        timer = self._slow_soon(self._slow_hooks, record)
        try:
            yield
        finally:
            timer.cancel()
            if record in self._slow_hooks:
                self._slow_hooks.remove(record)
                self._changed.notify()

    def note_release_begun(self, record: Record) -> None:
        if record not in self._release_timers:
            self._release_timers[record] = self._slow_soon(self.slow_releases, record)
        if reason := self._failed_claims.pop(record, None):
            self.note_failure(record, reason)

    def note_release_ended(self, record: Record) -> None:
        if timer := self._release_timers.pop(record, None):
            timer.cancel()
        self.slow_releases.discard(record)

    def note_claim_failure(self, record: Record, reason: str) -> None:
        """A claim keeps its devices while the kubelet retries, so their pause begins only with its release.

        A claim's author must not be able to withhold a device from others. So a failure does not count if the claim's
        parameters or its number of devices may have caused it, or if the device is shared.
        """
        requests = self._ledger.of_claim(record.dra.claim.uid) if record.dra.claim else [record]
        if not record.dra.set_by_claim and [device.shares for each in requests for device in each.devices] == [1]:
            self._failed_claims[record] = reason

    def note_failure(self, record: Record, reason: str, waited: float = 0) -> None:
        """Pause the record's devices. The failure kept the kubelet from admitting other pods for `waited` seconds."""
        # The size of a request may be what failed. Its pod must not take more off offer than it could have held.
        if len(record.slots) > 1 and any(record.shares[device.id] < device.shares for device in record.devices):
            return
        at_least = waited * _PAUSE_PER_SECOND_WAITED
        self._failed_together -= record.shares.keys()
        if len(record.slots) > 1:
            self._failed_together |= record.shares.keys()
        log.warning("%s gets no new holder for a while, because its prepare failed", ", ".join(record.shares))
        for device in record.devices:
            self._working.discard(device.id)
            self._device_pauses.begin(device.id, f"its prepare failed: {reason}", at_least)
            # A pod that asks for one slot has no say in its allocation, so the fault is the node's.
            if record.api != DRA and len(record.slots) == 1:
                self._failed_in_a_row[device.resource].add(device.id)
                if (count := len(self._failed_in_a_row[device.resource])) >= _DEVICES_IN_A_ROW:
                    why = f"the prepare of {count} devices of its resource failed in a row: {reason}"
                    self._resource_pauses.begin(device.resource, why, at_least)

    def note_success(self, record: Record) -> None:
        self._failed_claims.pop(record, None)
        for id in record.shares:
            self._working.add(id)
            self.clear(id)

    def clear(self, id: str) -> bool:
        """Forget the failures of the device and of its resource. False if they did not withhold it."""
        resource = device.resource if (device := self._inventory.snapshot.devices.get(id)) else ""
        was_paused = id in self._device_pauses.running or resource in self._resource_pauses.running
        was_paused |= self.failed_bindings.clear(id)
        self._failed_in_a_row.pop(resource, None)
        self._failed_together.discard(id)
        self._device_pauses.forget(id)
        self._resource_pauses.forget(resource)
        return was_paused

    def note_disk(self, problem: str | None) -> None:
        """The first error is kept, because it names the write that a pod needed."""
        if bool(problem) != bool(self.disk_problem):
            self.disk_problem = problem
            if problem:
                log.error("every free device is withheld: %s", problem)
                self.disk_failed.notify()
            else:
                log.info("the disk can be written again")
            self._changed.notify()
