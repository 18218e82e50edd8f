from dataclasses import replace

from devlet.sim import SHORT_TIMING
from devlet.sim.release import TAINTS
from tests.boards import NAME, Boards, board, by_id, free, partitions, run_claim


def hardware():
    return Boards([board("b0", shares=2, capacity={"memory": "1024Mi"}), board("b1", fault="too hot"), *partitions()])


def features(node):
    fields = {field for device in node.published(NAME).values() for field in device}
    return fields - {"name", "attributes", "capacity"}


async def test_one_agent_follows_a_cluster_from_1_31_to_1_37_and_makes_the_most_of_each_release(make_node):
    node = await make_node("1.31.4")
    boards = hardware()
    await node.start_agent(boards.entry())
    holder = await run_claim(node, by_id("c0-all"))
    alpha, every = {"taints", "consumesCounters"}, {"taints", "consumesCounters", "allowMultipleAllocations"}
    for version, gates, served, expected in [
        ("1.32.3", True, "v1beta1", set()),
        ("1.33.4", True, "v1beta2", alpha),
        ("1.34.3", True, "v1", every),
        ("1.35.0", True, "v1", every),
        ("1.37.0", None, "v1", every),
    ]:
        node.upgrade(version, gates)
        node.api.calls.clear()
        await node.until(lambda: node.api.slices.watches and any(call.verb == "watch" for call in node.api.calls))
        await node.until(lambda expected=expected: features(node) == expected and free(node) == {"b0"})
        await node.delete_pod(await run_claim(node, by_id("b0")))
        last = next(call for call in reversed(node.api.calls) if call.resource == "resourceclaims")
        assert last.version == served
    await node.delete_pod(holder)
    assert boards.history()[-1] == "release c0-all"


async def test_claim_is_prepared_when_its_call_is_the_first_to_meet_the_new_version(make_node):
    node = await make_node("1.33.4")
    await node.start_agent(Boards().entry(), timing=replace(SHORT_TIMING, wipe_window=0))
    pod = node.create_pod(claims=[node.claim(by_id("b0"))])
    await node.until(lambda: node.api.slices.watches)
    node.api.stall_watches()
    node.upgrade("1.34.3")
    assert (await node.sync_pod(pod)).main.env["HAS_b0"] == "1"


async def test_taint_that_a_real_write_loses_is_followed_by_withdrawal_and_the_log_says_so(make_node, caplog):
    caplog.set_level("INFO")
    node = await make_node("1.36.0")
    boards = Boards([board("b0", fault="too hot"), board("b1")])
    await node.start_agent(boards.entry())
    boards.change("b0", fault=None)
    await node.until(lambda: free(node) == {"b0", "b1"})

    node.api.release.gates -= {TAINTS}  # as behind a load balancer, where no watch ends
    boards.change("b1", fault="too hot")
    await node.until(lambda: node.published(NAME).keys() == {"b0"})
    assert "taint" in caplog.text.lower()


async def test_plain_devices_need_no_probe(make_node):
    node = await make_node("1.36.0")
    await node.start_agent(Boards().entry())
    assert not any(call.dry_run for call in node.api.calls)


async def test_fallbacks_are_logged_and_a_restart_writes_nothing_with_the_gates_off_or_on(node, caplog):
    caplog.set_level("INFO")
    boards = hardware()
    for gates in (False, True):
        node.upgrade("1.34.3", gates)
        await node.start_agent(boards.entry())
        await node.stop_agent()
        node.api.calls.clear()
        await node.start_agent(boards.entry())
        await node.stop_agent()
        assert node.api.writes() == []
    assert all(gate in caplog.text for gate in ("DRADeviceTaints", "DRAPartitionableDevices", "DRAConsumableCapacity"))
