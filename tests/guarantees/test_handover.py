"""Two agents of one installation, as in a rolling update."""

import asyncio
from dataclasses import replace

import pytest

from devlet.agent.control import ask
from devlet.agent.per_driver import handover
from devlet.agent.per_driver.handover import TRIALS
from devlet.model.errors import ConfigError
from devlet.sim import SHORT_TIMING
from tests.boards import APIS, NAME, ONE, RESOURCE, Boards, board, raising, run_by

QUICK = replace(SHORT_TIMING, drain=0.2, first_pause=60)


async def start(node, entry, timing=SHORT_TIMING, installation="a", **options):
    return await node.start_agent(entry, installation=installation, timing=timing, **options)


def serves(running):
    return bool(running.agent.runtimes) and not running.agent.supervisors[0].problems()


def has_given_back(running):
    return any("given the driver back" in problem for problem in running.agent.unready())


def broken(how):
    entry = Boards().entry()

    async def fail(self):
        if how == "hangs":
            await asyncio.Future()
        raise OSError("no SDK")

    return replace(entry, driver=type("Broken", (entry.driver,), {"discover" if how == "discover" else "start": fail}))


@pytest.mark.parametrize("version", ["1.31.4", "1.34.3", "1.37.0"])
async def test_new_agent_is_ready_only_once_it_serves_and_the_old_one_stands_by(make_node, gate, version):
    node, boards = await make_node(version), Boards()
    old = await start(node, boards.entry())
    pod = await run_by(node, "dra")
    boards.on_discover = gate.wait

    new = await start(node, boards.entry(), wait=False)
    await node.until(lambda: new.agent.runtimes and not old.agent.unready())
    assert new.agent.unready()
    starting = asyncio.create_task(node.run_pod(limits=ONE))
    gate.set()
    await node.settled(new)

    assert (await starting).phase == "Running"
    assert (old.agent.runtimes, old.agent.unready()) == ([], [])
    await old.stop()
    await node.delete_pod(pod)
    assert boards.history() == ["prepare b0", "prepare b1", "release b0"]


@pytest.mark.parametrize("version", ["1.31.4", "1.34.3"])
@pytest.mark.parametrize("how", ["start", "discover", "hangs"])
async def test_old_agent_gets_the_driver_back_from_one_that_cannot_serve(make_node, version, how):
    node, boards = await make_node(version), Boards()
    old = await start(node, boards.entry())

    new = await start(node, broken(how), replace(QUICK, trial=0.3 if how == "hangs" else 60), wait=False)
    await node.until(lambda: new.agent.runtimes or "no SDK" in str(new.agent.unready()))
    starting = asyncio.create_task(node.run_pod(limits=ONE))
    await node.until(lambda: has_given_back(new) and serves(old))

    assert (await starting).phase == (await run_by(node, "dra")).phase == "Running"
    [event] = await node.until(lambda: [each for each in node.api.events if each["reason"] == "TakeoverFailed"])
    assert NAME in event["message"]
    assert how == "hangs" or "no SDK" in event["message"]
    await new.stop()


@pytest.mark.parametrize("how", ["start", "hangs"])
async def test_claim_that_waits_at_a_failing_agent_is_prepared_by_the_old_one(node, boards, how):
    await start(node, boards.entry())
    endpoint = node.watcher.plugin(NAME).endpoint
    new = await start(node, broken(how), replace(QUICK, drain=0.5, trial=0.5), wait=False)
    await node.until(lambda: (plugin := node.watcher.plugin(NAME)) and plugin.endpoint != endpoint)

    assert (await run_by(node, "dra")).phase == "Running"

    assert boards.history() == ["prepare b0"]
    await new.stop()


async def test_old_agent_stays_ready_while_it_takes_the_driver_back_from_one_that_ended(node, boards, gate):
    old = await start(node, boards.entry())
    new = await start(node, Boards().entry())
    boards.on_discover = gate.wait

    await new.kill()

    await node.until(lambda: old.agent.runtimes)
    assert (old.agent.unready(), serves(old)) == ([], False)
    gate.set()
    await node.until(lambda: serves(old))


async def test_failed_agent_tries_a_few_times_and_does_not_keep_the_next_release_out(node, boards, caplog):
    old = await start(node, boards.entry())
    bad = await start(node, broken("start"), replace(QUICK, drain=0.02, first_pause=0.05), wait=False)
    await node.until(lambda: caplog.text.count("giving the driver back") == TRIALS and serves(old))
    await node.until(lambda: has_given_back(bad))
    assert bad.agent.supervisors[0]._handover.stands_by

    fixed = await start(node, Boards([board("new")]).entry())

    await node.until(lambda: node.healthy(RESOURCE) == ["new"])
    await node.until(lambda: serves(fixed) and has_given_back(bad))
    assert old.agent.unready() == []
    await bad.stop()


async def test_request_that_arrives_once_its_own_agent_has_the_driver_is_ignored(node, boards, monkeypatch):
    """The request is sent from a thread, which a busy node may run only after the handover."""
    requests = []
    monkeypatch.setattr(handover, "ask", lambda path, **sent: requests.append((path, sent)) or ask(path, **sent))
    await start(node, boards.entry())
    new = await start(node, boards.entry())
    await node.until(lambda: serves(new) and new.agent.supervisors[0]._handover._has_next_agent())
    [runtime], (path, sent) = new.agent.runtimes, requests[0]

    await asyncio.to_thread(ask, path, **sent)

    await run_by(node, "dra")
    assert new.agent.runtimes == [runtime]


async def test_failure_that_passes_does_not_stop_the_update(node, boards):
    later = Boards()
    later.on_discover = lambda: raising(OSError("the bus is busy"))(None)
    await start(node, boards.entry())
    new = await start(node, later.entry(), replace(QUICK, first_pause=0.1), wait=False)
    await node.until(lambda: has_given_back(new))

    later.on_discover = lambda: None

    await node.until(lambda: serves(new))


async def test_old_agent_serves_on_while_its_hook_runs_and_a_hung_one_does_not_stop_the_update(node, boards, gate):
    boards.on_release = lambda allocation: gate.wait() and None
    old = await start(node, boards.entry())
    await node.delete_pod(await node.run_pod(limits=ONE))
    await node.until(lambda: boards.allocations("release"))

    # The new agent waits for the hook for one trial's time. If a busy machine makes it miss its trial, it tries again.
    new = await start(node, boards.entry(), replace(QUICK, trial=1, first_pause=0.1))

    assert (serves(old), new.agent.runtimes) == (True, [])
    gate.set()
    await node.until(lambda: serves(new))


@pytest.mark.parametrize("other", [None, "b"], ids=["earlier release", "other installation"])
async def test_agent_that_nobody_hands_over_to_is_ready_while_it_waits(node, boards, other):
    old = await start(node, boards.entry(), installation=other)
    new = await start(node, boards.entry())
    assert (serves(old), new.agent.runtimes) == (True, [])
    await old.stop()
    await node.until(lambda: serves(new))


@pytest.mark.parametrize("api", APIS)
async def test_release_that_does_not_find_a_held_device_fails_its_trial(node, api):
    old = await start(node, Boards([board("b0")]).entry())
    await run_by(node, api)

    new = await start(node, Boards([]).entry(), QUICK, wait=False)

    await node.until(lambda: has_given_back(new) and serves(old))
    assert "b0" in str(new.agent.unready())
    await new.stop()


async def test_device_that_the_old_agent_had_lost_too_does_not_stop_a_rollout(node):
    boards = Boards([board("b0")])
    old = await start(node, boards.entry())
    await run_by(node, "dra")
    boards.become()
    await node.until(lambda: not node.published(NAME))

    new = await start(node, boards.entry(), wait=False)

    await node.until(lambda: serves(new))
    await old.stop()


async def test_old_agent_stays_ready_while_it_takes_back_a_driver_that_an_edit_has_restarted(node, gate):
    boards = Boards()
    old = await start(node, boards.entry())
    new = await start(node, Boards().entry())
    [before] = old.agent.supervisors
    await old.agent._apply_config(before._context, [boards.entry(onReplug="restart")])
    await node.until(lambda: old.agent.supervisors[0]._is_waiting_for_lock)
    boards.on_discover = gate.wait

    await new.kill()

    await node.until(lambda: old.agent.runtimes)
    assert old.agent.unready() == []
    gate.set()


async def test_edit_that_adds_a_driver_whose_folder_is_not_mounted_is_rejected(node, monkeypatch):
    entry = Boards().entry()
    old = await start(node, entry)
    [before] = old.agent.supervisors
    monkeypatch.setattr(type(before), "mount_problem", lambda _: "it is not mounted")

    with pytest.raises(ConfigError, match="not mounted"):
        await old.agent._apply_config(before._context, [entry, replace(entry, name="more.example.com")])

    assert (old.agent.supervisors, old.agent.unready()) == ([before], [])
