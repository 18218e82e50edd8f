"""What a container gets with an NVIDIA GPU, on generated installations of the driver."""

import json
import platform
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from dev.harness.fake_nvml import FakeNvml
from devlet.agent.host import NodeHost
from devlet.drivers.gpu.maker import Gpu
from devlet.drivers.gpu.nvidia.container import ContainerEdits
from devlet.drivers.gpu.nvidia.driver_root import DriverNotFound, find_driver_root
from devlet.drivers.gpu.nvidia.elf import soname_of
from devlet.drivers.gpu.settings import GpuSettings, NvidiaSettings
from devlet.model.checks import edits_problems
from devlet.model.clashes import places
from devlet.model.edits import combine, path_inside
from devlet.model.errors import Failure
from devlet.platform.root import HostRoot

OLD, NEW = "535.104.05", "550.54.15"
MULTIARCH = f"/usr/lib/{platform.machine()}-linux-gnu"
MAJORS = "Character devices:\n  1 mem\n195 nvidia\n195 nvidia-modeset\n236 nvidia-caps\n{}\nBlock devices:\n  7 loop\n"
UVM = "509 nvidia-uvm\n"
CLAIM = SimpleNamespace(api="dra")


def elf(soname, bits=64):
    """A header, the sections for strings and for dynamic entries, and their contents."""
    strings = b"\0" + soname.encode() + b"\0"
    header = struct.pack("<4sBB34xQ12xH2x", b"\x7fELF", bits // 32, 1, 64, 2)
    sections = struct.pack("<4xI16xQQI20x", 3, 224, len(strings), 0) + struct.pack("<4xI16xQQI20x", 6, 192, 32, 0)
    return header + sections + struct.pack("<qQqQ", 14, 1, 0, 0) + strings


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.host = NodeHost("node", HostRoot(folder), "/state")
        self.write("/proc/devices", MAJORS.format(UVM))

    def at(self, path):
        place = self.folder / path.lstrip("/")
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    def write(self, path, content=""):
        self.at(path).write_bytes(content if isinstance(content, bytes) else content.encode())

    def install(self, folder=MULTIARCH, version=OLD, bits=64):
        for name in ("libcuda", "libnvidia-ml"):
            self.write(f"{folder}/{name}.so.{version}", elf(f"{name}.so.1", bits))

    def load(self, version):
        text = f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {version}  Release Build\nGCC version: 12.2\n"
        self.write("/proc/driver/nvidia/version", text)

    def edits(self, **settings):
        settings.setdefault("toolkit", True)
        return ContainerEdits(SimpleNamespace(host=self.host, settings=GpuSettings(nvidia=NvidiaSettings(**settings))))

    def common(self, uuids=("GPU-0",), **settings):
        edits = self.edits(**settings)
        own = [edits.gpu(minor, "0000:1a:00.0") for minor in (0, 1)]
        gpus = [Gpu(id=f"GPU-{n}", vendor="nvidia", model="", address="", edits=each) for n, each in enumerate(own)]
        result = edits.common(CLAIM, uuids, gpus)
        assert list(edits_problems(result)) == []
        return result


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def mounts(edits):
    assert all(mount.read_only for mount in edits.mounts)
    return {mount.container_path: mount.host_path for mount in edits.mounts}


def nodes(edits):
    return {
        path_inside(node): (node.major, node.minor) if node.major else node.host_path for node in edits.device_nodes
    }


def test_soname_is_read_from_a_library_that_a_compiler_made(tmp_path):
    assert soname_of(FakeNvml(tmp_path).library) == "libnvidia-ml.so.1"


@pytest.mark.parametrize("content", [b"", b"text" * 99, elf("lib/../x"), elf("libx.so", 32), elf("libx.so")[:200]])
def test_file_with_no_usable_soname_has_none(machine, content):
    machine.write("/file", content)
    assert soname_of(machine.at("/file")) is None


@pytest.mark.parametrize(
    ("root", "folder"),
    [
        ("/", MULTIARCH),
        ("/", f"{MULTIARCH}/nvidia/current"),
        ("/", "/usr/lib64"),
        ("/run/nvidia/driver", f"/run/nvidia/driver{MULTIARCH}"),
        ("/home/kubernetes/bin/nvidia", "/home/kubernetes/bin/nvidia/lib64"),
    ],
)
def test_libraries_in_a_known_place_are_bound_under_their_sonames(machine, root, folder):
    machine.install(folder)
    found = find_driver_root(machine.host, None)
    assert (found.path, found.version, found.nvml) == (root, OLD, f"{folder}/libnvidia-ml.so.{OLD}")
    names = {"libcuda.so": "libcuda", "libcuda.so.1": "libcuda", "libnvidia-ml.so.1": "libnvidia-ml"}
    assert mounts(machine.common()) == {
        f"{inside}/{name}": f"{folder}/{file}.so.{OLD}"
        for inside in ("/usr/lib", "/usr/lib64")
        for name, file in names.items()
    }


def test_library_that_any_user_can_replace_is_loaded_only_from_a_root_that_the_config_names(machine):
    machine.install("/home/kubernetes/bin/nvidia/lib64")
    machine.host.path("/home/kubernetes").chmod(0o777)
    with pytest.raises(DriverNotFound, match="/home/kubernetes/bin/nvidia/lib64/libnvidia-ml"):
        find_driver_root(machine.host, None)
    assert find_driver_root(machine.host, "/home/kubernetes/bin/nvidia").version == OLD

    machine.host.path("/home/kubernetes").chmod(0o1777)
    assert find_driver_root(machine.host, None).path == "/home/kubernetes/bin/nvidia"

    machine.host.path("/home/kubernetes").chmod(0o777)
    machine.install("/usr/lib64")
    assert find_driver_root(machine.host, None).path == "/"


def test_libraries_beside_the_one_that_a_link_leads_to_are_bound(machine):
    machine.install(folder := f"{MULTIARCH}/nvidia/tesla-535")
    machine.at(f"{MULTIARCH}/libnvidia-ml.so.1").symlink_to(f"{folder}/libnvidia-ml.so.{OLD}")
    assert mounts(machine.common())["/usr/lib/libcuda.so.1"] == f"{folder}/libcuda.so.{OLD}"


def test_only_the_configured_root_is_searched(machine):
    machine.install()
    with pytest.raises(DriverNotFound, match=r"/opt/nvidia.*driverRoot"):
        find_driver_root(machine.host, "/opt/nvidia")


def test_32_bit_libraries_other_versions_and_broken_links_are_left_out(machine):
    machine.install("/usr/lib")
    machine.install(MULTIARCH, bits=32)
    machine.write("/usr/lib/libnvcuvid.so.470.82", elf("libnvcuvid.so.1"))
    machine.write("/usr/lib/libz.so.1.3", elf("libz.so.1"))
    machine.at(f"/usr/lib/libgone.so.{OLD}").symlink_to("nowhere")
    machine.at(f"/usr/lib/libloop.so.{OLD}").symlink_to(f"libloop.so.{OLD}")
    expected = {f"/usr/lib/libcuda.so.{OLD}", f"/usr/lib/libnvidia-ml.so.{OLD}"}
    assert find_driver_root(machine.host, None).nvml in expected
    assert set(mounts(machine.common()).values()) == expected


def test_programs_firmware_sockets_and_graphics_files_come_from_the_driver_root(machine):
    root = "/run/nvidia/driver"
    machine.install(f"{root}/usr/lib64")
    machine.write(f"{root}/usr/lib64/vdpau/libvdpau_nvidia.so.{OLD}", elf("libvdpau_nvidia.so.1"))
    machine.write(f"{root}/usr/lib64/libnvidia-egl-gbm.so.1.1.0", elf("libnvidia-egl-gbm.so.1"))
    in_place = [f"/lib/firmware/nvidia/{OLD}/gsp_ga10x.bin", "/run/nvidia-persistenced/socket"]
    in_place += ["/etc/OpenCL/vendors/nvidia.icd", "/usr/share/glvnd/egl_vendor.d/10_nvidia.json"]
    for path in (*in_place, "/opt/smi", "/usr/share/vulkan/icd.d/nvidia_icd.json", "/etc/OpenCL/vendors/other.icd"):
        machine.write(root + path)
    machine.at(f"{root}/usr/bin/nvidia-smi").symlink_to("/opt/smi")

    given = mounts(machine.common())
    assert {"/usr/lib/libvdpau_nvidia.so.1", "/usr/lib64/libnvidia-egl-gbm.so.1"} < given.keys()
    assert {inside: path for inside, path in given.items() if not inside.startswith("/usr/lib")} == {
        **{path: root + path for path in in_place},
        "/usr/bin/nvidia-smi": f"{root}/opt/smi",
        "/etc/vulkan/icd.d/nvidia_icd.json": f"{root}/usr/share/vulkan/icd.d/nvidia_icd.json",
    }


def test_new_pods_follow_each_step_of_an_upgrade(machine):
    edits = machine.edits()

    def cuda():
        return mounts(edits.common(CLAIM, [], []))["/usr/lib/libcuda.so.1"]

    machine.install()
    machine.load(OLD)
    machine.install(version=NEW)
    assert cuda().endswith(OLD)
    for file in machine.at(MULTIARCH).glob(f"*{OLD}"):
        file.unlink()
    with pytest.raises(Failure, match=f"{NEW}.*{OLD}"):
        cuda()
    machine.load(NEW)
    assert cuda().endswith(NEW)


@pytest.mark.parametrize("name", ["nvidia", "nvidia-frontend"])
def test_nodes_that_are_missing_after_a_boot_go_by_number(machine, name):
    machine.install()
    machine.write("/proc/devices", MAJORS.format(UVM).replace("nvidia\n", f"{name}\n"))
    assert nodes(combine([machine.edits().gpu(3, "0000:1a:00.0"), machine.common()])) == {
        "/dev/nvidia3": (195, 3),
        "/dev/nvidiactl": (195, 255),
        "/dev/nvidia-modeset": (195, 254),
        "/dev/nvidia-uvm": (509, 0),
        "/dev/nvidia-uvm-tools": (509, 1),
    }


def test_nodes_whose_numbers_are_unknown_come_from_the_dev_root(machine):
    machine.install()
    machine.write("/proc/devices")
    machine.write("/other/dev/nvidiactl")
    assert nodes(machine.common(dev_root="/other")) == {"/dev/nvidiactl": "/other/dev/nvidiactl"}


@pytest.mark.parametrize("loads", [True, False])
def test_module_for_cuda_is_loaded_if_it_can_be(machine, monkeypatch, caplog, loads):
    def run(argv, timeout):
        assert argv == ["modprobe", "nvidia-uvm"]
        if not loads:
            raise subprocess.CalledProcessError(1, argv)
        machine.write("/proc/devices", MAJORS.format(UVM))

    machine.install()
    machine.write("/proc/devices", MAJORS.format(""))
    monkeypatch.setattr(machine.host, "run", run)
    assert ("/dev/nvidia-uvm" in nodes(machine.common())) == loads
    assert ("nvidia-uvm" in caplog.text) != loads


def test_mig_device_gets_only_its_own_capabilities_and_drm_nodes_only_for_graphics(machine):
    table = "config 1\nmonitor 2\ngpu11/gi1/access 900\ngpu1/gi1/access 147\ngpu1/gi1/ci0/access 148\n"
    machine.write("/proc/driver/nvidia-caps/mig-minors", table)
    address = "0000:1a:00.0"
    for name in ("card1", "renderD128"):
        machine.write(f"/sys/devices/pci0000:00/{address}/drm/{name}/uevent", f"DEVNAME=dri/{name}\n")
        machine.write(f"/dev/dri/{name}")
    machine.at(f"/sys/bus/pci/devices/{address}").symlink_to(f"../../../devices/pci0000:00/{address}")
    edits, drm = machine.edits(), {path: path for path in ("/dev/dri/card1", "/dev/dri/renderD128")}
    own = {"/dev/nvidia1": (195, 1)} | {f"/dev/nvidia-caps/nvidia-cap{n}": (236, n) for n in (147, 148)}

    assert nodes(edits.mig(1, 1, 0)) == own
    assert nodes(edits.mig(1, 1, 0, address)) == own | drm
    assert nodes(edits.gpu(1, address)) == {"/dev/nvidia1": (195, 1)} | drm
    with pytest.raises(Failure, match="gpu1/gi1/ci1/access"):
        edits.mig(1, 1, 1)


def test_allocations_cannot_clash_and_share_one_value(machine):
    machine.install()
    edits = machine.edits()
    first = edits.common(CLAIM, ["GPU-0"], [])
    machine.write("/dev/nvidiactl")  # A program on the host has made it meanwhile.
    assert edits.common(CLAIM, ["GPU-1"], []) is first
    assert first.env == {"NVIDIA_VISIBLE_DEVICES": "void"}
    assert list(places(edits.gpu(0, "0000:1a:00.0"))) == ["the path /dev/nvidia0"]


@pytest.fixture
def spec(machine):
    """A current spec of the toolkit's. `spec.save()` writes it."""
    machine.install()
    for path in ("/usr/bin/nvidia-cdi-hook", "/dev/nvidia0", "/dev/nvidia1"):
        machine.write(path)
    library = f"{MULTIARCH}/libnvidia-ml.so.{OLD}"
    common = {
        "deviceNodes": [{"path": "/dev/nvidia-uvm", "major": 509}],
        "mounts": [{"hostPath": library, "containerPath": library}],
        "hooks": [{"hookName": "createContainer", "path": "/usr/bin/nvidia-cdi-hook"}],
    }
    devices = [{"name": f"GPU-{n}", "containerEdits": {"deviceNodes": [{"path": f"/dev/nvidia{n}"}]}} for n in (0, 1)]
    whole = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": common}
    return SimpleNamespace(
        common=common, devices=devices, save=lambda: machine.write("/var/run/cdi/nvidia.yaml", json.dumps(whole))
    )


def test_current_spec_of_the_toolkit_takes_the_place_of_the_mounts(machine, spec):
    spec.save()
    edits = machine.common(["GPU-1", "GPU-0"])
    assert (edits.cdi_devices, edits.mounts) == (("nvidia.com/gpu=GPU-0", "nvidia.com/gpu=GPU-1"), ())
    assert edits.env == {"NVIDIA_VISIBLE_DEVICES": "void"}


@pytest.mark.parametrize("settings", [{"toolkit": False}, {"mig": "on-demand"}, {"uuids": ["MIG-new"]}])
def test_spec_is_not_used_where_it_cannot_serve(machine, spec, settings):
    spec.save()
    edits = machine.common(**settings)
    assert edits.mounts
    assert not edits.cdi_devices


STALE = {
    "GPU-1": lambda machine, spec: spec.devices.pop(),
    "/dev/nvidia1": lambda machine, spec: spec.devices[0].update(containerEdits=spec.devices[1]["containerEdits"]),
    "/dev/nvidia0": lambda machine, spec: machine.at("/dev/nvidia0").unlink(),
    "/dev/nvidia-uvm": lambda machine, spec: spec.common["deviceNodes"][0].update(major=510),
    "nvidia-cap1": lambda machine, spec: spec.common["deviceNodes"].append(
        {"path": "/dev/nvidia-caps/nvidia-cap1", "major": 236, "minor": 1}
    ),
    "nvidia-cdi-hook": lambda machine, spec: machine.at("/usr/bin/nvidia-cdi-hook").unlink(),
    "/run/gone": lambda machine, spec: spec.common["mounts"].append({"hostPath": "/run/gone", "containerPath": "/x"}),
    NEW: lambda machine, spec: machine.install(version=NEW),
}


@pytest.mark.parametrize("cause", STALE)
def test_stale_spec_is_passed_over_with_its_cause(machine, spec, caplog, cause):
    STALE[cause](machine, spec)
    spec.save()
    edits = machine.common()
    assert not edits.cdi_devices
    assert Path(mounts(edits)["/usr/lib/libcuda.so.1"]).name.startswith("libcuda.so.")
    assert cause in caplog.text
