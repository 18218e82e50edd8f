"""Adds a `host`, an `exec` or a `gpu` entry to the soak's agent. Each has devices of its own.

Their hooks and containers lock the same kind of file, and write to the same journal, as those of the soak's own driver.
A container learns which devices it has only from the device nodes that it was given.
"""

import sys
from collections.abc import Callable
from pathlib import Path

from dev.harness.fake_nvml import FakeNvml
from dev.soak.rig import Pool, Rig


def _host(rig: Rig) -> None:
    ids = [f"host-lock-{index}" for index in range(rig.count)]
    for minor, id in enumerate(ids):
        rig.cluster.node.run("mknod", f"/dev/{id}", "c", "61", str(minor))  # 61 is reserved for local use.
    rule = {"path": "/dev/host-lock-*", "containerPath": "/dev/locks/"}
    keys = {"type": "dev.soak.built_in:Host", "resources": {"lock": rule}, "podMetrics": True}
    rig.add_entry(f"host.{rig.driver}", keys, Pool(ids))


def _exec(rig: Rig) -> None:
    ids = [f"exec-lock-{index}" for index in range(rig.count)]
    keys = {
        "type": "exec",
        "command": [sys.executable, "-m", "dev.soak.program", rig.shared_on_node, *ids],
        "env": {"PYTHONPATH": str(Path(__file__).parents[2])},
        "metrics": True,
        "podMetrics": True,
    }
    rig.add_entry(f"exec.{rig.driver}", keys, Pool(ids))


def _gpu(rig: Rig) -> None:
    fake = FakeNvml(rig.cluster.logs / "nvidia", gpus=rig.count)
    for gpu in fake.gpus:
        gpu.set(utilization=50, celsius=60, milliwatts=250_000)
    fake.make_nodes_on(rig.cluster.node)
    keys = {
        "type": "dev.soak.built_in:Gpu",
        "resources": {"lock": {"vendor": "nvidia"}},
        "podMetrics": True,
        "nvidia": {"driverRoot": str(fake.root)},
    }
    cases = " ".join(f"(/dev/nvidia{gpu.minor}) echo {gpu.uuid};;" for gpu in fake.gpus)
    in_container = f"$(for node in /dev/nvidia*; do case $node in {cases} esac; done)"
    rig.add_entry(f"gpu.{rig.driver}", keys, Pool([gpu.uuid for gpu in fake.gpus], in_container))


ADDERS: dict[str, Callable[[Rig], None]] = {"host": _host, "exec": _exec, "gpu": _gpu}
