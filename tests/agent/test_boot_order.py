"""An agent under systemd says that it has started only when the kubelet would find the held devices healthy."""

import asyncio
import socket
import uuid
from dataclasses import replace

import pytest

from devlet.sim.agent import SHORT_TIMING
from tests.boards import ONE, Boards, board


@pytest.fixture
def systemd():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{uuid.uuid4()}")
        listener.setblocking(False)
        yield listener


async def start(node, boards, systemd, boot_wait=600):
    address, timing = "@" + systemd.getsockname()[1:].decode(), replace(SHORT_TIMING, boot_wait=boot_wait)
    return await node.start_agent(boards.entry(), wait=False, notify_socket=address, timing=timing)


async def message(systemd):
    return await asyncio.wait_for(asyncio.get_running_loop().sock_recv(systemd, 100), 20)


async def test_kubelet_is_held_back_until_a_held_device_has_appeared(node, systemd, caplog):
    boards = Boards([board("b0")])
    await node.start_agent(boards.entry())
    await node.run_pod(limits=ONE)
    await node.kill_agent()
    await node.stop_kubelet()
    boards.devices = []

    await start(node, boards, systemd)
    await node.until(lambda: "is not registered" in caplog.text)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(message(systemd), 0.2)

    boards.devices = [board("b0")]
    boards.driver.changed()
    assert await message(systemd) == b"READY=1"


async def test_broken_driver_holds_the_kubelet_back_only_until_the_limit(node, systemd, caplog):
    await node.stop_kubelet()
    await start(node, Boards(on_discover=lambda: 1 / 0), systemd, boot_wait=0.1)
    assert await message(systemd) == b"READY=1"
    assert [record.levelname for record in caplog.records if record.name.endswith("boot_order")] == ["WARNING"]
