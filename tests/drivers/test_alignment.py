"""Every built-in driver describes a PCI device alike, so that one claim can align the devices of any two."""

import os
import stat
from pathlib import Path

import pytest
import yaml

import devlet
from dev.harness.fake_gpus import FakeGpus
from dev.harness.fake_nvml import FakeNvml
from dev.harness.recording import lab_recording
from devlet.agent.host import NodeHost
from devlet.config import load_config
from devlet.drivers import BUILT_IN
from devlet.drivers.network import netlink
from devlet.platform.root import HostRoot
from devlet.plugins.dra.devices import attributes
from tests import cdi_specs
from tests.drivers.vfio.mediated import add_mdev

NUMA, BUS_ID, ROOT = (f"resource.kubernetes.io/{name}" for name in ("numaNode", "pciBusID", "pcieRoot"))
SOUND, DISPLAY, NVIDIA = "0000:00:05.0", "0000:00:06.0", "0000:1a:00.0"
CASES = [
    ("host", {"resources": {"r": {"pci": {"class": "0403"}}}}, SOUND),
    ("host", {"resources": {"r": {"path": "/dev/dri/renderD128"}}}, DISPLAY),
    ("host", {"resources": {"r": {"path": "/dev/snd/controlC0"}}}, SOUND),
    ("host", {"resources": {"r": {"path": "/dev/nvidia0"}}}, NVIDIA),
    ("host", {"resources": {"r": {"group": ["/dev/snd/controlC0", "/dev/snd/pcmC0D0p"]}}}, SOUND),
    ("host", {"resources": {"r": {"udev": {"DEVNAME": "/dev/snd/controlC0"}}}}, SOUND),
    ("cdi", {"resources": {"r": {"kind": cdi_specs.KIND, "name": "drm"}}}, DISPLAY),
    ("cdi", {"resources": {"r": {"kind": cdi_specs.KIND, "name": "nvidia"}}}, NVIDIA),
    ("cdi", {"resources": {"r": {"kind": cdi_specs.KIND, "name": "group"}}}, "0000:01:10.2"),
    ("gpu", {"resources": {"r": {"vendor": "nvidia"}}}, NVIDIA),
    ("gpu", {"resources": {"r": {"vendor": "amd"}}}, "0000:81:00.0"),
    ("vfio", {"resources": {"r": {"pci": {"driver": "vfio-pci"}}}}, "0000:01:10.2"),
    ("vfio", {"resources": {"r": {"mdev": {"type": "*"}}}}, DISPLAY),
    ("volumes", {"match": "vol-ab12c$"}, "0000:02:00.0"),
    ("network", {"interfaces": {"r": {"names": ["enp1s0v0"]}}}, "0000:01:10.0"),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The recorded guest, with real device nodes where a driver goes by their numbers, and two more GPUs."""
    lab_recording().unpack(root := tmp_path_factory.mktemp("host"))
    for number in (root / "sys/dev/char").iterdir():
        name = (number / "uevent").read_text().partition("DEVNAME=")[2].split("\n")[0]
        if name.startswith(("snd/", "dri/", "vfio/")):
            (root / "dev" / name).unlink(missing_ok=True)
            try:
                os.mknod(root / "dev" / name, stat.S_IFCHR, os.makedev(*map(int, number.name.split(":"))))
            except PermissionError:
                pytest.skip("only root can make device nodes")
    FakeNvml(root, gpus=1)
    gpus = FakeGpus(root)
    gpus.bind(address := gpus.function("1002", "744c"), "amdgpu")
    gpus.write(gpus.folder(address) / "drm/renderD200", uevent="DEVNAME=dri/renderD200")
    (root / "sys/class/drm/renderD200").symlink_to(f"../../bus/pci/devices/{address}/drm/renderD200")
    (root / "dev/dri/renderD200").touch()
    add_mdev(root, (root / "sys/bus/pci/devices" / DISPLAY).resolve(), 80)
    for function in (root / "sys/bus/pci/devices").iterdir():
        (function / "numa_node").write_text("1\n")
    nodes = {"drm": "dri/renderD128", "nvidia": "nvidia0", "group": "vfio/20"}
    gpus.write(root / "etc/cdi", **{"a.json": cdi_specs.spec(*(cdi_specs.device(*each) for each in nodes.items()))})
    gpus.write(root / "proc/sys/kernel/random", boot_id="1")
    return root


@pytest.fixture
def only_device(root, tmp_path, monkeypatch):
    monkeypatch.setattr(netlink, "links", lambda: [netlink.Link(index=1, name="enp1s0v0")])
    monkeypatch.setattr(netlink, "addresses", dict)
    monkeypatch.setattr(netlink, "default_routes", set)

    def discover(type, settings):
        (file := tmp_path / "a.yaml").write_text(
            yaml.safe_dump({"drivers": [{"type": type, "name": "a.io", **settings}]})
        )
        [entry] = load_config(file)
        driver = entry.driver()
        driver.settings, driver.host = entry.settings, NodeHost("node-1", HostRoot(root), "/var/lib/driver")
        found = list(driver.discover())
        driver.stop()
        devices = [each for each in found if isinstance(each, devlet.Device)]
        assert len(devices) == 1, found
        return devices[0]

    return discover


def standard(device):
    return {name: value for name, value in attributes(device).items() if name.startswith("resource.kubernetes.io/")}


@pytest.mark.parametrize(("type", "settings", "address"), CASES)
def test_pci_device_is_published_with_all_three_attributes(only_device, type, settings, address):
    device = only_device(type, settings)
    pcie_root = "pci0000:40" if address == "0000:81:00.0" else "pci0000:00"
    assert standard(device) == {BUS_ID: {"string": address}, ROOT: {"string": pcie_root}, NUMA: {"int": 1}}
    assert device.numa_node == (None if type == "volumes" else 1)


def test_device_of_two_functions_has_only_what_they_agree_on(only_device):
    device = only_device("host", {"resources": {"r": {"group": ["/dev/snd/controlC0", "/dev/nvidia0"]}}})
    assert set(standard(device)) == {ROOT, NUMA}


def test_usb_device_does_not_take_its_controllers_attributes(only_device):
    assert not standard(only_device("host", {"resources": {"r": {"path": "/dev/snd/controlC1"}}}))


def test_every_driver_with_pci_devices_has_a_case():
    assert BUILT_IN.keys() - {type for type, *_ in CASES} == {"mock", "compute-domain", "exec"}


def test_names_are_spelled_in_one_place():
    sources = Path(devlet.__file__).parent.rglob("*.py")
    spelling = [file.name for file in sources if any(f'"{name}"' in file.read_text() for name in (NUMA, BUS_ID, ROOT))]
    assert spelling == ["device.py"]
