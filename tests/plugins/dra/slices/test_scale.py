import itertools
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from devlet.core.timing import Timing
from devlet.sim import SHORT_TIMING
from tests.boards import NAME, Boards, board, free, partitions, request, run_by, run_claim

AT_REST = replace(SHORT_TIMING, wipe_window=0, wipe_check=3600)


async def test_ten_thousand_devices_are_written_once_and_a_fault_rewrites_one_slice(make_node):
    node = await make_node("1.36.0")
    boards = Boards([board(f"b{n}") for n in range(10_000)])
    await node.start_agent(boards.entry(), api="dra", timing=AT_REST)
    assert len(node.published(NAME)) == 10_000
    assert len(node.api.writes()) == len(node.slices()) == 157

    node.api.calls.clear()
    boards.change("b5000", fault="too hot")
    await node.until(node.api.writes)
    await node.stop_agent()
    await node.start_agent(boards.entry(), api="dra", timing=AT_REST)
    assert [call.verb for call in node.api.writes()] == ["update"]
    assert node.published(NAME)["b5000"]["taints"]


@pytest.mark.parametrize(("version", "writes"), [("1.34.3", 1), ("1.36.0", 2)])
async def test_dp_holder_of_a_partition_rewrites_only_its_device_and_its_counters(make_node, version, writes):
    node = await make_node(version, gates=True)
    await node.start_agent(Boards([device for n in range(40) for device in partitions(f"c{n}")]).entry())
    node.api.calls.clear()
    [held] = (await node.run_pod(limits={f"{NAME}/half": 1})).main.device_ids[f"{NAME}/half"]
    await node.until(lambda: node.api.writes() and held.split("-")[0] + "-all" not in free(node))
    await node.stop_agent()
    assert 1 <= len(node.api.writes()) <= writes


async def test_agent_makes_the_requests_that_the_docs_count_and_asks_only_about_its_own_node(make_node):
    def requests():
        calls, node.api.calls = node.api.calls, []
        for call in calls:
            if call.verb in ("list", "watch"):
                assert f"spec.nodeName={node.name}" in call.query["fieldSelector"]
            if call.verb == "watch":
                assert 48 <= int(call.query["timeoutSeconds"]) <= 54
        return Counter("dry run" if call.dry_run else f"{call.verb} {call.resource}" for call in calls)

    def report(allocation):
        if allocation.devices[0].resource == "half":
            allocation.report(allocation.devices[0], data={"ready": True})

    node = await make_node(gates=True)
    boards = Boards([board("b0", shares=2), *partitions()], on_prepare=report)
    watch = {"list resourceslices": 1, "watch resourceslices": 1}
    start = {"get /apis/resource.k8s.io/v1": 2, "get nodes": 2, "dry run": 1, **watch}
    for writes in ({"create resourceslices": 1}, {}):
        await node.stop_agent()
        await node.until(lambda: not node.api.slices.watches)
        await node.start_agent(boards.entry(), api="dra", timing=AT_REST)
        await node.until(lambda: node.api.slices.watches)
        assert requests() == start | writes

    await node.delete_pod(await run_claim(node, request(resource="board")))
    assert requests() == {"get resourceclaims": 1}
    pod = await run_claim(node, request(resource="half"))
    await node.until(lambda: "devices" in pod.claims[0].status)
    await node.delete_pod(pod)
    assert requests() == {"get resourceclaims": 1, "patch resourceclaims/status": 1}

    node.api.slices.end_watches()
    await node.until(lambda: any(call.dry_run for call in node.api.calls) and node.api.slices.watches)
    assert requests() == {"get /apis/resource.k8s.io/v1": 1, "get nodes": 1, "dry run": 1, **watch}


async def test_pod_costs_a_write_at_each_end_where_both_apis_offer_its_device(node):
    await node.start_agent(Boards().entry(), timing=AT_REST)
    for api, resource in (("dra", "nodes/status"), ("device-plugin", "resourceslices")):
        node.api.calls.clear()
        pod = await run_by(node, api)
        await node.until(lambda resource=resource: node.api.writes(resource))
        await node.delete_pod(pod)
        await node.until(lambda resource=resource: len(node.api.writes(resource)) > 1)
        assert [call.resource for call in node.api.calls if call.verb not in ("get", "watch")] == [resource] * 2


def test_docs_count_the_checks_for_a_wipe():
    timing, docs = Timing(), (Path(__file__).parents[4] / "docs/dra.md").read_text()
    assert f"every {timing.wipe_check} s, {timing.wipe_window // timing.wipe_check} in all" in docs


@pytest.mark.parametrize("first", ["probe", "write"])
async def test_retry_after_is_honoured_and_a_throttled_probe_is_not_taken_for_an_answer(make_node, first):
    node = await make_node("1.36.0")
    boards = Boards()
    await node.start_agent(boards.entry(), api="dra", timing=AT_REST)
    await node.until(lambda: node.api.slices.watches)
    node.api.calls.clear()

    node.api.throttle(1, retry_after=1)
    boards.change("b0", **({"shares": 2} if first == "probe" else {"capacity": {"memory": 1}}))
    await node.until(lambda: "capacity" in node.published(NAME).get("b0", {}))

    [(refused, following)] = [pair for pair in itertools.pairwise(node.api.calls) if pair[0].status == 429]
    assert following.at - refused.at >= 1
    assert [call.status for call in node.api.writes()].count(200) == 1
