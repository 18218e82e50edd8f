"""The `gpu` driver on this machine's real NVIDIA GPUs. These tests change no setting of any GPU."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import devlet
from dev.harness.bare_root import CUDA_PROGRAM, run_in_root
from devlet.agent.host import NodeHost
from devlet.drivers.gpu.driver import Gpus
from devlet.drivers.gpu.settings import GpuSettings, NvidiaSettings, Rule
from devlet.model.edits import combine
from devlet.model.quantity import quantity
from devlet.platform.root import HostRoot

UUID = r"(?:GPU|MIG)-[0-9a-f-]{36}"


def smi(*arguments):
    if not shutil.which("nvidia-smi"):
        pytest.fail("nvidia-smi is not on PATH; run these tests on a machine with an NVIDIA GPU", pytrace=False)
    return subprocess.check_output(["nvidia-smi", *arguments], text=True)


@pytest.fixture
def listed():
    """By its UUID, each whole GPU as nvidia-smi describes it."""
    fields = ("uuid", "name", "pci.bus_id", "memory.total", "mig.mode.current")
    lines = smi(f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits").splitlines()
    rows = [dict(zip(fields, line.split(", "), strict=True)) for line in lines]
    assert rows
    return {row["uuid"]: row for row in rows}


@pytest.fixture
def driver(tmp_path, listed):
    driver = Gpus()
    driver.name, driver.host = "gpu.example.com", NodeHost("node", HostRoot(Path("/")), str(tmp_path / "state"))
    nvidia = NvidiaSettings(driver_root=os.environ.get("DRIVER_ROOT"), toolkit=False)
    driver.settings = GpuSettings({"gpu": Rule(vendor="nvidia")}, nvidia)
    yield driver
    driver.stop()


@pytest.fixture
def devices(driver):
    found = list(driver.discover())
    devices = [each for each in found if isinstance(each, devlet.Device)]
    assert devices, found
    return devices


def test_discovery_agrees_with_nvidia_smi(listed, devices):
    partitioned = {uuid for uuid, row in listed.items() if row["mig.mode.current"] == "Enabled"}
    assert {device.id for device in devices} == set(re.findall(UUID, smi("-L"))) - partitioned
    assert [device.fault for device in devices if device.fault] == []
    for device in devices:
        if row := listed.get(device.id):
            assert device.attributes["model"] == row["name"]
            assert row["pci.bus_id"].lower().endswith(device.attributes["resource.kubernetes.io/pciBusID"])
            if row["memory.total"].isdigit():  # A GPU that shares the machine's memory has none.
                assert quantity(device.capacity["memory"]) / 2**20 == pytest.approx(int(row["memory.total"]), abs=1)


@pytest.fixture
def run_with(driver, tmp_path_factory):
    """Runs a program in a root that has only the C library and what devlet gives with a device."""

    def run(device, *argv):
        allocation = devlet.Allocation(id="test", devices=(device,), exclusive=(), params=None, api="dra")
        try:
            edits = combine([device.edits, driver.prepare(allocation)])
            done = run_in_root(tmp_path_factory.mktemp("root"), edits, argv)
        finally:
            driver.release(allocation)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_cuda_runs_on_the_given_device_and_sees_no_other(devices, run_with):
    for device in devices:
        assert re.findall(r"ran on (\S+)", run_with(device, CUDA_PROGRAM)) == [device.id.partition("-")[2]]


def test_nvidia_smi_sees_the_given_device(devices, run_with):
    for device in devices:
        assert device.id in re.findall(UUID, run_with(device, "/usr/bin/nvidia-smi", "-L"))
