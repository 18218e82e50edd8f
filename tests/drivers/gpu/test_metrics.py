"""What the `gpu` driver publishes of each maker's GPUs, and that a scrape leaves idle and broken ones alone."""

import threading

import pytest

from dev.harness.fake_gpus import FakeGpus
from dev.harness.fake_nvml.mig import FakeMig
from dev.harness.waiting import wait_for
from devlet.drivers.gpu import metrics
from devlet.model.metrics import check_metrics
from tests.drivers.gpu.nvidia.test_maker import no_lingering, node  # noqa: F401
from tests.drivers.gpu.trees import devices_of, driver_on

LOAD = {"utilization": 40, "memory_used": 1 << 30, "celsius": 61, "milliwatts": 250_500}
SHOWN = {"utilization_ratio": 0.4, "memory_used_bytes": 1 << 30, "memory_total_bytes": 80 << 30}
SHOWN |= {"temperature_celsius": 61, "power_watts": 250.5}


def read(driver, devices=None):
    values, problem = check_metrics(driver.device_metrics(devices or list(devices_of(driver).values())))
    assert problem is None
    return {id: {name.removeprefix("gpu_"): value for name, value in each.items()} for id, each in values.items()}


@pytest.mark.parametrize("without", [[], ["nvmlDeviceGetTemperatureV"]])
def test_nvidia_gpu_counts_once_whether_whole_or_partitioned(node, without):  # noqa: F811
    node.fake.install(without=without)
    whole, split = node.fake.add_gpu(**LOAD), node.fake.add_gpu(milliwatts=0)
    mig = FakeMig(split)
    for start in (0, 1):
        mig.create(19, start)
    devices = node.start()
    assert len(devices) == 3
    assert read(node.driver, devices) == {
        whole.uuid: SHOWN,
        split.uuid: {"memory_used_bytes": 0, "memory_total_bytes": 80 << 30, "power_watts": 0},
    }


def test_scrapes_do_not_open_nvml_on_an_idle_node_nor_keep_it_open_for_an_unbind(node, no_lingering):  # noqa: F811
    gpu = node.fake.add_gpu(**LOAD)
    devices = node.start()
    wait_for("NVML to be shut down", lambda: not (read(node.driver, devices) or node.fake.in_use))
    assert read(node.driver, devices) == {} and not node.fake.in_use
    node.held.append(type("Held", (), {"devices": devices}))
    node.devices()
    assert read(node.driver, devices) == {gpu.uuid: SHOWN}
    gpu.begin_unbind()
    assert read(node.driver, devices) == {}
    wait_for("NVML to be shut down", lambda: not (read(node.driver, devices) or node.fake.in_use))


def test_gpu_that_hangs_hides_no_other_and_costs_one_thread(node, monkeypatch):  # noqa: F811
    monkeypatch.setattr(metrics, "READ_SECONDS", 0.2)
    hung, good = node.fake.add_gpu(**LOAD), node.fake.add_gpu(**LOAD)
    devices = node.start()
    hung.hang("nvmlDeviceGetPowerUsage")
    for _ in range(3):
        wait_for("the good GPU alone", lambda: read(node.driver, devices) == {good.uuid: SHOWN})
    assert sum("read_one" in thread.name for thread in threading.enumerate()) == 1
    hung.mend()
    wait_for("both GPUs", lambda: len(read(node.driver, devices)) == 2)


def test_amd_and_intel_show_what_sysfs_has_unless_they_sleep(tmp_path):
    tree = FakeGpus(tmp_path)
    whole, split, asleep = (tree.amd(memory=80 << 30, partitions=count) for count in (1, 4, 1))
    for folder in map(tree.folder, (whole, split, asleep)):
        tree.write(folder, gpu_busy_percent=40, mem_info_vram_used=1 << 30)
        sensors = {"temp2_input": 61_000, "power1_average": "", "power1_input": 250_500_000}
        tree.write(folder / "hwmon/hwmon3", name="amdgpu", **sensors)
    tree.write(tree.folder(asleep) / "power", runtime_status="suspended")
    card, _integrated = tree.intel(), tree.intel()
    tree.write(tree.folder(card) / "hwmon/hwmon1", name="i915_gt0", energy1_input=1)
    tree.write(tree.folder(card) / "hwmon/hwmon2", name="i915", energy1_input=5_000_000, temp1_input=45_000)
    assert read(driver_on(tmp_path)) == {
        whole: SHOWN,
        f"gpu-{split}": SHOWN,
        card: {"temperature_celsius": 45, "energy_joules_total": 5},
    }
