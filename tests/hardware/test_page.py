"""docs/hardware.md names everything that is public, and its examples run."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import devlet
from dev.harness.recording import lab_recording
from devlet import hardware
from devlet.drivers.host import HostDevices

PAGE = (Path(__file__).parents[2] / "docs/hardware.md").read_text()
GPUS, ADAPTERS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
[CONFIG] = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)


def test_every_public_name_and_member_is_on_the_page():
    prose = re.sub("```.*?```", "", PAGE, flags=re.DOTALL)
    words = set(re.findall(r"\w+", " ".join(re.findall("`([^`\n]+)`", prose))))
    for name in hardware.__all__:
        value = getattr(hardware, name)
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        assert {name, *(member for member in (*fields, *vars(value)) if not member.startswith("_"))} <= words


@pytest.fixture
def node(devlet_node):
    """The test kit's node, with the recorded machine's USB and PCI devices."""
    recording = lab_recording()
    for path, content in recording.files.items():
        if path.startswith("/sys/devices/pci"):
            devlet_node.write(path, content.decode("latin-1"))
    for path in ("ttyUSB0", "ttyUSB1", "bus/usb/001/002", "bus/usb/001/004", "dri/renderD128"):
        devlet_node.write(f"/dev/{path}", "")
    for path, target in recording.links.items():
        if path.startswith(("/sys/bus/usb/devices/", "/sys/bus/pci/devices/")):
            devlet_node.path(path).parent.mkdir(parents=True, exist_ok=True)
            devlet_node.path(path).symlink_to(target)
    return devlet_node


@pytest.fixture
def config(tmp_path):
    (tmp_path / "adapters.py").write_text(ADAPTERS)
    (tmp_path / "devlet.yaml").write_text(CONFIG)
    return tmp_path / "devlet.yaml"


def test_gpu_example_gives_a_pod_the_render_node(node, tmp_path):
    (tmp_path / "gpus.py").write_text(GPUS)
    node.start(f"{tmp_path}/gpus.py:Gpus")
    pod = node.run_pod(limits={"gpu.example.com/gpu": 1})
    assert pod.device_nodes == {"/dev/dri/renderD128": "/dev/dri/renderD128"}


@pytest.mark.parametrize("by_claim", [False, True])
def test_subclass_of_the_host_driver_filters_devices_and_runs_its_hooks(node, config, by_claim, caplog):
    caplog.set_level("INFO")
    node.start_config(config)

    pod = node.run_pod(claims=[node.claim()]) if by_claim else node.run_pod(limits={"lab.example.com/adapter": 1})
    for_kubevirt = {} if by_claim else {"USB_RESOURCE_LAB_EXAMPLE_COM_ADAPTER": "1:4"}
    assert pod.env == {"ADAPTERS": "usb-0403-00000417", **for_kubevirt}
    assert pod.device_nodes["/dev/adapter"] == "/dev/ttyUSB1"

    pod.delete()
    assert "usb-0403-00000417 is free again" in caplog.messages


def test_subclass_of_the_host_driver_gets_the_same_manifests(config):
    def manifests():
        command = [sys.executable, "-m", "devlet", "manifests", "--config", config, "--image", "devlet"]
        objects = list(yaml.safe_load_all(subprocess.check_output(command)))
        [pod] = (each["spec"]["template"]["spec"] for each in objects if each["kind"] == "DaemonSet")
        classes = {each["metadata"]["name"] for each in objects if each["kind"] == "DeviceClass"}
        return classes, {volume["hostPath"]["path"] for volume in pod["volumes"] if "hostPath" in volume}

    classes, host_paths = manifests()
    config.write_text(CONFIG.replace("adapters.py:Adapters", "host").replace("    reservedSerials: [A1]\n", ""))
    assert (classes, host_paths) == manifests()
    assert "adapter.lab.example.com" in classes
    assert {"/dev", "/sys"} <= host_paths


def test_subclass_of_the_host_driver_takes_claim_parameters(node):
    @dataclasses.dataclass
    class Line:
        baud: int = 9600

    class Serial(HostDevices[Line]):
        name = "lab.example.com"

        def __init__(self):
            self.variable = "BAUD"

        def prepare(self, allocation):
            return devlet.Edits(env={self.variable: str(allocation.params.baud)})

    node.start(Serial, {"resources": {"adapter": {"path": "/dev/ttyUSB0"}}})
    assert node.run_pod(claims=[node.claim(parameters={"baud": 115200})]).env == {"BAUD": "115200"}
