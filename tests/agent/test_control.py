import asyncio
import contextlib
import select

import pytest

from devlet.agent.control import serve_control
from devlet.kubelet import sockets


@pytest.mark.parametrize("turns", range(8))
async def test_client_that_connects_just_before_the_agent_stops_is_not_left_waiting(tmp_path, turns):
    """asyncio accepts a connection over several turns of its loop, and the stop may come at any of them."""
    path = tmp_path / "devlet.sock"
    with contextlib.ExitStack() as stack:
        async with serve_control(path, lambda request: asyncio.Future()):
            client = stack.enter_context(sockets.connect(path))
            for _ in range(turns):
                await asyncio.sleep(0)
        await asyncio.sleep(0)  # A transport closes its socket one turn after it is told to.

        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert select.select([client], [], [], 0)[0] == [client]
