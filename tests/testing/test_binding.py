"""An author can test a driver whose prepare takes minutes, with no real wait."""

import asyncio

import pytest

import devlet
from devlet.testing import PodFailure

pytestmark = pytest.mark.devlet_node(gates=True)


class Boards(devlet.Driver):
    name = "fpga.example.com"
    prepare_before_binding = True
    seconds = 120

    def discover(self):
        return [devlet.Device("a", "board"), devlet.Device("b", "board")]

    async def prepare(self, allocation):
        await asyncio.sleep(self.seconds)
        if self.host.path(f"/sys/broken-{allocation.devices[0].id}").exists():
            raise devlet.Rejected("it has no link")
        return devlet.Edits(env={"BOARD": allocation.devices[0].id})


def test_pod_waits_for_each_device_until_one_works(devlet_node):
    devlet_node.write("/sys/broken-a")
    devlet_node.start(Boards)
    pod = devlet_node.create_pod(claims=[devlet_node.claim()])
    with pytest.raises(PodFailure, match="no link"):
        pod.start()
    pod.start()
    assert pod.env == {"BOARD": "b"}


def test_scheduler_gives_up_after_ten_minutes(devlet_node):
    devlet_node.start(Boards)
    devlet_node.driver.seconds = 650
    claim = devlet_node.claim()
    with pytest.raises(PodFailure, match="timeout"):
        devlet_node.run_pod(claims=[claim])
    assert claim.devices == []
    devlet_node.advance(60)
    assert set(devlet_node.published()) == {"a", "b"}
