"""What KubeVirt reads: the variables of a limit, the metadata file of a claim, and `permittedHostDevices`."""

import re
import shutil
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from dev.harness.recording import lab_recording
from devlet.cli.app import app
from devlet.config import entry_for, load_config
from devlet.drivers.vfio.driver import Vfio
from devlet.model.errors import ConfigError
from devlet.testing import PodFailure
from tests.doctor.hosts import equip, examine
from tests.drivers.vfio.kernel import GPU, NIC, Kernel
from tests.drivers.vfio.mediated import add_mdev

MANUAL = re.search("```yaml\n(.*?)```", (Path(__file__).parents[3] / "docs/kubevirt.md").read_text(), re.DOTALL)[1]
VM, PARENT = "vm.example.com", "0000:af:00.0"
BUS_ID = "resource.kubernetes.io/pciBusID"


@pytest.fixture
def kernel(devlet_node, monkeypatch):
    kernel = Kernel(devlet_node.path("/"))
    kernel.load("vfio-pci")
    kernel.install(monkeypatch)
    for pattern in ("/dev/vfio/*", "/dev/dri/*", "/var/lib/kubelet/plugins/*.lock"):
        devlet_node.keep(pattern)
    return kernel


@pytest.fixture
def slices(kernel):
    kernel.function(PARENT, "10de:1eb8", "030200", "nvidia", 3)
    return [add_mdev(kernel.root, kernel.sysfs(PARENT), group) for group in (80, 81)]


def start(node, config=MANUAL):
    node.write("/etc/devlet.yaml", config if isinstance(config, str) else yaml.safe_dump({"drivers": config}))
    node.start_config(node.path("/etc/devlet.yaml"))


def devices(root, *arguments):
    result = CliRunner().invoke(app, ["devices", f"--host-root={root}", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.stdout


def for_kubevirt(pod):
    return {name: sorted(value.split(",")) for name, value in pod.env.items() if "_RESOURCE_" in name}


def test_each_limit_has_one_variable_with_all_of_its_devices(devlet_node, kernel, slices):
    kernel.nic()
    kernel.nic("0000:3b:00.2", 43)
    raw = kernel.plug("3-1", "1050:0407", number=12)
    start(devlet_node, MANUAL.replace(', mode: "0666"', ""))  # A stand-in for a node cannot be given a mode.
    pod = devlet_node.run_pod(limits={f"{VM}/nic": 2, f"{VM}/vgpu": 2, "usb.example.com/token": 1})
    assert for_kubevirt(pod) == {
        "PCI_RESOURCE_VM_EXAMPLE_COM_NIC": [NIC, "0000:3b:00.2"],
        "MDEV_PCI_RESOURCE_VM_EXAMPLE_COM_VGPU": slices,
        "USB_RESOURCE_USB_EXAMPLE_COM_TOKEN": ["3:12"],
    }
    assert set(pod.device_nodes) == {raw, *(f"/dev/vfio/{name}" for name in ("vfio", 42, 43, 80, 81))}


def test_variable_has_the_domain_and_its_hyphens_and_only_a_groups_first_function(devlet_node, kernel):
    kernel.function(GPU, "1002:744c", "030000", "vfio-pci", 7)
    kernel.function("0000:65:00.1", "1002:ab30", "040300", "vfio-pci", 7)
    devlet_node.start("vfio", {"name": VM, "domain": "a-b.io", "resources": {"my-gpu": {"pci": {"vendor": "1002"}}}})
    assert for_kubevirt(devlet_node.run_pod(limits={"a-b.io/my-gpu": 1})) == {"PCI_RESOURCE_A-B_IO_MY-GPU": [GPU]}


def test_claim_names_its_device_in_the_metadata_file_and_sets_no_variable(devlet_node, kernel, slices):
    kernel.nic()
    start(devlet_node)
    nic = devlet_node.run_pod(claims=[devlet_node.claim("nic", VM)])
    [attributes] = nic.attributes.values()
    assert (attributes[BUS_ID], attributes.get("mdevUUID"), for_kubevirt(nic)) == (NIC, None, {})

    vgpu = devlet_node.run_pod(claims=[devlet_node.claim("vgpu", VM)])
    [attributes] = vgpu.attributes.values()
    assert (attributes[BUS_ID], attributes["mdevUUID"], for_kubevirt(vgpu)) == (PARENT, slices[0], {})
    assert set(vgpu.device_nodes) == {"/dev/vfio/vfio", "/dev/vfio/80"}


def test_mediated_device_is_a_part_of_its_parent(devlet_node, kernel, slices):
    kernel.insert(PARENT, "10de:1eb8", "dri/renderD130", class_="030200")
    whole = {"type": "host", "name": "whole.example.com", "resources": {"card": {"pci": {"vendor": "10de"}}}}
    rules = {"vgpu": {"mdev": {"type": "nvidia-222"}}, "card": {"pci": {"address": PARENT}, "bind": True}}
    start(devlet_node, [whole, {"type": "vfio", "name": VM, "resources": rules}])
    assert (devlet_node.healthy(f"{VM}/vgpu"), devlet_node.healthy(f"{VM}/card")) == (slices, [])

    pod = devlet_node.run_pod(limits={"whole.example.com/card": 1})
    devlet_node.wait_until(lambda: not devlet_node.healthy(f"{VM}/vgpu"))
    pod.delete()
    devlet_node.wait_until(lambda: devlet_node.healthy(f"{VM}/vgpu") == slices)
    devlet_node.run_pod(limits={f"{VM}/vgpu": 1})
    devlet_node.wait_until(lambda: not devlet_node.healthy("whole.example.com/card"))
    assert devlet_node.healthy(f"{VM}/vgpu") == slices


def test_claim_follows_a_new_group_number_after_a_reboot_but_not_another_type(devlet_node, kernel, slices):
    start(devlet_node)
    pod = devlet_node.run_pod(claims=[devlet_node.claim("vgpu", VM)])
    folder = kernel.sysfs(PARENT) / slices[0]
    kernel.path("/sys/kernel/iommu_groups/80").rename(kernel.path("/sys/kernel/iommu_groups/90"))
    kernel.link(f"/{folder.relative_to(kernel.root)}/iommu_group", "/sys/kernel/iommu_groups/90")
    kernel.add("/dev/vfio/90")
    devlet_node.reboot()
    assert set(pod.device_nodes) == {"/dev/vfio/vfio", "/dev/vfio/90"}

    shutil.rmtree(folder)
    add_mdev(kernel.root, kernel.sysfs(PARENT), 80, "nvidia-230", "GRID T4-8Q")
    with pytest.raises(PodFailure, match=slices[0]):
        devlet_node.reboot()


def test_device_without_a_pci_parent_or_a_type_name_is_offered_and_a_miss_names_the_types(tmp_path):
    uuid = add_mdev(tmp_path, tmp_path / "sys/devices/virtual/mtty/mtty", 5, "mtty-2", None)
    (config := tmp_path / "devlet.yaml").write_text(MANUAL)
    assert "mtty-2" in devices(tmp_path, "--config", config)
    config.write_text(MANUAL.replace("GRID T4-1*", "mtty-?"))
    [device] = yaml.safe_load(devices(tmp_path, "--config", config, "-o", "json"))["drivers"][0]["devices"]
    assert device["attributes"] == {"mdevUUID": uuid, "mdevType": "mtty-2", "parent": "mtty"}


@pytest.mark.parametrize("rule", [{}, {"mdev": {"type": "a"}, "bind": True}, {"mdev": {"type": ""}}])
def test_rule_that_makes_no_sense_is_refused(rule):
    with pytest.raises(ConfigError, match="mdev"):
        entry_for(Vfio, name=VM, resources={"vgpu": rule})


def test_devices_prints_permitted_host_devices_for_what_a_virtual_machine_can_use(kernel, slices, tmp_path):
    kernel.nic()
    kernel.plug("3-1", "1050:0407")

    def printed(text):
        (config := tmp_path / "devlet.yaml").write_text(text)
        return yaml.safe_load(devices(kernel.root, "--config", config).partition("KubeVirt object.")[2])

    def item(name, **selector):
        return [{"resourceName": name, **selector, "externalResourceProvider": True}]

    assert printed(MANUAL) == {
        "permittedHostDevices": {
            "pciHostDevices": item(f"{VM}/nic", pciVendorSelector="8086:10CA"),
            "mediatedDevices": item(f"{VM}/vgpu", mdevNameSelector="GRID_T4-1B"),
            "usb": item("usb.example.com/token", selectors=[{"vendor": "1050", "product": "0407"}]),
        }
    }
    assert printed(MANUAL.replace(', mode: "0666"', "").replace("type: vfio", "type: vfio\n    api: dra")) is None


def test_survey_lists_groups_and_its_config_takes_nothing_from_the_node(tmp_path):
    lab_recording().unpack(root := tmp_path / "host")
    uuid = add_mdev(root, (root / "sys/bus/pci/devices/0000:00:06.0").resolve(), 80)
    found = yaml.safe_load(devices(root, "-o", "json"))["found"]
    groups = {each["description"].split()[2]: each for each in found if each["kind"] == "iommu-group"}
    assert groups["0000:01:10.2"]["nodes"] == ["/dev/vfio/20", "/dev/vfio/vfio"]
    # The node's disk, the parent of virtual functions, and the parent of the mediated device.
    assert [groups[each]["config"] for each in ("0000:00:01.0", "0000:01:00.0", "0000:00:06.0")] == [{}, {}, {}]

    (config := tmp_path / "devlet.yaml").write_text("drivers:" + devices(root).partition("\ndrivers:")[2])
    [entry] = (each for each in load_config(config) if each.driver is Vfio)
    assert not entry.settings.binds
    reports = yaml.safe_load(devices(root, "--config", config, "-o", "json"))["drivers"]
    offered = {device["id"] for each in reports if each["name"] == entry.name for device in each["devices"]}
    assert offered == {"0000:01:10.2", uuid}


def test_survey_suggests_binding_only_in_a_comment(kernel, tmp_path):
    kernel.nic()
    suggested = "drivers:" + devices(kernel.root).partition("\ndrivers:")[2]
    assert not yaml.safe_load(suggested)["drivers"]
    (config := tmp_path / "devlet.yaml").write_text(suggested.replace("# ", ""))
    assert NIC in devices(kernel.root, "--config", config)


async def test_doctor_explains_a_missing_iommu_and_module(node):
    async def checks():
        entry = entry_for(Vfio, name=VM, resources={"nic": {"pci": {"address": NIC}, "bind": True}})
        return {each.check: each for each in await examine(node, entry)}

    equip(node)
    kernel = Kernel(node.path("/"))
    kernel.nic(group=None)
    found = await checks()
    assert "intel_iommu=on" in found["iommu"].fix and "modprobe -a vfio-pci" in found["vfio-modules"].fix
    assert "memory-lock" in found

    kernel.load("vfio-pci")
    kernel.remove_driver(NIC)
    kernel.probe(NIC, "vfio-pci")
    found = await checks()
    assert "SYS_RAWIO" in found["iommu"].message and found["vfio-modules"].result == "ok"

    kernel.regroup(NIC, 42)
    node.path("/proc/sys/kernel/osrelease").write_text("6.12\n")
    kernel.add(aliases := "/lib/modules/6.12/modules.alias")
    kernel.path(aliases).write_text("alias vfio_pci:v00008086* some_vfio_pci\n")
    kernel.rewrite(NIC, modalias="pci:v00008086d000010CA")
    found = await checks()
    assert found["iommu"].result == "ok" and "some_vfio_pci" in found["vfio-modules"].fix
