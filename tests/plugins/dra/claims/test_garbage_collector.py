"""Between two runs of a container, a pod with no volumes and no cgroup of its own shows no sign of life."""

from dataclasses import replace

import pytest

from devlet.sim import SHORT_TIMING
from tests.boards import NAME, Boards, board, is_offered, request, run_by

QUICK_SWEEP = replace(SHORT_TIMING, sweep=0.05)


@pytest.fixture
def boards():
    return Boards([board("b0")])


@pytest.fixture
async def restarting(node, boards):
    node.machine.cgroups = "flat"
    await node.start_agent(boards.entry(), timing=QUICK_SWEEP)
    pod = await run_by(node, "dra", token_volume=False)
    node.exit_container(pod)
    return pod


async def test_claim_that_is_gone_is_kept_while_its_container_may_restart(node, boards, restarting):
    witness = node.allocate(node.claim(request("b0", admin=True)))
    await node.dra.prepare(NAME, witness)

    node.delete_claim(*restarting.claims)
    node.delete_claim(witness)
    await node.until(lambda: not any(witness.uid in path.name for path in node.cdi_files()))  # a sweep has seen both
    assert len(node.cdi_files()) == 1
    assert boards.history() == ["prepare b0"]

    node.machine.remove_pod(restarting)
    await node.until(lambda: boards.history() == ["prepare b0", "release b0"])


async def test_claim_of_a_restarting_container_is_adopted(node, boards, restarting):
    await node.stop_agent()
    for path in node.path(f"/var/lib/kubelet/plugins/{NAME}").glob("ledger.db*"):
        path.unlink()

    await node.start_agent(boards.entry())

    assert is_offered(node) == (False, False)  # it is also in quarantine, as the ledger was deleted
    await node.sync_pod(restarting)
    assert restarting.main.env["HAS_b0"] == "1"
    await node.delete_pod(restarting)
    assert boards.history() == ["prepare b0", "release b0"]
