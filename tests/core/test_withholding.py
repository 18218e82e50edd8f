import asyncio

import pytest

from tests.boards import board
from tests.core.wiring import pod


@pytest.fixture
async def pause_after(start_core):
    """Fails or prepares a device, and returns for how long it is withheld. That pause is then ended early."""
    withholding, record = (await start_core(board("b0"))).usage.withholding, pod("a", "b0")
    record.devices = (board("b0"),)

    def attempt(*, fails=True, waited=0):
        withholding.note_failure(record, "no firmware", waited) if fails else withholding.note_success(record)
        seconds = max(0, withholding.pauses_end_at() - asyncio.get_running_loop().time())
        withholding._device_pauses._end("b0")
        return round(seconds)

    return attempt


async def test_pause_doubles_up_to_its_limit_and_starts_again_after_a_success(pause_after):
    assert [pause_after() for _ in range(6)] == [30, 60, 120, 240, 300, 300]
    assert [pause_after(fails=False), pause_after()] == [0, 30]


async def test_failure_that_held_up_the_node_gets_the_longest_pause_at_once(pause_after):
    assert pause_after(waited=30) == 300
