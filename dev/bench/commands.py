"""How long the commands that list devices take on a node with very many."""

import json
import sys
import time
from collections.abc import Iterator

from dev.bench.report import Row
from dev.bench.rig import DEVLET, Rig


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
    config = rig.cluster.logs / f"{rig.fresh_name()}.yaml"
    for resources in (1, 5):
        cards = {f"card{index}": {"count": 10_000} for index in range(resources)}
        config.write_text(json.dumps({"drivers": [{"type": "mock", "name": rig.driver_name(), "resources": cards}]}))
        samples = _seconds(rig, size := 10_000 * resources, "devices", f"--config={config}")
        yield Row(f"`devlet devices`, {size:,} devices", "s", samples, 2 if resources == 1 else None)
