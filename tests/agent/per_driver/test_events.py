import pytest

import devlet
from devlet.agent.per_driver import events
from devlet.sim import PodFailure
from tests.boards import NAME, Boards, board, is_offered, raising, request
from tests.core.ledger_files import command


def reported(node):
    return [(event["reason"], event["involvedObject"]["kind"]) for event in node.api.events]


async def test_failure_recovery_and_failed_release_are_events(node):
    boards = Boards(on_release=raising(devlet.Rejected("the reset timed out")))
    await node.start_agent(boards.entry())

    for count, fault in enumerate(["too hot\x1b", None], 1):
        boards.change("b1", fault=fault)
        await node.until(lambda count=count: len(node.api.events) == count)
    with pytest.raises(PodFailure):
        await node.delete_pod(await node.run_pod(claims=[node.claim(request())]))
    await node.until(lambda: len(node.api.events) == 3)

    assert reported(node) == [("DeviceFailed", "Node"), ("DeviceRecovered", "Node"), ("ReleaseFailed", "ResourceClaim")]
    assert all(part in node.api.events[0]["message"] for part in ("b1", NAME, "node-1", r"too hot\x1b"))
    assert "the reset timed out" in node.api.events[2]["message"]


async def test_cordon_is_reported_with_its_reason_beside_a_fault(node):
    await node.start_agent(Boards([board("b0", fault="hot")]).entry())

    for count, (name, reason) in enumerate([("cordon", "fan"), ("cordon", "pump"), ("uncordon", None)], 2):
        await command(node, name, device="b0", reason=reason)
        await node.until(lambda count=count: len(node.api.events) == count)

    assert [(event["reason"], event["type"]) for event in node.api.events] == [
        ("DeviceFailed", "Warning"),
        *[("DeviceCordoned", "Normal")] * 2,
        ("DeviceUncordoned", "Normal"),
    ]
    assert [event["message"].split()[-1] for event in node.api.events[1:3]] == ["fan", "pump"]


async def test_flapping_device_sends_no_more_than_a_burst_of_events(node):
    boards = Boards([board("b0")])
    await node.start_agent(boards.entry())

    for fault in ["hot", None] * events.BURST:
        boards.change("b0", fault=fault)
        await node.until(lambda fault=fault: is_offered(node) == (not fault, not fault))

    assert 2 <= len(node.api.events) <= events.BURST
