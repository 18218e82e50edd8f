"""devlet replaces NVIDIA's plugin under a running pod, and serves its limits and claims, with the fake NVML."""

import json
import sys

import pytest
import yaml

from dev import harness
from dev.harness.fake_nvml import FakeNvml
from dev.harness.fake_nvml.mig import A100, FakeMig
from tests.node.test_drop_in import stand_in

# The names are NVIDIA's and not the test's own, so the file has a cluster to itself.
pytestmark = [pytest.mark.slow, pytest.mark.cluster(KUBELET_V="3")]
DRIVER, GPU, MIG = "gpu.nvidia.com", "nvidia.com/gpu", "nvidia.com/mig-3g.20gb"
ATTRIBUTES = f"device.attributes['{DRIVER}']"


def opaque(kind, **sharing):
    return {"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, "sharing": sharing}


def test_running_pod_is_adopted_and_limits_and_claims_run_unchanged(cluster, node, namespace, tmp_path):
    fake = FakeNvml(tmp_path / "driver", gpus=2)
    mig = FakeMig(fake.add_gpu(**A100))
    large, *small = mig.create(9, 0), mig.create(19, 4), mig.create(19, 5)
    capabilities = [path for id in (large, *small) for path in mig.nodes(id)]
    node.run("mkdir", "-p", "/dev/nvidia-caps")
    for minor, path in enumerate(["/dev/nvidiactl", *(f"/dev/nvidia{n}" for n in range(3)), *capabilities]):
        node.run("mknod", path, "c", "240", str(minor))

    # NVIDIA's plugin answers with a variable alone, so only its IDs can tell devlet which GPU the pod has.
    ids = [f"{gpu.uuid}::{n}" for gpu in fake.gpus[:2] for n in range(2)]
    with stand_in(node, GPU, ids, lambda asked: {"NVIDIA_VISIBLE_DEVICES": asked[0].partition("::")[0]}):
        cluster.wait_allocatable(GPU, 4)
        namespace.run(harness.pod("old", limits={GPU: 1}))
    cluster.wait_allocatable(GPU, 0)
    held = namespace.env("old")["NVIDIA_VISIBLE_DEVICES"]
    [taken], [other] = ([gpu for gpu in fake.gpus[:2] if (gpu.uuid == held) is same] for same in (True, False))

    flags = {"migStrategy": "mixed", "nvidiaDriverRoot": str(fake.root), "nvidiaDevRoot": "/"}
    slicing = {"failRequestsGreaterThanOne": True, "resources": [{"name": GPU, "replicas": 2}]}
    file = tmp_path / "config.yaml"
    file.write_text(yaml.safe_dump({"version": "v1", "flags": flags, "sharing": {"timeSlicing": slicing}}))
    manifests = node.run(sys.executable, "-m", "devlet", "manifests", f"--config={file}", "--api=both", "--image=i")
    namespace.apply(*(each for each in yaml.safe_load_all(manifests) if each["kind"] == "DeviceClass"))
    agent = cluster.start_agent("--config", file, "--api=both")

    def holders():
        [driver] = json.loads(node.run(sys.executable, "-m", "devlet", "status", "-o", "json"))["drivers"]
        return {holder["pod"].partition("/")[2]: each["id"] for each in driver["devices"] for holder in each["holders"]}

    def claiming(name, *requests, parameters=None):
        namespace.apply(harness.claim(name, DRIVER, requests=requests, parameters=parameters))
        return harness.pod(name, claims=[name])

    def nodes(pod):
        return set(namespace.exec(pod, "find /dev -name 'nvidia*[0-9]' -type c").split())

    assert holders() == {"old": held}
    cluster.wait_allocatable(GPU, 4)
    namespace.apply(harness.pod("greedy", limits={GPU: 2}))
    namespace.wait_phase("greedy", "Failed")

    selector = (
        f"{ATTRIBUTES}.uuid == '{held}' && {ATTRIBUTES}.productName.lowerAscii().matches('h100')"
        f" && {ATTRIBUTES}.cudaComputeCapability.compareTo(semver('9.0.0')) >= 0"
    )
    parameters = opaque("GpuConfig", strategy="TimeSlicing", timeSlicingConfig={"interval": "Long"})
    namespace.run(claiming("beside", harness.request("gpu", DRIVER, cel=selector), parameters=parameters))
    namespace.apply(claiming("third", harness.request("gpu", DRIVER, cel=selector)))
    namespace.wait_event("third", "FailedScheduling")  # The adopted pod has the GPU's other share.

    cluster.wait_allocatable(GPU, 3)
    pair = (harness.request(name, "mig.nvidia.com", cel=f"{ATTRIBUTES}.profile == '1g.5gb'") for name in "ab")
    namespace.run(harness.pod("new", limits={GPU: 1}), harness.pod("part", limits={MIG: 1}), claiming("pair", *pair))
    assert (nodes("beside"), nodes("new")) == ({f"/dev/nvidia{taken.minor}"}, {f"/dev/nvidia{other.minor}"})
    assert nodes("part") == {"/dev/nvidia2", *mig.nodes(large)}
    assert nodes("pair") == {"/dev/nvidia2", *mig.nodes(small[0]), *mig.nodes(small[1])}

    mps = opaque("GpuConfig", strategy="MPS")
    namespace.apply(claiming("mps", harness.request("gpu", DRIVER), parameters=mps))
    assert "MPS" in str(namespace.wait_event("mps", "FailedPrepareDynamicResources"))

    agent.kill()
    agent.start()
    assert holders().items() >= {"old": held, "beside": held, "new": other.uuid}.items()
    assert namespace.container("old")["restartCount"] == 0
    namespace.delete("old")
    namespace.wait_phase("third", "Running")
    assert "Traceback" not in agent.log
