"""Debian's real NVIDIA libraries in pods. With no GPU and no kernel module, they get as far as finding no driver."""

import hashlib
import io
import json
import platform
import shutil
import tarfile
from pathlib import Path

import pytest

from dev import harness
from dev.harness import bare_root
from dev.harness.image import import_archive
from dev.harness.script import realnode

pytestmark = [pytest.mark.slow, pytest.mark.cluster()]

# The real NVML would find no GPU here, so this driver lists its own. The edits are those of `type: gpu`.
DRIVER = """
import devlet
from devlet.drivers.gpu.maker import Gpu
from devlet.drivers.gpu.nvidia.container import ContainerEdits
from devlet.drivers.gpu.settings import GpuSettings

class Listed(devlet.Driver):
    settings: GpuSettings

    def start(self):
        self.edits = ContainerEdits(self)
        own = [self.edits.gpu(minor, "0000:fe:00.0") for minor in range(4)]
        self.gpus = [Gpu(id=f"GPU-{n}", vendor="nvidia", model="", address="", edits=e) for n, e in enumerate(own)]

    def discover(self):
        return [devlet.Device(gpu.id, name, edits=gpu.edits) for gpu, name in zip(self.gpus, "abcd")]

    def prepare(self, allocation):
        return self.edits.common(allocation, [device.id for device in allocation.devices], self.gpus)
"""
# Major 60 is set aside for experiments, so the pods' nodes lead to no driver even on a machine that has a GPU.
MAJORS = "Character devices:\n 60 nvidia\n 61 nvidia-uvm\n"
CONTROL_NODES = {"/dev/nvidiactl 3c:ff", "/dev/nvidia-uvm 3d:0", "/dev/nvidia-uvm-tools 3d:1"}
NO_DEVICE, NO_DRIVER = 100, 9  # CUDA_ERROR_NO_DEVICE and NVML_ERROR_DRIVER_NOT_LOADED


@pytest.fixture(scope="module")
def driver_root():
    return Path(realnode(["nvidia-root"]).strip())


@pytest.fixture(scope="module")
def images(cluster, tmp_path_factory):
    """Images with this machine's loader and with that of Red Hat's family. Each asks for all GPUs, as CUDA's do."""
    folder = tmp_path_factory.mktemp("images")
    sysroot = harness.tool("sysroot_linux-64").parent / "x86_64-conda-linux-gnu/sysroot"
    busybox = Path(cluster.node.run("sh", "-c", 'realpath "$(command -v containerd)"').strip()).with_name("busybox")
    for name in ("debian", "redhat"):
        root = folder / name
        bare_root.write_root(root)
        if name == "redhat":
            shutil.rmtree(root / "lib")
            for library in ("ld-linux-x86-64.so.2", *bare_root.C_LIBRARIES):
                shutil.copy(sysroot / "lib64" / library, root / "lib64")
            (root / "usr").mkdir(exist_ok=True)
            (root / "lib64").rename(root / "usr/lib64")
            (root / "lib64").symlink_to("usr/lib64")
        shutil.copy(busybox, root / "bin")
        for applet in ("sh", "sleep", "stat", "env"):
            (root / "bin" / applet).symlink_to("busybox")
        import_archive(cluster.node, archive_of(root, f"localhost/{name}:1"))


def archive_of(root, name):
    layer = Path(shutil.make_archive(root, "tar", root)).read_bytes()
    config = {
        "architecture": {"x86_64": "amd64"}[platform.machine()],
        "os": "linux",
        "config": {"Env": ["PATH=/usr/bin:/bin", "NVIDIA_VISIBLE_DEVICES=all"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    members = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    with tarfile.open(path := root.with_suffix(".image"), "w") as archive:
        for member, content in {**members, "layer.tar": layer}.items():
            entry = tarfile.TarInfo(member)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


@pytest.fixture
def run_pods(cluster, node, namespace, driver, config, images, driver_root, tmp_path):
    """Starts the agent and two pods that have two GPUs each: by two limits, and by two claims. Returns their minors."""
    (tmp_path / "listed.py").write_text(DRIVER)
    (tmp_path / "devices").write_text(MAJORS)
    node.run("mount", "--bind", tmp_path / "devices", "/proc/devices")  # The node has a /proc of its own.

    def run(image):
        entry = {"type": f"{tmp_path}/listed.py:Listed", "name": driver, "nvidia": {"driverRoot": str(driver_root)}}
        cluster.start_agent("--config", config(entry))
        for resource in "ab":
            cluster.wait_allocatable(f"{driver}/{resource}", 1)
        for resource in "cd":
            namespace.apply(
                harness.claim(resource, driver, cel=f"device.attributes['{driver}'].resource == '{resource}'")
            )
        pods = [harness.pod("limits", limits={f"{driver}/a": 1, f"{driver}/b": 1}), harness.pod("claims", claims="cd")]
        for pod in pods:
            pod["spec"]["containers"][0] |= {"image": f"localhost/{image}:1", "securityContext": {"runAsUser": 1000}}
        namespace.run(*pods)
        return {"limits": (0, 1), "claims": (2, 3)}

    yield run
    node.run("umount", "/proc/devices")


def check_container(namespace, pod, minors):
    assert namespace.env(pod)["NVIDIA_VISIBLE_DEVICES"] == "void"
    nodes = namespace.exec(pod, "stat -c '%n %t:%T' /dev/nvidia*").splitlines()
    assert set(nodes) == CONTROL_NODES | {f"/dev/nvidia{minor} 3c:{minor}" for minor in minors}
    assert set(namespace.exec(pod, "stat -c %a /dev/nvidia*").split()) == {"666"}
    cuda = namespace.exec(pod, f"{bare_root.CUDA_PROGRAM} || true")
    assert cuda.splitlines() == ["loaded libcuda.so.1", f"cuInit returned {NO_DEVICE}"]
    said = namespace.exec(pod, 'nvidia-smi || echo "$?"')
    assert int(said.split()[-1]) == NO_DRIVER, said


@pytest.mark.parametrize("image_name", ["debian", "redhat"])
def test_loader_finds_the_libraries_with_no_hook(namespace, run_pods, image_name):
    for pod, minors in run_pods(image_name).items():
        check_container(namespace, pod, minors)


def test_spec_of_the_toolkit_is_used_until_it_goes_stale(node, namespace, driver, run_pods, driver_root):
    """The spec is written here, in the toolkit's form but without its hooks."""
    [smi] = driver_root.rglob("current/nvidia-smi")
    files = {f"/usr/lib/{link.name}": link.resolve() for link in driver_root.rglob("*.so.1")} | {"/bin/nvidia-smi": smi}
    mounts = [{"hostPath": str(file), "containerPath": at, "options": ["ro", "bind"]} for at, file in files.items()]
    nodes = [{"path": f"/dev/nvidia{n}", "type": "c", "major": 60, "minor": n} for n in range(4)]
    devices = [{"name": f"GPU-{n}", "containerEdits": {"deviceNodes": [each]}} for n, each in enumerate(nodes)]
    common = {"env": ["FROM_TOOLKIT=1"], "mounts": mounts}
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": common}
    file = node.path("/var/run/cdi/nvidia.yaml")
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(spec))
    try:
        for pod, minors in run_pods("debian").items():
            check_container(namespace, pod, minors)
            assert "FROM_TOOLKIT" in namespace.env(pod)

        namespace.delete("limits")
        mounts.append({"hostPath": "/run/libcuda.so.470.82", "containerPath": "/usr/lib/libcuda.so.470.82"})
        file.write_text(json.dumps(spec))
        later = harness.pod("later", limits={f"{driver}/a": 1})
        later["spec"]["containers"][0] |= {"image": "localhost/debian:1", "securityContext": {"runAsUser": 1000}}
        namespace.run(later)
        check_container(namespace, "later", [0])
        assert "FROM_TOOLKIT" not in namespace.env("later")
    finally:
        file.unlink()
