"""A driver's devices that have nodes, and that a test can replug."""

import asyncio
import itertools

import devlet
from devlet.agent.control import SOCKET_NAME, ask
from tests.boards import NAME, Boards, board


class Sticks(Boards):
    """As on a real kernel, a stick gets another node each time that it is plugged in."""

    def __init__(self, node, *ids):
        super().__init__([])
        self._node, self._numbers = node, itertools.count()
        for id in ids or ["b0"]:
            self.plug(id)

    def plug(self, id="b0", path=None, **edits):
        path = path or f"/dev/ttyUSB{next(self._numbers)}"
        self._node.machine.write(path)
        stick = board(id, edits=devlet.Edits(device_nodes=[devlet.DeviceNode(path, f"/dev/{id}")], **edits))
        self.devices = [*(each for each in self.devices if each.id != id), stick]
        if self.driver:
            self.driver.changed()
        return path

    def unplug(self, id="b0"):
        self.become(*(each for each in self.devices if each.id != id))


def runtime_of(node):
    return node.agents[-1].agent.supervisors[0].runtime


def status_of(node, id="b0"):
    return next(each for each in runtime_of(node).devices_status() if each["id"] == id)


def stale(node, id="b0"):
    return [each["container"] for holder in status_of(node, id)["holders"] for each in holder["stale"]]


async def problems(node):
    socket = node.path(f"/var/lib/kubelet/plugins/{NAME}") / SOCKET_NAME
    return (await asyncio.to_thread(ask, socket, command="status"))["problems"]


async def discoveries(node, count=3):
    """Let the agent look at the devices a few more times, and act on what it finds."""
    inventory = runtime_of(node).inventory
    for _ in range(count):
        needed = inventory.begun + 1
        inventory.stale.notify()
        await node.until(lambda needed=needed: inventory.ran.count >= needed)


def events(node, reason):
    return [each["involvedObject"]["name"] for each in node.api.events if each["reason"] == reason]
