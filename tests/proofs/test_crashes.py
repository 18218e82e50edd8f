"""A real agent process is killed at each step of a pod's life, and the next one must put things right."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import sqlite3
import sys
from pathlib import Path

import pytest

from devlet.agent.control import SOCKET_NAME, ask
from devlet.kubelet.server import ANSWER_MARGIN_SECONDS, RpcError
from devlet.sim import Node, PodFailure
from devlet.sim.waiting import PATIENCE_SECONDS, POLL_SECONDS
from tests.boards import NAME, ONE, RESOURCE, is_offered, request


class Life:
    """One node, and an agent that is started again when it has been killed."""

    driver = "Journalled"

    def __init__(self, launcher, node, fault):
        self._launcher, self.node, self._fault = launcher, node, fault
        self._folder = node.path(f"/var/lib/kubelet/plugins/{NAME}")
        self.journal, self.log = node.folder / "journal", node.folder / "log"
        self.kills = 0

    async def start_agent(self, kill_at=None):
        order = {"flags": self.node.flags(), "journal": str(self.journal), "log": str(self.log), "fault": self._fault}
        self._launcher.stdin.write(json.dumps({**order, "driver": self.driver, "kill_at": kill_at}).encode() + b"\n")
        self._pid = int(await self._launcher.stdout.readline())
        self._exit = asyncio.create_task(self._launcher.stdout.readline())

    async def stop_agent(self, number):
        if not self._exit.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)
        return int(await self._exit)

    async def until(self, condition=lambda status: True):
        """Wait for an agent that is ready, and whose status meets `condition`."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while True:
                if self._exit.done():
                    assert int(self._exit.result()) == -signal.SIGKILL
                    self.kills += 1
                    await self.node.until(lambda: not self.node.device_plugins.endpoints)
                    await self.start_agent()
                with contextlib.suppress(OSError):
                    status = await asyncio.to_thread(ask, self._folder / SOCKET_NAME, command="status")
                    if not status["problems"] and self.node.device_plugins.caught_up() and condition(status):
                        return
                await asyncio.sleep(POLL_SECONDS)

    async def attempt(self, call):
        """Whether it succeeded. Only a kill may make it fail."""
        await self.until()
        try:
            await call()
        except (PodFailure, RpcError):
            if self.kills or not (await asyncio.wait([self._exit], timeout=PATIENCE_SECONDS))[0]:
                raise
            return False
        return True

    async def insist(self, call):
        assert await self.attempt(call) or await self.attempt(call)

    async def until_free(self):
        await self.until(lambda status: status["devices"][0]["state"] == "free" and all(is_offered(self.node)))

    def create_pod(self, api):
        spec = {"claims": [self.node.claim(request("b0"))]} if api == "dra" else {"limits": ONE}
        return self.node.create_pod(**spec)

    async def _ask_again(self, pod):
        if "main" in pod.pids:
            self.node.exit_container(pod)
        for answer in (await self.node.dra.prepare(NAME, *pod.claims)).values() if pod.claims else ():
            assert not answer.error
        await self.node.sync_pod(pod)

    async def _rival_is_refused(self, api):
        if api == "dra":
            with pytest.raises(RpcError) as refusal:
                await self.node.device_plugins.allocate(RESOURCE, ["b0"])
            if "held by claim" not in str(refusal.value):
                raise refusal.value
            return
        claim, usual = self.node.allocate(self.node.claim(request("b0"))), self.node.dra.deadline
        self.node.dra.deadline = ANSWER_MARGIN_SECONDS + 0.05
        try:
            # On a busy machine, the time can run out before the claim has got as far as the device's holder.
            async with asyncio.timeout(PATIENCE_SECONDS):
                while "held by" not in (error := (await self.node.dra.prepare(NAME, claim))[claim.uid].error):
                    assert error
        finally:
            self.node.dra.deadline = usual
        await self.node.dra.unprepare(NAME, claim)
        self.node.delete_claim(claim)

    async def live(self, api, gives_up):
        """If `gives_up`, a pod whose start was cut short is deleted, and otherwise the kubelet tries again."""
        await self.until_free()
        pod = self.create_pod(api)
        if not await self.attempt(lambda: self.node.sync_pod(pod)) and pod.active and not gives_up:
            await self.insist(lambda: self.node.sync_pod(pod))
        if pod.pids:
            given = pod.main
            assert given.device_nodes["/dev/null"].host_path == "/dev/null"
            assert given.env["PREPARED_FOR"] in [step["id"] for step in self.steps("prepare ends")]
            await self.insist(lambda: self._rival_is_refused(api))
            await self.insist(lambda: self._ask_again(pod))
            assert (pod.main.env, pod.main.device_nodes) == (given.env, given.device_nodes)
            assert not self.steps("release begins"), "released while its pod runs"
        await self.insist(lambda: self.node.delete_pod(pod))
        await self.until_free()

    async def serve_next_pod(self, api):
        pod = await self.node.sync_pod(self.create_pod(api))
        await self.node.delete_pod(pod)
        await self.until_free()

    def steps(self, event=None):
        steps = map(json.loads, self.journal.read_text().splitlines())
        return [step for step in steps if event in (None, step["event"])]

    def check_journal(self):
        holder, states, unrecorded, finished = None, {}, None, set()
        for step in self.steps():
            id = step.get("id")
            match step["event"]:
                case "agent starts":
                    unrecorded = None
                case "prepare begins":
                    assert holder in (None, id), "prepared before the last holder's release"
                    assert id not in finished, "a finished prepare was repeated"
                    holder, unrecorded = id, None
                case "prepare ends":
                    states[id], unrecorded = {"undo": id}, id
                case "after commit":
                    finished.add(unrecorded)
                case "release begins":
                    assert holder in (None, id), "released under the next holder"
                    assert step["state"] == states.get(id, step["state"]), "released without its state"
                case "release ends":
                    holder = None
        assert holder is None, "prepared and never released"

    def check_nothing_is_left(self):
        places = (self.node.path("/var/lib/kubelet"), self.node.path(self.node.cdi_dir))
        left = {path.name for place in places for path in place.rglob("*") if not path.is_dir()}
        kubelets = {"kubelet.sock", "kubelet_internal_checkpoint", "dra_manager_state"}
        assert left - kubelets == {"ledger.db", "ledger.db-tally", "owner.lock"}
        assert not list(self._folder.glob("links/*"))
        with contextlib.closing(sqlite3.connect(self._folder / "ledger.db")) as ledger:
            assert not ledger.execute("SELECT id FROM allocations").fetchall()


class AttachedLife(Life):
    """The same for a driver with sandbox hooks. The runtime goes on while the agent is dead."""

    driver = "Attached"

    async def _start(self, pod):
        await self.node.sync_pod(pod)
        assert pod.sandbox.id in [step["sandbox"] for step in self.steps("attach ends")], "started unattached"

    async def live(self, api, gives_up):
        self.node.nri.request_seconds, self.node.sandboxes.gate_seconds = PATIENCE_SECONDS, 0
        await self.node.nri.start()
        await self.until_free()
        pod = self.create_pod(api)
        if not await self.attempt(lambda: self._start(pod)) and not gives_up:
            await self.insist(lambda: self._start(pod))
        assert not self.steps("detach begins"), "detached while its pod runs"
        await self.node.kill_sandbox(pod)
        await self.insist(lambda: self.node.delete_pod(pod))
        await self.until_free()

    def check_journal(self):
        super().check_journal()
        attached, states = set(), {}
        for step in self.steps():
            sandbox = step.get("sandbox")
            match step["event"]:
                case "attach begins":
                    attached.add(sandbox)
                case "attach ends":
                    states[sandbox] = {"undo": sandbox}
                case "detach begins":
                    assert step["state"] == states.get(sandbox, step["state"]), "detached without its state"
                case "detach ends":
                    attached.discard(sandbox)
                case "release begins":
                    assert not attached, "released before its detach"
        assert not attached


@pytest.fixture
async def run_life(tmp_path):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("DEVLET_", "KUBE", "NODE_NAME"))}
    pipe, repository, numbers = asyncio.subprocess.PIPE, Path(__file__).parents[2], itertools.count()
    argv = [sys.executable, "-m", "tests.proofs.doomed"]
    launcher = await asyncio.create_subprocess_exec(*argv, stdin=pipe, stdout=pipe, cwd=repository, env=env)

    async def run(api, kill_at=None, *, gives_up=False, fault=None, kind=Life):
        """The steps that the first pod's life took, and whether the agent was killed."""
        async with Node(tmp_path / str(next(numbers))) as node:
            life = kind(launcher, node, fault)
            await life.start_agent(kill_at)
            try:
                await life.live(api, gives_up)
                steps = [step["step"] for step in life.steps() if step["event"] != "agent starts"]
                if life.kills:
                    await life.serve_next_pod("device-plugin" if api == "dra" else "dra")
                assert await life.stop_agent(signal.SIGTERM) == 0
                life.check_journal()
                life.check_nothing_is_left()
            except BaseException as error:
                await life.stop_agent(signal.SIGKILL)
                error.add_note(f"killed at: {kill_at}\n{life.log.read_text()}\n{life.journal.read_text()}")
                raise
            return steps, life.kills

    yield run
    launcher.stdin.close()
    await launcher.communicate()


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("api", "gives_up"), [("dra", False), ("dra", True), ("device-plugin", False)], ids=["dra", "dra-deleted", "dp"]
)
async def test_agent_killed_at_any_step_is_recovered_from(run_life, api, gives_up):
    clean, _ = await run_life(api)
    assert {"before rename 2", "after commit 5", "prepare begins 1", "release ends 1"} <= set(clean)
    if gives_up:  # it makes a difference only while the pod starts
        clean = clean[clean.index("prepare begins 1") - 2 : clean.index("after rename 2") + 1]

    for step in clean:
        steps, kills = await run_life(api, step, gives_up=gives_up)
        # Writes that meet in the queue share a commit, so a run may have fewer than the clean one.
        assert kills == 1 or ("commit" in step and step not in steps)


@pytest.mark.timeout(300)
async def test_agent_killed_at_any_step_of_an_attachment_is_recovered_from(run_life):
    clean, _ = await run_life("dra", kind=AttachedLife)
    begins, ends = clean.index("attach begins 1"), clean.index("attach ends 1")
    kills = [(step, False) for step in clean[begins - 2 : clean.index("detach ends 1") + 3]]
    for step, gives_up in [*kills, *((step, True) for step in clean[begins - 1 : ends + 1])]:
        assert (await run_life("dra", step, gives_up=gives_up, kind=AttachedLife))[1] == 1

    with pytest.raises(PodFailure, match="is not attached to this pod"):
        await run_life("dra", clean[ends + 2], fault="no_gate_restored", kind=AttachedLife)


async def test_proof_fails_without_the_exclusivity_check(run_life):
    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
        await run_life("dra", fault="no_exclusivity_check")


@pytest.mark.parametrize("api", ["dra", "device-plugin"])
async def test_proof_fails_without_the_write_before_the_hook(run_life, api):
    with pytest.raises(AssertionError, match="prepared before the last holder's release"):
        await run_life(api, "prepare begins 1", gives_up=True, fault="no_write_before_the_hook")
