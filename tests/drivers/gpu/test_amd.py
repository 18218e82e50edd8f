import errno

from dev.harness.fake_gpus import FakeGpus
from devlet.hardware import sysfs
from tests.drivers.gpu.trees import devices_of, driver_on, nodes_of, skipped_by


def test_whole_gpu_has_the_common_attributes_and_what_rocm_needs(tmp_path):
    address = FakeGpus(tmp_path).amd(numa=1)
    [device] = devices_of(driver_on(tmp_path)).values()
    assert (device.id, device.resource, device.numa_node, device.fault) == (address, "gpu", 1, None)
    assert nodes_of(device) == ["/dev/kfd", "/dev/dri/card0", "/dev/dri/renderD128"]
    assert device.capacity == {"memory": "192Gi"}
    expected = {"vendor": "amd", "model": "AMD Instinct MI300X", "profile": "none", "architecture": "gfx942"}
    expected |= {"resource.kubernetes.io/pciBusID": address, "resource.kubernetes.io/pcieRoot": "pci0000:80"}
    assert device.attributes.items() >= {**expected, "computeUnits": 304}.items()


def test_only_the_partitions_in_the_topology_are_devices(tmp_path):
    tree = FakeGpus(tmp_path)
    halved, split = tree.amd(partitions=2), tree.amd(partitions=8)
    devices = devices_of(driver_on(tmp_path))
    assert list(devices) == [halved, "amdgpu_xcp_0", split, *(f"amdgpu_xcp_{n}" for n in range(7, 14))]
    last = devices["amdgpu_xcp_13"]
    assert (last.attributes["profile"], last.attributes["resource.kubernetes.io/pciBusID"]) == ("cpx_nps1", split)
    assert last.capacity == {"memory": "24Gi"}
    assert nodes_of(last) == ["/dev/kfd", "/dev/dri/card15", "/dev/dri/renderD143"]


def test_card_that_kfd_leaves_out_is_offered_without_its_node(tmp_path):
    address = FakeGpus(tmp_path).amd(kfd=False, model="", memory=2 << 30)
    device = devices_of(driver_on(tmp_path))[address]
    assert (device.attributes["model"], device.capacity) == ("AMD 74a1", {"memory": "2Gi"})
    assert nodes_of(device) == ["/dev/dri/card0", "/dev/dri/renderD128"]


def test_gpu_whose_topology_is_denied_is_not_taken_for_a_whole_one_and_hides_no_other(tmp_path, monkeypatch):
    tree, read = FakeGpus(tmp_path), sysfs.read
    usable, _ = tree.amd(), tree.amd(partitions=2)

    def deny(file):
        if file.parent.name in ("2", "3"):
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return read(file)

    monkeypatch.setattr(sysfs, "read", deny)
    assert list(devices_of(driver_on(tmp_path))) == [usable]
    assert "privileged" in skipped_by(driver_on(tmp_path))["KFD node 2"]


def test_missing_node_is_a_fault(tmp_path):
    address = FakeGpus(tmp_path).amd()
    (tmp_path / "dev/kfd").unlink()
    assert "/dev/kfd" in devices_of(driver_on(tmp_path))[address].fault
