"""How long the commands that list devices take on a node with very many."""

import sys
import time
from collections.abc import Iterator

from dev.bench.report import Row
from dev.bench.rig import DEVLET, Rig

# The mock driver refuses more than 10,000 devices.
_DRIVER = """
import devlet

class Cards(devlet.Driver):
    name = "cards.example.com"

    def discover(self):
        for n in range({size}):
            yield devlet.Device(f"card-{{n}}", "card", edits=devlet.Edits(env=dict(CARD=str(n))))
"""


def _seconds(rig: Rig, devices: int, *arguments: str) -> dict[str, list[float]]:
    samples = []
    for _ in range(rig.rounds(5)):
        began = time.monotonic()
        printed = rig.cluster.node.run(sys.executable, "-m", "devlet", *arguments)
        samples.append(time.monotonic() - began)
        if printed.count("\n") < devices:
            raise RuntimeError(f"devlet {arguments[0]} has not listed {devices} devices:\n{printed[:1000]}")
    return {DEVLET: samples}


def tables(rig: Rig) -> Iterator[Row]:
    # A folder of its own keeps `devlet status` from asking the agents of earlier measures.
    folder = f"--kubelet-dir=/var/lib/{rig.fresh_name()}"
    with rig.mock("device-plugin", folder, count=10_000) as plugin:
        plugin.wait_ready()
        yield Row("`devlet status`, 10,000 devices", "s", _seconds(rig, 10_000, "status", folder), 2)
    driver = rig.cluster.logs / f"{rig.fresh_name()}.py"
    for size, limit in [(10_000, 2), (50_000, None)]:
        driver.write_text(_DRIVER.format(size=size))
        yield Row(f"`devlet devices`, {size:,} devices", "s", _seconds(rig, size, "devices", f"{driver}:Cards"), limit)
