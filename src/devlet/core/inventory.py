"""Runs a driver's `discover` hook, and keeps the devices that it last found.

The result is a snapshot, which is replaced as a whole, so a reader never sees half of a change. If `discover` fails,
the last good snapshot stays. Only one run is under way at a time, so a hook that hangs costs one thread.

A reload of the config does not take devices from the pods that have them. For as long as such an allocation exists, a
copy of the driver with the old settings is also asked for its devices.
"""

import copy
import functools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import msgspec

from devlet.core.device_nodes import DeviceFiles, NodeTest, is_device_node, with_hardware_names
from devlet.core.hooks import Hooks
from devlet.core.snapshot import Snapshot, closed_devices, examine, is_unchanged, on_offer
from devlet.core.timing import Timing
from devlet.model.checks import as_text
from devlet.model.device import Device
from devlet.model.driver import Driver
from devlet.model.edits import OciHook
from devlet.model.errors import Failure
from devlet.model.namespaces import AllowedNamespaces
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff, in_thread, unexpected

log = logging.getLogger(__name__)


class DiskCheck(Protocol):
    """Withholds the disks that are in use. The agent implements this, because it needs the API server."""

    devices: frozenset[str]
    """The ids of the devices that are disks."""
    afresh: bool
    """Set this to make the next check use nothing from a cache."""

    async def check(
        self, found: Sequence[object], *, for_holders: bool
    ) -> tuple[Sequence[object], dict[str, tuple[OciHook, ...]]]: ...


async def discover(
    driver: Driver[Any],
    hooks: Hooks,
    known: Snapshot | None = None,
    guard: DiskCheck | None = None,
    *,
    for_holders: bool = False,
    is_node: NodeTest = is_device_node,
) -> Snapshot:
    found = await hooks.call(driver.discover)
    if not isinstance(found, Iterable) or isinstance(found, str | bytes):
        raise TypeError(f"discover must yield its devices or return a list of them, not {found!r:.60}")
    start_checks: dict[str, tuple[OciHook, ...]] = {}
    if guard:
        found, start_checks = await guard.check(list(found), for_holders=for_holders)

    def check() -> Snapshot:
        usable = DeviceFiles(driver.host, is_node).screened(found)
        items, fixed = with_hardware_names(usable, driver.host), driver.fixed_resources
        fixed_resources = [fixed] if isinstance(fixed, str) else list(fixed or ())
        if known and is_unchanged(items, fixed_resources, known):
            return known
        return examine(items, fixed_resources, known.devices if known else None)

    snapshot = await in_thread(check)
    return snapshot if snapshot.start_checks == start_checks else replace(snapshot, start_checks=start_checks)


class _EarlierConfig(msgspec.Struct, eq=False):
    """The driver as it was configured before a reload. It is kept for the allocations that existed then."""

    driver: Driver[Any]
    allocations: set[str] | None
    """Their ids. None until `discover` succeeds with the new settings, as the old devices are on offer till then."""
    snapshot: Snapshot
    allowed: AllowedNamespaces


class Inventory:
    def __init__(self, driver: Driver[Any], hooks: Hooks, timing: Timing, is_node: NodeTest = is_device_node) -> None:
        self._discover = functools.partial(discover, is_node=is_node)
        self._driver = driver
        self._hooks = hooks
        self._timing = timing
        self.snapshot = Snapshot()
        """The devices that are on offer."""
        self.known = False
        """True once `discover` has succeeded. Until then, an empty snapshot does not mean that there are no devices."""
        self.error: str | None = None
        self.stale = Signal()
        """Notify this to have `discover` run again."""
        self.changed = Signal()
        self.ran = Signal()
        """Notified at the end of every run, even one that failed or changed nothing."""
        self._uses = 0
        """How many of the notifications of `stale` came from a waiting pod, and not from a hardware event."""
        self.begun = 0
        """How many runs have begun. `ran.count` says how many have ended."""
        self.running_since: float | None = None
        self._earlier: list[_EarlierConfig] = []
        self._reconfigured: tuple[Any, bool] | None = None
        self._retired = False
        self.guard: DiskCheck | None = None
        """This is set only once all holders are known, because an unknown holder's disk looks like one in other use."""
        self.allocations: Collection[str] = ()
        """The ids of the allocations that exist, as a live view."""
        self.allowed = AllowedNamespaces()
        self._found = Snapshot()
        """What `discover` last gave. `snapshot` is this without the devices that no namespace may use."""
        self._allowed_when_found = self.allowed
        self._closed: dict[str, str] = {}
        self._withheld: dict[str, str] = {}
        self._is_held: Callable[[str], object] = lambda _: True

    def restrict(self, allowed: AllowedNamespaces) -> None:
        """Apply a config's `allowedNamespaces`. A refusal applies at once, and a permission after the next run."""
        if allowed != self.allowed:
            self.allowed = allowed
            if self.known:
                self._swap_in(self._found)
                self.stale.notify()

    def withhold_closed(self, is_held: Callable[[str], object]) -> None:
        """Take the devices that no namespace may use off offer. Call this whenever the holders change.

        A held device stays, so that its holder's containers can restart. Until the first call every device stays, so
        that the holders that the kubelet knows of can be adopted.
        """
        self._is_held = is_held
        if self._to_withhold() != self._withheld:
            self._swap_in(self._found)

    def _to_withhold(self) -> dict[str, str]:
        return {id: reason for id, reason in self._closed.items() if not self._is_held(id)}

    def _swap_in(self, found: Snapshot) -> None:
        closed = closed_devices(found, self.allowed)
        for id in sorted(closed.keys() - self._closed.keys()):
            log.warning("device %s is offered to nobody: %s", id, closed[id])
        self._found, self._closed = found, closed
        self._withheld = self._to_withhold()
        self.snapshot = on_offer(found, self.allowed, self._withheld)
        self.changed.notify()

    def namespace_rules(self, allocation: str, resource: str) -> list[AllowedNamespaces]:
        """The `allowedNamespaces` rules for a new holder of the resource. Its namespace must pass all of them.

        An edit that removes or renames a resource removes its key too. That must not open the resource, whose devices
        stay until `discover` has run with the new settings, and after that for the allocations that have them.
        """
        rules = [self.allowed, self._allowed_when_found]
        earlier = [each.allowed for each in self._earlier if allocation in (each.allocations or ())]
        if earlier and all(device.resource != resource for device in self._found.devices.values()):
            rules += earlier
        return rules

    def reconfigure(self, settings: Any, retired: bool = False) -> None:
        """Use these settings from the next run on. A `retired` driver offers nothing, and only serves its holders."""
        self._reconfigured = settings, retired
        self.stale.notify()

    @property
    def names_hardware(self) -> bool:
        """True if any device names its hardware, under the present config or an earlier one."""
        return any(
            each.names_hardware or each.displaced for each in (self.snapshot, *(e.snapshot for e in self._earlier))
        )

    def for_allocation(self, id: str) -> Snapshot:
        """The devices according to the config that this allocation was made under, even if a reload has replaced it."""
        return next((each.snapshot for each in self._earlier if id in (each.allocations or ())), self.snapshot)

    async def before_use(self, deadline: float) -> None:
        """Call this before a container gets a device. It runs `discover` if the driver asks for that or has a disk."""
        if self._driver.discover_before_use or (self.guard and self.guard.devices):
            await self.run_again(deadline)

    def all_found(self) -> list[Device]:
        """Every device of the last run, including those that are not on offer."""
        return [*self._found.devices.values(), *self._found.displaced.values()]

    def has_disk(self, id: str) -> bool:
        return self.guard is not None and id in self.guard.devices

    async def before_grant_of_disk(self, deadline: float) -> None:
        """Check the free disks again, with nothing taken from a cache."""
        if self.guard:
            self.guard.afresh = True
        await self.run_again(deadline)

    async def run_again(self, deadline: float) -> None:
        """Wait for a whole run that begins after this call."""
        needed = self.begun + 1
        self._uses += 1
        self.stale.notify()
        if not await self.ran.until(lambda: self.ran.count >= needed, deadline - time.monotonic()) or self.error:
            raise Failure(f"cannot check the devices: {self.error or 'discover is still running'}")

    async def refresh(self) -> None:
        self.begun += 1
        self.running_since, allowed = time.monotonic(), self.allowed
        if self._reconfigured:
            # The copy keeps the old settings, and so finds the old holders' devices for as long as they have them.
            self._earlier.append(_EarlierConfig(copy.copy(self._driver), None, self._found, self._allowed_when_found))
            (self._driver.settings, self._retired), self._reconfigured = self._reconfigured, None
        for earlier in self._earlier:
            if earlier.allocations:
                earlier.allocations = {id for id in earlier.allocations if id in self.allocations}
        self._earlier = [earlier for earlier in self._earlier if earlier.allocations != set()]
        try:
            snapshot = (
                Snapshot()
                if self._retired
                else await self._discover(self._driver, self._hooks, self._found, self.guard)
            )
            earlier_snapshots = [
                await self._discover(earlier.driver, self._hooks, guard=self.guard, for_holders=True)
                for earlier in self._earlier
            ]
        except Exception as error:
            if as_text(error) != self.error:
                self.error = as_text(error)
                log.error("discover failed; the last good inventory stays: %s", self.error, exc_info=unexpected(error))
        else:
            self.error, self._allowed_when_found = None, allowed
            for earlier in self._earlier:
                if earlier.allocations is None:
                    earlier.allocations = set(self.allocations)
            before = [self._found, *(earlier.snapshot for earlier in self._earlier)]
            if not self.known or [snapshot, *earlier_snapshots] != before:
                self._log_changes(snapshot)
                self.known = True
                for earlier, found in zip(self._earlier, earlier_snapshots, strict=True):
                    earlier.snapshot = found
                self._swap_in(snapshot)
        self.running_since = None
        self.ran.notify()

    def _log_changes(self, new: Snapshot) -> None:
        old = self._found
        for warning in sorted(set(new.warnings) - set(old.warnings)):
            log.warning("%s", warning)
        for skipped in set(new.skipped) - set(old.skipped):
            log.debug("skipped %s: %s", skipped.name, skipped.reason)
        for device in new.devices.values():
            before = old.devices.get(device.id)
            if device.fault and (before is None or before.fault != device.fault):
                log.warning("device %s has a fault: %s", device.id, device.fault)
            elif before is not None and before.fault and not device.fault:
                log.info("device %s has recovered", device.id)
        if new.devices.keys() != old.devices.keys() or not self.known:
            gone = len(old.devices.keys() - new.devices.keys())
            log.info("discovered %d devices%s", len(new.devices), f"; {gone} went" if gone else "")

    async def run(self) -> None:
        backoff = Backoff(self._timing.first_retry, self._driver.rescan_seconds)
        while True:
            seen, uses = self.stale.count, self._uses
            await self.refresh()
            if not self.error:
                backoff.reset()
            await self.stale.wait(seen, backoff.next() if self.error else self._driver.rescan_seconds)
            if self.stale.count - seen > self._uses - uses:  # Only a hardware event may be part of a burst.
                await self.stale.quiet(self._timing.settle)
