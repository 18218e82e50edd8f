"""What eight NVIDIA GPUs add to the agent's memory and idle CPU, with the fake library in place of NVIDIA's."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

from dev import harness
from dev.bench.claims import Claims, calling
from dev.bench.footprint import SECONDS, cpu_use
from dev.bench.report import Row
from dev.bench.rig import DEVLET, Rig
from dev.harness.fake_nvml import FakeNvml

_GPUS = 8
# The growth of a process that has the agent's other modules, when it loads the bindings and the library.
_NVML_ALONE = """
import ctypes, re, sys, devlet.agent.host
def kibibytes(): return int(re.findall(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[0])
before = kibibytes()
import pynvml
ctypes.CDLL(sys.argv[1])
pynvml.nvmlInit()
print((kibibytes() - before) / 1024)
"""


def measure(rig: Rig) -> Iterator[Row]:
    name, claims = rig.driver_name(), Claims(rig)
    fake = FakeNvml(rig.cluster.logs / rig.fresh_name(), gpus=_GPUS)
    entry = {"type": "gpu", "name": name, "nvidia": {"driverRoot": str(fake.root)}}
    with (
        fake.nodes_on(rig.cluster.node),
        rig.devlet(name, [entry], "both") as gpus,
        rig.mock("both", count=_GPUS) as baseline,
    ):
        for plugin, resource in ((gpus, "gpu"), (baseline, "card")):
            plugin.wait_ready()
            rig.cluster.wait_allocatable(f"{plugin.name}/{resource}", _GPUS)
            devices = harness.wait_for("slices", partial(rig.cluster.devices, plugin.name), explain=plugin.describe)
            with calling(rig.cluster.node, plugin) as caller:  # The agent waits for XIDs only while a GPU is held.
                caller.prepare(claims.make(plugin.name, list(devices)[:1]))
        time.sleep(1)
        used = cpu_use([gpus, baseline], rig.rounds(SECONDS))
        if not fake.in_use:
            raise RuntimeError(f"the agent was not waiting for XIDs\n{gpus.describe()}")
        total, usual = gpus.mebibytes(), baseline.mebibytes()
    nvml = float(subprocess.check_output([sys.executable, "-c", _NVML_ALONE, fake.library]))
    samples = {DEVLET: [total - usual - nvml], "in all": [total], "8 mock devices": [usual], "NVML": [nvml]}
    yield Row("Memory that 8 GPUs add, beyond NVML's own", "MiB", samples, 5)
    samples = {DEVLET: [used[gpus]], "8 mock devices": [used[baseline]]}
    yield Row("Idle CPU, 8 GPUs of which one is held", "ms/s", samples, 1.25 * used[baseline], "1.25 x mock")
