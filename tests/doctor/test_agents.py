"""The doctor and `devlet status` agree on whether a node's agents and devices are sound."""

import asyncio
import json
import os
import time

import pytest

import devlet as api
from devlet.agent.node_status import driver_statuses, is_sound
from devlet.agent.run_notes import RunNotes
from devlet.config import entry_for
from devlet.kubelet import sockets
from devlet.platform.root import HostRoot
from tests.boards import NAME, Boards, is_offered
from tests.cli.conftest import devlet, start_devlet  # noqa: F401
from tests.doctor.hosts import equip, examine, findings, only, start

SHARED = "/var/lib/kubelet/plugins/_devlet"


@pytest.fixture(autouse=True)
def equipped(node):
    equip(node)


@pytest.fixture
def sound(node):
    async def ask():
        found = await asyncio.to_thread(driver_statuses, HostRoot(node.folder), "/var/lib/kubelet")
        return all(map(is_sound, found.values()))

    return ask


async def test_driver_that_cannot_start_is_reported_beside_one_that_runs(node, devlet, sound):  # noqa: F811
    class Broken(api.Driver):
        name = "broken.example.com"
        error = RuntimeError("no firmware")

        def start(self):
            if self.error:
                raise self.error

        def discover(self):
            return [api.Device("a", "thing")]

    await node.start_agent(Boards().entry())
    agent = await node.start_agent(entry_for(Broken), wait=False)
    await node.until(RunNotes(node.path(SHARED), Broken.name).failure)

    assert "no firmware" in findings(await examine(node))[0]
    finished = await devlet("status", f"--host-root={node.folder}", "-o", "json")
    broken, other = json.loads(finished.out)["drivers"]
    assert (finished.status, "no firmware" in broken["problems"][0], other["problems"]) == (1, True, [])

    Broken.error = None
    await node.until(lambda: not agent.agent.unready())
    assert (findings(await examine(node)), await sound()) == ([], True)
    await node.stop_agent()
    assert [*node.path(SHARED).glob("*.failure"), *node.path(SHARED).glob("*.starts")] == []


async def test_faulty_device_is_a_failure_until_it_recovers(node, sound):
    boards = Boards()
    await node.start_agent(boards.entry())
    boards.change("b0", fault="too hot")
    await node.until(lambda: is_offered(node) == (False, False))
    assert ("too hot" in only(await examine(node), "fault"), await sound()) == (True, False)
    boards.change("b0", fault=None)
    await node.until(lambda: is_offered(node) == (True, True))
    assert (findings(await examine(node)), await sound()) == ([], True)


@pytest.mark.parametrize(("crashes", "age", "is_loop"), [(2, 0, False), (3, 0, True), (3, 3600, False)])
async def test_crash_loop_is_a_failure_even_while_the_agent_answers(node, sound, crashes, age, is_loop):
    node.machine.write(f"{SHARED}/{NAME}.starts", f"{int(time.time()) - age} " * crashes)
    await node.start_agent(Boards().entry())
    assert (len(findings(await examine(node))), await sound()) == (is_loop, not is_loop)


async def test_socket_of_a_dead_agent_is_a_failure(node, sound):
    node.machine.folder(f"/var/lib/kubelet/plugins/{NAME}")
    sockets.listen(node.path(f"/var/lib/kubelet/plugins/{NAME}/devlet.sock")).close()
    assert (NAME in only(await examine(node), "agent"), await sound()) == (True, False)


async def test_old_or_damaged_notes_are_ignored(node, sound):
    node.machine.write(f"{SHARED}/{NAME}.starts", "\0 nonsense")
    node.machine.write(f"{SHARED}/gone.example.com.failure", "it failed")
    os.utime(node.path(f"{SHARED}/gone.example.com.failure"), (0, 0))
    await node.start_agent(Boards().entry())
    assert (findings(await examine(node)), await sound()) == ([], True)


async def test_missing_agent_is_a_finding_once_devlet_is_installed(node):
    entry = Boards().entry()
    await node.start_agent(entry)
    await node.stop_agent()
    assert NAME in only(await examine(node, entry), "agent")
    assert SHARED in only(await examine(node), "agent")
    start(node, "/usr/bin/python3", "/usr/bin/devlet", "run", contained=True)  # an agent with no driver for this node
    assert findings(await examine(node)) == []


@pytest.mark.parametrize("only_dra", [False, True])
async def test_cluster_without_dra_fails_only_a_driver_that_has_no_other_api(make_node, only_dra):
    node = await make_node("1.32.1", dra=False)
    agent = await node.start_agent(Boards().entry(), wait=False, **({"api": "dra"} if only_dra else {}))
    await node.until(lambda: agent.agent.runtimes and agent.agent.supervisors[0]._dra.absent)
    await node.until(lambda: not agent.agent.runtimes[0].unready())
    found = await asyncio.to_thread(driver_statuses, HostRoot(node.folder), "/var/lib/kubelet")
    assert is_sound(found[NAME]) != only_dra
