import asyncio

from devlet.platform.signal import Signal
from devlet.platform.tasks import supervised
from devlet.sim import until


async def test_work_that_a_library_cancels_is_reported_and_run_again(caplog):
    runs = []

    async def work():
        runs.append(1)
        if len(runs) == 1:
            asyncio.current_task().cancel()
        await asyncio.Future()

    async with supervised("following pods", work, first=0.001):
        await until(lambda: len(runs) == 2)

    assert "following pods failed" in caplog.text


async def test_endless_burst_of_changes_is_cut_off():
    signal = Signal()

    async def burst():
        while True:
            signal.notify()
            await asyncio.sleep(0)

    async with supervised("burst", burst):
        await signal.quiet(0.001)
    assert signal.count > 1
