import ctypes
import fcntl
import struct

import pytest

from dev.harness.fake_gpus import FakeGpus
from devlet.drivers.gpu.settings import Rule
from tests.drivers.gpu.trees import devices_of, driver_on, nodes_of, skipped_by


def test_gpu_has_its_nodes_under_both_names_and_no_memory_if_the_kernel_does_not_say(tmp_path):
    address = FakeGpus(tmp_path).intel(driver="xe")
    device = devices_of(driver_on(tmp_path))[address]
    assert device.attributes.items() >= {"vendor": "intel", "model": "Intel 56a0", "driver": "xe"}.items()
    assert (device.capacity, device.fault) == ({}, None)
    assert nodes_of(device) == ["/dev/dri/card0", "/dev/dri/renderD128"]
    by_path = {mount.container_path: mount.host_path for mount in device.edits.mounts}
    assert by_path[f"/dev/dri/by-path/pci-{address}-render"] == "/dev/dri/renderD128"


def test_npu_is_offered_only_by_a_rule_for_npus(tmp_path):
    tree = FakeGpus(tmp_path)
    gpu, npu = tree.intel(), tree.npu()
    assert list(devices_of(driver_on(tmp_path))) == [gpu]
    devices = devices_of(driver_on(tmp_path, {"any": Rule(), "npu": Rule(kind="npu")}))
    assert (devices[npu].resource, nodes_of(devices[npu])) == ("npu", ["/dev/accel/accel0"])


def test_virtual_functions_are_offered_in_place_of_their_gpu(tmp_path):
    tree = FakeGpus(tmp_path)
    physical, virtual = tree.intel(), tree.intel()
    tree.write(tree.folder(physical), sriov_numvfs=1)
    assert list(devices_of(driver_on(tmp_path))) == [virtual]


def test_unreadable_gpu_hides_no_other(tmp_path):
    tree = FakeGpus(tmp_path)
    broken, usable = tree.intel(), tree.intel()
    (tree.folder(broken) / "device").unlink()
    assert (list(skipped_by(driver_on(tmp_path))), list(devices_of(driver_on(tmp_path)))) == ([broken], [usable])


@pytest.mark.parametrize("kernel_driver", ["i915", "xe"])
def test_memory_is_the_sum_of_the_gpus_own_regions_and_is_asked_for_once(tmp_path, monkeypatch, kernel_driver):
    address, calls = FakeGpus(tmp_path).intel(driver=kernel_driver), []
    regions = b"".join(
        struct.pack("=HHIQ", kind, 0, 0, gib << 30) + bytes(72) for kind, gib in [(0, 64), (1, 8), (1, 8)]
    )

    def ioctl(_, request, argument):
        calls.append(request)
        assert len(argument) == request >> 16 & 0x3FFF  # A request's number has the size of its argument.
        if kernel_driver == "i915":
            item = (ctypes.c_char * 24).from_address(struct.unpack_from("=Q", argument, 8)[0])
            answer, size_at = struct.pack("=I12x", 3) + regions, 8
        else:
            item, answer, size_at = argument, struct.pack("=I4x", 3) + regions, 12
        if struct.unpack_from("=I", item, size_at)[0] == len(answer):
            ctypes.memmove(struct.unpack_from("=Q", item, 16)[0], answer, len(answer))
        struct.pack_into("=I", item, size_at, len(answer))

    monkeypatch.setattr(fcntl, "ioctl", ioctl)
    driver = driver_on(tmp_path)
    assert [devices_of(driver)[address].capacity for _ in range(2)] == [{"memory": "16Gi"}] * 2
    assert len(calls) == 2
