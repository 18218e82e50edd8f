"""The driver that runs on both the real and the simulated node.

If FIDELITY_CALLS names a file, loading this module also makes the agent append to it each gRPC call that arrives,
before any handler runs. The two nodes are compared by those files.
"""

import dataclasses
import json
import math
import os
from typing import Literal

import msgspec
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
        # Without a preference a real kubelet chooses at random, and the two nodes would differ.
        return sorted(available, key=lambda device: (device not in required, device.id))[:count]

    def prepare(self, allocation):
        if allocation.params.mode == "broken":
            raise devlet.Rejected("it is broken")
        # Every allocation sets PROBE_WINNER, which shows whose value a container with several allocations gets.
        held = "".join(sorted(device.id for device in allocation.devices))
        return devlet.Edits(env={f"PROBE_MODE_{held.upper()}": allocation.params.mode, "PROBE_WINNER": allocation.api})


def _recorded(route, socket):
    async def answer(stream, request):
        if server.PROBE_HEADER not in stream.metadata:
            # Deadlines are rounded up to 5 s. That also hides that GetInfo gets 5 s in the simulator and 1 s for real.
            seconds = stream.deadline and 5 * math.ceil(stream.deadline.time_remaining() / 5)
            call = {"socket": str(socket), "method": route.method.path, "seconds": seconds}
            with open(os.environ["FIDELITY_CALLS"], "a") as calls:
                print(json.dumps(call | {"request": MessageToDict(request)}), file=calls)
        await route.answer(stream, request)

    return msgspec.structs.replace(route, answer=answer)


if "FIDELITY_CALLS" in os.environ:
    _init = server.Server.__init__
    server.Server.__init__ = lambda self, path, routes: _init(self, path, [_recorded(each, path) for each in routes])
