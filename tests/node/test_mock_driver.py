import base64
import json
from pathlib import Path

import pytest
import yaml

from dev import harness

EXAMPLES = Path(__file__).parents[2] / "examples"


def opened(namespace, pod):
    """The mock devices that the container has, once it has read from each and written to it."""
    return namespace.exec(pod, "cd /dev/mock; for d in *; do test -c $d; cat $d; echo >$d; echo $d; done").split()


def runtime_annotations(node, namespace, pod):
    """A container cannot see its annotations, so ask the runtime what the kubelet sent."""
    info = json.loads(node.run("ctr", "-n", "k8s.io", "containers", "info", namespace.container_id(pod)))
    record = json.loads(base64.b64decode(info["Extensions"]["io.cri-containerd.container.metadata"]["value"]))
    return record["Metadata"]["Config"]["annotations"]


@pytest.mark.matrix
def test_config_file_serves_a_claim_and_a_limit(cluster, namespace, cdi_files):
    cluster.start_agent("--config", EXAMPLES / "mock.yaml")
    cluster.wait_allocatable("gpu.example.com/gpu", 8)
    namespace.run(harness.pod("by-limit", limits={"gpu.example.com/gpu": 2}))
    held = opened(namespace, "by-limit")
    assert len(held) == 2
    assert namespace.env("by-limit")["MOCK_GPU"] == ",".join(held)

    # Not the first free one, which the scheduler would take even without a selector.
    index = max(n for n in range(8) if f"gpu-{n}" not in held)
    selector = f"""
        device.attributes['gpu.example.com'].serial == 'node-1-{index}'
        && device.attributes['gpu.example.com'].id == 'gpu-{index}'
        && device.attributes['gpu.example.com'].nvlink
        && device.attributes['gpu.example.com'].cores > 4096
        && device.capacity['gpu.example.com'].memory.compareTo(quantity('80Gi')) == 0
    """
    parameters = {"sharing": {"strategy": "by 'time' é", "slices": [1, 2]}}
    claim = harness.claim("gpu", "gpu.example.com", cel=selector, parameters=parameters)
    namespace.apply(harness.device_class("gpu.example.com"), claim)
    namespace.run(harness.pod("by-claim", claims=["gpu"]))
    assert opened(namespace, "by-claim") == [f"gpu-{index}"]
    assert namespace.env("by-claim")["MOCK_GPU"] == f"gpu-{index}"
    assert json.loads(namespace.env("by-claim")["MOCK_GPU_PARAMS"]) == parameters

    assert len(cdi_files("gpu")) == 1
    namespace.delete("by-claim")
    assert cdi_files("gpu") == []
    assert opened(namespace, "by-limit") == held


def test_simple_device_plugin_file_serves_a_limit(cluster, node, namespace):
    cluster.start_agent("--config", EXAMPLES / "simple-device-plugin.yaml")
    cluster.wait_allocatable("example.com/simple-device", 2)

    namespace.run(harness.pod("user", limits={"example.com/simple-device": 2}))

    variables = {name: value for name, value in namespace.env("user").items() if name.startswith("SIMPLE")}
    assert variables == {f"SIMPLE_simple-device-node-1-{n}": f"/dev/simple-device-node-1-{n}" for n in (0, 1)}
    annotations = {f"example.com/simple-simple-device-node-1-{n}": "" for n in (0, 1)}
    assert runtime_annotations(node, namespace, "user").items() >= annotations.items()


def test_simple_device_plugin_file_passes_its_device_files_on(cluster, node, namespace, driver, tmp_path):
    settings = {"numberDevicesOnNode": 1, "deviceIDPrefix": "disk", "deviceFilePrefix": "simple"}
    (tmp_path / "simple.yaml").write_text(yaml.safe_dump({"resourceName": f"{driver}/disk", **settings}))
    node.run("mknod", "/dev/simple-disk-node-1-0", "c", "1", "5")
    cluster.start_agent("--config", tmp_path / "simple.yaml")
    cluster.wait_allocatable(f"{driver}/disk", 1)

    namespace.run(harness.pod("user", limits={f"{driver}/disk": 1}))

    assert namespace.exec("user", "od -An -N2 -tx1 /dev/simple-disk-node-1-0") == "00 00"
