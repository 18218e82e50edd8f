"""A kubelet, an operator and bad luck, acting in any order on the life cycle. `Hardware` is the judge."""

import contextlib
import itertools
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import devlet
from devlet.core.record import DraDetails, Record
from devlet.model.allocation import DEVICE_PLUGIN, DRA, Claim
from devlet.model.errors import Failure
from tests.proofs.hardware import SHARES, Hardware
from tests.proofs.stepping import Agent, Disk

CALL_SECONDS = 5
# Syncs cost nothing there, and `Disk` decides what a power cut keeps.
MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None

devices = st.sampled_from(["s", "a", "b"])
# The devices of each request.
shapes = st.sampled_from([["s"], ["a"], ["b"], ["ab"], ["sa"], ["ss"], ["s", "s"], ["a", "bs"], ["a", "a"]])
picks = st.integers(0, 5)
hooks = st.sampled_from(["prepare", "release"])


@dataclass(eq=False)
class Pod:
    name: str
    api: str
    requests: list
    admin: bool = False
    admitted: bool = True
    ended: bool = False
    calls: list = field(default_factory=list)

    @property
    def ids(self):
        return [f"{self.name}-{number}" for number in range(len(self.requests))]

    def wanted(self):
        claim = Claim("default", self.name, self.name) if self.api == DRA else None
        slots = [{f"{device}::{n}": device for n, device in enumerate(request)} for request in self.requests]
        return [
            Record(id=id, api=self.api, slots=each, dra=DraDetails(claim=claim, admin=self.admin))
            for id, each in zip(self.ids, slots, strict=True)
        ]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self._folder = tempfile.TemporaryDirectory(dir=MEMORY)
        self._numbers = itertools.count()
        self.disk = Disk(Path(self._folder.name))
        self.hardware = Hardware()
        self.pods = []
        self.boot = 0
        self.sound = True
        self.agent = Agent(self.hardware.driver(), self.disk, f"boot-{self.boot}")

    # What the two fronts do

    @property
    def lifecycle(self):
        return self.agent.lifecycle

    def _deadline(self):
        return self.agent.loop.time() + CALL_SECONDS

    def _records(self, pod):
        return [record for id in pod.ids if (record := self.agent.ledger.records.get(id))]

    async def _start(self, pod):
        with contextlib.suppress(Failure):
            await self.lifecycle.prepare(pod.wanted(), self._deadline(), wait_if_held=True)
            for id, request in zip(pod.ids, pod.requests, strict=True):
                if not pod.admin:
                    self.hardware.start_container(id, Counter(request))

    async def _admit(self, pod):
        """An init container's Allocate comes first, and the next container's adds to it."""
        [request] = pod.requests
        try:
            for size in range(1, len(request) + 1):
                pod.requests = [request[:size]]
                await self.lifecycle.prepare(pod.wanted(), self._deadline(), wait_if_held=False)
        except Failure:
            pod.ended = True
            await self._release(pod)
        else:
            pod.admitted = True
            await self._start(pod)

    async def _release(self, pod):
        for id in pod.ids:
            self.agent.admission.unreserve(id)
        with contextlib.suppress(Failure):
            await self.lifecycle.release(self._records(pod), self._deadline())
            left = self.hardware.uses.keys() & pod.ids
            self.hardware.require(not left or not pod.ended, f"guarantee 2: {left} is reported released, and is not")

    def _call(self, pod, call):
        pod.calls.append(self.agent.start(call))

    def _pick(self, pick, fits=lambda pod: True):
        pods = [pod for pod in reversed(self.pods) if fits(pod)]
        return [pods[pick % len(pods)]] if pods else []

    def _end(self, pod):
        pod.ended = True
        for call in pod.calls:
            call.cancel()
        for id in pod.ids:
            self.hardware.containers.pop(id, None)
        self._call(pod, self._release(pod))

    @initialize(requests=shapes, trouble=st.sampled_from([None, "slow", devlet.NotYet, OSError]), hook=hooks)
    def begin_with_a_holder(self, requests, trouble, hook):
        """So that the steps are spent on overlaps, and not on getting to one."""
        self.prepare(requests)
        self.agent.settle()
        if trouble == "slow":
            self.slow_down_or_speed_up(hook)
        elif trouble:
            self.break_or_mend(hook, trouble)

    # The kubelet

    @rule(requests=shapes, admin=st.sampled_from([False, False, False, True]))
    def prepare(self, requests, admin=False):
        self.pods.append(pod := Pod(f"claim{next(self._numbers)}", DRA, requests, admin))
        self._call(pod, self._start(pod))

    @rule(request=st.sampled_from(["s", "a", "b", "ab", "sa", "ss"]))
    def allocate(self, request):
        self.pods.append(pod := Pod(f"pod{next(self._numbers)}", DEVICE_PLUGIN, [request], admitted=False))
        self._call(pod, self._admit(pod))

    @precondition(lambda self: self.pods)
    @rule(pick=picks)
    def ask_again(self, pick):
        """A retry, a duplicate call, a restarted container, or a later pod for a claim that was unprepared."""
        for pod in self._pick(pick, lambda pod: pod.api == DRA or (pod.admitted and not pod.ended)):
            pod.ended = False
            self._call(pod, self._start(pod))

    @precondition(lambda self: self.pods)
    @rule(pick=picks)
    def end_pod(self, pick):
        for pod in self._pick(pick, lambda pod: not pod.ended):
            self._end(pod)

    @precondition(lambda self: any(pod.ended for pod in self.pods))
    @rule(pick=picks)
    def unprepare_again(self, pick):
        for pod in self._pick(pick, lambda pod: pod.ended):
            self._end(pod)

    # The hardware, the disk and the clock

    @rule(hook=hooks, error=st.sampled_from([devlet.NotYet, devlet.Rejected, OSError]))
    def break_or_mend(self, hook, error):
        self.hardware.errors[hook] = None if self.hardware.errors[hook] else error

    @rule(hook=hooks)
    def slow_down_or_speed_up(self, hook):
        self.hardware.slow ^= {hook}

    @precondition(lambda self: self.hardware.gates)
    @rule(pick=picks)
    def let_a_hook_go(self, pick):
        self.hardware.gates.pop(pick % len(self.hardware.gates)).set_result(None)

    @rule(device=devices)
    def plug_or_unplug(self, device):
        self.hardware.present ^= {device}
        self.agent.discover()

    @rule(commits=st.sampled_from([None, 0, 1, 2]), full=st.sampled_from([False, False, True]))
    def change_disk(self, commits, full):
        self.disk.commits_left, self.disk.full = commits, full

    @rule(seconds=st.sampled_from([1, 6, 20]))
    def wait(self, seconds):
        self.agent.loop.now += seconds

    # The operator and the agent

    @precondition(lambda self: self.agent.usage.out_of_service_ids())
    @rule(pick=picks)
    def clear(self, pick):
        broken = sorted(self.agent.usage.out_of_service_ids())
        device = broken[pick % len(broken)]

        async def clear():
            # The operator reads whose release has failed in `devlet status`, and undoes that by hand.
            failing = {record.id for record in self.agent.ledger.holders(device) if record.release_error}
            self.hardware.vouch_for(device, failing)
            with contextlib.suppress(Failure):
                await self.lifecycle.clear(device)

        self.agent.start(clear())

    @rule(reboot=st.booleans())
    def crash(self, reboot):
        self.hardware.lose_agent()
        self.agent.die(power_cut=reboot)
        if reboot:
            self.boot += 1
            self.hardware.lose_power()
        self.disk.commits_left = None
        self.agent = Agent(self.hardware.driver(), self.disk, f"boot-{self.boot}")
        for pod in self.pods:
            pod.calls.clear()
            pod.ended |= not pod.admitted  # a failed Allocate is final

    @precondition(lambda self: self.hardware.containers)
    @rule(pick=picks, commits=st.integers(0, 2), reboot=st.booleans(), same=st.booleans())
    def crash_between_two_pods(self, pick, commits, reboot, same):
        """The next pod wants the same devices, perhaps by the same claim. Single steps seldom line this up."""
        for pod in self._pick(pick, lambda pod: pod.ids[0] in self.hardware.containers):
            self.disk.commits_left = commits
            self._end(pod)
            self.agent.settle()
            self.crash(reboot)
            if same and pod.api == DRA:
                pod.ended = False
                self._call(pod, self._start(pod))
            else:
                self.prepare(pod.requests)

    # The guarantees

    @invariant()
    def hardware_has_no_complaint(self):
        self.sound = False
        self.agent.settle()
        assert not self.hardware.violations, self.hardware.violations
        self.sound = True

    def _mend_and_end_everything(self):
        hardware = self.hardware
        hardware.errors, hardware.slow = dict.fromkeys(hardware.errors), set()
        self.change_disk(commits=None, full=False)
        while hardware.gates:
            self.let_a_hook_go(0)
        for pod in self.pods:
            self._end(pod)
        for _ in range(3):
            self.hardware_has_no_complaint()
            self.wait(20)

    def teardown(self):
        try:
            if self.sound:
                self._mend_and_end_everything()
                hardware = self.hardware
                assert not hardware.uses, "guarantee 2: what prepare began was never released"
                dirty = {id for id, now in hardware.condition.items() if now != "wiped"} - hardware.excused
                assert not dirty, "guarantee 4: the last holder's release did not get to reset the device"
                assert not self.disk.rows(), "records are left"

                hardware.present = set(SHARES)
                self.agent.discover()
                self.allocate("".join(id * shares for id, shares in SHARES.items()))
                self.hardware_has_no_complaint()
                assert hardware.containers, "not every device is back in service"
        finally:
            self.agent.die()
            self._folder.cleanup()
