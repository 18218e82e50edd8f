"""A piece of hardware has one owner on a node, whichever entry or agent offers it."""

import asyncio
import shutil
from dataclasses import replace

import pytest

import devlet
from devlet.agent.control import SOCKET_NAME, ask
from devlet.config import entry_for
from devlet.kubelet.server import RpcError
from devlet.model.errors import Failure
from devlet.sim import SHORT_TIMING, PodFailure, Request
from tests.boards import APIS, NAME, SHORT_DEADLINE, Boards, board, is_offered, raising, run_by

OTHER = "other.example.com"
CARD = ["pci/0000:03:00.0"]


def entry_without_hooks(name, *devices):
    class Plain(devlet.Driver):
        def discover(self):
            return devices

    return entry_for(Plain, name=name)


def other(**fields):
    return entry_without_hooks(OTHER, devlet.Device("card", "card", **{"occupies": CARD, **fields}))


def other_offers(node):
    return bool(node.healthy(f"{OTHER}/card")), bool(node.published(OTHER))


async def run_other(node, api):
    if api == "dra":
        return await node.run_pod(claims=[node.claim(Request(OTHER, devices=tuple(node.published(OTHER))[:1]))])
    return await node.run_pod(limits={f"{OTHER}/card": 1})


async def command(node, driver, command, **arguments):
    socket = node.path(f"/var/lib/kubelet/plugins/{driver}/{SOCKET_NAME}")
    return await asyncio.to_thread(ask, socket, command=command, **arguments)


@pytest.fixture
def boards():
    return Boards([board("b0", occupies=CARD)])


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("agents", [1, 2])
async def test_held_hardware_leaves_the_other_entry_until_it_is_released(node, boards, gate, api, agents):
    part = other(occupies=[f"{CARD[0]}/port1"], shares=2)
    for entries in [[boards.entry(), part]] if agents == 1 else [[boards.entry()], [part]]:
        await node.start_agent(*entries)
    boards.on_release = lambda allocation: gate.wait()

    pod = await run_by(node, api)
    await node.until(lambda: other_offers(node) == (False, False))
    [device] = (await command(node, OTHER, "status"))["devices"]
    assert (device["state"], NAME in device["reason"]) == ("held", True)

    deleting = asyncio.create_task(node.delete_pod(pod))
    await node.until(lambda: boards.history() == ["prepare b0", "release b0"])
    with pytest.raises(RpcError, match=NAME):
        await node.device_plugins.allocate(f"{OTHER}/card", ["card::0"])
    gate.set()
    await deleting

    await node.until(lambda: other_offers(node) == (True, True))
    await run_other(node, api)
    await node.until(lambda: is_offered(node) == (False, False))


@pytest.mark.parametrize(("mine", "theirs"), [({"shares": 2}, {"shares": 3}), ({"shares_hardware": True},) * 2])
async def test_sharing_that_both_entries_ask_for_stays(node, mine, theirs):
    await node.start_agent(Boards([board("b0", occupies=CARD, **mine)]).entry(), other(**theirs))
    pods = [await run_by(node, "device-plugin"), await run_other(node, "device-plugin")]
    assert [pod.phase for pod in pods] == ["Running", "Running"]


@pytest.mark.parametrize("restart", [False, True])
async def test_claim_that_loses_waits_and_is_not_overtaken(node, boards, restart):
    await node.start_agent(boards.entry(), other())
    node.dra.deadline = SHORT_DEADLINE
    waiting = node.create_pod(claims=[node.allocate(node.claim(Request(OTHER)))])
    holder = await run_by(node, "device-plugin")
    with pytest.raises(PodFailure, match=f"as device b0 of {NAME}"):
        await node.sync_pod(waiting)

    if restart:
        await node.stop_agent()
        await node.start_agent(boards.entry(), other())
    await node.delete_pod(holder)
    with pytest.raises(RpcError, match="reserved for claim"):
        await node.device_plugins.allocate(f"{NAME}/board", ["b0"])
    node.dra.deadline = 45
    assert (await node.sync_pod(waiting)).phase == "Running"


async def test_hold_outlasts_a_restart_in_which_its_driver_cannot_discover(node, boards):
    await node.start_agent(boards.entry(), other())
    await run_by(node, "dra")
    await node.stop_agent()
    shutil.rmtree(node.path("/var/lib/kubelet/plugins/_devlet"))  # as after an upgrade: only the ledger knows
    boards.on_discover = lambda: raising(OSError("the bus is busy"))(None)

    await node.start_agent(other(), boards.entry(), wait=False)

    await node.until(lambda: node.device_plugins.endpoint(f"{OTHER}/card") and node.device_plugins.caught_up())
    with pytest.raises(RpcError, match=NAME):
        await node.device_plugins.allocate(f"{OTHER}/card", ["card"])


async def test_device_held_under_an_id_that_is_now_displaced_keeps_its_hardware(node):
    part = board("part", occupies=["block/8:0/8:1"])
    boards = Boards([part])
    await node.start_agent(boards.entry())
    pod = await run_by(node, "dra")

    boards.become(board("b0", occupies=["block/8:0"]), part)
    await node.until(lambda: "part" not in node.published(NAME))
    assert is_offered(node) == (False, False)

    await node.delete_pod(pod)
    await node.until(lambda: is_offered(node) == (True, True))


async def test_entry_that_left_the_config_keeps_its_hardware_until_its_pod_ends(node):
    await node.start_agent(entry_without_hooks(NAME, board("b0", occupies=CARD)))
    pod = await run_by(node, "device-plugin")
    await node.stop_agent()

    await node.start_agent(other())
    assert other_offers(node) == (False, False)
    assert NAME in (await command(node, OTHER, "status"))["problems"][0]

    await node.delete_pod(pod)
    await node.until(lambda: other_offers(node) == (True, True))


@pytest.mark.parametrize("remedy", ["put it back", "clear"])
async def test_entry_that_left_the_config_and_owes_a_release_keeps_its_hardware_after_that(node, boards, remedy):
    await node.start_agent(boards.entry())
    pod = await run_by(node, "device-plugin")
    await node.stop_agent()
    await node.start_agent(other())
    with pytest.raises(Failure, match="end that pod first"):
        await command(node, OTHER, "clear", device="card")

    await node.delete_pod(pod)
    with pytest.raises(RpcError, match=NAME):
        await node.device_plugins.allocate(f"{OTHER}/card", ["card"])
    if remedy == "clear":
        assert await command(node, OTHER, "clear", device="card")
    else:
        await node.start_agent(boards.entry())

    await node.until(lambda: other_offers(node) == (True, True))
    assert boards.history() == ["prepare b0", *["release b0"] * (remedy != "clear")]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("also_deleted", [[], ["_devlet"]], ids=["ledger", "and the shared folder"])
async def test_deleted_ledger_is_no_first_start(node, api, also_deleted):
    node.path("/dev").mkdir(exist_ok=True)
    edits = devlet.Edits(mounts=[devlet.Mount("/dev", "/board")])
    boards = Boards([board("b0", edits=edits)])
    await node.start_agent(boards.entry())
    pod = await run_by(node, api)
    await node.stop_agent()
    node.force_delete_pod(pod)
    node.kubelet.stop_containers(pod)
    for name in (NAME, *also_deleted):
        shutil.rmtree(node.path(f"/var/lib/kubelet/plugins/{name}"))

    await node.start_agent(boards.entry())

    [device] = (await command(node, NAME, "status"))["devices"]
    assert (device["state"], "deleted" in device["reason"]) == ("out-of-service", True)


async def test_devices_that_appear_after_a_loss_are_doubted_until_the_operator_ends_that(node, boards):
    await node.start_agent(boards.entry())
    await run_by(node, "dra")
    await node.stop_agent()
    shutil.rmtree(node.path(f"/var/lib/kubelet/plugins/{NAME}"))
    boards.devices = []
    await node.start_agent(boards.entry())
    await node.stop_agent()

    boards.devices = [board("b0")]
    await node.start_agent(boards.entry())
    assert is_offered(node) == (False, False)

    assert await command(node, NAME, "clear-doubts") == 1
    boards.become(board("b0"), board("b1"))
    await node.until(lambda: all(is_offered(node, "b1")))
    assert (await command(node, NAME, "status"))["problems"] == []


async def test_ledger_that_is_deleted_after_a_clean_uninstall_is_not_missed(node, boards):
    await node.start_agent(boards.entry())
    await node.delete_pod(await run_by(node, "dra"))
    await node.stop_agent()
    shutil.rmtree(node.path(f"/var/lib/kubelet/plugins/{NAME}"))

    await node.start_agent(boards.entry())

    assert is_offered(node) == (True, True)


async def test_pods_that_ask_two_entries_one_after_the_other_get_different_hardware(node):
    cards = {id: [f"pci/0000:0{id[-1]}:00.0"] for id in ("b0", "b1")}
    twins = entry_without_hooks(OTHER, *(devlet.Device(id, "card", occupies=names) for id, names in cards.items()))
    # The other entry's list is worked out again only after the second pod has been admitted.
    timing = replace(SHORT_TIMING, answer_first=60)
    await node.start_agent(
        Boards([board(id, occupies=names) for id, names in cards.items()]).entry(), twins, timing=timing
    )

    pods = [await run_by(node, "device-plugin"), await run_other(node, "device-plugin")]

    assert [pod.phase for pod in pods] == ["Running", "Running"]


async def test_pod_that_has_been_allocated_its_device_starts_although_a_claim_waits_for_the_hardware(node, boards):
    await node.start_agent(boards.entry(), other())
    node.dra.deadline = SHORT_DEADLINE
    waiting = node.create_pod(claims=[node.allocate(node.claim(Request(OTHER)))])
    holder = node.create_pod(limits={f"{NAME}/board": 1})
    await node.kubelet._admit(holder)
    with pytest.raises(PodFailure, match=NAME):
        await node.sync_pod(waiting)

    assert (await node.sync_pod(holder)).phase == "Running"


async def test_pods_that_had_the_same_hardware_before_it_had_a_name_get_it_in_turn_after_a_reboot(node):
    await node.start_agent(Boards([board("b0")]).entry(), other(occupies=None))
    first, second = await run_by(node, "dra"), await run_other(node, "dra")
    await node.reboot()
    await node.start_agent(Boards([board("b0", occupies=CARD)]).entry(), other())
    node.dra.deadline = SHORT_DEADLINE

    assert (await node.sync_pod(first)).phase == "Running"
    with pytest.raises(PodFailure, match=NAME):
        await node.sync_pod(second)


@pytest.mark.parametrize("api", APIS)
async def test_holders_of_two_devices_that_turn_out_to_be_one_can_both_restart(node, api):
    edits = devlet.Edits(mounts=[devlet.Mount("/var", "/board")])
    boards = Boards([board("b0", edits=edits), board("b1", edits=edits)])
    await node.start_agent(boards.entry())
    pods = [await run_by(node, api), await run_by(node, api)]
    await node.stop_agent()
    boards.devices = [replace(device, occupies=CARD) for device in boards.devices]

    await node.start_agent(boards.entry())

    for pod in pods:
        await node.restart_container(pod)
    assert [pod.phase for pod in pods] == ["Running", "Running"]


@pytest.mark.parametrize("trouble", ["quarantine", "fault"])
async def test_hardware_stays_withheld_while_its_own_driver_cannot_name_it(node, boards, trouble):
    await node.start_agent(boards.entry(), other())
    if trouble == "quarantine":
        await asyncio.to_thread(boards.driver.quarantine, "b0", "it was not wiped")
    else:
        await run_by(node, "dra")
    await node.stop_agent()
    boards.devices = [] if trouble == "quarantine" else [board("b0", fault="its link is stale")]

    await node.start_agent(boards.entry(), other())

    assert other_offers(node) == (False, False)
