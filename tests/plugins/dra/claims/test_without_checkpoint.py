"""The agent's pod does not mount the kubelet's root folder, so it cannot read the checkpoint of claims there."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest

from devlet.core.database import Database, LedgerError
from devlet.kubelet import checkpoints
from devlet.sim import SHORT_TIMING, PodFailure
from devlet.sim.release import BINDING
from tests.boards import NAME, SHORT_DEADLINE, Boards, board, request, run_by
from tests.guarantees.test_release import looks


@pytest.fixture(autouse=True)
def hidden_checkpoint(monkeypatch):
    monkeypatch.setattr(checkpoints, "CLAIM_CHECKPOINT", "not-mounted")


@pytest.fixture
def boards():
    return Boards([board("b0")])


def claims_read(node):
    return [call for call in node.api.calls if (call.verb, call.resource) == ("get", "resourceclaims")]


def held_claims(running):
    [supervisor] = running.agent.supervisors
    return [record.dra.claim.name for record in supervisor.runtime.core.ledger.records.values()]


async def lose_ledger(node):
    await node.stop_agent()
    for path in node.path(f"/var/lib/kubelet/plugins/{NAME}").glob("ledger.db*"):
        path.unlink()


async def test_claim_is_kept_for_a_force_deleted_pod_that_joined_it_with_no_call(node, boards):
    await node.start_agent(boards.entry(), timing=replace(SHORT_TIMING, sweep=0.05))
    first = await run_by(node, "dra")
    read = len(claims_read(node))
    second = await node.run_pod(claims=first.claims)
    await node.until(lambda: len(claims_read(node)) > read)
    await looks(node, 2)

    await node.delete_pod(first)
    node.force_delete_pod(second)
    node.delete_claim(*second.claims)
    await looks(node, 4)
    assert boards.history() == ["prepare b0"]

    node.kubelet.stop_containers(second)
    node.machine.remove_pod_cgroup(second)
    await node.until(lambda: boards.history() == ["prepare b0", "release b0"])


async def test_pod_starts_on_a_claim_prepared_before_binding_only_once_the_ledger_names_it(make_node, boards):
    node = await make_node(gates={BINDING: True})
    entry, timing = boards.entry(prepare_before_binding=True), replace(SHORT_TIMING, prompt=0.3, holder_poll=60)
    await node.start_agent(entry, timing=timing)
    pod = node.create_pod(claims=[node.claim(request())])
    await node.bind_pod(pod)
    # A write that fails is lost just as one is that a kill overtakes.
    with mock.patch.object(Database, "commit", side_effect=LedgerError("the write is lost")):
        for _ in range(2):
            with contextlib.suppress(PodFailure):
                await node.sync_pod(pod)
    await node.sync_pod(pod)

    await node.kill_agent()
    node.force_delete_pod(pod)
    await node.start_agent(entry, timing=timing)
    with pytest.raises(PodFailure, match="held by"):
        await node.run_pod(claims=[node.claim(request("b0"))])
    assert boards.history() == ["prepare b0"]


async def test_pod_that_joins_a_claim_is_attached_before_its_container_starts(make_node):
    node = await make_node(nri=True)
    node.nri.request_seconds = 20  # so that a crowded machine changes no outcome
    attached = []
    hooks = {"attach": lambda _, allocation, sandbox: attached.append(sandbox.pod_name)}
    await node.start_agent(Boards([board("b0")], traits=hooks).entry())
    claim = node.claim(request("b0"))
    await node.run_pod("first", claims=[claim])
    await node.run_pod("unrelated")
    await node.run_pod("second", claims=[claim])
    assert attached == ["first", "second"]


async def test_running_pods_claim_is_adopted_from_the_api_server(node, boards):
    await node.start_agent(boards.entry())
    pod = await run_by(node, "dra")
    await lose_ledger(node)

    agent = await node.start_agent(boards.entry())

    assert held_claims(agent) == [pod.claims[0].name]
    await node.restart_container(pod)
    await node.delete_pod(pod)
    assert boards.history() == ["prepare b0", "release b0"]


async def test_nothing_is_offered_after_a_lost_ledger_until_claims_can_be_listed(node, boards, caplog):
    await node.start_agent(boards.entry())
    pod = await run_by(node, "dra")
    await lose_ledger(node)
    node.api.go_down()
    agent = await node.start_agent(boards.entry(), wait=False)
    await node.until(lambda: "cannot list claims" in caplog.text)
    assert (node.healthy(f"{NAME}/board"), len(node.cdi_files())) == ([], 1)

    node.api.come_back()

    await node.until(lambda: held_claims(agent) == [pod.claims[0].name])


async def test_claim_that_was_never_prepared_is_not_adopted(node, boards):
    await node.start_agent(boards.entry())
    await node.run_pod("unrelated")
    holder = await run_by(node, "device-plugin")
    node.dra.deadline = SHORT_DEADLINE
    waiting = node.create_pod(claims=[node.claim(request("b0"))])
    with pytest.raises(PodFailure, match=rf"b0.*({holder.name}|{holder.uid})"):
        await node.sync_pod(waiting)
    node.machine.create_pod_cgroup(waiting)
    await lose_ledger(node)

    [supervisor] = (await node.start_agent(boards.entry())).agent.supervisors

    assert [record.pod_uids for record in supervisor.runtime.core.ledger.records.values()] == [(holder.uid,)]
