from dataclasses import dataclass
from typing import Literal

import devlet


@dataclass
class Params:
    sides: Literal[6, 12, 20] = 6


class Dice(devlet.Driver[Params]):
    name = "dice.example.com"

    def discover(self):
        edits = devlet.Edits(device_nodes=[devlet.DeviceNode("/dev/urandom", "/dev/die")])
        for resource, color in [("wood", "brown"), ("glass", "blue"), ("glass", "red")]:
            yield devlet.Device(f"{color}-die", resource, attributes={"color": color}, edits=edits)

    def prepare(self, allocation):
        return devlet.Edits(env={"DIE": allocation.devices[0].id, "DIE_SIDES": str(allocation.params.sides)})

    def release(self, allocation):
        print(f"{allocation.devices[0].id} is back in the cup", flush=True)
