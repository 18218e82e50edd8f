"""A driver that tests steer, and that writes down every call of its hooks."""

import asyncio
import threading
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal
from unittest import mock

import devlet
from devlet.agent.control import SOCKET_NAME, ask
from devlet.config import entry_for
from devlet.sim import Request, Unschedulable

NAME = "fpga.example.com"
RESOURCE = f"{NAME}/board"
ONE = {RESOURCE: 1}


@dataclass
class Params:
    bitstream: Literal["idle", "fft"] = "idle"
    clock_speed: int = 100
    overclock: Annotated[bool, devlet.ClassOnly] = False


def board(id, **fields):
    return devlet.Device(id, **{"resource": "board", "edits": devlet.Edits(env={f"HAS_{id}": "1"}), **fields})


def request(*devices, **fields):
    return Request(NAME, devices=devices, **fields)


def ids(devices):
    return [device.id for device in devices]


@dataclass
class Boards:
    """The hardware, which outlasts any agent. `on_prepare` and `on_release` run inside the hooks, on their threads."""

    devices: list = field(default_factory=lambda: [board("b0"), board("b1")])
    calls: list = field(default_factory=list)
    driver: devlet.Driver | None = None
    on_prepare: object = lambda allocation: devlet.Edits(env={"BITSTREAM": allocation.params.bitstream})
    on_release: object = lambda allocation: None
    on_discover: object = lambda: None
    traits: dict = field(default_factory=dict)
    """Class attributes of the driver, such as `share_policy`."""

    def entry(self, **keys):
        boards = self

        class Fpga(devlet.Driver[Params]):
            name = NAME

            def start(self):
                boards.driver = self

            def discover(self):
                boards.on_discover()
                return list(boards.devices)

            def prepare(self, allocation):
                boards.calls.append(("prepare", allocation))
                return boards.on_prepare(allocation)

            def release(self, allocation):
                boards.calls.append(("release", allocation))
                return boards.on_release(allocation)

        for name, value in self.traits.items():
            setattr(Fpga, name, value)
        return entry_for(Fpga, **keys)

    def allocations(self, hook):
        return [allocation for name, allocation in self.calls if name == hook]

    def history(self):
        """Such as ["prepare b0", "release b0"]."""
        return [f"{name} {','.join(ids(allocation.devices))}" for name, allocation in self.calls]

    def become(self, *devices):
        self.devices = list(devices)
        self.driver.changed()

    def change(self, id, **fields):
        self.become(*(replace(device, **fields) if device.id == id else device for device in self.devices))


def raising(error):
    def hook(allocation):
        raise error

    return hook


def no_new_threads():
    """Inside this block a thread fails to start, as it does in a pod that is at its limit of processes."""
    return mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread"))


async def run_by(node, api, *devices, **spec):
    """A pod with one board. Under DRA it may name the board, as a scheduler that lags would."""
    if api == "dra":
        return await node.run_pod(claims=[node.claim(request(*devices))], **spec)
    return await node.run_pod(limits=ONE, **spec)


async def restart_with_deleted_ledger(node, boards):
    """The holders are adopted again, and then an operator lifts the quarantine that the loss causes."""
    folder = node.path(f"/var/lib/kubelet/plugins/{NAME}")
    await node.stop_agent()
    for path in folder.glob("ledger.db*"):
        path.unlink()
    await node.start_agent(boards.entry())
    await asyncio.to_thread(ask, folder / SOCKET_NAME, command="clear-doubts")


def would_get(node, asked):
    """The devices that the scheduler would give a new claim now."""
    claim = node.claim(asked)
    try:
        return node.allocate(claim).devices
    except Unschedulable:
        return []
    finally:
        node.delete_claim(claim)


def by_id(id, **fields):
    """A request that goes through the scheduler, which one that names its devices does not."""
    return request(attributes={"id": id}, **fields)


def free(node, **fields):
    """The ids of the devices of which a new claim could get one."""
    published = {device["attributes"]["id"]["string"] for device in node.published(NAME).values()}
    return {id for id in published if would_get(node, by_id(id, **fields))}


async def run_claim(node, asked, namespace="default"):
    """A pod with a claim of its own, once the scheduler can meet that."""
    await node.until(lambda: would_get(node, asked))
    return await node.run_pod(claims=[node.claim(asked, namespace=namespace)], namespace=namespace)


def partitions(card="c0"):
    """A whole card and its two halves, each kind a resource."""
    memory, left, right = (devlet.Counter(card, *kind) for kind in (("memory", "80Gi"), ("left", 1), ("right", 1)))
    return [
        board(f"{card}-all", resource="whole", consumes={memory: "80Gi", left: 1, right: 1}),
        board(f"{card}-left", resource="half", consumes={memory: "40Gi", left: 1}),
        board(f"{card}-right", resource="half", consumes={memory: "40Gi", right: 1}),
    ]


def is_offered(node, id="b0"):
    """By DP, and by DRA."""
    return id in node.healthy(RESOURCE), id in node.published(NAME)


APIS = ["device-plugin", "dra"]
# The agent answers 5.25 s before a deadline, so with this one it waits for 1 s.
# A shorter wait can pass on a busy machine before the call has reached what it is meant to wait for.
SHORT_DEADLINE = 6.25
