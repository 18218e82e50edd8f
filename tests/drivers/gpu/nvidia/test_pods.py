"""What pods get through the real agent, as the runtime's config and the node's state at boot vary."""

import json
from unittest import mock

import pytest

from dev.harness.fake_nvml import LIBRARIES, VERSION
from devlet.testing import PodFailure
from tests.doctor.hosts import CONTAINERD
from tests.drivers.gpu.nvidia.test_mig import NAME, Rig, end_nvml_threads, own_library  # noqa: F401

SOCKET, SPEC = "/run/nvidia-persistenced/socket", "/var/run/cdi/nvidia.yaml"
MAJORS = "Character devices:\n195 nvidia\n510 nvidia-uvm\n"
CDI = 'version = 2\n[plugins."io.containerd.grpc.v1.cri"]\nenable_cdi = {}\n'


@pytest.fixture
def rig(devlet_node):
    rig = Rig(devlet_node)
    rig.h100()
    for path in (SOCKET, SPEC):  # The tests make these for the host's services, and not for a pod.
        devlet_node.keep(path)
    return rig


def start(rig, **nvidia):
    rig.node.start("gpu", {"name": NAME, "nvidia": nvidia})


def write_spec(rig):
    library = f"/{LIBRARIES}/libnvidia-ml.so.{VERSION}"
    common = {
        "env": ["FROM_TOOLKIT=1"],
        "mounts": [{"hostPath": library, "containerPath": library, "options": ["bind"]}],
    }
    node = {"path": "/dev/nvidia0", "type": "c", "major": 195}
    devices = [{"name": rig.fake.gpus[0].uuid, "containerEdits": {"deviceNodes": [node]}}]
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": common}
    rig.node.write(SPEC, json.dumps(spec))


@pytest.mark.parametrize(
    ("config", "toolkit", "is_used"),
    [
        (CDI.format("true"), None, True),
        ("version = 3", None, True),
        (CDI.format("false"), None, False),
        ("version = 2", None, False),
        (CDI.format("true") + "cdi_spec_dirs = ['/run/other']", None, False),
        ("not TOML", None, False),
        ("version = 2", True, True),
    ],
)
def test_toolkit_is_used_by_default_only_if_the_runtime_is_known_to_read_its_spec(rig, config, toolkit, is_used):
    rig.node.write(CONTAINERD, config)
    rig.node.write("/proc/99/comm", "containerd\n")
    (rig.node.path("/proc/99") / "root").symlink_to(rig.node.path("/"))
    write_spec(rig)
    start(rig, **({"toolkit": True} if toolkit else {}))
    pod = rig.run("gpu", "limit")
    assert ("FROM_TOOLKIT" in pod.env, "/usr/lib/libnvidia-ml.so.1" in pod.mounts) == (is_used, not is_used)


def load_modeset(rig):
    rig.node.write("/proc/devices", MAJORS + "195 nvidia-modeset\n")


def make_socket(rig):
    rig.node.write(SOCKET)


def reboot(rig, meanwhile=lambda rig: None):
    """The agent is back before the kubelet admits its pods again. Otherwise a pod with a limit fails for good."""
    start_agent = rig.node.start_agent

    def boot():
        end_nvml_threads()
        rig.node.write("/proc/devices", MAJORS)
        rig.fake.load_module()
        rig.fake.gpus[0].bind("nvidia")
        rig.fake.add_node("nvidia0")
        meanwhile(rig)
        start_agent()

    with mock.patch.object(rig.node, "start_agent", boot):
        rig.node.reboot()


@pytest.mark.parametrize("appear", [write_spec, make_socket, load_modeset])
def test_limit_restarts_after_a_boot_that_has_brought_more(rig, appear):
    start(rig, toolkit=True)
    pod = rig.run("gpu", "limit")
    before = set(pod.mounts), set(pod.device_nodes)
    reboot(rig, appear)
    assert (set(pod.mounts), set(pod.device_nodes)) == before


@pytest.mark.parametrize("appear", [write_spec, make_socket])
def test_limit_waits_after_a_boot_for_what_a_service_makes_later(rig, appear):
    appear(rig)
    start(rig, toolkit=True)
    pod = rig.run("gpu", "limit")
    before = dict(pod.env), set(pod.mounts)
    with pytest.raises(PodFailure):
        reboot(rig)
    appear(rig)
    pod.start()
    assert (dict(pod.env), set(pod.mounts)) == before


def test_limit_does_not_wait_after_a_boot_for_a_module_that_loads_on_first_use(rig):
    load_modeset(rig)
    start(rig)
    pod = rig.run("gpu", "limit")
    reboot(rig)
    assert "/dev/nvidia-modeset" in pod.device_nodes


def test_claim_from_before_a_boot_waits_for_the_kernel_module(rig):
    def unload(rig):
        rig.fake.load_module(None)
        rig.node.write("/proc/devices", "")

    start(rig)
    pod = rig.run("gpu", "claim")
    before = set(pod.device_nodes)
    with pytest.raises(PodFailure):
        reboot(rig, unload)
    rig.node.write("/proc/devices", MAJORS)
    rig.fake.load_module()
    rig.node.advance(60)
    pod.start()
    assert set(pod.device_nodes) == before
