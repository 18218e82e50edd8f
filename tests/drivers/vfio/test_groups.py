"""Which IOMMU groups are offered. The `host` driver must agree about those that are bound to VFIO already."""

import os

import pytest

from devlet.config import load_config
from devlet.hardware import iommu, owner_of, pci_device
from devlet.model.errors import ConfigError
from tests.drivers.vfio.kernel import GPU, NIC, SOUND

BOUND = "gpu: {pci: {vendor: 1002, class: '03'}}"
TAKE_GPU = "gpu: {pci: {vendor: 1002, class: '03'}, bind: true}"
both_drivers = pytest.mark.parametrize("type", ["host", "vfio"])


def refusal(found):
    assert not found.devices
    [skipped] = found.skipped
    return skipped.reason


@pytest.mark.parametrize(("type", "rule"), [("host", BOUND), ("host", "gpu: {path: /dev/vfio/7}"), ("vfio", BOUND)])
def test_group_with_a_member_on_a_host_driver_is_not_offered(kernel, discover, type, rule):
    kernel.function(GPU, "1002:744c", "030000", "vfio-pci", 7)
    kernel.function(SOUND, "1002:ab30", "040300", "snd_hda_intel", 7)
    reason = refusal(discover(rule, type=type))
    assert SOUND in reason
    assert "snd_hda_intel" in reason


@both_drivers
@pytest.mark.parametrize("other", [None, "pci-stub", "pcieport", "vfio-pci", "xe-vfio-pci"])
def test_viable_group_is_one_device_that_occupies_all_members(kernel, discover, type, other):
    kernel.function(GPU, "1002:744c", "030000", "vfio-pci", 7)
    kernel.function(SOUND, "1002:ab30", "040300", other, 7)
    [device] = discover(BOUND, type=type).devices.values()
    assert device.id.endswith(GPU)
    assert {f"pci/{GPU}", f"pci/{SOUND}"} <= set(device.occupies)


@both_drivers
def test_platform_device_with_a_driver_spoils_its_group(kernel, discover, type):
    kernel.function(GPU, "1002:744c", "030000", "vfio-pci", 7)
    kernel.link("/sys/devices/platform/AMDI0020:00/driver", "../../../bus/platform/drivers/dw-apb-uart")
    kernel.link("/sys/kernel/iommu_groups/7/devices/AMDI0020:00", "../../../../devices/platform/AMDI0020:00")
    assert "dw-apb-uart" in refusal(discover(BOUND, type=type))


@both_drivers
def test_function_without_an_iommu_is_offered_with_a_warning(kernel, driver, discover, type):
    kernel.function(GPU, "1002:744c", "030000", "vfio-pci", None)
    found = discover(BOUND, type=type)
    [device], [warning] = found.devices.values(), found.warnings
    assert GPU in warning
    assert not found.skipped
    if type == "host":
        assert [node.host_path for node in device.edits.device_nodes] == ["/dev/vfio/noiommu-0", "/dev/vfio/vfio"]
    else:
        assert device.attributes["isolated"] is False


def test_owner_of_a_no_iommu_node_is_its_function(kernel, driver):
    kernel.function(GPU, "1002:744c", "030000", "vfio-pci", None)
    kernel._write(kernel.path("/sys/devices/virtual/vfio/noiommu-0"), uevent="DEVNAME=vfio/noiommu-0")
    kernel.link("/sys/devices/virtual/vfio/noiommu-0/subsystem", "../../../../class/vfio")
    kernel.link("/sys/dev/char/240:0", "../../devices/virtual/vfio/noiommu-0")
    assert owner_of(driver().host, "/dev/vfio/noiommu-0").name == GPU


@pytest.mark.parametrize("has_iommufd", [True, False])
def test_iommufd_node_comes_only_together_with_dev_iommu(kernel, driver, discover, has_iommufd):
    kernel.function(GPU, "1002:744c", "030000", "vfio-pci", 7)
    kernel._describe(kernel.sysfs(GPU), "vfio/devices/vfio0")
    kernel.add("/dev/vfio/devices/vfio0", *["/dev/iommu"] * has_iommufd)
    expected = {"/dev/vfio/7", "/dev/vfio/vfio", *["/dev/vfio/devices/vfio0", "/dev/iommu"] * has_iommufd}
    [device], host = discover(BOUND, type="host").devices.values(), driver().host
    assert {node.host_path for node in device.edits.device_nodes} == expected
    assert set(iommu.nodes_of(host, pci_device(host, GPU).iommu_group)) == expected


def test_function_without_a_group_is_taken_only_in_no_iommu_mode(kernel, discover):
    kernel.nic(group=None)
    assert "IOMMU" in refusal(discover())
    kernel._write(kernel.path("/sys/module/vfio/parameters"), enable_unsafe_noiommu_mode="Y")
    assert list(discover().devices) == [NIC]


def test_function_on_its_own_driver_needs_bind(kernel, discover):
    kernel.nic()
    assert "igbvf" in refusal(discover("nic: {pci: {vendor: 8086}}"))


def test_graphics_card_brings_its_sound_function_but_no_other_card(kernel, discover):
    kernel.card()
    assert list(discover(TAKE_GPU).devices[GPU].data["functions"]) == [GPU, SOUND]
    kernel.nic(group=7)
    assert NIC in refusal(discover(TAKE_GPU))


def test_second_port_is_taken_only_if_the_rule_matches_it(kernel, discover):
    kernel.nic()
    kernel.nic("0000:3b:00.0")
    assert "0000:3b:00.0" in refusal(discover("nic: {pci: {address: '3B:00.1'}, bind: true}"))
    assert list(discover().devices) == ["0000:3b:00.0"]


def test_group_goes_to_the_first_resource_that_matches(kernel, discover):
    kernel.card()
    found = discover(f"{TAKE_GPU}, sound: {{pci: {{vendor: 1002, class: '04'}}, bind: true}}")
    assert ([each.resource for each in found.devices.values()], found.skipped[0].name) == (["gpu"], "sound")


def open_in_a_process(kernel, program, node, number):
    """Only root can make a device node, so the process has /dev/null open and the function's node has its number."""
    kernel._write(kernel.path("/proc/77"), comm=program, mountinfo="")
    kernel.link(f"/dev/{node}", "/dev/null")
    kernel.link("/proc/77/fd/3", kernel.path(f"/dev/{node}"))
    number.write_text(f"{os.major(os.stat('/dev/null').st_rdev)}:3\n")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"net/eth1/flags": "0x1003"}, "eth1"),
        ({"net/eth1/upper_bond0": ""}, "bond0"),
        ({"virtio0/net/eth7/flags": "0x1003"}, "eth7"),
        ({"usb1/1-1/1-1:1.0/net/usb0/flags": "0x1003"}, "usb0"),
        ({"net/eth1/flags": "nonsense"}, "cannot tell"),
        ({"boot_vga": "1"}, "boot display"),
        ({"graphics/fb0/name": "amdgpudrmfb"}, "boot display"),
        ({"class": "0x060400"}, "bridge"),
    ],
)
def test_function_that_the_node_needs_is_not_offered(kernel, discover, files, cause):
    kernel.nic()
    for name, text in files.items():
        kernel._write((kernel.sysfs(NIC) / name).parent, **{name.rpartition("/")[2]: text})
    assert cause in refusal(discover())


def test_function_whose_interface_is_in_a_pod_is_not_offered(kernel, discover):
    kernel.nic()
    (kernel.sysfs(NIC) / "net/eth1").rename(kernel.path("/elsewhere"))
    assert "namespace" in refusal(discover())


def test_card_is_not_offered_while_its_node_is_open_or_nobody_can_tell(kernel, discover):
    kernel.card()
    open_in_a_process(kernel, "Xorg", "dri/renderD128", kernel.sysfs(GPU) / "drm/renderD128/dev")
    assert "Xorg" in refusal(discover(TAKE_GPU))
    kernel.path("/proc/1/mountinfo").write_text("nonsense")
    assert "cannot tell" in refusal(discover(TAKE_GPU))


@pytest.mark.parametrize(("program", "is_offered"), [("nvidia-persiste", False), ("devlet", True)])
def test_nvidia_node_counts_as_open_except_in_the_agent(kernel, discover, monkeypatch, program, is_offered):
    kernel.function(GPU, "10de:2330", "030200", "nvidia", 7)
    kernel._write(kernel.path(f"/proc/driver/nvidia/gpus/{GPU}"), information="Model: H100\nDevice Minor: \t 3")
    open_in_a_process(kernel, program, "nvidia3", kernel.path("/unused"))
    monkeypatch.setattr("devlet.hardware.below._NVIDIA_MAJOR", os.major(os.stat("/dev/null").st_rdev))
    assert bool(discover("gpu: {pci: {driver: nvidia}, bind: true}").devices) == is_offered


def test_of_the_recorded_functions_those_that_the_guest_uses_stay(kernel, discover):
    kernel.path("/proc/1").rename(kernel.path("/unused"))
    kernel.remove("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
    kernel.unpack_recording()
    causes = {"00:01.0": "vda", "03:00.0": "vdc1", "01:00.0": "virtual functions"}
    for address, cause in causes.items():
        assert cause in refusal(discover(f"it: {{pci: {{address: '{address}'}}, bind: true}}"))
    assert discover("it: {pci: {address: '04:00.0'}, bind: true}").devices


def test_variant_driver_must_be_loaded_or_declined(kernel, discover):
    kernel.nic()
    kernel.needs_variant()
    assert "modprobe igb_vfio_pci" in refusal(discover())
    assert discover("nic: {pci: {driver: igbvf}, bind: true, vfioDriver: vfio-pci}").devices


@pytest.mark.parametrize(
    ("rule", "key"),
    [
        ("{pci: {}}", "pci"),
        ("{pci: {vendor: 8086}, bind: true}", "pci"),
        ("{pci: {class: '02'}, bind: true}", "pci"),
        ("{pci: {address: ../../x}}", "address"),
        ("{pci: {vendor: intel}}", "vendor"),
        ("{pci: {driver: igbvf}, vfioDriver: vfio-pci}", "vfioDriver"),
        ("{pci: {driver: igbvf}, bind: true, vfioDriver: ../vfio}", "vfioDriver"),
    ],
)
def test_bad_rule_is_refused_at_its_line(config, rule, key):
    with pytest.raises(ConfigError, match=rf"devlet\.yaml:2: .*{key}"):
        load_config(config(f"nic: {rule}"))


def test_only_bind_needs_privileges(driver):
    plain, binding = driver(BOUND).manifests(), driver().manifests()
    assert (plain.privileged, plain.disks, all(each.read_only for each in plain.mounts)) == (False, False, True)
    assert (binding.privileged, binding.disks) == (True, True)
    assert [each.host_path for each in binding.mounts if not each.read_only] == ["/sys"]
