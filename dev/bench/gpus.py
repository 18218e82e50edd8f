"""What eight NVIDIA GPUs add to the agent's memory and idle CPU, with the fake library in place of NVIDIA's."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from dev import harness
from dev.bench.claims import Claims, calling
from dev.bench.plugin import Plugin
from dev.bench.report import Row
from dev.bench.rig import DEVLET, Rig
from dev.harness.fake_nvml import FakeNvml

GPUS = 8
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


@dataclass(frozen=True)
class Pair:
    """An agent with GPUs, and one with as many mock devices."""

    gpus: Plugin
    baseline: Plugin
    fake: FakeNvml

    def rows(self, used: Mapping[Plugin, float]) -> Iterator[Row]:
        if not self.fake.in_use:
            raise RuntimeError(f"the agent was not waiting for XIDs\n{self.gpus.describe()}")
        total, usual = self.gpus.mebibytes(), self.baseline.mebibytes()
        nvml = float(subprocess.check_output([sys.executable, "-c", _NVML_ALONE, self.fake.library]))
        samples = {DEVLET: [total - usual - nvml], "in all": [total], "8 mock devices": [usual], "NVML": [nvml]}
        yield Row("Memory that 8 GPUs add, beyond NVML's own", "MiB", samples, 5)
        samples = {DEVLET: [used[self.gpus]], "8 mock devices": [used[self.baseline]]}
        yield Row("Idle CPU, 8 GPUs of which one is held", "ms/s", samples, 1.25 * used[self.baseline], "1.25 x mock")


@contextlib.contextmanager
def serving(rig: Rig) -> Iterator[Pair]:
    """Both agents, each with one device held. The node has the GPUs' device nodes meanwhile."""
    name, claims = rig.driver_name(), Claims(rig)
    fake = FakeNvml(rig.cluster.logs / rig.fresh_name(), gpus=GPUS)
    entry = {"type": "gpu", "name": name, "nvidia": {"driverRoot": str(fake.root)}}
    with (
        fake.nodes_on(rig.cluster.node),
        rig.devlet(name, [entry], "both") as gpus,
        rig.mock("both", count=GPUS) as baseline,
    ):
        for plugin, resource in ((gpus, "gpu"), (baseline, "card")):
            plugin.wait_ready()
            rig.cluster.wait_allocatable(f"{plugin.name}/{resource}", GPUS)
            devices = harness.wait_for("slices", partial(rig.cluster.devices, plugin.name), explain=plugin.describe)
            with calling(rig.cluster.node, plugin) as caller:  # The agent waits for XIDs only while a GPU is held.
                caller.prepare(claims.make(plugin.name, list(devices)[:1]))
        yield Pair(gpus, baseline, fake)
