"""The skipping clock, without a node."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from devlet.platform.tasks import in_thread
from devlet.testing.clock import SkippingLoop


async def in_pool(work):
    """The way in which the ledger waits for its writer thread."""
    with ThreadPoolExecutor(1) as pool:
        await asyncio.wrap_future(pool.submit(work))


@pytest.mark.parametrize("run_in_thread", [in_thread, in_pool])
def test_clock_skips_an_hours_sleep_but_not_while_a_thread_of_the_agent_works(run_in_thread):
    async def scenario():
        with loop.skipping():
            async with asyncio.timeout(600):
                await run_in_thread(lambda: time.sleep(0.1))
            await asyncio.sleep(3600)

    with contextlib.closing(SkippingLoop()) as loop:
        loop.run_until_complete(scenario())
        assert loop.time() - time.monotonic() > 3000
