import json
import shutil

import pytest

import devlet
from devlet.sim import Container, PodFailure
from tests.boards import NAME, SHORT_DEADLINE, Boards, board, ids, raising, request


async def test_claim_is_prepared_with_merged_parameters_and_released_with_the_same(node):
    boards = Boards()
    await node.start_agent(boards.entry())
    asked = request(
        class_parameters={"bitstream": "fft", "clockSpeed": 1, "overclock": True}, parameters={"clockSpeed": 2}
    )
    claim = node.claim(asked)

    pod = await node.run_pod(claims=[claim])
    assert pod.main.env == {"HAS_b0": "1", "BITSTREAM": "fft"}
    await node.delete_pod(pod)

    (_, prepared), (_, released) = boards.calls
    assert (prepared.params.bitstream, prepared.params.clock_speed, prepared.params.overclock) == ("fft", 2, True)
    assert (released.id, released.params, released.devices) == (prepared.id, prepared.params, prepared.devices)
    assert prepared.claim == devlet.Claim("default", claim.name, claim.uid)
    assert node.cdi_files() == []


@pytest.mark.parametrize(
    ("parameters", "field"),
    [({"bitstream": "$(reboot)"}, "bitstream"), ({"clockSped": 1}, "clockSpeed"), ({"overclock": True}, "overclock")],
)
async def test_wrong_parameter_is_refused_by_field_name_before_any_hook(node, parameters, field):
    boards = Boards()
    await node.start_agent(boards.entry())
    with pytest.raises(PodFailure, match=field):
        await node.run_pod(claims=[node.claim(request(parameters=parameters))])
    assert boards.calls == []


async def test_each_request_is_an_allocation_and_a_container_gets_only_the_one_it_names(node):
    boards = Boards()
    await node.start_agent(boards.entry())
    claim = node.claim(request(name="a"), request(name="b", parameters={"bitstream": "fft"}))

    pod = await node.run_pod(containers=[Container("x", claims=[(claim, "a")]), Container("y", claims=[(claim, "b")])])

    assert pod.given["x"].env == {"HAS_b0": "1", "BITSTREAM": "idle"}
    assert pod.given["y"].env == {"HAS_b1": "1", "BITSTREAM": "fft"}


async def test_chosen_entry_of_a_prioritized_list_is_answered_under_the_lists_name(node):
    await node.start_agent(Boards().entry())
    claim = node.allocate(node.claim(request(name="any")))
    claim.status["allocation"]["devices"]["results"][0]["request"] = "any/small"

    [device] = (await node.dra.prepare(NAME, claim))[claim.uid].devices

    assert device.request_names == ["any"]


async def test_device_of_the_same_name_on_another_node_is_refused(node):
    boards = Boards()
    await node.start_agent(boards.entry())
    claim = node.allocate(node.claim(request("b0")))
    claim.status["allocation"]["devices"]["results"][0]["pool"] = "other-node"

    answer = (await node.dra.prepare(NAME, claim))[claim.uid]

    assert "other-node" in answer.error
    assert boards.calls == []


async def test_every_claim_in_a_call_gets_its_own_answer(node):
    def prepare(allocation):
        if allocation.claim.name == "broken":
            raise OSError("the board is on fire")

    await node.start_agent(Boards([board(f"b{n}") for n in range(5)], on_prepare=prepare).entry())
    node.dra.deadline = SHORT_DEADLINE
    sound, broken, deleted, replaced = (
        node.allocate(node.claim(request(), name=name)) for name in ("sound", "broken", "deleted", "replaced")
    )
    unknown, unallocated = node.allocate(node.claim(request("b9"))), node.claim(request())
    node.delete_claim(deleted)
    replacement = node.claim(request(), name="replaced")

    answers = await node.dra.prepare(NAME, sound, broken, deleted, replaced, unknown, unallocated)

    assert (answers[sound.uid].error, answers[sound.uid].devices[0].device_name) == ("", "b0")
    assert answers[broken.uid].error == "OSError: the board is on fire"
    assert "does not exist" in answers[deleted.uid].error
    assert replacement.uid in answers[replaced.uid].error
    assert "b9" in answers[unknown.uid].error
    assert "is not allocated" in answers[unallocated.uid].error


async def test_unprepare_succeeds_for_an_unknown_claim_and_releases_a_failed_one_without_the_api(node):
    boards = Boards(on_prepare=raising(devlet.Rejected("no")))
    await node.start_agent(boards.entry())
    failed, unknown = node.allocate(node.claim(request())), node.claim(request())
    await node.dra.prepare(NAME, failed)
    await node.api.stop()

    answers = await node.dra.unprepare(NAME, failed, unknown)

    assert [answer.error for answer in answers.values()] == ["", ""]
    assert boards.history() == ["prepare b0", "release b0"]


async def test_lost_cdi_file_is_back_at_start_and_before_each_answer_with_current_paths(node):
    node.path("/dev/by-id").mkdir(parents=True)
    link = node.path("/dev/by-id") / "stick"
    link.symlink_to("../ttyUSB0")
    boards = Boards([board("b0", edits=devlet.Edits(device_nodes=["/dev/by-id/stick"]))])
    await node.start_agent(boards.entry())
    claim = node.allocate(node.claim(request()))
    node.scheduler.reserve(claim, "pod", "uid")
    first = await node.dra.prepare(NAME, claim)

    def host_path():
        [file] = node.cdi_files()
        return json.loads(file.read_text())["devices"][0]["containerEdits"]["deviceNodes"][0]["hostPath"]

    await node.stop_agent()
    shutil.rmtree(node.path(node.cdi_dir))
    await node.start_agent(boards.entry())
    assert host_path() == "/dev/ttyUSB0"

    shutil.rmtree(node.path(node.cdi_dir))
    link.unlink()
    link.symlink_to("/dev/ttyUSB1")
    assert await node.dra.prepare(NAME, claim) == first
    assert host_path() == "/dev/ttyUSB1"
    assert boards.history() == ["prepare b0"]


async def test_device_with_no_edits_gets_no_cdi_file(node):
    await node.start_agent(Boards([board("b0", edits=devlet.Edits())], on_prepare=lambda allocation: None).entry())
    pod = await node.run_pod(claims=[node.claim(request())])
    assert (pod.phase, pod.main.cdi_ids, node.cdi_files()) == ("Running", [], [])


async def test_shared_device_is_a_slot_for_each_holder_and_only_the_last_may_reset_it(node):
    boards = Boards([board("b0", shares=2)])
    await node.start_agent(boards.entry())
    assert len(node.published(NAME)) == 2

    pods = [await node.run_pod(claims=[node.claim(request())]) for _ in range(2)]
    assert [ids(allocation.devices) for allocation in boards.driver.allocations] == [["b0"], ["b0"]]
    for pod in pods:
        await node.delete_pod(pod)

    assert [ids(allocation.exclusive) for _, allocation in boards.calls] == [["b0"], [], [], ["b0"]]
    assert boards.driver.allocations == []


async def test_repeated_prepare_for_the_same_pod_needs_no_api_server_and_one_for_another_pod_reads_the_claim(node):
    boards = Boards()
    await node.start_agent(boards.entry())
    claim = node.claim(request())
    await node.run_pod(claims=[claim])

    def reads():
        return sum(call.resource == "resourceclaims" for call in node.api.calls)

    [file] = node.cdi_files()
    file.unlink()
    before = reads()
    [answer] = (await node.dra.prepare(NAME, claim)).values()
    assert (answer.error, len(answer.devices), node.cdi_files(), reads()) == ("", 1, [file], before)

    await node.run_pod(claims=[claim])
    await node.dra.prepare(NAME, claim)
    assert reads() == before + 1
    assert boards.history() == ["prepare b0"]
