from dev.harness.fake_gpus import FakeGpus
from devlet.drivers.gpu.amd import Amd
from devlet.drivers.gpu.settings import Rule
from tests.drivers.gpu.trees import devices_of, driver_on


def preferred(root, count, required=(), without=(), rules=None):
    devices = devices_of(driver := driver_on(root, rules))
    available = [device for id, device in devices.items() if id not in without]
    return {device.id for device in driver.prefer(available, [devices[id] for id in required], count)}


def test_xgmi_counts_for_more_than_the_pcie_root(tmp_path):
    tree = FakeGpus(tmp_path)
    gpus = [tree.amd(hive=n % 2 + 1, numa=n // 3) for n in range(6)]
    assert preferred(tmp_path, 3, without=gpus[:1]) == set(gpus[1::2])
    assert preferred(tmp_path, 2, required=[gpus[4]]) < set(gpus[::2])
    assert preferred(tmp_path, 2, required=gpus[:2]) == set(gpus[:2])


def test_partitions_of_one_gpu_come_before_those_of_its_peers(tmp_path):
    tree = FakeGpus(tmp_path)
    first, second = tree.amd(partitions=2, hive=1), tree.amd(partitions=2, hive=1)
    assert preferred(tmp_path, 2, without=[first]) == {second, "amdgpu_xcp_7"}


def test_gpus_of_one_maker_come_before_neighbours(tmp_path):
    tree = FakeGpus(tmp_path)
    _, *intel = tree.amd(), tree.intel(), tree.intel(numa=1)
    assert preferred(tmp_path, 2) == set(intel)


def test_pcie_root_decides_when_the_links_cannot_be_read(tmp_path, monkeypatch):
    tree = FakeGpus(tmp_path)
    _, *neighbours = tree.amd(), tree.amd(numa=1), tree.amd(numa=1)
    monkeypatch.setattr(Amd, "closeness", lambda *_: 1 / 0)
    assert preferred(tmp_path, 2) == set(neighbours)


def test_one_gpu_or_shared_ones_are_left_to_the_agent(tmp_path):
    tree = FakeGpus(tmp_path)
    for _ in range(3):
        tree.amd()
    assert preferred(tmp_path, 1) == preferred(tmp_path, 2, rules={"gpu": Rule(shares=2)}) == set()
