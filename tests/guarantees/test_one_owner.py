"""No device has more holders than its shares, whichever API they come through."""

import asyncio
from dataclasses import replace

import pytest

from devlet.kubelet.server import RpcError
from devlet.sim import SHORT_TIMING, PodFailure
from tests.boards import APIS, NAME, ONE, RESOURCE, SHORT_DEADLINE, Boards, board, ids, is_offered, request, run_by


@pytest.mark.parametrize(("api", "offered"), [("device-plugin", (True, False)), ("dra", (False, True))])
async def test_held_device_leaves_the_other_api_until_its_release(node, boards, api, offered):
    await node.start_agent(boards.entry())
    pod = await run_by(node, api)
    await node.until(lambda: is_offered(node) == offered)

    await node.stop_agent()
    await node.start_agent(boards.entry())
    assert is_offered(node) == offered

    await node.delete_pod(pod)
    await node.until(lambda: is_offered(node) == (True, True))
    assert boards.history() == ["prepare b0", "release b0"]


@pytest.mark.parametrize("head_start", [0, 1, 10, 40, 200])
async def test_device_asked_for_both_ways_at_once_has_one_holder_also_after_a_restart(node, boards, head_start):
    await node.start_agent(boards.entry())
    node.dra.deadline = SHORT_DEADLINE
    by_claim, by_limit = node.create_pod(claims=[node.claim(request())]), node.create_pod(limits=ONE)

    async def later():
        for _ in range(head_start):
            await asyncio.sleep(0)
        await node.sync_pod(by_limit)

    await asyncio.gather(node.sync_pod(by_claim), later(), return_exceptions=True)
    [winner] = [pod for pod in (by_claim, by_limit) if pod.phase == "Running"]
    await node.stop_agent()
    await node.start_agent(boards.entry())

    if winner is by_limit:
        with pytest.raises(PodFailure, match=f"default/{by_limit.name}"):
            await node.sync_pod(by_claim)
    else:
        with pytest.raises(RpcError, match="default/claim-"):
            await node.device_plugins.allocate(RESOURCE, ["b0"])
    assert boards.history() == ["prepare b0"]


@pytest.mark.parametrize("count", [65, 130])
async def test_pairs_that_come_at_once_get_different_devices_however_the_slices_are_cut(node, count):
    await node.start_agent(Boards([board(f"b{n}") for n in range(count)]).entry())
    node.dra.deadline = SHORT_DEADLINE
    claims = [node.allocate(node.claim(request())) for _ in range(8)]
    assert f"b{count // 64 * 64}" in {claim.devices[0] for claim in claims}, "the scheduler tries any slice first"

    for _ in claims:
        await node.run_pod(limits=ONE)

    for claim in claims:
        assert (await node.run_pod(claims=[claim])).phase == "Running"


@pytest.mark.parametrize("ending", [None, "stop_agent", "kill_agent"])
async def test_waiting_claim_gets_the_device_before_the_next_allocate(node, boards, ending):
    await node.start_agent(boards.entry())
    holder = await node.run_pod(limits=ONE)
    node.dra.deadline = SHORT_DEADLINE
    waiting = node.create_pod(claims=[node.claim(request("b0"), name="next")])
    with pytest.raises(PodFailure, match="held by pod"):
        await node.sync_pod(waiting)

    if ending:
        await getattr(node, ending)()
        await node.start_agent(boards.entry())
    await node.delete_pod(holder)
    with pytest.raises(RpcError, match=r"reserved.*default/next"):
        await node.device_plugins.allocate(RESOURCE, ["b0"])

    node.dra.deadline = 45
    assert (await node.sync_pod(waiting)).phase == "Running"


@pytest.mark.parametrize("cause", ["unprepare", "time", "damage"])
async def test_reservation_from_before_a_restart_ends(node, boards, cause):
    boards.devices = [board("b0")]
    await node.start_agent(boards.entry())
    holder = await node.run_pod(limits=ONE)
    node.dra.deadline = SHORT_DEADLINE
    with pytest.raises(PodFailure) as failure:
        await run_by(node, "dra", "b0")
    await node.stop_agent()
    [file] = node.path(f"/var/lib/kubelet/plugins/{NAME}").glob("reservations*")
    if cause == "damage":
        file.write_bytes(file.read_bytes()[:-9])

    await node.start_agent(boards.entry(), timing=replace(SHORT_TIMING, reservation=0.1 if cause == "time" else 3600))
    if cause == "unprepare":
        await node.delete_pod(failure.value._pod)
    await node.delete_pod(holder)

    await node.until(lambda: is_offered(node) == (True, True) and not file.exists())
    await node.run_pod(limits=ONE)


async def test_reservation_ends_with_its_claim(node, boards):
    await node.start_agent(boards.entry())
    holder = await node.run_pod(limits=ONE)
    node.dra.deadline = SHORT_DEADLINE
    with pytest.raises(PodFailure) as failure:
        await run_by(node, "dra", "b0")

    await node.delete_pod(failure.value._pod)
    await node.delete_pod(holder)

    await node.until(lambda: is_offered(node) == (True, True))
    await node.run_pod(limits=ONE)


async def test_claim_waits_for_a_force_deleted_pods_claim_and_names_it(node, boards):
    await node.start_agent(boards.entry())
    first = await node.run_pod(claims=[node.claim(request(), name="a")])
    node.force_delete_pod(first)
    second = node.create_pod(claims=[node.claim(request(), name="b")])
    node.dra.deadline = SHORT_DEADLINE
    with pytest.raises(PodFailure, match=r"b0.*default/a\b"):
        await node.sync_pod(second)
    assert "has not stopped" in (await node.dra.unprepare(NAME, *first.claims))[first.claims[0].uid].error

    node.dra.deadline = 45
    await asyncio.gather(node.sync_pod(second), node.delete_pod(first))

    assert boards.history() == ["prepare b0", "release b0", "prepare b0"]


@pytest.mark.parametrize(
    ("has_started", "is_force_deleted", "is_released"),
    [(False, False, True), (False, True, False), (True, False, False)],
)
async def test_process_of_a_container_that_never_started_does_not_keep_its_pod_terminating(
    node, boards, has_started, is_force_deleted, is_released
):
    await node.start_agent(boards.entry())
    pod = await node.run_pod(claims=[claim := node.claim(request())])
    if not has_started:  # The kubelet links a container's log only once it has started.
        for link in node.path("/var/log/containers").iterdir():
            link.unlink()
    if is_force_deleted:
        node.force_delete_pod(pod)
    # The release must not wait for the call's deadline, because a kubelet that keeps restarting never reaches that.
    node.dra.deadline = 10**6 if is_released else SHORT_DEADLINE

    await node.dra.unprepare(NAME, claim)

    assert boards.history() == ["prepare b0", "release b0"][: 1 + is_released]


async def test_admin_claim_sees_a_held_device_and_never_resets_it(node, boards):
    await node.start_agent(boards.entry())
    await run_by(node, "dra")

    admin = await node.run_pod(claims=[node.claim(request(admin=True))])
    await node.delete_pod(admin)

    assert admin.main.env == {"HAS_b0": "1"}
    assert boards.history() == ["prepare b0"]


async def test_shares_are_counted_across_both_apis_and_a_held_slot_stays_healthy(node):
    boards = Boards([board("b0", shares=3)])
    await node.start_agent(boards.entry())
    [held] = (await node.run_pod(limits=ONE)).main.device_ids[RESOURCE]
    await node.until(lambda: len(node.published(NAME)) == 2)

    for _ in range(2):
        await run_by(node, "dra")

    await node.until(lambda: node.healthy(RESOURCE) == [held])
    assert [ids(allocation.exclusive) for allocation in boards.allocations("prepare")] == [["b0"], [], []]


async def test_the_two_apis_start_from_opposite_ends(node):
    boards = Boards([board(f"b{n}") for n in range(12)])
    await node.start_agent(boards.entry())
    for api in APIS * 2:
        await run_by(node, api)
    assert boards.history() == ["prepare b11", "prepare b0", "prepare b10", "prepare b1"]


async def test_nodes_allocatable_is_corrected_without_waiting_for_the_kubelet(node):
    await node.start_agent(Boards().entry())
    node.report_status()

    pod = await run_by(node, "dra")
    await node.until(lambda: node.api.node["status"]["allocatable"][RESOURCE] == "1")
    await node.delete_pod(pod)
    await node.until(lambda: node.api.node["status"]["allocatable"][RESOURCE] == "2")
