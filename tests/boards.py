"""A driver that tests steer, and that writes down every call of its hooks."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

import devlet
from devlet.config import entry_for
from devlet.testing import Request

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

    def entry(self, **keys):
        boards = self

        class Fpga(devlet.Driver[Params]):
            name = NAME

            def start(self):
                boards.driver = self

            def discover(self):
                return list(boards.devices)

            def prepare(self, allocation):
                boards.calls.append(("prepare", allocation))
                return boards.on_prepare(allocation)

            def release(self, allocation):
                boards.calls.append(("release", allocation))
                return boards.on_release(allocation)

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
