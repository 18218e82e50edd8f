"""Without consumable capacity, each share is a device of its own in the slices."""

import pytest

from tests.boards import NAME, Boards, board, request, run_claim, would_get


def with_memory(amount):
    return request(selector=f'device.capacity["{NAME}"].memory.compareTo(quantity("{amount}")) >= 0')


@pytest.mark.cel
async def test_claim_is_granted_a_share_only_if_the_share_has_what_it_selects(make_node):
    node = await make_node(gates=False)
    boards = Boards([board("b0", shares=4, capacity={"memory": "16Gi"})])
    await node.start_agent(boards.entry())
    assert [device["capacity"] for device in node.published(NAME).values()] == [{"memory": {"value": "4Gi"}}] * 4
    assert would_get(node, with_memory("12Gi")) == []

    await run_claim(node, with_memory("4Gi"))
    assert boards.allocations("prepare")[0].consumed == {"b0": {"memory": 4 * 2**30}}
    assert len(node.published(NAME)) == 4
