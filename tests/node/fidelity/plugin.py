"""The driver on both nodes. Loading it makes its agent write down each call that arrives, before any handler runs."""

import dataclasses
import json
import math
import os
from typing import Literal

from google.protobuf.json_format import MessageToDict

import devlet
from devlet.kubelet import server

DEVICES = {"a": "/dev/null", "b": "/dev/zero", "c": "/dev/full"}
FILES = "/run/fidelity"


@dataclasses.dataclass
class Params:
    mode: Literal["plain", "fast", "broken"] = "plain"


class Probe(devlet.Driver[Params]):
    name = "fidelity.example.com"

    def discover(self):
        for name, path in DEVICES.items():
            edits = devlet.Edits(
                env={f"PROBE_{name.upper()}": "present"},
                device_nodes=[devlet.DeviceNode(path, f"/dev/probe/{name}")],
                mounts=[devlet.Mount(f"{FILES}/{name}", f"/probe/{name}", read_only=name != "a")],
            )
            yield devlet.Device(id=name, resource="card", edits=edits)

    def prefer(self, available, required, count):
        # Left to itself, a real kubelet chooses at random.
        return sorted(available, key=lambda device: (device not in required, device.id))[:count]

    def prepare(self, allocation):
        if allocation.params.mode == "broken":
            raise devlet.Rejected("it is broken")
        # The same name for every allocation, to see whose value a container with several gets.
        held = "".join(sorted(device.id for device in allocation.devices))
        return devlet.Edits(env={f"PROBE_MODE_{held.upper()}": allocation.params.mode, "PROBE_WINNER": allocation.api})


def _recorded(route, socket):
    async def answer(stream, request):
        if server.PROBE_HEADER not in stream.metadata:
            # Up to the next 5 s, which also hides that the simulator gives registration 5 s for the real 1.
            seconds = stream.deadline and 5 * math.ceil(stream.deadline.time_remaining() / 5)
            call = {"socket": str(socket), "method": route.method.path, "seconds": seconds}
            with open(os.environ["FIDELITY_CALLS"], "a") as calls:
                print(json.dumps(call | {"request": MessageToDict(request)}), file=calls)
        await route.answer(stream, request)

    return dataclasses.replace(route, answer=answer)


if "FIDELITY_CALLS" in os.environ:
    _init = server.Server.__init__
    server.Server.__init__ = lambda self, path, routes: _init(self, path, [_recorded(each, path) for each in routes])
