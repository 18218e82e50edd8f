"""A cordoned device goes to nobody new, and its holders notice nothing."""

from dataclasses import replace

import pytest

from devlet.kubelet.server import RpcError
from devlet.model.errors import Failure
from devlet.sim import PodFailure
from tests.boards import (
    APIS,
    NAME,
    RESOURCE,
    SHORT_DEADLINE,
    Boards,
    board,
    free,
    is_offered,
    partitions,
    request,
    run_by,
    would_get,
)
from tests.core.ledger_files import folder_of, sql
from tests.guarantees.test_hardware_owner import CARD, OTHER, command, other, other_offers, run_other


async def cordon(node, id="b0", reason="new firmware", driver=NAME):
    return await command(node, driver, "cordon", device=id, reason=reason)


async def uncordon(node, id="b0"):
    return await command(node, NAME, "uncordon", device=id)


async def status(node, driver=NAME):
    return {device["id"]: device for device in (await command(node, driver, "status"))["devices"]}


async def test_device_is_off_offer_when_the_command_returns_and_back_after_uncordon(node):
    await node.start_agent(Boards().entry())

    reply = await cordon(node)

    assert (reply["changed"], reply["warning"], reply["device"]["state"]) == (True, None, "cordoned")
    await node.until(node.device_plugins.caught_up)
    assert (is_offered(node, "b0"), is_offered(node, "b1")) == ((False, False), (True, True))
    assert not await command(node, NAME, "clear", device="b0")
    assert [(await uncordon(node))["changed"] for _ in range(2)] == [True, False]
    await node.until(lambda: all(is_offered(node)))


async def test_request_that_was_on_its_way_is_refused_with_the_reason(node, boards):
    await node.start_agent(boards.entry())
    node.dra.deadline = SHORT_DEADLINE
    scheduled = node.create_pod(claims=[node.allocate(node.claim(request()))])
    await cordon(node)

    with pytest.raises(RpcError, match="new firmware"):
        await node.device_plugins.allocate(RESOURCE, ["b0"])
    with pytest.raises(PodFailure, match="new firmware"):
        await node.sync_pod(scheduled)
    assert boards.history() == []

    await uncordon(node)
    assert (await node.sync_pod(scheduled)).phase == "Running"


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("gates", [False, True])
async def test_holder_keeps_a_shared_device_through_restarts_and_a_reboot_and_is_the_last(make_node, api, gates):
    node, boards = await make_node(gates=gates), Boards([board("b0", shares=3)])
    entry = boards.entry(evictAfterSeconds=0)
    await node.start_agent(entry)
    pod = await run_by(node, api)
    holders_slots = [slot for ids in pod.main.device_ids.values() for slot in ids]
    tolerant = request(tolerations=[{"key": f"{NAME}/fault", "operator": "Exists"}] * gates)

    def offered():
        return node.healthy(RESOURCE), would_get(node, tolerant)

    assert (await cordon(node))["device"]["state"] == "held"
    await node.until(lambda: offered() == (holders_slots, []))
    await node.restart_container(pod)
    await node.reboot()
    await node.start_agent(entry)
    assert (await node.sync_pod(pod)).phase == "Running"
    assert (offered(), node.evicted(pod)) == ((holders_slots, []), False)

    await node.delete_pod(pod)
    await node.until(lambda: boards.history()[-1] == "release b0" and offered() == ([], []))


async def test_drain_takes_the_holders_slot_out_of_the_count_but_lets_the_holder_restart(node, boards):
    await node.start_agent(boards.entry())
    pod = await run_by(node, "device-plugin")

    await command(node, NAME, "cordon", device="b0", draining=True)
    await node.until(lambda: node.healthy(RESOURCE) == [])
    await node.restart_container(pod)
    await node.reboot()
    await node.start_agent(boards.entry())
    assert (await node.sync_pod(pod)).phase == "Running"
    await node.until(lambda: node.healthy(RESOURCE) == [])

    await cordon(node)
    await node.until(lambda: node.healthy(RESOURCE) == ["b0"])


async def test_cordon_is_shown_while_its_device_is_away_and_applies_when_it_returns(node, boards):
    await node.start_agent(boards.entry())
    await cordon(node)
    await node.stop_agent()
    boards.devices = [board("b1")]
    await node.start_agent(boards.entry())
    away = (await status(node))["b0"]
    assert (away["state"], away["resource"], away["shares"]) == ("cordoned", "board", 0)

    boards.become(board("b0"), board("b2"))

    await node.until(lambda: all(is_offered(node, "b2")))
    assert is_offered(node) == (False, False)


async def test_second_cordon_changes_only_a_reason_that_it_gives(node, boards):
    await node.start_agent(boards.entry())
    [first] = (await cordon(node))["device"]["cordons"]
    assert [(await cordon(node, reason=same))["changed"] for same in (None, "new firmware")] == [False, False]
    assert (await cordon(node, reason="fan\n"))["device"]["cordons"] == [{**first, "reason": r"fan\n"}]


@pytest.mark.parametrize(("id", "reason"), [("b9", None), ("b0", "x" * 201), ("b0", 7)], ids=["id", "long", "type"])
async def test_bad_request_changes_nothing(node, boards, id, reason):
    await node.start_agent(boards.entry())
    with pytest.raises(Failure, match="reason" if reason else id):
        await cordon(node, id, reason)
    assert sql(folder_of(node), "SELECT * FROM cordons") == []


@pytest.mark.parametrize("damage", ["row", "file"])
async def test_cordon_outlasts_damage_to_the_ledger(node, damage):
    await node.start_agent(other())
    await cordon(node, "card", driver=OTHER)
    await node.stop_agent()
    folder = folder_of(node).with_name(OTHER)
    if damage == "row":
        sql(folder, "UPDATE cordons SET crc = 0")
    for path in folder.glob("ledger.db*") if damage == "file" else ():
        path.unlink()

    for _ in range(2):
        await node.start_agent(other())
        assert (await status(node, OTHER))["card"]["state"] == "cordoned"
        await node.stop_agent()


# The same hardware as another device


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("shares", [1, 2])
async def test_other_entry_keeps_its_holder_and_gets_no_new_one(node, api, shares):
    boards = Boards([board("b0", occupies=CARD, shares=shares)])
    entries = boards.entry(), other(shares=shares)
    await node.start_agent(*entries)
    pod = await run_other(node, api)
    await cordon(node)
    await node.until(lambda: not node.published(OTHER))
    assert [(each["driver"], each["device"]) for each in (await status(node, OTHER))["card"]["cordons"]] == [
        (NAME, "b0")
    ]

    await node.reboot()
    for summary in node.path("/var/lib/kubelet/plugins/_devlet").glob("*.json"):
        summary.write_text("")  # A power cut can do this.
    boards.devices = []
    await node.start_agent(*entries)
    assert (await node.sync_pod(pod)).phase == "Running"
    await node.delete_pod(pod)

    await node.until(lambda: other_offers(node) == (False, False))
    with pytest.raises(RpcError, match="new firmware"):
        await node.device_plugins.allocate(f"{OTHER}/card", ["card" if shares == 1 else "card::0"])
    await uncordon(node)
    await node.until(lambda: other_offers(node) == (True, True))


async def test_cordon_of_a_removed_entry_stays_until_it_is_cleared(node):
    await node.start_agent(Boards([board("b0", occupies=CARD)]).entry(), other())
    await cordon(node)
    await node.stop_agent()
    await node.start_agent(other())
    [problem] = (await command(node, OTHER, "status"))["problems"]
    assert (NAME in problem, other_offers(node)) == (True, (False, False))

    await command(node, OTHER, "clear", device="card")

    await node.until(lambda: other_offers(node) == (True, True))


async def test_cordon_reaches_another_resource_with_the_hardware_and_not_a_device_with_only_a_control_node(node):
    gpus = [board(f"b{n}", shares=2, occupies=[f"render{n}", "control"]) for n in range(2)]
    await node.start_agent(Boards([*gpus, board("video0", resource="video", shares=2, occupies=["render0"])]).entry())
    await cordon(node)
    assert free(node) == {"b1"}


@pytest.mark.parametrize("gates", [False, True])
async def test_cordoned_partition_takes_those_that_overlap_it_off_offer(make_node, gates):
    node = await make_node(gates=gates)
    parts = [replace(each, occupies=CARD) for each in partitions()]
    await node.start_agent(Boards(parts).entry())

    await cordon(node, "c0-left")

    assert free(node) == {"c0-right"}
    await node.until(lambda: [*node.healthy(f"{NAME}/whole"), *node.healthy(f"{NAME}/half")] == ["c0-right"])
    with pytest.raises(RpcError, match="c0-left"):
        await node.device_plugins.allocate(f"{NAME}/whole", ["c0-all"])
