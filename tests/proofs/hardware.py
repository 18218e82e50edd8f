"""Pretend devices that judge what is done to them. They know nothing of devlet's records."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass, field

import devlet
from devlet.core.database import LedgerError

SHARES = {"a": 1, "b": 1, "s": 2}


@dataclass
class Use:
    """What prepare has begun for one allocation, and release has not yet undone."""

    devices: set = field(default_factory=set)
    token: int | None = None
    """What the hook last stored in `state`."""
    prepared: set = field(default_factory=set)
    """The devices that a prepare has finished for, in this boot."""
    promised: set = field(default_factory=set)
    """Those of them that the kubelet has been told are ready."""


class Hardware:
    def __init__(self):
        self.violations = []
        self.present = set(SHARES)
        self.condition = dict.fromkeys(SHARES, "wiped")
        self.uses = {}
        self.containers = {}
        """By allocation, how many shares of each device its running container has."""
        self.at_work = set()
        self.excused = set()
        """Devices that an operator has vouched for."""
        self.errors = {"prepare": None, "release": None}
        self.slow = set()
        self.gates = []
        self._tokens = itertools.count()

    def require(self, condition, violation):
        """Noted and not raised, as the life cycle would take an exception for a failing hook."""
        if not condition:
            self.violations.append(violation)

    def users(self, device):
        return [id for id, shares in self.containers.items() if device in shares]

    def start_container(self, id, shares):
        use = self.uses.get(id, Use())
        self.containers[id] = shares
        for device in shares:
            held = sum(each[device] for each in self.containers.values())
            self.require(held <= SHARES[device], f"guarantee 1: {device} is in {self.users(device)}")
            self.require(device in use.prepared, f"guarantee 3: {id} starts unprepared on {device}")
            ready = self.condition[device] == "ready" or device in self.excused
            self.require(ready, f"guarantee 3: {id} starts on {device}, which is {self.condition[device]}")
        use.promised |= set(shares)

    def vouch_for(self, device, releasing):
        self.excused.add(device)
        for id in releasing & self.uses.keys():
            self.uses[id].devices.discard(device)
            if not self.uses[id].devices:
                del self.uses[id]

    def lose_agent(self):
        """Hooks that were at a gate stay half done."""
        self.at_work.clear()
        self.gates.clear()

    def lose_power(self):
        self.containers.clear()
        for use in self.uses.values():
            use.prepared, use.promised = set(), set()
        self.condition = {id: "wiped" if now == "wiped" else "stale" for id, now in self.condition.items()}

    async def _work(self, hook, allocation, outcome):
        devices = {device.id for device in allocation.devices}
        self.require(not devices & self.at_work, f"guarantee 4: {hook} overlaps another hook on {devices}")
        self.at_work |= devices
        for device in allocation.exclusive:
            self.require(not self.users(device.id), f"guarantee 4: {hook} resets {device.id} under a container")
            self.condition[device.id] = "half done"
        if hook in self.slow:
            self.gates.append(asyncio.get_running_loop().create_future())
            await self.gates[-1]
        self.at_work -= devices
        if error := self.errors[hook]:
            raise error("as the test asked")
        for device in allocation.exclusive:
            self.condition[device.id] = outcome
            self.excused.discard(device.id)

    async def prepare(self, allocation):
        devices = {device.id for device in allocation.devices}
        use = self.uses.setdefault(allocation.id, Use())
        self.require(not devices <= use.promised, f"guarantee 3: {allocation.id} is prepared twice in one boot")
        use.devices |= devices
        begun = Counter(device for each in self.uses.values() for device in each.devices)
        for device in devices:
            self.require(begun[device] <= SHARES[device], f"guarantee 1 or 4: {device} is prepared before its release")
        self._check_state(use, allocation)
        await self._work("prepare", allocation, "ready")
        # Last, as this write would stand in for a missing one before the hook.
        self._store(use, allocation)
        use.prepared |= devices

    def _store(self, use, allocation):
        token = next(self._tokens)
        try:
            allocation.state["token"] = token
        except LedgerError:
            use.token = None
            raise
        use.token = token

    def _check_state(self, use, allocation):
        kept = use.token is None or allocation.state.get("token") == use.token
        self.require(kept, f"guarantee 2: {allocation.id} has lost its state")

    async def release(self, allocation):
        self.require(allocation.id not in self.containers, f"guarantee 4: {allocation.id} is released while it runs")
        use = self.uses.get(allocation.id, Use())
        use.prepared, use.promised = set(), set()
        self._check_state(use, allocation)
        await self._work("release", allocation, "wiped")
        use.devices -= {device.id for device in allocation.devices}
        if not use.devices:
            self.uses.pop(allocation.id, None)

    def driver(self):
        hardware = self

        class Judged(devlet.Driver):
            name = "judged.example.com"

            def discover(self):
                return [devlet.Device(id, "board", shares=SHARES[id]) for id in sorted(hardware.present)]

            async def prepare(self, allocation):
                await hardware.prepare(allocation)

            async def release(self, allocation):
                await hardware.release(allocation)

        return Judged()
